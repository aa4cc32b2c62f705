//! How a job goes from one status to the next, with the attributes and the events that stock gives each step.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, Context, Name, Value};
use eyrie_daemon::now;

use super::Queue;
use crate::event::Event;
use crate::job::{Hold, JobId, Place, Status, code, one_line};
use crate::policy::{Policy, Verdict};

/// What a job's task has been told. It only ever grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stop {
    No,
    Gently,
    AtOnce,
}

/// Why a task gives its job back.
#[derive(Debug)]
pub(crate) enum Ending {
    /// It was never started.
    Unused,
    /// The job's ad has its exit status.
    Exited,
    /// It is held, or else tries again, as the codes say.
    Failed(Hold),
    /// It was not found again after a restart. The event log has been told.
    Lost(String),
}

impl Queue {
    /// Marks a taken job as running. False if it was stopped meanwhile.
    pub(crate) fn start(&mut self, id: JobId, claim: Arc<str>, describe: impl FnOnce(&Ad, &mut AdBuilder)) -> bool {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.status == Status::Idle) else { return false };
        if job.keeper.as_ref().is_none_or(|keeper| *keeper.borrow() != Stop::No) {
            return false;
        }
        job.claim = Some(claim);
        self.change(id, |old, ad| {
            let now = now();
            enter(old, ad, Status::Running).set("CurrentHosts", 1).set("ShadowBday", now);
            ad.set("JobStartDate", old.int("JobStartDate").unwrap_or(now)).set("JobCurrentStartDate", now);
            old.int("JobCurrentStartDate").map(|last| ad.set("JobLastStartDate", last));
            for counter in ["JobRunCount", "NumShadowStarts"] {
                add(old, ad, counter, 1);
            }
            for usage in ["RemoteUserCpu", "RemoteSysCpu", "EyrieRunBytesSent", "EyrieRunBytesRecvd"] {
                ad.set(usage, 0.0);
            }
            describe(old, ad);
        })
    }

    /// The job's program has begun.
    pub(crate) fn note_execution(&mut self, id: JobId, host: &str) {
        if self.job(id).is_some_and(|job| job.status == Status::Running) {
            self.change(id, |old, ad| _ = add(old, ad, "NumJobStarts", 1).set("JobCurrentStartExecutingDate", now()));
            self.tell(id, &Event::Execute { host });
        }
    }

    pub(crate) fn hold(&mut self, id: JobId, hold: &Hold) {
        if self.job(id).is_none_or(|job| job.status.is_final()) {
            return;
        }
        self.interrupt(id, Stop::Gently, &hold.reason);
        self.change(id, |old, ad| {
            enter(old, ad, Status::Held).set("HoldReason", hold.reason.as_str());
            add(old, ad, "NumHolds", 1).set("HoldReasonCode", hold.code).set("HoldReasonSubCode", hold.subcode);
            add(old, ad, "NumSystemHolds", i64::from(hold.code != code::USER_REQUEST));
            keep_as_last(old, ad, &["ReleaseReason"]);
        });
        self.tell(id, &Event::Held(hold));
    }

    pub(crate) fn release(&mut self, id: JobId, reason: &str) {
        if self.job(id).is_some_and(|job| job.status == Status::Held) {
            let reason = one_line(reason);
            self.change(id, |old, ad| {
                enter(old, ad, Status::Idle).set("ReleaseReason", reason.as_str());
                keep_as_last(old, ad, &HOLD);
            });
            self.tell(id, &Event::Released(&reason));
        }
    }

    /// A job that is running stays in the queue until it has stopped.
    pub(crate) fn remove(&mut self, id: JobId, reason: &str, how: Stop) {
        let Some(job) = self.job(id).filter(|job| job.status != Status::Removed) else { return };
        let (reason, has_ended) = (one_line(reason), job.status == Status::Completed);
        self.interrupt(id, how, &reason);
        self.change(id, |old, ad| {
            if has_ended {
                ad.set("LeaveJobInQueue", false);
            } else {
                enter(old, ad, Status::Removed).set("RemoveReason", reason.as_str());
                keep_as_last(old, ad, &HOLD);
            }
        });
        if !has_ended && self.job(id).is_some_and(|job| job.claim.is_none()) {
            self.tell(id, &Event::Aborted(&reason));
        }
    }

    /// Has the job's task stop it. Unless its status changes too, it is then idle.
    pub(crate) fn stop(&mut self, id: JobId, how: Stop) {
        if let Some(keeper) = self.job(id).and_then(|job| job.keeper.as_ref()) {
            keeper.send_if_modified(|told| std::mem::replace(told, how.max(*told)) < how);
        }
    }

    pub(crate) fn obey(&mut self, id: JobId, verdict: &Verdict, removal: Stop) {
        match verdict {
            Verdict::Hold(hold) => self.hold(id, hold),
            Verdict::Release(reason) => self.release(id, reason),
            Verdict::Remove(reason) => self.remove(id, reason, removal),
            Verdict::Vacate => self.stop(id, Stop::Gently),
            Verdict::Leave => _ = self.change(id, |_, _| {}),
            Verdict::Rerun(_) => {}
        }
    }

    /// Gives back a job that was taken.
    pub(crate) fn end(&mut self, id: JobId, ending: Ending, policy: &Policy) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.keeper.is_some()) else { return };
        let (status, has_run, place) = (job.status, job.claim.take().is_some(), Place::of(&job.ad));
        let has_exited = status == Status::Running && matches!(ending, Ending::Exited);
        if has_run {
            self.change(id, |old, ad| close_run(old, ad, has_exited));
        }
        match ending {
            _ if status == Status::Removed && has_run => {
                let reason = self.job(id).and_then(|job| job.ad.string("RemoveReason").map(String::from));
                self.tell(id, &Event::Aborted(&reason.unwrap_or_default()));
            }
            Ending::Failed(hold)
                if !hold.is_passing() && status == if has_run { Status::Running } else { Status::Idle } =>
            {
                self.hold(id, &hold)
            }
            _ if status != Status::Running => {}
            Ending::Exited => self.judge_exit(id, policy),
            Ending::Failed(why) => {
                self.tell(id, &Event::Evicted { reason: &why.reason, has_exited: false });
                self.requeue(id, &why);
            }
            Ending::Lost(why) => self.requeue(id, &Hold::new(code::RECONNECT_FAILED, why)),
            Ending::Unused => _ = self.change(id, |old, ad| _ = enter(old, ad, Status::Idle)),
        }
        self.jobs.entry(id).and_modify(|job| job.keeper = None);
        self.claimed -= usize::from(place == Place::Workers);
        self.file(id);
        self.announce(id);
    }

    fn judge_exit(&mut self, id: JobId, policy: &Policy) {
        match self.job(id).and_then(|job| policy.at_exit(&job.ad, now())) {
            Some(Verdict::Rerun(reason)) => {
                self.tell(id, &Event::Evicted { reason: &reason, has_exited: true });
                self.change(id, |old, ad| _ = enter(old, ad, Status::Idle).set("RequeueReason", reason.as_str()));
            }
            Some(verdict @ (Verdict::Hold(_) | Verdict::Remove(_))) => self.obey(id, &verdict, Stop::AtOnce),
            _ => {
                self.change(id, |old, ad| _ = enter(old, ad, Status::Completed).set("CompletionDate", now()));
                self.tell(id, &Event::Terminated);
            }
        }
    }

    fn requeue(&mut self, id: JobId, why: &Hold) {
        self.change(id, |old, ad| {
            add(old, ad, "NumVacates", 1).set("LastVacateTime", now()).set("VacateReason", why.reason.as_str());
            enter(old, ad, Status::Idle).set("VacateReasonCode", why.code).set("VacateReasonSubCode", why.subcode);
        });
    }

    /// For a job that is about to be held or removed.
    fn interrupt(&mut self, id: JobId, how: Stop, reason: &str) {
        self.stop(id, how);
        if self.job(id).is_some_and(|job| job.status == Status::Running && job.claim.is_some()) {
            self.tell(id, &Event::Evicted { reason, has_exited: false });
        }
    }
}

const HOLD: [&str; 3] = ["HoldReason", "HoldReasonCode", "HoldReasonSubCode"];

/// Whether a job that has ended asks to stay in the queue, as a spooled one does until its outputs are fetched.
pub(super) fn lingers(job: &Ad) -> bool {
    Context::modest(now()).my(job).attribute(&Name::new("LeaveJobInQueue")).is_true()
}

fn close_run(old: &Ad, ad: &mut AdBuilder, has_exited: bool) {
    let seconds = now().saturating_sub(old.int("JobCurrentStartDate").unwrap_or_else(now)).max(0);
    let (real, weight) = (|name| old.real(name).unwrap_or(0.0), old.real("MachineAttrSlotWeight0").unwrap_or(1.0));
    ad.set("RemoteWallClockTime", real("RemoteWallClockTime") + seconds as f64);
    ad.set("LastRemoteWallClockTime", seconds as f64).set("CurrentHosts", 0).remove("ShadowBday");
    ad.set("CumulativeSlotTime", real("CumulativeSlotTime") + weight * seconds as f64);
    keep_as_last(old, ad, &["RemoteHost", "RemotePool", "PublicClaimId"]);
    ad.remove("StartdIpAddr").remove("RemoteSlotID");
    if has_exited {
        ad.set("CommittedSlotTime", real("CommittedSlotTime") + weight * seconds as f64);
        add(old, ad, "CommittedTime", seconds);
        add(old, ad, "NumJobCompletions", 1);
    }
}

fn enter<'a>(old: &Ad, ad: &'a mut AdBuilder, status: Status) -> &'a mut AdBuilder {
    ad.set("LastJobStatus", Status::of(old) as i64).set("JobStatus", status as i64).set("EnteredCurrentStatus", now())
}

fn add<'a>(old: &Ad, ad: &'a mut AdBuilder, counter: &str, more: i64) -> &'a mut AdBuilder {
    ad.set(counter, old.int(counter).unwrap_or(0).saturating_add(more))
}

/// Moves each attribute to `Last<Name>`.
fn keep_as_last(old: &Ad, ad: &mut AdBuilder, names: &[&str]) {
    for attribute in names.iter().filter_map(|name| old.attribute(name)).filter(|old| old.text() != "undefined") {
        let name = attribute.name().as_str();
        // It is not removed, since the cluster's value would come back with the next restart.
        ad.copy(&format!("Last{name}"), attribute).set(name, Value::Undefined);
    }
}
