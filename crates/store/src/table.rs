//! The ads of one kind. Each keeps its position while it is updated, and a new ad takes a position that was vacated.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use eyrie_host::hash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::page::{AdPage, PAGE_SIZE};
use crate::{AdRecord, AdSnapshot};

/// The most ads of one kind.
pub const MAX_ADS: usize = 5_000_000;

/// The most kinds at once. Each invented `MyType` is one.
pub const MAX_KINDS: usize = 10_000;

/// Why an ad with a new key cannot be stored.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum StoreFull {
    #[error("the collector already holds {MAX_ADS} ads of this type")]
    Ads,
    #[error("the collector already holds ads of {MAX_KINDS} different types")]
    Kinds,
}

#[derive(Default)]
pub(crate) struct AdTable {
    records: AdSnapshot,
    /// The positions whose ads were removed.
    vacant: Vec<u32>,
    by_key: HashTable<KeyEntry>,
    /// From the hash of a daemon's address to the position of its latest ad. It is only a hint, so a collision is
    /// harmless.
    by_address: HashMap<u64, u32>,
    /// No ad expires before this.
    soonest_expiry: i64,
}

/// Where one ad is. It holds no key, since the record has that.
struct KeyEntry {
    hash: u64,
    address_hash: u64,
    position: u32,
}

impl AdTable {
    pub(crate) fn snapshot(&self) -> AdSnapshot {
        // Reading every page's count first lets the processor fetch them from memory in parallel. The atomic increments
        // of `clone` would each wait for their own.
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
        at(&self.records, self.by_key.find(hash(key), has_key(&self.records, key))?.position)
    }

    pub(crate) fn latest_from(&self, address: &str) -> Option<&Arc<AdRecord>> {
        at(&self.records, *self.by_address.get(&hash(address))?)
    }

    pub(crate) fn put(&mut self, record: Arc<AdRecord>, address_hash: u64) -> Result<Option<Arc<AdRecord>>, StoreFull> {
        let hash = hash(&record.key);
        let count = self.len();
        let known = self.by_key.find_mut(hash, has_key(&self.records, &record.key));
        let position = match known {
            Some(entry) => {
                let position = entry.position;
                let old_address_hash = std::mem::replace(&mut entry.address_hash, address_hash);
                if old_address_hash != address_hash {
                    self.forget_address(old_address_hash, position);
                }
                position
            }
            None if count >= MAX_ADS => return Err(StoreFull::Ads),
            None => {
                let position = self.vacant.pop().unwrap_or(count as u32);
                if position as usize == self.records.pages.len() * PAGE_SIZE {
                    self.records.pages.push(Arc::new(AdPage::new([const { None }; PAGE_SIZE])));
                }
                self.by_key.insert_unique(hash, KeyEntry { hash, address_hash, position }, |entry| entry.hash);
                position
            }
        };
        self.by_address.insert(address_hash, position);
        self.expect_expiry(record.expires);
        Ok(self.replace(position, Some(record)))
    }

    pub(crate) fn remove(&mut self, key: &str) {
        let known = self.by_key.find_entry(hash(key), has_key(&self.records, key));
        if let Ok(entry) = known {
            let (KeyEntry { address_hash, position, .. }, _) = entry.remove();
            self.forget_address(address_hash, position);
            self.vacant.push(position);
            self.replace(position, None);
        }
    }

    /// The ads to look through, if any may have expired. The caller then reports the next expiry with `expect_expiry`.
    pub(crate) fn begin_sweep(&mut self, now: i64) -> Option<AdSnapshot> {
        (self.soonest_expiry < now).then(|| {
            self.soonest_expiry = i64::MAX;
            self.snapshot()
        })
    }

    pub(crate) fn expect_expiry(&mut self, time: i64) {
        self.soonest_expiry = self.soonest_expiry.min(time);
    }

    fn forget_address(&mut self, address_hash: u64, position: u32) {
        if self.by_address.get(&address_hash) == Some(&position) {
            self.by_address.remove(&address_hash);
        }
    }

    fn replace(&mut self, position: u32, record: Option<Arc<AdRecord>>) -> Option<Arc<AdRecord>> {
        Arc::make_mut(&mut self.records.pages[position as usize / PAGE_SIZE])
            .replace(position as usize % PAGE_SIZE, record)
    }
}

/// The hash of an ad's `MyAddress`. The caller computes it before taking the store's lock.
pub(crate) fn address_hash(record: &AdRecord) -> u64 {
    hash(record.ad.attribute("MyAddress").map_or("", |address| address.text()))
}

fn hash(text: &str) -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    SEED.hash_one(text)
}

fn at(records: &AdSnapshot, position: u32) -> Option<&Arc<AdRecord>> {
    records.pages[position as usize / PAGE_SIZE].records()[position as usize % PAGE_SIZE].as_ref()
}

fn has_key(records: &AdSnapshot, key: &str) -> impl Fn(&KeyEntry) -> bool {
    move |entry| at(records, entry.position).is_some_and(|record| *record.key == *key)
}
