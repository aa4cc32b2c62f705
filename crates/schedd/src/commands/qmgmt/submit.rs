//! From a transaction's new clusters to jobs that are ready to be saved.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_daemon::Daemon;
use eyrie_host::now;
use eyrie_queue::{Admission, JobRow, JobSubmitter};
use eyrie_transfer::spooled_attributes;

use super::refusal::QmgmtRefusal;
use super::transaction::QueueTransaction;
use crate::access::Caller;
use crate::database::QueueChanges;
use crate::queue::QueueHandle;
use crate::schedd_ad::ScheddAds;
use crate::settings::SharedSettings;
use crate::spool::Spool;
use crate::time_slices::TimeSlices;
use crate::user_log::format_events;

/// The attribute that a job has only if its files are to be spooled.
const SUBMIT_IWD: &str = "SUBMIT_Iwd";

/// Takes new jobs through the queue's [`Admission`], away from the I/O threads and from the queue's lock.
#[derive(Clone)]
pub(crate) struct JobAdmitter {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) ads: Arc<ScheddAds>,
    pub(crate) spool: Spool,
    pub(crate) time_slices: TimeSlices,
}

/// A transaction whose new jobs have been admitted.
pub(super) struct AdmittedTransaction {
    /// The new clusters and jobs, and their events.
    pub(super) changes: QueueChanges,
    pub(super) warning: Option<String>,
    /// It now has only the edits of jobs that are queued already.
    pub(super) rest: QueueTransaction,
}

impl JobAdmitter {
    /// `token` has the `AuthToken*` attributes of the token with which `caller` authenticated.
    pub(super) async fn admit(
        &self,
        transaction: QueueTransaction,
        caller: &Caller,
        token: &Ad,
    ) -> Result<AdmittedTransaction, QmgmtRefusal> {
        let Some(first) = transaction.submitters().next() else {
            return Ok(AdmittedTransaction { changes: QueueChanges::default(), warning: None, rest: transaction });
        };
        // Others may have submitted, and the user may have been disabled, since the transaction began.
        self.check_limits(&first.user, transaction.new_jobs())?;
        let users = self.queue.read(|queue| queue.users().clone());
        for submitter in transaction.submitters() {
            users.check_user(&submitter.user)?;
        }
        let admitter = self.clone();
        let token = token.clone();
        let make_jobs = move || admitter.make_jobs(transaction, &token);
        let admitted = self.time_slices.run_serially(format!("the submits of {}", caller.user), make_jobs).await?;
        for (id, row) in &admitted.changes.jobs {
            if let Some(JobRow { ad, .. }) = row
                && ad.attribute(SUBMIT_IWD).is_some()
            {
                self.spool.create(*id, ad).await?;
            }
        }
        Ok(admitted)
    }

    /// Checks `MAX_JOBS_SUBMITTED` and its kin for so many new jobs.
    pub(super) fn check_limits(&self, user: &str, new_jobs: i64) -> Result<(), QmgmtRefusal> {
        let settings = self.settings.get();
        let rules = &settings.queue.admission;
        self.queue.read(|queue| rules.check_limits(queue.counts(), user, new_jobs)).map_err(QmgmtRefusal::Limit)
    }

    fn make_jobs(&self, mut transaction: QueueTransaction, token: &Ad) -> Result<AdmittedTransaction, QmgmtRefusal> {
        let admission = Admission {
            settings: &self.settings.get().queue,
            users: &self.queue.read(|queue| queue.users().clone()),
            schedd_ad: &self.ads.schedd_ad(),
            schedd_name: self.ads.name(),
            schedd_address: &self.daemon.direct_address().to_string(),
            spooled_attributes: &|id, job| spooled_attributes(job, &self.spool.job_directory(id)),
            now: now(),
        };
        let mut changes = QueueChanges::default();
        let mut log_entries = Vec::new();
        let mut warning = None;
        while let Some(staged) = transaction.take_new_cluster() {
            if staged.jobs.is_empty() {
                continue;
            }
            let submitter = JobSubmitter { user: &staged.submitter.user, owner: staged.submitter.name(), token };
            let cluster = admission.cluster(staged.number, &submitter, &staged.lines, staged.jobs.len())?;
            for (proc, lines) in &staged.jobs {
                let job = admission.job(&cluster, *proc, lines)?;
                warning = job.warning.or(warning);
                log_entries.extend(job.log_entries);
                changes.jobs.push((job.id, Some(JobRow { ad: job.ad, cluster: cluster.ad.clone(), claim: None })));
            }
            changes.clusters.push((staged.number, Some(cluster.ad.clone())));
            changes.next_cluster = staged.number + 1;
        }
        changes.events = format_events(&log_entries).into_iter().map(|events| (0, events)).collect();
        Ok(AdmittedTransaction { changes, warning, rest: transaction })
    }
}
