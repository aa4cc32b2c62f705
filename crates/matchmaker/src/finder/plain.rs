//! The reference: it evaluates everything, every time. The fast finder must give the same answers.

use super::{Finder, Search};
use crate::Reason;
use crate::pair::Pairs;
use crate::timer::{OutOfTime, Timer};

pub(crate) struct Plain<'p, 'a>(pub(crate) &'p Pairs<'a>);

impl<'a> Finder<'a> for Plain<'_, 'a> {
    fn best(&mut self, search: &Search<'_, 'a>, _: &mut Timer) -> Result<Result<usize, Reason>, OutOfTime> {
        let (pairs, job) = (self.0, search.job);
        let fits = |&slot: &usize| pairs.accepts(job, &pairs.slots[slot]) && pairs.accepts(&pairs.slots[slot], job);
        let fitting: Vec<_> = (0..pairs.slots.len()).filter(|&slot| search.free[slot]).filter(fits).collect();
        let affordable = fitting.iter().copied().filter(|&slot| (search.affordable)(slot));
        let best = affordable.min_by(|&a, &b| pairs.ranks(job, a).best_first(&pairs.ranks(job, b)));
        Ok(best.ok_or(if fitting.is_empty() { Reason::NoMatch } else { Reason::SubmitterLimit }))
    }
}
