//! Reads an ad's lines as differences from a similar ad, without hashing or parsing the lines that are unchanged.
//!
//! This is the collector's hottest path: a slot's update repeats nearly all of the update before it.

use super::lines::{assemble, assemble_with_names};
use super::packed_values::ValueToPack;
use super::{Ad, AdError, AdStorage, BaseTable, Secrets, is_private, split_line};
use crate::Name;

/// The state of a name that no line has given.
const MISSING: u16 = u16::MAX;
/// The state of a name whose line has the base's value.
const UNCHANGED: u16 = u16::MAX - 1;
/// Differences allowed whatever an ad's size. They let the smallest ads share a base, though their private lines are
/// not in it.
const EXTRA_DIFFERENCES: usize = 4;

/// How many attributes of an ad of this size may differ from its base before sharing no longer pays.
pub(super) fn max_differences(attributes: usize) -> usize {
    attributes / 4 + EXTRA_DIFFERENCES
}

/// Reads `lines` into an ad that shares the base of `relative`. Returns `None` if they are too unlike that base.
pub(super) fn read_against(relative: &Ad, lines: &[impl AsRef<[u8]>]) -> Result<Option<(Ad, Secrets)>, AdError> {
    let AdStorage { base, added, values, .. } = &*relative.0;
    let names = base.name_list.names();
    let extras = added.names();
    let allowed = max_differences(lines.len());
    if names.len().abs_diff(lines.len()) > allowed {
        return Ok(None);
    }
    // The relative was last read minutes ago, so the loop below would wait for memory at every other line.
    relative.prefetch_all_values();
    // For each name of the base, and then each that the relative adds: MISSING, UNCHANGED, or an index into `changed`.
    let mut states = vec![MISSING; names.len() + extras.len()];
    let mut changed = Vec::with_capacity(allowed + 1);
    let mut new = Vec::new();
    let mut private = Vec::new();
    let own_index = |position: usize| position.checked_sub(names.len()).or_else(|| relative.0.override_of(position));
    // A daemon sends its attributes in the same order each time, so each line is first compared with the name that
    // comes next in the base or among the added names. Only a line that is out of order is looked up by hash.
    let mut line_number = 0;
    let mut next = 0;
    let mut next_extra = 0;
    loop {
        let run = count_unchanged(base, next, &lines[line_number..]);
        states[next..next + run].fill(UNCHANGED);
        line_number += run + 1;
        next += run;
        let Some(line) = lines.get(line_number - 1).map(AsRef::as_ref) else { break };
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
                let (name, text) = split_line(line).ok_or(AdError::NotAnAttribute(line_number))?;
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
        // A value that the relative holds already is reused, which saves checking and interning it again.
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
        let known = extras.iter().map(Name::as_str).zip(additions).filter(|(_, value)| !value.is_removed());
        assemble(base.clone(), &overrides, known.chain(new).collect())?
    } else if overrides.is_empty() && extras.is_empty() && relative.0.overridden.is_empty() {
        relative.clone()
    } else {
        // The added names that the lines lack stay reserved, because the collector is about to set them again.
        assemble_with_names(base.clone(), &overrides, added.clone(), additions)?
    };
    Ok(Some((ad, Secrets::checked(private)?)))
}

/// Counts the leading lines that repeat the base's attributes, in order, from the position `start` on.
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

/// The same as `==`. Most names and values are so short that calling `memcmp` costs more than comparing their two ends.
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
