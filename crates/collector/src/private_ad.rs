//! The second ad that a startd sends with each slot, which holds its claim ids.

use std::sync::Arc;

use eyrie_classad::{Ad, Secrets, split_line};
use eyrie_store::{AdRecord, PrivateAd};
use eyrie_wire::{Message, WireError};

/// A private ad's own copies of these are not stored, since a reader gets the slot's.
const INHERITED: [&str; 4] = ["MyType", "Name", "MyAddress", "LastHeardFrom"];

/// A slot's private ad as it is sent. It gets the slot's name and address, by which a negotiator joins the two.
pub(crate) fn of(record: &AdRecord) -> Option<(Ad, &Secrets)> {
    let private = record.private.as_ref()?;
    let mut ad = private.rest.as_ref().map_or_else(Ad::builder, Ad::edit);
    for attribute in INHERITED.iter().filter_map(|name| record.ad.attribute(name)) {
        ad.copy(attribute.name().as_str(), attribute);
    }
    Some((ad.build(), &private.secrets))
}

/// Reads the private ad that follows a slot's. It shares storage with those of the `relatives`.
pub(crate) fn read<'a>(
    message: &mut Message,
    relatives: impl Iterator<Item = &'a Arc<AdRecord>>,
) -> Result<PrivateAd, WireError> {
    let mut lines = message.ad_lines()?;
    let is_inherited = |name: &str| INHERITED.iter().any(|inherited| inherited.eq_ignore_ascii_case(name));
    lines.retain(|line| !str::from_utf8(line).ok().and_then(split_line).is_some_and(|(name, _)| is_inherited(name)));
    let relatives: Vec<_> = relatives.filter_map(|record| record.private.as_ref()?.rest.as_ref()).collect();
    let (rest, secrets) = Ad::from_lines(&lines, &relatives)?;
    let has_rest = rest.iter().next().is_some();
    Ok(PrivateAd { rest: has_rest.then_some(rest), secrets })
}
