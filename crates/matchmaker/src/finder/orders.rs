//! The free slots in order of rank, sorted once for all the requests that rank them alike.

use eyrie_classad::Name;

use super::Search;
use crate::overlay::{Overlay, Traced};
use crate::pair::Pairs;
use crate::timer::{OutOfTime, Timer};

/// Each costs four bytes a free slot.
const MOST_KEPT: usize = 128;

#[derive(Default)]
pub(super) struct Orders<'a> {
    /// The one used last comes first.
    kept: Vec<Order<'a>>,
    made: u64,
}

pub(super) struct Order<'a> {
    pub(super) id: u64,
    pub(super) slots: Vec<u32>,
    request: (usize, usize),
    job: Overlay<'a>,
    /// What the three ranks looked up in that job, over all slots. `None` stands for everything.
    read: Option<Vec<Name>>,
}

impl<'a> Orders<'a> {
    pub(super) fn of(
        &mut self,
        pairs: &Pairs<'a>,
        search: &Search<'_, 'a>,
        timer: &mut Timer,
    ) -> Result<&Order<'a>, OutOfTime> {
        match self.kept.iter().position(|order| order.serves(pairs, search)) {
            Some(at) => self.kept[..=at].rotate_right(1),
            None => {
                self.made += 1;
                self.kept.truncate(MOST_KEPT - 1);
                self.kept.insert(0, Order::new(self.made, pairs, search, timer)?);
            }
        }
        Ok(&self.kept[0])
    }
}

impl<'a> Order<'a> {
    fn new(id: u64, pairs: &Pairs<'a>, search: &Search<'_, 'a>, timer: &mut Timer) -> Result<Self, OutOfTime> {
        let traced = Traced::new(search.job);
        let mut ranked = Vec::new();
        for slot in (0..search.free.len()).filter(|&slot| search.free[slot]) {
            timer.tick()?;
            ranked.push((pairs.ranks(&traced, slot), slot as u32));
        }
        ranked.sort_by(|a, b| a.0.best_first(&b.0));
        let slots = ranked.iter().map(|(_, slot)| *slot).collect();
        let job = Overlay { ad: search.job.ad, written: search.job.written.clone() };
        Ok(Self { id, slots, request: search.request, job, read: traced.into_read() })
    }

    fn serves(&self, pairs: &Pairs, search: &Search<'_, 'a>) -> bool {
        let agree = |name| self.job.agrees_with(search.job, name);
        match &self.read {
            Some(read) => read.iter().all(agree),
            None => self.request == search.request && agree(&pairs.usage),
        }
    }
}
