//! Finding the best slot for one request.

mod clauses;
mod fast;
mod orders;
#[cfg(test)]
mod plain;

pub(crate) use fast::Fast;
#[cfg(test)]
pub(crate) use plain::Plain;

use crate::Reason;
use crate::overlay::Overlay;
use crate::timer::{OutOfTime, Timer};

pub(crate) trait Finder<'a> {
    /// The best-ranked slot that is free, is affordable, accepts the job and is accepted by it.
    fn best(&mut self, search: &Search<'_, 'a>, timer: &mut Timer) -> Result<Result<usize, Reason>, OutOfTime>;
}

pub(crate) struct Search<'s, 'a> {
    /// The submitter and its request, by index.
    pub(crate) request: (usize, usize),
    pub(crate) job: &'s Overlay<'a>,
    /// A slot that is taken stays taken for the rest of the round.
    pub(crate) free: &'s [bool],
    pub(crate) affordable: &'s dyn Fn(usize) -> bool,
}
