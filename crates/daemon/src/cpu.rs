//! Where the process's CPU time goes.

use std::sync::atomic::{AtomicU64, Ordering};

use eyrie_classad::AdBuilder;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

#[derive(Clone, Copy, Debug)]
pub enum Activity {
    Matching,
}

static NANOSECONDS: AtomicU64 = AtomicU64::new(0);

impl Activity {
    /// Does `work`, and counts the CPU time that this thread spends on it. That takes two system calls.
    pub fn count<T>(self, work: impl FnOnce() -> T) -> T {
        let (start, done) = (thread_time(), work());
        NANOSECONDS.fetch_add(thread_time().saturating_sub(start), Ordering::Relaxed);
        done
    }
}

pub(crate) fn describe(ad: &mut AdBuilder, total: f64) {
    ad.set("EyrieCpuTotal", total).set("EyrieCpuMatching", NANOSECONDS.load(Ordering::Relaxed) as f64 / 1e9);
}

fn thread_time() -> u64 {
    getrusage(UsageWho::RUSAGE_THREAD)
        .map_or(0, |usage| (usage.user_time() + usage.system_time()).num_nanoseconds() as u64)
}
