//! A claim's life: the match, the request, the carving of a dynamic slot, preemption by `RANK` or priority, and its end.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Name};
use eyrie_job::HoldCode;
use tokio::sync::oneshot;
use tracing::debug;

use super::requirements::{UnmetRequirement, first_unmet};
use super::state::Machine;
use crate::claim::{ClaimRequest, PreemptingClaim, StartdClaim};
use crate::claim_id::ClaimIdText;
use crate::eviction::{Eviction, ShutdownMode};
use crate::resources::{ResourceShortage, Resources, STANDARD_RESOURCES};
use crate::slot::{Slot, SlotKind, SlotState};
use crate::slot_id::SlotId;

/// When an accepted claim gets its slot.
pub(crate) enum ClaimGrant {
    Now(SlotId),
    /// The claim that it preempts must end first. The sender is dropped if the preemption is called off.
    AfterPreemption(oneshot::Receiver<()>),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ClaimRefusal {
    #[error("its claim id is old, or was never this startd's")]
    UnknownClaimId,
    #[error("the slot is gone")]
    SlotGone,
    #[error("{0} refuses the job: {1}")]
    Requirements(SlotId, UnmetRequirement),
    #[error("{0} has a claim of a higher RANK")]
    HigherRank(SlotId),
    #[error("{0} has too little {1} left")]
    TooLittleLeft(SlotId, Arc<str>),
    #[error("the job in {0} has retirement time left")]
    RetirementLeft(SlotId),
    #[error("the preemption was called off")]
    PreemptionCalledOff,
}

impl Machine {
    /// `MATCH_INFO`: keeps a static slot for the schedd that a negotiator has matched it with.
    pub(crate) fn note_match(&mut self, claim_id: &ClaimIdText) {
        let is_matched = |slot: &Slot| {
            slot.advertised_id.text == *claim_id && slot.kind == SlotKind::Static && slot.state == SlotState::Unclaimed
        };
        if let Some((&id, slot)) = self.slots.iter_mut().find(|(_, slot)| is_matched(slot)) {
            slot.matched_at = Some(self.now);
            self.evaluate(id);
        }
    }

    /// `REQUEST_CLAIM`: claims the slot that advertises `claim_id`, or a dynamic slot that is carved from it.
    pub(crate) fn request_claim(
        &mut self,
        claim_id: &ClaimIdText,
        request: ClaimRequest,
    ) -> Result<ClaimGrant, ClaimRefusal> {
        let now = self.now;
        self.statistics.claim_requests.count(now);
        let advertising = self.slots.iter_mut().find(|(_, slot)| slot.advertised_id.text == *claim_id);
        let (&id, slot) = advertising.ok_or(ClaimRefusal::UnknownClaimId)?;
        slot.matched_at = None;
        self.update_state(id);
        let slot_ad = self.slot_ad(id);
        // A claim id works once, whatever comes of the request.
        let claim_id = self.renew_claim_id(id).ok_or(ClaimRefusal::SlotGone)?;

        let context = EvalContext::for_policy(now).my(&slot_ad).target(&request.job);
        if !context.attribute(&Name::new("Requirements")).is_true() {
            let unmet = first_unmet(&slot_ad, &request.job, now).unwrap_or(UnmetRequirement::SlotClosed);
            return Err(ClaimRefusal::Requirements(id, unmet));
        }
        let mut claim = StartdClaim::new(claim_id, request, &slot_ad, now);
        claim.began_while_draining = self.drain.is_some();
        let slot = &self.slots[&id];
        let mut rivals = slot.claim.iter().chain(slot.preempting.iter().map(|preempting| &preempting.claim));
        if rivals.any(|rival| rival.rank > claim.rank) {
            return Err(ClaimRefusal::HigherRank(id));
        }
        if slot.kind != SlotKind::Partitionable {
            return self.grant(id, claim);
        }
        let amounts = self.requested_amounts(&slot_ad, &slot.resources, &claim.request.job);
        let dynamic = self.carve_dynamic_slot(id, &amounts)?;
        self.grant(dynamic, claim)
    }

    /// Kills the jobs of the dynamic slots whose resources a negotiator has promised to the holder of `claim_id`.
    pub(crate) fn preempt_dynamic_slots(
        &mut self,
        claim_id: &ClaimIdText,
        victims: &[ClaimIdText],
    ) -> Result<(), ClaimRefusal> {
        let parent = self.find_slot(|slot| slot.advertised_id.text == *claim_id).ok_or(ClaimRefusal::UnknownClaimId)?;
        let is_victim =
            |slot: &Slot| victims.iter().any(|victim| slot.advertised_id.text == *victim || slot.is_claimed_by(victim));
        let children = self.slots.range(parent.children());
        let ids: Vec<SlotId> = children.filter(|(_, slot)| is_victim(slot)).map(|(id, _)| *id).collect();
        if let Some(id) = ids.iter().find(|id| self.slot_ad(**id).int("RetirementTimeRemaining") > Some(0)) {
            return Err(ClaimRefusal::RetirementLeft(*id));
        }
        for id in ids {
            self.evict(id, Eviction::for_user_priority(ShutdownMode::Fast));
        }
        Ok(())
    }

    /// Notes that the schedd still had the claim at this time.
    pub(crate) fn renew_lease(&mut self, claim_id: &ClaimIdText, time: i64) {
        self.change_claim(claim_id, |claim| claim.renewed_at = time);
    }

    /// `RELEASE_CLAIM`: ends the claim at its schedd's wish, whether it has its slot or is waiting for it.
    pub(crate) fn release_claim(&mut self, claim_id: &ClaimIdText) {
        self.change_claim(claim_id, |claim| {
            claim.is_released_by_schedd = true;
            Eviction::new(ShutdownMode::Fast, HoldCode::STARTD_RELEASE_COMMAND, "Schedd released the claim")
                .merge_into(&mut claim.eviction);
        });
        let is_waiting = |slot: &Slot| slot.preempting.as_ref().is_some_and(|next| next.claim.id.text == *claim_id);
        if let Some((&id, slot)) = self.slots.iter_mut().find(|(_, slot)| is_waiting(slot)) {
            slot.preempting = None;
            self.evaluate(id);
        }
    }

    /// Has the slot's claim end, if it has one.
    pub(crate) fn evict(&mut self, id: SlotId, eviction: Eviction) {
        if let Some(claim) = self.claim_mut(id) {
            eviction.merge_into(&mut claim.eviction);
        }
        self.evaluate(id);
    }

    /// Takes no more claims, and has the present ones end.
    pub(crate) fn begin_shutdown(&mut self, mode: ShutdownMode) {
        let is_peaceful = mode == ShutdownMode::Graceful && self.prefers_peaceful_shutdown;
        let mode = if is_peaceful { ShutdownMode::Peaceful } else { mode };
        Eviction::new(mode, HoldCode::STARTD_SHUTDOWN, "The startd is shutting down").merge_into(&mut self.shutdown);
        self.evaluate_all();
        self.mark_all_changed();
    }

    /// Changes the claim with this id, if there is one, and applies the policy to the result.
    pub(super) fn change_claim(&mut self, claim_id: &ClaimIdText, change: impl FnOnce(&mut StartdClaim)) {
        if let Some(id) = self.slot_claimed_by(claim_id)
            && let Some(claim) = self.claim_mut(id)
        {
            change(claim);
            self.evaluate(id);
        }
    }

    /// Ends a claim that has no job. The slot goes to the preempting claim, or else a dynamic slot goes back to its parent.
    pub(super) fn end_claim(&mut self, id: SlotId) {
        let now = self.now;
        let Some(slot) = self.slots.get_mut(&id) else { return };
        debug!("the claim on {id} has ended");
        self.pending.ended_claims.extend(slot.claim.take().filter(|claim| !claim.is_released_by_schedd));
        self.idle_since = now;
        let takes_claims = self.shutdown.is_none() && self.drain.is_none();
        if let Some(PreemptingClaim { claim, granted }) = slot.preempting.take()
            && takes_claims
            && granted.send(()).is_ok()
        {
            slot.enter(slot.state, now);
            slot.entered_state_at = now;
            slot.claim = Some(StartdClaim { began_at: now, renewed_at: now, ..claim });
        } else if slot.kind == SlotKind::Dynamic {
            return self.remove_dynamic_slot(id);
        }
        self.mark_changed(id);
        self.update_state(id);
    }

    /// Gives the claim its slot, or has it preempt the claim that is there.
    fn grant(&mut self, id: SlotId, claim: StartdClaim) -> Result<ClaimGrant, ClaimRefusal> {
        let slot = self.slots.get_mut(&id).ok_or(ClaimRefusal::SlotGone)?;
        let Some(present) = &slot.claim else {
            slot.claim = Some(claim);
            self.update_state(id);
            return Ok(ClaimGrant::Now(id));
        };
        self.statistics.preemptions.count(self.now);
        if claim.rank > present.rank {
            self.statistics.rank_preemptions.count(self.now);
        } else {
            self.statistics.priority_preemptions.count(self.now);
        }
        let (granted, waiting) = oneshot::channel();
        slot.preempting = Some(PreemptingClaim { claim, granted });
        self.evaluate(id);
        Ok(ClaimGrant::AfterPreemption(waiting))
    }

    /// How much of each resource a dynamic slot for this job gets, after `MODIFY_REQUEST_EXPR_REQUEST<name>`.
    fn requested_amounts(&self, slot_ad: &Ad, free: &Resources, job: &Ad) -> Vec<i64> {
        let context = EvalContext::for_policy(self.now).my(job).target(slot_ad);
        let mut amounts = Vec::with_capacity(free.all.len());
        for (index, resource) in free.all.iter().enumerate() {
            let least = if index < STANDARD_RESOURCES.len() { 1 } else { 0 };
            let requested = context.attribute(&Name::new(&format!("Request{}", resource.name))).as_real();
            let requested = (requested.unwrap_or(0.0).ceil() as i64).max(least);
            let modifier = self.settings.request_modifiers.get(index).and_then(Option::as_ref);
            let modified = modifier.and_then(|expr| expr.eval(&context).as_real());
            let modified = modified.map_or(requested, |amount| amount.ceil() as i64);
            amounts.push(modified.min(resource.amount).max(requested));
        }
        amounts
    }

    fn carve_dynamic_slot(&mut self, parent_id: SlotId, amounts: &[i64]) -> Result<SlotId, ClaimRefusal> {
        let parent = self.slots.get_mut(&parent_id).ok_or(ClaimRefusal::SlotGone)?;
        let taken = parent.resources.take(amounts);
        let resources = taken.map_err(|ResourceShortage(name)| ClaimRefusal::TooLittleLeft(parent_id, name))?;
        parent.children_changed_at = self.now;
        // The new slot gets the lowest number that is free.
        let children = (1..).zip(self.slots.range(parent_id.children()));
        let id = parent_id.child(children.take_while(|(number, (id, _))| id.dynamic == *number).count() + 1);
        self.add_slot(id, SlotKind::Dynamic, resources);
        Ok(id)
    }

    fn remove_dynamic_slot(&mut self, id: SlotId) {
        let Some(Slot { name, resources, .. }) = self.slots.remove(&id) else { return };
        if let Some(parent) = self.slots.get_mut(&id.parent()) {
            parent.resources.give_back(resources);
            parent.children_changed_at = self.now;
        }
        self.fit_slot_to_disk(id);
        self.update_cross_slot_attributes(id);
        self.pending.changed_slots.remove(&id);
        self.pending.removed_slots.insert(name);
        self.mark_changed(id.parent());
    }
}
