//! A job's use of a claim: its start, what its schedd may do to it meanwhile, and its end.

use eyrie_classad::Ad;
use eyrie_job::HoldCode;

use super::job_policy::time_to_leave;
use super::requirements::{UnmetRequirement, first_unmet};
use super::state::Machine;
use crate::activation::{Activation, StarterOrder};
use crate::claim_id::ClaimIdText;
use crate::eviction::Eviction;
use crate::slot_id::SlotId;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ActivationRefusal {
    /// The schedd may try again.
    #[error("the claim's last job has yet to leave")]
    StillCleaning,
    #[error("it has no such claim")]
    ClaimNotFound,
    #[error("{0} is running a job already")]
    NotIdle(SlotId),
    #[error("{0} refuses it: {1}")]
    Requirements(SlotId, UnmetRequirement),
}

impl Machine {
    /// `ACTIVATE_CLAIM`: makes `job` the claim's running job, and returns the slot that it runs in.
    pub(crate) fn activate_claim(
        &mut self,
        claim_id: &ClaimIdText,
        job: &Ad,
        mut activation: Activation,
    ) -> Result<SlotId, ActivationRefusal> {
        let now = self.now;
        self.statistics.activation_requests.count(now);
        let id = self.slot_claimed_by(claim_id).ok_or(ActivationRefusal::ClaimNotFound)?;
        let slot = &self.slots[&id];
        if slot.is_job_leaving() {
            return Err(ActivationRefusal::StillCleaning);
        }
        if slot.activation().is_some() {
            return Err(ActivationRefusal::NotIdle(id));
        }
        let slot_ad = self.slot_ad(id);
        if let Some(unmet) = first_unmet(&slot_ad, job, now) {
            return Err(ActivationRefusal::Requirements(id, unmet));
        }
        let claim = self.claim_mut(id).ok_or(ActivationRefusal::ClaimNotFound)?;
        claim.set_job(job, &slot_ad, now);
        activation.time_to_leave = time_to_leave(&slot_ad, &claim.request.job, 0, now);
        claim.was_activated = true;
        claim.activation = Some(activation);
        self.statistics.job_starts.count(now);
        self.update_state(id);
        Ok(id)
    }

    /// `DEACTIVATE_CLAIM`: gives the claim's job the order to leave, if it still has one.
    pub(crate) fn deactivate_claim(&mut self, claim_id: &ClaimIdText, order: StarterOrder) {
        let now = self.now;
        self.change_claim(claim_id, |claim| {
            claim.renewed_at = now;
            if let Some(activation) = &mut claim.activation {
                activation.order(order, now);
            }
        });
    }

    /// `SUSPEND_CLAIM`: suspends the claim's job until [`Self::continue_claim`].
    pub(crate) fn suspend_claim(&mut self, claim_id: &ClaimIdText) {
        self.order_for_user(claim_id, StarterOrder::Suspend);
    }

    /// `CONTINUE_CLAIM`
    pub(crate) fn continue_claim(&mut self, claim_id: &ClaimIdText) {
        self.order_for_user(claim_id, StarterOrder::Run);
    }

    /// Notes that the claim's starter has finished. With an `eviction`, the claim takes no further job.
    pub(crate) fn end_activation(&mut self, claim_id: &ClaimIdText, eviction: Option<Eviction>) {
        let now = self.now;
        let Some(id) = self.slot_claimed_by(claim_id) else { return };
        let cpus = self.slots[&id].resources.cpus();
        let Some(claim) = self.claim_mut(id) else { return };
        let Some(activation) = claim.activation.take() else { return };
        let times = activation.times(now);
        claim.past_jobs = claim.past_jobs.plus(times);
        claim.renewed_at = now;
        if let Some(eviction) = eviction {
            eviction.merge_into(&mut claim.eviction);
        }
        self.statistics.busy_times.record((now - activation.began_at) as f64, now);
        self.statistics.job_durations.record(activation.usage.borrow().real("JobDuration").unwrap_or(0.0), now);
        if activation.orders.borrow().stop_reason().is_some_and(|reason| reason.code == HoldCode::STARTD_DRAINING) {
            self.drain_history.badput += times.running * cpus;
        }
        if !id.is_dynamic() {
            self.fit_slot_to_disk(id);
        }
        self.evaluate(id);
    }

    fn order_for_user(&mut self, claim_id: &ClaimIdText, order: StarterOrder) {
        let now = self.now;
        self.change_claim(claim_id, |claim| {
            if let Some(activation) = &mut claim.activation {
                activation.is_suspended_by_user = order == StarterOrder::Suspend;
                activation.order(order, now);
            }
        });
    }
}
