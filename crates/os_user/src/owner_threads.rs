//! A bounded executor for each owner, for all blocking work on users' files.
//!
//! A call on a hung disk never returns, and keeps its thread. So that work has threads apart from the daemon's own, and
//! each owner may occupy only a few of them. A hung disk then delays the owners who use it, and nobody else.

use std::sync::{Arc, LazyLock, Weak};

use eyrie_host::HostLocal;
use eyrie_host::hash::SipHashMap;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};
use tokio::sync::Semaphore;

/// The most work of one owner that runs at once. The rest waits, in order, and holds no thread.
const THREADS_PER_OWNER: usize = 16;
/// Enough for a thousand owners on one hung file server.
const MAX_THREADS: usize = 1024 * THREADS_PER_OWNER;

/// A runtime of which only the pool of blocking threads is used. It is never dropped, so a hung thread cannot delay
/// the daemon's exit.
static THREADS: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_current_thread();
    builder.max_blocking_threads(MAX_THREADS).thread_name("owner-files");
    builder.build().expect("a runtime without drivers opens nothing that could fail")
});

/// One value for each owner, which is forgotten when nothing uses it.
type ByOwner<T> = HostLocal<Mutex<SipHashMap<String, Weak<T>>>>;

/// The threads that each owner may still take.
static THREAD_PERMITS: ByOwner<Semaphore> = HostLocal::new(Mutex::default);
static LOCKS: ByOwner<Mutex<()>> = HostLocal::new(Mutex::default);

/// Runs `work`, which may block for ever, on one of the threads that `owner` may use. It does not change the thread's ids.
///
/// If the future is dropped, work that has not begun is dropped with it, and work that has begun runs to its end. A panic
/// in `work` goes on in the caller.
pub async fn on_owner_thread<T: Send + 'static>(owner: &str, work: impl FnOnce() -> T + Send + 'static) -> T {
    let permits = of_owner(&THREAD_PERMITS, owner, || Semaphore::new(THREADS_PER_OWNER));
    let permit = permits.acquire_owned().await.expect("the semaphore is never closed");
    let caller = Handle::current();
    let is_daemon = caller.runtime_flavor() == RuntimeFlavor::MultiThread;
    let work = move || {
        let _permit = permit;
        // Tasks that `work` spawns belong to the caller's runtime, since nothing drives the other.
        let _context = caller.enter();
        work()
    };
    // A runtime with one thread is a test's, whose paused clock waits only for that runtime's own threads.
    let done = if is_daemon { THREADS.spawn_blocking(work) } else { eyrie_host::spawn_blocking(work) };
    done.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Runs `work` on this thread, while no other such work of this owner runs.
pub fn exclusively<T>(owner: &str, work: impl FnOnce() -> T) -> T {
    let lock = of_owner(&LOCKS, owner, Mutex::default);
    let _held = lock.lock();
    work()
}

/// The value that `owner` has in `all`, which `make` supplies if nothing is using one.
fn of_owner<T: Send + Sync + 'static>(all: &ByOwner<T>, owner: &str, make: impl FnOnce() -> T) -> Arc<T> {
    let mut all = all.lock();
    if let Some(known) = all.get(owner).and_then(Weak::upgrade) {
        return known;
    }
    if all.len() == all.capacity() {
        all.retain(|_, value| value.strong_count() > 0);
    }
    let made = Arc::new(make());
    all.insert(owner.to_owned(), Arc::downgrade(&made));
    made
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
