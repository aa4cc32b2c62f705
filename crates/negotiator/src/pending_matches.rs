//! The claim ids that are with a schedd, though the collector does not show it yet.
//!
//! Such a slot is charged to its new user and offered to nobody else.

use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_store::AdRecord;

use crate::claim_ids;
use crate::slot_inventory::{MatchCharge, SlotInventory, SlotRole, UsageChange};

/// An ad that still shows the claim id may have crossed the schedd's claim. After this long it has not.
const CLAIM_IN_FLIGHT_TIME: Duration = Duration::from_secs(10);
/// A startd reports a claim at once, so after this long there was none. It is stock's `MATCH_TIMEOUT`.
const MATCH_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a carved slot rests, while its new dynamic slots are advertised and the schedd uses its leftovers.
pub(crate) const PSLOT_SETTLING_TIME: Duration = Duration::from_secs(1);

/// By the record's key.
#[derive(Default)]
pub(crate) struct PendingMatches(HashMap<Box<str>, Vec<PendingMatch>>);

struct PendingMatch {
    record: Arc<AdRecord>,
    claim: String,
    charge: MatchCharge,
    /// When the schedd got it. Until then it cannot lapse.
    sent: Option<Instant>,
    /// When the claim id was first seen to be spent.
    spent: Option<Instant>,
}

impl PendingMatches {
    pub(crate) fn keys(&self) -> impl ExactSizeIterator<Item = &Box<str>> {
        self.0.keys()
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn add(
        &mut self,
        inventory: &mut SlotInventory,
        record: &Arc<AdRecord>,
        claim: String,
        charge: MatchCharge,
    ) {
        inventory.slot_usage.charge(&charge, UsageChange::Add, &inventory.settings.policy.groups);
        let pending = PendingMatch { record: record.clone(), claim, charge, sent: None, spent: None };
        self.0.entry(record.key.clone()).or_default().push(pending);
    }

    /// For a census that was taken afresh.
    pub(crate) fn charge_all(&self, inventory: &mut SlotInventory) {
        for pending in self.0.values().flatten() {
            inventory.slot_usage.charge(&pending.charge, UsageChange::Add, &inventory.settings.policy.groups);
        }
    }

    pub(crate) fn note_sent(&mut self, key: &str, claim: &str, now: Instant) {
        let pending_matches = self.0.get_mut(key).into_iter().flatten();
        pending_matches.filter(|pending| pending.claim == claim).for_each(|pending| pending.sent = Some(now));
    }

    /// For a match that never left this process.
    pub(crate) fn cancel(&mut self, inventory: &mut SlotInventory, key: &str, claim: &str) {
        if let Some(pending_matches) = self.0.get_mut(key)
            && release(inventory, key, pending_matches, |pending| pending.claim == claim)
        {
            self.0.remove(key);
        }
    }

    /// Lets go of those that the collector now shows, and of those that the schedd did not use.
    pub(crate) fn review(&mut self, inventory: &mut SlotInventory, settling: Duration, now: Instant) {
        self.0.retain(|key, pending_matches| {
            let offer = inventory.offers.get(key);
            let is_matched = offer.is_some_and(|offer| offer.summary.role == SlotRole::Matched);
            let latest = offer.map(|offer| offer.record.clone());
            let is_current =
                |pending: &PendingMatch| latest.as_ref().is_some_and(|ad| is_same_update(&pending.record, ad));
            let unspent =
                latest.as_ref().filter(|_| !pending_matches.iter().all(is_current)).map(|latest| claim_ids::of(latest));
            !release(inventory, key, pending_matches, |pending| {
                let age = pending.sent.map_or(Duration::ZERO, |sent| now - sent);
                if is_matched || is_current(pending) {
                    return age >= MATCH_TIMEOUT;
                }
                if unspent.as_ref().is_some_and(|unspent| unspent.contains(&pending.claim)) {
                    return age >= CLAIM_IN_FLIGHT_TIME;
                }
                let is_carved = pending.record.ad.boolean("PartitionableSlot") == Some(true);
                !is_carved || now - *pending.spent.get_or_insert(now) >= settling
            })
        });
    }
}

/// True if none is left.
fn release(
    inventory: &mut SlotInventory,
    key: &str,
    pending_matches: &mut Vec<PendingMatch>,
    is_over: impl FnMut(&mut PendingMatch) -> bool,
) -> bool {
    for pending in pending_matches.extract_if(.., is_over) {
        inventory.slot_usage.charge(&pending.charge, UsageChange::Remove, &inventory.settings.policy.groups);
    }
    if pending_matches.is_empty() && inventory.offers.get(key).is_some_and(|offer| offer.summary.role == SlotRole::Free)
    {
        inventory.mark_new(key);
    }
    pending_matches.is_empty()
}

/// An ad that was downloaded twice is two records.
fn is_same_update(old: &Arc<AdRecord>, new: &Arc<AdRecord>) -> bool {
    let stamp =
        |of: &AdRecord| ["LastHeardFrom", "UpdateSequenceNumber", "DaemonStartTime"].map(|name| of.ad.int(name));
    Arc::ptr_eq(old, new) || (stamp(old) == stamp(new) && claim_ids::of(old) == claim_ids::of(new))
}
