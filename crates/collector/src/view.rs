//! Sub-collectors in the same process, which are called views. A view has no copies of its own: it sees those ads of
//! the shared store that came in by it or by a view below it.

use std::sync::Arc;

use eyrie_host::now;
use eyrie_store::{AdKind, AdRecord, AdSnapshot};

use crate::Collector;

impl Collector {
    /// This collector, its parent, and so on to the top.
    pub(crate) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |collector| collector.parent.as_deref())
    }

    pub(crate) fn top(&self) -> &Self {
        self.lineage().last().unwrap_or(self)
    }

    pub(crate) fn sees(&self, record: &AdRecord) -> bool {
        self.parent.is_none() || record.origin == self.origin || self.store.is_within(record.origin, self.origin)
    }

    pub(crate) fn get(&self, kind: &AdKind, key: &str) -> Option<Arc<AdRecord>> {
        self.store.get(kind, key).filter(|record| self.sees(record))
    }

    /// The ads of one kind that this collector sees. For a view, that takes a pass over the whole table.
    pub(crate) fn snapshot(&self, kind: &AdKind) -> AdSnapshot {
        let all = self.store.snapshot(kind);
        if self.parent.is_none() {
            return all;
        }
        // The top removes expired ads, but it may be switched off.
        let visible = self.store.visible_from(self.origin);
        let now = now();
        all.iter().filter(|record| visible.has(record.origin) && record.expires >= now).cloned().collect()
    }

    pub(crate) fn count(&self, kind: &AdKind) -> usize {
        if self.parent.is_none() { self.store.count(kind) } else { self.snapshot(kind).iter().count() }
    }

    /// Whether a collector ad of this name would take the place of one from higher up the tree.
    pub(crate) fn is_name_of_ancestor(&self, name: &str) -> bool {
        self.lineage().skip(1).any(|ancestor| ancestor.name() == name)
    }
}
