//! Reading lines as their differences from a relative, without hashing or parsing those that are the same.

use super::cells::Source;
use super::lines::{assemble, assemble_as};
use super::{Ad, AdError, Patched, Secrets, is_private, split_line};
use crate::Name;

const MISSING: u16 = u16::MAX;
const SAME: u16 = u16::MAX - 1;
/// Lets the smallest ads be shared too, though their private lines are no part of them.
const LEEWAY: usize = 4;

/// `None` if the lines are too unlike the relative's base for sharing to pay.
pub(super) fn over(relative: &Ad, lines: &[impl AsRef<[u8]>]) -> Result<Option<(Ad, Secrets)>, AdError> {
    let Patched { base, added, .. } = &*relative.0;
    let (names, extras) = (base.shape.names(), added.names());
    let allowed = lines.len() / 4 + LEEWAY;
    if names.len().abs_diff(lines.len()) > allowed {
        return Ok(None);
    }
    // For each name of the base, and then each that the relative adds: MISSING, SAME, or an index into `changed`.
    let mut fates = vec![MISSING; names.len() + extras.len()];
    let (mut changed, mut new, mut private) = (Vec::with_capacity(allowed + 1), Vec::new(), Vec::new());
    let is_same = |position, text: &[u8]| base.cells.get(position).is_some_and(|cell| cell.text().as_bytes() == text);
    // A daemon sends its attributes in the same order each time.
    let (mut next, mut next_extra) = (0, 0);
    for (number, line) in lines.iter().map(AsRef::as_ref).enumerate() {
        let in_order = value_in(line, names.get(next));
        if in_order.is_some_and(|text| is_same(next, text)) {
            fates[next] = SAME;
            next += 1;
            continue;
        }
        if changed.len() + new.len() > allowed {
            return Ok(None);
        }
        let expected = match in_order {
            Some(text) => Some((next, text)),
            None => value_in(line, extras.get(next_extra)).map(|text| (names.len() + next_extra, text)),
        };
        let Ok(piece) = str::from_utf8(expected.map_or(line, |(_, text)| text)) else { return Ok(None) };
        let (position, text) = match expected {
            Some((position, _)) => (position, piece.trim_ascii()),
            None => {
                let (name, text) = split_line(piece).ok_or(AdError::NotAnAttribute(number + 1))?;
                let extra = || added.position(name).map(|(index, known)| (names.len() + index, known));
                match base.shape.position(name).or_else(extra) {
                    Some((position, known)) if known.as_str() == name => (position, text),
                    Some(_) => return Ok(None),
                    None if is_private(name) => {
                        private.push((name, text));
                        continue;
                    }
                    None => {
                        new.push((name, Source::Text(text)));
                        continue;
                    }
                }
            }
        };
        match position.checked_sub(names.len()) {
            Some(index) => next_extra = index + 1,
            None => next = position + 1,
        }
        fates[position] = if expected.is_none() && position < names.len() && is_same(position, text.as_bytes()) {
            SAME
        } else {
            changed.push(text);
            (changed.len() - 1) as u16
        };
    }

    // What the relative has already checked or interned need not be again.
    let source = |fate: u16, old: Option<usize>| {
        let Some(&text) = changed.get(usize::from(fate)) else { return Source::Removed };
        let old = old.and_then(|index| relative.0.cells.get(index)).filter(|old| old.text() == text);
        old.map_or(Source::Text(text), Source::Cell)
    };
    let (fates, extra_fates) = fates.split_at(names.len());
    let mut overrides = Vec::with_capacity(changed.len() * 2);
    for (position, &fate) in fates.iter().enumerate().filter(|(_, fate)| **fate != SAME) {
        overrides.push((position, source(fate, relative.0.override_of(position))));
    }
    let additions = extra_fates.iter().enumerate().map(|(index, &fate)| source(fate, Some(index)));
    let unused = extra_fates.iter().filter(|fate| **fate == MISSING).count();
    let ad = if !new.is_empty() || unused > 2 * LEEWAY {
        let known = extras.iter().map(Name::as_str).zip(additions).filter(|(_, it)| !matches!(it, Source::Removed));
        assemble(base.clone(), &overrides, known.chain(new).collect())?
    } else if overrides.is_empty() && extras.is_empty() && relative.0.overridden.is_empty() {
        relative.clone()
    } else {
        // The names that this leaves empty are those that the collector is about to set again.
        assemble_as(base.clone(), &overrides, added.clone(), additions)?
    };
    Ok(Some((ad, Secrets::checked(private)?)))
}

/// What follows the name, if the line is spelt and spaced as stock does.
#[inline]
fn value_in<'a>(line: &'a [u8], name: Option<&Name>) -> Option<&'a [u8]> {
    let name = name?.as_str().as_bytes();
    let (start, rest) = line.split_at_checked(name.len())?;
    rest.strip_prefix(b" = ").filter(|_| start == name)
}
