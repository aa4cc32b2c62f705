//! One submitter's turn: its requests take slots, in their order, until its slice is spent.

use std::time::Duration;

use eyrie_classad::EvalContext;
use eyrie_host::hash::HashMap;

use crate::finder::Finder;
use crate::groups::Quotas;
use crate::ledger::Ledger;
use crate::pair::{Fit, Pairs, Search};
use crate::purse::Purse;
use crate::timer::{OutOfTime, Timer};
use crate::{MatchPlan, PlannedMatch, RejectReason, ResourceRequest, RoundExtent, RoundInput, SubmitterMatches};

/// A round under way.
pub(crate) struct Table<'a, F> {
    pub(crate) round: &'a RoundInput,
    pub(crate) quotas: Quotas,
    pub(crate) ledger: Ledger,
    /// One for each submitter.
    pub(crate) guests: Vec<Guest>,
    pub(crate) plan: MatchPlan,
    /// Whether a slot's own rank could take it from its holder.
    has_claimed_slots: bool,
    pairs: &'a Pairs<'a>,
    finder: F,
    elapsed: &'a (dyn Fn() -> Duration + Sync),
    spent_by_schedd: HashMap<usize, Duration>,
}

pub(crate) struct Guest {
    pub(crate) account: usize,
    pub(crate) is_awaited: bool,
    /// For each request, how many more jobs want a slot.
    wanted: Vec<usize>,
    /// For each request, a refusal that no bigger slice would lift.
    hopeless: Vec<Option<RejectReason>>,
    /// The group of its last turn. Slots can tell, so another group's turn brings new hope.
    turn_of: usize,
    spent: Duration,
    pub(crate) award: SubmitterMatches,
}

/// What one turn may take.
#[derive(Clone, Copy)]
pub(crate) struct Slice<'s> {
    pub(crate) weight: f64,
    /// No more than this of it in unclaimed slots.
    pub(crate) unclaimed: f64,
    /// What is left below the user's ceiling.
    pub(crate) headroom: f64,
    /// When it is spent, slots that prefer the submitter's jobs may still be taken.
    pub(crate) goes_on_by_rank: bool,
    pub(crate) parts: &'s [f64],
}

impl Guest {
    pub(crate) fn is_hungry(&self) -> bool {
        let mut requests = self.wanted.iter().zip(&self.hopeless);
        !self.award.out_of_time && requests.any(|(&wanted, hopeless)| wanted > 0 && hopeless.is_none())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.is_awaited || self.wanted.iter().any(|&wanted| wanted > 0)
    }

    pub(crate) fn has_asked(&self) -> bool {
        self.is_waiting() || !self.award.matches.is_empty()
    }

    pub(crate) fn join(&mut self, group: usize) {
        if std::mem::replace(&mut self.turn_of, group) != group {
            self.hopeless.fill(None);
        }
    }
}

impl<'a, F: Finder<'a>> Table<'a, F> {
    pub(crate) fn new(pairs: &'a Pairs<'a>, finder: F, elapsed: &'a (dyn Fn() -> Duration + Sync)) -> Self {
        let round = pairs.round;
        let guest = |submitter: &crate::SubmitterDemand| {
            let wanted: Vec<_> = submitter.requests.iter().flat_map(|all| all.iter()).map(|one| one.count).collect();
            Guest {
                account: submitter.account,
                is_awaited: submitter.requests.is_none(),
                hopeless: vec![None; wanted.len()],
                wanted,
                turn_of: round.accounts[submitter.account].group,
                spent: Duration::ZERO,
                award: SubmitterMatches::default(),
            }
        };
        let quotas = Quotas::new(&round.policy.groups, &round.policy.quotas, round.pool.capacity);
        Self {
            ledger: Ledger::new(round, quotas.own.clone()),
            guests: round.submitters.iter().map(guest).collect(),
            plan: MatchPlan { shares: vec![(0.0, 0.0); round.accounts.len()], ..MatchPlan::default() },
            has_claimed_slots: round.slots.iter().any(|slot| slot.holder.is_some() || !slot.children.is_empty()),
            spent_by_schedd: HashMap::default(),
            round,
            quotas,
            pairs,
            finder,
            elapsed,
        }
    }

    /// True if it was the slice, and not the list of requests, that ended the turn.
    pub(crate) fn serve(&mut self, guest: usize, slice: Slice) -> bool {
        self.timed(guest, |table, timer| table.take(guest, slice, timer)).unwrap_or(false)
    }

    fn take(&mut self, guest: usize, slice: Slice, timer: &mut Timer) -> Result<bool, OutOfTime> {
        let mut purse = Purse::new(slice.weight, slice.unclaimed, slice.parts);
        let goes_on = slice.goes_on_by_rank && self.has_claimed_slots;
        let is_over = |purse: &Purse| purse.spent() >= slice.headroom || (purse.is_empty() && !goes_on);
        let keeps_lists = self.round.policy.match_lists && self.round.portion == RoundExtent::Whole;
        let mut is_held_back = false;
        for request in 0..self.guests[guest].wanted.len() {
            let mut run = None;
            purse.drop_list();
            while self.guests[guest].wanted[request] > 0 && self.guests[guest].hopeless[request].is_none() {
                if is_over(&purse) {
                    return Ok(true);
                }
                if run.is_none() || self.round.policy.live_usage {
                    self.ledger.show(self.round);
                    run = None;
                }
                match self.find(guest, request, run.get_or_insert_default(), &purse, timer)? {
                    Ok((fit, found)) => {
                        let was_empty = purse.is_empty();
                        purse.pay(fit.kind, fit.cost, keeps_lists);
                        if purse.is_empty() != was_empty {
                            purse.drop_list();
                            run = None;
                        }
                        let guest = &mut self.guests[guest];
                        self.ledger.enter(self.round, guest.account, &found, fit.leftover);
                        guest.wanted[request] -= found.jobs;
                        guest.award.matches.push(found);
                    }
                    // A later spin may bring a bigger slice, or other usages.
                    Err(reason @ (RejectReason::Share | RejectReason::PreemptionRefused)) => {
                        is_held_back |= reason == RejectReason::Share;
                        break;
                    }
                    Err(reason) => self.guests[guest].hopeless[request] = Some(reason),
                }
            }
        }
        Ok(is_held_back || purse.spent() >= slice.weight.min(slice.headroom))
    }

    /// Gives each request that is left over its reason. `parts` is as in [`Purse::parts`].
    pub(crate) fn explain(&mut self, guest: usize, parts: &[f64]) {
        let purse = Purse::new(f64::MAX, f64::MAX, parts);
        self.ledger.show(self.round);
        self.timed(guest, |table, timer| {
            for request in 0..table.guests[guest].wanted.len() {
                let Guest { wanted, hopeless, award, .. } = &table.guests[guest];
                let bound = award.bound.clone().unwrap_or(RejectReason::Share);
                let reason = match hopeless[request].clone() {
                    _ if wanted[request] == 0 => continue,
                    Some(reason) => reason,
                    None => match table.find(guest, request, &mut F::Run::default(), &purse, timer)? {
                        Ok(_) => bound,
                        Err(RejectReason::Share) => bound.max(RejectReason::Quota),
                        Err(reason) => reason,
                    },
                };
                table.guests[guest].award.rejections.push((request, reason));
            }
            Ok(())
        });
    }

    fn find(
        &mut self,
        guest: usize,
        request: usize,
        run: &mut F::Run,
        purse: &Purse,
        timer: &mut Timer,
    ) -> Result<Result<(Fit, PlannedMatch), RejectReason>, OutOfTime> {
        let round = self.round;
        let submitter = &self.round.submitters[guest];
        let Guest { account, turn_of, ref wanted, .. } = self.guests[guest];
        let ResourceRequest { ad, only_new, .. } = &submitter.requests.as_ref().map_or(&[][..], |all| all)[request];
        let job = self.pairs.job(ad, account, turn_of, &self.ledger);
        let pairs = self.pairs;
        let ledger = &self.ledger;
        let protocols = submitter.protocols;
        let search = Search { pairs, ledger, job, account, protocols, only_new: *only_new, purse };

        let is_fixed = ad.get(&pairs.limits).is_some_and(|limits| limits.expr().is_none());
        if is_fixed && let Some(Err(reason)) = search.limits(&job).map(|limits| search.within(&limits)) {
            return Ok(Err(reason));
        }
        if ledger.open == 0 {
            return Ok(Err(RejectReason::NoMatch));
        }
        Ok(self.finder.best(run, &search, timer)?.map(|fit| {
            let offered = &round.slots[fit.slot];
            let is_filled = round.policy.depth_first && offered.is_partitionable && offered.assets.is_none();
            let found = PlannedMatch {
                request,
                slot: fit.slot,
                claim: ledger.claims_gone(fit.slot),
                jobs: if is_filled { room(&search, fit.slot).clamp(1, wanted[request]) } else { 1 },
                cost: fit.cost,
                limits: search.limits(&search.rest(fit.slot)),
                victims: fit.victims.clone(),
                group: turn_of,
            };
            (fit, found)
        }))
    }

    fn timed<T>(
        &mut self,
        guest: usize,
        work: impl FnOnce(&mut Self, &mut Timer) -> Result<T, OutOfTime>,
    ) -> Option<T> {
        if self.guests[guest].award.out_of_time {
            return None;
        }
        let policy = &self.round.policy;
        let elapsed = self.elapsed;
        let schedd = self.round.submitters[guest].schedd;
        let start = elapsed();
        let left = |most: Option<Duration>, spent| Some(most?.saturating_sub(spent));
        let allowances = [
            left(policy.time_per_submitter, self.guests[guest].spent),
            left(self.round.time_per_submitter, self.guests[guest].spent),
            left(policy.time_per_schedd, *self.spent_by_schedd.entry(schedd).or_default()),
            left(policy.time_per_round, start),
            policy.time_per_turn,
        ];
        let deadline = start.saturating_add(allowances.into_iter().flatten().min().unwrap_or(Duration::MAX));
        let outcome = work(self, &mut Timer::new(elapsed, deadline)).ok();
        let took = elapsed().saturating_sub(start);
        for spent in [&mut self.guests[guest].spent, self.spent_by_schedd.entry(schedd).or_default()] {
            *spent = spent.saturating_add(took);
        }
        self.guests[guest].award.out_of_time = outcome.is_none();
        outcome
    }
}

/// How many such jobs the slot has cores and memory for.
fn room(search: &Search, slot: usize) -> usize {
    let slot = search.slot(slot);
    let context = EvalContext::new(search.pairs.round.now).my(&search.job).target(&slot);
    let times = |(has, asks): (&str, &str)| {
        slot.ad.int(has).unwrap_or(1) / context.attribute(&asks.into()).as_int().unwrap_or(1).max(1)
    };
    let [cores, memory] = [("Cpus", "RequestCpus"), ("Memory", "RequestMemory")].map(times);
    cores.min(memory).max(0) as usize
}
