//! The reference: it evaluates everything, every time. The fast finder must give the same answers.

use std::cmp::Reverse;

use super::Finder;
use crate::RejectReason;
use crate::ledger::State;
use crate::pair::{Fit, Search};
use crate::timer::{OutOfTime, Timer};

pub(crate) struct Plain;

impl<'a> Finder<'a> for Plain {
    type Run = ();

    fn best(
        &mut self,
        _: &mut (),
        search: &Search<'_, 'a>,
        _: &mut Timer,
    ) -> Result<Result<Fit, RejectReason>, OutOfTime> {
        let states = &search.ledger.states;
        let mut slots: Vec<_> =
            (0..states.len()).filter(|&slot| states[slot] != State::Closed && search.may_see(slot)).collect();
        slots.sort_by_key(|&slot| Reverse(search.ranks(&search.job, &search.rest(slot), slot)));

        let fits = slots.iter().map(|&slot| search.fit(slot, || search.agree(&search.job, &search.slot(slot))));
        let untouched = slots.iter().filter(|&&slot| states[slot] == State::Untouched);
        let evictions = untouched.filter_map(|&slot| search.eviction(slot)).map(Ok);
        let mut reason = RejectReason::NoMatch;
        for fit in fits.chain(evictions) {
            match fit.and_then(|fit| search.admit(&fit).map(|()| fit)) {
                Ok(fit) => return Ok(Ok(fit)),
                Err(refusal) => reason = reason.max(refusal),
            }
        }
        Ok(Err(reason))
    }
}
