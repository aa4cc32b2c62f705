//! Deciding when the schedd may exit. After `condor_off -peaceful` it starts no job, and exits when the last has ended.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use eyrie_host::Instant;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::claim::ClaimTable;
use crate::queue::QueueHandle;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a peaceful stop waits for its claims to be released, once no job runs.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// How the schedd is told to stop. Jobs on workers run on through the last two, for the next start to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheddShutdown {
    Peaceful,
    Graceful,
    Fast,
}

pub(crate) struct ExitControl {
    queue: QueueHandle,
    claims: Arc<ClaimTable>,
    /// Whether a graceful stop waits for the running jobs.
    is_peaceful: AtomicBool,
    exit_requested: Notify,
}

impl ExitControl {
    pub(crate) fn new(queue: &QueueHandle, claims: &Arc<ClaimTable>) -> Self {
        Self {
            queue: queue.clone(),
            claims: claims.clone(),
            is_peaceful: AtomicBool::new(false),
            exit_requested: Notify::new(),
        }
    }

    /// Sets how a later stop goes. `Graceful` leaves a peaceful stop peaceful, as it does in HTCondor.
    pub(crate) fn set_mode(&self, mode: ScheddShutdown) {
        match mode {
            ScheddShutdown::Peaceful => self.is_peaceful.store(true, Relaxed),
            ScheddShutdown::Graceful => {}
            ScheddShutdown::Fast => self.is_peaceful.store(false, Relaxed),
        }
    }

    /// True if the schedd may be stopped now. Otherwise it asks to exit once its running jobs have ended.
    pub(crate) fn begin_stop(&self, mode: ScheddShutdown) -> bool {
        self.set_mode(mode);
        if !self.is_peaceful.load(Relaxed) {
            return true;
        }
        self.queue.stop_starting();
        self.request_exit();
        !self.has_running_jobs()
    }

    pub(crate) fn request_exit(&self) {
        self.exit_requested.notify_one();
    }

    /// Returns once an exit has been asked for, and nothing stands in its way.
    pub(crate) async fn wait_until_due(&self) {
        self.exit_requested.notified().await;
        while self.is_peaceful.load(Relaxed) && self.has_running_jobs() {
            sleep(POLL_INTERVAL).await;
        }
        // The slots are given back first, or they would idle until their leases end.
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        while self.is_peaceful.load(Relaxed) && !self.claims.is_empty() && Instant::now() < deadline {
            sleep(POLL_INTERVAL).await;
        }
    }

    fn has_running_jobs(&self) -> bool {
        self.queue.read(|queue| queue.has_running_jobs())
    }
}
