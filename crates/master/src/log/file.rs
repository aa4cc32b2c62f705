//! One daemon's log file, named and rotated as HTCondor does it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use eyrie_config::{BadKnob, Config};

#[derive(Clone, PartialEq)]
pub(crate) struct LogFileSettings {
    pub(super) path: PathBuf,
    /// 0 for no limit.
    limit: RotationLimit,
    /// How many full files to keep.
    keep: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum RotationLimit {
    Bytes(u64),
    Seconds(u64),
}

pub(super) struct LogFile {
    pub(super) settings: LogFileSettings,
    /// Opened with its first line, since most sub-collectors never log one.
    open: Option<File>,
    /// Lines that could not be written since the last that could.
    pub(super) lost: u64,
}

impl LogFileSettings {
    /// `None` for a daemon that is to log only to standard error. `master` is the config without its own environment.
    pub(crate) fn read(config: &Config, master: &Config) -> Result<Option<Self>, BadKnob> {
        let subsystem = config.subsystem();
        let knob = format!("{subsystem}_LOG");
        let path = match (config.local_name(), config.get(&knob)?) {
            // A second daemon of one kind must not write into the first one's log.
            (Some(name), path) if path == master.get(&knob)? => config.path("LOG")?.join(format!("{}Log", title(name))),
            (_, Some(path)) if !["SYSLOG", "1>", "2>"].contains(&path.as_str()) => path.into(),
            _ => return Ok(None),
        };
        let knob = format!("MAX_{subsystem}_LOG");
        let limit = match config.get(&knob)?.as_deref().and_then(seconds) {
            Some(seconds) => RotationLimit::Seconds(seconds),
            None => RotationLimit::Bytes(config.bytes(&knob)?.unwrap_or(0)),
        };
        let keep = config.optional(&format!("MAX_NUM_{subsystem}_LOG"))?.or(config.optional("MAX_NUM_DEFAULT_LOG")?);
        Ok(Some(Self { path, limit, keep: keep.unwrap_or(1).max(1) }))
    }
}

/// `VIEW_SERVER` gives `ViewServer`.
fn title(name: &str) -> String {
    let word = |word: &str| {
        word.chars().take(1).flat_map(char::to_uppercase).chain(word.to_lowercase().chars().skip(1)).collect::<String>()
    };
    name.split('_').map(word).collect()
}

/// A limit such as `1 Day`.
fn seconds(text: &str) -> Option<u64> {
    let (count, unit) = text.split_at(text.find(|next: char| !next.is_ascii_digit())?);
    let unit = unit.trim().to_lowercase();
    let units = [("s", 1), ("min", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];
    count.parse::<u64>().ok()?.checked_mul(units.iter().find(|(start, _)| unit.starts_with(start))?.1)
}

impl LogFile {
    pub(super) fn new(settings: LogFileSettings) -> Self {
        Self { settings, open: None, lost: 0 }
    }

    pub(super) fn write(&mut self, line: &str) -> io::Result<()> {
        let written = match self.lost {
            0 => self.append(line),
            // The first of them may have been cut short.
            lost => {
                let notice = super::remark(format!("lines that could not be written to this file: {lost}"));
                self.append(&format!("\n{notice}{line}"))
            }
        };
        self.lost = if written.is_ok() { 0 } else { self.lost + 1 };
        written
    }

    fn append(&mut self, line: &str) -> io::Result<()> {
        let open = || File::options().create(true).append(true).open(&self.settings.path);
        let mut file = self.open.take().map_or_else(open, Ok)?;
        if self.is_full(&file, line.len())? {
            self.rotate()?;
            file = open()?;
        }
        file.write_all(line.as_bytes())?;
        self.open = Some(file);
        Ok(())
    }

    fn is_full(&self, file: &File, more: usize) -> io::Result<bool> {
        let file = file.metadata()?;
        let age = || file.created().ok()?.elapsed().ok();
        Ok(file.is_file()
            && file.len() > 0
            && match self.settings.limit {
                RotationLimit::Bytes(0) | RotationLimit::Seconds(0) => false,
                RotationLimit::Bytes(most) => file.len() + more as u64 > most,
                RotationLimit::Seconds(most) => age().is_some_and(|age| age.as_secs() >= most),
            })
    }

    fn rotate(&self) -> io::Result<()> {
        let LogFileSettings { path, keep, .. } = &self.settings;
        if *keep == 1 {
            return fs::rename(path, path.with_added_extension("old"));
        }
        fs::rename(path, path.with_added_extension(jiff::Zoned::now().strftime("%Y%m%dT%H%M%S").to_string()))?;
        let is_stamp = |stamp: &str| jiff::civil::DateTime::strptime("%Y%m%dT%H%M%S", stamp).is_ok();
        let is_ours = |old: &PathBuf| {
            old.with_extension("") == *path && old.extension().and_then(|s| s.to_str()).is_some_and(is_stamp)
        };
        let mut full: Vec<_> =
            fs::read_dir(path.with_file_name(""))?.flatten().map(|entry| entry.path()).filter(is_ours).collect();
        full.sort();
        full.iter().rev().skip(*keep).try_for_each(fs::remove_file)
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    fn settings(text: &str, local_name: Option<&str>) -> LogFileSettings {
        let load = |subsystem, name| Config::load(&ConfigSource::text(text), subsystem, name).unwrap();
        LogFileSettings::read(&load("COLLECTOR", local_name), &load("MASTER", None)).unwrap().unwrap()
    }

    #[test]
    fn a_sub_collectors_log_is_named_after_it_unless_it_is_given_one() {
        let text = "LOG = /l\nB.COLLECTOR_LOG = /b\nMAX_DEFAULT_LOG = 2 Days";
        let paths = [None, Some("VIEW_SERVER2"), Some("B")].map(|name| settings(text, name).path);
        assert_eq!(paths, ["/l/CollectorLog", "/l/ViewServer2Log", "/b"].map(PathBuf::from));
        assert!(settings(text, None).limit == RotationLimit::Seconds(172_800));
    }

    #[test]
    fn a_log_that_can_be_written_again_says_how_much_it_lacks() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("CollectorLog");
        std::os::unix::fs::symlink("/dev/full", &path).unwrap();
        let mut log = LogFile::new(settings(&format!("LOG = {}", folder.path().display()), None));
        assert!(["a\n", "b\n"].iter().all(|line| log.write(line).is_err()));
        fs::remove_file(&path).unwrap();
        ["c\n", "d\n"].iter().for_each(|line| log.write(line).unwrap());
        let text = fs::read_to_string(path).unwrap();
        assert!(text.starts_with('\n') && text.ends_with(" lines that could not be written to this file: 2\nc\nd\n"));
    }

    #[test]
    fn a_full_log_is_set_aside_and_only_so_many_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let text = format!("LOG = {}\nMAX_DEFAULT_LOG = 10", folder.path().display());
        let read = |name: &str| fs::read_to_string(folder.path().join(name)).ok();
        let mut log = LogFile::new(settings(&text, None));
        ["first\n", "second\n", "third\n"].iter().for_each(|line| log.write(line).unwrap());
        assert_eq!([read("CollectorLog.old").unwrap(), read("CollectorLog").unwrap()], ["second\n", "third\n"]);

        let old = ["CollectorLog.20200101T000000", "CollectorLog.20210101T000000", "CollectorLog.notes"];
        old.iter().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
        LogFile::new(settings(&format!("{text}\nMAX_NUM_COLLECTOR_LOG = 2"), None)).write("fourth\n").unwrap();
        assert_eq!(old.map(|name| read(name).is_some()), [false, true, true]);
    }
}
