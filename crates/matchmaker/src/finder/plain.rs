//! The reference finder, which evaluates everything every time. Tests check that the fast finder gives the same
//! answers.

use std::cmp::Reverse;

use super::SlotFinder;
use crate::RejectReason;
use crate::round_state::OfferState;
use crate::search::{SlotCandidate, SlotSearch};
use crate::timer::{TurnTimedOut, TurnTimer};

pub(crate) struct PlainFinder;

impl<'a> SlotFinder<'a> for PlainFinder {
    type Cursor = ();

    fn best(
        &mut self,
        _: &mut (),
        search: &SlotSearch<'_, 'a>,
        _: &mut TurnTimer,
    ) -> Result<Result<SlotCandidate, RejectReason>, TurnTimedOut> {
        let states = &search.state.slot_states;
        let mut slots: Vec<_> =
            (0..states.len()).filter(|&slot| states[slot] != OfferState::Closed && search.may_see(slot)).collect();
        slots.sort_by_key(|&slot| Reverse(search.ranks(&search.job, &search.remainder(slot), slot)));

        let candidates = slots
            .iter()
            .map(|&slot| search.candidate(slot, || search.requirements_match(&search.job, &search.slot(slot))));
        let untouched = slots.iter().filter(|&&slot| states[slot] == OfferState::Untouched);
        let evictions = untouched.filter_map(|&slot| search.preempt_dynamic_slots(slot)).map(Ok);
        let mut reason = RejectReason::NoMatch;
        for candidate in candidates.chain(evictions) {
            match candidate.and_then(|candidate| search.check_limits(&candidate).map(|()| candidate)) {
                Ok(candidate) => return Ok(Ok(candidate)),
                Err(refusal) => reason = reason.max(refusal),
            }
        }
        Ok(Err(reason))
    }
}
