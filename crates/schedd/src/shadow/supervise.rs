//! The long stage of a run: serves the starter's connection, passes on requests to stop, and keeps the job's deadlines.
//!
//! This file moves the calls over HTCondor's protocol. What each call means is in `calls`.

use std::convert::Infallible;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::{Instant, now};
use eyrie_job::{JobId, StopReason, attr, evaluated_int};
use eyrie_queue::{JobStopMode, RunEnd};
use eyrie_wire::{Stream, WireError};
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::debug;

use super::calls::CallOutcome;
use super::reconnect::{Disconnection, MAX_RECONNECT_PAUSE};
use super::state::{Shadow, ShadowContext};

/// How long a starter gets to exit by itself, once it has reported its job's end or a transfer has failed.
pub(super) const STARTER_EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a worker gets to stop a job. After that the schedd gives up the claim, and takes no more files.
const GRACEFUL_STOP_TIMEOUT: Duration = Duration::from_secs(3600);
const FAST_STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// What a worker gets for sending files, on top of a job's own `JobMaxVacateTime`.
const VACATE_TRANSFER_TIME: Duration = Duration::from_secs(600);
/// Users' times are cut to this many seconds, so that no deadline overflows.
const MAX_SECONDS: i64 = 1 << 30;

/// How a run has ended.
pub(super) struct SupervisedRun {
    pub(super) end: RunEnd,
    /// The connection on which the starter has reported the end, and waits for the reply. If there is none, the starter
    /// may still be running.
    pub(super) unanswered_exit: Option<Box<Stream>>,
}

/// A transfer that has failed for good. Until the deadline, the starter may give its own account for the job's log.
struct TransferFailureGrace {
    reason: StopReason,
    deadline: Instant,
}

/// What a shadow that waits on its starter's connection is woken by.
enum ShadowWakeup {
    Call,
    StopRequested(JobStopMode),
    TransferFailed(StopReason),
}

impl SupervisedRun {
    fn abandoned(end: RunEnd) -> Self {
        Self { end, unanswered_exit: None }
    }
}

impl Shadow<'_> {
    /// Returns when the run is over. It begins with the starter's connection, or with the reason that there is none.
    pub(super) async fn supervise(&mut self, connection: Result<Stream, Disconnection>) -> SupervisedRun {
        let policy = keep_applying_policy(self.context, self.id);
        let stop_overdue = stop_is_overdue(self.stop_requested.clone(), graceful_stop_timeout(&self.job_ad()));
        tokio::select! {
            run = self.serve_with_reconnects(connection) => run,
            never = policy => match never {},
            () = stop_overdue => SupervisedRun::abandoned(RunEnd::vacated()),
        }
    }

    async fn serve_with_reconnects(&mut self, mut connection: Result<Stream, Disconnection>) -> SupervisedRun {
        let mut pause = Duration::ZERO;
        loop {
            let starter = match connection {
                Ok(starter) => starter,
                Err(cause) => match Box::pin(self.reconnect(cause)).await {
                    Ok(starter) => starter,
                    Err(end) => return SupervisedRun::abandoned(end),
                },
            };
            let connected = Instant::now();
            match self.serve(starter).await {
                Ok(run) => return run,
                Err(why) => connection = Err(Disconnection::Broken(why)),
            }
            // A starter that hangs up each time is called less and less often.
            sleep_until(connected + pause).await;
            pause = if connected.elapsed() > 2 * MAX_RECONNECT_PAUSE {
                Duration::ZERO
            } else {
                (pause * 2).clamp(Duration::from_secs(1), MAX_RECONNECT_PAUSE)
            };
        }
    }

    /// Serves one connection, until the run ends or the connection fails.
    async fn serve(&mut self, mut starter: Stream) -> Result<SupervisedRun, WireError> {
        let mut failed_transfer = None::<TransferFailureGrace>;
        loop {
            let stop_sent = self.stop_sent;
            let transfers = self.transfer_key.transfers();
            let wakeup = tokio::select! {
                biased;
                Some(mode) = more_urgent_stop(&mut self.stop_requested, stop_sent) => ShadowWakeup::StopRequested(mode),
                readable = starter.readable() => {
                    readable?;
                    ShadowWakeup::Call
                }
                reason = transfers.wait_for_lasting_failure(), if failed_transfer.is_none() => {
                    ShadowWakeup::TransferFailed(reason)
                }
                Some(reason) = end_of_grace(failed_transfer.as_ref()) => {
                    return Ok(SupervisedRun::abandoned(RunEnd::Failed(reason)));
                }
                () = sleep_until(self.last_contact + self.max_silence) => {
                    return Err(WireError::TimedOut(self.max_silence.as_secs()));
                }
            };
            match wakeup {
                ShadowWakeup::Call => match Box::pin(self.serve_call(&mut starter)).await? {
                    CallOutcome::Reply(_) | CallOutcome::NoReply => {}
                    CallOutcome::Exited(end) => {
                        return Ok(SupervisedRun { end, unanswered_exit: Some(starter.into()) });
                    }
                    CallOutcome::Failed(reason) => return Ok(SupervisedRun::abandoned(RunEnd::Failed(reason))),
                },
                ShadowWakeup::StopRequested(mode) => {
                    if !Box::pin(self.send_stop(mode)).await {
                        return Ok(SupervisedRun::abandoned(RunEnd::vacated()));
                    }
                }
                ShadowWakeup::TransferFailed(reason) => {
                    let deadline = Instant::now() + STARTER_EXIT_TIMEOUT;
                    failed_transfer = Some(TransferFailureGrace { reason, deadline });
                }
            }
        }
    }

    async fn serve_call(&mut self, starter: &mut Stream) -> Result<CallOutcome, WireError> {
        let mut message = starter.receive().await?;
        self.last_contact = Instant::now();
        let outcome = self.handle_call(message.starter_call()?).await;
        if let CallOutcome::Reply(reply) = &outcome {
            starter.send(starter.message().shadow_reply(reply)).await?;
        }
        Ok(outcome)
    }

    /// Tells the startd to stop the job. False if it cannot be reached.
    async fn send_stop(&mut self, mode: JobStopMode) -> bool {
        self.context.stop_throttle.wait_for_turn(self.context.settings.get().job_stop_rate).await;
        self.stop_sent = Some(mode);
        let outcome = self.claim.deactivate(mode).await;
        if let Err(why) = &outcome {
            debug!("job {} is left to its lease: {why}", self.id);
        }
        outcome.is_ok()
    }
}

/// Waits for a request to stop that is more urgent than `sent`. `None` if the queue no longer has the job.
async fn more_urgent_stop(
    requested: &mut watch::Receiver<Option<JobStopMode>>,
    sent: Option<JobStopMode>,
) -> Option<JobStopMode> {
    *requested.wait_for(|mode| *mode > sent).await.ok()?
}

/// `None`, at once, if no transfer has failed.
async fn end_of_grace(failed: Option<&TransferFailureGrace>) -> Option<StopReason> {
    let failed = failed?;
    sleep_until(failed.deadline).await;
    Some(failed.reason.clone())
}

/// Evaluates a running job's policy when the schedd's sweep over all jobs would come too late: once its
/// `AllowedJobDuration` is over, and at the shadow's own `PERIODIC_EXPR_INTERVAL` if it has one.
async fn keep_applying_policy(context: &ShadowContext, id: JobId) -> Infallible {
    let next_wait = || {
        let until_limit = context.queue.ad(id).and_then(|job| allowed_duration_left(&job));
        until_limit.into_iter().chain(context.settings.get().queue.policy.shadow_interval).min()
    };
    while let Some(wait) = next_wait() {
        sleep(wait).await;
        if let Some(job) = context.queue.ad(id) {
            context.queue.review(id, &job);
        }
    }
    std::future::pending().await
}

/// The time until the job has exceeded its `AllowedJobDuration`. `None` if it has no such limit, or is past it.
fn allowed_duration_left(job: &Ad) -> Option<Duration> {
    let started = job.int(attr::JOB_CURRENT_START_DATE)?;
    let end = started.checked_add(evaluated_int(job, attr::ALLOWED_JOB_DURATION, now())?)?;
    let seconds = u64::try_from(end.saturating_sub(now()).min(MAX_SECONDS)).ok()?;
    Some(Duration::from_secs(seconds + 1))
}

fn graceful_stop_timeout(job: &Ad) -> Duration {
    let vacate_time = evaluated_int(job, attr::JOB_MAX_VACATE_TIME, now()).unwrap_or(0).clamp(0, MAX_SECONDS);
    GRACEFUL_STOP_TIMEOUT.max(Duration::from_secs(vacate_time as u64) + VACATE_TRANSFER_TIME)
}

/// Returns when a job that is to stop has had its time.
async fn stop_is_overdue(mut requested: watch::Receiver<Option<JobStopMode>>, graceful_timeout: Duration) {
    more_urgent_stop(&mut requested, None).await;
    if timeout(graceful_timeout, more_urgent_stop(&mut requested, Some(JobStopMode::Graceful))).await.is_ok() {
        sleep(FAST_STOP_TIMEOUT).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_worker_has_a_deadline_only_once_its_job_is_to_stop() {
        for (mode, allowed) in [
            (None, None),
            (Some(JobStopMode::Graceful), Some(GRACEFUL_STOP_TIMEOUT)),
            (Some(JobStopMode::Fast), Some(FAST_STOP_TIMEOUT)),
        ] {
            let (_sender, requested) = watch::channel(mode);
            let start = Instant::now();
            let overdue = timeout(2 * GRACEFUL_STOP_TIMEOUT, stop_is_overdue(requested, GRACEFUL_STOP_TIMEOUT)).await;
            assert_eq!(overdue.is_ok().then(|| start.elapsed()), allowed);
        }
    }
}
