//! The open slots in order of rank, sorted once for all the requests that rank them alike.

use std::cmp::Reverse;
use std::sync::Arc;

use eyrie_classad::{EvalScope, Name};
use eyrie_meter::CpuActivity;
use rayon::prelude::*;

use super::trace::{Trace, Whose};
use crate::ledger::State;
use crate::pair::Search;
use crate::timer::{OutOfTime, Timer};
use crate::view::View;

/// Each costs four bytes a slot.
const MOST_KEPT: usize = 128;

/// The one used last comes first.
#[derive(Default)]
pub(super) struct Orders<'a>(Vec<Order<'a>>);

struct Order<'a> {
    slots: Arc<[u32]>,
    /// So many at the front have been taken.
    gone: usize,
    only_new: bool,
    job: View<'a>,
    /// What the ranks read of that job, over all slots. `None` stands for everything.
    read: Option<Vec<Name>>,
    /// The edition of the usages, if the ranks may have read a holder's.
    edition: Option<u64>,
}

impl<'a> Orders<'a> {
    /// The order, and where its untouched slots begin. Over `chunk` slots are ranked on all cores.
    pub(super) fn of(
        &mut self,
        search: &Search<'_, 'a>,
        chunk: usize,
        timer: &Timer,
    ) -> Result<(Arc<[u32]>, usize), OutOfTime> {
        match self.0.iter().position(|order| order.serves(search)) {
            Some(at) => self.0[..=at].rotate_right(1),
            None => {
                self.0.truncate(MOST_KEPT - 1);
                self.0.insert(0, Order::new(search, chunk, timer)?);
            }
        }
        let order = &mut self.0[0];
        let is_gone = |slot: &&u32| search.ledger.states[**slot as usize] != State::Untouched;
        order.gone += order.slots[order.gone..].iter().take_while(is_gone).count();
        Ok((order.slots.clone(), order.gone))
    }
}

impl<'a> Order<'a> {
    fn new(search: &Search<'_, 'a>, chunk: usize, timer: &Timer) -> Result<Self, OutOfTime> {
        let states = &search.ledger.states;
        let offered = &search.pairs.round.slots;
        let open: Vec<_> =
            (0..states.len()).filter(|&slot| states[slot] == State::Untouched && search.may_see(slot)).collect();
        let rank = |slots: &[usize]| {
            let trace = Trace::new();
            let mut timer = timer.clone();
            let job = trace.of(Whose::Job, &search.job);
            let rank = |&index: &usize| {
                let slot = search.slot(index);
                // Only a claimed slot has attributes that change.
                let traced = offered[index].holder.map(|_| trace.of(Whose::Slot, &slot));
                let slot = traced.as_ref().map_or(&slot as &dyn EvalScope, |traced| traced);
                timer.tick().map(|()| (Reverse(search.ranks(&job, slot, index)), index as u32))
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
            read = read.filter(|_| reads.is_some());
            for (whose, name) in reads.into_iter().flatten() {
                match (whose, &mut read) {
                    (Whose::Slot, _) => is_live |= search.pairs.slot_fields.is_live(&name),
                    (Whose::Job, Some(read)) if !read.contains(&name) => read.push(name),
                    _ => {}
                }
            }
        }
        ranked.sort_unstable();
        Ok(Self {
            slots: ranked.into_iter().map(|(_, slot)| slot).collect(),
            gone: 0,
            only_new: search.only_new,
            job: search.job,
            read,
            edition: is_live.then_some(search.ledger.shown.edition),
        })
    }

    fn serves(&self, search: &Search<'_, 'a>) -> bool {
        let agree = |name| self.job.key(name).0 == search.job.key(name).0;
        self.only_new == search.only_new
            && self.edition.is_none_or(|edition| edition == search.ledger.shown.edition)
            && self.read.as_ref().is_some_and(|read| read.iter().all(agree))
    }
}
