//! The attribute names of an ad in their order, with a hash index. All ads with the same names share one list.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Name;
use crate::intern::{self, Interner};

/// An interned list of distinct names. A name's position is also the position of its value.
pub(super) struct NameList {
    names: Box<[Name]>,
    /// A hash table with open addressing. Each entry is a position in `names`.
    index: Box<[u16]>,
    hash: u64,
}

const VACANT: u16 = u16::MAX;

static NAME_LISTS: Interner<NameList> = Interner::new();

impl NameList {
    /// Finds or makes the list of these names, of which there must be fewer than 65,535. Returns `None` if a name
    /// occurs twice.
    pub(super) fn of<'a>(names: impl ExactSizeIterator<Item = &'a str> + Clone) -> Option<Arc<Self>> {
        let hash = names.clone().fold(intern::hash(b""), |all, name| {
            (all.rotate_left(23) ^ intern::hash(name.as_bytes())).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        if let Some(known) = NAME_LISTS.find(hash, |known| known.names.iter().map(Name::as_str).eq(names.clone())) {
            return Some(known);
        }
        let names: Box<[Name]> = names.map(Name::new).collect();
        let mut index = vec![VACANT; (names.len() * 3 / 2 + 1).next_power_of_two()].into_boxed_slice();
        let mask = index.len() - 1;
        for (position, name) in names.iter().enumerate() {
            let mut bucket = name.folded_hash() as usize & mask;
            while index[bucket] != VACANT {
                if names[usize::from(index[bucket])] == *name {
                    return None;
                }
                bucket = (bucket + 1) & mask;
            }
            index[bucket] = position as u16;
        }
        Some(NAME_LISTS.add(hash, Self { names, index, hash }))
    }

    /// Keeps a short list alive for a while after its last ad has gone. Every job's ad passes through the same dozen
    /// lists, which would otherwise be rebuilt for each job.
    pub(super) fn keep(self: &Arc<Self>) {
        static RECENT: [Mutex<Option<Arc<NameList>>>; 256] = [const { Mutex::new(None) }; 256];
        if self.names.len() <= 128 {
            RECENT[(self.hash >> 56) as usize].lock().replace(self.clone());
        }
    }

    pub(super) fn names(&self) -> &[Name] {
        &self.names
    }

    pub(super) fn find(&self, folded_hash: u64, is_wanted: impl Fn(&Name) -> bool) -> Option<(usize, &Name)> {
        let mask = self.index.len() - 1;
        let mut bucket = folded_hash as usize & mask;
        loop {
            // The index always has a vacancy, and that is past the end of `names`.
            let position = usize::from(self.index[bucket]);
            let name = self.names.get(position)?;
            if name.folded_hash() == folded_hash && is_wanted(name) {
                return Some((position, name));
            }
            bucket = (bucket + 1) & mask;
        }
    }

    /// The position of a name in any case, and its spelling in this list.
    pub(super) fn position(&self, name: &str) -> Option<(usize, &Name)> {
        self.find(crate::name::folded_hash(name), |candidate| candidate.is(name))
    }
}

impl Drop for NameList {
    fn drop(&mut self) {
        NAME_LISTS.forget(self.hash, self);
    }
}
