//! The open slots in order of rank, sorted once for all the requests that rank them alike.

use std::cmp::Reverse;
use std::sync::Arc;

use eyrie_classad::{EvalScope, Name};
use eyrie_meter::CpuActivity;
use rayon::prelude::*;

use super::read_trace::{AdSide, ReadTrace};
use crate::ad_view::AdView;
use crate::round_state::OfferState;
use crate::search::SlotSearch;
use crate::timer::{TurnTimedOut, TurnTimer};

/// How many orders are cached. Each costs four bytes for each slot.
const MAX_CACHED_ORDERS: usize = 128;

/// The cached orders, of which the one used last comes first.
#[derive(Default)]
pub(super) struct RankOrderCache<'a>(Vec<RankOrder<'a>>);

struct RankOrder<'a> {
    slots: Arc<[u32]>,
    /// How many slots at the front have been handed out.
    taken: usize,
    only_new: bool,
    /// The job for which the order was made.
    job: AdView<'a>,
    /// The attributes of that job that the ranks read, over all slots. `None` stands for all of them.
    read: Option<Vec<Name>>,
    /// The version of the usage figures, if the ranks read the usage of a slot's user.
    version: Option<u64>,
}

impl<'a> RankOrderCache<'a> {
    /// The order for this search, and where its untouched slots begin. More than `chunk` slots are ranked on all cores.
    pub(super) fn of(
        &mut self,
        search: &SlotSearch<'_, 'a>,
        chunk: usize,
        timer: &TurnTimer,
    ) -> Result<(Arc<[u32]>, usize), TurnTimedOut> {
        match self.0.iter().position(|order| order.serves(search)) {
            Some(at) => self.0[..=at].rotate_right(1),
            None => {
                self.0.truncate(MAX_CACHED_ORDERS - 1);
                self.0.insert(0, RankOrder::new(search, chunk, timer)?);
            }
        }
        let order = &mut self.0[0];
        let is_taken = |slot: &&u32| search.state.slot_states[**slot as usize] != OfferState::Untouched;
        order.taken += order.slots[order.taken..].iter().take_while(is_taken).count();
        Ok((order.slots.clone(), order.taken))
    }
}

impl<'a> RankOrder<'a> {
    fn new(search: &SlotSearch<'_, 'a>, chunk: usize, timer: &TurnTimer) -> Result<Self, TurnTimedOut> {
        let states = &search.state.slot_states;
        let offered = &search.constants.round.slots;
        let open: Vec<_> =
            (0..states.len()).filter(|&slot| states[slot] == OfferState::Untouched && search.may_see(slot)).collect();
        let rank = |slots: &[usize]| {
            let trace = ReadTrace::new();
            let mut timer = timer.clone();
            let job = trace.of(AdSide::Job, &search.job);
            let rank = |&index: &usize| {
                let slot = search.slot(index);
                // Only a claimed slot has attributes that change.
                let traced = offered[index].holder.map(|_| trace.of(AdSide::Slot, &slot));
                let slot = traced.as_ref().map_or(&slot as &dyn EvalScope, |traced| traced);
                timer.tick()?;
                Ok((Reverse(search.ranks(&job, slot, index)), index as u32))
            };
            let ranked: Vec<_> = slots.iter().map(rank).collect::<Result<_, _>>()?;
            Ok((ranked, trace.into_reads()))
        };
        let chunks: Vec<_> = if open.len() <= chunk {
            vec![rank(&open)?]
        } else {
            open.par_chunks(chunk).map(|slots| CpuActivity::Matching.count(|| rank(slots))).collect::<Result<_, _>>()?
        };

        let mut ranked = Vec::with_capacity(open.len());
        let mut read = Some(Vec::new());
        let mut is_live = false;
        for (ranks, reads) in chunks {
            ranked.extend(ranks);
            if reads.is_none() {
                read = None;
            }
            for (side, name) in reads.into_iter().flatten() {
                match (side, &mut read) {
                    (AdSide::Slot, _) => is_live |= search.constants.slot_attributes.is_live(&name),
                    (AdSide::Job, Some(read)) if !read.contains(&name) => read.push(name),
                    _ => {}
                }
            }
        }
        ranked.sort_unstable();
        Ok(Self {
            slots: ranked.into_iter().map(|(_, slot)| slot).collect(),
            taken: 0,
            only_new: search.only_new,
            job: search.job,
            read,
            version: is_live.then_some(search.state.published.version),
        })
    }

    /// Whether the job of `search` would rank the slots just as the job of this order did.
    fn serves(&self, search: &SlotSearch<'_, 'a>) -> bool {
        let agree = |name| self.job.key(name).0 == search.job.key(name).0;
        self.only_new == search.only_new
            && self.version.is_none_or(|version| version == search.state.published.version)
            && self.read.as_ref().is_some_and(|read| read.iter().all(agree))
    }
}
