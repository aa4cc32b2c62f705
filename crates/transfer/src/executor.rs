//! A bounded executor for each owner, for all blocking work on users' files.
//!
//! A call on a hung disk never returns, and keeps its thread. So that work has threads apart from the daemon's own, and
//! each owner may occupy only a few of them. A hung disk then delays the owners who use it, and nobody else.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;

/// The most work of one owner that runs at once. The rest waits, in order, and holds no thread.
const THREADS_PER_OWNER: usize = 16;
/// Enough for a thousand owners on one hung file server.
const MAX_THREADS: usize = 1024 * THREADS_PER_OWNER;

/// Only its pool of blocking threads is used. It is never dropped, so a hung thread cannot delay the daemon's exit.
static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    builder.max_blocking_threads(MAX_THREADS).thread_name("owner-files");
    builder.build().expect("a runtime without drivers opens nothing that could fail")
});

/// The threads that each owner may still take. An owner with no work is forgotten.
static ALLOWANCES: LazyLock<Mutex<HashMap<String, Weak<Semaphore>>>> = LazyLock::new(Mutex::default);

/// Runs `work`, which may block for ever, on one of the threads that `owner` may use. It does not change the thread's ids.
///
/// If the future is dropped, work that has not begun is dropped with it, and work that has begun runs to its end. A panic
/// in `work` goes on in the caller.
pub async fn on_owner_thread<T: Send + 'static>(owner: &str, work: impl FnOnce() -> T + Send + 'static) -> T {
    let permit = allowance(owner).acquire_owned().await.expect("the semaphore is never closed");
    let caller = Handle::current();
    let done = THREADS.spawn_blocking(move || {
        let _permit = permit;
        // Tasks that `work` spawns belong to the caller's runtime, since nothing drives this one.
        let _context = caller.enter();
        work()
    });
    done.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

fn allowance(owner: &str) -> Arc<Semaphore> {
    let mut allowances = ALLOWANCES.lock();
    if let Some(allowance) = allowances.get(owner).and_then(Weak::upgrade) {
        return allowance;
    }
    if allowances.len() == allowances.capacity() {
        allowances.retain(|_, allowance| allowance.strong_count() > 0);
    }
    let allowance = Arc::new(Semaphore::new(THREADS_PER_OWNER));
    allowances.insert(owner.to_owned(), Arc::downgrade(&allowance));
    allowance
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[tokio::test]
    async fn an_owner_whose_work_hangs_takes_few_threads_and_delays_nobody_else() {
        let disk = Arc::new(tokio::sync::RwLock::new(()));
        let hang = disk.write().await;
        let begun = Arc::new(AtomicUsize::new(0));
        let mut stuck = tokio::task::JoinSet::new();
        for _ in 0..1000 {
            let disk = disk.clone();
            let begun = begun.clone();
            stuck.spawn(on_owner_thread("hung", move || {
                begun.fetch_add(1, SeqCst);
                drop(disk.blocking_read());
            }));
        }
        while begun.load(SeqCst) < THREADS_PER_OWNER {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }

        assert_eq!(on_owner_thread("well", || 7).await, 7);
        assert_eq!(begun.load(SeqCst), THREADS_PER_OWNER);
        drop(hang);
        assert_eq!(stuck.join_all().await.len(), 1000);
    }
}
