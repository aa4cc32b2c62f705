//! The starter's calls. Each is a number and its arguments; the answer is a number, and after a negative one an errno.

use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_job::attr;
use eyrie_job::starter_call::*;
use eyrie_wire::{Message, OutgoingMessage, Stream, WireError};
use nix::errno::Errno;
use tracing::debug;

use super::{Run, usage, vacated};
use crate::event::Event;
use crate::job::edit::{EXECUTION_END, is_suspended};
use crate::job::{Hold, Status, code, view};
use crate::queue::{Ending, Stop};

/// The reasons for an exit, less 100, that mean that the program ended by itself.
const OWN_EXITS: [i64; 3] = [0, CORE_DUMPED, 15];
const CORE_DUMPED: i64 = 3;
const MAX_PATH: usize = 4096;
const INPUT_END_TIMEOUT: Duration = Duration::from_secs(2);

/// The call that ends a run.
pub(super) enum Last {
    /// It has not been answered.
    Exit(Ending),
    Error(Hold),
}

impl Run<'_> {
    pub(super) async fn answer(&mut self, stream: &mut Stream) -> Result<Option<Last>, WireError> {
        let mut call = stream.receive().await?;
        let mut answer = stream.message();
        self.last_contact = Instant::now();
        match call.int()? {
            GET_JOB => {
                let mut ad = self.ad_for_worker();
                self.pass.ferry().add_leftovers(&mut ad).await;
                answer.int(0).ad_with_secrets(&ad.build(), &self.pass.secrets());
            }
            GET_USER => {
                let (uid, gid) = self.pass.ferry().ids();
                answer.int(0).ad(&Ad::builder().set("Uid", uid).set("Gid", gid).build());
            }
            GET_SESSIONS => self.put_sessions(&mut answer),
            BEGIN_EXECUTION => {
                self.await_end_of_inputs().await;
                self.note_execution();
                answer.int(0);
            }
            UPDATE => {
                let report = call.ad()?;
                // The call that said so may have been lost with a connection.
                if report.string("JobState").is_some_and(|state| state.eq_ignore_ascii_case("Running")) {
                    self.note_execution();
                }
                self.update(report);
                self.schedd.review(self.id, &self.job());
                answer.int(0);
            }
            REGISTER_STARTER => {
                let starter = call.ad()?;
                self.scratch = starter.string("CondorScratchDir").filter(|path| path.len() < MAX_PATH).map(Into::into);
                answer.int(0);
            }
            TERMINATION => {
                let report = call.ad()?;
                self.schedd
                    .queue
                    .lock()
                    .edit_job(self.id, |job| usage::absorb_exit_without_outputs(self.id, &report, job));
                answer.int(0);
            }
            NOTIFY => {
                if call.ad()?.string("EventType").as_deref() == Some("ActivationExecutionExit") {
                    self.schedd.queue.lock().annotate_job(self.id, |job| _ = job.ad.set(EXECUTION_END, job.now));
                }
                answer.int(0);
            }
            STATISTICS => _ = answer.int(0),
            EXIT => return Ok(Some(Last::Exit(self.hear_exit(&mut call).await?))),
            LOG_EVENT => return Ok(self.hear_event(&call.ad()?).await.map(Last::Error)),
            other => {
                debug!("job {} made the call {other}, which is for remote I/O or credentials", self.id);
                answer.int(-1).int(Errno::ENOSYS as i64);
            }
        }
        stream.send(&mut answer).await.map(|()| None)
    }

    /// One session for finding the starter again, and one for its files.
    fn put_sessions(&self, answer: &mut OutgoingMessage) {
        match &self.claim.session {
            Some(session) => {
                answer.int(1);
                [session.expose(), session.for_files().expose()]
                    .as_flattened()
                    .iter()
                    .for_each(|part| _ = answer.secret(part));
            }
            None => _ = answer.int(-1).int(0),
        }
    }

    /// The starter may have its inputs a moment before this end has heard so, and the log must have that first.
    async fn await_end_of_inputs(&self) {
        if self.job().boolean("TransferringInput") == Some(true) {
            let _ = tokio::time::timeout(INPUT_END_TIMEOUT, self.pass.ferry().settle()).await;
        }
    }

    fn note_execution(&mut self) {
        if !std::mem::replace(&mut self.is_executing, true) {
            let scratch = self.scratch.take().filter(|path| path.starts_with('/'));
            self.schedd.queue.lock().note_execution_in(self.id, &self.claim.startd.to_string(), scratch.as_deref());
        }
    }

    fn update(&mut self, report: Ad) {
        if let Some(seconds) = report.int("_condor_JOBINFO_MAXINTERVAL").filter(|seconds| *seconds > 0) {
            self.silence = Duration::from_secs(seconds.clamp(10, 86_400) as u64 * 3);
        }
        let settings = self.schedd.settings();
        let before = self.job();
        self.schedd.queue.lock().edit_job(self.id, |job| usage::absorb(&report, job, &settings.policy.rounding));
        if let Some(state) = report.string("JobState") {
            self.note_state(&state, report.int("NumPids").unwrap_or(0));
        }
        if view::memory_sizes(&before) != view::memory_sizes(&self.job()) {
            self.tell(&Event::ImageSize);
        }
        if report.attribute("ExitBySignal").is_some() {
            self.exit_report = Some(report);
        } else if report.string("JobState").is_some_and(|state| state.eq_ignore_ascii_case("Running")) {
            // The program has been started again after a checkpoint.
            self.exit_report = None;
        }
    }

    fn note_state(&self, state: &str, processes: i64) {
        let mut queue = self.schedd.queue.lock();
        let Some(job) = queue.job(self.id).filter(|job| job.status == Status::Running) else { return };
        match (is_suspended(&job.ad), state.eq_ignore_ascii_case("Suspended")) {
            (false, true) => {
                queue.edit_job(self.id, |job| job.suspend());
                self.pass.ferry().tell(&mut queue, &Event::Suspended { processes });
            }
            (true, false) => {
                queue.edit_job(self.id, |job| job.resume());
                self.pass.ferry().tell(&mut queue, &Event::Unsuspended);
            }
            _ => {}
        }
    }

    async fn hear_exit(&mut self, call: &mut Message) -> Result<Ending, WireError> {
        let status = call.int()?;
        let reason = call.int()?.rem_euclid(100);
        let report = call.ad()?;
        let has_exited = OWN_EXITS.contains(&reason);
        if has_exited {
            // Its call may have gone to a schedd that crashed before it was saved.
            self.note_execution();
        }
        self.update(report.clone());
        // Stock's starter says how the program ended in an update before this call.
        let exit = match (self.exit_report.take(), reason) {
            (exit, CORE_DUMPED) => Some(exit.unwrap_or_default().edit().set("JobCoreDumped", true).build()),
            (exit, _) => exit.or_else(|| has_exited.then(Ad::default)),
        };
        let failed_transfer = self.pass.ferry().settle().await;
        if let Some(exit) = exit {
            self.schedd.queue.lock().edit_job(self.id, |job| {
                usage::absorb_exit(self.id, status, &exit, job);
                // Eyrie's starter spares a short job the call that says when its program ended.
                job.ad.set(EXECUTION_END, job.old.int(EXECUTION_END).unwrap_or(job.now));
            });
        }
        if let Some(hold) = failed_transfer {
            return Ok(Ending::Failed(hold));
        }
        if has_exited {
            return Ok(Ending::Exited);
        }
        if self.told != Stop::No {
            return Ok(vacated());
        }
        let code = self.believed_code(report.int("VacateReasonCode").unwrap_or(code::SHOULD_REQUEUE));
        let why = report.string("VacateReason").unwrap_or("Unspecified job interruption".into());
        Ok(Ending::Failed(Hold::new(code, why).with(report.int("VacateReasonSubCode").unwrap_or(0))))
    }

    /// What the job's ad is to have for the code with which its worker ends a run.
    fn believed_code(&self, told: i64) -> i64 {
        match told {
            // Between daemons these two say which end failed, and in a job's ad which files did.
            code::INPUT_TRANSFER | code::OUTPUT_TRANSFER if self.is_executing => code::OUTPUT_TRANSFER,
            code::INPUT_TRANSFER | code::OUTPUT_TRANSFER => code::INPUT_TRANSFER,
            // A worker speaks neither for the job's user nor for the schedd's policy.
            code if code == code::UNSPECIFIED || code::is_requested(code) => code::STARTER_ERROR,
            other => other,
        }
    }

    /// Gives the error, if it ends the run.
    async fn hear_event(&mut self, event: &Ad) -> Option<Hold> {
        event.int("EventTypeNumber").filter(|number| *number == REMOTE_ERROR_EVENT)?;
        let text = event.string("ErrorMsg").unwrap_or_default();
        let number = |name| event.int(name).unwrap_or(0);
        let told = Hold::new(number(attr::HOLD_REASON_CODE), &text).with(number("HoldReasonSubCode"));
        let is_critical = event.boolean("CriticalError") != Some(false);
        self.tell(&Event::RemoteError { is_critical, hold: &told });
        if !is_critical {
            return None;
        }
        let code = self.believed_code(told.code);
        if let Some(report) = self.exit_report.take().filter(|_| code == code::OUTPUT_TRANSFER) {
            self.schedd.queue.lock().edit_job(self.id, |job| usage::absorb_exit_without_outputs(self.id, &report, job));
        }
        let slot = self.job().string("RemoteHost").unwrap_or_default().into_owned();
        let own = self.pass.ferry().settle().await.filter(|hold| !hold.is_passing());
        own.or_else(|| Some(Hold::new(code, format!("Error from {slot}: {text}")).with(told.subcode)))
    }

    pub(super) fn tell(&self, event: &Event) {
        self.pass.ferry().tell(&mut self.schedd.queue.lock(), event);
    }
}
