//! Walks the slots from the best rank down, and stops at the first that fits.
//!
//! Ranking first means that most slots are never tested. Those that are mostly fail, and fail by the clause that
//! failed last time, so that one is tried before the whole of `Requirements`.

use eyrie_classad::Scope;
use foldhash::HashMap;

use super::clauses::Clauses;
use super::orders::Orders;
use super::{Finder, Search};
use crate::Reason;
use crate::overlay::Watched;
use crate::pair::Pairs;
use crate::timer::{OutOfTime, Timer};

pub(crate) struct Fast<'p, 'a> {
    pairs: &'p Pairs<'a>,
    orders: Orders<'a>,
    slots: Vec<Clauses<'a>>,
    requests: HashMap<(usize, usize), Progress<'a>>,
}

/// Where the last search for a request left off.
#[derive(Default)]
struct Progress<'a> {
    clauses: Clauses<'a>,
    order: u64,
    /// So many slots at the head of that order are taken or do not fit.
    passed: usize,
}

impl<'p, 'a> Fast<'p, 'a> {
    pub(crate) fn new(pairs: &'p Pairs<'a>) -> Self {
        let slots = pairs.slots.iter().map(|_| Clauses::default()).collect();
        Self { pairs, orders: Orders::default(), slots, requests: HashMap::default() }
    }
}

impl<'a> Finder<'a> for Fast<'_, 'a> {
    fn best(&mut self, search: &Search<'_, 'a>, timer: &mut Timer) -> Result<Result<usize, Reason>, OutOfTime> {
        let pairs = self.pairs;
        let order = self.orders.of(pairs, search, timer)?;
        let progress = self.requests.entry(search.request).or_default();
        if progress.order != order.id {
            (progress.order, progress.passed) = (order.id, 0);
        }
        let job = Watched::new(search.job, std::slice::from_ref(&pairs.usage));
        let mut fits = |index: usize| {
            let (slot, of_slot, of_job) = (&pairs.slots[index], &mut self.slots[index], &mut progress.clauses);
            let job: &dyn Scope = &job;
            !of_slot.refuse_again(pairs, slot, job)
                && !of_job.refuse_again(pairs, job, slot)
                && of_job.accept(pairs, search.job, job, slot)
                && of_slot.accept(pairs, slot, slot, job)
        };

        let (mut found, mut first_open) = (Err(Reason::NoMatch), None);
        for (at, &slot) in order.slots.iter().enumerate().skip(progress.passed) {
            let slot = slot as usize;
            if !search.free[slot] {
                continue;
            }
            let affordable = (search.affordable)(slot);
            // One slot beyond the share is enough to settle the reason.
            if !affordable && first_open.is_some() {
                continue;
            }
            timer.tick()?;
            if fits(slot) {
                first_open.get_or_insert(at);
                found = if affordable { Ok(slot) } else { Err(Reason::SubmitterLimit) };
                if affordable {
                    break;
                }
            }
        }
        // A refusal that looked at the submitter's usage may not stand after the next match.
        if !job.was_read() {
            progress.passed = first_open.unwrap_or(order.slots.len());
        }
        Ok(found)
    }
}
