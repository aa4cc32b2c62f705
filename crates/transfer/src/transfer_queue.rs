//! The transfer queue: how many large transfers may use the disk at once. Users take turns.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// An upload is what this end sends, and a download what it receives.
pub struct TransferQueue {
    uploads: Mutex<OneWayQueue>,
    downloads: Mutex<OneWayQueue>,
    threshold: AtomicU64,
}

/// The transfers of one direction that went through the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferLoad {
    pub running: usize,
    pub waiting: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum QueueDirection {
    Upload,
    Download,
}

#[derive(Default)]
struct OneWayQueue {
    limit: usize,
    running: usize,
    last_number: u64,
    /// Each user's waiting transfers, by number. The user whose turn is next comes first, and no user's list is empty.
    waiting: VecDeque<(String, BTreeMap<u64, Arc<Notify>>)>,
}

/// A place in the queue and then a turn. Dropping it gives up either.
pub(crate) struct QueuePlace<'a> {
    queue: &'a Mutex<OneWayQueue>,
    number: u64,
    wakeup: Option<Arc<Notify>>,
}

/// A turn that others may use for now. Dropping it takes the turn back, even if that is one more than the limit.
pub(crate) struct LentTurn<'a>(&'a Mutex<OneWayQueue>);

impl TransferQueue {
    /// `MAX_CONCURRENT_UPLOADS` and `MAX_CONCURRENT_DOWNLOADS`; 0 is no limit.
    pub fn new(max_uploads: usize, max_downloads: usize) -> Self {
        let queue = |limit| Mutex::new(OneWayQueue { limit, ..OneWayQueue::default() });
        Self { uploads: queue(max_uploads), downloads: queue(max_downloads), threshold: AtomicU64::new(100 << 20) }
    }

    /// Sets new limits. Transfers that are running go on.
    pub fn resize(&self, max_uploads: usize, max_downloads: usize) {
        for (queue, limit) in [(&self.uploads, max_uploads), (&self.downloads, max_downloads)] {
            let mut queue = queue.lock();
            queue.limit = limit;
            queue.start_waiting();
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

    /// `None` for a sandbox that is too small to queue.
    pub(crate) fn join(&self, direction: QueueDirection, user: &str, bytes: u64) -> Option<QueuePlace<'_>> {
        if bytes <= self.threshold.load(Ordering::Relaxed) {
            return None;
        }
        let shared = match direction {
            QueueDirection::Upload => &self.uploads,
            QueueDirection::Download => &self.downloads,
        };
        let mut queue = shared.lock();
        queue.last_number += 1;
        let number = queue.last_number;
        if queue.has_room() {
            queue.running += 1;
            return Some(QueuePlace { queue: shared, number, wakeup: None });
        }
        let wakeup = Arc::new(Notify::new());
        match queue.waiting.iter_mut().find(|(name, _)| name == user) {
            Some((_, wakeups)) => wakeups.extend([(number, wakeup.clone())]),
            None => queue.waiting.push_back((user.into(), [(number, wakeup.clone())].into())),
        }
        Some(QueuePlace { queue: shared, number, wakeup: Some(wakeup) })
    }
}

impl OneWayQueue {
    fn has_room(&self) -> bool {
        self.limit == 0 || self.running < self.limit
    }

    fn start_waiting(&mut self) {
        while self.has_room()
            && let Some((user, mut wakeups)) = self.waiting.pop_front()
            && let Some((_, wakeup)) = wakeups.pop_first()
        {
            self.running += 1;
            wakeup.notify_one();
            if !wakeups.is_empty() {
                self.waiting.push_back((user, wakeups));
            }
        }
    }

    fn load(&self) -> TransferLoad {
        TransferLoad { running: self.running, waiting: self.waiting.iter().map(|(_, wakeups)| wakeups.len()).sum() }
    }
}

impl QueuePlace<'_> {
    pub(crate) fn must_wait(&self) -> bool {
        self.wakeup.is_some()
    }

    /// Lets another transfer run meanwhile. Call this only once the turn has come.
    pub(crate) fn lend(&mut self) -> LentTurn<'_> {
        let mut queue = self.queue.lock();
        queue.running -= 1;
        queue.start_waiting();
        LentTurn(self.queue)
    }

    /// Safe to cancel.
    pub(crate) async fn wait_for_turn(&mut self) {
        if let Some(wakeup) = &self.wakeup {
            wakeup.notified().await;
            self.wakeup = None;
        }
    }
}

impl Drop for LentTurn<'_> {
    fn drop(&mut self) {
        self.0.lock().running += 1;
    }
}

impl Drop for QueuePlace<'_> {
    fn drop(&mut self) {
        let mut queue = self.queue.lock();
        if self.must_wait() && queue.waiting.iter_mut().any(|(_, wakeups)| wakeups.remove(&self.number).is_some()) {
            queue.waiting.retain(|(_, wakeups)| !wakeups.is_empty());
        } else {
            queue.running -= 1;
            queue.start_waiting();
        }
    }
}
