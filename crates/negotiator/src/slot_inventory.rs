//! Which slots are on offer, and who holds the others. It is made afresh for each cycle, and follows the collector's
//! changes in between.
//!
//! `summary` reads one slot's ad, and `slot_usage` sums the summaries.

mod slot_usage;
mod summary;
#[cfg(test)]
mod tests;
mod unsupported;

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::{Ad, Name};
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_matchmaker::{SignificantAttributes, SlotOffer};
use eyrie_store::{AdRecord, AdSnapshot};
pub(crate) use slot_usage::{ClaimStage, MatchCharge, SlotUsage, UsageChange};
pub(crate) use summary::{SlotRole, SlotSummary, is_leaving};

use crate::{NegotiatorSettings, claim_ids};

/// A free slot in which one of these attributes changes is matched again before the next cycle.
const MATCH_RELEVANT_ATTRIBUTES: [&str; 7] =
    ["State", "Activity", "Cpus", "Memory", "Requirements", "Start", "DaemonStartTime"];
const MAX_SIGNIFICANT: usize = 4096;

pub(crate) struct SlotInventory {
    pub(crate) settings: Arc<NegotiatorSettings>,
    /// The time at which every ad is read, so that what an ad once added to the sums can be taken away exactly.
    now: i64,
    /// The slot ads that the sums stand for.
    seen: AdSnapshot,
    pub(crate) slot_usage: SlotUsage,
    /// The slots that may be matched, by their key in the collector.
    pub(crate) offers: BTreeMap<Box<str>, OfferedSlot>,
    /// The dynamic slots that may be preempted to make room in their parents, by key, each with its user.
    pub(crate) children: HashMap<Box<str>, (Ad, String)>,
    /// The keys of the slots that have come free since the waiting requests were last matched.
    pub(crate) new: HashSet<Box<str>>,
    /// Whether a slot has joined `new` since this was last cleared.
    pub(crate) has_arrivals: bool,
    /// The significant attributes, which schedds must send with each request. The set only grows between cycles.
    pub(crate) significant: Arc<HashSet<Name>>,
    /// What to log about the first free slot that asks for a feature which Eyrie lacks.
    pub(crate) warning: Option<String>,
}

pub(crate) struct OfferedSlot {
    pub(crate) record: Arc<AdRecord>,
    pub(crate) slot: SlotOffer,
    pub(crate) summary: SlotSummary,
}

impl SlotInventory {
    /// Reads every slot.
    pub(crate) fn take(slots: AdSnapshot, settings: Arc<NegotiatorSettings>, now: i64) -> Self {
        let mut inventory = Self {
            settings,
            now,
            seen: slots.clone(),
            slot_usage: SlotUsage::default(),
            offers: BTreeMap::new(),
            children: HashMap::default(),
            new: HashSet::default(),
            has_arrivals: false,
            significant: Arc::default(),
            warning: None,
        };
        let settings = inventory.settings.clone();
        let mut significant = SignificantAttributes::new(&settings.policy);
        for record in slots.read() {
            if let Some(summary) = SlotSummary::of(record, &settings, now) {
                if summary.role.is_matched_with_jobs() {
                    significant.add_offered(&record.ad);
                } else {
                    significant.add_unavailable(&record.ad);
                }
                inventory.slot_usage.count(&summary, UsageChange::Add, &settings.policy.groups);
                if summary.role == SlotRole::Free && inventory.warning.is_none() {
                    inventory.warning = unsupported::warning(&record.ad);
                }
                inventory.insert(record, summary);
            }
        }
        let mut names = significant.into_names();
        if let Some(constraint) = &settings.job_constraint {
            constraint.references(&mut |_, name| names.push(name.clone()));
        }
        inventory.add_significant(names);
        inventory
    }

    /// Catches up with a newer snapshot. The work is in proportion to what has changed.
    pub(crate) fn follow(&mut self, slots: AdSnapshot) {
        let settings = self.settings.clone();
        let before = std::mem::replace(&mut self.seen, slots.clone());
        let groups = &settings.policy.groups;
        let now = self.now;
        let mut arrivals = Vec::new();
        let mut former = HashMap::default();
        // A slot can leave one position of the snapshot and come back in another, so all leave before any arrives.
        for [old, new] in slots.changes_since(&before) {
            let was = old.and_then(|record| SlotSummary::of(record, &settings, now));
            let is = new.and_then(|record| SlotSummary::of(record, &settings, now));
            if was != is {
                if let Some(was) = &was {
                    self.slot_usage.count(was, UsageChange::Remove, groups);
                }
                if let Some(is) = &is {
                    self.slot_usage.count(is, UsageChange::Add, groups);
                }
            }
            if let Some(old) = old {
                self.children.remove(&old.key);
                former.extend(self.offers.remove_entry(&old.key));
            }
            arrivals.extend(new.zip(is));
        }
        let mut significant = SignificantAttributes::new(&settings.policy);
        for (record, summary) in arrivals {
            let is_changed = |old: &OfferedSlot| old.differs_from(record);
            if summary.role == SlotRole::Free && former.get(&record.key).is_none_or(is_changed) {
                significant.add_offered(&record.ad);
                self.mark_new(&record.key);
            }
            self.insert(record, summary);
        }
        self.new.retain(|key| self.offers.contains_key(key));
        self.add_significant(significant.into_names());
    }

    /// Drops the snapshot, so that the ads which are not on offer can be freed.
    pub(crate) fn stop_following(&mut self) {
        self.seen = AdSnapshot::default();
    }

    /// Marks a slot as new, so that the waiting requests are tried on it.
    pub(crate) fn mark_new(&mut self, key: &str) {
        self.new.insert(key.into());
        self.has_arrivals = true;
    }

    /// Files a slot under its role. One without a claim id cannot be offered.
    fn insert(&mut self, record: &Arc<AdRecord>, summary: SlotSummary) {
        let claims = match &summary.role {
            SlotRole::Withheld => return,
            SlotRole::Evictable(user) => {
                self.children.insert(record.key.clone(), (record.ad.clone(), user.clone()));
                return;
            }
            SlotRole::Offline | SlotRole::Matched => 1,
            SlotRole::Free | SlotRole::Preemptable(_) => claim_ids::of(record).len(),
        };
        if claims > 0 {
            let mut slot = SlotOffer::new(record.ad.clone(), summary.weight);
            slot.claims = claims;
            self.offers.insert(record.key.clone(), OfferedSlot { record: record.clone(), slot, summary });
        }
    }

    /// Adds significant attributes, except those that the administrator has removed.
    fn add_significant(&mut self, names: Vec<Name>) {
        for name in names {
            let is_known = self.significant.len() >= MAX_SIGNIFICANT || self.significant.contains(&name);
            if !is_known && !self.settings.insignificant.contains(&name) {
                Arc::make_mut(&mut self.significant).insert(name);
            }
        }
    }
}

impl OfferedSlot {
    /// Whether a request that this slot refused might match its next ad, which shows it as free.
    fn differs_from(&self, next: &AdRecord) -> bool {
        let differs = |name| text_of(&self.record.ad, name) != text_of(&next.ad, name);
        self.summary.role != SlotRole::Free
            || MATCH_RELEVANT_ATTRIBUTES.into_iter().any(differs)
            || claim_ids::of(&self.record) != claim_ids::of(next)
    }
}

fn text_of<'a>(ad: &'a Ad, name: &str) -> Option<&'a str> {
    ad.attribute(name).map(|attribute| attribute.text())
}

/// The names in alphabetical order, separated by commas.
pub(crate) fn listed(names: &HashSet<Name>) -> String {
    let mut names: Vec<_> = names.iter().map(Name::as_str).collect();
    names.sort_by_cached_key(|name| name.to_ascii_lowercase());
    names.join(",")
}
