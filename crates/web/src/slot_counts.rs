//! Slots by site and state, kept up at a cost that follows the changes and not the pool.

use std::hash::BuildHasher;
use std::sync::Arc;

use eyrie_store::{AdRecord, AdSnapshot, GroupSums, SLOT_STATES};
use eyrie_why::SiteNaming;
use foldhash::{HashMap, HashSet};

/// The most sites that are counted apart, since workers choose their sites' names.
const MAX_SITES: usize = 2000;
pub(crate) const OTHERS: &str = "(others)";

#[derive(Default)]
pub(crate) struct SlotCountsBySite {
    seen: AdSnapshot,
    by: Option<SiteNaming>,
    /// What each record of `seen` counts for, by its place in memory.
    counted: HashMap<usize, CountedSlot>,
    pub(crate) sites: HashMap<Arc<str>, SiteSlotCount>,
    /// The slots of each worker, by a hash of its name.
    workers: HashMap<u64, u32>,
    /// How many workers have joined and left since the first count.
    pub(crate) joins: u64,
    pub(crate) departures: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct SiteSlotCount {
    /// In the order of [`SLOT_STATES`].
    pub(crate) slots: [u64; SLOT_STATES.len()],
    /// In thousandths, so that what is added can be taken away exactly.
    pub(crate) millicores: u64,
}

struct CountedSlot {
    site: Arc<str>,
    worker: u64,
    millicores: u32,
    state: u8,
}

impl SlotCountsBySite {
    /// Brings the counts up to date with a newer snapshot. If the naming of sites has changed, it counts afresh.
    pub(crate) fn follow(&mut self, latest: AdSnapshot, by: &SiteNaming) {
        let is_fresh = self.by.as_ref() != Some(by);
        if is_fresh {
            *self = Self { by: Some(by.clone()), joins: self.joins, departures: self.departures, ..Self::default() };
        }
        let seen = std::mem::replace(&mut self.seen, latest.clone());
        let mut emptied = HashSet::default();
        for old in latest.changes_since(&seen).filter_map(|[old, _]| old) {
            emptied.extend(self.subtract(old));
        }
        for new in latest.changes_since(&seen).filter_map(|[_, new]| new) {
            // An absent slot is only a memory of one.
            if new.ad.boolean("Absent") != Some(true)
                && let Some(worker) = self.add(new, by)
            {
                self.joins += u64::from(!emptied.remove(&worker) && !is_fresh);
            }
        }
        self.departures += emptied.len() as u64;
    }

    pub(crate) fn workers(&self) -> usize {
        self.workers.len()
    }

    /// Counts a slot. Gives its worker, if this is the first slot of that.
    fn add(&mut self, record: &Arc<AdRecord>, by: &SiteNaming) -> Option<u64> {
        let name = by.of(&record.ad);
        let sums = GroupSums::of(&record.ad);
        let name = if self.sites.len() < MAX_SITES || self.sites.contains_key(&*name) { &name } else { OTHERS };
        let site = self.sites.get_key_value(name).map_or_else(|| name.into(), |(known, _)| known.clone());
        let state = sums.slots.iter().position(|count| *count > 0)?;
        let millicores = (sums.cpus * 1000.0) as u32;
        let count = self.sites.entry(site.clone()).or_default();
        count.slots[state] += 1;
        count.millicores += u64::from(millicores);
        // Several glideins may share a machine, and each names its slots `slot1@ITS_NAME`.
        let worker = self.workers.hasher().hash_one(record.key.split_once('@').map_or(&*record.key, |(_, name)| name));
        self.counted.insert(Arc::as_ptr(record).addr(), CountedSlot { site, worker, millicores, state: state as u8 });
        let slots = self.workers.entry(worker).or_default();
        *slots += 1;
        (*slots == 1).then_some(worker)
    }

    /// Takes a slot away. Gives its worker, if this was the last slot of that.
    fn subtract(&mut self, record: &Arc<AdRecord>) -> Option<u64> {
        let CountedSlot { site, worker, millicores, state } = self.counted.remove(&Arc::as_ptr(record).addr())?;
        let count = self.sites.get_mut(&site)?;
        count.slots[usize::from(state)] -= 1;
        count.millicores -= u64::from(millicores);
        if *count == SiteSlotCount::default() {
            self.sites.remove(&site);
        }
        let slots = self.workers.get_mut(&worker)?;
        *slots -= 1;
        if *slots > 0 {
            return None;
        }
        self.workers.remove(&worker);
        Some(worker)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use eyrie_classad::{Ad, Secrets};
    use eyrie_store::{AdKind, AdStore, CollectorOrigin};

    use super::*;

    /// Adds, changes and removes some slots.
    pub(crate) fn churn(store: &AdStore, random: &mut fastrand::Rng) -> AdSnapshot {
        for _ in 0..random.usize(..60) {
            let key = format!("slot{}@node{}", random.u8(..2), random.u8(..80));
            if let Some(old) = store.get(&AdKind::Slot, &key).filter(|_| random.bool()) {
                store.replace(&AdKind::Slot, &old, None);
                continue;
            }
            let mut ad = Ad::builder();
            ad.set("State", SLOT_STATES[random.usize(..3)])
                .set("Cpus", random.f64() * 8.0)
                .set("Absent", random.u8(..9) == 0);
            let ad = ad.set("GLIDEIN_Site", format!("site{}", random.u8(..30))).build();
            let secrets = Secrets::default();
            let origin = CollectorOrigin::default();
            store
                .put(&AdKind::Slot, AdRecord { key: key.into(), ad, secrets, private: None, expires: 0, origin })
                .unwrap();
        }
        store.snapshot(&AdKind::Slot)
    }

    #[test]
    fn following_the_changes_equals_counting_afresh() {
        let store = AdStore::default();
        let mut random = fastrand::Rng::with_seed(2);
        let sites = SiteNaming::by(None);
        let mut slot_counts = SlotCountsBySite::default();
        let mut before = HashSet::default();
        let mut moves = (0, 0);
        slot_counts.follow(AdSnapshot::default(), &sites);
        for _ in 0..200 {
            let latest = churn(&store, &mut random);
            let mut fresh = SlotCountsBySite::default();
            let present = latest.iter().filter(|record| record.ad.boolean("Absent") == Some(false));
            let workers = HashSet::from_iter(present.map(|record| record.key[6..].to_string()));
            moves = (moves.0 + workers.difference(&before).count(), moves.1 + before.difference(&workers).count());
            slot_counts.follow(latest.clone(), &sites);
            fresh.follow(latest, &sites);
            assert_eq!((&slot_counts.sites, slot_counts.workers()), (&fresh.sites, workers.len()));
            assert_eq!((slot_counts.joins as usize, slot_counts.departures as usize), moves);
            before = workers;
        }
    }
}
