//! What a starter says to its shadow. The calls are queued here, and `shadow_connection` carries them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::{ClaimId, Daemon};
use eyrie_host::Instant;
use eyrie_job::starter_call::{ACTIVATION_EXECUTION_EXIT, JobExitReason, REMOTE_ERROR_EVENT, ShadowReply, StarterCall};
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_transfer::TransferFailure;
use eyrie_wire::{Address, Command, Stream, Version};
use tokio::sync::{mpsc, oneshot, watch};

use super::context::has_hold_code;

/// The first shadow that takes a code from 1000 on as a reason to run the job again. Older ones hold it for any code.
const KNOWS_VACATE_CODES: Version = Version(24, 0, 0);
/// How long after the inputs have arrived a stock shadow may still be busy with them.
const INPUT_CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

/// The job's handle of its shadow. The connection ends when this is dropped.
pub(super) struct ShadowClient {
    pub(super) calls: mpsc::UnboundedSender<QueuedCall>,
    /// This changes when the shadow reconnects.
    pub(super) transfer_endpoint: watch::Receiver<TransferEndpoint>,
    /// The job's `ShadowVersion`.
    pub(super) version: String,
}

pub(super) struct QueuedCall {
    pub(super) call: StarterCall,
    /// Where the reply goes. It is `None` for a call that is not worth making again after a lost connection.
    pub(super) reply: Option<oneshot::Sender<ShadowReply>>,
}

/// The reply to a call that has been queued. It fails if the shadow is gone for good.
pub(super) type PendingReply = oneshot::Receiver<ShadowReply>;

/// Where the shadow serves the job's files. It holds secrets, so it cannot be printed.
#[derive(Clone)]
pub(super) struct TransferEndpoint {
    pub(super) address: Option<Address>,
    pub(super) key: String,
    pub(super) session: Option<ClaimId>,
}

impl ShadowClient {
    pub(super) fn begin_execution(&self) -> PendingReply {
        self.call(StarterCall::BeginExecution)
    }

    pub(super) fn report_usage(&self, usage: Ad) -> PendingReply {
        self.call(StarterCall::RegisterJobInfo(usage))
    }

    /// A stock shadow times `ActivationExecutionDuration` and `ActivationTeardownDuration` by this. Eyrie's does not need it.
    pub(super) fn notify_execution_exit(&self) {
        if self.is_stock() {
            let event = Ad::builder().set("EventType", ACTIVATION_EXECUTION_EXIT).build();
            self.queue(QueuedCall { call: StarterCall::EventNotification(event), reply: None });
        }
    }

    /// Says how the program ended, for a job that is to be held because its outputs could not be sent.
    pub(super) fn report_termination(&self, usage: Ad) {
        drop(self.call(StarterCall::JobTermination(usage)));
    }

    /// Ends the run of a program that ended by itself.
    pub(super) fn report_exit(&self, status: ExitStatus, usage: Ad) -> PendingReply {
        let wait_status = status.into_raw().into();
        self.call(StarterCall::JobExit { wait_status, reason: JobExitReason::EXITED, report: usage })
    }

    /// Ends the run of a job that was told to leave.
    pub(super) fn report_eviction(&self, reason: &StopReason, usage: &Ad) -> PendingReply {
        let mut report = Ad::builder();
        report.merge(usage).set("VacateReason", reason.message.as_str());
        report.set("VacateReasonCode", reason.code).set("VacateReasonSubCode", reason.subcode);
        self.call(StarterCall::JobExit {
            wait_status: 0,
            reason: JobExitReason::SHOULD_REQUEUE,
            report: report.build(),
        })
    }

    /// Ends the run with an error, for which the shadow holds the job or has it run again, as the codes say.
    pub(super) fn report_error(&self, reason: &StopReason, usage: Ad) -> PendingReply {
        let mut event = Ad::builder();
        if has_hold_code(reason) || Version::parse(&self.version).is_some_and(|version| version >= KNOWS_VACATE_CODES) {
            event.set(attr::HOLD_REASON_CODE, reason.code).set("HoldReasonSubCode", reason.subcode);
        }
        event.set("MyType", "RemoteErrorEvent").set("EventTypeNumber", REMOTE_ERROR_EVENT).set("Daemon", "starter");
        event.set("ErrorMsg", reason.message.as_str());
        drop(self.report_usage(usage));
        self.call(StarterCall::Ulog(event.build()))
    }

    /// A stock shadow dies, and the job runs again, if outputs come before it has reaped the process that sent the inputs.
    pub(super) async fn wait_until_done_with_inputs(&self, received_at: Instant) {
        let mut pause = Duration::from_millis(2);
        while self.is_stock() && received_at.elapsed() < INPUT_CLEANUP_TIMEOUT && self.is_transferring_input().await {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
        }
    }

    /// Opens a connection for one transfer of the job's files.
    pub(super) async fn dial(&self, daemon: &Daemon, command: Command) -> Result<Stream, StopReason> {
        fn unreachable(why: impl std::fmt::Display) -> StopReason {
            let message = format!("The worker cannot reach the schedd for the job's files: {why}");
            StopReason::new(HoldCode::JOB_SHOULD_REQUEUE, message)
        }
        let TransferEndpoint { address, key, session } = self.transfer_endpoint.borrow().clone();
        let address = address.ok_or_else(|| unreachable("it gave no TransferSocket"))?;
        let mut stream = daemon.dial(&address, command, session.as_ref()).await.map_err(unreachable)?;
        stream.send(stream.message().secret(&key)).await.map_err(unreachable)?;
        Ok(stream)
    }

    /// Whether the shadow is HTCondor's own.
    fn is_stock(&self) -> bool {
        !self.version.contains("BuildID: eyrie-")
    }

    async fn is_transferring_input(&self) -> bool {
        match self.call(StarterCall::GetJobInfo).await {
            Ok(ShadowReply::JobInfo { ad, .. }) => ad.boolean("TransferringInput") != Some(false),
            _ => false,
        }
    }

    /// Queues a call that is made, if need be after a reconnection, whether or not its reply is awaited.
    fn call(&self, call: StarterCall) -> PendingReply {
        let (reply, pending) = oneshot::channel();
        self.queue(QueuedCall { call, reply: Some(reply) });
        pending
    }

    fn queue(&self, call: QueuedCall) {
        // Once the connection has ended, the call is dropped, and that fails its reply.
        let _ = self.calls.send(call);
    }
}

/// The reason for which a job stops after a transfer with its shadow has failed.
pub(super) fn transfer_failure(failure: TransferFailure) -> StopReason {
    let code = if failure.try_again { HoldCode::JOB_SHOULD_REQUEUE } else { failure.code };
    StopReason::new(code, failure.reason).with_subcode(failure.subcode)
}
