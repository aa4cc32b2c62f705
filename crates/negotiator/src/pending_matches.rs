//! The matches that a schedd has been given, but whose claims the collector does not show yet.
//!
//! Such a slot is charged to its new user, and offered to nobody else.

use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_store::AdRecord;

use crate::claim_ids;
use crate::slot_inventory::{MatchCharge, SlotInventory, SlotRole, UsageChange};

/// A newer slot ad that still has the claim id may have been sent just before the schedd's claim arrived. After this
/// long, it means that the schedd did not claim the slot.
const CLAIM_IN_FLIGHT_TIME: Duration = Duration::from_secs(10);
/// How long a match stays pending if no newer ad comes. A startd reports a claim at once, so by then there was none. It
/// is HTCondor's `MATCH_TIMEOUT`.
const MATCH_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a partitionable slot is held back after a claim, while its new dynamic slots are advertised and the schedd
/// uses its leftovers.
pub(crate) const PSLOT_SETTLING_TIME: Duration = Duration::from_secs(1);

/// The pending matches of each slot, by its key in the collector.
#[derive(Default)]
pub(crate) struct PendingMatches(HashMap<Box<str>, Vec<PendingMatch>>);

struct PendingMatch {
    /// The slot's ad when it was matched.
    record: Arc<AdRecord>,
    claim: String,
    charge: MatchCharge,
    /// When the schedd got it. Until then it cannot time out.
    sent: Option<Instant>,
    /// When the slot's ad was first seen without this claim id.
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

    /// Charges every pending match to an inventory that was made afresh.
    pub(crate) fn charge_all(&self, inventory: &mut SlotInventory) {
        for pending in self.0.values().flatten() {
            inventory.slot_usage.charge(&pending.charge, UsageChange::Add, &inventory.settings.policy.groups);
        }
    }

    pub(crate) fn note_sent(&mut self, key: &str, claim: &str, now: Instant) {
        let matches = self.0.get_mut(key).into_iter().flatten();
        for pending in matches.filter(|pending| pending.claim == claim) {
            pending.sent = Some(now);
        }
    }

    /// Cancels a match that could not be sent to its schedd.
    pub(crate) fn cancel(&mut self, inventory: &mut SlotInventory, key: &str, claim: &str) {
        if let Some(matches) = self.0.get_mut(key)
            && release(inventory, key, matches, |pending| pending.claim == claim)
        {
            self.0.remove(key);
        }
    }

    /// Ends the matches whose claims the collector now shows, and those that the schedd did not use.
    pub(crate) fn review(&mut self, inventory: &mut SlotInventory, settling: Duration, now: Instant) {
        self.0.retain(|key, matches| {
            let offer = inventory.offers.get(key);
            let is_matched = offer.is_some_and(|offer| offer.summary.role == SlotRole::Matched);
            let latest = offer.map(|offer| offer.record.clone());
            let is_current =
                |pending: &PendingMatch| latest.as_ref().is_some_and(|ad| is_same_update(&pending.record, ad));
            // The claim ids are read only once a newer ad has come.
            let unspent = match &latest {
                Some(latest) if !matches.iter().all(is_current) => claim_ids::of(latest),
                _ => Vec::new(),
            };
            !release(inventory, key, matches, |pending| {
                let age = pending.sent.map_or(Duration::ZERO, |sent| now - sent);
                if is_matched || is_current(pending) {
                    return age >= MATCH_TIMEOUT;
                }
                if unspent.contains(&pending.claim) {
                    return age >= CLAIM_IN_FLIGHT_TIME;
                }
                let is_carved = pending.record.ad.boolean("PartitionableSlot") == Some(true);
                !is_carved || now - *pending.spent.get_or_insert(now) >= settling
            })
        });
    }
}

/// Ends those of a slot's matches that are over, and offers the slot again if none is left. True if none is left.
fn release(
    inventory: &mut SlotInventory,
    key: &str,
    matches: &mut Vec<PendingMatch>,
    is_over: impl FnMut(&mut PendingMatch) -> bool,
) -> bool {
    for pending in matches.extract_if(.., is_over) {
        inventory.slot_usage.charge(&pending.charge, UsageChange::Remove, &inventory.settings.policy.groups);
    }
    if matches.is_empty() && inventory.offers.get(key).is_some_and(|offer| offer.summary.role == SlotRole::Free) {
        inventory.mark_new(key);
    }
    matches.is_empty()
}

/// Whether two records are the same update from a startd. An ad that was downloaded twice makes two records.
fn is_same_update(old: &Arc<AdRecord>, new: &Arc<AdRecord>) -> bool {
    let stamp =
        |of: &AdRecord| ["LastHeardFrom", "UpdateSequenceNumber", "DaemonStartTime"].map(|name| of.ad.int(name));
    Arc::ptr_eq(old, new) || (stamp(old) == stamp(new) && claim_ids::of(old) == claim_ids::of(new))
}
