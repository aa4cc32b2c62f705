//! Evaluation against a deadline. One expression can be costly, so the elapsed time is checked before each.

use std::time::Duration;

use eyrie_classad::{Binding, EvalContext, EvalScope, Expr, Name};
use parking_lot::Mutex;

use crate::PoolView;

pub(crate) struct OutOfTime;

/// The result of a step that may run out of time.
pub(crate) type InTime<T> = Result<T, OutOfTime>;

pub(crate) struct TimedEvaluator<'a> {
    pub(crate) requirements: Name,
    now: i64,
    elapsed: &'a dyn Fn() -> Duration,
    deadline: Duration,
}

impl<'a> TimedEvaluator<'a> {
    /// An evaluator that stops once this `fraction` of the time limit has passed, which leaves the rest for later
    /// steps.
    pub(crate) fn until(pool: &PoolView<'a>, fraction: f64) -> Self {
        let deadline = pool.time_limit.mul_f64(fraction);
        Self { requirements: Name::new("Requirements"), now: pool.now, elapsed: pool.elapsed, deadline }
    }

    pub(crate) fn tick(&self) -> InTime<()> {
        if (self.elapsed)() < self.deadline { Ok(()) } else { Err(OutOfTime) }
    }

    /// A context with only `MY`.
    pub(crate) fn alone<'s>(&self, my: &'s dyn EvalScope) -> InTime<EvalContext<'s>> {
        self.tick()?;
        Ok(EvalContext::new(self.now).my(my))
    }

    /// A context with `MY` and `TARGET`.
    pub(crate) fn facing<'s>(&self, my: &'s dyn EvalScope, target: &'s dyn EvalScope) -> InTime<EvalContext<'s>> {
        Ok(self.alone(my)?.target(target))
    }

    /// Whether the `Requirements` of `my` hold for `target`.
    pub(crate) fn accepts(&self, my: &dyn EvalScope, target: &dyn EvalScope) -> InTime<bool> {
        Ok(self.facing(my, target)?.attribute(&self.requirements).is_true())
    }

    pub(crate) fn matches(&self, job: &dyn EvalScope, slot: &dyn EvalScope) -> InTime<bool> {
        Ok(self.accepts(job, slot)? && self.accepts(slot, job)?)
    }

    /// Whether a constraint, if there is one, is true for `ad`.
    pub(crate) fn admits(&self, constraint: Option<&Expr>, ad: &dyn EvalScope) -> InTime<bool> {
        constraint.map_or(Ok(true), |constraint| Ok(constraint.eval(&self.alone(ad)?).is_true()))
    }
}

/// Every item once, in an order of which any beginning is an even sample.
pub(crate) fn evenly_spread<T>(items: &[T]) -> impl Iterator<Item = &T> {
    let count = items.len();
    let is_coprime = |step: &usize| {
        let mut a = *step;
        let mut b = count;
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a == 1
    };
    // Multiples of the golden ratio fill an interval most evenly.
    let step = ((count as f64 * 0.618) as usize..).find(is_coprime).unwrap_or(1);
    (0..count).map(move |turn| &items[turn * step % count])
}

/// Notes every name that is looked up in an ad, found or not. An ad that agrees on those gives the same result.
pub(crate) struct TracedAd<'s> {
    scope: &'s dyn EvalScope,
    read: Mutex<Option<Vec<Name>>>,
}

impl<'s> TracedAd<'s> {
    const MAX_NAMES: usize = 64;

    pub(crate) fn new(scope: &'s dyn EvalScope) -> Self {
        Self { scope, read: Mutex::new(Some(Vec::new())) }
    }

    /// `None` if the ad was read as a whole, or nearly so.
    pub(crate) fn into_read(self) -> Option<Vec<Name>> {
        self.read.into_inner()
    }
}

impl EvalScope for TracedAd<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        let mut read = self.read.lock();
        match &mut *read {
            Some(names) if names.contains(name) => {}
            Some(names) if names.len() < Self::MAX_NAMES => names.push(name.clone()),
            _ => *read = None,
        }
        self.scope.lookup(name)
    }

    fn names(&self) -> Vec<Name> {
        *self.read.lock() = None;
        self.scope.names()
    }
}
