//! Finding the best slot for one request.

mod fast;
mod memo;
mod orders;
#[cfg(test)]
mod plain;
mod trace;

pub(crate) use fast::{Fast, Tuning};
#[cfg(test)]
pub(crate) use plain::Plain;

use crate::RejectReason;
use crate::pair::{Fit, Search};
use crate::timer::{OutOfTime, Timer};

pub(crate) trait Finder<'a> {
    /// What it remembers from one match of a request to the next. Meanwhile the job must look the same, the purse may
    /// only shrink, and each slot that is found must be taken.
    type Run: Default;

    /// The best-ranked slot that fits and is admitted. Failing that, the best in which room can be made.
    fn best(
        &mut self,
        run: &mut Self::Run,
        search: &Search<'_, 'a>,
        timer: &mut Timer,
    ) -> Result<Result<Fit, RejectReason>, OutOfTime>;
}
