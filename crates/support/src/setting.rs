//! Reading one line of the config: the prefix of its name, and whether its value asks for anything.

use eyrie_config::{Config, FromKnob, RawKnob};

use crate::table::TableRow;

/// `STARTER.EXECUTE` gives `STARTER` and `EXECUTE`. The prefix is empty if there is none.
pub(crate) fn split_prefix(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or(("", name))
}

/// Whether a prefix is one such as `SLOT_TYPE_1`, the local name under which HTCondor starts that type's starters.
pub(crate) fn is_slot_type(prefix: &str) -> bool {
    prefix.to_ascii_uppercase().strip_prefix("SLOT_TYPE_").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// The setting's value, unless it is empty. One that cannot be expanded is taken as written, and so is never harmless.
pub(crate) fn value_of(config: &Config, setting: &RawKnob) -> Option<String> {
    let value = config.expanded(setting);
    (!value.is_empty()).then_some(value)
}

/// Whether a knob of this row, with this value, asks for something that Eyrie does not do.
pub(crate) fn asks_for_something(row: &TableRow, value: &str) -> bool {
    if let Some(word) = row.listing {
        return list_items(value).any(|item| item.eq_ignore_ascii_case(word));
    }
    let is_harmless = |item: &str| row.harmless.iter().any(|harmless| harmless.eq_ignore_ascii_case(item));
    let is_harmless_boolean = constant_boolean(value).is_some_and(|constant| is_harmless(&constant.to_string()));
    !is_harmless_boolean && !list_items(value).all(is_harmless)
}

pub(crate) fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|item| !item.is_empty())
}

/// An expression that reads the job is no constant: it may be false here, where there is no job, and true for some job.
fn constant_boolean(value: &str) -> Option<bool> {
    let mut words = value.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty());
    let is_constant = words.all(|word| word.eq_ignore_ascii_case("true") || word.eq_ignore_ascii_case("false"));
    if is_constant { bool::from_knob(value).ok() } else { None }
}
