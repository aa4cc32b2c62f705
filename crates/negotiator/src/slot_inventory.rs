//! Who holds what, and which slots are on offer. It is taken afresh for each cycle, and follows changes in between.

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
pub(crate) use slot_usage::{MatchCharge, SlotUsage, UsageChange};
pub(crate) use summary::{SlotRole, SlotSummary, is_leaving};

use crate::{NegotiatorSettings, claim_ids};

/// A free slot that changes in one of these is worth another look before the next cycle.
const MATCH_RELEVANT_ATTRIBUTES: [&str; 7] =
    ["State", "Activity", "Cpus", "Memory", "Requirements", "Start", "DaemonStartTime"];
const MOST_SIGNIFICANT: usize = 4096;

pub(crate) struct SlotInventory {
    pub(crate) settings: Arc<NegotiatorSettings>,
    /// Every ad is read at this time, so that what it added can be taken away exactly.
    now: i64,
    seen: AdSnapshot,
    pub(crate) slot_usage: SlotUsage,
    /// The slots that have a role, by the record's key.
    pub(crate) offers: BTreeMap<Box<str>, OfferedSlot>,
    /// The same, for the dynamic slots that may be evicted.
    pub(crate) children: HashMap<Box<str>, (Ad, String)>,
    /// The keys of those that have come free, and that waiting requests have not seen.
    pub(crate) new: HashSet<Box<str>>,
    /// One has joined those since this was last cleared.
    pub(crate) has_arrivals: bool,
    /// The job attributes that schedds must send. It only grows.
    pub(crate) significant: Arc<HashSet<Name>>,
    /// About the first free slot that asks for what Eyrie lacks.
    pub(crate) warning: Option<String>,
}

pub(crate) struct OfferedSlot {
    pub(crate) record: Arc<AdRecord>,
    pub(crate) slot: SlotOffer,
    pub(crate) summary: SlotSummary,
}

impl SlotInventory {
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
                significant.add(&record.ad, summary.role.is_matched_with_jobs());
                inventory.slot_usage.count(&summary, UsageChange::Add, &settings.policy.groups);
                if summary.role == SlotRole::Free && inventory.warning.is_none() {
                    inventory.warning = unsupported::warning(&record.ad);
                }
                inventory.insert(record, summary);
            }
        }
        let mut names = significant.into_names();
        settings.job_constraint.iter().for_each(|rule| rule.references(&mut |_, name| names.push(name.clone())));
        inventory.add_significant(names);
        inventory
    }

    /// The work is in proportion to what has changed.
    pub(crate) fn follow(&mut self, slots: AdSnapshot) {
        let settings = self.settings.clone();
        let before = std::mem::replace(&mut self.seen, slots.clone());
        let groups = &settings.policy.groups;
        let now = self.now;
        let mut arrivals = Vec::new();
        let mut former = HashMap::default();
        // A slot can leave one place and come back in another, so all leave before any arrives.
        for [old, new] in slots.changes_since(&before) {
            let [was, is] = [old, new].map(|record| SlotSummary::of(record?, &settings, now));
            if was != is {
                was.iter().for_each(|was| self.slot_usage.count(was, UsageChange::Remove, groups));
                is.iter().for_each(|is| self.slot_usage.count(is, UsageChange::Add, groups));
            }
            if let Some(old) = old {
                self.children.remove(&old.key);
                former.extend(self.offers.remove_entry(&old.key));
            }
            arrivals.extend(new.zip(is));
        }
        let mut significant = SignificantAttributes::new(&settings.policy);
        for (record, summary) in arrivals {
            let is_news = |old: &OfferedSlot| {
                let differs = |name| {
                    old.record.ad.attribute(name).map(|a| a.text()) != record.ad.attribute(name).map(|a| a.text())
                };
                old.summary.role != SlotRole::Free
                    || MATCH_RELEVANT_ATTRIBUTES.into_iter().any(differs)
                    || claim_ids::of(&old.record) != claim_ids::of(record)
            };
            if summary.role == SlotRole::Free && former.get(&record.key).is_none_or(is_news) {
                significant.add(&record.ad, true);
                self.mark_new(&record.key);
            }
            self.insert(record, summary);
        }
        self.new.retain(|key| self.offers.contains_key(key));
        self.add_significant(significant.into_names());
    }

    /// Lets go of the ads that are not on offer.
    pub(crate) fn stop_following(&mut self) {
        self.seen = AdSnapshot::default();
    }

    /// Has the waiting requests look at a slot.
    pub(crate) fn mark_new(&mut self, key: &str) {
        self.new.insert(key.into());
        self.has_arrivals = true;
    }

    fn insert(&mut self, record: &Arc<AdRecord>, summary: SlotSummary) {
        let claims = match &summary.role {
            SlotRole::Withheld => return,
            SlotRole::Evictable(user) => {
                return drop(self.children.insert(record.key.clone(), (record.ad.clone(), user.clone())));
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

    fn add_significant(&mut self, names: Vec<Name>) {
        for name in names {
            let is_known = self.significant.len() >= MOST_SIGNIFICANT || self.significant.contains(&name);
            if !is_known && !self.settings.insignificant.contains(&name) {
                Arc::make_mut(&mut self.significant).insert(name);
            }
        }
    }
}

impl SlotRole {
    fn is_matched_with_jobs(&self) -> bool {
        matches!(self, Self::Free | Self::Preemptable(_) | Self::Offline)
    }
}

/// In alphabetical order, separated by commas.
pub(crate) fn listed(names: &HashSet<Name>) -> String {
    let mut names: Vec<_> = names.iter().map(Name::as_str).collect();
    names.sort_by_cached_key(|name| name.to_ascii_lowercase());
    names.join(",")
}
