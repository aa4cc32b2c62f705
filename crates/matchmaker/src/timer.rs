//! The time limit on one submitter's turn, which keeps a costly expression from stalling everybody else.

use std::time::Duration;

pub(crate) struct TurnTimedOut;

/// A clone counts its own ticks, for use on another thread.
#[derive(Clone)]
pub(crate) struct TurnTimer<'a> {
    elapsed: &'a (dyn Fn() -> Duration + Sync),
    deadline: Duration,
    ticks: u32,
}

impl<'a> TurnTimer<'a> {
    pub(crate) fn new(elapsed: &'a (dyn Fn() -> Duration + Sync), deadline: Duration) -> Self {
        Self { elapsed, deadline, ticks: 0 }
    }

    /// Called before each slot is examined. Reading a clock costs as much as a short clause, so few calls do.
    pub(crate) fn tick(&mut self) -> Result<(), TurnTimedOut> {
        let is_due = self.ticks.is_multiple_of(16);
        self.ticks = self.ticks.wrapping_add(1);
        if is_due && (self.elapsed)() >= self.deadline { Err(TurnTimedOut) } else { Ok(()) }
    }
}
