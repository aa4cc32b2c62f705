//! The claim ids that are with a schedd, though the collector does not show it yet.
//!
//! Such a slot is charged to its new user and offered to nobody else.

use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_store::AdRecord;

use crate::census::{Census, Charge, Role, Sign};
use crate::claims;

/// An ad that still shows the claim id may have crossed the schedd's claim. After this long it has not.
const CROSSING: Duration = Duration::from_secs(10);
/// A startd reports a claim at once, so after this long there was none. It is stock's `MATCH_TIMEOUT`.
const LONGEST: Duration = Duration::from_secs(120);
/// How long a carved slot rests, while its new dynamic slots are advertised and the schedd uses its leftovers.
pub(crate) const SETTLING: Duration = Duration::from_secs(1);

/// By the record's key.
#[derive(Default)]
pub(crate) struct Handouts(HashMap<Box<str>, Vec<Handout>>);

struct Handout {
    record: Arc<AdRecord>,
    claim: String,
    charge: Charge,
    /// When the schedd got it. Until then it cannot lapse.
    sent: Option<Instant>,
    /// When the claim id was first seen to be spent.
    spent: Option<Instant>,
}

impl Handouts {
    pub(crate) fn keys(&self) -> impl ExactSizeIterator<Item = &Box<str>> {
        self.0.keys()
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn add(&mut self, census: &mut Census, record: &Arc<AdRecord>, claim: String, charge: Charge) {
        census.tally.charge(&charge, Sign::Add, &census.settings.policy.groups);
        let handout = Handout { record: record.clone(), claim, charge, sent: None, spent: None };
        self.0.entry(record.key.clone()).or_default().push(handout);
    }

    /// For a census that was taken afresh.
    pub(crate) fn charge_all(&self, census: &mut Census) {
        for handout in self.0.values().flatten() {
            census.tally.charge(&handout.charge, Sign::Add, &census.settings.policy.groups);
        }
    }

    pub(crate) fn note_sent(&mut self, key: &str, claim: &str, now: Instant) {
        let handouts = self.0.get_mut(key).into_iter().flatten();
        handouts.filter(|handout| handout.claim == claim).for_each(|handout| handout.sent = Some(now));
    }

    /// For a match that never left this process.
    pub(crate) fn take_back(&mut self, census: &mut Census, key: &str, claim: &str) {
        if let Some(handouts) = self.0.get_mut(key)
            && release(census, key, handouts, |handout| handout.claim == claim)
        {
            self.0.remove(key);
        }
    }

    /// Lets go of those that the collector now shows, and of those that the schedd did not use.
    pub(crate) fn review(&mut self, census: &mut Census, settling: Duration, now: Instant) {
        self.0.retain(|key, handouts| {
            let offer = census.offers.get(key);
            let is_matched = offer.is_some_and(|offer| offer.reading.role == Role::Matched);
            let latest = offer.map(|offer| offer.record.clone());
            let is_current = |handout: &Handout| latest.as_ref().is_some_and(|ad| is_same_update(&handout.record, ad));
            let unspent = latest.as_ref().filter(|_| !handouts.iter().all(is_current)).map(|latest| claims::of(latest));
            !release(census, key, handouts, |handout| {
                let age = handout.sent.map_or(Duration::ZERO, |sent| now - sent);
                if is_matched || is_current(handout) {
                    return age >= LONGEST;
                }
                if unspent.as_ref().is_some_and(|unspent| unspent.contains(&handout.claim)) {
                    return age >= CROSSING;
                }
                let is_carved = handout.record.ad.boolean("PartitionableSlot") == Some(true);
                !is_carved || now - *handout.spent.get_or_insert(now) >= settling
            })
        });
    }
}

/// True if none is left.
fn release(
    census: &mut Census,
    key: &str,
    handouts: &mut Vec<Handout>,
    is_over: impl FnMut(&mut Handout) -> bool,
) -> bool {
    for handout in handouts.extract_if(.., is_over) {
        census.tally.charge(&handout.charge, Sign::Remove, &census.settings.policy.groups);
    }
    if handouts.is_empty() && census.offers.get(key).is_some_and(|offer| offer.reading.role == Role::Free) {
        census.renew(key);
    }
    handouts.is_empty()
}

/// An ad that was downloaded twice is two records.
fn is_same_update(old: &Arc<AdRecord>, new: &Arc<AdRecord>) -> bool {
    let stamp =
        |of: &AdRecord| ["LastHeardFrom", "UpdateSequenceNumber", "DaemonStartTime"].map(|name| of.ad.int(name));
    Arc::ptr_eq(old, new) || (stamp(old) == stamp(new) && claims::of(old) == claims::of(new))
}
