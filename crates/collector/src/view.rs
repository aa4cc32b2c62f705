//! A sub-collector in the same process: not a copy of its ads, but those in the one store that came in by it.

use std::sync::Arc;

use eyrie_daemon::Daemon;
use eyrie_host::now;
use eyrie_store::{AdKind, AdRecord, AdSnapshot};

use crate::{Collector, CollectorContents, CollectorSettings};

impl Collector {
    /// Starts a sub-collector of `parent`. It has the ads of any earlier one with its entry in `DAEMON_LIST`.
    pub fn start_view(daemon: Arc<Daemon>, parent: &Arc<Self>, settings: CollectorSettings) -> Arc<Self> {
        let origin = parent.store.view(daemon.entry(), parent.origin);
        let ads = CollectorContents {
            store: parent.store.clone(),
            completeness: parent.completeness.clone(),
            ..CollectorContents::default()
        };
        let view = Self {
            origin,
            mark: parent.mark.clone(),
            parent: Some(parent.clone()),
            ..Self::new(daemon, ads, settings)
        };
        let view = Arc::new(view);
        view.open();
        view
    }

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

    /// A view's takes a pass over the whole table.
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
