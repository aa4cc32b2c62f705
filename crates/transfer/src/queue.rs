//! The transfer queue: how many large transfers may use the disk at once. Users take turns.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// An upload is what this end sends, and a download what it receives.
pub struct TransferQueue {
    uploads: Mutex<Lane>,
    downloads: Mutex<Lane>,
    threshold: AtomicU64,
}

/// The transfers of one direction that went through the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferLoad {
    pub running: usize,
    pub waiting: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Upload,
    Download,
}

#[derive(Default)]
struct Lane {
    limit: usize,
    running: usize,
    tickets: u64,
    /// Whose turn is next comes first. No user's list is empty.
    waiting: VecDeque<(String, BTreeMap<u64, Arc<Notify>>)>,
}

/// A place in the queue and then a turn. Dropping it gives up either.
pub(crate) struct Ticket<'a> {
    lane: &'a Mutex<Lane>,
    number: u64,
    call: Option<Arc<Notify>>,
}

/// A turn that others may use for now. Dropping it takes the turn back, even if that is one more than the limit.
pub(crate) struct Lent<'a>(&'a Mutex<Lane>);

impl TransferQueue {
    /// `MAX_CONCURRENT_UPLOADS` and `MAX_CONCURRENT_DOWNLOADS`; 0 is no limit.
    pub fn new(max_uploads: usize, max_downloads: usize) -> Self {
        let lane = |limit| Mutex::new(Lane { limit, ..Lane::default() });
        Self { uploads: lane(max_uploads), downloads: lane(max_downloads), threshold: AtomicU64::new(100 << 20) }
    }

    /// Transfers that are running go on.
    pub fn resize(&self, max_uploads: usize, max_downloads: usize) {
        for (lane, limit) in [(&self.uploads, max_uploads), (&self.downloads, max_downloads)] {
            let mut lane = lane.lock();
            lane.limit = limit;
            lane.admit();
        }
    }

    /// `BYTES_REQUIRED_TO_QUEUE_FOR_TRANSFER`: a sandbox of at most this size does not queue. It starts as 100 MiB.
    pub fn set_threshold(&self, bytes: u64) {
        self.threshold.store(bytes, Ordering::Relaxed);
    }

    pub fn uploads(&self) -> TransferLoad {
        self.uploads.lock().load()
    }

    pub fn downloads(&self) -> TransferLoad {
        self.downloads.lock().load()
    }

    pub(crate) fn join(&self, direction: Direction, user: &str, bytes: u64) -> Option<Ticket<'_>> {
        if bytes <= self.threshold.load(Ordering::Relaxed) {
            return None;
        }
        let shared = match direction {
            Direction::Upload => &self.uploads,
            Direction::Download => &self.downloads,
        };
        let mut lane = shared.lock();
        lane.tickets += 1;
        let number = lane.tickets;
        if lane.has_room() {
            lane.running += 1;
            return Some(Ticket { lane: shared, number, call: None });
        }
        let call = Arc::new(Notify::new());
        match lane.waiting.iter_mut().find(|(name, _)| name == user) {
            Some((_, calls)) => calls.extend([(number, call.clone())]),
            None => lane.waiting.push_back((user.into(), [(number, call.clone())].into())),
        }
        Some(Ticket { lane: shared, number, call: Some(call) })
    }
}

impl Lane {
    fn has_room(&self) -> bool {
        self.limit == 0 || self.running < self.limit
    }

    fn admit(&mut self) {
        while self.has_room()
            && let Some((user, mut calls)) = self.waiting.pop_front()
            && let Some((_, call)) = calls.pop_first()
        {
            self.running += 1;
            call.notify_one();
            if !calls.is_empty() {
                self.waiting.push_back((user, calls));
            }
        }
    }

    fn load(&self) -> TransferLoad {
        TransferLoad { running: self.running, waiting: self.waiting.iter().map(|(_, calls)| calls.len()).sum() }
    }
}

impl Ticket<'_> {
    pub(crate) fn must_wait(&self) -> bool {
        self.call.is_some()
    }

    /// Only once the turn has come.
    pub(crate) fn lend(&mut self) -> Lent<'_> {
        let mut lane = self.lane.lock();
        lane.running -= 1;
        lane.admit();
        Lent(self.lane)
    }

    /// Safe to cancel.
    pub(crate) async fn turn(&mut self) {
        if let Some(call) = &self.call {
            call.notified().await;
            self.call = None;
        }
    }
}

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.0.lock().running += 1;
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut lane = self.lane.lock();
        if self.must_wait() && lane.waiting.iter_mut().any(|(_, calls)| calls.remove(&self.number).is_some()) {
            lane.waiting.retain(|(_, calls)| !calls.is_empty());
        } else {
            lane.running -= 1;
            lane.admit();
        }
    }
}
