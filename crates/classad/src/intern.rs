//! Interning: one shared copy of each distinct value, which is freed with its last user.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock, Weak};

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use parking_lot::Mutex;

const SHARDS: usize = 32;

/// The hash by which values are interned. It is seeded at random, so that a peer cannot choose keys that collide.
pub(crate) fn hash(bytes: &[u8]) -> u64 {
    static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::default);
    SEED.hash_one(bytes)
}

/// A table of weak references, sharded so that threads seldom wait. `T` must call [`Interner::forget`] when it is
/// dropped.
pub(crate) struct Interner<T> {
    shards: [InternerShard<T>; SHARDS],
}

type InternerShard<T> = Mutex<HashTable<(u64, Weak<T>)>>;

impl<T> Interner<T> {
    pub(crate) const fn new() -> Self {
        Self { shards: [const { Mutex::new(HashTable::new()) }; SHARDS] }
    }

    /// The live value with this hash, if `is_wanted` accepts it.
    pub(crate) fn find(&self, hash: u64, is_wanted: impl FnOnce(&T) -> bool) -> Option<Arc<T>> {
        // The candidate is compared outside the lock, because dropping its last reference would take the lock again.
        let found =
            self.shard(hash).lock().iter_hash(hash).filter(|entry| entry.0 == hash).find_map(|entry| entry.1.upgrade());
        found.filter(|found| is_wanted(found))
    }

    /// Interns a value that [`Interner::find`] missed. Two threads may both miss and both add: that costs a duplicate,
    /// never a wrong answer.
    pub(crate) fn add(&self, hash: u64, value: T) -> Arc<T> {
        let value = Arc::new(value);
        self.shard(hash).lock().insert_unique(hash, (hash, Arc::downgrade(&value)), |entry| entry.0);
        value
    }

    /// Removes the entry of a value that is being dropped.
    pub(crate) fn forget(&self, hash: u64, value: &T) {
        let mut shard = self.shard(hash).lock();
        if let Ok(entry) = shard.find_entry(hash, |entry| std::ptr::eq(entry.1.as_ptr(), value)) {
            entry.remove();
        }
        if shard.capacity() > 64.max(shard.len() * 8) {
            shard.shrink_to_fit(|entry| entry.0);
        }
    }

    /// Chooses a shard by the middle bits of the hash, since the table itself uses the lowest and the highest.
    fn shard(&self, hash: u64) -> &InternerShard<T> {
        &self.shards[(hash >> 40) as usize % SHARDS]
    }
}
