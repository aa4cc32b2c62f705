//! Emptying the machine on an administrator's request.

use eyrie_classad::{AdBuilder, EvalContext, Expr};

use super::Machine;
use crate::order::{Cause, Eviction, ShutdownMode, code};
use crate::slot::{SlotClaim, SlotState};

pub(crate) struct Drain {
    pub(crate) id: String,
    pub(crate) reason: String,
    pub(crate) pace: ShutdownMode,
    /// What stands for `START` meanwhile. Jobs that it lets in are evicted once the others have left.
    pub(crate) start: Option<Expr>,
    pub(crate) afterwards: AfterDrain,
    /// Whether any claim from before is left.
    pub(crate) is_waiting: bool,
}

/// What outlasts a request to drain. Times are Unix time.
#[derive(Default)]
pub(super) struct DrainHistory {
    last_start: Option<i64>,
    last_stop: Option<i64>,
    /// The seconds of work that draining has thrown away, for each core.
    pub(super) badput: i64,
    /// When the longest retirement of a job from before the present request ends.
    pub(super) retirements_end: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AfterDrain {
    Stay,
    Resume,
    Exit,
    Restart,
    Reconfigure,
}

#[derive(Default)]
struct DrainEstimate {
    badput: i64,
    /// `None` if no job is running.
    longest_wait: Option<i64>,
}

impl DrainEstimate {
    /// A job that has run for `done` seconds, and may stay for `wait` more.
    fn add(&mut self, cpus: i64, done: i64, wait: i64) {
        self.badput = self.badput.saturating_add(cpus.saturating_mul(done + wait));
        self.longest_wait = self.longest_wait.max(Some(wait));
    }
}

impl Machine {
    /// `check` must be true of every slot. The error says why not.
    pub(crate) fn begin_drain(&mut self, drain: Drain, check: Option<&Expr>) -> Result<(), String> {
        if let Some(other) = &self.drain {
            return Err(format!("it is draining already, under the request id {}; cancel that first", other.id));
        }
        let fails = |id: &&_| {
            check.is_some_and(|check| !check.eval(&EvalContext::modest(self.now).my(&self.ad(**id))).is_true())
        };
        if let Some(id) = self.slots.keys().find(fails) {
            return Err(format!("the check is not true of {id}"));
        }
        self.slots
            .values_mut()
            .filter_map(|slot| slot.claim.as_mut())
            .for_each(|claim| claim.began_while_draining = false);
        self.drain = Some(drain);
        self.drain_history.last_start = Some(self.now);
        self.note_longest_retirement();
        self.review_all(false);
        self.touch_all();
        Ok(())
    }

    /// An empty id stands for any.
    pub(crate) fn cancel_drain(&mut self, id: &str) -> Result<(), String> {
        if !id.is_empty() && self.drain.as_ref().is_none_or(|drain| drain.id != id) {
            return Err("it has no request to drain with that id".into());
        }
        if self.drain.take().is_some() {
            self.drain_history.last_stop = Some(self.now);
        }
        self.review_all(false);
        self.touch_all();
        Ok(())
    }

    /// Gives what is to follow, once the machine is empty.
    pub(crate) fn review_drain(&mut self) -> Option<AfterDrain> {
        self.drain.as_ref()?;
        self.note_longest_retirement();
        let mut claims = self.slots.values().filter_map(|slot| slot.claim.as_ref());
        let drain = self.drain.as_mut()?;
        if drain.is_waiting && claims.all(|claim| claim.began_while_draining) {
            (drain.is_waiting, drain.start) = (false, None);
            self.review_all(false);
            self.touch_all();
        }
        let afterwards = self.drain.as_ref().filter(|_| self.is_vacant())?.afterwards;
        if matches!(afterwards, AfterDrain::Resume | AfterDrain::Reconfigure) {
            self.cancel_drain("").ok()?;
        }
        Some(afterwards)
    }

    pub(super) fn describe_drain(&self, ad: &mut AdBuilder) {
        if let Some(drain) = &self.drain {
            ad.set("Draining", true).set("DrainingRequestId", drain.id.as_str());
            ad.set("DrainReason", drain.reason.as_str());
        }
        let DrainHistory { last_start, last_stop, .. } = self.drain_history;
        for (name, time) in [("LastDrainStartTime", last_start), ("LastDrainStopTime", last_stop)] {
            if let Some(time) = time {
                ad.set(name, time);
            }
        }
    }

    /// What draining now would cost if no job ended by itself, and what it has cost. `condor_defrag` ranks by these.
    pub(super) fn describe_drain_costs(&self, ad: &mut AdBuilder) {
        let mut graceful = DrainEstimate::default();
        let mut quick = DrainEstimate::default();
        let mut unclaimed = 0;
        for slot in self.slots.values() {
            let cpus = slot.resources.cpus();
            unclaimed +=
                cpus * (slot.time_in(SlotState::Draining, self.now) + slot.time_in(SlotState::Drained, self.now));
            if let Some(run) = slot.run() {
                let done = run.times(self.now).running;
                graceful.add(cpus, done, run.retirement_left(self.now).max(run.allowance.vacating));
                quick.add(cpus, done, run.allowance.vacating);
            }
        }
        let capped = |figure: i64| figure.min(i32::MAX.into());
        let completion = |estimate: &DrainEstimate| match estimate.longest_wait {
            Some(seconds) => capped(self.now + seconds),
            None => self.idle_since,
        };
        ad.set("ExpectedMachineGracefulDrainingBadput", capped(graceful.badput));
        ad.set("ExpectedMachineGracefulDrainingCompletion", completion(&graceful));
        ad.set("ExpectedMachineQuickDrainingBadput", capped(quick.badput));
        ad.set("ExpectedMachineQuickDrainingCompletion", completion(&quick));
        for (name, seconds) in [
            ("TotalMachineDrainingBadput", self.drain_history.badput),
            ("TotalMachineDrainingUnclaimedTime", unclaimed),
        ] {
            if seconds > 0 {
                ad.set(name, seconds);
            }
        }
    }

    fn note_longest_retirement(&mut self) {
        let claims = self.slots.values().filter_map(|slot| slot.claim.as_ref());
        let runs = claims.filter(|claim| !claim.began_while_draining).filter_map(|claim| claim.run.as_ref());
        self.drain_history.retirements_end =
            self.now + runs.map(|run| run.retirement_left(self.now)).max().unwrap_or(0);
    }

    pub(super) fn drain_eviction(&self, claim: &SlotClaim) -> Option<Eviction> {
        let drain = self.drain.as_ref().filter(|drain| !(claim.began_while_draining && drain.is_waiting))?;
        let pace = if claim.began_while_draining { drain.pace.max(ShutdownMode::Quick) } else { drain.pace };
        Some(Cause::new(code::DRAINING, format!("The machine is draining: {}", drain.reason)).at(pace))
    }
}
