//! One daemon's log file, rotated as HTCondor does it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::line::{LineRenderer, LogLine};
use super::settings::{LogFileSettings, RotationLimit};

/// The time in the name of a rotated file, when several are kept.
const ROTATION_STAMP: &str = "%Y%m%dT%H%M%S";

pub(super) struct LogFile {
    settings: LogFileSettings,
    /// It is opened with its first line, since most sub-collectors never log one.
    open: Option<File>,
    /// How many lines could not be written since the last that could.
    lost_lines: usize,
}

#[derive(Debug)]
pub(super) struct LogWriteError {
    pub(super) cause: io::Error,
    /// Whether the write before this one succeeded.
    pub(super) is_first: bool,
}

impl LogFile {
    pub(super) fn new(settings: LogFileSettings) -> Self {
        Self { settings, open: None, lost_lines: 0 }
    }

    pub(super) fn path(&self) -> &Path {
        &self.settings.path
    }

    /// Appends whole lines. After a failure, the next that succeed follow a line that says how many were lost.
    pub(super) fn write(&mut self, mut lines: &str, renderer: &mut LineRenderer) -> Result<(), LogWriteError> {
        self.append_all(&mut lines, renderer).map_err(|cause| {
            let is_first = self.lost_lines == 0;
            self.lost_lines += lines.lines().count();
            LogWriteError { cause, is_first }
        })
    }

    /// Leaves in `lines` what it could not write.
    fn append_all(&mut self, lines: &mut &str, renderer: &mut LineRenderer) -> io::Result<()> {
        if self.lost_lines > 0 {
            let notice = LogLine::notice(format!("lines that could not be written to this file: {}", self.lost_lines));
            // The newline ends the first of the lost lines, which may have been cut short.
            let mut file = self.take_file()?;
            file.write_all(format!("\n{}", renderer.render(&notice)).as_bytes())?;
            self.open = Some(file);
            self.lost_lines = 0;
        }
        while !lines.is_empty() {
            let mut file = self.take_file()?;
            let (fitting, rest) = lines.split_at(self.bytes_that_fit(&file, lines)?);
            if fitting.is_empty() {
                self.rotate()?;
                continue;
            }
            file.write_all(fitting.as_bytes())?;
            self.open = Some(file);
            *lines = rest;
        }
        Ok(())
    }

    /// The caller puts the file back after a write, so that one that failed or was rotated is opened anew.
    fn take_file(&mut self) -> io::Result<File> {
        match self.open.take() {
            Some(file) => Ok(file),
            None => File::options().create(true).append(true).open(self.path()),
        }
    }

    /// The length of the first lines that the file has room for. An empty file has room for one, however long.
    fn bytes_that_fit(&self, file: &File, lines: &str) -> io::Result<usize> {
        let metadata = file.metadata()?;
        let is_empty = metadata.len() == 0;
        Ok(match self.settings.limit {
            _ if !metadata.is_file() => lines.len(),
            RotationLimit::Bytes(0) | RotationLimit::Seconds(0) => lines.len(),
            RotationLimit::Seconds(max_age) => {
                let age = metadata.created().ok().and_then(|created| created.elapsed().ok());
                if !is_empty && age.is_some_and(|age| age.as_secs() >= max_age) { 0 } else { lines.len() }
            }
            RotationLimit::Bytes(max_length) => {
                let room = max_length.saturating_sub(metadata.len());
                let mut length = 0;
                for line in lines.split_inclusive('\n') {
                    if (length + line.len()) as u64 > room && !(is_empty && length == 0) {
                        break;
                    }
                    length += line.len();
                }
                length
            }
        })
    }

    fn rotate(&self) -> io::Result<()> {
        let LogFileSettings { path, rotations, .. } = &self.settings;
        if *rotations == 1 {
            return fs::rename(path, path.with_added_extension("old"));
        }
        fs::rename(path, path.with_added_extension(jiff::Zoned::now().strftime(ROTATION_STAMP).to_string()))?;
        let is_rotated = |other: &PathBuf| {
            let stamp = other.extension().unwrap_or_default().as_encoded_bytes();
            other.with_extension("") == *path && jiff::civil::DateTime::strptime(ROTATION_STAMP, stamp).is_ok()
        };
        let neighbours = fs::read_dir(path.with_file_name(""))?.flatten().map(|entry| entry.path());
        let mut rotated = Vec::from_iter(neighbours.filter(is_rotated));
        rotated.sort();
        rotated.iter().rev().skip(*rotations).try_for_each(fs::remove_file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_file(folder: &Path, max_length: u64, rotations: usize) -> LogFile {
        let path = folder.join("CollectorLog");
        LogFile::new(LogFileSettings { path, limit: RotationLimit::Bytes(max_length), rotations })
    }

    #[test]
    fn a_log_that_can_be_written_again_says_how_much_it_lacks() {
        let folder = tempfile::tempdir().unwrap();
        let renderer = &mut LineRenderer::default();
        let mut log = log_file(folder.path(), 0, 1);
        std::os::unix::fs::symlink("/dev/full", log.path()).unwrap();
        assert!(log.write("a\nb\n", renderer).unwrap_err().is_first);
        assert!(!log.write("c\n", renderer).unwrap_err().is_first);

        fs::remove_file(log.path()).unwrap();
        log.write("d\n", renderer).unwrap();
        log.write("e\n", renderer).unwrap();
        let text = fs::read_to_string(log.path()).unwrap();
        assert!(text.starts_with('\n') && text.ends_with(" lines that could not be written to this file: 3\nd\ne\n"));
    }

    #[test]
    fn a_full_log_is_rotated_between_lines_and_only_so_many_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let renderer = &mut LineRenderer::default();
        let read = |name: &str| fs::read_to_string(folder.path().join(name)).ok();
        log_file(folder.path(), 10, 1).write("longer than the limit\none\ntwo\nthree\n", renderer).unwrap();
        assert_eq!([read("CollectorLog.old").unwrap(), read("CollectorLog").unwrap()], ["one\ntwo\n", "three\n"]);

        let older = ["CollectorLog.20200101T000000", "CollectorLog.20210101T000000", "CollectorLog.notes"];
        for name in older {
            fs::write(folder.path().join(name), "").unwrap();
        }
        log_file(folder.path(), 10, 2).write("fourth\n", renderer).unwrap();
        assert_eq!(older.map(|name| read(name).is_some()), [false, true, true]);
    }
}
