//! A slot's state machine: when its claim ends, and which `State` and `Activity` it is in.
//!
//! The state follows from the facts about the slot, so nothing sets it but [`Machine::update_state`].

use eyrie_classad::{EvalContext, Name};
use eyrie_job::HoldCode;

use super::state::Machine;
use crate::activation::StarterOrder;
use crate::eviction::{Eviction, ShutdownMode};
use crate::policy::is_true;
use crate::slot::{Slot, SlotState};
use crate::slot_id::SlotId;

impl Machine {
    /// Applies the policy to every slot.
    pub(crate) fn evaluate_all(&mut self) {
        for id in self.slot_ids() {
            self.evaluate(id);
        }
    }

    /// Applies the policy to the slots whose claim or job is on its way out, since those have deadlines to keep.
    pub(crate) fn evaluate_evictions(&mut self) {
        let evicting = self.slots.iter().filter(|(_, slot)| self.eviction(slot).is_some() || slot.is_job_leaving());
        let ids: Vec<SlotId> = evicting.map(|(id, _)| *id).collect();
        for id in ids {
            self.evaluate(id);
        }
    }

    /// Applies the policy to one slot.
    pub(super) fn evaluate(&mut self, id: SlotId) {
        self.update_latches(id);
        if self.slots.get(&id).is_some_and(|slot| slot.advertised_id.is_void()) {
            self.renew_claim_id(id);
        }
        let Some(slot) = self.slots.get_mut(&id) else { return };
        if slot.claim.is_none() {
            let has_match_expired = |matched_at: &mut i64| self.now >= *matched_at + self.settings.match_timeout;
            if slot.matched_at.take_if(has_match_expired).is_some() {
                self.renew_claim_id(id);
            }
        } else if slot.activation().is_some() {
            self.evaluate_job(id);
        } else if self.is_claim_closing(id) {
            return self.end_claim(id);
        }
        self.update_state(id);
    }

    /// Whether the slot's claim will take no further job.
    pub(crate) fn is_claim_closing(&self, id: SlotId) -> bool {
        let Some(slot @ Slot { claim: Some(claim), .. }) = self.slots.get(&id) else { return true };
        let policy = &slot.config.policy;
        let slot_ad = self.slot_ad(id);
        let scope = policy.scope(&slot_ad);
        let without_job = EvalContext::for_policy(self.now).my(&scope);
        let with_job = without_job.target(&claim.request.job);

        let age = self.now - claim.began_at;
        let is_too_old = if claim.was_activated {
            let worklife = policy.claim_worklife.as_ref().and_then(|expr| expr.eval(&with_job).as_int());
            worklife.is_some_and(|worklife| (0..=age).contains(&worklife))
        } else {
            self.settings.unused_claim_timeout.is_some_and(|timeout| age > timeout)
        };
        let lease_end = claim.renewed_at + claim.lease_duration(self.settings.max_alives_missed);
        let has_lease_expired = claim.activation.is_none() && self.now > lease_end;
        // With no job to judge, `START` is false only if no job could satisfy it.
        let is_start_false = without_job.attribute(&Name::new("Start")).as_bool() == Some(false);
        is_too_old
            || has_lease_expired
            || is_start_false
            || is_true(&policy.is_owner, &without_job)
            || self.lacks_disk(id)
            || self.eviction(slot).is_some()
    }

    /// Brings the slot's state into line with the facts.
    pub(super) fn update_state(&mut self, id: SlotId) {
        let Some(state) = self.slots.get(&id).map(|slot| self.derive_state(id, slot)) else { return };
        if let Some(slot) = self.slots.get_mut(&id)
            && slot.state != state
        {
            // A new activity alone cannot change a match.
            self.pending.is_urgent |= slot.state.name() != state.name();
            slot.enter(state, self.now);
            self.pending.changed_slots.extend([id, id.parent()]);
            self.update_cross_slot_attributes(id);
        }
    }

    /// The quickest of the reasons for the slot's claim to end: its own, a shutdown, a drain, or a preempting claim.
    pub(super) fn eviction(&self, slot: &Slot) -> Option<Eviction> {
        let claim = slot.claim.as_ref()?;
        let preemption = slot.preempting.as_ref().map(|preempting| {
            if preempting.claim.rank > claim.rank {
                let message = "Preempted for a job of a higher RANK";
                Eviction::new(ShutdownMode::Graceful, HoldCode::STARTD_PREEMPTING_CLAIM_RANK, message)
            } else {
                Eviction::for_user_priority(ShutdownMode::Graceful)
            }
        });
        let mut quickest = claim.eviction.clone();
        for eviction in [self.shutdown.clone(), self.drain_eviction(claim), preemption].into_iter().flatten() {
            eviction.merge_into(&mut quickest);
        }
        quickest
    }

    fn derive_state(&self, id: SlotId, slot: &Slot) -> SlotState {
        let Some(claim) = &slot.claim else { return self.derive_unclaimed_state(id, slot) };
        let Some(activation) = &claim.activation else { return SlotState::Idle };
        match &*activation.orders.borrow() {
            StarterOrder::Kill(_) if claim.eviction.is_some() => SlotState::Killing,
            StarterOrder::Vacate(_) if claim.eviction.is_some() => SlotState::Vacating,
            StarterOrder::Suspend => SlotState::Suspended,
            _ if self.eviction(slot).is_some() => SlotState::Retiring,
            _ => SlotState::Busy,
        }
    }

    fn derive_unclaimed_state(&self, id: SlotId, slot: &Slot) -> SlotState {
        if self.drain.is_some() {
            return if self.has_no_claims() { SlotState::Drained } else { SlotState::Draining };
        }
        if slot.matched_at.is_some() {
            return SlotState::Matched;
        }
        let policy = &slot.config.policy;
        let slot_ad = self.slot_ad(id);
        let is_owner = is_true(&policy.is_owner, &EvalContext::for_policy(self.now).my(&policy.scope(&slot_ad)));
        if is_owner { SlotState::Owner } else { SlotState::Unclaimed }
    }
}
