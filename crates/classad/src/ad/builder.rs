//! Making an ad, or a changed copy of one, from values.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::sync::Arc;

use super::cells::{Cell, Source};
use super::lines::{assemble, assemble_as, keep_last, standalone};
use super::{Ad, AdError, Attribute, MAX_ATTRIBUTES, Patched, is_private};
use crate::{Expr, Value};

/// Changes apply in order. Private names are left out: see [`Secrets`](super::Secrets).
#[derive(Clone, Default)]
pub struct AdBuilder {
    original: Option<Ad>,
    text: String,
    /// Each name, and its value unless it is removed, as pieces of `text`.
    changes: Vec<(Range<usize>, Option<Range<usize>>)>,
}

impl AdBuilder {
    pub(super) fn over(original: Ad) -> Self {
        Self { original: Some(original), text: String::with_capacity(256), changes: Vec::with_capacity(8) }
    }

    pub fn set<'v>(&mut self, name: &str, value: impl Into<Value<'v>>) -> &mut Self {
        self.change(name, Some(&value.into()))
    }

    pub fn set_expr(&mut self, name: &str, expr: &Expr) -> &mut Self {
        self.change(name, Some(expr))
    }

    /// Sets `name` to an expression in wire syntax. One that does not parse becomes `error`.
    pub fn set_text(&mut self, name: &str, text: &str) -> &mut Self {
        self.change(name, Some(&text))
    }

    /// Sets `name` to the unevaluated expression of an attribute, which may be another ad's.
    pub fn copy(&mut self, name: &str, from: Attribute) -> &mut Self {
        self.change(name, Some(&from.text()))
    }

    /// Sets every attribute that `other` has.
    pub fn merge(&mut self, other: &Ad) -> &mut Self {
        other.iter().fold(self, |builder, attribute| builder.copy(attribute.name().as_str(), attribute))
    }

    pub fn remove(&mut self, name: &str) -> &mut Self {
        self.change(name, None)
    }

    /// A value that has no wire form (a string with a NUL in it, say) becomes `error`.
    /// New attributes past [`MAX_ATTRIBUTES`] are left out.
    pub fn build(&self) -> Ad {
        let piece = |range: &Range<usize>| &self.text[range.clone()];
        let source = |value: &Option<_>| value.as_ref().map_or(Source::Removed, |value| Source::Text(piece(value)));
        let mut changes: Vec<_> = self.changes.iter().map(|(name, value)| (piece(name), source(value))).collect();
        loop {
            let made = match &self.original {
                Some(original) if let Some(ad) = fill_gaps(original, &changes) => Ok(ad),
                Some(original) => apply(original, &changes),
                None => standalone(present(changes.clone())),
            };
            match made {
                Ok(ad) => return ad,
                Err(_) => changes.iter_mut().for_each(|change| defuse(&mut change.1)),
            }
        }
    }

    fn change(&mut self, name: &str, value: Option<&dyn Display>) -> &mut Self {
        if !is_private(name) {
            let start = self.text.len();
            self.text.push_str(name);
            let middle = self.text.len();
            let value = value.and_then(|value| write!(self.text, "{value}").ok()).map(|()| middle..self.text.len());
            self.changes.push((start..middle, value));
        }
        self
    }
}

fn defuse(source: &mut Source) {
    if matches!(source, Source::Text(text) if super::shared::check(text).is_err()) {
        *source = Source::Cell(Cell::Inline("error"));
    }
}

/// The quick way, for when each change sets a name that the ad has kept a place for, as a collector's stamps do.
fn fill_gaps(original: &Ad, changes: &[(&str, Source)]) -> Option<Ad> {
    let Patched { base, overridden, added, cells } = &*original.0;
    let gap = |&(name, source)| Some((added.position(name).filter(|at| cells.get(at.0).is_none())?.0, source));
    let cells = cells.filled(original.0.count(), &changes.iter().map(gap).collect::<Option<Vec<_>>>()?)?;
    Some(Ad(Arc::new(Patched { base: base.clone(), overridden: overridden.clone(), added: added.clone(), cells })))
}

fn apply(original: &Ad, changes: &[(&str, Source)]) -> Result<Ad, AdError> {
    let old = &*original.0;
    let kept = |index| old.cells.get(index).map_or(Source::Removed, Source::Cell);
    let mut additions = Vec::with_capacity(old.added.names().len() + changes.len());
    additions.extend(old.added.names().iter().enumerate().map(|(index, name)| (name.as_str(), kept(index))));
    let mut overrides = Vec::with_capacity(128);
    for (word, marks) in old.overridden.iter().enumerate() {
        let mut bits = marks.bits;
        let mut index = marks.first as usize;
        while bits != 0 {
            overrides.push((word * 32 + bits.trailing_zeros() as usize, kept(index)));
            (bits, index) = (bits & (bits - 1), index + 1);
        }
    }
    let already = overrides.len();
    for &(name, source) in changes {
        if let Some((index, _)) = old.added.position(name) {
            additions[index].1 = source;
        } else if let Some((position, _)) = old.base.shape.position(name) {
            overrides.push((position, source));
        } else if !matches!(source, Source::Removed) || may_have(&additions[old.added.names().len()..], name) {
            additions.push((name, source));
        }
    }
    if overrides.len() > already {
        // The sort is stable, so reversing first puts the latest change of each position in front.
        overrides.reverse();
        overrides.sort_by_key(|change| change.0);
        overrides.dedup_by_key(|change| change.0);
    }
    if additions.len() == old.added.names().len() && !additions.iter().any(|(_, it)| matches!(it, Source::Removed)) {
        return assemble_as(old.base.clone(), &overrides, old.added.clone(), additions.iter().map(|added| added.1));
    }
    let mut additions = present(additions);
    additions.truncate(MAX_ATTRIBUTES - old.base.shape.names().len());
    assemble(old.base.clone(), &overrides, additions).inspect(|ad| ad.0.added.keep())
}

/// Many are not searched. A removal that is kept needlessly only costs a pass over them all.
fn may_have(attributes: &[(&str, Source)], name: &str) -> bool {
    attributes.len() > 32 || attributes.iter().any(|(other, _)| other.eq_ignore_ascii_case(name))
}

/// What is left once removals have taken effect.
fn present<'a>(mut attributes: Vec<(&'a str, Source<'a>)>) -> Vec<(&'a str, Source<'a>)> {
    if attributes.len() > MAX_ATTRIBUTES || attributes.iter().any(|(_, source)| matches!(source, Source::Removed)) {
        keep_last(&mut attributes);
        attributes.retain(|(_, source)| !matches!(source, Source::Removed));
        attributes.truncate(MAX_ATTRIBUTES);
    }
    attributes
}
