//! The last steps of a finished job: into the history, and out of the spool and the queue.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::Daemon;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_host::now;
use eyrie_job::{JobId, JobStatus, attr};
use eyrie_queue::{JobEvent, has_dependents, status_of};
use eyrie_transfer::command;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::error;

use crate::blocking::off_thread;
use crate::dependents::DependentRemover;
use crate::history::HistoryFile;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;
use crate::spool::Spool;
use crate::user_log::UserLogWriter;

const HISTORY_RETRY_DELAY: Duration = Duration::from_secs(2);
/// The most jobs that are written to the history at once, or looked at under the queue's lock.
const BATCH_SIZE: usize = 2000;
/// How long finished jobs wait for their spool directories to be removed. A slow one is then removed behind them.
const SPOOL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Archiver {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) user_log: UserLogWriter,
    pub(crate) spool: Spool,
    pub(crate) dependents: DependentRemover,
    /// The `GlobalJobId`s of the jobs that a crash may have left in both the queue and the history.
    pub(crate) already_recorded: HashSet<String>,
}

/// Mends the end of the history after a crash, and gives the `GlobalJobId`s of its last `finished` records. A job that is
/// in both the queue and the history is among those, if that many jobs of the queue have finished.
pub(crate) fn latest_records(history: &HistoryFile, finished: usize) -> HashSet<String> {
    if let Err(why) = history.mend() {
        error!("cannot mend the end of the history: {why}; its next record may be garbled");
    }
    history.newest_first().take(finished).filter_map(|job| job.string(attr::GLOBAL_JOB_ID).map(String::from)).collect()
}

impl Archiver {
    /// Archives each job whose end is durable.
    pub(crate) async fn run(mut self) {
        // A job with dependents comes round again through this once they are removed, so no crash can spare them.
        let (parents_tx, mut parents_rx) = mpsc::unbounded_channel();
        loop {
            let mut ids = tokio::select! {
                finished = self.queue.next_finished() => self.set_parents_aside(&finished, &parents_tx),
                Some(parents) = parents_rx.recv() => parents,
            };
            if !self.already_recorded.is_empty() {
                // These go first, or another crash could find them too far back in the history.
                ids.sort_by_cached_key(|id| !self.is_already_recorded(*id));
            }
            for batch in ids.chunks(BATCH_SIZE) {
                self.archive(batch).await;
            }
        }
    }

    async fn archive(&mut self, ids: &[JobId]) {
        let jobs = self.ads_of(ids);
        // Whoever sees a job gone will expect its last event.
        let owners = jobs.iter().filter_map(|(_, job)| job.string(attr::OWNER).map(String::from));
        self.user_log.wait_until_written(owners).await;
        // This comes before the history, since on a full SPOOL it is what makes room for that.
        self.remove_spool_directories(&jobs).await;
        let mut records = Vec::with_capacity(jobs.len());
        for (_, job) in &jobs {
            if job.string(attr::GLOBAL_JOB_ID).is_none_or(|name| !self.already_recorded.remove(&*name)) {
                records.push(history_record(job));
            }
        }
        self.append_to_history(records.into()).await;
        self.queue.update(|queue| {
            for id in ids {
                queue.send(*id, JobEvent::Archived);
            }
        });
        self.tidy_owners_directories(&jobs);
    }

    /// Gives those of the jobs that have no dependents left to remove. The others are sent to `later` when that is done.
    fn set_parents_aside(&self, ids: &[JobId], later: &mpsc::UnboundedSender<Vec<JobId>>) -> Vec<JobId> {
        let mut parents = Vec::new();
        let mut others = Vec::new();
        for (id, job) in ids.chunks(BATCH_SIZE).flat_map(|batch| self.ads_of(batch)) {
            if has_dependents(&job) {
                parents.push((id, job));
            } else {
                others.push(id);
            }
        }
        let later = later.clone();
        // Nobody receives only when the schedd is exiting, and the next start takes these jobs up again.
        self.dependents.remove_dependents_of(parents, move |ids| drop(later.send(ids)));
        others
    }

    /// Each owner's are removed by a task of their own, so that one owner's huge directory holds up nobody else.
    async fn remove_spool_directories(&self, jobs: &[(JobId, Ad)]) {
        let mut by_owner = HashMap::<_, Vec<_>>::default();
        for (id, job) in jobs {
            by_owner.entry(job.string(attr::OWNER)).or_default().push((*id, job.clone()));
        }
        // Nothing is sent: the channel closes when the last task has dropped its sender.
        let (busy_tx, mut busy_rx) = mpsc::channel::<()>(1);
        for jobs in by_owner.into_values() {
            let spool = self.spool.clone();
            let busy_tx = busy_tx.clone();
            self.daemon.spawn(async move {
                for (id, job) in &jobs {
                    spool.remove(*id, job).await;
                }
                drop(busy_tx);
            });
        }
        drop(busy_tx);
        // The tasks that are late go on by themselves.
        let _ = timeout(SPOOL_TIMEOUT, busy_rx.recv()).await;
    }

    /// Tries until it succeeds, or until the history is turned off.
    async fn append_to_history(&self, records: Arc<[Ad]>) {
        let mut is_reported = false;
        while let Some(history) = self.settings.get().history.clone() {
            let records = records.clone();
            let Err(why) = off_thread(move || history.append(&records, now())).await else { return };
            if !is_reported {
                error!("{why}; finished jobs stay in the queue until that is mended");
                is_reported = true;
            }
            sleep(HISTORY_RETRY_DELAY).await;
        }
    }

    /// For jobs that have just left the queue: removes what Eyrie put in their owners' directories. Nobody waits for that.
    fn tidy_owners_directories(&self, jobs: &[(JobId, Ad)]) {
        let mut emptied_clusters = HashSet::default();
        for (id, job) in jobs {
            // A job that completed has sent its outputs again since any crash, which removed the earlier ones.
            let may_have_partial_outputs =
                status_of(job) == JobStatus::Removed && job.attribute(attr::JOB_CURRENT_START_DATE).is_some();
            let leaves_script = job.attribute(command::PROGRAM).is_some()
                && self.queue.read(|queue| queue.cluster_ad(id.cluster).is_none())
                && emptied_clusters.insert(id.cluster);
            if !may_have_partial_outputs && !leaves_script {
                continue;
            }
            let spool = self.spool.clone();
            let id = *id;
            let job = job.clone();
            self.daemon.spawn(async move {
                // Without the owner's account there are no rights to remove anything with.
                let Ok(sandbox) = spool.owners_sandbox(id, &job).await else { return };
                sandbox.remove_partial_outputs().await;
                // A crash could bring back a job whose leaving is not saved, but only as one that has ended.
                if leaves_script {
                    sandbox.remove_script().await;
                }
            });
        }
    }

    fn is_already_recorded(&self, id: JobId) -> bool {
        let Some(job) = self.queue.ad(id) else { return false };
        job.string(attr::GLOBAL_JOB_ID).is_some_and(|name| self.already_recorded.contains(&*name))
    }

    fn ads_of(&self, ids: &[JobId]) -> Vec<(JobId, Ad)> {
        self.queue.read(|queue| ids.iter().filter_map(|id| Some((*id, queue.job(*id)?.ad().clone()))).collect())
    }
}

/// The job as the history is to have it.
fn history_record(job: &Ad) -> Ad {
    let mut ad = job.edit();
    ad.set(attr::JOB_FINISHED_HOOK_DONE, job.int(attr::JOB_FINISHED_HOOK_DONE).unwrap_or_else(now));
    if status_of(job) == JobStatus::Removed {
        ad.set("JobAbortEventLogged", 1);
    }
    ad.build()
}
