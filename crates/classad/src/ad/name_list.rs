//! The names of a table in their order, with an index. All tables with the same names share one.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Name;
use crate::intern::{self, Interner};

pub(super) struct NameList {
    names: Box<[Name]>,
    /// Open addressing; each entry is a position in `names`.
    index: Box<[u16]>,
    hash: u64,
}

const VACANT: u16 = u16::MAX;

static NAME_LISTS: Interner<NameList> = Interner::new();

impl NameList {
    /// `None` if a name occurs twice. There must be fewer than 65,535 names.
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

    /// Keeps a short one for a while. Every job's ad passes through the same dozen, and each would else be made anew.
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

    pub(super) fn position(&self, name: &str) -> Option<(usize, &Name)> {
        self.find(crate::name::folded_hash(name), |candidate| candidate.is(name))
    }
}

impl Drop for NameList {
    fn drop(&mut self) {
        NAME_LISTS.forget(self.hash, self);
    }
}
