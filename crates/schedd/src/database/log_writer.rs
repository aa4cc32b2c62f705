//! Writing the format of HTCondor's `job_queue.log`, in which each line is one numbered operation on an ad.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use eyrie_classad::{Attribute, bytes_from_text};
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_queue::UserRecords;

/// The key of the header ad, which holds what belongs to the queue as a whole.
pub(super) const HEADER_KEY: &str = "0.0";
pub(super) const NEXT_CLUSTER_NUM: &str = "NextClusterNum";
/// The `MyType` and `TargetType` of the header, of clusters and of jobs.
pub(super) const JOB_TYPES: &str = "Job Machine";
/// HTCondor keeps the first user record for the daemons' own user.
const FIRST_USER_RECORD: usize = 2;

const NEW_AD: &str = "101";
const DESTROY_AD: &str = "102";
const SET_ATTRIBUTE: &str = "103";
const DELETE_ATTRIBUTE: &str = "104";
const BEGIN_TRANSACTION: &str = "105";
const END_TRANSACTION: &str = "106";
const SEQUENCE_NUMBER: &str = "107";

pub(super) struct LogWriter<W> {
    output: W,
    hasher: crc32fast::Hasher,
}

/// Replaces the log at once with what `fill` writes, and gives the new file, positioned at its end.
///
/// The new log has the next sequence number, by which a reader such as the job router knows to start again from the top.
pub(super) fn replace_log(
    path: &Path,
    fill: impl FnOnce(&mut LogWriter<BufWriter<File>>) -> io::Result<()>,
) -> io::Result<File> {
    let draft = path.with_added_extension("draft");
    let write = || {
        eyrie_host::disk::before_write(path)?;
        let sequence = sequence_number(path).unwrap_or(0).saturating_add(1);
        // It holds jobs' environments, and may hold claim ids.
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut log = LogWriter::new(BufWriter::new(file));
        log.line(&[SEQUENCE_NUMBER, &sequence.to_string(), "CreationTimestamp", &now().to_string()])?;
        fill(&mut log)?;
        let file = log.output.into_inner()?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_folder(path)?;
        Ok(file)
    };
    let written = write();
    if written.is_err() {
        // There may be no draft to remove.
        let _ = fs::remove_file(&draft);
    }
    written
}

/// Makes the creation, renaming or removal of `file` durable.
pub(super) fn sync_folder(file: &Path) -> io::Result<()> {
    File::open(file.with_file_name("."))?.sync_all()
}

pub(super) fn cluster_key(cluster: u32) -> String {
    format!("0{cluster}.-1")
}

fn sequence_number(path: &Path) -> Option<u32> {
    let mut first_line = String::new();
    BufReader::new(File::open(path).ok()?.take(100)).read_line(&mut first_line).ok()?;
    first_line.strip_prefix(SEQUENCE_NUMBER)?.split_whitespace().next()?.parse().ok()
}

fn user_record_keys() -> impl Iterator<Item = String> {
    (FIRST_USER_RECORD..).map(|number| format!("0.{number}"))
}

impl<W: Write> LogWriter<W> {
    pub(super) fn new(output: W) -> Self {
        Self { output, hasher: crc32fast::Hasher::new() }
    }

    pub(super) fn into_output(self) -> W {
        self.output
    }

    /// The CRC-32 of all that has been written.
    pub(super) fn checksum(&self) -> u32 {
        self.hasher.clone().finalize()
    }

    // HTCondor's reader expects a space after these two numbers.
    pub(super) fn begin_transaction(&mut self) -> io::Result<()> {
        self.line(&[BEGIN_TRANSACTION, ""])
    }

    pub(super) fn end_transaction(&mut self) -> io::Result<()> {
        self.line(&[END_TRANSACTION, ""])
    }

    pub(super) fn new_ad<'a>(
        &mut self,
        key: &str,
        types: &str,
        attributes: impl IntoIterator<Item = Attribute<'a>>,
    ) -> io::Result<()> {
        self.line(&[NEW_AD, key, types])?;
        for attribute in attributes {
            self.set(key, attribute.name().as_str(), attribute.text())?;
        }
        Ok(())
    }

    pub(super) fn destroy_ad(&mut self, key: &str) -> io::Result<()> {
        self.line(&[DESTROY_AD, key])
    }

    pub(super) fn set(&mut self, key: &str, name: &str, value: &str) -> io::Result<()> {
        self.line(&[SET_ATTRIBUTE, key, name, value])
    }

    pub(super) fn delete(&mut self, key: &str, name: &str) -> io::Result<()> {
        self.line(&[DELETE_ATTRIBUTE, key, name])
    }

    pub(super) fn new_user_records(&mut self, users: &UserRecords) -> io::Result<()> {
        for (key, record) in user_record_keys().zip(users.iter()) {
            let types = if record.attribute(attr::USER).is_some() { "Owner *" } else { "Project *" };
            self.new_ad(&key, types, record.iter())?;
        }
        Ok(())
    }

    pub(super) fn destroy_user_records(&mut self, users: &UserRecords) -> io::Result<()> {
        user_record_keys().zip(users.iter()).try_for_each(|(key, _)| self.destroy_ad(&key))
    }

    fn line(&mut self, words: &[&str]) -> io::Result<()> {
        let line = words.join(" ").replace('\n', " ") + "\n";
        let bytes = bytes_from_text(&line);
        self.hasher.update(&bytes);
        self.output.write_all(&bytes)
    }
}
