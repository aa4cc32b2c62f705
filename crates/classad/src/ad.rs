//! The ad: immutable, cheap to clone, and stored as its differences from a similar ad.
//!
//! The slots of a machine, the jobs of a cluster and the versions of one ad are nearly alike. So an ad has three parts:
//! a *base* table that it shares with such *relatives*, the values with which it overrides the base, and the attributes
//! that it adds to the base. Values stay in their wire text, so that a new version is compared, and a reply is written,
//! without parsing or printing.
//!
//! `lines` and `diff` read an ad from the wire, `builder` edits one, and `archive` saves many to a file. `name_list`,
//! `packed_values` and `interned_value` are the storage underneath.

mod archive;
mod builder;
mod command_line;
mod diff;
mod interned_value;
mod lines;
mod name_list;
mod packed_values;
mod projection;
mod secrets;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::fmt;
use std::hint::black_box;
use std::sync::Arc;

pub use archive::{ArchiveReader, ArchiveWriter};
pub use builder::AdBuilder;
pub use lines::{AdError, MAX_ATTRIBUTES, peek_line, split_line};
use name_list::NameList;
use packed_values::{PackedValues, StoredValue, ValueToPack};
pub use projection::AttributePicker;
pub use secrets::{Secrets, is_private};

use crate::{Binding, EvalContext, EvalScope, Expr, Name, Value};

/// A set of named expressions. It never holds a private attribute: those go to [`Secrets`].
#[derive(Clone)]
pub struct Ad(Arc<AdStorage>);

/// The attributes that similar ads share. A name and its value have the same position.
struct BaseTable {
    name_list: Arc<NameList>,
    values: PackedValues,
}

/// What an [`Ad`] points to: its base, and how it differs from that base.
struct AdStorage {
    base: Arc<BaseTable>,
    /// Which positions of the base this ad overrides.
    overridden: Box<[OverrideBits]>,
    /// The names that the base lacks.
    added: Arc<NameList>,
    /// The added values, then the overriding ones in the base's order.
    values: PackedValues,
}

/// Which of 32 consecutive positions of the base an ad overrides.
#[derive(Clone, Copy, Default)]
struct OverrideBits {
    bits: u32,
    /// The index in the ad's own values of the first override in this group. The others follow it.
    first: u32,
}

/// One attribute of an ad.
#[derive(Clone, Copy)]
pub struct Attribute<'a> {
    name: &'a Name,
    stored: StoredValue<'a>,
}

impl Ad {
    /// Starts an ad with no attributes.
    pub fn builder() -> AdBuilder {
        AdBuilder::default()
    }

    /// Starts a changed copy, which shares what stays the same.
    pub fn edit(&self) -> AdBuilder {
        AdBuilder::editing(self.clone())
    }

    /// Whether the ad differs so much from its base that [`Ad::rebased`] would make its edited copies much smaller.
    pub fn has_drifted(&self) -> bool {
        self.0.own_count() > diff::max_differences(self.0.base.name_list.names().len())
    }

    /// Copies the ad into a base of its own. Names are sorted, so that ads with the same names share their list.
    pub fn rebased(&self) -> Ad {
        let mut attributes: Vec<_> =
            self.iter().map(|attribute| (attribute.name.as_str(), ValueToPack::Stored(attribute.stored))).collect();
        attributes.sort_by_key(|&(name, _)| name);
        // The values were checked when this ad was made, so packing them again is not expected to fail.
        lines::standalone(attributes).unwrap_or_else(|_| self.clone())
    }

    /// Looks up an attribute, without regard to the case of its name.
    pub fn get(&self, name: &Name) -> Option<Attribute<'_>> {
        self.find(name.folded_hash(), |candidate| candidate == name)
    }

    /// As [`Ad::get`], but the attribute is spelt as it was asked for.
    pub fn get_spelt_as<'a>(&'a self, name: &'a Name) -> Option<Attribute<'a>> {
        self.get(name).map(|found| Attribute { name, ..found })
    }

    /// As [`Ad::get`], for a name that is not at hand as a [`Name`].
    pub fn attribute(&self, name: &str) -> Option<Attribute<'_>> {
        self.find(crate::name::folded_hash(name), |candidate| candidate.is(name))
    }

    /// Every attribute: those of the base in its order, then the added ones.
    pub fn iter(&self) -> impl Iterator<Item = Attribute<'_>> {
        let AdStorage { base, added, values, .. } = &*self.0;
        let from_base = base
            .name_list
            .names()
            .iter()
            .enumerate()
            .filter_map(|(position, name)| self.base_attribute(name, position));
        let own = added.names().iter().enumerate();
        from_base.chain(own.filter_map(|(position, name)| Some(Attribute { name, stored: values.get(position)? })))
    }

    /// The attributes that `other` lacks or has with another text. It is quick for an edited copy of `other`.
    pub fn differences_from(&self, other: &Ad) -> Vec<Attribute<'_>> {
        let AdStorage { base, overridden, added, values } = &*self.0;
        let differs = |own: &Attribute| other.get(own.name).is_none_or(|theirs| theirs.text() != own.text());
        if !Arc::ptr_eq(base, &other.0.base) || other.0.own_count() > 0 {
            return self.iter().filter(differs).collect();
        }
        let overridden_positions =
            (0..overridden.len() * 32).filter(|position| self.0.override_of(*position).is_some());
        let changed = overridden_positions
            .filter_map(|position| self.base_attribute(&base.name_list.names()[position], position))
            .filter(differs);
        let own = added.names().iter().enumerate();
        changed
            .chain(own.filter_map(|(position, name)| Some(Attribute { name, stored: values.get(position)? })))
            .collect()
    }

    /// Evaluates an attribute with no other ad, no clock and a small budget. Use an [`EvalContext`] where those matter.
    pub fn value(&self, name: &str) -> Value<'_> {
        match self.attribute(name).map(|attribute| (attribute.name, attribute.binding())) {
            None => Value::Undefined,
            Some((_, Binding::Value(value))) => value,
            Some((name, Binding::Expr(_))) => EvalContext::for_field().my(self).attribute(name),
        }
    }

    /// The [value](Ad::value) of an attribute, if that is a string.
    pub fn string(&self, name: &str) -> Option<Cow<'_, str>> {
        self.value(name).into_str()
    }

    /// The [value](Ad::value) of an attribute, converted as [`Value::as_int`] does.
    pub fn int(&self, name: &str) -> Option<i64> {
        self.value(name).as_int()
    }

    /// The [value](Ad::value) of an attribute, converted as [`Value::as_real`] does.
    pub fn real(&self, name: &str) -> Option<f64> {
        self.value(name).as_real()
    }

    /// The [value](Ad::value) of an attribute, converted as [`Value::as_bool`] does.
    pub fn boolean(&self, name: &str) -> Option<bool> {
        self.value(name).as_bool()
    }

    /// Whether both are clones of one ad, which is quicker to learn than whether they are equal.
    pub fn is(&self, other: &Ad) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Prefetches ads that are about to be read into the processor's cache. The reads overlap, so that many ads take
    /// little longer than one.
    pub fn prefetch<'a>(ads: impl Iterator<Item = &'a Ad> + Clone) {
        black_box(ads.clone().map(|ad| ad.0.overridden.len()).sum::<usize>());
        for AdStorage { base, overridden, values, .. } in ads.map(|ad| &*ad.0) {
            let override_bits = overridden.iter().step_by(8).fold(0, |all, word| all ^ word.bits);
            black_box((override_bits, Arc::as_ptr(&base.name_list)));
            values.prefetch();
        }
    }

    /// As [`Ad::warm`], for one ad of which every value is about to be read.
    pub fn prefetch_all_values(&self) {
        Self::prefetch([self].into_iter());
        self.0.base.values.prefetch();
        self.0.base.values.prefetch_interned();
    }

    fn find(&self, hash: u64, is_wanted: impl Fn(&Name) -> bool) -> Option<Attribute<'_>> {
        let AdStorage { base, added, values, .. } = &*self.0;
        if let Some((position, name)) = base.name_list.find(hash, &is_wanted) {
            return self.base_attribute(name, position);
        }
        let (position, name) = added.find(hash, &is_wanted)?;
        Some(Attribute { name, stored: values.get(position)? })
    }

    /// The attribute at a position of the base, with this ad's override applied. `None` if this ad removed it.
    #[inline(always)]
    fn base_attribute<'a>(&'a self, name: &'a Name, position: usize) -> Option<Attribute<'a>> {
        let (values, index) = self.0.locate(position);
        Some(Attribute { name, stored: values.get(index)? })
    }
}

impl AdStorage {
    /// How many values the ad stores itself: its added attributes and its overrides.
    fn own_count(&self) -> usize {
        self.added.names().len() + self.overridden.iter().map(|word| word.bits.count_ones() as usize).sum::<usize>()
    }

    /// The row that holds this ad's value for a position of the base, and the index in that row.
    #[inline(always)]
    fn locate(&self, position: usize) -> (&PackedValues, usize) {
        self.override_of(position).map_or((&self.base.values, position), |index| (&self.values, index))
    }

    /// The index among the ad's own values of its override for a position of the base, if it has one.
    #[inline(always)]
    fn override_of(&self, position: usize) -> Option<usize> {
        let OverrideBits { bits, first } = *self.overridden.get(position / 32)?;
        let bit = 1 << (position % 32);
        (bits & bit != 0).then(|| (first + (bits & (bit - 1)).count_ones()) as usize)
    }
}

impl<'a> Attribute<'a> {
    pub fn name(&self) -> &'a Name {
        self.name
    }

    /// The expression as it travels on the wire.
    pub fn text(&self) -> &'a str {
        self.stored.text()
    }

    /// The parsed expression, unless this is a plain scalar. Equal texts give the same address.
    pub fn expr(&self) -> Option<&'a Expr> {
        self.stored.parsed().map(|parsed| &parsed.expr)
    }

    /// The names that the expression may find in its own ad, each once.
    pub fn own_references(&self) -> &'a [Name] {
        self.stored.parsed().map_or(&[], |parsed| &parsed.own_references)
    }

    pub(crate) fn binding(&self) -> Binding<'a> {
        match self.expr() {
            Some(expr) => Binding::Expr(expr),
            None => Binding::Value(Value::literal(self.text()).unwrap_or(Value::Error)),
        }
    }
}

impl EvalScope for Ad {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.get(name).map(|attribute| attribute.binding())
    }

    fn names(&self) -> Vec<Name> {
        self.iter().map(|attribute| attribute.name.clone()).collect()
    }
}

impl Default for Ad {
    fn default() -> Self {
        Self::builder().build()
    }
}

/// The form of `condor_status -long`: one attribute a line.
impl fmt::Display for Ad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for attribute in self.iter() {
            writeln!(f, "{} = {}", attribute.name, attribute.text())?;
        }
        Ok(())
    }
}

impl fmt::Debug for Ad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().map(|attribute| (attribute.name, attribute.text()))).finish()
    }
}
