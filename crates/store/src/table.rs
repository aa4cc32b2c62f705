//! The ads of one kind.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use eyrie_host::hash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::page::{PAGE, Page};
use crate::{AdRecord, AdSnapshot, MAX_ADS, StoreFull};

#[derive(Default)]
pub(crate) struct Table {
    records: AdSnapshot,
    vacant: Vec<u32>,
    by_key: HashTable<Entry>,
    /// For each daemon address, by its hash: the place of its latest ad. Only a hint.
    by_family: HashMap<u64, u32>,
    /// No ad expires before this.
    soonest_expiry: i64,
}

struct Entry {
    hash: u64,
    family: u64,
    place: u32,
}

fn hash(text: &str) -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    SEED.hash_one(text)
}

pub(crate) fn family(record: &AdRecord) -> u64 {
    hash(record.ad.attribute("MyAddress").map_or("", |address| address.text()))
}

impl Table {
    pub(crate) fn snapshot(&self) -> AdSnapshot {
        // Plain reads wait for memory together, whereas each increment would wait alone.
        std::hint::black_box(self.records.pages.iter().map(Arc::strong_count).sum::<usize>());
        self.records.clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.by_key.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Arc<AdRecord>> {
        at(&self.records, self.by_key.find(hash(key), has_key(&self.records, key))?.place)
    }

    pub(crate) fn latest_from(&self, address: &str) -> Option<&Arc<AdRecord>> {
        at(&self.records, *self.by_family.get(&hash(address))?)
    }

    pub(crate) fn put(&mut self, record: Arc<AdRecord>, family: u64) -> Result<Option<Arc<AdRecord>>, StoreFull> {
        let hash = hash(&record.key);
        let count = self.len();
        let known = self.by_key.find_mut(hash, has_key(&self.records, &record.key));
        let place = match known {
            Some(entry) => {
                let place = entry.place;
                let old_family = std::mem::replace(&mut entry.family, family);
                if old_family != family {
                    self.leave_family(old_family, place);
                }
                place
            }
            None if count >= MAX_ADS => return Err(StoreFull::Ads),
            None => {
                let place = self.vacant.pop().unwrap_or(count as u32);
                if place as usize == self.records.pages.len() * PAGE {
                    self.records.pages.push(Arc::new(Page::new([const { None }; PAGE])));
                }
                self.by_key.insert_unique(hash, Entry { hash, family, place }, |entry| entry.hash);
                place
            }
        };
        self.by_family.insert(family, place);
        self.expect_expiry(record.expires);
        Ok(self.replace(place, Some(record)))
    }

    pub(crate) fn remove(&mut self, key: &str) {
        let known = self.by_key.find_entry(hash(key), has_key(&self.records, key));
        if let Ok(entry) = known {
            let (Entry { family, place, .. }, _) = entry.remove();
            self.leave_family(family, place);
            self.vacant.push(place);
            self.replace(place, None);
        }
    }

    /// The ads to look through, if any may have expired. The caller reports back with `expect_expiry`.
    pub(crate) fn begin_sweep(&mut self, now: i64) -> Option<AdSnapshot> {
        (self.soonest_expiry < now).then(|| {
            self.soonest_expiry = i64::MAX;
            self.snapshot()
        })
    }

    pub(crate) fn expect_expiry(&mut self, time: i64) {
        self.soonest_expiry = self.soonest_expiry.min(time);
    }

    fn leave_family(&mut self, family: u64, place: u32) {
        if self.by_family.get(&family) == Some(&place) {
            self.by_family.remove(&family);
        }
    }

    fn replace(&mut self, place: u32, record: Option<Arc<AdRecord>>) -> Option<Arc<AdRecord>> {
        Arc::make_mut(&mut self.records.pages[place as usize / PAGE]).replace(place as usize % PAGE, record)
    }
}

fn at(records: &AdSnapshot, place: u32) -> Option<&Arc<AdRecord>> {
    records.pages[place as usize / PAGE].records()[place as usize % PAGE].as_ref()
}

fn has_key(records: &AdSnapshot, key: &str) -> impl Fn(&Entry) -> bool {
    move |entry| at(records, entry.place).is_some_and(|record| *record.key == *key)
}
