//! One round of matching. It talks to nobody: it ends in letters, which the cycle sends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::{MatchPlan, PlannedMatch, PreemptionPolicy, RoundKind, SubmitterMatches};

use super::PoolState;
use crate::protocol::{RequestOutcome, SlotMatch};
use crate::round_input::RoundBuilder;
use crate::schedds::WaitingSubmitter;
use crate::slot_inventory::{MatchCharge, SlotRole};
use crate::statistics::CycleStatistics;
use crate::submitters::{ListFreshness, ScheddId};
use crate::{Negotiator, claim_ids, offline};

/// A submitter whose requests take longer than this to match is left for the next cycle.
const TIME_BETWEEN_CYCLES: Duration = Duration::from_secs(5);

/// What each submitter of one schedd is told.
type ScheddOutcomes = Vec<(WaitingSubmitter, Vec<RequestOutcome>)>;

impl PoolState {
    /// Plans with every list that is known. What falls to a fresh list is handed out. What falls to an old one is set
    /// aside, and that list is read again.
    pub(crate) fn round(
        &mut self,
        negotiator: &Negotiator,
        kind: RoundKind,
        statistics: &mut CycleStatistics,
    ) -> BTreeMap<ScheddId, ScheddOutcomes> {
        let mut builder = self.builder(kind);
        let is_open = |role: &SlotRole| matches!(role, SlotRole::Free | SlotRole::Preemptable(_));
        let offers: Vec<_> = if builder.needs_old_slots() {
            self.inventory.offers.values().collect()
        } else {
            self.inventory.new.iter().filter_map(|key| self.inventory.offers.get(key)).collect()
        };
        for offer in offers
            .into_iter()
            .filter(|offer| is_open(&offer.summary.role) && !self.pending_matches.has(&offer.record.key))
        {
            builder.add_slot(&self.inventory, offer);
        }
        let plan = self.plan(negotiator, &mut builder);
        self.inventory.new.clear();
        (self.time, self.needs_round, self.has_reservations, self.inventory.slot_usage.has_gained_room) =
            (builder.round.now, false, false, false);

        let pending_matches = self.pending_matches.keys().len();
        let mut outcomes_by_schedd = BTreeMap::<_, ScheddOutcomes>::new();
        for (index, outcome) in plan.outcomes.iter().enumerate() {
            if let Some(submitter_outcomes) = self.settle(&builder, index, outcome, statistics) {
                outcomes_by_schedd.entry(builder.schedds[index].clone()).or_default().push(submitter_outcomes);
            }
        }
        for submitter in
            self.submitters.schedds.values_mut().flat_map(|schedd_state| schedd_state.submitters.values_mut())
        {
            if submitter.freshness == ListFreshness::Fresh {
                submitter.freshness = ListFreshness::Old;
            }
        }
        self.rotation += usize::from(self.pending_matches.keys().len() > pending_matches);
        self.update_accounts(negotiator);
        if kind == RoundKind::Cycle {
            statistics.count_plan(&plan);
            self.note_plan(negotiator, &builder, &plan);
            self.mark_offline_slots(negotiator);
            // Stock's rounding leaves slots for the next cycle.
            self.inventory.slot_usage.has_gained_room = true;
        }
        self.publish(negotiator);
        outcomes_by_schedd
    }

    fn builder(&mut self, kind: RoundKind) -> RoundBuilder {
        let mut builder = RoundBuilder::new(&self.inventory, kind, self.rotation);
        let now = Instant::now();
        let has_gained_room = self.inventory.slot_usage.has_gained_room || self.has_reservations;
        let is_cycle = kind == RoundKind::Cycle;
        builder.round.time_per_submitter = (!is_cycle).then_some(TIME_BETWEEN_CYCLES);
        // Where slots can be taken from them, those who only hold slots have a share too.
        let counts_holders = builder.round.policy.preemption.as_ref().is_some_and(PreemptionPolicy::is_by_priority);
        for (schedd, schedd_state) in &mut self.submitters.schedds {
            let is_silent = schedd_state.silence(now).is_some();
            for (user, submitter) in schedd_state.submitters.iter_mut().filter(|(_, submitter)| submitter.has_jobs()) {
                // Without matching on change, a list that has had its round is not read again before the next cycle.
                let is_served =
                    !self.is_followed && submitter.freshness == ListFreshness::Old && submitter.is_waiting();
                if is_silent || submitter.has_failed() {
                    // It misses this round's new slots.
                    submitter.reasons.fill(None);
                } else if !is_cycle && (submitter.out_of_time || is_served) {
                    continue;
                } else if is_cycle || counts_holders || submitter.is_waiting() || submitter.requests.is_none() {
                    builder.add_submitter(&self.inventory, schedd, user, submitter, has_gained_room);
                }
            }
        }
        builder
    }

    fn plan(&self, negotiator: &Negotiator, builder: &mut RoundBuilder) -> MatchPlan {
        builder.close(&self.inventory, negotiator);
        let start = eyrie_host::Instant::now();
        builder.round.plan(&|| if *negotiator.stopping.borrow() { Duration::MAX } else { start.elapsed() })
    }

    /// The letter to one submitter, if its list was fresh.
    fn settle(
        &mut self,
        builder: &RoundBuilder,
        index: usize,
        outcome: &SubmitterMatches,
        statistics: &mut CycleStatistics,
    ) -> Option<(WaitingSubmitter, Vec<RequestOutcome>)> {
        let demand = &builder.round.submitters[index];
        let user = &builder.users[demand.account];
        let schedd_state = self.submitters.schedds.get_mut(&builder.schedds[index])?;
        let is_idle = schedd_state.busy_since().is_none();
        let submitter = schedd_state.submitters.get_mut(user)?;
        let Some(round_requests) = &demand.requests else {
            self.has_reservations = true;
            return None;
        };
        let is_delivered = is_idle && submitter.freshness == ListFreshness::Fresh;
        if outcome.out_of_time {
            statistics.note_out_of_time(user);
        }
        if is_delivered {
            statistics.count_outcome(&builder.schedds[index], user, submitter.idle_jobs, outcome);
        }
        submitter.settle(round_requests, outcome, is_delivered);
        if !is_delivered {
            self.has_reservations |= !outcome.matches.is_empty();
            self.inventory
                .new
                .extend(outcome.matches.iter().map(|found| builder.sources[found.slot].record.key.clone()));
            return None;
        }
        let waiting = WaitingSubmitter { user: user.clone(), record: submitter.record.clone() };
        let reasons = submitter.reasons.iter().zip(round_requests.iter());
        let rejections: Vec<_> = reasons
            .filter_map(|(reason, request)| Some(RequestOutcome::Rejection(request.ad.clone(), reason.clone()?)))
            .collect();
        let matches = outcome.matches.iter().filter_map(|found| {
            Some(RequestOutcome::Match(
                round_requests[found.request].ad.clone(),
                self.hand_out(builder, index, found)?.into(),
            ))
        });
        Some((waiting, matches.chain(rejections).collect()))
    }

    fn hand_out(&mut self, builder: &RoundBuilder, index: usize, found: &PlannedMatch) -> Option<SlotMatch> {
        let account = builder.round.submitters[index].account;
        let source = &builder.sources[found.slot];
        let user = &builder.users[account];
        let policy = &builder.round.policy;
        let claim = claim_ids::of(&source.record).into_iter().nth(found.claim)?;
        tracing::debug!("matched {} to {user}", source.record.key);
        let charge = MatchCharge {
            user: user.clone(),
            weight: found.cost,
            partition: source.partition.clone(),
            limits: found.limits.clone().unwrap_or_default(),
            is_promise: builder.round.slots[found.slot].holder.is_some(),
        };
        self.pending_matches.add(&mut self.inventory, &source.record, claim.clone(), charge);
        let in_transit = self.in_transit.entry(builder.schedds[index].clone()).or_default();
        in_transit.push((source.record.key.clone(), claim.clone()));
        Some(SlotMatch {
            slot: source.record.clone(),
            claim,
            victims: found.victims.iter().map(|&child| source.children[child].clone()).collect(),
            limits: found.limits.clone(),
            policy: policy.clone(),
            group: builder.round.accounts[account].group,
            negotiating_group: found.group,
        })
    }

    /// An offline slot is matched only with jobs that no live one took, and costs nobody anything.
    fn mark_offline_slots(&mut self, negotiator: &Negotiator) {
        if !self.inventory.offers.values().any(|offer| offer.summary.role == SlotRole::Offline) {
            return;
        }
        let mut builder = self.builder(RoundKind::Cycle);
        (builder.round.kind, builder.round.time_per_submitter) = (RoundKind::BetweenCycles, Some(TIME_BETWEEN_CYCLES));
        for requests in builder.round.submitters.iter_mut().filter_map(|demand| demand.requests.as_mut()) {
            Arc::make_mut(requests).iter_mut().for_each(|request| request.only_new = false);
        }
        for offer in self.inventory.offers.values().filter(|offer| offer.summary.role == SlotRole::Offline) {
            builder.add_slot(&self.inventory, offer);
        }
        let plan = self.plan(negotiator, &mut builder);
        offline::mark(&negotiator.daemon, &builder, &plan);
    }

    fn note_plan(&self, negotiator: &Negotiator, builder: &RoundBuilder, plan: &MatchPlan) {
        let mut accountant = negotiator.accountant.lock();
        for (user, &(share, weight)) in builder.users.iter().zip(&plan.shares).filter(|(_, (share, _))| *share > 0.0) {
            accountant.note_share(user, share, weight / share);
        }
        accountant.note_groups(&plan.groups, &self.inventory.settings.accounting);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::settings;
    use crate::submitters::tests::{ads, request};

    #[test]
    fn between_cycles_a_round_has_only_those_who_can_use_it_or_lose_by_it() {
        let submitters = [("costly", "a", 1), ("fresh", "a", 1), ("holder", "a", 1), ("old", "a", 1)];
        for (knobs, is_followed, expected) in [
            ("", true, &["fresh", "old"][..]),
            ("", false, &["fresh"]),
            ("PREEMPTION_REQUIREMENTS = true", true, &["fresh", "holder", "old"]),
        ] {
            let mut pool_state = PoolState { is_followed, ..PoolState::new(settings(knobs).unwrap().into()) };
            pool_state.submitters.follow(ads(&submitters), &pool_state.inventory.settings, 0);
            for (user, submitter) in
                pool_state.submitters.schedds.values_mut().flat_map(|schedd_state| &mut schedd_state.submitters)
            {
                submitter.requests = Some(vec![request("AutoClusterId = 1", usize::from(user != "holder"))].into());
                submitter.out_of_time = user == "costly";
                submitter.freshness = if user == "old" { ListFreshness::Old } else { ListFreshness::Fresh };
            }
            assert_eq!(pool_state.builder(RoundKind::BetweenCycles).users, expected, "{knobs}");
            assert_eq!(pool_state.builder(RoundKind::Cycle).users.len(), submitters.len());
        }
    }
}
