//! Work that blocks or computes at length.

use tokio::task::JoinHandle;

/// Runs `work` away from the I/O threads.
pub fn spawn_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    tokio::task::spawn_blocking(work)
}
