//! The last steps of a finished job: into the history, and out of the spool and the queue.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::now;
use foldhash::HashSet;
use tokio::sync::mpsc;
use tracing::error;

use crate::history::HistoryFile;
use crate::job::{JobId, Status};
use crate::{Schedd, off_thread};

const RETRY: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 2000;

impl Schedd {
    /// `recorded` are in the history already.
    pub(crate) async fn keep_retiring(
        self: Arc<Self>,
        mut finished: mpsc::UnboundedReceiver<Vec<JobId>>,
        mut recorded: HashSet<String>,
    ) {
        let mut batches = Vec::new();
        while finished.recv_many(&mut batches, AT_ONCE).await > 0 {
            let mut ids = std::mem::take(&mut batches).concat();
            if !recorded.is_empty() {
                // These go first, or another crash could find them too far back in the history.
                let queue = self.queue.lock();
                let name = |id: &JobId| queue.job(*id)?.ad.string("GlobalJobId");
                ids.sort_by_cached_key(|id| !name(id).is_some_and(|name| recorded.contains(&*name)));
            }
            for ids in ids.chunks(AT_ONCE) {
                let jobs = {
                    let queue = self.queue.lock();
                    Vec::from_iter(ids.iter().filter_map(|id| Some((*id, queue.job(*id)?.ad.clone()))))
                };
                // Whoever sees a job gone will expect its last event.
                self.letters_written(jobs.iter().filter_map(|(_, job)| job.string("Owner").map(String::from))).await;
                let is_new = |job: &&Ad| job.string("GlobalJobId").is_none_or(|id| !recorded.remove(&*id));
                self.record(jobs.iter().map(|(_, job)| job).filter(is_new).cloned().collect()).await;
                for (id, job) in &jobs {
                    self.clear_spool(*id, job).await;
                }
                self.remove_dependents(
                    jobs.iter().map(|(_, job)| job).filter(|job| Status::of(job) == Status::Removed),
                );
                let mut queue = self.queue.lock();
                ids.iter().for_each(|id| queue.forget(*id));
            }
        }
    }

    /// It tries until it can.
    async fn record(&self, jobs: Arc<[Ad]>) {
        let mut has_failed = false;
        while let Some(history) = self.settings().history.clone() {
            let jobs = jobs.clone();
            let Err(why) = off_thread(move || history.append(&jobs, now())).await else { return };
            if !std::mem::replace(&mut has_failed, true) {
                error!("cannot write to the history {why}; finished jobs stay in the queue until that is mended");
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// The `GlobalJobId`s of the latest records. A job that a crash left in both the queue and the history is among the
/// last `finished`, if that many jobs of the queue have finished.
pub(crate) fn latest_records(history: &HistoryFile, finished: usize) -> HashSet<String> {
    if let Err(why) = history.mend() {
        error!("cannot mend the end of the history: {why}; its next record may be garbled");
    }
    history.newest_first().take(finished).filter_map(|job| job.string("GlobalJobId").map(String::from)).collect()
}
