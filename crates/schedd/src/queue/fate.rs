//! How a job goes from one status to the next, with the events that stock gives each step.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, EvalContext, Name};
use eyrie_host::now;
use eyrie_job::attr;

use super::Queue;
use crate::event::Event;
use crate::job::edit::{JobEdit, hold_reason, vacate_reason};
use crate::job::{Hold, JobId, Place, Status, code, one_line};
use crate::policy::{Policy, Verdict};

/// Notes in the ad of a job that was held or removed while it ran: the events that its log gets when the run has ended.
/// They are saved with the hold, so a crash loses neither.
const OWES_EVICTED_EVENT: &str = "EyrieRunOwesEvictedEvent";
const OWES_HELD_EVENT: &str = "EyrieRunOwesHeldEvent";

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
    /// It cannot be started as it is, and is held whatever the codes.
    Refused(Hold),
    /// The job's ad has its exit status.
    Exited,
    /// The same, with what [`Policy::at_exit`] made of it while the queue was not locked.
    Judged(Option<Verdict>),
    /// Its run was cut short. It is held, or else tries again, as the codes say.
    Failed(Hold),
    /// It was not found again after a restart. The event log has been told.
    Lost(String),
}

/// Who stops a running job in order to hold or remove it.
#[derive(Clone, Copy, PartialEq)]
enum Stopper {
    Schedd,
    /// In HTCondor the shadow evaluates the policy of a job on a worker. It logs no eviction.
    ShadowPolicy,
}

impl Queue {
    /// Changes a job's ad, to be saved. False if there is no such job.
    pub(crate) fn edit_job(&mut self, id: JobId, edit: impl FnOnce(&mut JobEdit)) -> bool {
        let is_there = self.annotate_job(id, edit);
        if is_there {
            self.mark(id);
        }
        is_there
    }

    /// As [`Queue::edit_job`], for what is not worth a write of its own.
    pub(crate) fn annotate_job(&mut self, id: JobId, edit: impl FnOnce(&mut JobEdit)) -> bool {
        let Some(cluster) = self.cluster(id.cluster).cloned() else { return false };
        self.annotate(id, |old, ad| edit(&mut JobEdit { old, ad, cluster: &cluster, now: now() }))
    }

    /// Marks a taken job as running. False if it was stopped meanwhile.
    pub(crate) fn start(&mut self, id: JobId, claim: Arc<str>, describe: impl FnOnce(&Ad, &mut AdBuilder)) -> bool {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.status == Status::Idle) else { return false };
        if job.keeper.as_ref().is_none_or(|keeper| *keeper.borrow() != Stop::No) {
            return false;
        }
        job.claim = Some(claim);
        let cluster = self.clusters.get_mut(&id.cluster).filter(|_| Place::of(&job.ad) == Place::Workers);
        let first_match = cluster.map(|cluster| *cluster.first_match.get_or_insert_with(now));
        self.edit_job(id, |job| {
            job.start_run();
            if let Some(first_match) = first_match {
                job.ad.set(attr::FIRST_JOB_MATCH_DATE, job.old.int(attr::FIRST_JOB_MATCH_DATE).unwrap_or(first_match));
                job.count_inputs();
            }
            describe(job.old, job.ad);
        })
    }

    /// The job's program has begun.
    pub(crate) fn note_execution(&mut self, id: JobId, host: &str) {
        self.note_execution_in(id, host, None);
    }

    /// The same, with the job's scratch directory on its worker.
    pub(crate) fn note_execution_in(&mut self, id: JobId, host: &str, scratch: Option<&str>) {
        if self.job(id).is_some_and(|job| job.status == Status::Running) {
            self.edit_job(id, |job| job.begin_execution());
            self.tell(id, &Event::Execute { host, scratch });
        }
    }

    pub(crate) fn hold(&mut self, id: JobId, hold: &Hold) {
        self.hold_by(id, hold, Stop::Gently, Stopper::Schedd);
    }

    pub(crate) fn release(&mut self, id: JobId, reason: &str) {
        let Some(job) = self.job(id).filter(|job| job.status == Status::Held) else { return };
        // The log had no event for that hold either.
        let was_spooling = job.ad.int(attr::HOLD_REASON_CODE) == Some(code::SPOOLING);
        let reason = one_line(reason);
        self.log_owed_events(id);
        self.edit_job(id, |job| _ = job.enter(Status::Idle).leave_hold().ad.set(attr::RELEASE_REASON, reason.as_str()));
        if !was_spooling {
            self.tell(id, &Event::Released(&reason));
        }
    }

    /// Whether what the job's worker does is still logged: until the log has the end of its run.
    pub(crate) fn logs_run(&self, id: JobId) -> bool {
        self.job(id).is_some_and(|job| match job.status {
            Status::Running => true,
            Status::Removed => job.claim.is_some(),
            _ => job.ad.boolean(OWES_HELD_EVENT) == Some(true),
        })
    }

    /// A job that is running stays in the queue until it has stopped.
    pub(crate) fn remove(&mut self, id: JobId, reason: &str, how: Stop) {
        self.remove_by(id, reason, how, Stopper::Schedd);
    }

    /// Has the job's task stop it. Unless its status changes too, it is then idle.
    pub(crate) fn stop(&mut self, id: JobId, how: Stop) {
        if let Some(keeper) = self.job(id).and_then(|job| job.keeper.as_ref()) {
            keeper.send_if_modified(|told| std::mem::replace(told, how.max(*told)) < how);
        }
    }

    /// `removal` is how a job is stopped unless it has a `WantGracefulRemoval` of its own.
    pub(crate) fn obey(&mut self, id: JobId, verdict: &Verdict, removal: Stop) {
        let Some(job) = self.job(id) else { return };
        let stopper = if Place::of(&job.ad) == Place::Workers { Stopper::ShadowPolicy } else { Stopper::Schedd };
        let how = match job.ad.boolean(attr::WANT_GRACEFUL_REMOVAL) {
            Some(true) => Stop::Gently,
            Some(false) => Stop::AtOnce,
            None => removal,
        };
        // The policy of a job that is still being stopped must wait for that run's time and usage.
        if stopper == Stopper::ShadowPolicy && job.claim.is_some() && job.status != Status::Running {
            return;
        }
        match verdict {
            Verdict::Hold(hold) => self.hold_by(id, hold, how, stopper),
            Verdict::Release(reason) => self.release(id, reason),
            Verdict::Remove(reason) => self.remove_by(id, reason, how, stopper),
            Verdict::Vacate(why) => {
                self.edit_job(id, |job| _ = job.vacate(why));
                self.stop(id, how);
            }
            Verdict::Leave => _ = self.change(id, |_, _| {}),
            Verdict::Rerun(_) => {}
        }
    }

    /// Gives back a job that was taken.
    pub(crate) fn end(&mut self, id: JobId, ending: Ending, policy: &Policy) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let Some(told) = job.keeper.as_ref().map(|keeper| *keeper.borrow()) else { return };
        let status = job.status;
        let place = Place::of(&job.ad);
        let has_run = job.claim.take().is_some();
        let ad = job.ad.clone();
        self.log_owed_events(id);
        match ending {
            Ending::Exited if status == Status::Running => self.end_with_exit(id, policy.at_exit(&ad, now())),
            Ending::Judged(verdict) if status == Status::Running => self.end_with_exit(id, verdict),
            ending => {
                self.end_without_exit(id, ending, has_run, policy);
                if has_run {
                    self.edit_job(id, |job| job.close_run());
                }
            }
        }
        if let Some(job) = self.jobs.get_mut(&id) {
            job.keeper = None;
            if has_run && told == Stop::No && job.status == Status::Idle {
                let began = ad.int(attr::JOB_CURRENT_START_DATE).unwrap_or(0);
                job.cool_down.note_run(now().saturating_sub(began), now());
            }
        }
        self.claimed -= usize::from(place == Place::Workers);
        self.file(id);
        self.announce(id);
    }

    fn end_with_exit(&mut self, id: JobId, verdict: Option<Verdict>) {
        match &verdict {
            Some(Verdict::Rerun(reason)) => self.tell(id, &Event::Requeued(reason)),
            Some(Verdict::Hold(hold)) => self.hold(id, hold),
            Some(Verdict::Remove(reason)) => self.remove(id, reason, Stop::AtOnce),
            _ => self.tell(id, &Event::Terminated),
        }
        self.edit_job(id, |job| {
            match &verdict {
                Some(Verdict::Rerun(_)) if Place::of(job.old) == Place::Here => _ = job.enter(Status::Idle),
                Some(Verdict::Rerun(reason)) => {
                    _ = job.enter(Status::Idle).ad.set(attr::REQUEUE_REASON, reason.as_str())
                }
                Some(Verdict::Hold(_) | Verdict::Remove(_)) => {}
                _ => _ = job.complete(),
            }
            job.count_completion().close_run();
        });
    }

    fn end_without_exit(&mut self, id: JobId, ending: Ending, has_run: bool, policy: &Policy) {
        let Some(status) = self.job(id).map(|job| job.status) else { return };
        match (ending, status) {
            (_, Status::Removed) if has_run => self.log_abort(id),
            (Ending::Failed(why), Status::Running) => self.evict(id, &why, policy),
            (Ending::Refused(hold), Status::Running) => self.hold(id, &hold),
            (Ending::Refused(hold), Status::Idle) if !has_run => self.hold(id, &hold),
            (Ending::Failed(hold), Status::Idle) if !has_run && !hold.is_passing() => self.hold(id, &hold),
            (Ending::Lost(why), Status::Running) => {
                self.edit_job(id, |job| _ = job.vacate(&Hold::new(code::RECONNECT_FAILED, why)).enter(Status::Idle));
            }
            (_, Status::Running) => _ = self.edit_job(id, |job| _ = job.enter(Status::Idle)),
            _ => {}
        }
    }

    /// For a run that has been cut short, of a job that nobody has held or removed.
    fn evict(&mut self, id: JobId, why: &Hold, policy: &Policy) {
        self.edit_job(id, |job| _ = job.vacate(why));
        let Some(ad) = self.job(id).map(|job| job.ad.clone()) else { return };
        if why.code != code::NOT_ACTIVATED {
            // A policy that had the job vacated has left its own reason.
            let recorded = vacate_reason(&ad).filter(|_| why.is_passing());
            self.tell(id, &Event::Evicted(recorded.as_ref().unwrap_or(why)));
        }
        match policy.cool_down_after_vacate(&ad, now()) {
            0 if !why.is_passing() => self.hold(id, why),
            seconds => _ = self.edit_job(id, |job| _ = job.enter(Status::Idle).cool_down(seconds)),
        }
    }

    fn hold_by(&mut self, id: JobId, hold: &Hold, how: Stop, stopper: Stopper) {
        if self.job(id).is_some_and(|job| !job.status.is_final()) {
            self.log_owed_events(id);
            let is_stopping = self.interrupt(id, how, hold, stopper);
            self.edit_job(id, |job| _ = job.hold(hold));
            if is_stopping {
                self.change(id, |_, ad| _ = ad.set(OWES_HELD_EVENT, true));
            } else {
                self.tell(id, &Event::Held(hold));
            }
        }
    }

    fn remove_by(&mut self, id: JobId, reason: &str, how: Stop, stopper: Stopper) {
        match self.job(id).map(|job| job.status) {
            None | Some(Status::Removed) => {}
            Some(Status::Completed) => _ = self.change(id, |_, ad| _ = ad.set(attr::LEAVE_JOB_IN_QUEUE, false)),
            Some(_) => {
                let why = Hold::new(code::JOB_REMOVED, reason);
                self.log_owed_events(id);
                self.interrupt(id, how, &why, stopper);
                self.edit_job(id, |job| {
                    _ = job.enter(Status::Removed).leave_hold().ad.set(attr::REMOVE_REASON, why.reason)
                });
                if self.job(id).is_some_and(|job| job.claim.is_none()) {
                    self.log_abort(id);
                }
            }
        }
    }

    /// For a job that is about to be held or removed. True if its events must wait for the end of its run.
    fn interrupt(&mut self, id: JobId, how: Stop, why: &Hold, stopper: Stopper) -> bool {
        self.stop(id, how);
        let Some(job) = self.job(id).filter(|job| job.status == Status::Running && job.claim.is_some()) else {
            return false;
        };
        // An instance may take minutes to end, and sends nothing that the log should have first.
        let is_in_cloud = Place::of(&job.ad) == Place::Cloud;
        self.edit_job(id, |job| match stopper {
            Stopper::Schedd => _ = job.vacate(why).ad.set(OWES_EVICTED_EVENT, true),
            Stopper::ShadowPolicy => _ = job.vacate(&Hold::new(code::CLAIM_DEACTIVATED, "Claim deactivated")),
        });
        if is_in_cloud {
            self.log_owed_events(id);
        }
        !is_in_cloud
    }

    /// When the run has ended, or sooner if the job's status changes again.
    fn log_owed_events(&mut self, id: JobId) {
        let Some(ad) = self.job(id).map(|job| job.ad.clone()) else { return };
        let owes = |event| ad.boolean(event) == Some(true);
        if !owes(OWES_EVICTED_EVENT) && !owes(OWES_HELD_EVENT) {
            return;
        }
        if let Some(why) = vacate_reason(&ad).filter(|_| owes(OWES_EVICTED_EVENT)) {
            self.tell(id, &Event::Evicted(&why));
        }
        if let Some(hold) = hold_reason(&ad).filter(|_| owes(OWES_HELD_EVENT)) {
            self.tell(id, &Event::Held(&hold));
        }
        self.edit_job(id, |job| _ = job.clear_all(&[OWES_EVICTED_EVENT, OWES_HELD_EVENT]));
    }

    fn log_abort(&mut self, id: JobId) {
        let reason = self.job(id).and_then(|job| job.ad.string(attr::REMOVE_REASON).map(String::from));
        self.tell(id, &Event::Aborted(&reason.unwrap_or_default()));
    }
}

/// Whether a job that has ended asks to stay in the queue, as a spooled one does until its outputs are fetched.
pub(super) fn lingers(job: &Ad) -> bool {
    EvalContext::modest(now()).my(job).attribute(&Name::new(attr::LEAVE_JOB_IN_QUEUE)).is_true()
}
