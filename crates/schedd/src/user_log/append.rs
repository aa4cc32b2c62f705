//! Appending events to one log, so that none is repeated after a write that failed halfway, or after a crash.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use eyrie_classad::bytes_from_text;
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_job::EVENT_END;
use rustix::fs::OFlags;

use crate::database::RowId;
use crate::settings::UserLogSync;
use crate::user_file;

/// How far before their own length events in doubt are looked for, since other programs may write to the log too.
const SEARCH_SLACK_BYTES: u64 = 1 << 20;
/// The last line of an event, with the line break before it.
const EVENT_BOUNDARY: &str = "\n...\n";

/// The events that wait for one log, in order.
#[derive(Default)]
pub(super) struct UnwrittenEvents {
    /// Their rows in the database.
    pub(super) rows: Vec<RowId>,
    text: String,
    /// So many bytes at the start of `text` may be in the log already.
    bytes_in_doubt: usize,
    /// When the first of the failed tries was made.
    pub(super) failing_since: Option<Instant>,
}

impl UnwrittenEvents {
    pub(super) fn new(row: RowId, text: String) -> Self {
        Self { rows: vec![row], text, bytes_in_doubt: 0, failing_since: None }
    }

    pub(super) fn in_doubt(row: RowId, text: String) -> Self {
        Self { rows: vec![row], bytes_in_doubt: text.len(), text, failing_since: None }
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.len()
    }

    pub(super) fn add(&mut self, later: Self) {
        self.rows.extend(later.rows);
        if later.bytes_in_doubt > 0 {
            self.bytes_in_doubt = self.text.len() + later.bytes_in_doubt;
        }
        self.text += &later.text;
    }

    /// Call it while acting as the log's owner.
    pub(super) fn append_to(&mut self, path: &Path, sync: UserLogSync) -> io::Result<()> {
        eyrie_host::disk::before_write(path)?;
        let access = if self.bytes_in_doubt > 0 { OFlags::RDWR } else { OFlags::WRONLY };
        let mut log = user_file::open(path, access | OFlags::APPEND | OFlags::CREATE)?;
        let found = log.metadata()?;
        if !found.is_file() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a plain file"));
        }
        let (doubted, certain) = self.text.split_at(self.bytes_in_doubt);
        let mut lacking = Vec::new();
        if !doubted.is_empty() {
            let tail = read_tail(&log, found.len(), doubted.len() as u64 + SEARCH_SLACK_BYTES)?;
            lacking = missing_from(&tail, &bytes_from_text(doubted));
        }
        lacking.extend_from_slice(&bytes_from_text(certain));
        self.bytes_in_doubt = self.text.len();
        log.write_all(&lacking)?;
        if sync == UserLogSync::EachWrite {
            log.sync_data()?;
        }
        // A network file system may report a full quota only now.
        Ok(nix::unistd::close(log)?)
    }
}

fn read_tail(log: &File, length: u64, most: u64) -> io::Result<Vec<u8>> {
    let size = length.min(most);
    let mut tail = vec![0; size as usize];
    log.read_exact_at(&mut tail, length - size)?;
    Ok(tail)
}

/// What must follow `tail` for it to have every event of `text`. The last event of `tail` may be cut short.
fn missing_from(tail: &[u8], text: &[u8]) -> Vec<u8> {
    let mut present = HashMap::<&[u8], usize>::default();
    for event in split_events(tail) {
        *present.entry(event).or_default() += 1;
    }
    let mut missing = Vec::new();
    for event in split_events(text) {
        match present.get_mut(event) {
            Some(count @ 1..) => *count -= 1,
            _ => missing.extend_from_slice(event),
        }
    }
    let fragment = split_events(tail).last().filter(|last| !last.ends_with(EVENT_BOUNDARY.as_bytes()));
    fragment.and_then(|fragment| missing.strip_prefix(fragment)).unwrap_or(&missing).to_vec()
}

fn split_events(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memmem::find_iter(log, EVENT_BOUNDARY).map(|at| at + 1 + EVENT_END.len());
    let events = ends.chain([log.len()]).map(move |end| &log[std::mem::replace(&mut start, end)..end]);
    events.filter(|event| !event.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_stopped_at_any_byte_is_completed_and_nothing_is_repeated() {
        let earlier = "000 (001.000.000) then Job submitted\n...\n";
        let events = "012 (001.000.000) now held é...\n...\n013 released\n...\n012 (001.000.000) now held é...\n...\n";
        for written in 0..=events.len() {
            let mut log = [earlier.as_bytes(), &events.as_bytes()[..written]].concat();
            log.extend(missing_from(&log, events.as_bytes()));
            assert_eq!(String::from_utf8(log).unwrap(), [earlier, events].concat(), "after {written} bytes");
        }
    }
}
