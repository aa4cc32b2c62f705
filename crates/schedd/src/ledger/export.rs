//! Writing a `job_queue.log` for a stock schedd to start from.
//!
//! Its last line has a checksum of the others. A stock schedd that changes anything appends to the file or rewrites it,
//! so a file whose checksum still holds has nothing new.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use eyrie_classad::Ad;
use eyrie_host::now;

use super::Contents;
use super::log_writer::{HEADER_KEY, JOB_TYPES, LogWriter, NEXT_CLUSTER_NUM, cluster_key, replace_log};
use crate::job::{Place, Status};
use crate::users::UserRecords;

/// Attributes of the header ad, which a stock schedd keeps. The first is the count of saves at which the jobs were written.
pub(super) const HANDED_OVER: &str = "EyrieHandedOver";
pub(super) const CHECKSUM: &str = "EyrieChecksum";

/// Replaces the file, all at once. `jobs` come with the count of saves that they are of.
pub(super) fn write(
    path: &Path,
    next_cluster: u32,
    users: &UserRecords,
    jobs: Option<(&Contents, i64)>,
) -> io::Result<()> {
    let mut header = Ad::builder();
    header.set(NEXT_CLUSTER_NUM, i64::from(next_cluster));
    if let Some((_, saves)) = jobs {
        header.set(HANDED_OVER, saves);
    }
    replace_log(path, |log| {
        log.new_ad(HEADER_KEY, JOB_TYPES, header.build().iter())?;
        log.new_user_records(users)?;
        if let Some((contents, _)) = jobs {
            write_jobs(log, contents)?;
        }
        log.set(HEADER_KEY, CHECKSUM, &log.checksum().to_string())
    })?;
    Ok(())
}

/// Whether the file is as [`write`] left it.
pub(super) fn is_untouched(file: File) -> io::Result<bool> {
    let mut reader = BufReader::new(file);
    let mut hasher = crc32fast::Hasher::new();
    let mut line = Vec::new();
    loop {
        reader.read_until(b'\n', &mut line)?;
        if reader.fill_buf()?.is_empty() {
            let mut expected = LogWriter::new(Vec::new());
            expected.set(HEADER_KEY, CHECKSUM, &hasher.finalize().to_string())?;
            return Ok(line == expected.into_output());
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

fn write_jobs(log: &mut LogWriter<impl Write>, contents: &Contents) -> io::Result<()> {
    let kept_back = kept_back(contents);
    for jobs in contents.jobs.chunk_by(|a, b| a.0.cluster == b.0.cluster) {
        let number = jobs[0].0.cluster;
        let Some(cluster) = contents.clusters.get(&number).filter(|_| !kept_back.contains(&number)) else {
            continue;
        };
        log.new_ad(&cluster_key(number), JOB_TYPES, cluster.iter())?;
        for (id, job, claim) in jobs {
            let key = id.to_string();
            log.new_ad(&key, JOB_TYPES, job.beyond(cluster))?;
            let claim = claim.as_deref().and_then(|claim| claim.split_once(' '));
            if let Some((startd, claim_id)) = claim.filter(|_| Status::of(job) == Status::Running) {
                // With these a stock schedd reconnects to the job. In its syntax only a quote is escaped.
                for (name, text) in [("StartdIpAddr", startd), ("ClaimId", claim_id)] {
                    log.set(&key, name, &format!("\"{}\"", text.replace('"', "\\\"")))?;
                }
                log.set(&key, "LastJobLeaseRenewal", &now().to_string())?;
            }
        }
    }
    Ok(())
}
