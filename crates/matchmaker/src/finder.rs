//! Finding the best slot for one resource request.
//!
//! `fast` is the finder in use. It sorts the slots once (`rank_order`) and caches the verdicts of clauses
//! (`clause_cache`), both keyed by what an evaluation has read (`read_trace`). `plain` is the reference that tests
//! compare it with.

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

pub(crate) trait SlotFinder<'a> {
    /// What the finder remembers from one match of a request to the next. While it is in use, the job must look the
    /// same, the submitter limit may only shrink, and each slot that is found must be taken.
    type Cursor: Default;

    /// The best-ranked slot that matches and is within the limits. Failing that, the best partitionable slot in which
    /// preemption can make room.
    fn best(
        &mut self,
        cursor: &mut Self::Cursor,
        search: &SlotSearch<'_, 'a>,
        timer: &mut TurnTimer,
    ) -> Result<Result<SlotCandidate, RejectReason>, TurnTimedOut>;
}
