//! The records in a transfer's report that count the files and bytes of each protocol.

use std::collections::BTreeMap;

use eyrie_classad::{Ad, Value};

/// The attribute of a report that holds the record.
pub(crate) const STATS: &str = "TransferStats";
/// The numbers that are kept of one record. A peer chooses their names.
const MAX_STATS: usize = 64;
const MAX_NAME: usize = 64;

/// The whole numbers in the record that this attribute holds.
pub(crate) fn numbers_in(ad: &Ad, attribute: &str) -> Ad {
    let fields = ad.attribute(attribute).and_then(|stats| stats.expr()?.as_record()).unwrap_or_default();
    if fields.is_empty() {
        return Ad::default();
    }
    let mut numbers = Ad::builder();
    for (name, value) in fields.iter().filter(|(name, _)| is_plain(name.as_str())).take(MAX_STATS) {
        if let Some(number @ Value::Int(0..)) = value.as_literal() {
            numbers.set(name.as_str(), number);
        }
    }
    numbers.build()
}

/// The text of a record with these numbers. A name that would need quotes is left out.
pub(crate) fn record(numbers: &BTreeMap<String, i64>) -> String {
    let fields = numbers.iter().filter(|(name, _)| is_plain(name)).map(|(name, number)| format!("{name} = {number}"));
    format!("[ {} ]", Vec::from_iter(fields).join("; "))
}

fn is_plain(name: &str) -> bool {
    name.len() <= MAX_NAME
        && name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Adds these numbers to the `TransferStats` of a report. HTCondor's shadow prefers them to its own, which count folders otherwise.
pub(crate) fn with_counts(remarks: &Ad, counts: &[(&str, u64)]) -> Ad {
    let known = numbers_in(remarks, STATS);
    let names = known.iter().map(|attribute| attribute.name().as_str());
    let mut numbers = BTreeMap::from_iter(names.filter_map(|name| Some((name.to_owned(), known.int(name)?))));
    numbers.extend(counts.iter().map(|(name, count)| (name.to_string(), *count as i64)));
    remarks.edit().set_text(STATS, &record(&numbers)).build()
}
