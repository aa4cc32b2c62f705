//! Sharing the CPU between users whose expressions may be slow.
//!
//! Work is done in slices. Each user has one slice under way at a time, and users take turns, so however much one of them
//! asks for, another waits for about one slice. Work whose caller has gone is simply never given its next slice.

use std::sync::{Arc, Weak};
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use tokio::sync::{Mutex, Semaphore};

use crate::blocking::off_thread;

const SLICE_LENGTH: Duration = Duration::from_millis(10);
/// Work that has taken this long makes way for work that has just begun, even that of the same user. Callers that do not
/// authenticate all count as one user.
const LONG_WORK: Duration = Duration::from_millis(50);
/// How many slices run at once, and how many of those may be of long work.
const THREADS: usize = 3;
const THREADS_FOR_LONG_WORK: usize = 2;

#[derive(Clone)]
pub(crate) struct TimeSlices {
    /// Whoever holds a user's lock runs that user's one slice. A lock lives while somebody holds it or waits for it.
    user_locks: Arc<parking_lot::Mutex<UserLocks>>,
    threads: Arc<Semaphore>,
    threads_for_long_work: Arc<Semaphore>,
}

type UserLocks = HashMap<(String, WorkLength), Weak<Mutex<()>>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum WorkLength {
    Short,
    Long,
}

/// The time that one query, or one round of policies, has used, and whose it is.
pub(crate) struct CpuShare {
    user: String,
    used: Duration,
}

/// Work looks at this after each evaluation, and returns once it is over.
pub(crate) struct TimeSlice {
    began: Instant,
}

impl Default for TimeSlices {
    fn default() -> Self {
        Self {
            user_locks: Arc::default(),
            threads: Semaphore::new(THREADS).into(),
            threads_for_long_work: Semaphore::new(THREADS_FOR_LONG_WORK).into(),
        }
    }
}

impl TimeSlices {
    /// Waits for the user's turn, and does one slice of work on another thread.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        share: &mut CpuShare,
        work: impl FnOnce(&TimeSlice) -> T + Send + 'static,
    ) -> T {
        let length = if share.used >= LONG_WORK { WorkLength::Long } else { WorkLength::Short };
        let user_lock = self.user_lock(&share.user, length).lock_owned().await;
        let long_work_permit = match length {
            WorkLength::Long => Some(self.threads_for_long_work.clone().acquire_owned().await),
            WorkLength::Short => None,
        };
        let thread_permit = self.threads.clone().acquire_owned().await;
        let (done, took) = off_thread(move || {
            // The thread keeps these, since it goes on to the end of the slice when the caller is dropped.
            let _held = (user_lock, long_work_permit, thread_permit);
            let slice = TimeSlice { began: Instant::now() };
            (work(&slice), slice.began.elapsed())
        })
        .await;
        share.used += took;
        done
    }

    /// For work that cannot be cut into slices. It takes none of the slices' threads, and waits only for other work with
    /// the same key.
    pub(crate) async fn run_serially<T: Send + 'static>(
        &self,
        key: String,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let lock = self.user_lock(&key, WorkLength::Long).lock_owned().await;
        off_thread(move || {
            let _held = lock;
            work()
        })
        .await
    }

    fn user_lock(&self, user: &str, length: WorkLength) -> Arc<Mutex<()>> {
        let mut locks = self.user_locks.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let entry = locks.entry((user.into(), length)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let lock = Arc::default();
            *entry = Arc::downgrade(&lock);
            lock
        })
    }
}

impl CpuShare {
    pub(crate) fn of(user: impl Into<String>) -> Self {
        Self { user: user.into(), used: Duration::ZERO }
    }
}

impl TimeSlice {
    pub(crate) fn is_over(&self) -> bool {
        self.began.elapsed() >= SLICE_LENGTH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_is_stuck_holds_up_neither_another_user_nor_its_own_users_short_work() {
        let slices = TimeSlices::default();
        let gate = Arc::new(parking_lot::RwLock::new(()));
        let (entered, mut has_entered) = tokio::sync::mpsc::unbounded_channel();
        let (open, opened) = std::sync::mpsc::channel::<()>();
        let (closed, is_closed) = tokio::sync::oneshot::channel();
        let held = gate.clone();
        std::thread::spawn(move || {
            let _shut = held.write();
            closed.send(()).unwrap();
            opened.recv().unwrap();
        });
        is_closed.await.unwrap();
        let mut stuck = tokio::task::JoinSet::new();
        for user in ["alice", "eve", "mallory"].repeat(10) {
            let slices = slices.clone();
            let gate = gate.clone();
            let entered = entered.clone();
            stuck.spawn(async move {
                let work = move |_: &TimeSlice| {
                    entered.send(()).unwrap();
                    drop(gate.read());
                };
                slices.run(&mut CpuShare { user: user.into(), used: LONG_WORK }, work).await;
            });
        }
        for _ in 0..THREADS_FOR_LONG_WORK {
            has_entered.recv().await;
        }
        for user in ["bob", "alice"] {
            assert_eq!(slices.run(&mut CpuShare::of(user), |_| 7).await, 7);
        }
        stuck.shutdown().await;
        open.send(()).unwrap();
        drop(entered);
        assert_eq!(has_entered.recv().await, None, "work whose caller had gone was begun");
    }
}
