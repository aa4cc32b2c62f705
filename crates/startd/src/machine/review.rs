//! The claim state machine. A slot's state follows from the facts, so nothing sets it but [`Machine::settle`].

use eyrie_classad::{EvalContext, EvalScope, Expr, Name};

use super::{Machine, PREEMPTED};
use crate::order::{Cause, Eviction, ShutdownMode, StarterOrder, code};
use crate::policy::SlotPolicy;
use crate::slot::{Overlay, Slot, SlotId, SlotState, TimeToLeave};

impl Machine {
    /// With `only_pressing`, it passes over slots that have no deadline coming.
    pub(crate) fn review_all(&mut self, only_pressing: bool) {
        let is_pressing =
            |slot: &Slot| self.eviction(slot).is_some() || slot.run().is_some_and(|run| run.vacating_since.is_some());
        let due = self.slots.iter().filter(|(_, slot)| !only_pressing || is_pressing(slot));
        Vec::from_iter(due.map(|(id, _)| *id)).into_iter().for_each(|id| self.review(id));
    }

    /// Applies the policy to one slot.
    pub(crate) fn review(&mut self, id: SlotId) {
        self.update_latches(id);
        if self.slots.get(&id).is_some_and(|slot| slot.offer.is_void) {
            self.renew_offer(id);
        }
        let Some(slot) = self.slots.get(&id) else { return };
        match &slot.claim {
            None if slot.matched_at.is_some_and(|at| self.now >= at + self.settings.match_timeout) => {
                self.slots.entry(id).and_modify(|slot| slot.matched_at = None);
                self.renew_offer(id);
            }
            None => {}
            Some(claim) if claim.run.is_some() => self.review_job(id),
            Some(_) if self.is_closing(id) => return self.close(id),
            Some(_) => {}
        }
        self.settle(id);
    }

    /// Whether the claim will take no further job.
    pub(crate) fn is_closing(&self, id: SlotId) -> bool {
        let Some((slot, claim)) = self.slots.get(&id).and_then(|slot| Some((slot, slot.claim.as_ref()?))) else {
            return true;
        };
        let ad = self.ad(id);
        let age = self.now - claim.began;
        let policy = &slot.terms.policy;
        let with_policy = Overlay(&ad, &policy.unpublished);
        let context = EvalContext::modest(self.now).my(&with_policy);
        let with_job = context.target(&claim.application.job);
        let worklife = policy.worklife.as_ref().and_then(|expr| expr.eval(&with_job).as_int());
        let is_spent = match claim.has_run {
            true => worklife.is_some_and(|worklife| (0..=age).contains(&worklife)),
            false => self.settings.unused_timeout.is_some_and(|timeout| age > timeout),
        };
        let has_lapsed = claim.run.is_none() && self.now > claim.renewed + claim.lease(self.settings.alives_missed);
        // With no job to judge, only a `START` that no job could satisfy is false.
        let is_shut =
            context.attribute(&Name::new("Start")).as_bool() == Some(false) || is_true(&policy.is_owner, &context);
        is_spent || has_lapsed || is_shut || self.lacks_disk(id, slot) || self.eviction(slot).is_some()
    }

    /// Brings the slot's state into line with the facts.
    pub(super) fn settle(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get(&id) else { return };
        let phase = self.phase(id, slot);
        let now = self.now;
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.phase != phase) else { return };
        self.pending.is_urgent |= slot.phase.state() != phase.state();
        slot.enter(phase, now);
        self.pending.changed.extend([id, id.top()]);
        self.share_attributes(id);
    }

    fn phase(&self, id: SlotId, slot: &Slot) -> SlotState {
        let (Some(claim), Some(run)) = (&slot.claim, slot.run()) else {
            return match &self.drain {
                _ if slot.claim.is_some() => SlotState::Idle,
                Some(_) if self.is_vacant() => SlotState::Drained,
                Some(_) => SlotState::Draining,
                _ if slot.matched_at.is_some() => SlotState::Matched,
                _ if self.is_owners(id, &slot.terms.policy) => SlotState::Owner,
                _ => SlotState::Unclaimed,
            };
        };
        match &*run.orders.borrow() {
            StarterOrder::Kill(_) if claim.eviction.is_some() => SlotState::Killing,
            StarterOrder::Vacate(_) if claim.eviction.is_some() => SlotState::Vacating,
            StarterOrder::Suspend => SlotState::Suspended,
            _ if self.eviction(slot).is_some() => SlotState::Retiring,
            _ => SlotState::Busy,
        }
    }

    fn is_owners(&self, id: SlotId, policy: &SlotPolicy) -> bool {
        is_true(&policy.is_owner, &EvalContext::modest(self.now).my(&Overlay(&self.ad(id), &policy.unpublished)))
    }

    /// The most pressing reason for the slot's claim to end.
    fn eviction(&self, slot: &Slot) -> Option<Eviction> {
        let claim = slot.claim.as_ref()?;
        let preemption = slot.successor.as_ref().map(|(successor, _)| match successor.rank > claim.rank {
            true => Cause::new(code::RANK, "Preempted for a job of a higher RANK").at(ShutdownMode::Graceful),
            false => Cause::new(code::PRIORITY, PREEMPTED).at(ShutdownMode::Graceful),
        });
        let mut quickest = claim.eviction.clone();
        [self.leaving.clone(), self.drain_eviction(claim), preemption]
            .into_iter()
            .flatten()
            .for_each(|it| it.join(&mut quickest));
        quickest
    }

    fn review_job(&mut self, id: SlotId) {
        let ad = self.ad(id);
        let slot = &self.slots[&id];
        let now = self.now;
        let Some((job, run)) = slot.job().zip(slot.run()) else { return };
        let policy = &slot.terms.policy;
        let usage = run.usage.borrow().clone();
        let job = Overlay(&usage, job);
        let with_policy = Overlay(&ad, &policy.unpublished);
        let context = EvalContext::modest(now).my(&with_policy).target(&job);
        let was_suspended = *run.orders.borrow() == StarterOrder::Suspend;
        let wants_suspend = policy.want_suspend.holds(&context);

        let was_preempted = run.was_preempted || (was_suspended || !wants_suspend) && policy.preempt.holds(&context);
        let preemption =
            was_preempted.then(|| Cause::new(code::PREEMPT, "The startd's PREEMPT is true").at(ShutdownMode::Graceful));
        let mut eviction = self.eviction(slot);
        preemption.clone().into_iter().for_each(|it| it.join(&mut eviction));

        let has_run_for = run.times(now).running;
        let allowance =
            if run.vacating_since.is_some() { run.allowance } else { allowance(&ad, &job, has_run_for, now) };
        let vacating = if policy.want_vacate.holds(&context) { allowance.vacating } else { 0 };
        let mut retirement_left = allowance.retirement - has_run_for;
        // Nothing is gained by vacating early while the drain waits for another job.
        if retirement_left > 0 && self.drain.is_some() && context.attribute(&Name::new("Start")).is_true() {
            retirement_left = retirement_left.max(self.drain_history.retirements_end - now);
        }
        let is_due = |eviction: &Eviction| match eviction.pace {
            ShutdownMode::Peaceful => false,
            ShutdownMode::Graceful => retirement_left <= vacating,
            ShutdownMode::Quick | ShutdownMode::Fast => true,
        };
        let due = eviction.filter(is_due);
        let told = run.orders.borrow().cause().cloned();
        let is_overdue = run.vacating_since.is_some_and(|since| now >= since + vacating || policy.kill.holds(&context));
        let is_fast = due.as_ref().is_some_and(|due| due.pace == ShutdownMode::Fast);
        let cause = |due: &Eviction| match was_preempted && is_true(&policy.want_hold, &context) {
            true => hold(policy, &context),
            false => due.cause.clone(),
        };
        let order = match told.or_else(|| due.as_ref().map(cause)) {
            Some(cause) if is_overdue || is_fast || vacating == 0 => StarterOrder::Kill(cause),
            Some(cause) => StarterOrder::Vacate(cause),
            None if run.is_suspended_by_user => StarterOrder::Suspend,
            None if was_suspended && !policy.resume.holds(&context) => StarterOrder::Suspend,
            None if !was_suspended && wants_suspend && policy.suspend.holds(&context) => StarterOrder::Suspend,
            None => StarterOrder::Run,
        };
        let Some(claim) = self.claim(id) else { return };
        due.into_iter().chain(preemption).for_each(|eviction| eviction.join(&mut claim.eviction));
        if let Some(run) = &mut claim.run {
            run.allowance = allowance;
            run.was_preempted = was_preempted;
            run.tell(order, now);
        }
    }
}

/// For a job that has run for so many seconds.
pub(super) fn allowance(slot: &dyn EvalScope, job: &dyn EvalScope, has_run_for: i64, now: i64) -> TimeToLeave {
    let seconds =
        |my, target, name| EvalContext::modest(now).my(my).target(target).attribute(&Name::new(name)).as_int();
    let granted = |name| seconds(slot, job, name).unwrap_or(0).clamp(0, 1 << 40);
    let asked = |name| seconds(job, slot, name).map(|seconds: i64| seconds.max(0));
    let retirement = granted("MaxJobRetirementTime").min(asked("MaxJobRetirementTime").unwrap_or(i64::MAX));
    let most = granted("MachineMaxVacateTime");
    let own = asked("JobMaxVacateTime").or(asked("KillSigTimeout"));
    // A job may spend what is left of its retirement on vacating.
    TimeToLeave { retirement, vacating: own.map_or(most, |own| own.min(most.max(retirement - has_run_for))) }
}

fn hold<'a>(policy: &'a SlotPolicy, context: &EvalContext<'a>) -> Cause {
    let reason = policy.hold_reason.as_ref().and_then(|expr| expr.eval(context).as_str().map(String::from));
    let reason = reason.filter(|reason| !reason.is_empty()).unwrap_or_else(|| {
        let want_hold = policy.want_hold.as_ref().map(Expr::to_string).unwrap_or_default();
        format!("The startd put this job on hold, since PREEMPT and WANT_HOLD = {want_hold} were true")
    });
    let subcode = policy.hold_subcode.as_ref().and_then(|expr| expr.eval(context).as_int());
    Cause::new(code::POLICY_HOLD, reason).with(subcode.unwrap_or(0))
}

fn is_true<'a>(expr: &'a Option<Expr>, context: &EvalContext<'a>) -> bool {
    expr.as_ref().is_some_and(|expr| expr.eval(context).is_true())
}
