//! The knob that a name was probably meant to be.

use eyrie_support::KNOBS;

/// The nearest known knob, if it is near enough. `name` is in upper case, has no prefix, and is not itself spelt out in the table.
pub(crate) fn meant(name: &str) -> Option<&'static str> {
    // A name that fits a pattern, such as that of some daemon's log, is likelier to be meant as it is.
    let most = match name.len() {
        ..6 => 0,
        12.. if KNOBS.find(name).is_none() => 2,
        _ => 1,
    };
    let known = KNOBS.entries().filter(|entry| !entry.is_pattern()).map(|entry| entry.name);
    let near = known.filter(|known| known.len().abs_diff(name.len()) <= most);
    let (distance, nearest) = near.map(|known| (strsim::osa_distance(name, known), known)).min()?;
    // Administrators number their own macros and daemons.
    let letters = |name: &str| name.replace(|letter: char| letter.is_ascii_digit(), "");
    (distance <= most && letters(name) != letters(nearest)).then_some(nearest)
}
