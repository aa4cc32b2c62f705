//! Sharing out the process's descriptors.
//!
//! Lasting connections may take all but a reserve. Half of that is for passing connections, and half for files and
//! for dialling out. When there is no room for a newcomer, a passing connection that has overstayed is closed.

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

/// The most that are closed at one look.
const BATCH: usize = 32;
const LOOK_AGAIN: Duration = Duration::from_millis(50);
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) static FD_BUDGET: HostLocal<FdBudget> = HostLocal::new(|| FdBudget::new(descriptor_limit()));

pub(crate) struct FdBudget {
    opened: Instant,
    state: Mutex<State>,
    vacated: Notify,
}

#[derive(Default)]
struct State {
    limit: usize,
    /// Accepted connections, of both kinds.
    connections: usize,
    /// By the place of each in memory.
    passing: SipHashMap<usize, Arc<FdPermit>>,
    /// Descriptors that are not accepted connections, as last counted.
    others: usize,
    surveyed: Option<Instant>,
    /// Connections that were closed or turned away since the last warning.
    shed: u64,
    warned: Option<Instant>,
}

/// One accepted connection's descriptor.
pub(crate) struct FdPermit {
    room: &'static FdBudget,
    /// From when it may be closed to make room, in milliseconds since the room opened.
    due: AtomicU64,
    dismissed: Notify,
    /// See [`crate::message_budget`].
    pub(crate) unfinished: crate::message_budget::UnfinishedMessage,
}

/// Keeps a connection among the passing ones, until it stays or this is dropped.
pub(crate) struct TransientConnection(pub(crate) Arc<FdPermit>);

/// How many connections can stay open in a process with so many descriptors.
pub fn lasting_connections(limit: usize) -> usize {
    State { limit, ..State::default() }.most_lasting()
}

impl FdBudget {
    fn new(limit: usize) -> Self {
        Self { opened: Instant::now(), state: Mutex::new(State { limit, ..State::default() }), vacated: Notify::new() }
    }

    /// The limit changes with the config.
    pub(crate) fn read_limit(&self) {
        self.state.lock().limit = descriptor_limit();
    }

    pub(crate) fn connections(&self) -> usize {
        self.state.lock().connections
    }

    /// An eighth is left for accepted connections and for files.
    pub(crate) fn most_dialled(&self) -> usize {
        let state = self.state.lock();
        state.limit - (state.limit / 8).max(state.reserve())
    }

    /// Returns once there is room for one more connection.
    pub(crate) async fn make_room(&'static self) {
        self.survey();
        while self.state.lock().is_crowded() {
            let vacated = self.vacated.notified();
            self.shed();
            let _ = tokio::time::timeout(LOOK_AGAIN, vacated).await;
        }
    }

    /// Closes the passing connections that are longest overdue.
    pub(crate) fn shed(&self) {
        let now = self.clock();
        let mut state = self.state.lock();
        let dues = state.passing.values().map(|seat| (seat.due.load(Relaxed), seat));
        let mut overdue: Vec<_> = dues.filter(|(due, _)| *due <= now).collect();
        if overdue.len() > BATCH {
            overdue.select_nth_unstable_by_key(BATCH, |(due, _)| *due);
            overdue.truncate(BATCH);
        }
        for (_, seat) in &overdue {
            seat.due.store(u64::MAX, Relaxed);
            seat.dismissed.notify_one();
        }
        let count = overdue.len();
        state.note_shed(count);
    }

    pub(crate) fn enter(&'static self, grace: Duration) -> TransientConnection {
        let (due, dismissed, unfinished) = Default::default();
        let seat = Arc::new(FdPermit { room: self, due, dismissed, unfinished });
        seat.allow(grace);
        let mut state = self.state.lock();
        state.connections += 1;
        state.passing.insert(seat.place(), seat.clone());
        TransientConnection(seat)
    }

    /// A negotiator with many schedds, or many ports, can need more than the reserve allows for.
    fn survey(&'static self) {
        let mut state = self.state.lock();
        if state.connections < state.limit / 2 || state.surveyed.is_some_and(|at| at.elapsed() < SURVEY_INTERVAL) {
            return;
        }
        let before = state.connections;
        state.surveyed = Some(Instant::now());
        eyrie_host::spawn_blocking(move || {
            let Some(open) = open_descriptors() else { return };
            let mut state = self.state.lock();
            state.others = open.saturating_sub(before.max(state.connections));
        });
    }

    fn clock(&self) -> u64 {
        self.opened.elapsed().as_millis() as u64
    }
}

impl State {
    fn reserve(&self) -> usize {
        (self.limit / 32).clamp(128, 4096).min(self.limit / 2)
    }

    /// The most connections of both kinds.
    fn capacity(&self) -> usize {
        let own = (self.reserve() / 2).max(self.others + self.reserve() / 4);
        self.limit.saturating_sub(own).max(self.reserve() / 2)
    }

    fn most_lasting(&self) -> usize {
        self.capacity() - self.reserve() / 2
    }

    fn is_crowded(&self) -> bool {
        self.connections >= self.capacity()
    }

    fn lasting(&self) -> usize {
        self.connections - self.passing.len()
    }

    fn note_shed(&mut self, count: usize) {
        self.shed += count as u64;
        if self.shed > 0 && self.warned.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned = Some(Instant::now());
            let shed = std::mem::take(&mut self.shed);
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
    /// It will not be closed to make room before this much time has passed.
    pub(crate) fn allow(&self, grace: Duration) {
        let due = self.room.clock().saturating_add(grace.as_millis().try_into().unwrap_or(u64::MAX));
        // One that is spared, or already dismissed, stays so.
        let _ = self.due.fetch_update(Relaxed, Relaxed, |old| (old != u64::MAX).then_some(due));
    }

    pub(crate) fn spare(&self) {
        self.due.store(u64::MAX, Relaxed);
    }

    /// Makes it a lasting connection, if there is room for one.
    pub(crate) fn stay(&self) -> bool {
        let mut state = self.room.state.lock();
        if state.passing.contains_key(&self.place()) && state.lasting() >= state.most_lasting() {
            return false;
        }
        state.passing.remove(&self.place());
        drop(state);
        self.spare();
        true
    }

    /// Counts a connection that is closed because it could not stay.
    pub(crate) fn turn_away(&self, from: SocketAddr) {
        self.room.state.lock().note_shed(1);
        crate::incidents::note_no_room(from);
    }

    fn place(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl TransientConnection {
    pub(crate) async fn dismissed(&self) {
        self.0.dismissed.notified().await;
    }
}

impl Drop for TransientConnection {
    fn drop(&mut self) {
        self.0.room.state.lock().passing.remove(&self.0.place());
    }
}

impl Drop for FdPermit {
    fn drop(&mut self) {
        self.room.state.lock().connections -= 1;
        self.room.vacated.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);

    fn room(limit: usize) -> &'static FdBudget {
        Box::leak(Box::new(FdBudget::new(limit)))
    }

    fn fill(room: &'static FdBudget) -> Vec<TransientConnection> {
        std::iter::repeat_with(|| room.enter(DAY)).take_while(|visit| visit.0.stay()).collect()
    }

    #[test]
    fn lasting_connections_leave_a_reserve_that_grows_with_the_other_descriptors() {
        let room = room(20_000);
        assert_eq!(fill(room).len(), 19_376);
        room.state.lock().others = 1000;
        let lasting = fill(room);
        assert_eq!(lasting.len(), 18_532);
        assert!(!room.state.lock().is_crowded());
        drop(lasting);
        assert_eq!(room.connections(), 0);
    }

    #[test]
    fn only_passing_connections_that_are_overdue_are_shed() {
        let room = room(1000);
        let visits = [Duration::ZERO, DAY, Duration::ZERO, Duration::ZERO].map(|grace| room.enter(grace));
        assert!(visits[2].0.stay());
        visits[3].0.spare();
        visits[3].0.allow(Duration::ZERO);
        room.shed();
        let is_dismissed = |visit: &TransientConnection| {
            std::pin::pin!(visit.dismissed()).poll(&mut Context::from_waker(Waker::noop())).is_ready()
        };
        assert_eq!(visits.each_ref().map(is_dismissed), [true, false, false, false]);
    }
}
