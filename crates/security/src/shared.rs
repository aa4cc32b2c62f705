//! One copy of something costly, such as a parsed map file, for all the daemons of a process whose knobs agree.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Values by the knobs that describe them. A value lives as long as some daemon's settings hold it.
pub(crate) struct SharedByKnobs<K, V>(Mutex<Vec<(K, Weak<V>)>>);

impl<K: PartialEq, V> SharedByKnobs<K, V> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The live value for this key, or else a new one from `make`.
    pub(crate) fn find_or<E>(&self, key: K, make: impl FnOnce(&K) -> Result<V, E>) -> Result<Arc<V>, E> {
        let mut entries = self.0.lock();
        entries.retain(|(_, value)| value.strong_count() > 0);
        if let Some(value) = entries.iter().filter(|(other, _)| *other == key).find_map(|(_, value)| value.upgrade()) {
            return Ok(value);
        }
        let value = Arc::new(make(&key)?);
        entries.push((key, Arc::downgrade(&value)));
        Ok(value)
    }
}
