//! Where the process's CPU time goes, summed by activity.
//!
//! Measurements nest, and time counts for the innermost.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::process::thread_cpu_time;

/// A kind of work. Its name is part of the attribute that reports it, such as `EyrieCpuUpdates`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CpuActivity {
    Handshakes,
    Updates,
    Queries,
    Ccb,
    Forwarding,
    Housekeeping,
    Matching,
    Accounts,
}

/// The total of each activity. CPU time belongs to the real process, so a simulated one counts none.
static NANOSECONDS: [AtomicU64; CpuActivity::ALL.len()] = [const { AtomicU64::new(0) }; CpuActivity::ALL.len()];

thread_local! {
    /// All that this thread has counted. What it grows by during a measurement belongs to inner ones.
    static COUNTED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

impl CpuActivity {
    pub const ALL: [Self; 8] = [
        Self::Handshakes,
        Self::Updates,
        Self::Queries,
        Self::Ccb,
        Self::Forwarding,
        Self::Housekeeping,
        Self::Matching,
        Self::Accounts,
    ];

    /// Does `work`, and counts the CPU time that this thread spends on it. That takes two system calls.
    pub fn count<T>(self, work: impl FnOnce() -> T) -> T {
        let start = thread_cpu_time();
        self.measure(work, || thread_cpu_time().saturating_sub(start))
    }

    /// Awaits `work`, and counts the time inside its polls. Updates are too many to afford a system call, so
    /// theirs is the time on the clock, which includes any wait for a core.
    pub fn watch<F: Future + Unpin>(self, mut work: F) -> impl Future<Output = F::Output> + Unpin {
        poll_fn(move |context| {
            let poll = || Pin::new(&mut work).poll(context);
            if self != Self::Updates {
                return self.count(poll);
            }
            let start = Instant::now();
            self.measure(poll, || start.elapsed())
        })
    }

    /// The CPU time that has counted for this activity since the process started.
    pub fn total(self) -> Duration {
        Duration::from_nanos(NANOSECONDS[self as usize].load(Relaxed))
    }

    fn measure<T>(self, work: impl FnOnce() -> T, elapsed: impl FnOnce() -> Duration) -> T {
        let before = COUNTED.get();
        let done = work();
        let own = elapsed().saturating_sub(COUNTED.get() - before);
        COUNTED.set(COUNTED.get() + own);
        NANOSECONDS[self as usize].fetch_add(own.as_nanos() as u64, Relaxed);
        done
    }
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;

    const UNIT: Duration = Duration::from_millis(20);

    fn burn(time: Duration) {
        let start = thread_cpu_time();
        while thread_cpu_time() - start < time {}
    }

    #[test]
    fn time_counts_once_for_the_innermost_activity_and_sleep_not_at_all() {
        CpuActivity::Matching.count(|| {
            burn(UNIT);
            CpuActivity::Accounts.count(|| burn(3 * UNIT));
            std::thread::sleep(3 * UNIT);
        });
        assert!((UNIT..2 * UNIT).contains(&CpuActivity::Matching.total()), "{:?}", CpuActivity::Matching.total());
        assert!((3 * UNIT..4 * UNIT).contains(&CpuActivity::Accounts.total()), "{:?}", CpuActivity::Accounts.total());
    }

    #[test]
    fn a_task_counts_only_while_it_is_polled() {
        for activity in [CpuActivity::Queries, CpuActivity::Updates] {
            let mut task = Box::pin(activity.watch(poll_fn(|_| {
                burn(UNIT);
                Poll::<()>::Pending
            })));
            let start = Instant::now();
            assert!(task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            let polled = start.elapsed();
            burn(UNIT);
            drop(task);
            assert!((UNIT..polled + UNIT / 2).contains(&activity.total()), "{activity:?}: {:?}", activity.total());
        }
    }
}
