//! Reading lines as their differences from a relative, without hashing or parsing those that are the same.

use super::cells::Source;
use super::lines::{assemble, assemble_as};
use super::{Ad, AdError, Patched, Secrets, Table, is_private, split_line};
use crate::Name;

const MISSING: u16 = u16::MAX;
const SAME: u16 = u16::MAX - 1;
/// Lets the smallest ads be shared too, though their private lines are no part of them.
const LEEWAY: usize = 4;

/// In how many of so many attributes an ad may differ from its base.
pub(super) fn allowance(attributes: usize) -> usize {
    attributes / 4 + LEEWAY
}

/// `None` if the lines are too unlike the relative's base for sharing to pay.
pub(super) fn over(relative: &Ad, lines: &[impl AsRef<[u8]>]) -> Result<Option<(Ad, Secrets)>, AdError> {
    let Patched { base, added, cells, .. } = &*relative.0;
    let names = base.shape.names();
    let extras = added.names();
    let allowed = allowance(lines.len());
    if names.len().abs_diff(lines.len()) > allowed {
        return Ok(None);
    }
    // It was last read minutes ago, and the loop below would wait for memory at every other line.
    relative.warm_whole();
    // For each name of the base, and then each that the relative adds: MISSING, SAME, or an index into `changed`.
    let mut fates = vec![MISSING; names.len() + extras.len()];
    let mut changed = Vec::with_capacity(allowed + 1);
    let mut new = Vec::new();
    let mut private = Vec::new();
    let own = |position: usize| position.checked_sub(names.len()).or_else(|| relative.0.override_of(position));
    // A daemon sends its attributes in the same order each time.
    let mut number = 0;
    let mut next = 0;
    let mut next_extra = 0;
    loop {
        let run = run_of_same(base, next, &lines[number..]);
        fates[next..next + run].fill(SAME);
        (number, next) = (number + run + 1, next + run);
        let Some(line) = lines.get(number - 1).map(AsRef::as_ref) else { break };
        if changed.len() + new.len() > allowed {
            return Ok(None);
        }
        let expected = |position, name: Option<&Name>| Some((position, name?.value_in(line)?));
        let expected = expected(next, names.get(next))
            .or_else(|| expected(names.len() + next_extra, extras.get(next_extra)))
            .or_else(|| expected(next + 1, names.get(next + 1)));
        let (position, text) = match expected {
            Some(expected) => expected,
            None => {
                let Ok(line) = str::from_utf8(line) else { return Ok(None) };
                let (name, text) = split_line(line).ok_or(AdError::NotAnAttribute(number))?;
                let extra = || added.position(name).map(|(index, known)| (names.len() + index, known));
                match base.shape.position(name).or_else(extra) {
                    Some((position, known)) if known.as_str() == name => (position, text.as_bytes()),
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
        if position < names.len() && base.cells.texts()(position) == Some(text) {
            fates[position] = SAME;
            continue;
        }
        // What the relative has already checked or interned need not be again.
        let old = own(position).filter(|&index| cells.texts()(index) == Some(text)).and_then(|index| cells.get(index));
        let fresh = || str::from_utf8(text).ok().map(|text| Source::Text(text.trim_ascii()));
        let Some(source) = old.map(Source::Cell).or_else(fresh) else { return Ok(None) };
        fates[position] = changed.len() as u16;
        changed.push(source);
    }

    let source = |fate: u16| changed.get(usize::from(fate)).copied().unwrap_or(Source::Removed);
    let (fates, extra_fates) = fates.split_at(names.len());
    let mut overrides = Vec::with_capacity(changed.len() * 2);
    for (position, &fate) in fates.iter().enumerate().filter(|(_, fate)| **fate != SAME) {
        overrides.push((position, source(fate)));
    }
    let additions = extra_fates.iter().map(|&fate| source(fate));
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

/// How many of the lines, from the first on, are the base's from the position `start` on.
#[inline(never)]
fn run_of_same(base: &Table, start: usize, lines: &[impl AsRef<[u8]>]) -> usize {
    let text = base.cells.texts();
    let names = &base.shape.names()[start..];
    let mut run = 0;
    while let (Some(name), Some(line)) = (names.get(run), lines.get(run))
        && let Some((own, value)) = line.as_ref().split_at_checked(name.line_start().len())
        && same(own, name.line_start().as_bytes())
        && text(start + run).is_some_and(|text| same(text, value))
    {
        run += 1;
    }
    run
}

/// As `==`. Most names and values are so short that a call of `memcmp` costs more than comparing their two ends.
#[inline(always)]
fn same(left: &[u8], right: &[u8]) -> bool {
    #[inline(always)]
    fn ends<const N: usize>(left: &[u8], right: &[u8]) -> bool {
        (left.first_chunk::<N>() == right.first_chunk()) & (left.last_chunk::<N>() == right.last_chunk())
    }
    left.len() == right.len()
        && match left.len() {
            16..=32 => ends::<16>(left, right),
            8..16 => ends::<8>(left, right),
            4..8 => ends::<4>(left, right),
            _ => left == right,
        }
}

#[cfg(test)]
mod tests {
    use super::same;

    #[test]
    fn the_quick_comparison_sees_a_difference_at_any_place_of_any_length() {
        for length in 0..70 {
            let text = vec![b'a'; length];
            assert!(same(&text, &text.clone()) && !same(&text, &vec![b'a'; length + 1]));
            for place in 0..length {
                let mut other = text.clone();
                other[place] = b'b';
                assert!(!same(&text, &other), "at {place} of {length}");
            }
        }
    }
}
