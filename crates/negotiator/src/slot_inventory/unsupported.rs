//! Reporting slots that ask for a kind of matching that Eyrie lacks.

use eyrie_classad::Ad;

/// Each attribute, the value that asks for the feature, and what Eyrie does in its place.
const REQUESTS: [(&str, bool, &str); 2] = [
    ("WantAdRevaluate", true, "gives such a slot one job at a time"),
    ("WantClaiming", false, "matches such a slot only if it has a claim id"),
];

/// What to log about a slot on offer, if it asks for such a feature.
pub(super) fn warning(slot: &Ad) -> Option<String> {
    let (name, value, instead) = REQUESTS.iter().find(|(name, value, _)| slot.boolean(name) == Some(*value))?;
    let slot = slot.string("Name").unwrap_or_default();
    Some(format!(
        "slot {slot:?} sets {name} = {value}, which Eyrie's negotiator does not honour: it {instead}. Remove the \
         attribute, or add NEGOTIATOR to EYRIE_STOCK_DAEMONS"
    ))
}
