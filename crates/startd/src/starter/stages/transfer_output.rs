//! The stage that sends a job's outputs: `when_to_transfer_output`, and the retries if the schedd cannot be reached.

use std::process::ExitStatus;
use std::time::Duration;

use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_transfer::{ExecuteSandbox, OutputOccasion, OutputSet};
use eyrie_wire::Command;
use tokio::time::sleep;

use super::monitor::ExecutionEnd;
use super::transfer_input::ReceivedInputs;
use crate::starter::context::{has_hold_code, lease_expired};
use crate::starter::disk_faults::blame_disk_if_faulty;
use crate::starter::outside_outputs::list_outputs;
use crate::starter::sandbox::JobSandbox;
use crate::starter::shadow_client::{PendingReply, transfer_failure};
use crate::starter::url_transfer::{UrlDirection, transfer_urls};

/// How often outputs are sent if their connection fails, since the job's work is lost otherwise.
const MAX_ATTEMPTS: u32 = 6;
/// How long the streams of a command that was killed may take to reach the schedd.
const KILLED_STREAMS_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends whatever outputs this end calls for. Returns the program's status if it ended by itself and they have arrived.
pub(in crate::starter) async fn transfer_output(
    sandbox: &JobSandbox<'_>,
    inputs: &ReceivedInputs,
    end: ExecutionEnd,
) -> Result<ExitStatus, StopReason> {
    let mut failure = None;
    if let Some(transfer) = &sandbox.transfer
        && let Some(occasion) = occasion(sandbox, transfer, &end)
    {
        let upload = OutputUpload { sandbox, transfer, inputs, occasion };
        if let Err(reason) = upload.send(end.start_reply).await {
            failure = Some(blame_disk_if_faulty(sandbox, reason).await);
        }
    }
    if let Some(interruption) = end.interruption {
        return Err(interruption);
    }
    let Some(failure) = failure else { return Ok(end.status) };
    if has_hold_code(&failure) {
        sandbox.shadow.report_termination(sandbox.starter.current_usage());
    }
    Err(failure)
}

/// Which outputs are sent after this end, if any are.
fn occasion(sandbox: &JobSandbox<'_>, transfer: &ExecuteSandbox, end: &ExecutionEnd) -> Option<OutputOccasion> {
    let job = sandbox.job;
    let when_is =
        |wanted| job.string(attr::WHEN_TO_TRANSFER_OUTPUT).is_some_and(|when| when.eq_ignore_ascii_case(wanted));
    if let Some(interruption) = &end.interruption {
        return if transfer.is_command() {
            Some(OutputOccasion::Streams)
        } else if !when_is("ON_EXIT_OR_EVICT") || has_hold_code(interruption) {
            None
        } else if job.boolean(attr::SPOOL_ON_EVICT) == Some(false) {
            Some(OutputOccasion::FinalEviction)
        } else {
            Some(OutputOccasion::Eviction)
        };
    }
    let success_code = job.int(attr::JOB_SUCCESS_EXIT_CODE);
    let has_succeeded = end.status.code().map(i64::from) == Some(success_code.unwrap_or(0));
    // HTCondor takes `success_exit_code` for ON_SUCCESS, so a run that is to be retried is not held for a missing output.
    let needs_success = when_is("ON_SUCCESS") || success_code.is_some() && !transfer.is_command();
    if has_succeeded || !needs_success {
        return Some(OutputOccasion::Exit);
    }
    let has_streams = transfer.streams().iter().any(Option::is_some);
    (has_streams || job.attribute("FailureFiles").is_some()).then_some(OutputOccasion::Failure)
}

struct OutputUpload<'a> {
    sandbox: &'a JobSandbox<'a>,
    transfer: &'a ExecuteSandbox,
    inputs: &'a ReceivedInputs,
    occasion: OutputOccasion,
}

impl OutputUpload<'_> {
    /// Stores the outputs that go to URLs, and sends the others to the schedd even if that has failed.
    async fn send(&self, mut shadow_ready: PendingReply) -> Result<(), StopReason> {
        let starter = self.sandbox.starter;
        let mut outputs = self.list().await?;
        let stored = transfer_urls(self.sandbox, &outputs.urls, UrlDirection::Output).await;
        match &stored {
            // The job will run again, and must not find this run's outputs in place of its inputs.
            Err(reason) if self.occasion == OutputOccasion::Exit && reason.code == HoldCode::STARTD_SHUTDOWN => {
                return stored;
            }
            Ok(()) if !outputs.urls.is_empty() => self.transfer.count_urls(&outputs.urls, false).await,
            _ => {}
        }
        let mut attempt = 1;
        loop {
            let sent = tokio::select! {
                biased;
                reason = self.told_to_give_up() => return Err(reason),
                sent = self.send_to_schedd(outputs, shadow_ready) => sent,
            };
            let is_connection_fault = sent.as_ref().is_err_and(|reason| reason.code == HoldCode::JOB_SHOULD_REQUEUE);
            if !is_connection_fault || attempt == MAX_ATTEMPTS {
                return stored.and(sent);
            }
            tokio::select! {
                reason = starter.told_to_die() => return Err(reason),
                () = sleep(Duration::from_millis(250 << attempt)) => attempt += 1,
            }
            shadow_ready = self.sandbox.shadow.report_usage(starter.current_usage());
            outputs = self.list().await?;
        }
    }

    async fn list(&self) -> Result<OutputSet, StopReason> {
        list_outputs(self.sandbox, self.transfer, &self.inputs.catalog, self.occasion).await
    }

    /// `shadow_ready` comes first, since a schedd that has restarted gives a new key for the transfer when it reconnects.
    async fn send_to_schedd(&self, outputs: OutputSet, shadow_ready: PendingReply) -> Result<(), StopReason> {
        let JobSandbox { starter, shadow, .. } = self.sandbox;
        let spooled_names = outputs.top_names(&self.transfer.streams());
        shadow_ready.await.map_err(|_| lease_expired())?;
        shadow.wait_until_done_with_inputs(self.inputs.received_at).await;
        let mut stream = shadow.dial(&starter.services.daemon, Command::FILETRANS_DOWNLOAD).await?;
        self.transfer.send_outputs(&mut stream, outputs).await.map_err(transfer_failure)?;
        if let Some(names) = spooled_names {
            starter.update_usage(|usage| {
                usage.set("SpooledOutputFiles", names);
            });
        }
        Ok(())
    }

    async fn told_to_give_up(&self) -> StopReason {
        let reason = self.sandbox.starter.told_to_die().await;
        // A command's streams are small, and they may say why it had to be killed.
        if self.occasion == OutputOccasion::Streams {
            sleep(KILLED_STREAMS_TIMEOUT).await;
        }
        reason
    }
}
