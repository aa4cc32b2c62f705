//! The last steps of a finished job: into the history, and out of the spool and the queue.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_host::now;
use eyrie_job::attr;
use tokio::sync::mpsc;
use tracing::error;

use crate::history::HistoryFile;
use crate::job::{JobId, Status};
use crate::{Schedd, off_thread};

const RETRY: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 2000;
/// How long finished jobs wait for their spool directories to be cleared. A slow one is then cleared behind them.
const SPOOL_TIMEOUT: Duration = Duration::from_secs(2);
/// When all was done that follows from the job's end.
const FINISHED: &str = "JobFinishedHookDone";

impl Schedd {
    /// `recorded` are in the history already.
    pub(crate) async fn keep_retiring(
        self: Arc<Self>,
        mut finished: mpsc::UnboundedReceiver<Vec<JobId>>,
        mut recorded: HashSet<String>,
    ) {
        let mut batches = Vec::new();
        // A job with dependents comes round again through this once they are removed, so no crash can spare them.
        let (dependents_removed, mut returning) = mpsc::unbounded_channel();
        loop {
            let mut ids = tokio::select! {
                count = finished.recv_many(&mut batches, AT_ONCE) => {
                    if count == 0 {
                        return;
                    }
                    self.set_leaders_aside(std::mem::take(&mut batches).concat(), &dependents_removed)
                }
                Some(leaders) = returning.recv() => leaders,
            };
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
                self.letters_written(jobs.iter().filter_map(|(_, job)| job.string(attr::OWNER).map(String::from)))
                    .await;
                // This comes first, since on a full SPOOL it is what makes room for the history.
                self.clear_spools(&jobs).await;
                let is_new = |job: &&Ad| job.string("GlobalJobId").is_none_or(|id| !recorded.remove(&*id));
                self.record(jobs.iter().map(|(_, job)| job).filter(is_new).map(as_recorded).collect()).await;
                let mut queue = self.queue.lock();
                ids.iter().for_each(|id| queue.forget(*id));
                self.tidy_users_folders(&jobs, &queue);
            }
        }
    }

    /// Gives those of the jobs that have no dependents left to remove. The others are sent to `later` when that is done.
    fn set_leaders_aside(self: &Arc<Self>, ids: Vec<JobId>, later: &mpsc::UnboundedSender<Vec<JobId>>) -> Vec<JobId> {
        let mut leaders = Vec::new();
        let mut others = Vec::new();
        for ids in ids.chunks(AT_ONCE) {
            let queue = self.queue.lock();
            for id in ids {
                match queue.job(*id).filter(|job| has_dependents(&job.ad)) {
                    Some(job) => leaders.push((*id, job.ad.clone())),
                    None => others.push(*id),
                }
            }
        }
        let later = later.clone();
        // Nobody receives only when the schedd is exiting, and the next start takes these jobs up again.
        self.remove_dependents(leaders, move |ids| _ = later.send(ids));
        others
    }

    /// For a job whose run has ended for good. If it stays in the queue, what follows from its end does not wait.
    pub(crate) fn finish_lingering(self: &Arc<Self>, id: JobId) {
        let mut queue = self.queue.lock();
        let Some(job) = queue.job(id).map(|job| job.ad.clone()) else { return };
        // A job that is leaving cannot be changed.
        if !queue.annotate(id, |_, _| {}) {
            return;
        }
        drop(queue);
        let schedd = self.clone();
        let mark = move |_| _ = schedd.queue.lock().edit_job(id, |job| _ = job.ad.set(FINISHED, job.now));
        if has_dependents(&job) { self.remove_dependents(vec![(id, job)], mark) } else { mark(vec![id]) }
    }

    /// Each owner's are cleared by a task of their own, so that one owner's huge directory holds up nobody else.
    async fn clear_spools(self: &Arc<Self>, jobs: &[(JobId, Ad)]) {
        let mut by_owner = HashMap::<_, Vec<_>>::default();
        for (id, job) in jobs {
            by_owner.entry(job.string(attr::OWNER)).or_default().push((*id, job.clone()));
        }
        let (is_busy, mut all_done) = mpsc::channel::<()>(1);
        for jobs in by_owner.into_values() {
            let schedd = self.clone();
            let is_busy = is_busy.clone();
            self.daemon.spawn(async move {
                for (id, job) in &jobs {
                    schedd.clear_spool(*id, job).await;
                }
                drop(is_busy);
            });
        }
        drop(is_busy);
        let _ = tokio::time::timeout(SPOOL_TIMEOUT, all_done.recv()).await;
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

fn has_dependents(job: &Ad) -> bool {
    job.attribute(attr::OTHER_JOB_REMOVE_REQUIREMENTS).is_some() && job.attribute(FINISHED).is_none()
}

/// The job as the history is to have it.
fn as_recorded(job: &Ad) -> Ad {
    let mut ad = job.edit();
    ad.set(FINISHED, job.int(FINISHED).unwrap_or_else(now));
    if Status::of(job) == Status::Removed {
        ad.set("JobAbortEventLogged", 1);
    }
    ad.build()
}

/// The `GlobalJobId`s of the latest records. A job that a crash left in both the queue and the history is among the
/// last `finished`, if that many jobs of the queue have finished.
pub(crate) fn latest_records(history: &HistoryFile, finished: usize) -> HashSet<String> {
    if let Err(why) = history.mend() {
        error!("cannot mend the end of the history: {why}; its next record may be garbled");
    }
    history.newest_first().take(finished).filter_map(|job| job.string("GlobalJobId").map(String::from)).collect()
}
