//! The policy for a running job: `SUSPEND`, `CONTINUE`, `PREEMPT`, `WANT_HOLD`, `KILL`, and `MaxJobRetirementTime`.
//!
//! A job that must leave first retires, then gets its soft kill signal and time to vacate, and is then killed.

use eyrie_classad::{EvalContext, EvalScope, Expr, Name};
use eyrie_job::{HoldCode, StopReason, attr};

use super::state::Machine;
use crate::activation::{StarterOrder, TimeToLeave};
use crate::eviction::{Eviction, ShutdownMode};
use crate::policy::{AdOverlay, SlotPolicy, is_true};
use crate::slot_id::SlotId;

impl Machine {
    /// Decides whether the slot's job runs, is suspended, vacates or is killed, and tells its starter.
    pub(super) fn evaluate_job(&mut self, id: SlotId) {
        let now = self.now;
        let slot_ad = self.slot_ad(id);
        let slot = &self.slots[&id];
        let (Some(job), Some(activation)) = (slot.job(), slot.activation()) else { return };
        let policy = &slot.config.policy;
        let usage = activation.usage.borrow().clone();
        let job = AdOverlay { above: &usage, below: job };
        let scope = policy.scope(&slot_ad);
        let context = EvalContext::for_policy(now).my(&scope).target(&job);

        // A job that `WANT_SUSPEND` is true of can be preempted only once it is suspended.
        let wants_suspend = policy.want_suspend.is_true(&context);
        let can_preempt = activation.is_suspended() || !wants_suspend;
        let is_preempted = activation.was_preempted || can_preempt && policy.preempt.is_true(&context);
        let preemption = is_preempted.then(|| {
            Eviction::new(ShutdownMode::Graceful, HoldCode::STARTD_PREEMPT_EXPRESSION, "The startd's PREEMPT is true")
        });
        let mut eviction = self.eviction(slot);
        if let Some(preemption) = &preemption {
            preemption.clone().merge_into(&mut eviction);
        }

        let has_run_for = activation.times(now).running;
        let promised = match activation.vacating_since {
            Some(_) => activation.time_to_leave,
            None => time_to_leave(&slot_ad, &job, has_run_for, now),
        };
        let vacate_time = if policy.want_vacate.is_true(&context) { promised.vacating } else { 0 };
        let mut retirement_left = promised.retirement - has_run_for;
        // Nothing is gained by vacating early while a drain waits for another job.
        if retirement_left > 0 && self.drain.is_some() && context.attribute(&Name::new("Start")).is_true() {
            retirement_left = retirement_left.max(self.drain_history.retirements_end - now);
        }
        let due_eviction = eviction.filter(|eviction| match eviction.mode {
            ShutdownMode::Peaceful => false,
            ShutdownMode::Graceful => retirement_left <= vacate_time,
            ShutdownMode::Quick | ShutdownMode::Fast => true,
        });

        let earlier_reason = activation.orders.borrow().stop_reason().cloned();
        let stop_reason = earlier_reason.or_else(|| {
            let due = due_eviction.as_ref()?;
            let wants_hold = is_preempted && is_true(&policy.want_hold, &context);
            Some(if wants_hold { hold_reason(policy, &context) } else { due.reason.clone() })
        });
        let is_overdue = |since| now >= since + vacate_time || policy.kill.is_true(&context);
        let must_kill = vacate_time == 0
            || due_eviction.as_ref().is_some_and(|due| due.mode == ShutdownMode::Fast)
            || activation.vacating_since.is_some_and(is_overdue);
        let order = match stop_reason {
            Some(reason) if must_kill => StarterOrder::Kill(reason),
            Some(reason) => StarterOrder::Vacate(reason),
            None if activation.is_suspended_by_user => StarterOrder::Suspend,
            None if activation.is_suspended() && !policy.resume.is_true(&context) => StarterOrder::Suspend,
            None if !activation.is_suspended() && wants_suspend && policy.suspend.is_true(&context) => {
                StarterOrder::Suspend
            }
            None => StarterOrder::Run,
        };

        let Some(claim) = self.claim_mut(id) else { return };
        for eviction in due_eviction.into_iter().chain(preemption) {
            eviction.merge_into(&mut claim.eviction);
        }
        if let Some(activation) = &mut claim.activation {
            activation.time_to_leave = promised;
            activation.was_preempted = is_preempted;
            activation.order(order, now);
        }
    }
}

/// The retirement and vacate times of a job that has run for so many seconds. A job may ask for less than its slot grants.
pub(super) fn time_to_leave(slot: &dyn EvalScope, job: &dyn EvalScope, has_run_for: i64, now: i64) -> TimeToLeave {
    let seconds =
        |my, target, name| EvalContext::for_policy(now).my(my).target(target).attribute(&Name::new(name)).as_int();
    let granted = |name| seconds(slot, job, name).unwrap_or(0).clamp(0, 1 << 40);
    let asked = |name| seconds(job, slot, name).map(|seconds: i64| seconds.max(0));
    let retirement = granted("MaxJobRetirementTime").min(asked(attr::MAX_JOB_RETIREMENT_TIME).unwrap_or(i64::MAX));
    let machine_max = granted("MachineMaxVacateTime");
    let vacating = match asked(attr::JOB_MAX_VACATE_TIME).or(asked(attr::KILL_SIG_TIMEOUT)) {
        // A job may spend what is left of its retirement on vacating.
        Some(asked) => asked.min(machine_max.max(retirement - has_run_for)),
        None => machine_max,
    };
    TimeToLeave { retirement, vacating }
}

/// The hold of a preempted job that `WANT_HOLD` is true of.
fn hold_reason<'a>(policy: &'a SlotPolicy, context: &EvalContext<'a>) -> StopReason {
    let message = policy.want_hold_reason.as_ref().and_then(|expr| expr.eval(context).as_str().map(String::from));
    let message = message.filter(|message| !message.is_empty()).unwrap_or_else(|| {
        let want_hold = policy.want_hold.as_ref().map(Expr::to_string).unwrap_or_default();
        format!("The startd put this job on hold, since PREEMPT and WANT_HOLD = {want_hold} were true")
    });
    let subcode = policy.want_hold_subcode.as_ref().and_then(|expr| expr.eval(context).as_int());
    StopReason::new(HoldCode::STARTD_HELD_JOB, message).with_subcode(subcode.unwrap_or(0))
}
