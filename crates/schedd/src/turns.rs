//! Sharing the CPU between users whose expressions may be slow.
//!
//! Work is done in slices. Each user has one slice under way at a time, and users take turns, so however much one of them
//! asks for, another waits for about one slice. Work whose caller has gone is simply never given its next slice.

use std::sync::{Arc, Weak};
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use tokio::sync::{Mutex, Semaphore};

use crate::off_thread;

const SLICE: Duration = Duration::from_millis(10);
/// Work that has taken this long makes way for work that has just begun, even that of the same user. Callers that do not
/// authenticate all count as one user.
const LONG: Duration = Duration::from_millis(50);
/// How many slices run at once, and how many of those may be of long work.
const THREADS: usize = 3;
const THREADS_FOR_LONG: usize = 2;

/// By user, and by whether the work is long. A line lives while somebody waits in it.
type Lines = HashMap<(String, bool), Weak<Mutex<()>>>;

pub(crate) struct Turns {
    lines: parking_lot::Mutex<Lines>,
    threads: Arc<Semaphore>,
    threads_for_long: Arc<Semaphore>,
}

/// One query's, or one sweep's, use of the turns.
pub(crate) struct Share {
    user: String,
    used: Duration,
}

/// Work looks at this after each evaluation, and returns once it is over.
pub(crate) struct Slice(Instant);

impl Default for Turns {
    fn default() -> Self {
        Self {
            lines: parking_lot::Mutex::default(),
            threads: Semaphore::new(THREADS).into(),
            threads_for_long: Semaphore::new(THREADS_FOR_LONG).into(),
        }
    }
}

impl Turns {
    /// Waits for the user's turn, and does one slice of work on another thread.
    pub(crate) async fn take<T: Send + 'static>(
        &self,
        share: &mut Share,
        work: impl FnOnce(&Slice) -> T + Send + 'static,
    ) -> T {
        let is_long = share.used >= LONG;
        let place_in_line = self.line(&share.user, is_long).lock_owned().await;
        let for_long = if is_long { Some(self.threads_for_long.clone().acquire_owned().await) } else { None };
        let thread = self.threads.clone().acquire_owned().await;
        let (done, took) = off_thread(move || {
            // The thread keeps these, since it goes on to the end of the slice when the caller is dropped.
            let _turn = (place_in_line, for_long, thread);
            let slice = Slice(Instant::now());
            (work(&slice), slice.0.elapsed())
        })
        .await;
        share.used += took;
        done
    }

    /// For work that cannot be cut into slices. It takes none of the turns' threads, and waits only for its own line.
    pub(crate) async fn one_at_a_time<T: Send + 'static>(
        &self,
        line: String,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let place_in_line = self.line(&line, true).lock_owned().await;
        off_thread(move || {
            let _turn = place_in_line;
            work()
        })
        .await
    }

    fn line(&self, user: &str, is_long: bool) -> Arc<Mutex<()>> {
        let mut lines = self.lines.lock();
        if lines.len() == lines.capacity() {
            lines.retain(|_, line| line.strong_count() > 0);
        }
        let entry = lines.entry((user.into(), is_long)).or_default();
        entry.upgrade().unwrap_or_else(|| {
            let line = Arc::default();
            *entry = Arc::downgrade(&line);
            line
        })
    }
}

impl Share {
    pub(crate) fn of(user: impl Into<String>) -> Self {
        Self { user: user.into(), used: Duration::ZERO }
    }
}

impl Slice {
    pub(crate) fn is_over(&self) -> bool {
        self.0.elapsed() >= SLICE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_is_stuck_holds_up_neither_another_user_nor_its_own_users_short_work() {
        let turns = Arc::new(Turns::default());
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
            let turns = turns.clone();
            let gate = gate.clone();
            let entered = entered.clone();
            stuck.spawn(async move {
                let work = move |_: &Slice| {
                    entered.send(()).unwrap();
                    drop(gate.read());
                };
                turns.take(&mut Share { user: user.into(), used: LONG }, work).await;
            });
        }
        for _ in 0..THREADS_FOR_LONG {
            has_entered.recv().await;
        }
        for user in ["bob", "alice"] {
            assert_eq!(turns.take(&mut Share::of(user), |_| 7).await, 7);
        }
        stuck.shutdown().await;
        open.send(()).unwrap();
        drop(entered);
        assert_eq!(has_entered.recv().await, None, "work whose caller had gone was begun");
    }
}
