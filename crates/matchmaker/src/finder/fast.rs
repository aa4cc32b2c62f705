//! Walks the slots from the best rank down, and stops at the first that fits.
//!
//! Ranking first means that most slots are never tested. When nothing fits for long, ever longer stretches go to all
//! cores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use eyrie_meter::CpuActivity;
use parking_lot::Mutex;
use rayon::prelude::*;

use super::Finder;
use super::memo::{Memo, Pair};
use super::orders::Orders;
use crate::RejectReason;
use crate::ledger::State;
use crate::pair::{Fit, Kind, Ranks, Search};
use crate::timer::{OutOfTime, Timer};

pub(crate) struct Fast<'a> {
    tuning: Tuning,
    orders: Orders<'a>,
    /// One for each thread of the pool. The caller uses the first, while the pool rests.
    memos: Vec<Mutex<Memo<'a>>>,
    runs: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    /// With fewer slots than this, a memo costs more than it saves.
    pub(crate) least_for_memo: usize,
    /// How far one core searches before the others join in.
    pub(crate) alone: usize,
    /// How many slots are worth sending to another core.
    pub(crate) chunk: usize,
}

#[derive(Default)]
pub(crate) struct Run {
    /// Zero until the first search.
    id: u64,
    order: Arc<[u32]>,
    /// How much of the order has been tested as it is, and how much for room that can be made.
    tested: usize,
    tested_for_room: usize,
    /// The next of the order that fits, while carved slots go before it.
    ahead: Option<Fit>,
    /// Carved slots have left their places in the order.
    carved: BinaryHeap<(Ranks, Reverse<usize>)>,
    last_found: Option<usize>,
    reason: Option<RejectReason>,
    /// Those that a concurrency limit refused. By the end, the share may be the weightier reason.
    limited: Vec<Fit>,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { least_for_memo: 16, alone: 1024, chunk: 256 }
    }
}

impl Fast<'_> {
    pub(crate) fn new(tuning: Tuning) -> Self {
        let memos = (0..rayon::current_num_threads()).map(|_| Mutex::new(Memo::new())).collect();
        Self { tuning, orders: Orders::default(), memos, runs: 0 }
    }
}

impl<'a> Finder<'a> for Fast<'a> {
    type Run = Run;

    fn best(
        &mut self,
        run: &mut Run,
        search: &Search<'_, 'a>,
        timer: &mut Timer,
    ) -> Result<Result<Fit, RejectReason>, OutOfTime> {
        let mut carved = Vec::from_iter(run.last_found.take());
        if run.id == 0 {
            self.runs += 1;
            run.id = self.runs;
            (run.order, run.tested) = self.orders.of(search, self.tuning.chunk, timer)?;
            let may_evict = search.pairs.round.policy.preemption.as_ref().is_some_and(|rules| rules.partitionable);
            run.tested_for_room = if may_evict { run.tested } else { run.order.len() };
            carved.extend(search.ledger.leftovers.keys().filter(|&&slot| search.may_see(slot)));
        }
        for slot in carved.into_iter().filter(|&slot| search.ledger.states[slot] == State::Carved) {
            timer.tick()?;
            run.carved.push((search.ranks(&search.job, &search.rest(slot), slot), Reverse(slot)));
        }

        while let Some(fit) = self.next(run, search, timer)? {
            match search.admit(&fit) {
                Ok(()) => {
                    run.last_found = Some(fit.slot);
                    return Ok(Ok(fit));
                }
                Err(RejectReason::ConcurrencyLimit(_)) => run.limited.push(fit),
                Err(reason) => run.note(reason),
            }
        }
        let limited = run.limited.iter().filter_map(|fit| search.admit(fit).err());
        Ok(Err(limited.chain(run.reason.clone()).max().unwrap_or(RejectReason::NoMatch)))
    }
}

impl<'a> Fast<'a> {
    /// The next slot that fits, by rank.
    fn next(&self, run: &mut Run, search: &Search<'_, 'a>, timer: &mut Timer) -> Result<Option<Fit>, OutOfTime> {
        let mut stretch = self.tuning.alone;
        while run.ahead.is_none() && run.tested < run.order.len() {
            self.test(run, stretch, search, timer)?;
            stretch *= 2;
        }
        let place = |fit: &Fit| (search.ranks(&search.job, &search.slot(fit.slot), fit.slot), Reverse(fit.slot));
        let rival = run.ahead.as_ref().filter(|_| !run.carved.is_empty()).map(place);
        while let Some(&(_, Reverse(slot))) = run.carved.peek().filter(|&&best| Some(best) > rival) {
            timer.tick()?;
            run.carved.pop();
            match search.fit(slot, || false) {
                Ok(fit) => return Ok(Some(fit)),
                Err(reason) => run.note(reason),
            }
        }
        if let Some(fit) = run.ahead.take() {
            return Ok(Some(fit));
        }
        while let Some(slot) = run.order.get(run.tested_for_room).map(|&slot| slot as usize) {
            timer.tick()?;
            run.tested_for_room += 1;
            if let Some(fit) = (search.ledger.states[slot] == State::Untouched).then(|| search.eviction(slot)).flatten()
            {
                return Ok(Some(fit));
            }
        }
        Ok(None)
    }

    /// Tests up to `count` more slots of the order, until one fits.
    fn test(&self, run: &mut Run, count: usize, search: &Search<'_, 'a>, timer: &mut Timer) -> Result<(), OutOfTime> {
        // One slot beyond the share settles the reason. After that, the price alone is enough to pass over the others.
        let is_settled = run.reason >= Some(RejectReason::Share);
        let is_worth_testing = |&slot: &usize| {
            let offered = &search.pairs.round.slots[slot];
            let has_price = is_settled && offered.holder.is_none() && offered.assets.is_none();
            search.ledger.states[slot] == State::Untouched
                && (!has_price || search.affords(slot, Kind::Unclaimed, offered.weight))
        };
        let order = run.order.clone();
        let start = run.tested;
        let stretch = &order[start..order.len().min(start + count)];

        let id = run.id;
        let uses_memo = order.len() >= self.tuning.least_for_memo;
        let test = |slots: &[u32], timer: &mut Timer| {
            let mut memo = self.memos[rayon::current_thread_index().unwrap_or(0) % self.memos.len()].lock();
            let mut reason = RejectReason::NoMatch;
            for (at, slot) in
                slots.iter().map(|&slot| slot as usize).enumerate().filter(|(_, slot)| is_worth_testing(slot))
            {
                timer.tick()?;
                let agree = || match uses_memo {
                    true => memo.agree(&Pair { search, run: id, slot }),
                    false => search.agree(&search.job, &search.slot(slot)),
                };
                match search.fit(slot, agree) {
                    Ok(fit) => return Ok((at + 1, Some(fit), reason)),
                    Err(refusal) => reason = reason.max(refusal),
                }
            }
            Ok((slots.len(), None, reason))
        };
        let results: Vec<_> = if stretch.len() <= self.tuning.alone {
            vec![test(stretch, timer)?]
        } else {
            let chunks = stretch.par_chunks(self.tuning.chunk);
            chunks
                .map(|slots| CpuActivity::Matching.count(|| test(slots, &mut timer.clone())))
                .collect::<Result<_, _>>()?
        };
        for (tested, fit, reason) in results {
            run.note(reason);
            (run.tested, run.ahead) = (run.tested + tested, fit);
            if run.ahead.is_some() {
                break;
            }
        }
        Ok(())
    }
}

impl Run {
    fn note(&mut self, reason: RejectReason) {
        self.reason = self.reason.take().max(Some(reason));
    }
}
