//! Reading the records of a history file, in either direction.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;

use eyrie_classad::{Ad, text_from_bytes};

use crate::ad_text::from_lines;

/// Starts the line that ends a record.
pub(super) const BANNER: &str = "***";
/// A longer record is passed over. A job's ad is at most half of this.
pub(super) const MAX_RECORD_BYTES: usize = 16 << 20;
const BLOCK_BYTES: u64 = 64 << 10;

/// The lines of a file, last first, each with its line break.
struct ReversedLines {
    file: File,
    /// How many bytes come before `buffer` in the file.
    unread: u64,
    buffer: Vec<u8>,
}

pub(super) fn oldest_first(path: &Path) -> io::Result<impl Iterator<Item = Ad> + use<>> {
    Ok(parse_records(BufReader::new(File::open(path)?).split(b'\n').map_while(Result::ok)))
}

pub(super) fn newest_first(path: &Path) -> io::Result<impl Iterator<Item = Ad> + use<>> {
    // What follows the last banner is still being written.
    let lines = ReversedLines::open(path)?.skip_while(|line| !is_banner(line));
    // Read backwards, the first record ends with the start of the file.
    Ok(parse_records(lines.chain([BANNER.into()])))
}

/// How much of the file is whole records.
pub(super) fn length_of_whole_records(path: &Path) -> io::Result<u64> {
    let mut lines = ReversedLines::open(path)?;
    let last_banner = lines.find(|line| is_banner(line) && line.ends_with(b"\n"));
    Ok(last_banner.map_or(0, |banner| lines.unread + (lines.buffer.len() + banner.len()) as u64))
}

fn is_banner(line: &[u8]) -> bool {
    line.starts_with(BANNER.as_bytes())
}

/// An ad for the lines before each banner.
fn parse_records(mut lines: impl Iterator<Item = Vec<u8>>) -> impl Iterator<Item = Ad> {
    std::iter::from_fn(move || {
        let mut text = String::new();
        for line in &mut lines {
            if is_banner(&line) {
                if (1..MAX_RECORD_BYTES).contains(&text.len()) {
                    return Some(from_lines(None, &text));
                }
                text.clear();
            } else if text.len() < MAX_RECORD_BYTES {
                text += &text_from_bytes(&line);
                text.push('\n');
            }
        }
        None
    })
}

impl ReversedLines {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { unread: file.metadata()?.len(), file, buffer: Vec::new() })
    }
}

impl Iterator for ReversedLines {
    type Item = Vec<u8>;

    fn next(&mut self) -> Option<Vec<u8>> {
        loop {
            if let Some(end) = memchr::memrchr(b'\n', &self.buffer[..self.buffer.len().saturating_sub(1)]) {
                return Some(self.buffer.split_off(end + 1));
            }
            if self.unread == 0 || self.buffer.len() > MAX_RECORD_BYTES {
                return (!self.buffer.is_empty()).then(|| std::mem::take(&mut self.buffer));
            }
            // The blocks grow with the line, so that a long one is not copied again and again.
            let mut block = vec![0; BLOCK_BYTES.max(self.buffer.len() as u64).min(self.unread) as usize];
            self.unread -= block.len() as u64;
            self.file.read_exact_at(&mut block, self.unread).ok()?;
            block.append(&mut self.buffer);
            self.buffer = block;
        }
    }
}
