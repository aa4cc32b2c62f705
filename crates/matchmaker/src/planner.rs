//! The state of a round under way, and its innermost loop: in a submitter's turn, its resource requests take slots, in
//! their order, until its submitter limit is reached.

use std::time::Duration;

use eyrie_classad::EvalContext;
use eyrie_host::hash::HashMap;

use crate::finder::SlotFinder;
use crate::groups::EffectiveQuotas;
use crate::round_state::RoundState;
use crate::search::{RoundConstants, SlotCandidate, SlotSearch};
use crate::submitter_limit::SubmitterLimit;
use crate::timer::{TurnTimedOut, TurnTimer};
use crate::{
    MatchPlan, PieSlice, PlannedMatch, RejectReason, ResourceRequest, RoundInput, RoundKind, SubmitterDemand,
    SubmitterMatches,
};

/// A round under way. `group_order` and `pie` hold its outer loops.
pub(crate) struct RoundPlanner<'a, F> {
    pub(crate) round: &'a RoundInput,
    pub(crate) quotas: EffectiveQuotas,
    pub(crate) state: RoundState,
    /// One for each of the input's submitters.
    pub(crate) progress: Vec<SubmitterProgress>,
    pub(crate) plan: MatchPlan,
    /// Whether a slot's own rank could take it from its holder.
    has_claimed_slots: bool,
    constants: &'a RoundConstants<'a>,
    finder: F,
    elapsed: &'a (dyn Fn() -> Duration + Sync),
    spent_by_schedd: HashMap<usize, Duration>,
}

/// How far one submitter has come in the round.
pub(crate) struct SubmitterProgress {
    pub(crate) account: usize,
    /// Whether its requests have yet to arrive.
    pub(crate) is_awaited: bool,
    /// For each request, how many more jobs want a slot.
    wanted: Vec<usize>,
    /// For each request, a rejection that no higher submitter limit would lift.
    final_rejections: Vec<Option<RejectReason>>,
    /// The group in which it last negotiated.
    negotiating_group: usize,
    /// The time that its turns have taken.
    spent: Duration,
    pub(crate) outcome: SubmitterMatches,
}

/// What a submitter may take in one turn.
#[derive(Clone, Copy)]
pub(crate) struct TurnLimits<'s> {
    /// The submitter limit.
    pub(crate) weight: f64,
    /// How much of that may go on unclaimed slots.
    pub(crate) unclaimed: f64,
    /// What is left below the user's ceiling.
    pub(crate) headroom: f64,
    /// Whether, once the limit is reached, it may still preempt where a slot's `Rank` prefers its jobs.
    pub(crate) may_preempt_by_rank: bool,
    /// The most that its group may hold in each partition.
    pub(crate) partitions: &'s [f64],
}

impl SubmitterProgress {
    /// Whether a higher limit could get it another slot.
    pub(crate) fn can_use_more(&self) -> bool {
        let mut requests = self.wanted.iter().zip(&self.final_rejections);
        !self.outcome.out_of_time && requests.any(|(&wanted, rejection)| wanted > 0 && rejection.is_none())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.is_awaited || self.wanted.iter().any(|&wanted| wanted > 0)
    }

    pub(crate) fn has_asked(&self) -> bool {
        self.is_waiting() || !self.outcome.matches.is_empty()
    }

    /// Notes the group that is now negotiating. Slots can read that, so a rejection in one group does not hold in
    /// another.
    pub(crate) fn join(&mut self, group: usize) {
        if std::mem::replace(&mut self.negotiating_group, group) != group {
            self.final_rejections.fill(None);
        }
    }
}

impl<'a, F: SlotFinder<'a>> RoundPlanner<'a, F> {
    pub(crate) fn new(
        constants: &'a RoundConstants<'a>,
        finder: F,
        elapsed: &'a (dyn Fn() -> Duration + Sync),
    ) -> Self {
        let round = constants.round;
        let start = |input: &SubmitterDemand| {
            let wanted: Vec<_> =
                input.requests.iter().flat_map(|all| all.iter()).map(|request| request.count).collect();
            SubmitterProgress {
                account: input.account,
                is_awaited: input.requests.is_none(),
                final_rejections: vec![None; wanted.len()],
                wanted,
                negotiating_group: round.accounts[input.account].group,
                spent: Duration::ZERO,
                outcome: SubmitterMatches::default(),
            }
        };
        let quotas = EffectiveQuotas::new(&round.policy.groups, &round.policy.quotas, round.pool.capacity);
        Self {
            state: RoundState::new(round, quotas.own.clone()),
            progress: round.submitters.iter().map(start).collect(),
            plan: MatchPlan { shares: vec![PieSlice::default(); round.accounts.len()], ..MatchPlan::default() },
            has_claimed_slots: round.slots.iter().any(|slot| slot.holder.is_some() || !slot.children.is_empty()),
            spent_by_schedd: HashMap::default(),
            round,
            quotas,
            constants,
            finder,
            elapsed,
        }
    }

    /// Gives a submitter one turn. True if a limit ended it, and false if the submitter has nothing more to ask for.
    pub(crate) fn serve(&mut self, submitter: usize, turn: TurnLimits) -> bool {
        self.timed(submitter, |planner, timer| planner.match_requests(submitter, turn, timer)).unwrap_or(false)
    }

    fn match_requests(
        &mut self,
        submitter: usize,
        turn: TurnLimits,
        timer: &mut TurnTimer,
    ) -> Result<bool, TurnTimedOut> {
        let mut limit = SubmitterLimit::new(turn.weight, turn.unclaimed, turn.partitions);
        let goes_on = turn.may_preempt_by_rank && self.has_claimed_slots;
        let is_over = |limit: &SubmitterLimit| limit.spent() >= turn.headroom || (limit.is_empty() && !goes_on);
        let keeps_lists = self.round.policy.match_lists && self.round.kind == RoundKind::Cycle;
        let mut is_held_back = false;
        for request in 0..self.progress[submitter].wanted.len() {
            let mut cursor = None;
            limit.drop_list();
            while self.progress[submitter].wanted[request] > 0
                && self.progress[submitter].final_rejections[request].is_none()
            {
                if is_over(&limit) {
                    return Ok(true);
                }
                if cursor.is_none() || self.round.policy.live_usage {
                    self.state.publish_usage(self.round);
                    cursor = None;
                }
                match self.find(submitter, request, cursor.get_or_insert_default(), &limit, timer)? {
                    Ok((candidate, found)) => {
                        let was_empty = limit.is_empty();
                        if keeps_lists {
                            limit.keep_list();
                        }
                        limit.charge(candidate.kind, candidate.cost);
                        if limit.is_empty() != was_empty {
                            limit.drop_list();
                            cursor = None;
                        }
                        let progress = &mut self.progress[submitter];
                        self.state.record_match(self.round, progress.account, &found, candidate.leftover);
                        progress.wanted[request] -= found.jobs;
                        progress.outcome.matches.push(found);
                    }
                    // A later spin may bring a higher limit, or other usages.
                    Err(reason @ (RejectReason::Share | RejectReason::PreemptionRefused)) => {
                        is_held_back |= reason == RejectReason::Share;
                        break;
                    }
                    Err(reason) => self.progress[submitter].final_rejections[request] = Some(reason),
                }
            }
        }
        Ok(is_held_back || limit.spent() >= turn.weight.min(turn.headroom))
    }

    /// Gives each request that is left over its reason. `partitions` is as in [`SubmitterLimit::partitions`].
    pub(crate) fn explain_rejections(&mut self, submitter: usize, partitions: &[f64]) {
        let submitter_limit = SubmitterLimit::new(f64::MAX, f64::MAX, partitions);
        self.state.publish_usage(self.round);
        self.timed(submitter, |planner, timer| {
            for request in 0..planner.progress[submitter].wanted.len() {
                let SubmitterProgress { wanted, final_rejections, outcome, .. } = &planner.progress[submitter];
                let bound = outcome.bound.clone().unwrap_or(RejectReason::Share);
                let reason = match final_rejections[request].clone() {
                    _ if wanted[request] == 0 => continue,
                    Some(reason) => reason,
                    None => {
                        match planner.find(submitter, request, &mut F::Cursor::default(), &submitter_limit, timer)? {
                            Ok(_) => bound,
                            Err(RejectReason::Share) => bound.max(RejectReason::Quota),
                            Err(reason) => reason,
                        }
                    }
                };
                planner.progress[submitter].outcome.rejections.push((request, reason));
            }
            Ok(())
        });
    }

    /// The best slot for one job of a request.
    fn find(
        &mut self,
        submitter: usize,
        request: usize,
        cursor: &mut F::Cursor,
        submitter_limit: &SubmitterLimit,
        timer: &mut TurnTimer,
    ) -> Result<Result<(SlotCandidate, PlannedMatch), RejectReason>, TurnTimedOut> {
        let round = self.round;
        let input = &self.round.submitters[submitter];
        let SubmitterProgress { account, negotiating_group, ref wanted, .. } = self.progress[submitter];
        let ResourceRequest { ad, only_new, .. } = &input.requests.as_ref().map_or(&[][..], |all| all)[request];
        let job = self.constants.job(ad, account, negotiating_group, &self.state);
        let constants = self.constants;
        let state = &self.state;
        let protocols = input.protocols;
        let search = SlotSearch { constants, state, job, account, protocols, only_new: *only_new, submitter_limit };

        // Concurrency limits that do not depend on the slot are tested once, before any slot is.
        let is_fixed = ad.get(&constants.limits).is_some_and(|limits| limits.expr().is_none());
        if is_fixed && let Some(Err(reason)) = search.limits(&job).map(|limits| search.check_concurrency(&limits)) {
            return Ok(Err(reason));
        }
        if state.open == 0 {
            return Ok(Err(RejectReason::NoMatch));
        }
        Ok(self.finder.best(cursor, &search, timer)?.map(|candidate| {
            let offered = &round.slots[candidate.slot];
            // Under `NEGOTIATOR_DEPTH_FIRST`, the schedd is expected to fill a partitionable slot with these jobs.
            let is_filled =
                round.policy.depth_first && offered.is_partitionable && offered.consumption_policy.is_none();
            let found = PlannedMatch {
                request,
                slot: candidate.slot,
                claim: state.claims_gone(candidate.slot),
                jobs: if is_filled { jobs_that_fit(&search, candidate.slot).clamp(1, wanted[request]) } else { 1 },
                cost: candidate.cost,
                limits: search.limits(&search.remainder(candidate.slot)),
                victims: candidate.victims.clone(),
                group: negotiating_group,
            };
            (candidate, found)
        }))
    }

    /// Runs `work` under the `NEGOTIATOR_MAX_TIME_PER_*` limits. `None` if the submitter's time has run out.
    fn timed<T>(
        &mut self,
        submitter: usize,
        work: impl FnOnce(&mut Self, &mut TurnTimer) -> Result<T, TurnTimedOut>,
    ) -> Option<T> {
        if self.progress[submitter].outcome.out_of_time {
            return None;
        }
        let policy = &self.round.policy;
        let elapsed = self.elapsed;
        let schedd = self.round.submitters[submitter].schedd;
        let start = elapsed();
        let left = |most: Option<Duration>, spent| Some(most?.saturating_sub(spent));
        let allowances = [
            left(policy.time_per_submitter, self.progress[submitter].spent),
            left(self.round.time_per_submitter, self.progress[submitter].spent),
            left(policy.time_per_schedd, *self.spent_by_schedd.entry(schedd).or_default()),
            left(policy.time_per_round, start),
            policy.time_per_turn,
        ];
        let deadline = start.saturating_add(allowances.into_iter().flatten().min().unwrap_or(Duration::MAX));
        let outcome = work(self, &mut TurnTimer::new(elapsed, deadline)).ok();
        let took = elapsed().saturating_sub(start);
        for spent in [&mut self.progress[submitter].spent, self.spent_by_schedd.entry(schedd).or_default()] {
            *spent = spent.saturating_add(took);
        }
        self.progress[submitter].outcome.out_of_time = outcome.is_none();
        outcome
    }
}

/// How many such jobs the slot has cores and memory for.
fn jobs_that_fit(search: &SlotSearch, slot: usize) -> usize {
    let slot = search.slot(slot);
    let context = EvalContext::new(search.constants.round.now).my(&search.job).target(&slot);
    let times = |has: &str, asks: &str| {
        slot.ad.int(has).unwrap_or(1) / context.attribute(&asks.into()).as_int().unwrap_or(1).max(1)
    };
    times("Cpus", "RequestCpus").min(times("Memory", "RequestMemory")).max(0) as usize
}
