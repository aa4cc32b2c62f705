//! Notes what an evaluation reads. Ads that agree on those attributes give the same result, whatever the expression
//! does: it follows references, falls through to the other ad, and computes names.

use eyrie_classad::{Binding, EvalScope, Name};
use parking_lot::Mutex;

use crate::view::View;

const MOST_READS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Whose {
    Job,
    Slot,
}

/// Each name once, found or not, in the order of first reading.
pub(super) struct Trace(Mutex<Option<Vec<(Whose, Name)>>>);

pub(super) struct Traced<'t> {
    view: &'t View<'t>,
    whose: Whose,
    trace: &'t Trace,
}

impl Trace {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub(super) fn of<'t>(&'t self, whose: Whose, view: &'t View) -> Traced<'t> {
        Traced { view, whose, trace: self }
    }

    /// `None` if an ad was read as a whole, or nearly so.
    pub(super) fn into_reads(self) -> Option<Vec<(Whose, Name)>> {
        self.0.into_inner()
    }
}

impl EvalScope for Traced<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        let mut reads = self.trace.0.lock();
        match &mut *reads {
            Some(known) if known.iter().any(|(whose, read)| *whose == self.whose && read == name) => {}
            Some(known) if known.len() < MOST_READS => known.push((self.whose, name.clone())),
            _ => *reads = None,
        }
        self.view.binding(name)
    }

    fn names(&self) -> Vec<Name> {
        *self.trace.0.lock() = None;
        self.view.names()
    }
}
