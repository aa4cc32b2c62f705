//! A page of 64 ads, which is the unit in which snapshots share ads with the live table.

use std::sync::Arc;

use eyrie_classad::{Ad, Name};
use parking_lot::Mutex;

use crate::AdRecord;
use crate::string_hash::StringHash;

pub(crate) const PAGE_SIZE: usize = 64;
/// A page caches the string hashes of this many attributes, those that were last asked for.
const MAX_COLUMNS: usize = 8;

/// The fields are in this order so that taking a snapshot, which touches the reference count just before them, also
/// brings `columns` into the processor's cache.
#[repr(C)]
pub(crate) struct AdPage {
    /// Queries fill these in. An update only marks the cached hashes of its own ad as stale.
    columns: Mutex<Vec<HashColumn>>,
    records: [Option<Arc<AdRecord>>; PAGE_SIZE],
}

/// The cached hashes of one attribute, for each ad of the page.
#[derive(Clone)]
struct HashColumn {
    name: Name,
    /// A bit for each position whose hash must be read again.
    stale: u64,
    hashes: [StringHash; PAGE_SIZE],
}

impl AdPage {
    pub(crate) fn new(records: [Option<Arc<AdRecord>>; PAGE_SIZE]) -> Self {
        Self { records, columns: Mutex::default() }
    }

    pub(crate) fn records(&self) -> &[Option<Arc<AdRecord>>; PAGE_SIZE] {
        &self.records
    }

    pub(crate) fn replace(&mut self, at: usize, record: Option<Arc<AdRecord>>) -> Option<Arc<AdRecord>> {
        for column in self.columns.get_mut().iter_mut() {
            column.stale |= 1 << at;
        }
        std::mem::replace(&mut self.records[at], record)
    }

    /// Prefetches the ads at these positions, one bit for each.
    pub(crate) fn warm(&self, positions: u64) {
        Ad::prefetch(set_bits(positions).filter_map(|at| Some(&self.records[at].as_ref()?.ad)));
    }

    /// The hash of one attribute at each position.
    pub(crate) fn hashes(&self, name: &Name) -> [StringHash; PAGE_SIZE] {
        let known =
            self.columns.lock().iter().find(|column| column.name == *name).map(|column| (column.stale, column.hashes));
        let (stale, mut hashes) = known.unwrap_or((u64::MAX, [StringHash::NO_STRING; PAGE_SIZE]));
        if stale == 0 {
            return hashes;
        }
        self.warm(stale);
        for at in set_bits(stale) {
            hashes[at] =
                self.records[at].as_ref().map_or(StringHash::NO_STRING, |record| StringHash::of(&record.ad, name));
        }
        let mut columns = self.columns.lock();
        columns.retain(|column| column.name != *name);
        columns.truncate(MAX_COLUMNS - 1);
        columns.reserve_exact(1);
        columns.insert(0, HashColumn { name: name.clone(), stale: 0, hashes });
        hashes
    }
}

impl Clone for AdPage {
    fn clone(&self) -> Self {
        Self { records: self.records.clone(), columns: Mutex::new(self.columns.lock().clone()) }
    }
}

/// The positions of the bits that are set, lowest first.
pub(crate) fn set_bits(bits: u64) -> impl Iterator<Item = usize> + Clone {
    let rest = |bits: u64| (bits != 0).then_some(bits);
    std::iter::successors(rest(bits), move |bits| rest(bits & (bits - 1))).map(|bits| bits.trailing_zeros() as usize)
}
