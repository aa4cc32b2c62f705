//! The targets that have lately closed their connections in good order, which a lost link or a restart never does.

use std::time::Duration;

use eyrie_daemon::{BrokerPresence, LocalBroker};
use eyrie_host::Instant;
use eyrie_host::hash::SipHashSet;
use eyrie_wire::ccb::CcbContact;

use crate::Broker;

/// An id is remembered for at least this long, or until this many more have come.
const GENERATION: Duration = Duration::from_secs(60);
const MAX_IDS: usize = 100_000;

pub(crate) struct RecentHangUps {
    newer: SipHashSet<u64>,
    older: SipHashSet<u64>,
    turned: Instant,
}

impl RecentHangUps {
    pub(crate) fn new() -> Self {
        Self { newer: SipHashSet::default(), older: SipHashSet::default(), turned: Instant::now() }
    }

    pub(crate) fn add(&mut self, id: u64) {
        if self.turned.elapsed() > GENERATION || self.newer.len() >= MAX_IDS {
            (self.older, self.turned) = (std::mem::take(&mut self.newer), Instant::now());
        }
        self.newer.insert(id);
    }

    pub(crate) fn remove(&mut self, id: u64) {
        self.newer.remove(&id);
        self.older.remove(&id);
    }
}

impl LocalBroker for Broker {
    fn presence(&self, contact: &CcbContact) -> Option<BrokerPresence> {
        let own = self.ccbids.get().map(|_| self.address())?;
        if own.sock() != contact.broker.sock() || own.sockets() != contact.broker.sockets() {
            return None;
        }
        if self.targets.lock().as_ref()?.contains_key(&contact.id) {
            return Some(BrokerPresence::Connected);
        }
        let hang_ups = self.hang_ups.lock();
        let has_hung_up = hang_ups.newer.contains(&contact.id) || hang_ups.older.contains(&contact.id);
        Some(if has_hung_up { BrokerPresence::HungUp } else { BrokerPresence::Missing })
    }
}
