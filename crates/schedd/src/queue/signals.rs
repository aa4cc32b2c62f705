//! How the queue's effects wake the tasks that carry them out.

use eyrie_job::JobId;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct QueueSignals {
    /// There are changes to save.
    pub(crate) save: Notify,
    /// The schedd's ads are out of date.
    pub(crate) advertise: Notify,
    /// A job has become idle, so the negotiator should be asked for a cycle.
    pub(crate) reschedule: Notify,
    /// A job has become idle. This wakes all the claims that wait for one, and no claim that waits later.
    pub(crate) idle_job: Notify,
    /// A job of the scheduler universe may be able to start.
    pub(crate) local_jobs: Notify,
    /// A job of the grid universe has changed its status.
    pub(crate) ec2_jobs: Notify,
    /// A job has begun to cool down.
    pub(super) cool_down: Notify,
    pub(super) finished: JobIdInbox,
    pub(super) undecided: JobIdInbox,
    pub(super) with_dependents: JobIdInbox,
}

/// Jobs that wait for one task, which takes all of them at a time.
#[derive(Default)]
pub(super) struct JobIdInbox {
    ids: Mutex<Vec<JobId>>,
    added: Notify,
}

impl JobIdInbox {
    pub(super) fn add(&self, ids: impl IntoIterator<Item = JobId>) {
        self.ids.lock().extend(ids);
        self.added.notify_one();
    }

    /// Waits until there is at least one job. None is lost if the future is dropped.
    pub(super) async fn take(&self) -> Vec<JobId> {
        loop {
            let ids = std::mem::take(&mut *self.ids.lock());
            if !ids.is_empty() {
                return ids;
            }
            self.added.notified().await;
        }
    }
}
