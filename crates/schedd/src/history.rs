//! The history of finished jobs. It is HTCondor's own file, since `condor_history` reads that directly.
//!
//! A record is an ad's lines and then a banner that starts with `***`. A full file gets a time added to its name.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use eyrie_classad::{Ad, bytes_from_text, text_from_bytes};
use eyrie_config::{BadKnob, Config};
use eyrie_job::attr;

use crate::access::has_private_jobs;
use crate::ledger::{lines, with_lines};

const BANNER: &str = "***";
const PRIVATE_MODE: u32 = 0o600;
const BLOCK: u64 = 64 << 10;
/// A longer record is passed over. A job's ad is at most half of this.
const MAX_RECORD: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct HistoryFile {
    path: PathBuf,
    /// `None` to never rotate it.
    limit: Option<u64>,
    /// How many full files to keep.
    keep: usize,
    has_environment: bool,
    /// Only the schedd may read the files, so that users must ask it.
    is_private: bool,
}

pub(crate) type Records = Box<dyn Iterator<Item = Ad> + Send>;

/// The lines of a file, last first, each with its end.
struct Backwards {
    file: File,
    /// What comes before `buffer` in the file.
    unread: u64,
    buffer: Vec<u8>,
}

impl HistoryFile {
    pub(crate) fn read(config: &Config) -> Result<Option<Self>, BadKnob> {
        let limit = config.bytes("MAX_HISTORY_LOG")?.unwrap_or(20 << 20);
        let limit = Some(limit).filter(|limit| *limit > 0);
        let limit = if config.boolean("ENABLE_HISTORY_ROTATION")? { limit } else { None };
        let keep = config.optional("MAX_HISTORY_ROTATIONS")?.unwrap_or(2);
        let has_environment = config.boolean("HISTORY_CONTAINS_JOB_ENVIRONMENT")?;
        let is_private = has_private_jobs(config)?;
        Ok(config.optional("HISTORY")?.map(|path| Self { path, limit, keep, has_environment, is_private }))
    }

    /// If the history is private, closes the files that were written while it was not.
    pub(crate) fn protect(&self) {
        if !self.is_private {
            return;
        }
        for path in self.rotated().iter().chain([&self.path]).filter(|path| path.is_file()) {
            if let Err(why) = fs::set_permissions(path, PermissionsExt::from_mode(PRIVATE_MODE)) {
                tracing::error!("cannot close {} to other users: {why}; check the file's owner", path.display());
            }
        }
    }

    /// All of them or none. They are durable when it returns.
    pub(crate) fn append(&self, jobs: &[Ad], now: i64) -> io::Result<()> {
        let failed = |why: io::Error| io::Error::new(why.kind(), format!("{}: {why}", self.path.display()));
        eyrie_host::disk::before_write(&self.path).map_err(failed)?;
        let (file, length) = self.open().map_err(failed)?;
        let mut out = BufWriter::with_capacity(BLOCK as usize, &file);
        let mut offset = length;
        let write = |job: &Ad| {
            let is_environment = |name: &eyrie_classad::Name| name.is("Env") || name.is("Environment");
            let mut text =
                lines(job.iter().filter(|attribute| self.has_environment || !is_environment(attribute.name())));
            let [cluster, proc, completed] =
                [attr::CLUSTER_ID, attr::PROC_ID, attr::COMPLETION_DATE].map(|name| job.int(name).unwrap_or(-1));
            let owner = job.string(attr::OWNER).unwrap_or_default();
            text += &format!(
                "{BANNER} Offset = {offset} ClusterId = {cluster} ProcId = {proc} Owner = {owner:?} \
                 CompletionDate = {completed} CurrentTime = {now}\n"
            );
            let bytes = bytes_from_text(&text);
            offset += bytes.len() as u64;
            out.write_all(&bytes)
        };
        let written = jobs.iter().try_for_each(write).and_then(|()| out.flush()).and_then(|()| file.sync_data());
        // What it still holds must not follow the cut.
        drop(out.into_parts());
        written.inspect_err(|_| _ = file.set_len(length)).map_err(failed)
    }

    /// Cuts off a record that a crash left without its banner.
    pub(crate) fn mend(&self) -> io::Result<()> {
        let Ok(mut lines) = Backwards::open(&self.path) else { return Ok(()) };
        let length = lines.unread;
        let banner = lines.find(|line| line.starts_with(BANNER.as_bytes()) && line.ends_with(b"\n"));
        match banner.map_or(0, |banner| lines.unread + (lines.buffer.len() + banner.len()) as u64) {
            whole if whole < length && length - whole < MAX_RECORD as u64 => {
                File::options().write(true).open(&self.path)?.set_len(whole)
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn newest_first(&self) -> Records {
        let files = self.rotated().into_iter().chain([self.path.clone()]).rev();
        Box::new(files.filter_map(|path| Backwards::open(&path).ok()).flat_map(|mut lines| {
            // What follows the last banner is still being written.
            lines.find(|line| line.starts_with(BANNER.as_bytes()));
            records(lines, true)
        }))
    }

    pub(crate) fn oldest_first(&self) -> Records {
        let files = self.rotated().into_iter().chain([self.path.clone()]).filter_map(|path| File::open(path).ok());
        Box::new(files.flat_map(|file| records(BufReader::new(file).split(b'\n').map_while(Result::ok), false)))
    }

    /// The file and its length, after a rotation if it is full.
    fn open(&self) -> io::Result<(File, u64)> {
        let mode = if self.is_private { PRIVATE_MODE } else { 0o644 };
        let file = File::options().append(true).create(true).mode(mode).open(&self.path)?;
        let length = file.metadata()?.len();
        let full = self.path.with_added_extension(eyrie_host::local_time().strftime("%Y%m%dT%H%M%S").to_string());
        if self.limit.is_none_or(|limit| length < limit) || full.exists() {
            return Ok((file, length));
        }
        fs::rename(&self.path, full)?;
        self.rotated().iter().rev().skip(self.keep.max(1)).try_for_each(fs::remove_file)?;
        self.open()
    }

    /// Oldest first.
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

/// Read backwards, a record ends with the start of the file as well as with a banner.
fn records(mut lines: impl Iterator<Item = Vec<u8>>, is_backwards: bool) -> impl Iterator<Item = Ad> {
    std::iter::from_fn(move || {
        let mut text = String::new();
        for line in &mut lines {
            if !line.starts_with(BANNER.as_bytes()) {
                text.extend((text.len() < MAX_RECORD).then(|| text_from_bytes(&line) + "\n"));
            } else if (1..MAX_RECORD).contains(&text.len()) {
                return Some(with_lines(None, &text));
            } else {
                text.clear();
            }
        }
        (is_backwards && (1..MAX_RECORD).contains(&text.len())).then(|| with_lines(None, &text))
    })
}

impl Backwards {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { unread: file.metadata()?.len(), file, buffer: Vec::new() })
    }
}

impl Iterator for Backwards {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        loop {
            match memchr::memrchr(b'\n', &self.buffer[..self.buffer.len().saturating_sub(1)]) {
                Some(end) => return Some(self.buffer.split_off(end + 1)),
                None if self.unread == 0 || self.buffer.len() > MAX_RECORD => {
                    return Some(std::mem::take(&mut self.buffer)).filter(|line| !line.is_empty());
                }
                None => {}
            }
            let mut block = vec![0; BLOCK.max(self.buffer.len() as u64).min(self.unread) as usize];
            self.unread -= block.len() as u64;
            self.file.read_exact_at(&mut block, self.unread).ok()?;
            block.append(&mut self.buffer);
            self.buffer = block;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(proc: i64, padding: usize) -> Ad {
        Ad::builder().set("ClusterId", 1).set("ProcId", proc).set("Padding", "x".repeat(padding)).build()
    }

    fn procs(records: Records) -> Vec<i64> {
        records.map(|job| job.int("ProcId").unwrap()).collect()
    }

    #[test]
    fn records_of_any_size_read_the_same_in_both_directions_across_a_rotation() {
        let folder = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let history = HistoryFile {
            path: folder.path().join("history"),
            limit: Some(1 << 20),
            keep: 9,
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
        let history = HistoryFile { path, limit: Some(1), keep: 9, has_environment: true, is_private: true };
        for old in [history.path.clone(), history.path.with_added_extension("20200101T000000")] {
            fs::write(&old, "*** old\n").unwrap();
            fs::set_permissions(old, PermissionsExt::from_mode(0o644)).unwrap();
        }
        history.protect();
        history.append(&[job(0, 0)], 0).unwrap();
        let modes = fs::read_dir(folder.path()).unwrap().map(|it| it.unwrap().metadata().unwrap().permissions().mode());
        assert_eq!(Vec::from_iter(modes.map(|mode| mode & 0o777)), [0o600; 3]);
    }

    #[test]
    fn a_record_that_was_cut_short_is_dropped_before_the_next_is_written() {
        let folder = tempfile::tempdir().unwrap();
        let history = HistoryFile {
            path: folder.path().join("history"),
            limit: None,
            keep: 1,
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
