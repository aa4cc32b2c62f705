//! Passing ads on to the collectors outside this process that `CONDOR_VIEW_HOST` names, which are called parents.
//!
//! An update only notes its key in each parent's backlog. That parent's `task` sends whatever the store holds for the
//! key when its turn comes.

mod task;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::CpuActivity;
use eyrie_store::{AdKind, AdRecord};

use crate::Collector;
use crate::forward::backlog::{AdId, ForwardBacklog};
use crate::forward::item;
use crate::forward::link::ParentLink;

/// How long a collector that stops waits for its last invalidations to be sent.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

impl Collector {
    /// Starts a task for each new parent, and ends those of the parents that are no longer listed.
    pub(crate) fn connect_parents(self: &Arc<Self>) {
        let settings = self.settings();
        let mut parent_links = self.parent_links.write();
        for dropped in parent_links.extract_if(.., |link| !settings.parents.contains(&link.address)) {
            dropped.dismissed.notify_one();
        }
        for address in &settings.parents {
            if !parent_links.iter().any(|link| link.address == *address) {
                let link = Arc::new(ParentLink::new(address.clone()));
                self.daemon.spawn(CpuActivity::Forwarding.watch(Box::pin(task::serve(self.clone(), link.clone()))));
                parent_links.push(link);
            }
        }
    }

    /// Has every ad sent to the parents again, as after a change to what is forwarded.
    pub(crate) fn forward_everything(&self) {
        self.note(ForwardBacklog::fall_behind);
    }

    pub(crate) async fn finish_forwarding(&self) {
        let parent_links = std::mem::take(&mut *self.parent_links.write());
        let deadline = eyrie_host::Instant::now() + STOP_TIMEOUT;
        for link in parent_links {
            let mut is_busy = link.is_busy.subscribe();
            let is_done = |is_busy: &bool| !is_busy && !link.backlog.lock().has_work();
            // A parent that misses the last invalidations lets those ads expire.
            let _ = tokio::time::timeout_at(deadline, is_busy.wait_for(is_done)).await.is_ok();
        }
    }

    /// Queues an ad for the parents, once it is stored. `previous` is the version that it replaced.
    pub(crate) fn forward_update(&self, kind: &AdKind, key: &str, previous: Option<&AdRecord>) {
        for collector in self.forwarders() {
            let Some(record) = collector.get(kind, key) else { continue };
            let settings = collector.settings();
            let previous = previous.filter(|previous| collector.sees(previous));
            if settings.forward.covers(kind, &record.ad) && settings.forward.is_news(kind, previous, &record) {
                collector.note(|backlog| backlog.update((kind.clone(), key.into())));
            }
        }
    }

    /// Queues the invalidation of an ad that `query` has removed.
    pub(crate) fn forward_invalidation(&self, kind: &AdKind, record: &AdRecord, query: &Ad) {
        for collector in self.forwarders().filter(|collector| collector.settings().forward.covers(kind, &record.ad)) {
            let invalidation = item::invalidation(kind, &record.ad, query, &self.mark);
            collector.note(|backlog| backlog.invalidate((kind.clone(), record.key.clone()), invalidation.clone()));
        }
    }

    /// This collector and those above it, if they forward to another process.
    fn forwarders(&self) -> impl Iterator<Item = &Self> {
        self.lineage().filter(|collector| !collector.parent_links.read().is_empty())
    }

    fn note(&self, change: impl Fn(&mut ForwardBacklog)) {
        for link in self.parent_links.read().iter() {
            link.note(&change);
        }
    }

    /// Every ad that a parent should have. It takes a pass over the store.
    fn forwarded_ads(&self) -> Vec<AdId> {
        let settings = self.settings();
        let mut ids = Vec::new();
        for kind in self.store.kinds() {
            let ads = self.snapshot(&kind);
            let wanted = ads.iter().filter(|record| settings.forward.covers(&kind, &record.ad));
            // The parent makes its own stand-ins.
            let sent = wanted.filter(|record| !self.is_stand_in(&kind, record));
            ids.extend(sent.map(|record| (kind.clone(), record.key.clone())));
        }
        ids
    }

    /// Whether this is a startd ad that the collector made for an old startd, from its first slot.
    fn is_stand_in(&self, kind: &AdKind, record: &AdRecord) -> bool {
        let slot = (*kind == AdKind::StartDaemon).then(|| self.store.get(&AdKind::Slot, &record.key)).flatten();
        slot.is_some_and(|slot| crate::stamp::daemon_ad_for_old_startd(&slot.ad).is_some())
    }
}
