//! Draining the machine, and what that would cost.

use eyrie_classad::{AdBuilder, EvalContext, Expr};
use eyrie_job::HoldCode;

use super::state::Machine;
use crate::claim::StartdClaim;
use crate::drain::{AfterDrain, DrainError, DrainHistory, DrainRequest};
use crate::eviction::{Eviction, ShutdownMode};
use crate::slot::SlotState;

/// What a drain would cost if no job ended by itself.
#[derive(Default)]
struct DrainEstimate {
    /// The core-seconds of work that would be lost.
    badput: i64,
    /// The seconds until the last job has left, or `None` if no job is running.
    longest_wait: Option<i64>,
}

impl Machine {
    /// `DRAIN_JOBS`. The request is refused unless `check` is true of every slot.
    pub(crate) fn begin_drain(&mut self, drain: DrainRequest, check: Option<&Expr>) -> Result<(), DrainError> {
        if let Some(other) = &self.drain {
            return Err(DrainError::AlreadyDraining(other.id.clone()));
        }
        if let Some(check) = check {
            for &id in self.slots.keys() {
                if !check.eval(&EvalContext::for_policy(self.now).my(&self.slot_ad(id))).is_true() {
                    return Err(DrainError::CheckFailed(id));
                }
            }
        }
        for claim in self.slots.values_mut().filter_map(|slot| slot.claim.as_mut()) {
            claim.began_while_draining = false;
        }
        self.drain = Some(drain);
        self.drain_history.last_start = Some(self.now);
        self.note_longest_retirement();
        self.evaluate_all();
        self.mark_all_changed();
        Ok(())
    }

    /// `CANCEL_DRAIN_JOBS`. An empty id stands for any request.
    pub(crate) fn cancel_drain(&mut self, request_id: &str) -> Result<(), DrainError> {
        if !request_id.is_empty() && self.drain.as_ref().is_none_or(|drain| drain.id != request_id) {
            return Err(DrainError::UnknownRequest);
        }
        self.end_drain();
        Ok(())
    }

    /// Moves a drain on. Once the machine has no claim left, this returns what is to follow.
    pub(crate) fn evaluate_drain(&mut self) -> Option<AfterDrain> {
        let afterwards = self.drain.as_ref()?.afterwards;
        self.note_longest_retirement();
        let mut claims = self.slots.values().filter_map(|slot| slot.claim.as_ref());
        if let Some(drain) = &mut self.drain
            && drain.has_older_claims
            && claims.all(|claim| claim.began_while_draining)
        {
            drain.has_older_claims = false;
            drain.start = None;
            self.evaluate_all();
            self.mark_all_changed();
        }
        if !self.has_no_claims() {
            return None;
        }
        if matches!(afterwards, AfterDrain::Resume | AfterDrain::Reconfigure) {
            self.end_drain();
        }
        Some(afterwards)
    }

    /// How a drain ends this claim. One that began during the drain may stay until the older ones have ended.
    pub(super) fn drain_eviction(&self, claim: &StartdClaim) -> Option<Eviction> {
        let drain = self.drain.as_ref()?;
        if claim.began_while_draining && drain.has_older_claims {
            return None;
        }
        let mode = if claim.began_while_draining { drain.mode.max(ShutdownMode::Quick) } else { drain.mode };
        Some(Eviction::new(mode, HoldCode::STARTD_DRAINING, format!("The machine is draining: {}", drain.reason)))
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

    /// Adds what draining would cost now, and what it has cost so far. `condor_defrag` ranks machines by these.
    pub(super) fn describe_drain_costs(&self, ad: &mut AdBuilder) {
        let mut graceful = DrainEstimate::default();
        let mut quick = DrainEstimate::default();
        let mut unclaimed = 0;
        for slot in self.slots.values() {
            let cpus = slot.resources.cpus();
            let drained_for = slot.time_in(SlotState::Draining, self.now) + slot.time_in(SlotState::Drained, self.now);
            unclaimed += cpus * drained_for;
            if let Some(activation) = slot.activation() {
                let has_run_for = activation.times(self.now).running;
                let vacate_time = activation.time_to_leave.vacating;
                graceful.add_job(cpus, has_run_for, activation.retirement_left(self.now).max(vacate_time));
                quick.add_job(cpus, has_run_for, vacate_time);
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

    fn end_drain(&mut self) {
        if self.drain.take().is_some() {
            self.drain_history.last_stop = Some(self.now);
        }
        self.evaluate_all();
        self.mark_all_changed();
    }

    fn note_longest_retirement(&mut self) {
        let claims = self.slots.values().filter_map(|slot| slot.claim.as_ref());
        let older = claims.filter(|claim| !claim.began_while_draining).filter_map(|claim| claim.activation.as_ref());
        let longest = older.map(|activation| activation.retirement_left(self.now)).max();
        self.drain_history.retirements_end = self.now + longest.unwrap_or(0);
    }
}

impl DrainEstimate {
    fn add_job(&mut self, cpus: i64, has_run_for: i64, may_stay_for: i64) {
        self.badput = self.badput.saturating_add(cpus.saturating_mul(has_run_for + may_stay_for));
        self.longest_wait = self.longest_wait.max(Some(may_stay_for));
    }
}
