//! The submit side of running jobs' file transfers.
//!
//! A starter opens a connection for each transfer, and names its run by the transfer key that the shadow gave it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_host::hash::HashMap;
use eyrie_job::{HoldCode, JobId, StopReason, TransferDirection, UserLogEvent, attr};
use eyrie_os_user::{OsUser, OsUserCache};
use eyrie_queue::{JobEvent, TransferAmounts, TransferStep, is_executing};
use eyrie_transfer::{
    SubmitSandbox, TransferContext, TransferFailure, TransferProgress, TransferQueue, TransferTotals, may_use_spool,
};
use eyrie_wire::{Command, Stream, Version};
use tokio::sync::watch;
use tracing::warn;

use crate::access::authorize_worker;
use crate::flock::{FlockLink, Flocking};
use crate::queue::{LockedQueue, QueueHandle};
use crate::settings::SharedSettings;
use crate::spool::Spool;

/// The most events that a worker may add to the job's log in one run.
const MAX_WORKER_EVENTS: u64 = 1000;

/// Serves the transfers of all running jobs.
pub(crate) struct TransferServer {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    spool: Spool,
    os_users: Arc<OsUserCache>,
    transfer_queue: Arc<TransferQueue>,
    flocking: Arc<Flocking>,
    by_key: parking_lot::Mutex<HashMap<String, Arc<JobTransfers>>>,
}

/// The right of one run's worker to move that job's files. It ends when this is dropped.
pub(crate) struct TransferKey {
    server: Arc<TransferServer>,
    secret: String,
    transfers: Arc<JobTransfers>,
}

/// The transfers of one run.
pub(crate) struct JobTransfers {
    id: JobId,
    pub(crate) owner: Arc<OsUser>,
    sandbox: SubmitSandbox,
    has_spool: bool,
    /// Set for a job that runs in another pool.
    flock_link: Option<Arc<FlockLink>>,
    /// The latest transfer's failure. The lock is held for the whole of a transfer.
    latest_failure: tokio::sync::Mutex<Option<FailedTransfer>>,
    state: watch::Sender<JobTransfersState>,
    worker_events: AtomicU64,
    /// Whether the run was under way when the schedd stopped, so that the start of its program may not have been saved.
    is_resumed: AtomicBool,
}

struct FailedTransfer {
    direction: TransferDirection,
    reason: StopReason,
}

#[derive(Clone, PartialEq)]
enum JobTransfersState {
    Open,
    /// A transfer has failed in a way that another try would not mend.
    Failed(Box<StopReason>),
    /// The run is over, so nothing more may be read or written.
    Closed,
}

impl TransferServer {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        spool: &Spool,
        os_users: &Arc<OsUserCache>,
        transfer_queue: &Arc<TransferQueue>,
        flocking: &Arc<Flocking>,
    ) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            spool: spool.clone(),
            os_users: os_users.clone(),
            transfer_queue: transfer_queue.clone(),
            flocking: flocking.clone(),
            by_key: parking_lot::Mutex::default(),
        })
    }

    /// Prepares for the transfers of a run. `job` is the ad with `$$()` filled in.
    pub(crate) async fn issue_key(self: &Arc<Self>, id: JobId, job: &Ad) -> Result<TransferKey, StopReason> {
        let owner = self.os_users.look_up(&job.string(attr::OWNER).unwrap_or_default()).await;
        let owner = owner.map_err(|why| StopReason::new(HoldCode::FAILED_TO_ACCESS_USER_ACCOUNT, why.to_string()))?;
        let requeue = |why: String| StopReason::new(HoldCode::JOB_SHOULD_REQUEUE, why);
        let has_spool = may_use_spool(job);
        if has_spool {
            self.spool.create(id, job).await.map_err(|why| requeue(why.to_string()))?;
        }
        let transfers = Arc::new(JobTransfers {
            id,
            sandbox: self.spool.sandbox(id, job, owner.clone()),
            owner,
            has_spool,
            flock_link: self.flocking.link_to_pool_of(job),
            latest_failure: tokio::sync::Mutex::default(),
            state: watch::Sender::new(JobTransfersState::Open),
            worker_events: AtomicU64::new(0),
            is_resumed: AtomicBool::new(false),
        });
        let secret = eyrie_security::new_secret().map_err(|why| requeue(why.to_string()))?;
        self.by_key.lock().insert(secret.clone(), transfers.clone());
        Ok(TransferKey { server: self.clone(), secret, transfers })
    }

    /// `FILETRANS_UPLOAD` and `FILETRANS_DOWNLOAD`: a transfer key in, and then the job's inputs out or its outputs in.
    pub(crate) async fn answer_transfer(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        authorize_worker(&self.daemon, &request.peer().clone(), AccessLevel::Write).await?;
        let key = request.receive().await?.secret()?;
        let Some(job) = self.by_key.lock().get(&key).cloned() else {
            return Err(CommandError::Refused("its transfer key is not that of a running job".into()));
        };
        let direction = match request.command() {
            Command::FILETRANS_UPLOAD => TransferDirection::Input,
            _ => TransferDirection::Output,
        };
        let peer_version = request.peer().version();
        let mut stream = request.into_lasting_stream()?;

        let mut state = job.state.subscribe();
        let transfer = async {
            let mut latest_failure = job.latest_failure.lock().await;
            if direction == TransferDirection::Output && latest_failure.is_none() && job.is_resumed.load(Relaxed) {
                self.make_up_for_lost_execution(job.id);
            }
            let outcome = self.move_files(&job, direction, &mut stream, peer_version).await;
            self.record_transfer(&job, direction, &outcome);
            job.note_outcome(&mut latest_failure, direction, outcome.err());
        };
        tokio::select! {
            biased;
            _ = state.wait_for(|state| *state == JobTransfersState::Closed) => {}
            () = transfer => {}
        }
        Ok(AfterCommand::Close)
    }

    /// A starter does not repeat a `BeginExecution` that a crashed schedd had answered. Its outputs show that the program
    /// has run, and the job's log must say so before it tells of them.
    fn make_up_for_lost_execution(&self, id: JobId) {
        self.queue.update(|queue| {
            if let Some(job) = queue.job(id).filter(|job| !is_executing(job.ad())) {
                let host = job.ad().string(attr::STARTD_IP_ADDR).unwrap_or_default().into();
                queue.send(id, JobEvent::Executing { host, scratch: None });
            }
        });
    }

    async fn move_files(
        &self,
        job: &JobTransfers,
        direction: TransferDirection,
        stream: &mut Stream,
        peer_version: Version,
    ) -> Result<TransferTotals, TransferFailure> {
        let slot = self.queue.read(|queue| queue.job(job.id)?.ad().string(attr::REMOTE_HOST).map(String::from));
        let context = TransferContext {
            queue: &self.transfer_queue,
            link: job.flock_link.as_ref().map(|link| &link.limiter),
            peer_version,
            peer_name: &slot.unwrap_or_default(),
            own_name: &self.daemon.hostname(),
            progress: &mut |progress| match progress {
                TransferProgress::Queued => self.record_step(job, direction, TransferStep::Queued),
                TransferProgress::Started => self.record_step(job, direction, TransferStep::Started),
            },
        };
        match direction {
            TransferDirection::Input => job.sandbox.send_inputs(stream, context).await,
            TransferDirection::Output => job.sandbox.receive_outputs(stream, context).await,
        }
    }

    /// Records the end of a transfer in the job's ad and log, and in what flocking knows of transfers.
    fn record_transfer(
        &self,
        job: &JobTransfers,
        direction: TransferDirection,
        outcome: &Result<TransferTotals, TransferFailure>,
    ) {
        let totals = outcome.as_ref().unwrap_or_else(|failure| &failure.totals);
        let amounts = TransferAmounts {
            files: totals.files,
            bytes: totals.bytes,
            folders: totals.folders,
            peer_stats: &totals.peer_stats,
            peer_input_stats: &totals.peer_input_stats,
        };
        self.record_step(job, direction, TransferStep::Finished(amounts));
        if let Some(link) = &job.flock_link {
            link.stop_expecting_inputs(job.id);
        }
        if outcome.is_err() {
            return;
        }
        self.record_notes(job, &totals.notes);
        if direction == TransferDirection::Output
            && !self.settings.get().flock.pools.is_empty()
            && let Some(ad) = self.queue.ad(job.id)
        {
            self.flocking.note_output_size(&ad, totals.bytes);
        }
    }

    fn record_step(&self, job: &JobTransfers, direction: TransferDirection, step: TransferStep) {
        let event = UserLogEvent::FileTransfer(direction, step.stage());
        self.queue.update(|queue| {
            queue.annotate(job.id, |edit| edit.note_transfer(direction, step));
            job.log_worker_event(queue, event);
        });
    }

    /// Tells the job's owner of files that were left out, or kept under other names.
    fn record_notes(&self, job: &JobTransfers, notes: &[String]) {
        if notes.is_empty() {
            return;
        }
        self.queue.update(|queue| {
            queue.edit(job.id, |edit| {
                edit.ad.set(attr::EYRIE_TRANSFER_NOTES, notes.join("; "));
            });
            for note in notes {
                let reason = StopReason::new(HoldCode::UNSPECIFIED, note);
                job.log_worker_event(queue, UserLogEvent::RemoteError { is_critical: false, reason });
            }
        });
    }
}

impl TransferKey {
    pub(crate) fn transfers(&self) -> &Arc<JobTransfers> {
        &self.transfers
    }

    /// The key as the private attribute that a starter looks for.
    pub(crate) fn to_secrets(&self) -> Secrets {
        Secrets::of(attr::TRANSFER_KEY, &self.secret)
    }

    /// It also stops a transfer that is under way.
    pub(crate) fn revoke(&self) {
        self.server.by_key.lock().remove(&self.secret);
        self.transfers.state.send_replace(JobTransfersState::Closed);
    }
}

impl Drop for TransferKey {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl JobTransfers {
    pub(crate) fn mark_resumed(&self) {
        self.is_resumed.store(true, Relaxed);
    }

    /// Waits for a transfer to fail in a way that holds the job.
    pub(crate) async fn wait_for_lasting_failure(&self) -> StopReason {
        let mut state = self.state.subscribe();
        loop {
            if let JobTransfersState::Failed(reason) = &*state.borrow_and_update() {
                return StopReason::clone(reason);
            }
            // This cannot fail, because `self` holds the sender.
            let _ = state.changed().await;
        }
    }

    /// Waits for a transfer that is under way, and gives the latest transfer's failure.
    pub(crate) async fn wait_until_idle(&self) -> Option<StopReason> {
        self.latest_failure.lock().await.as_ref().map(|failure| failure.reason.clone())
    }

    /// Tells the starter, through the job's ad, which files an earlier run left and what to send if this one is stopped.
    pub(crate) async fn describe_intermediate_files(&self, job: &mut AdBuilder) {
        self.sandbox.ask_for_streams(job);
        if !self.has_spool {
            return;
        }
        match self.sandbox.intermediate_files().await {
            Ok(Some(files)) => {
                job.set(attr::TRANSFER_INTERMEDIATE, files);
            }
            Ok(None) => {}
            Err(why) => warn!("cannot list the spool folder of job {}: {why}", self.id),
        }
    }

    /// Adds an event that the worker has caused to the job's log. A worker cannot fill the log with them.
    pub(crate) fn log_worker_event(&self, queue: &mut LockedQueue, event: UserLogEvent) {
        let is_logged = queue.job(self.id).is_some_and(|job| job.logs_worker_events());
        if is_logged && self.worker_events.fetch_add(1, Relaxed) < MAX_WORKER_EVENTS {
            queue.send(self.id, JobEvent::Log(event));
        }
    }

    fn note_outcome(
        &self,
        latest: &mut Option<FailedTransfer>,
        direction: TransferDirection,
        failure: Option<TransferFailure>,
    ) {
        // A starter that got no inputs may still send outputs, whose failure would hide the cause.
        let have_inputs_failed = latest.as_ref().is_some_and(|failed| failed.direction == TransferDirection::Input);
        if direction == TransferDirection::Output && have_inputs_failed {
            return;
        }
        *latest = failure.map(|failure| FailedTransfer { direction, reason: stop_reason(failure) });
        if let Some(FailedTransfer { reason, .. }) = latest
            && !reason.is_requeue()
        {
            self.state.send_if_modified(|state| {
                let is_open = *state == JobTransfersState::Open;
                if is_open {
                    *state = JobTransfersState::Failed(reason.clone().into());
                }
                is_open
            });
        }
    }
}

fn stop_reason(failure: TransferFailure) -> StopReason {
    if failure.try_again {
        StopReason::new(HoldCode::JOB_SHOULD_REQUEUE, failure.reason)
    } else {
        StopReason::new(failure.code, failure.reason).with_subcode(failure.subcode)
    }
}
