//! Writing a `job_queue.log` for a stock schedd to start from.
//!
//! Its last line has a checksum of the others. A stock schedd that changes anything appends to the file or rewrites it,
//! so a file whose checksum still holds has nothing new.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use eyrie_classad::{Ad, Attribute, bytes_from_text};
use eyrie_host::now;
use eyrie_job::attr;

use super::Contents;
use crate::job::{Place, Status};
use crate::users::UserRecords;

/// Attributes of the header ad, which a stock schedd keeps. The first is the count of saves at which the jobs were written.
pub(super) const HANDED_OVER: &str = "EyrieHandedOver";
pub(super) const CHECKSUM: &str = "EyrieChecksum";
/// Stock keeps the first record for the daemons' own user.
const FIRST_RECORD: usize = 2;

struct Journal {
    file: BufWriter<File>,
    hasher: crc32fast::Hasher,
}

/// Replaces the file, all at once. `jobs` come with the count of saves that they are of.
pub(super) fn write(
    path: &Path,
    next_cluster: u32,
    users: &UserRecords,
    jobs: Option<(&Contents, i64)>,
) -> io::Result<()> {
    let draft = path.with_added_extension("draft");
    let fill = || {
        // It holds claim ids.
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut journal = Journal { file: BufWriter::new(file), hasher: crc32fast::Hasher::new() };
        journal.line(&["107 1 CreationTimestamp", &now().to_string()])?;
        let mut header = Ad::builder();
        header.set("NextClusterNum", i64::from(next_cluster));
        if let Some((_, saves)) = jobs {
            header.set(HANDED_OVER, saves);
        }
        journal.ad("0.0", "Job Machine", header.build().iter())?;
        for (number, record) in (FIRST_RECORD..).zip(users.iter()) {
            let kind = if record.attribute(attr::USER).is_some() { "Owner *" } else { "Project *" };
            journal.ad(&format!("0.{number}"), kind, record.iter())?;
        }
        jobs.map_or(Ok(()), |(contents, _)| journal.jobs(contents))?;
        journal.file.write_all(last_line(journal.hasher.clone()).as_bytes())?;
        journal.file.into_inner()?.sync_all()?;
        fs::rename(&draft, path)?;
        sync_folder(path)
    };
    // After a failure there may be no draft to remove.
    fill().inspect_err(|_| _ = fs::remove_file(&draft))
}

pub(super) fn sync_folder(file: &Path) -> io::Result<()> {
    File::open(file.with_file_name("."))?.sync_all()
}

/// Whether the file is as [`write`] left it.
pub(super) fn is_untouched(file: File) -> io::Result<bool> {
    let mut reader = BufReader::new(file);
    let mut hasher = crc32fast::Hasher::new();
    let mut line = Vec::new();
    loop {
        reader.read_until(b'\n', &mut line)?;
        if reader.fill_buf()?.is_empty() {
            return Ok(line == last_line(hasher).as_bytes());
        }
        hasher.update(&line);
        line.clear();
    }
}

/// The clusters that are not handed over: those with an EC2 instance, for which a stock schedd would start another.
pub(super) fn kept_back(contents: &Contents) -> BTreeSet<u32> {
    let launched = contents.jobs.iter().filter(|(_, job, claim)| claim.is_some() && Place::of(job) == Place::Cloud);
    launched.map(|(id, ..)| id.cluster).collect()
}

fn last_line(hasher: crc32fast::Hasher) -> String {
    format!("103 0.0 {CHECKSUM} {}\n", hasher.finalize())
}

impl Journal {
    fn jobs(&mut self, contents: &Contents) -> io::Result<()> {
        let kept_back = kept_back(contents);
        for jobs in contents.jobs.chunk_by(|a, b| a.0.cluster == b.0.cluster) {
            let number = jobs[0].0.cluster;
            let Some(cluster) = contents.clusters.get(&number).filter(|_| !kept_back.contains(&number)) else {
                continue;
            };
            self.ad(&format!("0{number}.-1"), "Job Machine", cluster.iter())?;
            for (id, job, claim) in jobs {
                let key = id.to_string();
                self.ad(&key, "Job Machine", job.beyond(cluster))?;
                let claim = claim.as_deref().and_then(|claim| claim.split_once(' '));
                if let Some((startd, claim_id)) = claim.filter(|_| Status::of(job) == Status::Running) {
                    // With these a stock schedd reconnects to the job. In its syntax only a quote is escaped.
                    for (name, text) in [("StartdIpAddr", startd), ("ClaimId", claim_id)] {
                        self.line(&["103", &key, name, &format!("\"{}\"", text.replace('"', "\\\""))])?;
                    }
                    self.line(&["103", &key, "LastJobLeaseRenewal", &now().to_string()])?;
                }
            }
        }
        Ok(())
    }

    fn ad<'a>(&mut self, key: &str, kind: &str, attributes: impl IntoIterator<Item = Attribute<'a>>) -> io::Result<()> {
        self.line(&["101", key, kind])?;
        attributes.into_iter().try_for_each(|it| self.line(&["103", key, it.name().as_str(), it.text()]))
    }

    fn line(&mut self, words: &[&str]) -> io::Result<()> {
        let line = words.join(" ").replace('\n', " ") + "\n";
        let bytes = bytes_from_text(&line);
        self.hasher.update(&bytes);
        self.file.write_all(&bytes)
    }
}
