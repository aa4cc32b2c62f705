//! Bounds the work and the stack depth of one evaluation, since any user can write an expression.

use std::cell::Cell;
use std::fmt;

use crate::limits;

/// What one evaluation may still use. Once a limit is reached the budget stays spent, and everything evaluates to
/// `error` at once.
pub(crate) struct EvalBudget {
    steps: Cell<usize>,
    depth: Cell<u32>,
}

impl EvalBudget {
    pub(super) fn new(steps: usize) -> Self {
        Self { steps: Cell::new(steps), depth: Cell::new(0) }
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.steps.get() == 0
    }

    /// Whether more than `steps` are left.
    pub(crate) fn has(&self, steps: usize) -> bool {
        self.steps.get() > steps
    }

    pub(crate) fn depth(&self) -> u32 {
        self.depth.get()
    }

    /// Takes `steps` from the budget, and says whether there were enough.
    pub(crate) fn spend(&self, steps: usize) -> bool {
        self.steps.set(self.steps.get().saturating_sub(steps));
        !self.is_spent()
    }

    pub(crate) fn spend_bytes(&self, bytes: usize) -> bool {
        self.spend(bytes / limits::BYTES_PER_STEP)
    }

    /// A writer that charges the budget for what is written to it, and keeps none of it.
    pub(crate) fn meter(&self) -> impl fmt::Write {
        BudgetMeter(self)
    }

    pub(crate) fn exhaust(&self) {
        self.steps.set(0);
    }

    /// Takes a step, and `levels` of the stack until the result is dropped.
    pub(crate) fn descend(&self, levels: u32) -> Option<DepthGuard<'_>> {
        let outer_depth = self.depth.get();
        if outer_depth + levels > limits::DEPTH {
            self.exhaust();
        }
        self.spend(1).then(|| {
            self.depth.set(outer_depth + levels);
            DepthGuard { budget: self, outer_depth }
        })
    }
}

struct BudgetMeter<'b>(&'b EvalBudget);

impl fmt::Write for BudgetMeter<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // The cost is rounded up, because most pieces are shorter than a step.
        if self.0.spend(text.len().div_ceil(limits::BYTES_PER_STEP)) { Ok(()) } else { Err(fmt::Error) }
    }
}

/// Gives back, when it is dropped, the stack depth that [`EvalBudget::descend`] took.
pub(crate) struct DepthGuard<'b> {
    budget: &'b EvalBudget,
    outer_depth: u32,
}

impl Drop for DepthGuard<'_> {
    fn drop(&mut self) {
        self.budget.depth.set(self.outer_depth);
    }
}
