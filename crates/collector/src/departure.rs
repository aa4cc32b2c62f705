//! Noticing that a worker has died, long before its ads would expire.
//!
//! When a startd's connection ends, the startd is probed, and if it has gone its ads are removed. The connection
//! remembers the very records that it brought, so a newer ad from anywhere else is never taken for one of them.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};
use std::time::Duration;

use eyrie_daemon::{CommandRequest, ConnectionState, CpuActivity, ProbeResult};
use eyrie_host::hash::SipHashSet;
use eyrie_host::{HostLocal, now};
use eyrie_incidents::IncidentCause;
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord};
use eyrie_wire::Address;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tracing::{info, warn};

use crate::Collector;

/// Time for a dying worker's other sockets to close, or for a living one to send its ads again.
const PROBE_DELAY: Duration = Duration::from_secs(1);
const MAX_PENDING_PROBES: usize = 100_000;
/// One permit for each worker that has hung up and is yet to be probed.
static PROBE_PERMITS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(MAX_PENDING_PROBES));

/// What the collector remembers of one startd's connection.
struct StartdConnection {
    collector: Weak<Collector>,
    peer: Peer,
    /// Whether the sender is the startd that its ads describe, and no forwarder. `None` until the first ad.
    is_own: Option<bool>,
    records: SipHashSet<BroughtRecord>,
    /// At this size, `records` is cleared of those that were invalidated or have expired.
    prune_at: usize,
}

/// A record, compared by its address in memory, which is not reused while this lives.
struct BroughtRecord(Weak<AdRecord>);

/// What an update changed in the store.
pub(crate) struct StoredUpdate {
    pub(crate) kind: AdKind,
    pub(crate) key: String,
    pub(crate) replaced: Option<Arc<AdRecord>>,
}

impl Collector {
    /// Has the connection remember a startd's ad that it has just brought.
    pub(crate) fn watch_sender(self: &Arc<Self>, request: &mut CommandRequest, stored: &StoredUpdate) {
        if !matches!(stored.kind, AdKind::Slot | AdKind::StartDaemon) || !self.settings.read().probes {
            return;
        }
        let new = |peer: &Peer| StartdConnection {
            collector: Arc::downgrade(self),
            peer: peer.clone(),
            is_own: None,
            records: SipHashSet::default(),
            prune_at: 0,
        };
        let Some(connection) = request.connection_state(new).filter(|connection| connection.is_own != Some(false))
        else {
            return;
        };
        if let Some(record) = self.store.get(&stored.kind, &stored.key) {
            connection.note(&record, stored.replaced.as_ref());
        }
    }

    /// Probes a startd that has hung up, and removes its ads if it has gone.
    async fn remove_if_gone(self: Arc<Self>, connection: Box<StartdConnection>) {
        sleep(PROBE_DELAY).await;
        let latest = connection
            .current_ads_by_key(&self)
            .into_iter()
            .map(|(_, record)| record)
            .max_by_key(|record| record.ad.int("LastHeardFrom"));
        let Some(ad) = latest.map(|record| record.ad.clone()) else { return };
        let Some(text) = ad.string("MyAddress").map(String::from) else { return };
        let Ok(address) = Address::parse(&text) else { return };
        if !Box::pin(self.is_gone(&address, &connection)).await {
            return;
        }
        let mut slots = None;
        for (kind, record) in connection.current_ads_by_key(&self) {
            if record.ad.string("MyAddress").as_deref() == Some(&text) && self.remove_departed(&kind, &record) {
                *slots.get_or_insert(0) += i64::from(kind == AdKind::Slot);
            }
            tokio::task::consume_budget().await;
        }
        let Some(slots) = slots else { return };
        let what = format!("a startd has gone without a word; slots removed: {slots}");
        info!(peer = %connection.peer.socket(), "{what}");
        self.note_incident(IncidentCause::Died, &ad, Some(connection.peer.socket().ip()), &what);
        for collector in self.lineage() {
            let window = collector.settings.read().window;
            collector.stats.lock().count_departure(slots, now(), window);
        }
    }

    /// Probes the startd. A result that a passing state could also cause must be found twice, with a pause between.
    async fn is_gone(&self, address: &Address, connection: &StartdConnection) -> bool {
        let probe = async || {
            let settings = self.settings();
            if !settings.probes || connection.current_ads(self).next().is_none() {
                return ProbeResult::Inconclusive;
            }
            self.daemon.probe(address, connection.peer.socket().ip(), &settings.probe_brokers).await
        };
        match probe().await {
            ProbeResult::Gone => return true,
            ProbeResult::Inconclusive => return false,
            ProbeResult::TurnedAway => sleep(PROBE_DELAY).await,
            ProbeResult::NotRegistered => sleep(self.settings().reregistration).await,
        }
        probe().await != ProbeResult::Inconclusive
    }
}

impl StartdConnection {
    fn note(&mut self, record: &Arc<AdRecord>, replaced: Option<&Arc<AdRecord>>) {
        let address = || Address::parse(&record.ad.string("MyAddress")?).ok();
        if !*self.is_own.get_or_insert_with(|| address().is_some_and(|address| self.peer.is_startd_at(&address))) {
            return;
        }
        if let Some(replaced) = replaced {
            self.records.remove(&BroughtRecord(Arc::downgrade(replaced)));
        }
        if self.records.len() >= self.prune_at {
            self.records.retain(|brought| brought.0.strong_count() > 0);
            self.prune_at = self.records.len() * 5 / 4 + 2;
            self.records.shrink_to(self.prune_at);
        }
        self.records.insert(BroughtRecord(Arc::downgrade(record)));
    }

    /// As [`StartdConnection::current_ads`], but by key, since the order of the set depends on addresses in memory.
    fn current_ads_by_key(&self, collector: &Collector) -> Vec<(AdKind, Arc<AdRecord>)> {
        let mut ads: Vec<_> = self.current_ads(collector).collect();
        ads.sort_by(|(a_kind, a), (b_kind, b)| {
            (&a.key, *a_kind == AdKind::Slot).cmp(&(&b.key, *b_kind == AdKind::Slot))
        });
        ads
    }

    /// Those of its ads that the store still holds. An offline slot is left out, since a machine that is asleep is
    /// meant not to answer.
    fn current_ads<'a>(&'a self, collector: &'a Collector) -> impl Iterator<Item = (AdKind, Arc<AdRecord>)> + 'a {
        let records = self.records.iter().filter_map(|brought| brought.0.upgrade());
        records.filter(|record| record.ad.boolean("Offline") != Some(true)).filter_map(|record| {
            let holds =
                |kind: &AdKind| collector.store.get(kind, &record.key).is_some_and(|now| Arc::ptr_eq(&now, &record));
            Some(([AdKind::Slot, AdKind::StartDaemon].into_iter().find(holds)?, record))
        })
    }
}

impl ConnectionState for StartdConnection {
    fn hung_up(self: Box<Self>) {
        let Some(collector) = self.collector.upgrade().filter(|collector| self.current_ads(collector).next().is_some())
        else {
            return;
        };
        let Ok(permit) = PROBE_PERMITS.try_acquire() else {
            return warn!(
                "{MAX_PENDING_PROBES} workers are waiting to be probed, so the ads of others are left to expire"
            );
        };
        let probing = CpuActivity::Housekeeping.watch(Box::pin(collector.clone().remove_if_gone(self)));
        collector.daemon.spawn_for_peer(async move {
            probing.await;
            drop(permit);
        });
    }
}

impl PartialEq for BroughtRecord {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for BroughtRecord {}

impl Hash for BroughtRecord {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.as_ptr().hash(hasher);
    }
}
