//! Waiting for work that takes long, without holding up an I/O thread or outliving the tool that asked for it.

use eyrie_wire::{Stream, WireError};

/// Runs what computes at length, or waits for the disk, away from the I/O threads.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match eyrie_host::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Drops `work` if the tool that waits for it hangs up.
pub(crate) async fn while_connected<T>(stream: &mut Stream, work: impl Future<Output = T>) -> Result<T, WireError> {
    tokio::select! {
        biased;
        done = work => Ok(done),
        Err(why) = stream.readable() => Err(why),
    }
}
