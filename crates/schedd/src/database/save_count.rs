//! A file beside the queue's that says how many saves it has had.
//!
//! SQLite takes a damaged or missing journal for one that a crash cut short, and drops the rest without a word. Only a count
//! that is kept elsewhere tells the two apart. It is written after each save, so it is never ahead, and needs no sync.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const FORMAT: &str = "eyrie-saves 1";

#[derive(Clone, Copy, Default)]
pub(super) struct SaveCounters {
    pub(super) saves: i64,
    pub(super) next_cluster: u32,
}

pub(super) struct SaveCountFile {
    path: PathBuf,
    file: Option<File>,
}

impl SaveCountFile {
    /// Also gives what the file says, unless it is missing or damaged.
    pub(super) fn open(queue: &Path) -> (Self, Option<SaveCounters>) {
        let path = queue.with_added_extension("saves");
        let counted = std::fs::read_to_string(&path).ok().and_then(|text| {
            let mut words = text.strip_prefix(FORMAT)?.split_whitespace();
            let counters =
                SaveCounters { saves: words.next()?.parse().ok()?, next_cluster: words.next()?.parse().ok()? };
            (line(counters) == text).then_some(counters)
        });
        (Self { path, file: None }, counted)
    }

    pub(super) fn record(&mut self, counters: SaveCounters) {
        // A count that stays behind does no harm to a whole queue, so a save does not fail for it.
        if let Err(why) = self.write(&line(counters)) {
            tracing::debug!("cannot write {}: {why}", self.path.display());
        }
    }

    fn write(&mut self, line: &str) -> io::Result<()> {
        if let Some(file) = &self.file {
            return file.write_all_at(line.as_bytes(), 0);
        }
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
        file.write_all_at(line.as_bytes(), 0)?;
        self.file.insert(file).set_len(line.len() as u64)
    }
}

/// The line has the same length each time, so that writing it takes no new room.
fn line(SaveCounters { saves, next_cluster }: SaveCounters) -> String {
    let text = format!("{FORMAT} {saves:020} {next_cluster:010}");
    format!("{text} {:08x}\n", crc32fast::hash(text.as_bytes()))
}
