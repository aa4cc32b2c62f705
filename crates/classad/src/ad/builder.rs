//! Making an ad, or a changed copy of one, from values.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::sync::Arc;

use super::lines::{assemble, assemble_with_names, keep_last, standalone};
use super::packed_values::{StoredValue, ValueToPack};
use super::{Ad, AdError, AdStorage, Attribute, MAX_ATTRIBUTES, is_private};
use crate::{Expr, Value};

/// Collects changes, and makes an [`Ad`] of them.
///
/// Changes apply in order. Private attributes are left out: see [`Secrets`](super::Secrets).
#[derive(Clone, Default)]
pub struct AdBuilder {
    /// The ad that is being edited, or `None` for a new one.
    original: Option<Ad>,
    text: String,
    /// Each name, and its value unless it is removed, as pieces of `text`.
    changes: Vec<(Range<usize>, Option<Range<usize>>)>,
}

impl AdBuilder {
    pub(super) fn editing(original: Ad) -> Self {
        Self { original: Some(original), text: String::with_capacity(256), changes: Vec::with_capacity(8) }
    }

    /// Sets `name` to a literal value. A string is quoted, not parsed.
    pub fn set<'v>(&mut self, name: &str, value: impl Into<Value<'v>>) -> &mut Self {
        self.change(name, Some(&value.into()))
    }

    /// Sets `name` to an unevaluated expression.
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
        for attribute in other.iter() {
            self.copy(attribute.name().as_str(), attribute);
        }
        self
    }

    pub fn remove(&mut self, name: &str) -> &mut Self {
        self.change(name, None)
    }

    /// Makes the ad. A value that has no wire form (a string with a NUL in it, say) becomes `error`. New attributes
    /// past [`MAX_ATTRIBUTES`] are left out.
    pub fn build(&self) -> Ad {
        let piece = |range: &Range<usize>| &self.text[range.clone()];
        let source =
            |value: &Option<_>| value.as_ref().map_or(ValueToPack::Removed, |value| ValueToPack::Text(piece(value)));
        let mut changes: Vec<_> = self.changes.iter().map(|(name, value)| (piece(name), source(value))).collect();
        loop {
            let built = match &self.original {
                Some(original) if let Some(ad) = fill_reserved(original, &changes) => Ok(ad),
                Some(original) => apply(original, &changes),
                None => standalone(without_removed(changes.clone())),
            };
            match built {
                Ok(ad) => return ad,
                // Only a value that does not parse can fail the build, so the second attempt succeeds.
                Err(_) => {
                    for (_, value) in &mut changes {
                        replace_invalid_with_error(value);
                    }
                }
            }
        }
    }

    fn change(&mut self, name: &str, value: Option<&dyn Display>) -> &mut Self {
        if !is_private(name) {
            let start = self.text.len();
            self.text.push_str(name);
            let middle = self.text.len();
            let value = match value {
                Some(value) if write!(self.text, "{value}").is_ok() => Some(middle..self.text.len()),
                _ => None,
            };
            self.changes.push((start..middle, value));
        }
        self
    }
}

fn replace_invalid_with_error(source: &mut ValueToPack) {
    if matches!(source, ValueToPack::Text(text) if super::interned_value::check_syntax(text).is_err()) {
        *source = ValueToPack::Stored(StoredValue::Inline("error"));
    }
}

/// The fast path, for when each change sets a name that the ad has reserved: one that it lists with no value. The
/// collector takes this path when it sets attributes such as `LastHeardFrom` in each update.
fn fill_reserved(original: &Ad, changes: &[(&str, ValueToPack)]) -> Option<Ad> {
    let AdStorage { base, overridden, added, values } = &*original.0;
    let reserved = |&(name, source)| {
        let (index, _) = added.position(name)?;
        values.get(index).is_none().then_some((index, source))
    };
    let values =
        values.with_filled(original.0.own_count(), &changes.iter().map(reserved).collect::<Option<Vec<_>>>()?)?;
    Some(Ad(Arc::new(AdStorage { base: base.clone(), overridden: overridden.clone(), added: added.clone(), values })))
}

/// Makes an ad with the base of `original`, whose overrides and additions are those of `original` plus `changes`.
fn apply(original: &Ad, changes: &[(&str, ValueToPack)]) -> Result<Ad, AdError> {
    let old = &*original.0;
    let kept = |index| old.values.get(index).map_or(ValueToPack::Removed, ValueToPack::Stored);
    let mut additions = Vec::with_capacity(old.added.names().len() + changes.len());
    additions.extend(old.added.names().iter().enumerate().map(|(index, name)| (name.as_str(), kept(index))));
    let mut overrides = Vec::with_capacity(128);
    for (word, override_bits) in old.overridden.iter().enumerate() {
        let mut bits = override_bits.bits;
        let mut index = override_bits.first as usize;
        while bits != 0 {
            overrides.push((word * 32 + bits.trailing_zeros() as usize, kept(index)));
            bits &= bits - 1;
            index += 1;
        }
    }
    let inherited = overrides.len();
    for &(name, source) in changes {
        if let Some((index, _)) = old.added.position(name) {
            additions[index].1 = source;
        } else if let Some((position, _)) = old.base.name_list.position(name) {
            overrides.push((position, source));
        } else if !source.is_removed() || may_have(&additions[old.added.names().len()..], name) {
            additions.push((name, source));
        }
    }
    if overrides.len() > inherited {
        // The sort is stable, so reversing first puts the latest change of each position in front.
        overrides.reverse();
        overrides.sort_by_key(|change| change.0);
        overrides.dedup_by_key(|change| change.0);
    }
    if additions.len() == old.added.names().len() && !additions.iter().any(|(_, source)| source.is_removed()) {
        return assemble_with_names(
            old.base.clone(),
            &overrides,
            old.added.clone(),
            additions.iter().map(|added| added.1),
        );
    }
    let mut additions = without_removed(additions);
    additions.truncate(MAX_ATTRIBUTES - old.base.name_list.names().len());
    let ad = assemble(old.base.clone(), &overrides, additions)?;
    ad.0.added.keep();
    Ok(ad)
}

/// Whether `attributes` may hold `name`. A long list is not searched: a removal that is kept needlessly costs only one
/// pass over it.
fn may_have(attributes: &[(&str, ValueToPack)], name: &str) -> bool {
    attributes.len() > 32 || attributes.iter().any(|(other, _)| other.eq_ignore_ascii_case(name))
}

/// Applies the removals among `attributes`, and cuts the rest to [`MAX_ATTRIBUTES`].
fn without_removed<'a>(mut attributes: Vec<(&'a str, ValueToPack<'a>)>) -> Vec<(&'a str, ValueToPack<'a>)> {
    if attributes.len() > MAX_ATTRIBUTES || attributes.iter().any(|(_, source)| source.is_removed()) {
        keep_last(&mut attributes);
        attributes.retain(|(_, source)| !source.is_removed());
        attributes.truncate(MAX_ATTRIBUTES);
    }
    attributes
}
