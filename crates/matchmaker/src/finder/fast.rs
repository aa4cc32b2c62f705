//! The finder that walks the slots from the best rank down, and stops at the first that matches.
//!
//! Ranking first means that most slots are never tested. While nothing matches, ever longer stretches of the order are
//! spread over all cores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use eyrie_meter::CpuActivity;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::SlotFinder;
use super::clause_cache::{ClauseCache, JobSlotPair};
use super::rank_order::RankOrderCache;
use crate::RejectReason;
use crate::round_state::OfferState;
use crate::search::{SlotCandidate, SlotRanks, SlotSearch};
use crate::submitter_limit::MatchKind;
use crate::timer::{TurnTimedOut, TurnTimer};

pub(crate) struct FastFinder<'a> {
    tuning: FinderTuning,
    orders: RankOrderCache<'a>,
    /// One cache for each of rayon's threads. The calling thread borrows the first, which is free while rayon is idle.
    caches: Vec<Mutex<ClauseCache<'a>>>,
    /// How many cursors have been started. It numbers them.
    cursors_started: u64,
}

/// The sizes at which the finder changes its method. Tests lower them, so that small pools reach every path.
#[derive(Clone, Copy)]
pub(crate) struct FinderTuning {
    /// With fewer slots than this, the clause cache costs more than it saves.
    pub(crate) min_slots_for_cache: usize,
    /// How many slots one core tests before the others join in.
    pub(crate) single_core_slots: usize,
    /// How many slots are worth sending to another core.
    pub(crate) chunk: usize,
}

/// How far the search for one request has come, so that its next job goes on from there.
#[derive(Default)]
pub(crate) struct RankCursor {
    /// Tells this request's job from others in the clause cache. Zero until the first search.
    id: u64,
    /// The slots' indices, best rank first.
    order: Arc<[u32]>,
    /// How many slots of `order` have been tested as they are.
    tested: usize,
    /// How many have been tested for room that preempting dynamic slots would make.
    tested_for_preemption: usize,
    /// The next slot of `order` that matches. It waits here while carved slots outrank it.
    next_match: Option<SlotCandidate>,
    /// The slots from which a consumption policy has taken a part. That can change a rank, so they are ranked apart.
    carved: BinaryHeap<(SlotRanks, Reverse<usize>)>,
    last_found: Option<usize>,
    /// The weightiest reason for which a slot has been refused.
    reason: Option<RejectReason>,
    /// The slots that a concurrency limit refused. They are judged again at the end, when the submitter limit may have
    /// become the weightier reason.
    limited: Vec<SlotCandidate>,
}

impl Default for FinderTuning {
    fn default() -> Self {
        Self { min_slots_for_cache: 16, single_core_slots: 1024, chunk: 256 }
    }
}

impl FastFinder<'_> {
    pub(crate) fn new(tuning: FinderTuning) -> Self {
        let caches = (0..rayon::current_num_threads()).map(|_| Mutex::new(ClauseCache::new())).collect();
        Self { tuning, orders: RankOrderCache::default(), caches, cursors_started: 0 }
    }
}

impl<'a> SlotFinder<'a> for FastFinder<'a> {
    type Cursor = RankCursor;

    fn best(
        &mut self,
        cursor: &mut RankCursor,
        search: &SlotSearch<'_, 'a>,
        timer: &mut TurnTimer,
    ) -> Result<Result<SlotCandidate, RejectReason>, TurnTimedOut> {
        let mut carved = Vec::from_iter(cursor.last_found.take());
        if cursor.id == 0 {
            self.cursors_started += 1;
            cursor.id = self.cursors_started;
            (cursor.order, cursor.tested) = self.orders.of(search, self.tuning.chunk, timer)?;
            let may_evict = search.constants.round.policy.preemption.as_ref().is_some_and(|rules| rules.partitionable);
            cursor.tested_for_preemption = if may_evict { cursor.tested } else { cursor.order.len() };
            carved.extend(search.state.leftovers.keys().filter(|&&slot| search.may_see(slot)));
        }
        for slot in carved.into_iter().filter(|&slot| search.state.slot_states[slot] == OfferState::Carved) {
            timer.tick()?;
            cursor.carved.push((search.ranks(&search.job, &search.remainder(slot), slot), Reverse(slot)));
        }

        while let Some(candidate) = self.next(cursor, search, timer)? {
            match search.check_limits(&candidate) {
                Ok(()) => {
                    cursor.last_found = Some(candidate.slot);
                    return Ok(Ok(candidate));
                }
                Err(RejectReason::ConcurrencyLimit(_)) => cursor.limited.push(candidate),
                Err(reason) => cursor.note(reason),
            }
        }
        let limited = cursor.limited.iter().filter_map(|candidate| search.check_limits(candidate).err());
        Ok(Err(limited.chain(cursor.reason.clone()).max().unwrap_or(RejectReason::NoMatch)))
    }
}

impl<'a> FastFinder<'a> {
    /// The next slot that matches, by rank.
    fn next(
        &self,
        cursor: &mut RankCursor,
        search: &SlotSearch<'_, 'a>,
        timer: &mut TurnTimer,
    ) -> Result<Option<SlotCandidate>, TurnTimedOut> {
        let mut stretch = self.tuning.single_core_slots;
        while cursor.next_match.is_none() && cursor.tested < cursor.order.len() {
            self.test(cursor, stretch, search, timer)?;
            stretch *= 2;
        }
        let place = |candidate: &SlotCandidate| {
            (search.ranks(&search.job, &search.slot(candidate.slot), candidate.slot), Reverse(candidate.slot))
        };
        let next_rank = if cursor.carved.is_empty() { None } else { cursor.next_match.as_ref().map(place) };
        while let Some(&(_, Reverse(slot))) = cursor.carved.peek().filter(|&&best| Some(best) > next_rank) {
            timer.tick()?;
            cursor.carved.pop();
            match search.candidate(slot, || false) {
                Ok(candidate) => return Ok(Some(candidate)),
                Err(reason) => cursor.note(reason),
            }
        }
        if let Some(candidate) = cursor.next_match.take() {
            return Ok(Some(candidate));
        }
        while let Some(slot) = cursor.order.get(cursor.tested_for_preemption).map(|&slot| slot as usize) {
            timer.tick()?;
            cursor.tested_for_preemption += 1;
            if search.state.slot_states[slot] == OfferState::Untouched
                && let Some(candidate) = search.preempt_dynamic_slots(slot)
            {
                return Ok(Some(candidate));
            }
        }
        Ok(None)
    }

    /// Tests up to `count` more slots of the order, until one fits.
    fn test(
        &self,
        cursor: &mut RankCursor,
        count: usize,
        search: &SlotSearch<'_, 'a>,
        timer: &mut TurnTimer,
    ) -> Result<(), TurnTimedOut> {
        // Once one slot was beyond the submitter limit, the reason for a rejection is known. From then on a slot that
        // is too heavy is passed over without evaluating anything.
        let is_reason_known = cursor.reason >= Some(RejectReason::Share);
        let is_worth_testing = |&slot: &usize| {
            let offered = &search.constants.round.slots[slot];
            let has_fixed_cost = is_reason_known && offered.holder.is_none() && offered.consumption_policy.is_none();
            search.state.slot_states[slot] == OfferState::Untouched
                && (!has_fixed_cost || search.has_room_for(slot, MatchKind::Unclaimed, offered.weight))
        };
        let order = cursor.order.clone();
        let start = cursor.tested;
        let stretch = &order[start..order.len().min(start + count)];

        let id = cursor.id;
        let uses_cache = order.len() >= self.tuning.min_slots_for_cache;
        let test = |slots: &[u32], timer: &mut TurnTimer| {
            let mut cache = self.caches[rayon::current_thread_index().unwrap_or(0) % self.caches.len()].lock();
            let mut reason = RejectReason::NoMatch;
            for (at, slot) in
                slots.iter().map(|&slot| slot as usize).enumerate().filter(|(_, slot)| is_worth_testing(slot))
            {
                timer.tick()?;
                let agree = || match uses_cache {
                    true => cache.requirements_match(&JobSlotPair { search, cursor: id, slot }),
                    false => search.requirements_match(&search.job, &search.slot(slot)),
                };
                match search.candidate(slot, agree) {
                    Ok(candidate) => return Ok((at + 1, Some(candidate), reason)),
                    Err(refusal) => reason = reason.max(refusal),
                }
            }
            Ok((slots.len(), None, reason))
        };
        let results: Vec<_> = if stretch.len() <= self.tuning.single_core_slots {
            vec![test(stretch, timer)?]
        } else {
            let chunks = stretch.par_chunks(self.tuning.chunk);
            chunks
                .map(|slots| CpuActivity::Matching.count(|| test(slots, &mut timer.clone())))
                .collect::<Result<_, _>>()?
        };
        for (tested, candidate, reason) in results {
            cursor.note(reason);
            cursor.tested += tested;
            cursor.next_match = candidate;
            if cursor.next_match.is_some() {
                break;
            }
        }
        Ok(())
    }
}

impl RankCursor {
    fn note(&mut self, reason: RejectReason) {
        self.reason = self.reason.take().max(Some(reason));
    }
}
