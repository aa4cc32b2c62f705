//! What the shadow does for each of the starter's calls, whichever transport has carried it.

use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_job::starter_call::{ACTIVATION_EXECUTION_EXIT, JobExitReason, REMOTE_ERROR_EVENT, ShadowReply, StarterCall};
use eyrie_job::{HoldCode, StopReason, UserLogEvent, attr, view};
use eyrie_queue::{JobEvent, RunEnd, is_executing};
use nix::errno::Errno;
use tracing::debug;

use super::state::Shadow;
use super::usage::{record_exit, record_exit_without_outputs, record_usage};

const MAX_PATH: usize = 4096;
const INPUT_END_TIMEOUT: Duration = Duration::from_secs(2);
/// A starter is taken for lost after it has missed so many updates.
const MISSED_UPDATES: u64 = 3;

pub(super) enum CallOutcome {
    Reply(ShadowReply),
    NoReply,
    /// The starter has reported the end of the run. Its reply must wait until that is saved.
    Exited(RunEnd),
    /// The starter has reported an error that ends the run.
    Failed(StopReason),
}

impl Shadow<'_> {
    pub(super) async fn handle_call(&mut self, call: StarterCall) -> CallOutcome {
        let reply = match call {
            StarterCall::GetJobInfo => self.get_job_info().await,
            StarterCall::GetUserInfo => self.get_user_info(),
            StarterCall::GetSecSessionInfo => self.get_sec_session_info(),
            StarterCall::RegisterStarterInfo(starter) => self.register_starter_info(&starter),
            StarterCall::BeginExecution => self.begin_execution().await,
            StarterCall::RegisterJobInfo(report) => self.register_job_info(report),
            StarterCall::JobTermination(report) => self.job_termination(&report),
            StarterCall::EventNotification(event) => self.event_notification(&event),
            StarterCall::DprintfStats => ShadowReply::Done,
            StarterCall::Ulog(event) => return self.ulog(&event).await,
            StarterCall::JobExit { wait_status, reason, report } => {
                return CallOutcome::Exited(self.job_exit(wait_status, reason, report).await);
            }
            StarterCall::Unsupported(number) => {
                debug!("job {} made the call {number}, which is for remote I/O or credentials", self.id);
                ShadowReply::Refused { errno: Errno::ENOSYS as i64 }
            }
        };
        CallOutcome::Reply(reply)
    }

    async fn get_job_info(&self) -> ShadowReply {
        let mut ad = self.ad_for_starter();
        self.transfers().describe_intermediate_files(&mut ad).await;
        ShadowReply::JobInfo { ad: ad.build(), secrets: self.transfer_key.to_secrets() }
    }

    fn get_user_info(&self) -> ShadowReply {
        let owner = &self.transfers().owner;
        ShadowReply::UserInfo { uid: owner.uid.as_raw().into(), gid: owner.gid.as_raw().into() }
    }

    fn get_sec_session_info(&self) -> ShadowReply {
        let Some(session) = &self.claim.session else { return ShadowReply::Refused { errno: 0 } };
        ShadowReply::SecSessionInfo {
            reconnect: session.expose().into(),
            file_transfer: session.for_files().expose().into(),
        }
    }

    fn register_starter_info(&mut self, starter: &Ad) -> ShadowReply {
        let scratch = starter.string("CondorScratchDir");
        self.scratch_directory = scratch.filter(|path| path.starts_with('/') && path.len() < MAX_PATH).map(Into::into);
        ShadowReply::Done
    }

    async fn begin_execution(&mut self) -> ShadowReply {
        // The starter may have its inputs a moment before this end has heard so, and the log must have that first.
        if self.job_ad().boolean(attr::TRANSFERRING_INPUT) == Some(true) {
            // After a timeout the two events are merely out of order.
            let _ = tokio::time::timeout(INPUT_END_TIMEOUT, self.transfers().wait_until_idle()).await;
        }
        self.note_executing();
        ShadowReply::Done
    }

    fn register_job_info(&mut self, report: Ad) -> ShadowReply {
        self.apply_report(report);
        self.context.queue.review(self.id, &self.job_ad());
        ShadowReply::Done
    }

    fn job_termination(&mut self, report: &Ad) -> ShadowReply {
        self.note_executing();
        self.context.queue.edit(self.id, |job| record_exit_without_outputs(self.id, report, job));
        ShadowReply::Done
    }

    fn event_notification(&self, event: &Ad) -> ShadowReply {
        if event.string("EventType").as_deref() == Some(ACTIVATION_EXECUTION_EXIT) {
            self.context.queue.annotate(self.id, |job| {
                job.ad.set(attr::EYRIE_RUN_EXECUTION_END, job.now);
            });
        }
        ShadowReply::Done
    }

    /// Of the events that a starter offers for the job's log, only errors are taken.
    async fn ulog(&mut self, event: &Ad) -> CallOutcome {
        if event.int("EventTypeNumber") != Some(REMOTE_ERROR_EVENT) {
            return CallOutcome::NoReply;
        }
        let message = event.string("ErrorMsg").unwrap_or_default();
        let reported_code = HoldCode(event.int(attr::HOLD_REASON_CODE).unwrap_or(0));
        let subcode = event.int(attr::HOLD_REASON_SUB_CODE).unwrap_or(0);
        let is_critical = event.boolean("CriticalError") != Some(false);
        let reason = StopReason::new(reported_code, &message).with_subcode(subcode);
        self.log_worker_event(UserLogEvent::RemoteError { is_critical, reason });
        if !is_critical {
            return CallOutcome::NoReply;
        }

        let code = self.believed_code(reported_code);
        if code == HoldCode::TRANSFER_OUTPUT_ERROR
            && let Some(report) = self.exit_report.take()
        {
            self.job_termination(&report);
        }
        let slot = self.job_ad().string(attr::REMOTE_HOST).unwrap_or_default().into_owned();
        // This end's own account of a failed transfer says more than the starter's.
        CallOutcome::Failed(match self.transfers().wait_until_idle().await {
            Some(failed_transfer) if !failed_transfer.is_requeue() => failed_transfer,
            _ => StopReason::new(code, format!("Error from {slot}: {message}")).with_subcode(subcode),
        })
    }

    async fn job_exit(&mut self, wait_status: i64, reason: JobExitReason, report: Ad) -> RunEnd {
        if reason.is_own_exit() {
            // `BeginExecution` may have gone to a schedd that crashed before it had saved it.
            self.note_executing();
        }
        self.apply_report(report.clone());
        let exit_report = self.take_exit_report(reason);
        let failed_transfer = self.transfers().wait_until_idle().await;
        if let Some(exit_report) = exit_report {
            self.context.queue.edit(self.id, |job| {
                record_exit(self.id, wait_status, &exit_report, job);
                // Eyrie's starter spares a short job the call that says when its program ended.
                job.ad
                    .set(attr::EYRIE_RUN_EXECUTION_END, job.old.int(attr::EYRIE_RUN_EXECUTION_END).unwrap_or(job.now));
            });
        }
        match failed_transfer {
            Some(failure) => RunEnd::Failed(failure),
            None if reason.is_own_exit() => RunEnd::Exited,
            None if self.stop_sent.is_some() => RunEnd::vacated(),
            None => RunEnd::Failed(self.eviction_reason(&report)),
        }
    }

    /// HTCondor's starter says how the program ended in an update before its `JobExit`. `None` if it has not ended.
    fn take_exit_report(&mut self, reason: JobExitReason) -> Option<Ad> {
        let report = self.exit_report.take();
        if reason.is_core_dump() {
            return Some(report.unwrap_or_default().edit().set(attr::JOB_CORE_DUMPED, true).build());
        }
        report.or_else(|| reason.is_own_exit().then(Ad::default))
    }

    fn eviction_reason(&self, report: &Ad) -> StopReason {
        let code = report.int(attr::VACATE_REASON_CODE).map_or(HoldCode::JOB_SHOULD_REQUEUE, HoldCode);
        let message = report.string(attr::VACATE_REASON).unwrap_or("Unspecified job interruption".into());
        let subcode = report.int(attr::VACATE_REASON_SUB_CODE).unwrap_or(0);
        StopReason::new(self.believed_code(code), message).with_subcode(subcode)
    }

    /// What the job's ad is to have for the code with which its worker ends a run.
    fn believed_code(&self, reported: HoldCode) -> HoldCode {
        match reported {
            // Between daemons these two say which end failed, and in a job's ad which files did.
            HoldCode::TRANSFER_INPUT_ERROR | HoldCode::TRANSFER_OUTPUT_ERROR => {
                if self.is_executing {
                    HoldCode::TRANSFER_OUTPUT_ERROR
                } else {
                    HoldCode::TRANSFER_INPUT_ERROR
                }
            }
            // A worker speaks neither for the job's user nor for the schedd's policy.
            code if code == HoldCode::UNSPECIFIED || code.is_requested() => HoldCode::STARTER_ERROR,
            code => code,
        }
    }

    /// Tells the queue, once in a run, that the job's program has begun.
    fn note_executing(&mut self) {
        if self.is_executing {
            return;
        }
        self.is_executing = true;
        let event = JobEvent::Executing { host: self.claim.startd.to_string(), scratch: self.scratch_directory.take() };
        self.context.queue.update(|queue| {
            // After a restart, a transfer of outputs may have told the queue first.
            if queue.job(self.id).is_some_and(|job| !is_executing(job.ad())) {
                queue.send(self.id, event);
            }
        });
    }

    /// Takes in the usage and the state that an update or the final report has.
    fn apply_report(&mut self, report: Ad) {
        // Only a program that has begun has a state. `BeginExecution` may have been lost with a connection or a crash.
        let has_state = report.string(attr::JOB_STATE).is_some();
        if has_state {
            self.note_executing();
        }
        if let Some(interval @ 1..) = report.int("_condor_JOBINFO_MAXINTERVAL") {
            self.max_silence = Duration::from_secs(interval.clamp(10, 86_400) as u64 * MISSED_UPDATES);
        }
        let settings = self.context.settings.get();
        let sizes_before = view::memory_sizes(&self.job_ad());
        self.context.queue.edit(self.id, |job| record_usage(&report, job, &settings.queue.rounding));
        if has_state {
            self.follow_suspension(&report);
        }
        if view::memory_sizes(&self.job_ad()) != sizes_before {
            self.log_worker_event(UserLogEvent::ImageSize);
        }
        if report.attribute(attr::EXIT_BY_SIGNAL).is_some() {
            self.exit_report = Some(report);
        } else if reports_state(&report, "Running") {
            // The program has been started again after a checkpoint.
            self.exit_report = None;
        }
    }

    fn follow_suspension(&self, report: &Ad) {
        let (change, event) = if reports_state(report, "Suspended") {
            (JobEvent::Suspended, UserLogEvent::Suspended { processes: report.int(attr::NUM_PIDS).unwrap_or(0) })
        } else {
            (JobEvent::Unsuspended, UserLogEvent::Unsuspended)
        };
        self.context.queue.update(|queue| {
            if queue.send(self.id, change) {
                self.transfers().log_worker_event(queue, event);
            }
        });
    }
}

fn reports_state(report: &Ad, state: &str) -> bool {
    report.string(attr::JOB_STATE).is_some_and(|reported| reported.eq_ignore_ascii_case(state))
}
