//! The claim state machine. A slot's state follows from the facts, so nothing sets it but [`Machine::settle`].

use eyrie_classad::{Ad, Context, Expr, Name};

use super::{Machine, PREEMPTED};
use crate::order::{Cause, Eviction, Order, Pace, code};
use crate::slot::{Phase, Slot, SlotId};

/// The seconds that a running job has been promised, from its start.
pub(super) struct Allowance {
    pub(super) retirement: i64,
    pub(super) vacating: i64,
}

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
        let (ad, age) = (self.ad(id), self.now - claim.began);
        let context = Context::modest(self.now).my(&ad);
        let worklife = slot
            .terms
            .policy
            .worklife
            .as_ref()
            .and_then(|expr| expr.eval(&context.target(&claim.application.job)).as_int());
        let is_spent = match claim.has_run {
            true => worklife.is_some_and(|worklife| (0..=age).contains(&worklife)),
            false => self.settings.unused_timeout.is_some_and(|timeout| age > timeout),
        };
        let has_lapsed = claim.run.is_none() && self.now > claim.renewed + claim.lease(self.settings.alives_missed);
        // With no job to judge, only a `START` that no job could satisfy is false.
        let is_shut = Context::modest(self.now).my(&ad).attribute(&Name::new("Start")).as_bool() == Some(false);
        is_spent || has_lapsed || is_shut || self.eviction(slot).is_some()
    }

    /// Brings the slot's state into line with the facts.
    pub(super) fn settle(&mut self, id: SlotId) {
        let Some(slot) = self.slots.get(&id) else { return };
        let (phase, now) = (self.phase(id, slot), self.now);
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.phase != phase) else { return };
        let is_new_state = std::mem::replace(&mut slot.phase, phase).state() != phase.state();
        slot.entered_activity = now;
        if is_new_state {
            slot.entered_state = now;
        }
        self.news.changed.extend([id, id.top()]);
        self.news.is_urgent |= is_new_state;
    }

    pub(super) fn allowance(&self, ad: &Ad, job: &Ad) -> Allowance {
        let seconds =
            |my, target, name| Context::modest(self.now).my(my).target(target).attribute(&Name::new(name)).as_int();
        let granted = |name| seconds(ad, job, name).unwrap_or(0).clamp(0, 1 << 40);
        let asked = |name| seconds(job, ad, name).map(|seconds: i64| seconds.max(0));
        let retirement = granted("MaxJobRetirementTime").min(asked("MaxJobRetirementTime").unwrap_or(i64::MAX));
        let (most, own) = (granted("MachineMaxVacateTime"), asked("JobMaxVacateTime").or(asked("KillSigTimeout")));
        // A job may spend its retirement on vacating.
        Allowance { retirement, vacating: own.map_or(most, |own| own.min(most.max(retirement))) }
    }

    fn phase(&self, id: SlotId, slot: &Slot) -> Phase {
        let (Some(claim), Some(run)) = (&slot.claim, slot.run()) else {
            return match &self.drain {
                _ if slot.claim.is_some() => Phase::Idle,
                Some(drain) if drain.start.is_none() && self.is_vacant() => Phase::Drained,
                Some(drain) if drain.start.is_none() => Phase::Draining,
                _ if slot.matched_at.is_some() => Phase::Matched,
                _ if is_true(&slot.terms.policy.is_owner, &Context::modest(self.now).my(&self.ad(id))) => Phase::Owner,
                _ => Phase::Unclaimed,
            };
        };
        match &*run.orders.borrow() {
            Order::Kill(_) if claim.eviction.is_some() => Phase::Killing,
            Order::Vacate(_) if claim.eviction.is_some() => Phase::Vacating,
            Order::Suspend => Phase::Suspended,
            _ if self.eviction(slot).is_some() => Phase::Retiring,
            _ => Phase::Busy,
        }
    }

    /// The most pressing reason for the slot's claim to end.
    fn eviction(&self, slot: &Slot) -> Option<Eviction> {
        let claim = slot.claim.as_ref()?;
        let preemption = slot.successor.as_ref().map(|(successor, _)| match successor.rank > claim.rank {
            true => Cause::new(code::RANK, "Preempted for a job of a higher RANK").at(Pace::Graceful),
            false => Cause::new(code::PRIORITY, PREEMPTED).at(Pace::Graceful),
        });
        let mut quickest = claim.eviction.clone();
        [self.leaving.clone(), self.drain_eviction(claim), preemption]
            .into_iter()
            .flatten()
            .for_each(|it| it.join(&mut quickest));
        quickest
    }

    fn review_job(&mut self, id: SlotId) {
        let (ad, slot, now) = (self.ad(id), &self.slots[&id], self.now);
        let Some((job, run)) = slot.job().zip(slot.run()) else { return };
        let (policy, context) = (&slot.terms.policy, Context::modest(now).my(&ad).target(job));
        let (holds, was_suspended) = (|expr| is_true(expr, &context), *run.orders.borrow() == Order::Suspend);
        let wants_suspend = holds(&policy.want_suspend);

        let mut lasting = None;
        if holds(&policy.want_hold) {
            let value = |expr: &Option<Expr>| expr.as_ref().map(|expr| expr.eval(&context).to_string());
            let text = policy.hold_reason.as_ref().and_then(|expr| expr.eval(&context).as_str().map(String::from));
            let cause = Cause::new(code::POLICY_HOLD, text.unwrap_or("The startd's WANT_HOLD is true".into()));
            lasting = Some(
                cause.with(value(&policy.hold_subcode).and_then(|it| it.parse().ok()).unwrap_or(0)).at(Pace::Quick),
            );
        } else if (was_suspended || !wants_suspend) && holds(&policy.preempt) {
            lasting = Some(Cause::new(code::PREEMPT, "The startd's PREEMPT is true").at(Pace::Graceful));
        }
        let mut eviction = self.eviction(slot);
        lasting.clone().into_iter().for_each(|it| it.join(&mut eviction));

        let Allowance { retirement, vacating } = self.allowance(&ad, job);
        let vacating = if holds(&policy.want_vacate) { vacating } else { 0 };
        let is_due = |eviction: &Eviction| match eviction.pace {
            Pace::Peaceful => false,
            Pace::Graceful => now >= run.began + retirement - vacating,
            Pace::Quick | Pace::Fast => true,
        };
        let (due, told) = (eviction.filter(is_due), run.orders.borrow().cause().cloned());
        let is_overdue = run.vacating_since.is_some_and(|since| now >= since + vacating || holds(&policy.kill));
        let is_fast = due.as_ref().is_some_and(|due| due.pace == Pace::Fast);
        let order = match told.or(due.as_ref().map(|due| due.cause.clone())) {
            Some(cause) if is_overdue || is_fast || vacating == 0 => Order::Kill(cause),
            Some(cause) => Order::Vacate(cause),
            None if run.is_suspended_by_user => Order::Suspend,
            None if was_suspended && !holds(&policy.resume) => Order::Suspend,
            None if !was_suspended && wants_suspend && holds(&policy.suspend) => Order::Suspend,
            None => Order::Run,
        };
        let Some(claim) = self.claim(id) else { return };
        due.into_iter().chain(lasting).for_each(|eviction| eviction.join(&mut claim.eviction));
        claim.run.iter_mut().for_each(|run| run.tell(order.clone(), now));
    }
}

fn is_true<'a>(expr: &'a Option<Expr>, context: &Context<'a>) -> bool {
    expr.as_ref().is_some_and(|expr| expr.eval(context).is_true())
}
