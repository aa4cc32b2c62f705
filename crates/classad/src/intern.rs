//! A table that hands out one shared copy of each distinct thing, and forgets it with its last user.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, Weak};

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use parking_lot::Mutex;

const SHARDS: usize = 32;

/// Seeded at random, so that a peer cannot choose keys that collide.
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    SEED.hash_one(bytes)
}

/// `T` must call [`Interner::forget`] when it is dropped.
pub(crate) struct Interner<T> {
    shards: [InternerShard<T>; SHARDS],
}

type InternerShard<T> = Mutex<HashTable<(u64, Weak<T>)>>;

impl<T> Interner<T> {
    pub(crate) const fn new() -> Self {
        Self { shards: [const { Mutex::new(HashTable::new()) }; SHARDS] }
    }

    pub(crate) fn find(&self, hash: u64, is_wanted: impl FnOnce(&T) -> bool) -> Option<Arc<T>> {
        // Compared outside the lock: dropping the last reference would take it again.
        let found =
            self.shard(hash).lock().iter_hash(hash).filter(|entry| entry.0 == hash).find_map(|entry| entry.1.upgrade());
        found.filter(|found| is_wanted(found))
    }

    /// Two threads may both miss and both add: that costs a duplicate, never a wrong answer.
    pub(crate) fn add(&self, hash: u64, value: T) -> Arc<T> {
        let value = Arc::new(value);
        self.shard(hash).lock().insert_unique(hash, (hash, Arc::downgrade(&value)), |entry| entry.0);
        value
    }

    pub(crate) fn forget(&self, hash: u64, value: &T) {
        let mut shard = self.shard(hash).lock();
        if let Ok(entry) = shard.find_entry(hash, |entry| std::ptr::eq(entry.1.as_ptr(), value)) {
            entry.remove();
        }
        if shard.capacity() > 64.max(shard.len() * 8) {
            shard.shrink_to_fit(|entry| entry.0);
        }
    }

    // The table itself uses the lowest and the highest bits.
    fn shard(&self, hash: u64) -> &InternerShard<T> {
        &self.shards[(hash >> 40) as usize % SHARDS]
    }
}
