//! One owner's events that wait for logs that cannot be written.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use rustix::io::Errno;
use tracing::{error, warn};

use super::append::UnwrittenEvents;

/// A log is tried again after a tenth of the time that it has failed for, within these bounds.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// The most that waits for one owner's logs, and for how long.
const MAX_BACKLOG_BYTES: usize = 256 << 20;
const MAX_FAULT_DURATION: Duration = Duration::from_secs(7 * 86_400);

#[derive(Default)]
pub(super) struct LogBacklog {
    /// Each with the time of its next try.
    by_path: HashMap<String, (Instant, UnwrittenEvents)>,
    /// The same times and paths, soonest first.
    retries: BTreeSet<(Instant, String)>,
    bytes: usize,
}

impl LogBacklog {
    pub(super) fn is_empty(&self) -> bool {
        self.by_path.is_empty()
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.retries.first().map(|(time, _)| *time)
    }

    /// What is to be written now: each log that has new events, behind those that wait for it, and each whose time has come.
    pub(super) fn take_due(
        &mut self,
        new: BTreeMap<String, UnwrittenEvents>,
        now: Instant,
    ) -> Vec<(String, UnwrittenEvents)> {
        let mut due = Vec::new();
        for (path, events) in new {
            let mut all = self.take(&path).unwrap_or_default();
            all.add(events);
            due.push((path, all));
        }
        while let Some((_, path)) = self.retries.first().filter(|(time, _)| *time <= now).cloned() {
            due.extend(self.take(&path).map(|events| (path, events)));
        }
        due
    }

    /// For events that could not be written. It gives them back if they are given up.
    pub(super) fn keep_or_give_up(
        &mut self,
        path: String,
        mut events: UnwrittenEvents,
        why: &io::Error,
        now: Instant,
    ) -> Option<UnwrittenEvents> {
        let is_first_failure = events.failing_since.is_none();
        let failed_for = now - *events.failing_since.get_or_insert(now);
        if is_permanent(why) || failed_for > MAX_FAULT_DURATION || self.bytes + events.bytes() > MAX_BACKLOG_BYTES {
            error!("cannot write to the event log {path:?}: {why}; those events are lost");
            return Some(events);
        }
        if is_first_failure {
            warn!("cannot write to the event log {path:?}: {why}; its events wait");
        }
        let retry_at = now + (failed_for / 10).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
        self.bytes += events.bytes();
        self.retries.insert((retry_at, path.clone()));
        self.by_path.insert(path, (retry_at, events));
        None
    }

    fn take(&mut self, path: &str) -> Option<UnwrittenEvents> {
        let (retry_at, events) = self.by_path.remove(path)?;
        self.retries.remove(&(retry_at, path.into()));
        self.bytes -= events.bytes();
        Some(events)
    }
}

/// A folder that is not mounted shows as missing or as forbidden, so nearly any fault may pass.
fn is_permanent(fault: &io::Error) -> bool {
    fault.kind() == ErrorKind::InvalidInput
        || matches!(Errno::from_io_error(fault), Some(Errno::ISDIR | Errno::NAMETOOLONG | Errno::NXIO))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::UserLogSync;

    #[test]
    fn events_wait_in_order_for_a_folder_that_is_away_and_equal_ones_are_all_written() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mount/log").to_string_lossy().into_owned();
        let mut backlog = LogBacklog::default();
        let mut now = Instant::now();
        let mut write = |text: Option<&str>, after: Duration| {
            now += after;
            let new = text.map(|text| (path.clone(), UnwrittenEvents::new(0, text.into())));
            for (path, mut events) in backlog.take_due(new.into_iter().collect(), now) {
                if let Err(why) = events.append_to(path.as_ref(), UserLogSync::Never) {
                    assert!(backlog.keep_or_give_up(path, events, &why, now).is_none(), "{why}");
                }
            }
            backlog.bytes
        };
        let held = "012 held\n...\n";
        let released = "013 released\n...\n";
        write(Some(released), Duration::ZERO);
        write(Some(held), Duration::from_secs(86_400));
        std::fs::create_dir(folder.path().join("mount")).unwrap();
        std::fs::write(&path, held).unwrap();
        assert_eq!(write(None, MAX_RETRY_DELAY), 0);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), [held, released, held].concat());
    }
}
