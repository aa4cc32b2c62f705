//! Finding the best slot for one request.

mod clause_cache;
mod fast;
#[cfg(test)]
mod plain;
mod rank_order;
mod read_trace;

pub(crate) use fast::{FastFinder, FinderTuning};
#[cfg(test)]
pub(crate) use plain::PlainFinder;

use crate::RejectReason;
use crate::search::{SlotCandidate, SlotSearch};
use crate::timer::{TurnTimedOut, TurnTimer};

pub(crate) trait Finder<'a> {
    /// What it remembers from one match of a request to the next. Meanwhile the job must look the same, the purse may
    /// only shrink, and each slot that is found must be taken.
    type Cursor: Default;

    /// The best-ranked slot that fits and is admitted. Failing that, the best in which room can be made.
    fn best(
        &mut self,
        cursor: &mut Self::Cursor,
        search: &SlotSearch<'_, 'a>,
        timer: &mut TurnTimer,
    ) -> Result<Result<SlotCandidate, RejectReason>, TurnTimedOut>;
}
