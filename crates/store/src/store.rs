//! Looking up, replacing and expiring ads.

use std::sync::Arc;

use eyrie_host::hash::HashMap;
use parking_lot::{Mutex, RwLock};

use crate::origin::{self, CollectorOrigin, VisibleOrigins};
use crate::table::{self, AdTable, MAX_KINDS, StoreFull};
use crate::{AdKind, AdRecord, AdSnapshot};

/// The ads of a collector, or of a tree of collectors in one process.
///
/// Each lock in it is held only for a lookup or a few pointer copies, never while an ad is read or freed.
#[derive(Default)]
pub struct AdStore {
    tables: Mutex<HashMap<AdKind, AdTable>>,
    tree: RwLock<origin::ViewTree>,
}

impl AdStore {
    /// Registers a sub-collector, which is called a view, under `parent`. A name always gets the same origin.
    pub fn view(&self, name: &str, parent: CollectorOrigin) -> CollectorOrigin {
        self.tree.write().attach(name, parent)
    }

    /// Every view that there has been, with its name.
    pub fn views(&self) -> Vec<(CollectorOrigin, Box<str>)> {
        self.tree.read().views()
    }

    /// Whether `origin` is `view` or lies below it.
    pub fn is_within(&self, origin: CollectorOrigin, view: CollectorOrigin) -> bool {
        self.tree.read().is_within(origin, view)
    }

    /// All the origins for which [`AdStore::is_within`] is true, for asking about many ads without the lock.
    pub fn visible_from(&self, view: CollectorOrigin) -> VisibleOrigins {
        self.tree.read().visible_from(view)
    }

    /// The ads of one kind as they are now, however they change afterwards.
    pub fn snapshot(&self, kind: &AdKind) -> AdSnapshot {
        self.tables.lock().get(kind).map(AdTable::snapshot).unwrap_or_default()
    }

    pub fn get(&self, kind: &AdKind, key: &str) -> Option<Arc<AdRecord>> {
        self.tables.lock().get(kind)?.get(key).cloned()
    }

    /// The latest ad from the daemon at this `MyAddress`, with which its next ad can share most of its storage.
    pub fn latest_from(&self, kind: &AdKind, address: &str) -> Option<Arc<AdRecord>> {
        self.tables.lock().get(kind)?.latest_from(address).cloned()
    }

    /// Stores an ad, and gives the one that it replaces.
    pub fn put(&self, kind: &AdKind, record: AdRecord) -> Result<Option<Arc<AdRecord>>, StoreFull> {
        let address_hash = table::address_hash(&record);
        let mut tables = self.tables.lock();
        if let Some(table) = tables.get_mut(kind) {
            return table.put(record.into(), address_hash);
        }
        if tables.len() >= MAX_KINDS && matches!(kind, AdKind::Generic(_)) {
            return Err(StoreFull::Kinds);
        }
        tables.entry(kind.clone()).or_default().put(record.into(), address_hash)
    }

    /// Replaces `old` with `new`, or removes it. False, with nothing changed, if a newer ad has taken its place since
    /// it was read.
    pub fn replace(&self, kind: &AdKind, old: &Arc<AdRecord>, new: Option<AdRecord>) -> bool {
        let new = new.map(|new| (table::address_hash(&new), Arc::new(new)));
        let mut tables = self.tables.lock();
        let Some(table) = tables.get_mut(kind) else { return false };
        if !table.get(&old.key).is_some_and(|current| Arc::ptr_eq(current, old)) {
            return false;
        }
        match new {
            Some((address_hash, new)) => drop(table.put(new, address_hash)),
            None => table.remove(&old.key),
        }
        if table.is_empty() {
            tables.remove(kind);
        }
        true
    }

    /// Every kind of which there is an ad.
    pub fn kinds(&self) -> Vec<AdKind> {
        self.tables.lock().keys().cloned().collect()
    }

    pub fn count(&self, kind: &AdKind) -> usize {
        self.tables.lock().get(kind).map_or(0, AdTable::len)
    }

    /// The ads whose time is up, for the caller to [`AdStore::replace`]. It costs next to nothing while there are none.
    pub fn expired(&self, kind: &AdKind, now: i64) -> Vec<Arc<AdRecord>> {
        let Some(snapshot) = self.tables.lock().get_mut(kind).and_then(|table| table.begin_sweep(now)) else {
            return Vec::new();
        };
        let mut expired = Vec::new();
        let mut soonest = i64::MAX;
        for record in snapshot.iter() {
            if record.expires < now { expired.push(record.clone()) } else { soonest = soonest.min(record.expires) }
        }
        if let Some(table) = self.tables.lock().get_mut(kind) {
            table.expect_expiry(soonest);
        }
        expired
    }
}
