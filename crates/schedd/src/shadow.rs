//! The shadow: the submit side of one run of a job on a claimed slot. HTCondor spends a process on each, and Eyrie a
//! part of the claim's task.
//!
//! A run has these stages, each of them a function here:
//!
//! 1. [`Shadows::mark_running`] fills in `$$()` from the slot, and records the match in the queue.
//! 2. [`Shadow::new`] prepares for the job's file transfers.
//! 3. [`Shadows::check_ready`] waits until the claim is saved, and checks the job's directory.
//! 4. [`ScheddClaim::activate`] has the startd start a starter.
//! 5. [`Shadow::supervise`] answers the starter's calls, reconnects to it, and applies the job's policy.
//! 6. [`Shadows::conclude`] gives the job back to the queue, and acknowledges its end once that is saved.
//!
//! After a restart of the schedd, a run that was under way goes through stages 2, 5 and 6.

mod calls;
mod expand;
mod match_attributes;
mod reconnect;
mod state;
mod supervise;
mod usage;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Name, path_from_text};
use eyrie_daemon::Daemon;
use eyrie_host::{Instant, now};
use eyrie_job::starter_call::ShadowReply;
use eyrie_job::{HoldCode, JobId, JobStatus, RunsOn, StopReason, attr};
use eyrie_os_user::{OsUserCache, on_owner_thread};
use eyrie_queue::{Placement, QueuedJob, RunEnd, vacate_reason};
use eyrie_wire::Stream;
use match_attributes::{MachineAttrs, record_match};
use nix::errno::Errno;
use reconnect::Disconnection;
use state::{Shadow, ShadowContext};
use supervise::{STARTER_EXIT_TIMEOUT, SupervisedRun};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
pub(crate) use usage::record_exit;

use crate::black_holes::{QUICK_FAILURE, WorkerHealth};
use crate::claim::{ClaimCommandError, ScheddClaim};
use crate::commit::Committer;
use crate::job_transfers::TransferServer;
use crate::queue::{QueueHandle, TakenJob};
use crate::settings::SharedSettings;
use crate::throttle::Throttle;

/// After a restart of the schedd, every running job wants to reconnect at once.
const MAX_RECONNECTS_AT_ONCE: usize = 512;
const SAVE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Runs jobs on claims.
pub(crate) struct Shadows {
    context: ShadowContext,
    committer: Committer,
    os_users: Arc<OsUserCache>,
    start_throttle: Throttle,
}

/// What a run means for its claim and its worker.
pub(crate) struct RunOutcome {
    pub(crate) is_claim_reusable: bool,
    /// `None` if the run shows nothing of the worker.
    pub(crate) worker_health: Option<WorkerHealth>,
}

/// Why a job that was taken for a claim did not reach a starter.
enum ShadowStartError {
    /// The job cannot run as it is, and is held.
    Unfit(StopReason),
    /// The schedd could not prepare the run, for a reason that may pass.
    Unprepared(StopReason),
    /// The job was held, removed or vacated meanwhile.
    Withdrawn,
    NotSaved,
    NotActivated(ClaimCommandError),
}

impl Shadows {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        committer: &Committer,
        os_users: &Arc<OsUserCache>,
        transfers: &Arc<TransferServer>,
    ) -> Arc<Self> {
        let context = ShadowContext {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            transfers: transfers.clone(),
            stop_throttle: Throttle::default(),
            reconnect_permits: Semaphore::new(MAX_RECONNECTS_AT_ONCE),
        };
        let start_throttle = Throttle::default();
        Arc::new(Self { context, committer: committer.clone(), os_users: os_users.clone(), start_throttle })
    }

    /// Runs the job to its end, and gives it back to the queue. Only the long stage is not boxed, so that a running job
    /// costs little memory.
    pub(crate) async fn run(&self, claim: &ScheddClaim, job: TakenJob) -> RunOutcome {
        let id = job.id;
        self.start_throttle.wait_for_turn(self.context.settings.get().job_start_rate).await;
        let began = Instant::now();
        let (mut shadow, starter) = match Box::pin(self.start(claim, job)).await {
            Ok(started) => started,
            Err(why) => return self.give_up_start(id, why),
        };
        let run = shadow.supervise(Ok(starter)).await;

        let has_starter_reported = run.unanswered_exit.is_some();
        let has_succeeded = matches!(run.end, RunEnd::Exited) && has_exit_code_zero(&shadow.job_ad());
        Box::pin(self.conclude(&shadow, run)).await;

        let has_failed_quickly = !has_succeeded && began.elapsed() < QUICK_FAILURE;
        let health = if has_failed_quickly { WorkerHealth::FailedQuickly } else { WorkerHealth::Sound };
        // A job is vacated so that it goes elsewhere, so HTCondor gives up the claim then.
        let is_vacated = |job: &QueuedJob| job.status() == JobStatus::Idle && vacate_reason(job.ad()).is_some();
        RunOutcome {
            is_claim_reusable: has_starter_reported
                && !self.context.queue.read(|queue| queue.job(id).is_some_and(is_vacated)),
            worker_health: shadow.stop_sent.is_none().then_some(health),
        }
    }

    /// Goes on with a run that was under way when the schedd stopped.
    pub(crate) async fn resume(&self, claim: &ScheddClaim, job: TakenJob) {
        let id = job.id;
        match Box::pin(Shadow::new(&self.context, claim, job)).await {
            Ok(mut shadow) => {
                shadow.transfers().mark_resumed();
                let run = shadow.supervise(Err(Disconnection::ScheddRestarted)).await;
                Box::pin(self.conclude(&shadow, run)).await;
            }
            Err(reason) => self.end_run(id, RunEnd::Failed(reason)),
        }
    }

    /// Gives a job back to the queue. If it may run again, its `MachineAttr` history is aged for the next match.
    pub(crate) fn end_run(&self, id: JobId, end: RunEnd) {
        let queue = &self.context.queue;
        let has_started = |job: &&QueuedJob| job.placement().is_some();
        let started = queue.read(|queue| queue.job(id).filter(has_started).map(|job| job.ad().clone()));
        let machine_attrs = started
            .filter(|job| RunsOn::of(job) == RunsOn::Slot)
            .and_then(|job| MachineAttrs::with_history(&job, &self.context.settings.get()));
        queue.end_run_then(id, end, |queue| {
            if let Some(machine_attrs) = machine_attrs
                && queue.job(id).is_some_and(|job| !job.status().is_final())
            {
                queue.edit(id, |job| machine_attrs.age_by_one_run(job));
            }
        });
    }

    /// The first four stages. Gives the shadow, and its connection to the starter.
    async fn start<'a>(
        &'a self,
        claim: &'a ScheddClaim,
        mut job: TakenJob,
    ) -> Result<(Shadow<'a>, Stream), ShadowStartError> {
        let new_expansions = self.mark_running(claim, &mut job)?;
        let mut shadow = Shadow::new(&self.context, claim, job).await.map_err(|reason| {
            if reason.is_requeue() { ShadowStartError::Unprepared(reason) } else { ShadowStartError::Unfit(reason) }
        })?;
        shadow.new_expansions = new_expansions;
        let ad = shadow.ad_for_starter().build();
        self.check_ready(&shadow, &ad).await?;
        let starter = claim.activate(&ad).await.map_err(ShadowStartError::NotActivated)?;
        Ok((shadow, starter))
    }

    /// Leaves the running job's ad in `job`, and gives the names of the `MATCH_*` attributes that are new in it.
    fn mark_running(&self, claim: &ScheddClaim, job: &mut TakenJob) -> Result<Vec<Name>, ShadowStartError> {
        let id = job.id;
        let queue = &self.context.queue;
        // The job may have been edited since it was taken.
        let idle_ad = queue.ad(id).ok_or(ShadowStartError::Withdrawn)?;
        let expansions = expand::expand_for_slot(&idle_ad, &claim.slot.ad, now()).map_err(ShadowStartError::Unfit)?;
        let settings = self.context.settings.get();
        let placement = Placement::slot(claim.to_saved());
        let running_ad = queue.update(|queue| {
            let has_started = queue.start(id, placement, |job| {
                job.ad.merge(&expansions);
                record_match(claim, job, &settings);
            });
            if has_started { queue.job(id).map(|job| job.ad().clone()) } else { None }
        });
        job.ad = running_ad.ok_or(ShadowStartError::Withdrawn)?;
        let names = expansions.iter().map(|attribute| attribute.name());
        Ok(names.filter(|name| idle_ad.get(name).is_none()).cloned().collect())
    }

    /// A job whose claim is not on disk could not be found again after a crash, and would run twice.
    async fn check_ready(&self, shadow: &Shadow<'_>, job: &Ad) -> Result<(), ShadowStartError> {
        let (saved, iwd) = tokio::join!(self.committer.saved(), self.check_iwd(shadow, job));
        iwd.map_err(ShadowStartError::Unfit)?;
        // The committer has logged why.
        saved.map_err(|_| ShadowStartError::NotSaved)?;
        if shadow.is_job_wanted() { Ok(()) } else { Err(ShadowStartError::Withdrawn) }
    }

    /// A job whose initial directory is gone could deliver nothing, so it is held before it has run. The check gives way
    /// to a request to stop, since the directory's disk may hang.
    async fn check_iwd(&self, shadow: &Shadow<'_>, job: &Ad) -> Result<(), StopReason> {
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let iwd = job.string(attr::IWD).unwrap_or_default();
        let user = self.os_users.look_up(&owner).await;
        let user = user.map_err(|why| StopReason::new(HoldCode::FAILED_TO_ACCESS_USER_ACCOUNT, why.to_string()))?;
        let inside = Path::new("/").join(path_from_text(&iwd)).join(".");
        let enter = move || user.with_rights(|| std::fs::metadata(inside)).flatten();
        let mut stop = shadow.stop_requested.clone();
        let entered = tokio::select! {
            entered = on_owner_thread(&owner, enter) => entered,
            _ = stop.wait_for(Option::is_some) => return Ok(()),
        };
        let Err(why) = entered else { return Ok(()) };
        let errno = why.raw_os_error().unwrap_or(0);
        let message = format!("Cannot access initial working directory {iwd}: {}", Errno::from_raw(errno).desc());
        Err(StopReason::new(HoldCode::IWD_ERROR, message).with_subcode(errno.into()))
    }

    fn give_up_start(&self, id: JobId, why: ShadowStartError) -> RunOutcome {
        let outcome = RunOutcome {
            // After any other failure the claim would take the same job again at once, and fail again.
            is_claim_reusable: matches!(why, ShadowStartError::Unfit(_) | ShadowStartError::Withdrawn),
            worker_health: matches!(why, ShadowStartError::NotActivated(_)).then_some(WorkerHealth::FailedQuickly),
        };
        let end = match why {
            ShadowStartError::Unfit(reason) => RunEnd::Refused(reason),
            ShadowStartError::Unprepared(reason) => RunEnd::Failed(reason),
            ShadowStartError::Withdrawn | ShadowStartError::NotSaved => RunEnd::NotStarted,
            ShadowStartError::NotActivated(why) => {
                let message = format!("Failed to activate claim: {why}");
                RunEnd::Failed(StopReason::new(HoldCode::FAILED_TO_ACTIVATE_CLAIM, message))
            }
        };
        self.end_run(id, end);
        outcome
    }

    async fn conclude(&self, shadow: &Shadow<'_>, run: SupervisedRun) {
        shadow.transfer_key.revoke();
        self.context.queue.annotate(shadow.id, |job| {
            job.end_activation(job.old.int(attr::EYRIE_RUN_EXECUTION_END));
        });
        self.end_run(shadow.id, run.end);
        let Some(mut starter) = run.unanswered_exit else { return };
        // Until the starter is answered it keeps the job's end, and tells it again to a schedd that has restarted.
        while self.committer.saved().await.is_err() {
            sleep(SAVE_RETRY_INTERVAL).await;
        }
        if starter.send(starter.message().shadow_reply(&ShadowReply::Done)).await.is_ok() {
            // The starter hangs up as it exits. If it is slow to, deactivating the claim ends it.
            let _ = timeout(STARTER_EXIT_TIMEOUT, starter.readable()).await;
        }
    }
}

fn has_exit_code_zero(job: &Ad) -> bool {
    job.int(attr::EXIT_CODE) == Some(0) && job.boolean(attr::EXIT_BY_SIGNAL) != Some(true)
}
