//! The targets that have lately closed their connections in good order. A lost link or a restart of the broker never
//! looks like that, so such a target is known to have exited.

use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::SipHashSet;

/// An id is remembered for at least this long, or until this many more have come.
const GENERATION: Duration = Duration::from_secs(60);
const MAX_IDS: usize = 100_000;

pub(crate) struct RecentHangUps {
    newer: SipHashSet<u64>,
    older: SipHashSet<u64>,
    /// When `newer` last became `older`.
    turned: Instant,
}

impl RecentHangUps {
    pub(crate) fn new() -> Self {
        Self { newer: SipHashSet::default(), older: SipHashSet::default(), turned: Instant::now() }
    }

    pub(crate) fn add(&mut self, id: u64) {
        if self.turned.elapsed() > GENERATION || self.newer.len() >= MAX_IDS {
            self.older = std::mem::take(&mut self.newer);
            self.turned = Instant::now();
        }
        self.newer.insert(id);
    }

    pub(crate) fn contains(&self, id: u64) -> bool {
        self.newer.contains(&id) || self.older.contains(&id)
    }

    pub(crate) fn remove(&mut self, id: u64) {
        self.newer.remove(&id);
        self.older.remove(&id);
    }
}
