//! One round of matching. It talks to nobody: it ends in the matches and rejections for each schedd, which the cycle
//! sends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_matchmaker::{MatchPlan, PlannedMatch, PreemptionPolicy, RoundKind, SubmitterMatches};

use super::{MatchingMode, PoolState};
use crate::protocol::{RequestOutcome, SlotMatch};
use crate::round_input::RoundBuilder;
use crate::schedds::{ScheddId, WaitingSubmitter};
use crate::shared::SharedState;
use crate::slot_inventory::{ClaimStage, MatchCharge, SlotRole};
use crate::statistics::CycleStatistics;
use crate::submitters::{ListFreshness, MatchDelivery, RetryScope};
use crate::{claim_ids, offline};

/// A submitter whose requests take longer than this to match is left for the next cycle.
const SUBMITTER_TIME_BETWEEN_CYCLES: Duration = Duration::from_secs(5);

/// What each submitter of one schedd is told.
type ScheddOutcomes = Vec<(WaitingSubmitter, Vec<RequestOutcome>)>;

impl PoolState {
    /// Plans with every list of requests that is known. The matches of a fresh list are handed out. Those of an old
    /// list are only set aside, and that list is read again.
    pub(crate) fn round(
        &mut self,
        shared: &SharedState,
        daemon: &Daemon,
        kind: RoundKind,
        statistics: &mut CycleStatistics,
    ) -> BTreeMap<ScheddId, ScheddOutcomes> {
        let mut builder = self.begin_input(kind);
        let is_open = |role: &SlotRole| matches!(role, SlotRole::Free | SlotRole::Preemptable(_));
        let offers: Vec<_> = if builder.needs_old_slots() {
            self.inventory.offers.values().collect()
        } else {
            self.inventory.new.iter().filter_map(|key| self.inventory.offers.get(key)).collect()
        };
        for offer in offers {
            if is_open(&offer.summary.role) && !self.pending_matches.has(&offer.record.key) {
                builder.add_slot(&self.inventory, offer);
            }
        }
        let plan = self.plan(shared, &mut builder);
        self.inventory.new.clear();
        self.time = builder.round.now;
        self.needs_round = false;
        self.has_reservations = false;
        self.inventory.slot_usage.has_gained_room = false;

        let pending_before = self.pending_matches.keys().len();
        let mut outcomes_by_schedd = BTreeMap::<_, ScheddOutcomes>::new();
        for (index, outcome) in plan.outcomes.iter().enumerate() {
            if let Some(submitter_outcomes) = self.settle(&builder, index, outcome, statistics) {
                outcomes_by_schedd.entry(builder.schedds[index].clone()).or_default().push(submitter_outcomes);
            }
        }
        for submitter in self.submitters.iter_mut() {
            if submitter.freshness == ListFreshness::Fresh {
                submitter.freshness = ListFreshness::Old;
            }
        }
        if self.pending_matches.keys().len() > pending_before {
            self.rotation += 1;
        }
        self.update_accounts(shared);
        if kind == RoundKind::Cycle {
            statistics.count_plan(&plan);
            self.note_plan(shared, &builder, &plan);
            self.mark_offline_slots(shared, daemon);
            // A cycle rounds shares down, as HTCondor does, and the next round can hand out what that leaves.
            self.inventory.slot_usage.has_gained_room = true;
        }
        self.publish(shared);
        outcomes_by_schedd
    }

    /// Begins the matchmaker's input, with the submitters that take part in this round.
    fn begin_input(&mut self, kind: RoundKind) -> RoundBuilder {
        let mut builder = RoundBuilder::new(&self.inventory, kind, self.rotation);
        let now = Instant::now();
        let has_room = self.inventory.slot_usage.has_gained_room || self.has_reservations;
        let retry = if has_room { RetryScope::HeldBack } else { RetryScope::None };
        let is_cycle = kind == RoundKind::Cycle;
        builder.round.time_per_submitter = (!is_cycle).then_some(SUBMITTER_TIME_BETWEEN_CYCLES);
        // Under preemption by priority, users who hold slots and ask for none have a share too.
        let counts_holders = builder.round.policy.preemption.as_ref().is_some_and(PreemptionPolicy::is_by_priority);
        for (schedd, schedd_state) in &mut self.submitters.schedds {
            let is_silent = schedd_state.silence(now).is_some();
            for (user, submitter) in schedd_state.submitters.iter_mut().filter(|(_, submitter)| submitter.has_jobs()) {
                // Without matching on change, a list that has had its round is not read again before the next cycle.
                let is_served = self.mode == MatchingMode::CyclesOnly
                    && submitter.freshness == ListFreshness::Old
                    && submitter.is_waiting();
                if is_silent || submitter.has_failed() {
                    // It misses this round's new slots, so its requests must be tried on every slot later.
                    submitter.reasons.fill(None);
                } else if !is_cycle && (submitter.out_of_time || is_served) {
                    continue;
                } else if is_cycle || counts_holders || submitter.is_waiting() || submitter.requests.is_none() {
                    builder.add_submitter(&self.inventory, schedd, user, submitter, retry);
                }
            }
        }
        builder
    }

    fn plan(&self, shared: &SharedState, builder: &mut RoundBuilder) -> MatchPlan {
        builder.close(&self.inventory, &shared.accountant.lock());
        let start = Instant::now();
        builder.round.plan(&|| if *shared.stopping.borrow() { Duration::MAX } else { start.elapsed() })
    }

    /// Applies the plan to one submitter. Returns what to tell it, unless its list was too old to match from.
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
        let delivery = if is_delivered { MatchDelivery::Sent } else { MatchDelivery::Withheld };
        submitter.settle(round_requests, outcome, delivery);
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

    /// Turns a planned match into one that can be sent, and records it as pending.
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
            stage: match builder.round.slots[found.slot].holder {
                Some(_) => ClaimStage::Preempting,
                None => ClaimStage::Running,
            },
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

    /// Matches the requests that no live slot took with the offline slots, and marks those as wanted. Nobody is
    /// charged.
    fn mark_offline_slots(&mut self, shared: &SharedState, daemon: &Daemon) {
        if !self.inventory.offers.values().any(|offer| offer.summary.role == SlotRole::Offline) {
            return;
        }
        let mut builder = self.begin_input(RoundKind::Cycle);
        builder.round.kind = RoundKind::BetweenCycles;
        builder.round.time_per_submitter = Some(SUBMITTER_TIME_BETWEEN_CYCLES);
        for requests in builder.round.submitters.iter_mut().filter_map(|demand| demand.requests.as_mut()) {
            for request in Arc::make_mut(requests).iter_mut() {
                request.only_new = false;
            }
        }
        for offer in self.inventory.offers.values().filter(|offer| offer.summary.role == SlotRole::Offline) {
            builder.add_slot(&self.inventory, offer);
        }
        let plan = self.plan(shared, &mut builder);
        offline::mark(daemon, &builder, &plan);
    }

    /// Gives the accountant the shares and quotas of a cycle, for `condor_userprio`.
    fn note_plan(&self, shared: &SharedState, builder: &RoundBuilder, plan: &MatchPlan) {
        let mut accountant = shared.accountant.lock();
        for (user, &share) in builder.users.iter().zip(&plan.shares).filter(|(_, share)| share.fraction > 0.0) {
            accountant.note_share(user, share);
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
        for (knobs, mode, expected) in [
            ("", MatchingMode::OnChange, &["fresh", "old"][..]),
            ("", MatchingMode::CyclesOnly, &["fresh"]),
            ("PREEMPTION_REQUIREMENTS = true", MatchingMode::OnChange, &["fresh", "holder", "old"]),
        ] {
            let mut pool_state = PoolState { mode, ..PoolState::new(settings(knobs).unwrap().into()) };
            pool_state.submitters.follow(ads(&submitters), &pool_state.inventory.settings, 0);
            for (user, submitter) in
                pool_state.submitters.schedds.values_mut().flat_map(|schedd_state| &mut schedd_state.submitters)
            {
                submitter.requests = Some(vec![request("AutoClusterId = 1", usize::from(user != "holder"))].into());
                submitter.out_of_time = user == "costly";
                submitter.freshness = if user == "old" { ListFreshness::Old } else { ListFreshness::Fresh };
            }
            assert_eq!(pool_state.begin_input(RoundKind::BetweenCycles).users, expected, "{knobs}");
            assert_eq!(pool_state.begin_input(RoundKind::Cycle).users.len(), submitters.len());
        }
    }
}
