//! Makes an ad from `Name = expression` lines, which is how ads travel on the wire.

use std::collections::HashSet;
use std::sync::Arc;

use super::name_list::NameList;
use super::packed_values::{PackedValues, ValueToPack};
use super::{Ad, AdStorage, BaseTable, OverrideBits, Secrets, is_private};
use crate::text_from_bytes;

/// The most attributes in one ad. A large slot ad has 2,000.
pub const MAX_ATTRIBUTES: usize = 50_000;
const MAX_NAME: usize = 1_000;

/// Why lines do not make an ad. It never quotes a value.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AdError {
    #[error("line {0} of the ad is not of the form `Name = expression`")]
    NotAnAttribute(usize),
    #[error("the value of {name} does not parse: {why}")]
    BadValue { name: String, why: String },
    #[error("the ad has {0} attributes, and the limit is {MAX_ATTRIBUTES}")]
    TooManyAttributes(usize),
}

impl Ad {
    /// Reads an ad, and sets its private attributes apart. If a name repeats, the last one wins.
    ///
    /// The ad shares storage with the first of `relatives` that resembles it; they never change the result.
    pub fn from_lines(lines: &[impl AsRef<[u8]>], relatives: &[&Ad]) -> Result<(Ad, Secrets), AdError> {
        if lines.len() > MAX_ATTRIBUTES {
            return Err(AdError::TooManyAttributes(lines.len()));
        }
        let mut tried = None;
        for relative in relatives {
            let base = Arc::as_ptr(&relative.0.base);
            if tried.replace(base) != Some(base)
                && let Some(parsed) = super::diff::read_against(relative, lines)?
            {
                return Ok(parsed);
            }
        }
        let lines: Vec<_> = lines.iter().map(|line| text_from_bytes(line.as_ref())).collect();
        let mut public = Vec::with_capacity(lines.len());
        let mut private = Vec::new();
        for (number, line) in lines.iter().enumerate() {
            let (name, text) = split_line(line).ok_or(AdError::NotAnAttribute(number + 1))?;
            if is_private(name) { private.push((name, text)) } else { public.push((name, ValueToPack::Text(text))) }
        }
        Ok((standalone(public)?, Secrets::checked(private)?))
    }
}

/// Finds the value's text in the first line that gives `name`, without reading the ad. It misses a line that is not
/// spelt and spaced as stock HTCondor writes it.
pub fn peek_line<'a>(lines: &[&'a [u8]], name: &str) -> Option<&'a str> {
    let mut likely = lines.iter().filter(|line| line.get(name.len()) == Some(&b' '));
    str::from_utf8(likely.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b" = "))?).ok()
}

/// Splits `Name = expression` into the name and the expression's text, both trimmed.
pub fn split_line(line: &str) -> Option<(&str, &str)> {
    let (name, text) = line.split_at(memchr::memchr(b'=', line.as_bytes())?);
    let name = name.trim_ascii();
    let is_name = (1..=MAX_NAME).contains(&name.len()) && name.bytes().fold(true, |ok, byte| ok & (byte >= b' '));
    is_name.then(|| (name, text[1..].trim_ascii()))
}

/// Makes an ad whose base holds all of `attributes`.
pub(super) fn standalone(mut attributes: Vec<(&str, ValueToPack)>) -> Result<Ad, AdError> {
    let name_list = name_list_of(&mut attributes);
    let values = PackedValues::pack(attributes.iter().map(|attribute| attribute.1))
        .map_err(|(index, why)| AdError::BadValue { name: attributes[index].0.into(), why: why.to_string() })?;
    assemble(Arc::new(BaseTable { name_list, values }), &[], Vec::new())
}

/// Makes an ad from a base and its differences from it. `overrides` must be in the order of their positions.
pub(super) fn assemble(
    base: Arc<BaseTable>,
    overrides: &[(usize, ValueToPack)],
    mut additions: Vec<(&str, ValueToPack)>,
) -> Result<Ad, AdError> {
    let added = name_list_of(&mut additions);
    assemble_with_names(base, overrides, added, additions.iter().map(|added| added.1))
}

/// As [`assemble`], for additions whose name list is at hand. There must be a value for each of its names.
pub(super) fn assemble_with_names<'a>(
    base: Arc<BaseTable>,
    overrides: &[(usize, ValueToPack<'a>)],
    added: Arc<NameList>,
    additions: impl Iterator<Item = ValueToPack<'a>>,
) -> Result<Ad, AdError> {
    let count = added.names().len();
    let mut overridden = vec![OverrideBits::default(); overrides.last().map_or(0, |last| last.0 / 32 + 1)];
    for (index, (position, _)) in overrides.iter().enumerate().rev() {
        let override_bits = &mut overridden[position / 32];
        override_bits.bits |= 1 << (position % 32);
        override_bits.first = (count + index) as u32;
    }
    let sources = additions.chain(overrides.iter().map(|changed| changed.1));
    let values = PackedValues::pack(sources).map_err(|(index, why)| {
        let overriding = || &base.name_list.names()[overrides[index - count].0];
        AdError::BadValue {
            name: added.names().get(index).unwrap_or_else(overriding).as_str().into(),
            why: why.to_string(),
        }
    })?;
    Ok(Ad(Arc::new(AdStorage { base, overridden: overridden.into(), added, values })))
}

/// The name list for `attributes`. If a name repeats, all but its last value are first dropped from them.
fn name_list_of(attributes: &mut Vec<(&str, ValueToPack)>) -> Arc<NameList> {
    loop {
        match NameList::of(attributes.iter().map(|attribute| attribute.0)) {
            Some(name_list) => return name_list,
            None => keep_last(attributes),
        }
    }
}

/// Drops all but the last attribute of each name, without regard to case.
pub(super) fn keep_last<T>(attributes: &mut Vec<(&str, T)>) {
    let mut seen = HashSet::new();
    attributes.reverse();
    attributes.retain(|(name, _)| seen.insert(name.to_ascii_lowercase()));
    attributes.reverse();
}
