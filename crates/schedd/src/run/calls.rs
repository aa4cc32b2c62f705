//! The starter's calls. Each is a number and its arguments; the answer is a number, and after a negative one an errno.

use eyrie_classad::Ad;
use eyrie_daemon::now;
use eyrie_wire::call::*;
use eyrie_wire::{Message, Outgoing, Stream, WireError};
use nix::errno::Errno;
use tokio::time::Instant;
use tracing::debug;

use super::{Run, usage, vacated};
use crate::event::Event;
use crate::job::{Hold, code};
use crate::queue::{Ending, Stop};

/// The reasons for an exit, less 100, that mean that the program ended by itself.
const OWN_EXITS: [i64; 3] = [0, 3, 15];

/// The call that ends a run.
pub(super) enum Last {
    /// It has not been answered.
    Exit(Ending),
    Error(Hold),
}

impl Run<'_> {
    pub(super) async fn answer(&mut self, stream: &mut Stream) -> Result<Option<Last>, WireError> {
        let (mut call, mut answer) = (stream.receive().await?, stream.message());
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
                self.note_execution();
                answer.int(0);
            }
            UPDATE => {
                self.update(&call.ad()?);
                self.schedd.review(self.id, &self.job());
                answer.int(0);
            }
            REGISTER_STARTER | TERMINATION | STATISTICS | NOTIFY => _ = answer.int(0),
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
    fn put_sessions(&self, answer: &mut Outgoing) {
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

    fn note_execution(&mut self) {
        if !std::mem::replace(&mut self.is_executing, true) {
            let mut queue = self.schedd.queue.lock();
            queue.annotate(self.id, |_, ad| _ = ad.set("EyrieIsExecuting", true));
            queue.note_execution(self.id, &self.claim.startd.to_string());
        }
    }

    fn update(&mut self, report: &Ad) {
        if let Some(seconds) = report.int("_condor_JOBINFO_MAXINTERVAL").filter(|seconds| *seconds > 0) {
            self.silence = std::time::Duration::from_secs(seconds.clamp(10, 86_400) as u64 * 3);
        }
        let before = self.job();
        self.schedd
            .queue
            .lock()
            .change(self.id, |old, ad| usage::absorb(report, old, ad.set("LastJobLeaseRenewal", now())));
        let after = self.job();
        if ["ImageSize", "ResidentSetSize"].iter().any(|size| before.int(size) != after.int(size)) {
            self.tell(&Event::ImageSize);
        }
        let is_suspended = report.string("JobState").map(|state| state.eq_ignore_ascii_case("Suspended"));
        match is_suspended
            .filter(|is_suspended| std::mem::replace(&mut self.is_suspended, *is_suspended) != *is_suspended)
        {
            Some(true) => self.tell(&Event::Suspended { processes: report.int("NumPids").unwrap_or(0) }),
            Some(false) => self.tell(&Event::Unsuspended),
            None => {}
        }
    }

    async fn hear_exit(&mut self, call: &mut Message) -> Result<Ending, WireError> {
        let (status, reason, report) = (call.int()?, call.int()?, call.ad()?);
        let has_exited = OWN_EXITS.contains(&reason.rem_euclid(100));
        if has_exited {
            // Its call may have gone to a schedd that crashed before it was saved.
            self.note_execution();
        }
        self.update(&report);
        if let Some(hold) = self.pass.ferry().settle().await {
            return Ok(Ending::Failed(hold));
        }
        if has_exited {
            self.schedd.queue.lock().change(self.id, |old, ad| usage::absorb_exit(status, &report, old, ad));
            return Ok(Ending::Exited);
        }
        let code = report.int("VacateReasonCode").filter(|code| *code >= code::FIRST_VACATE);
        let why = report.string("VacateReason").unwrap_or("The worker ended the job".into());
        Ok(if self.told == Stop::No {
            Ending::Failed(Hold::new(code.unwrap_or(code::SHOULD_REQUEUE), why))
        } else {
            vacated()
        })
    }

    /// Gives the error, if it ends the run.
    async fn hear_event(&mut self, event: &Ad) -> Option<Hold> {
        event.int("EventTypeNumber").filter(|number| *number == REMOTE_ERROR_EVENT)?;
        let (text, number) = (event.string("ErrorMsg").unwrap_or_default(), |name| event.int(name).unwrap_or(0));
        let told = Hold::new(number("HoldReasonCode"), &text).with(number("HoldReasonSubCode"));
        let is_critical = event.boolean("CriticalError") != Some(false);
        self.tell(&Event::RemoteError { is_critical, hold: &told });
        if !is_critical {
            return None;
        }
        let code = match told.code {
            // Between daemons these two say which end failed, and in a job's ad which files did.
            code::INPUT_TRANSFER | code::OUTPUT_TRANSFER if self.is_executing => code::OUTPUT_TRANSFER,
            code::INPUT_TRANSFER | code::OUTPUT_TRANSFER => code::INPUT_TRANSFER,
            // No policy could release a job that seemed to be held by its user, or for spooling.
            0 | code::USER_REQUEST | code::SPOOLING => code::STARTER_ERROR,
            other => other,
        };
        let slot = self.job().string("RemoteHost").unwrap_or_default().into_owned();
        let own = self.pass.ferry().settle().await.filter(|hold| !hold.is_passing());
        own.or_else(|| Some(Hold::new(code, format!("Error from {slot}: {text}")).with(told.subcode)))
    }

    pub(super) fn tell(&self, event: &Event) {
        self.pass.ferry().tell(&mut self.schedd.queue.lock(), event);
    }
}
