//! Hash tables whose seeds come from the host, so that a simulation visits their entries in the same order each time.

use std::hash::{BuildHasher, DefaultHasher, Hasher};

use foldhash::SharedSeed;
use foldhash::fast::{FoldHasher, SeedableRandomState};

use crate::simulated;

pub type HashMap<K, V> = std::collections::HashMap<K, V, FastState>;
pub type HashSet<T> = std::collections::HashSet<T, FastState>;
/// For keys that a stranger can choose.
pub type SipHashMap<K, V> = std::collections::HashMap<K, V, SipState>;
pub type SipHashSet<T> = std::collections::HashSet<T, SipState>;

/// Builds fast hashers, for keys that only the pool's own daemons and users choose.
#[derive(Clone, Debug)]
pub struct FastState(SeedableRandomState);

/// Builds SipHash hashers with a secret key, so that nobody can choose keys that collide.
#[derive(Clone)]
pub struct SipState {
    key: [u64; 2],
}

impl Default for FastState {
    fn default() -> Self {
        match simulated::with(|host| host.hash_seed()) {
            Some(seed) => Self(SeedableRandomState::with_seed(seed, SharedSeed::global_fixed())),
            None => Self(SeedableRandomState::random()),
        }
    }
}

impl BuildHasher for FastState {
    type Hasher = FoldHasher<'static>;

    #[inline]
    fn build_hasher(&self) -> Self::Hasher {
        self.0.build_hasher()
    }
}

impl Default for SipState {
    fn default() -> Self {
        if let Some(seed) = simulated::with(|host| host.hash_seed()) {
            return Self { key: [seed, !seed] };
        }
        let random = std::hash::RandomState::new();
        Self { key: [0, 1].map(|half| random.hash_one(half)) }
    }
}

impl BuildHasher for SipState {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        let mut hasher = DefaultHasher::new();
        for half in self.key {
            hasher.write_u64(half);
        }
        hasher
    }
}
