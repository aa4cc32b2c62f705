//! Records which attributes an evaluation reads. Ads that agree on those give the same result, even if the expression
//! follows references, falls through to the other ad, or computes names.

use eyrie_classad::{Binding, EvalScope, Name};
use parking_lot::Mutex;

use crate::ad_view::AdView;

const MAX_READS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum AdSide {
    Job,
    Slot,
}

/// The names that were looked up, found or not, each once and in the order of first reading.
pub(super) struct ReadTrace(Mutex<Option<Vec<(AdSide, Name)>>>);

/// An ad whose lookups are recorded.
pub(super) struct TracedView<'t> {
    view: &'t AdView<'t>,
    side: AdSide,
    trace: &'t ReadTrace,
}

impl ReadTrace {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub(super) fn of<'t>(&'t self, side: AdSide, view: &'t AdView) -> TracedView<'t> {
        TracedView { view, side, trace: self }
    }

    /// `None` if an ad was read as a whole, or nearly so.
    pub(super) fn into_reads(self) -> Option<Vec<(AdSide, Name)>> {
        self.0.into_inner()
    }
}

impl EvalScope for TracedView<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        let mut reads = self.trace.0.lock();
        match &mut *reads {
            Some(known) if known.iter().any(|(side, read)| *side == self.side && read == name) => {}
            Some(known) if known.len() < MAX_READS => known.push((self.side, name.clone())),
            _ => *reads = None,
        }
        self.view.binding(name)
    }

    fn names(&self) -> Vec<Name> {
        *self.trace.0.lock() = None;
        self.view.names()
    }
}
