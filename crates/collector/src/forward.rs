//! Passing ads on to the collectors that `CONDOR_VIEW_HOST` names outside this process.
//!
//! An update only notes its key in each parent's backlog. That parent's task sends whatever the store holds for the
//! key when its turn comes.

mod backlog;
mod courier;
mod delta;
mod inlet;
mod item;
mod policy;
#[cfg(test)]
mod tests;
pub(crate) mod trail;

use std::sync::Arc;
use std::time::Duration;

use backlog::{AdId, ForwardBacklog};
use eyrie_classad::Ad;
use eyrie_daemon::CpuActivity;
use eyrie_store::{AdKind, AdRecord};
use eyrie_wire::Address;
use parking_lot::Mutex;
pub(crate) use policy::ForwardPolicy;
use tokio::sync::{Notify, watch};

use crate::Collector;

/// How long the last invalidations get to leave.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

/// What a collector shares with the task that serves one parent.
pub(crate) struct ParentLink {
    address: Address,
    backlog: Mutex<ForwardBacklog>,
    woken: Notify,
    /// Whether the task is sending to a parent that answers.
    is_busy: watch::Sender<bool>,
    dismissed: Notify,
}

impl Collector {
    /// Keeps the connections to parents that are still listed.
    pub(crate) fn connect_parents(self: &Arc<Self>, is_policy_new: bool) {
        let settings = self.settings();
        let mut parent_links = self.parent_links.write();
        for dropped in parent_links.extract_if(.., |link| !settings.parents.contains(&link.address)) {
            dropped.dismissed.notify_one();
        }
        if is_policy_new {
            parent_links.iter().for_each(|link| link.note(ForwardBacklog::fall_behind));
        }
        for address in &settings.parents {
            if !parent_links.iter().any(|link| link.address == *address) {
                let link = Arc::new(ParentLink::new(address.clone()));
                self.daemon.spawn(CpuActivity::Forwarding.watch(Box::pin(courier::serve(self.clone(), link.clone()))));
                parent_links.push(link);
            }
        }
    }

    pub(crate) async fn finish_forwarding(&self) {
        let parent_links = std::mem::take(&mut *self.parent_links.write());
        let deadline = eyrie_host::Instant::now() + STOP_TIMEOUT;
        for link in parent_links {
            let mut is_busy = link.is_busy.subscribe();
            let is_done = |is_busy: &bool| !is_busy && !link.backlog.lock().has_work();
            let _ = tokio::time::timeout_at(deadline, is_busy.wait_for(is_done)).await.is_ok();
        }
    }

    /// Call it once the ad is stored. `previous` is the version that it replaced.
    pub(crate) fn forward_update(&self, kind: &AdKind, key: &str, previous: Option<&AdRecord>) {
        for collector in self.forwarders() {
            let (settings, Some(record)) = (collector.settings(), collector.get(kind, key)) else { continue };
            let previous = previous.filter(|previous| collector.sees(previous));
            if settings.forward.covers(kind, &record.ad) && settings.forward.is_news(kind, previous, &record) {
                collector.note(|backlog| backlog.update((kind.clone(), key.into())));
            }
        }
    }

    /// Call it once `query` has removed the ad.
    pub(crate) fn forward_invalidation(&self, kind: &AdKind, record: &AdRecord, query: &Ad) {
        for collector in self.forwarders().filter(|collector| collector.settings().forward.covers(kind, &record.ad)) {
            let invalidation = item::invalidation(kind, &record.ad, query, &self.mark);
            collector.note(|backlog| backlog.invalidate((kind.clone(), record.key.clone()), invalidation.clone()));
        }
    }

    fn forwarders(&self) -> impl Iterator<Item = &Self> {
        self.lineage().filter(|collector| !collector.parent_links.read().is_empty())
    }

    fn note(&self, change: impl Fn(&mut ForwardBacklog)) {
        self.parent_links.read().iter().for_each(|link| link.note(&change));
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

    fn is_stand_in(&self, kind: &AdKind, record: &AdRecord) -> bool {
        let slot = (*kind == AdKind::StartDaemon).then(|| self.store.get(&AdKind::Slot, &record.key)).flatten();
        slot.is_some_and(|slot| crate::stamp::daemon_ad_for_old_startd(&slot.ad).is_some())
    }
}

impl ParentLink {
    fn new(address: Address) -> Self {
        let (backlog, woken, is_busy, dismissed) = Default::default();
        Self { address, backlog, woken, is_busy, dismissed }
    }

    fn note(&self, change: impl Fn(&mut ForwardBacklog)) {
        change(&mut self.backlog.lock());
        self.woken.notify_one();
    }
}
