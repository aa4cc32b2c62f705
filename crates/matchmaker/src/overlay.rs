//! Views of an ad: with the negotiator's additions, and with an eye on what is read.

use std::sync::atomic::{AtomicBool, Ordering};

use eyrie_classad::{Ad, Binding, Expr, Name, Scope};
use parking_lot::Mutex;

/// An ad, under the attributes that stock would write into it during a cycle.
pub(crate) struct Overlay<'a> {
    pub(crate) ad: &'a Ad,
    pub(crate) written: Vec<(Name, Binding<'a>)>,
}

impl<'a> Overlay<'a> {
    pub(crate) fn binding(&self, name: &Name) -> Option<Binding<'a>> {
        self.written(name).cloned().or_else(|| self.ad.lookup(name))
    }

    /// The attribute's expression, unless it is a plain value.
    pub(crate) fn expr(&self, name: &Name) -> Option<&'a Expr> {
        if let Binding::Expr(expr) = self.binding(name)? { Some(expr) } else { None }
    }

    /// Whether no expression can tell the two apart by this attribute.
    pub(crate) fn agrees_with(&self, other: &Self, name: &Name) -> bool {
        match (self.written(name), other.written(name)) {
            (None, None) => self.ad.get(name).map(|own| own.text()) == other.ad.get(name).map(|other| other.text()),
            (Some(Binding::Value(own)), Some(Binding::Value(other))) => own == other,
            _ => false,
        }
    }

    fn written(&self, name: &Name) -> Option<&Binding<'a>> {
        self.written.iter().find(|(written, _)| written == name).map(|(_, binding)| binding)
    }
}

impl Scope for Overlay<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.binding(name)
    }

    fn names(&self) -> Vec<Name> {
        let mut names = self.ad.names();
        names.extend(self.written.iter().map(|(name, _)| name).filter(|name| self.ad.get(name).is_none()).cloned());
        names
    }
}

/// Notices whether any of a few names is looked up.
pub(crate) struct Watched<'s> {
    scope: &'s dyn Scope,
    names: &'s [Name],
    seen: AtomicBool,
}

impl<'s> Watched<'s> {
    pub(crate) fn new(scope: &'s dyn Scope, names: &'s [Name]) -> Self {
        Self { scope, names, seen: AtomicBool::new(false) }
    }

    pub(crate) fn was_read(&self) -> bool {
        self.seen.load(Ordering::Relaxed)
    }
}

impl Scope for Watched<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        if self.names.contains(name) {
            self.seen.store(true, Ordering::Relaxed);
        }
        self.scope.lookup(name)
    }

    fn names(&self) -> Vec<Name> {
        self.scope.names()
    }
}

/// Notes every name that is looked up, found or not. An ad that agrees on those gives the same results.
pub(crate) struct Traced<'s> {
    scope: &'s dyn Scope,
    read: Mutex<Option<Vec<Name>>>,
}

impl<'s> Traced<'s> {
    const MOST_NAMES: usize = 64;

    pub(crate) fn new(scope: &'s dyn Scope) -> Self {
        Self { scope, read: Mutex::new(Some(Vec::new())) }
    }

    /// `None` if the ad was read as a whole, or nearly so.
    pub(crate) fn into_read(self) -> Option<Vec<Name>> {
        self.read.into_inner()
    }
}

impl Scope for Traced<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        let mut read = self.read.lock();
        match &mut *read {
            Some(names) if names.contains(name) => {}
            Some(names) if names.len() < Self::MOST_NAMES => names.push(name.clone()),
            _ => *read = None,
        }
        self.scope.lookup(name)
    }

    fn names(&self) -> Vec<Name> {
        *self.read.lock() = None;
        self.scope.names()
    }
}
