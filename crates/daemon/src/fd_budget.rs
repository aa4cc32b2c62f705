//! Shares out the process's file descriptors among accepted connections.
//!
//! A connection is *transient* while it serves its first command, and *lasting* if it then stays open, as a startd's to
//! its collector does. Lasting connections may take all descriptors but a reserve. Half of the reserve is for transient
//! connections, and half for files and for dialling out. When there is no descriptor for a new connection, a transient
//! one that has outstayed its grace period is closed.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_host::hash::SipHashMap;
use eyrie_host::process::{descriptor_limit, open_descriptors};
use eyrie_host::{HostLocal, Instant};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use crate::incidents;
use crate::message_budget::UnfinishedMessage;

/// How long a transient connection may take over each thing while descriptors are short.
pub(crate) mod grace {
    use std::time::Duration;

    pub(crate) const FIRST_MESSAGE: Duration = Duration::from_secs(1);
    pub(crate) const HANDSHAKE: Duration = Duration::from_secs(5);
    pub(crate) const PAYLOAD: Duration = Duration::from_secs(2);
    /// A command may go this long without sending anything.
    pub(crate) const COMMAND: Duration = Duration::from_secs(10);
    /// A peer may go this long without taking any of its reply.
    pub(crate) const STALLED_READER: Duration = Duration::from_secs(1);
}

/// The most connections that are closed in one go.
const MAX_SHED_AT_ONCE: usize = 32;
const SHED_INTERVAL: Duration = Duration::from_millis(50);
const COUNT_INTERVAL: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The deadline of a connection that is exempt from shedding, or has been shed already.
const NEVER: u64 = u64::MAX;

pub(crate) static FD_BUDGET: HostLocal<FdBudget> = HostLocal::new(|| FdBudget::new(descriptor_limit()));

pub(crate) struct FdBudget {
    created: Instant,
    usage: Mutex<FdUsage>,
    freed: Notify,
}

#[derive(Default)]
struct FdUsage {
    limit: usize,
    /// Accepted connections, of both kinds.
    connections: usize,
    /// By [`FdPermit::key`].
    transient: SipHashMap<usize, Arc<FdPermit>>,
    /// Descriptors that are not accepted connections, as last counted.
    other_descriptors: usize,
    last_counted: Option<Instant>,
    /// Connections that were closed or turned away since the last warning.
    shed_count: u64,
    last_warned: Option<Instant>,
}

/// One accepted connection's descriptor.
pub(crate) struct FdPermit {
    budget: &'static FdBudget,
    /// From when the connection may be shed, in milliseconds since the budget was created.
    deadline: AtomicU64,
    shed: Notify,
    pub(crate) unfinished: UnfinishedMessage,
}

/// Keeps a connection among the transient ones, until it becomes lasting or this is dropped.
pub(crate) struct TransientConnection {
    pub(crate) permit: Arc<FdPermit>,
}

/// How many connections can stay open in a process with so many descriptors.
pub fn max_lasting_connections(limit: usize) -> usize {
    FdUsage { limit, ..FdUsage::default() }.max_lasting()
}

impl FdBudget {
    fn new(limit: usize) -> Self {
        Self {
            created: Instant::now(),
            usage: Mutex::new(FdUsage { limit, ..FdUsage::default() }),
            freed: Notify::new(),
        }
    }

    /// Reads the process's limit again, since that changes with the config.
    pub(crate) fn read_limit(&self) {
        self.usage.lock().limit = descriptor_limit();
    }

    pub(crate) fn connections(&self) -> usize {
        self.usage.lock().connections
    }

    /// How many connections the process may dial. An eighth of the limit is left for accepted ones and for files.
    pub(crate) fn max_outgoing(&self) -> usize {
        let usage = self.usage.lock();
        usage.limit - (usage.limit / 8).max(usage.reserve())
    }

    /// Returns once there is a descriptor for one more connection.
    pub(crate) async fn make_room(&'static self) {
        self.count_other_descriptors();
        while self.usage.lock().is_full() {
            let freed = self.freed.notified();
            self.shed_overdue();
            // After a timeout, more connections may be overdue.
            let _ = tokio::time::timeout(SHED_INTERVAL, freed).await;
        }
    }

    /// Counts a connection that has just been accepted.
    pub(crate) fn admit(&'static self, grace: Duration) -> TransientConnection {
        let permit = Arc::new(FdPermit {
            budget: self,
            deadline: AtomicU64::new(0),
            shed: Notify::new(),
            unfinished: UnfinishedMessage::default(),
        });
        permit.grant(grace);
        let mut usage = self.usage.lock();
        usage.connections += 1;
        usage.transient.insert(permit.key(), permit.clone());
        TransientConnection { permit }
    }

    /// Closes the transient connections that are longest overdue.
    pub(crate) fn shed_overdue(&self) {
        let now = self.milliseconds();
        let mut usage = self.usage.lock();
        let deadlines = usage.transient.values().map(|permit| (permit.deadline.load(Relaxed), permit));
        let mut overdue: Vec<_> = deadlines.filter(|(deadline, _)| *deadline <= now).collect();
        if overdue.len() > MAX_SHED_AT_ONCE {
            overdue.select_nth_unstable_by_key(MAX_SHED_AT_ONCE, |(deadline, _)| *deadline);
            overdue.truncate(MAX_SHED_AT_ONCE);
        }
        for (_, permit) in &overdue {
            permit.deadline.store(NEVER, Relaxed);
            permit.shed.notify_one();
        }
        let count = overdue.len();
        usage.note_shed(count);
    }

    /// A negotiator with many schedds, or a process with many ports, can need more than the reserve allows for.
    fn count_other_descriptors(&'static self) {
        let mut usage = self.usage.lock();
        let is_fresh = || usage.last_counted.is_some_and(|counted| counted.elapsed() < COUNT_INTERVAL);
        if usage.connections < usage.limit / 2 || is_fresh() {
            return;
        }
        let connections_before = usage.connections;
        usage.last_counted = Some(Instant::now());
        eyrie_host::spawn_blocking(move || {
            let Some(open) = open_descriptors() else { return };
            let mut usage = self.usage.lock();
            usage.other_descriptors = open.saturating_sub(connections_before.max(usage.connections));
        });
    }

    fn milliseconds(&self) -> u64 {
        self.created.elapsed().as_millis() as u64
    }
}

impl FdUsage {
    fn reserve(&self) -> usize {
        (self.limit / 32).clamp(128, 4096).min(self.limit / 2)
    }

    /// The most accepted connections, of both kinds.
    fn max_connections(&self) -> usize {
        let for_other_uses = (self.reserve() / 2).max(self.other_descriptors + self.reserve() / 4);
        self.limit.saturating_sub(for_other_uses).max(self.reserve() / 2)
    }

    fn max_lasting(&self) -> usize {
        self.max_connections() - self.reserve() / 2
    }

    fn is_full(&self) -> bool {
        self.connections >= self.max_connections()
    }

    fn lasting(&self) -> usize {
        self.connections - self.transient.len()
    }

    fn note_shed(&mut self, count: usize) {
        self.shed_count += count as u64;
        if self.shed_count > 0 && self.last_warned.is_none_or(|warned| warned.elapsed() >= WARNING_INTERVAL) {
            self.last_warned = Some(Instant::now());
            let shed = std::mem::take(&mut self.shed_count);
            let limit = self.limit;
            let lasting = self.lasting();
            warn!(
                "short of descriptors, with {lasting} of {limit} held by lasting connections; newcomers shed since the \
                 last such line: {shed}. Raise COLLECTOR_MAX_FILE_DESCRIPTORS, and the hard limit if need be"
            );
        }
    }
}

impl FdPermit {
    /// The connection will not be shed before `grace` has passed.
    pub(crate) fn grant(&self, grace: Duration) {
        let deadline = self.budget.milliseconds().saturating_add(grace.as_millis().try_into().unwrap_or(NEVER));
        // The update fails for a connection that is exempt or has been shed, and must stay so.
        let _ = self.deadline.fetch_update(Relaxed, Relaxed, |old| (old != NEVER).then_some(deadline));
    }

    /// The connection will never be shed.
    pub(crate) fn exempt(&self) {
        self.deadline.store(NEVER, Relaxed);
    }

    /// Makes the connection a lasting one, if there is a descriptor for that.
    pub(crate) fn try_make_lasting(&self) -> bool {
        let mut usage = self.budget.usage.lock();
        if usage.transient.contains_key(&self.key()) && usage.lasting() >= usage.max_lasting() {
            return false;
        }
        usage.transient.remove(&self.key());
        drop(usage);
        self.exempt();
        true
    }

    /// Counts a connection that is closed because it could not become a lasting one.
    pub(crate) fn note_turned_away(&self, from: SocketAddr) {
        self.budget.usage.lock().note_shed(1);
        incidents::note_no_descriptor(from);
    }

    /// A permit is known by its address in memory.
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for FdPermit {
    fn drop(&mut self) {
        self.budget.usage.lock().connections -= 1;
        self.budget.freed.notify_waiters();
    }
}

impl TransientConnection {
    /// Returns when the connection must be closed to make room.
    pub(crate) async fn shed(&self) {
        self.permit.shed.notified().await;
    }
}

impl Drop for TransientConnection {
    fn drop(&mut self) {
        self.permit.budget.usage.lock().transient.remove(&self.permit.key());
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn budget(limit: usize) -> &'static FdBudget {
        Box::leak(Box::new(FdBudget::new(limit)))
    }

    fn fill_with_lasting(budget: &'static FdBudget) -> Vec<TransientConnection> {
        let connections = std::iter::repeat_with(|| budget.admit(DAY));
        connections.take_while(|connection| connection.permit.try_make_lasting()).collect()
    }

    fn is_shed(connection: &TransientConnection) -> bool {
        pin!(connection.shed()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn lasting_connections_leave_a_reserve_that_grows_with_the_other_descriptors() {
        let budget = budget(20_000);
        assert_eq!(fill_with_lasting(budget).len(), 19_376);
        budget.usage.lock().other_descriptors = 1000;
        let lasting = fill_with_lasting(budget);
        assert_eq!(lasting.len(), 18_532);
        assert!(!budget.usage.lock().is_full());
        drop(lasting);
        assert_eq!(budget.connections(), 0);
    }

    #[test]
    fn only_transient_connections_that_are_overdue_are_shed() {
        let budget = budget(1000);
        let overdue = budget.admit(Duration::ZERO);
        let in_time = budget.admit(DAY);
        let lasting = budget.admit(Duration::ZERO);
        assert!(lasting.permit.try_make_lasting());
        let exempt = budget.admit(Duration::ZERO);
        exempt.permit.exempt();
        exempt.permit.grant(Duration::ZERO);

        budget.shed_overdue();
        assert_eq!([&overdue, &in_time, &lasting, &exempt].map(is_shed), [true, false, false, false]);
    }
}
