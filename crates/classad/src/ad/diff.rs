//! Reading lines as their differences from a relative, without hashing or parsing those that are the same.

use super::lines::{assemble, assemble_with_names};
use super::packed_values::ValueToPack;
use super::{Ad, AdError, AdStorage, BaseTable, Secrets, is_private, split_line};
use crate::Name;

const MISSING: u16 = u16::MAX;
const UNCHANGED: u16 = u16::MAX - 1;
/// Lets the smallest ads be shared too, though their private lines are no part of them.
const EXTRA_DIFFERENCES: usize = 4;

/// In how many of so many attributes an ad may differ from its base.
pub(super) fn max_differences(attributes: usize) -> usize {
    attributes / 4 + EXTRA_DIFFERENCES
}

/// `None` if the lines are too unlike the relative's base for sharing to pay.
pub(super) fn read_against(relative: &Ad, lines: &[impl AsRef<[u8]>]) -> Result<Option<(Ad, Secrets)>, AdError> {
    let AdStorage { base, added, values, .. } = &*relative.0;
    let names = base.name_list.names();
    let extras = added.names();
    let allowed = max_differences(lines.len());
    if names.len().abs_diff(lines.len()) > allowed {
        return Ok(None);
    }
    // It was last read minutes ago, and the loop below would wait for memory at every other line.
    relative.warm_whole();
    // For each name of the base, and then each that the relative adds: MISSING, UNCHANGED, or an index into `changed`.
    let mut states = vec![MISSING; names.len() + extras.len()];
    let mut changed = Vec::with_capacity(allowed + 1);
    let mut new = Vec::new();
    let mut private = Vec::new();
    let own_index = |position: usize| position.checked_sub(names.len()).or_else(|| relative.0.override_of(position));
    // A daemon sends its attributes in the same order each time.
    let mut number = 0;
    let mut next = 0;
    let mut next_extra = 0;
    loop {
        let run = count_unchanged(base, next, &lines[number..]);
        states[next..next + run].fill(UNCHANGED);
        (number, next) = (number + run + 1, next + run);
        let Some(line) = lines.get(number - 1).map(AsRef::as_ref) else { break };
        if changed.len() + new.len() > allowed {
            return Ok(None);
        }
        let expected = |position, name: Option<&Name>| Some((position, name?.value_in_line(line)?));
        let expected = expected(next, names.get(next))
            .or_else(|| expected(names.len() + next_extra, extras.get(next_extra)))
            .or_else(|| expected(next + 1, names.get(next + 1)));
        let (position, text) = match expected {
            Some(expected) => expected,
            None => {
                let Ok(line) = str::from_utf8(line) else { return Ok(None) };
                let (name, text) = split_line(line).ok_or(AdError::NotAnAttribute(number))?;
                let extra = || added.position(name).map(|(index, known)| (names.len() + index, known));
                match base.name_list.position(name).or_else(extra) {
                    Some((position, known)) if known.as_str() == name => (position, text.as_bytes()),
                    Some(_) => return Ok(None),
                    None if is_private(name) => {
                        private.push((name, text));
                        continue;
                    }
                    None => {
                        new.push((name, ValueToPack::Text(text)));
                        continue;
                    }
                }
            }
        };
        match position.checked_sub(names.len()) {
            Some(index) => next_extra = index + 1,
            None => next = position + 1,
        }
        if position < names.len() && base.values.texts()(position) == Some(text) {
            states[position] = UNCHANGED;
            continue;
        }
        // What the relative has already checked or interned need not be again.
        let old = own_index(position)
            .filter(|&index| values.texts()(index) == Some(text))
            .and_then(|index| values.get(index));
        let fresh = || str::from_utf8(text).ok().map(|text| ValueToPack::Text(text.trim_ascii()));
        let Some(source) = old.map(ValueToPack::Stored).or_else(fresh) else { return Ok(None) };
        states[position] = changed.len() as u16;
        changed.push(source);
    }

    let source = |state: u16| changed.get(usize::from(state)).copied().unwrap_or(ValueToPack::Removed);
    let (states, extra_states) = states.split_at(names.len());
    let mut overrides = Vec::with_capacity(changed.len() * 2);
    for (position, &state) in states.iter().enumerate().filter(|(_, state)| **state != UNCHANGED) {
        overrides.push((position, source(state)));
    }
    let additions = extra_states.iter().map(|&state| source(state));
    let unused = extra_states.iter().filter(|state| **state == MISSING).count();
    let ad = if !new.is_empty() || unused > 2 * EXTRA_DIFFERENCES {
        let known =
            extras.iter().map(Name::as_str).zip(additions).filter(|(_, it)| !matches!(it, ValueToPack::Removed));
        assemble(base.clone(), &overrides, known.chain(new).collect())?
    } else if overrides.is_empty() && extras.is_empty() && relative.0.overridden.is_empty() {
        relative.clone()
    } else {
        // The names that this leaves empty are those that the collector is about to set again.
        assemble_with_names(base.clone(), &overrides, added.clone(), additions)?
    };
    Ok(Some((ad, Secrets::checked(private)?)))
}

/// How many of the lines, from the first on, are the base's from the position `start` on.
#[inline(never)]
fn count_unchanged(base: &BaseTable, start: usize, lines: &[impl AsRef<[u8]>]) -> usize {
    let text = base.values.texts();
    let names = &base.name_list.names()[start..];
    let mut run = 0;
    while let (Some(name), Some(line)) = (names.get(run), lines.get(run))
        && let Some((line_start, value)) = line.as_ref().split_at_checked(name.line_start().len())
        && bytes_equal(line_start, name.line_start().as_bytes())
        && text(start + run).is_some_and(|text| bytes_equal(text, value))
    {
        run += 1;
    }
    run
}

/// As `==`. Most names and values are so short that a call of `memcmp` costs more than comparing their two ends.
#[inline(always)]
fn bytes_equal(left: &[u8], right: &[u8]) -> bool {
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
    use super::bytes_equal;

    #[test]
    fn the_quick_comparison_sees_a_difference_at_any_place_of_any_length() {
        for length in 0..70 {
            let text = vec![b'a'; length];
            assert!(bytes_equal(&text, &text.clone()) && !bytes_equal(&text, &vec![b'a'; length + 1]));
            for place in 0..length {
                let mut other = text.clone();
                other[place] = b'b';
                assert!(!bytes_equal(&text, &other), "at {place} of {length}");
            }
        }
    }
}
