//! The history of finished jobs. It is HTCondor's own file, since `condor_history` reads that directly.
//!
//! A record is an ad's lines and then a banner that starts with `***`. A full file gets a time added to its name.

mod records;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use eyrie_classad::{Ad, Attribute, bytes_from_text};
use eyrie_config::{BadKnob, Config};
use eyrie_job::attr;
use records::{BANNER, MAX_RECORD_BYTES};

use crate::access::has_private_jobs;
use crate::ad_text::to_lines;

const PRIVATE_MODE: u32 = 0o600;
const PUBLIC_MODE: u32 = 0o644;
const WRITE_BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub(crate) struct HistoryFile {
    path: PathBuf,
    /// The size at which the file is rotated; `None` for never.
    max_bytes: Option<u64>,
    /// How many full files to keep.
    max_rotations: usize,
    has_environment: bool,
    /// Only the schedd may read the files, so that users must ask it.
    is_private: bool,
}

pub(crate) type HistoryRecords = Box<dyn Iterator<Item = Ad> + Send>;

#[derive(Debug, thiserror::Error)]
#[error("cannot write to the history {}: {why}", .path.display())]
pub(crate) struct HistoryWriteError {
    path: PathBuf,
    why: io::Error,
}

impl HistoryFile {
    pub(crate) fn read(config: &Config) -> Result<Option<Self>, BadKnob> {
        let size = config.bytes("MAX_HISTORY_LOG")?.unwrap_or(20 << 20);
        let max_bytes = (config.boolean("ENABLE_HISTORY_ROTATION")? && size > 0).then_some(size);
        let max_rotations = config.optional("MAX_HISTORY_ROTATIONS")?.unwrap_or(2);
        let has_environment = config.boolean("HISTORY_CONTAINS_JOB_ENVIRONMENT")?;
        let is_private = has_private_jobs(config)?;
        Ok(config.optional("HISTORY")?.map(|path| Self { path, max_bytes, max_rotations, has_environment, is_private }))
    }

    /// If the history is private, closes the files that were written while it was not.
    pub(crate) fn protect(&self) {
        if !self.is_private {
            return;
        }
        for path in self.files().iter().filter(|path| path.is_file()) {
            if let Err(why) = fs::set_permissions(path, PermissionsExt::from_mode(PRIVATE_MODE)) {
                tracing::error!("cannot close {} to other users: {why}; check the file's owner", path.display());
            }
        }
    }

    /// Appends all of the jobs or none. They are durable when it returns.
    pub(crate) fn append(&self, jobs: &[Ad], now: i64) -> Result<(), HistoryWriteError> {
        let failed = |why| HistoryWriteError { path: self.path.clone(), why };
        let (file, length) = self.open().map_err(failed)?;
        let written = self.write_records(&file, length, jobs, now).and_then(|()| file.sync_data());
        if written.is_err() {
            // If this fails too, the next start cuts off what is not a whole record.
            let _ = file.set_len(length);
        }
        written.map_err(failed)
    }

    /// Cuts off a record that a crash left without its banner.
    pub(crate) fn mend(&self) -> io::Result<()> {
        // There is usually no file before the first job has finished.
        let Ok(whole) = records::length_of_whole_records(&self.path) else { return Ok(()) };
        let excess = fs::metadata(&self.path)?.len().saturating_sub(whole);
        if (1..MAX_RECORD_BYTES as u64).contains(&excess) {
            File::options().write(true).open(&self.path)?.set_len(whole)?;
        }
        Ok(())
    }

    // A file that cannot be opened has been rotated away since it was listed.
    pub(crate) fn newest_first(&self) -> HistoryRecords {
        Box::new(self.files().into_iter().rev().filter_map(|path| records::newest_first(&path).ok()).flatten())
    }

    pub(crate) fn oldest_first(&self) -> HistoryRecords {
        Box::new(self.files().into_iter().filter_map(|path| records::oldest_first(&path).ok()).flatten())
    }

    fn write_records(&self, file: &File, mut offset: u64, jobs: &[Ad], now: i64) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        for job in jobs {
            let record = self.record(job, offset, now);
            let bytes = bytes_from_text(&record);
            offset += bytes.len() as u64;
            output.write_all(&bytes)?;
        }
        output.flush()
    }

    /// `offset` is where in the file the record begins.
    fn record(&self, job: &Ad, offset: u64, now: i64) -> String {
        let is_environment = |attribute: &Attribute| attribute.name().is("Env") || attribute.name().is("Environment");
        let lines = to_lines(job.iter().filter(|attribute| self.has_environment || !is_environment(attribute)));
        let cluster = job.int(attr::CLUSTER_ID).unwrap_or(-1);
        let proc = job.int(attr::PROC_ID).unwrap_or(-1);
        let completed = job.int(attr::COMPLETION_DATE).unwrap_or(-1);
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let banner = format!(
            "{BANNER} Offset = {offset} ClusterId = {cluster} ProcId = {proc} Owner = {owner:?} \
             CompletionDate = {completed} CurrentTime = {now}\n"
        );
        lines + &banner
    }

    /// The file and its length, after a rotation if it is full.
    fn open(&self) -> io::Result<(File, u64)> {
        eyrie_host::disk::before_write(&self.path)?;
        let mode = if self.is_private { PRIVATE_MODE } else { PUBLIC_MODE };
        let file = File::options().append(true).create(true).mode(mode).open(&self.path)?;
        let length = file.metadata()?.len();
        let full = self.path.with_added_extension(eyrie_host::local_time().strftime("%Y%m%dT%H%M%S").to_string());
        if self.max_bytes.is_none_or(|max_bytes| length < max_bytes) || full.exists() {
            return Ok((file, length));
        }
        fs::rename(&self.path, full)?;
        self.rotated().iter().rev().skip(self.max_rotations.max(1)).try_for_each(fs::remove_file)?;
        self.open()
    }

    /// The full files and the present one, oldest first.
    fn files(&self) -> Vec<PathBuf> {
        let mut files = self.rotated();
        files.push(self.path.clone());
        files
    }

    /// The full files, oldest first.
    fn rotated(&self) -> Vec<PathBuf> {
        let is_time = |text: &str| text.len() == 15 && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'T');
        let is_ours = |path: &PathBuf| {
            path.with_extension("") == self.path && path.extension().and_then(|time| time.to_str()).is_some_and(is_time)
        };
        let entries = self.path.parent().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
        let mut files = Vec::from_iter(entries.map(|entry| entry.path()).filter(is_ours));
        files.sort_unstable();
        files
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(proc: i64, padding: usize) -> Ad {
        Ad::builder().set("ClusterId", 1).set("ProcId", proc).set("Padding", "x".repeat(padding)).build()
    }

    fn procs(records: HistoryRecords) -> Vec<i64> {
        records.map(|job| job.int("ProcId").unwrap()).collect()
    }

    #[test]
    fn records_of_any_size_read_the_same_in_both_directions_across_a_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let history = HistoryFile {
            path: folder.path().join("history"),
            max_bytes: Some(1 << 20),
            max_rotations: 9,
            has_environment: true,
            is_private: false,
        };
        for proc in 0..40 {
            history.append(&[job(proc, random.usize(..100_000))], 0).unwrap();
        }
        assert!(!history.rotated().is_empty());
        assert_eq!(procs(history.oldest_first()), Vec::from_iter(0..40));
        assert_eq!(procs(history.newest_first()), Vec::from_iter((0..40).rev()));
    }

    #[test]
    fn a_private_history_closes_its_old_files_and_its_new_ones() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("history");
        let history =
            HistoryFile { path, max_bytes: Some(1), max_rotations: 9, has_environment: true, is_private: true };
        for old in [history.path.clone(), history.path.with_added_extension("20200101T000000")] {
            fs::write(&old, "*** old\n").unwrap();
            fs::set_permissions(old, PermissionsExt::from_mode(0o644)).unwrap();
        }
        history.protect();
        history.append(&[job(0, 0)], 0).unwrap();
        let modes =
            fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().permissions().mode());
        assert_eq!(Vec::from_iter(modes.map(|mode| mode & 0o777)), [0o600; 3]);
    }

    #[test]
    fn a_record_that_was_cut_short_is_dropped_before_the_next_is_written() {
        let folder = tempfile::tempdir().unwrap();
        let history = HistoryFile {
            path: folder.path().join("history"),
            max_bytes: None,
            max_rotations: 1,
            has_environment: true,
            is_private: false,
        };
        history.append(&[job(0, 5), job(1, 5)], 0).unwrap();
        let whole = fs::read(&history.path).unwrap();
        for length in (0..whole.len()).step_by(7) {
            fs::write(&history.path, &whole[..length]).unwrap();
            history.mend().unwrap();
            history.append(&[job(2, 0)], 0).unwrap();
            let has_first = whole[..length].iter().filter(|byte| **byte == b'\n').count() >= 4;
            assert_eq!(procs(history.oldest_first()), if has_first { vec![0, 2] } else { vec![2] }, "{length}");
        }
    }
}
