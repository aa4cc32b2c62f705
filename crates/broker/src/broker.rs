//! The state that the broker's command handlers and tasks share.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_host::hash::SipHashMap;
use eyrie_wire::Address;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::ccbid_table::CcbIdTable;
use crate::hang_ups::RecentHangUps;
use crate::request_queue::RequestQueue;
use crate::settings::BrokerSettings;
use crate::stats::BrokerStats;

/// The pause after the reconnect file could not be written.
const SAVE_RETRY_PAUSE: Duration = Duration::from_secs(60);

/// A running broker. Each collector has one.
pub struct Broker {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) settings: RwLock<Arc<BrokerSettings>>,
    pub(crate) reconfigured: Notify,
    /// The request queue of each target that is connected, by its CCBID. `None` while the broker is off.
    pub(crate) targets: Mutex<Option<SipHashMap<u64, Arc<RequestQueue>>>>,
    pub(crate) hang_ups: Mutex<RecentHangUps>,
    /// It is opened for the first target, so that a broker that nobody uses has no task and no file.
    pub(crate) ccbids: OnceLock<Arc<CcbIdTable>>,
    pub(crate) stats: BrokerStats,
}

impl Broker {
    pub(crate) fn new(daemon: Arc<Daemon>, settings: BrokerSettings) -> Self {
        Self {
            daemon,
            targets: Mutex::new(settings.enabled.then(SipHashMap::default)),
            stats: BrokerStats::new(settings.window),
            settings: RwLock::new(Arc::new(settings)),
            reconfigured: Notify::new(),
            hang_ups: Mutex::new(RecentHangUps::new()),
            ccbids: OnceLock::new(),
        }
    }

    /// The broker's own address, at which anyone can dial it.
    pub(crate) fn address(&self) -> Address {
        self.daemon.address().without("CCBID").without("PrivAddr").without("PrivNet")
    }

    pub(crate) fn settings(&self) -> Arc<BrokerSettings> {
        self.settings.read().clone()
    }

    /// The table of CCBIDs, which the first call reads from the reconnect file.
    pub(crate) async fn ccbids(self: &Arc<Self>) -> &Arc<CcbIdTable> {
        let ccbids = self.ccbids.get_or_init(|| {
            let ccbids = CcbIdTable::at(self.settings().file(&self.address()));
            self.daemon.spawn(self.clone().save_and_sweep(ccbids.clone()));
            ccbids
        });
        ccbids.load().await;
        ccbids
    }

    /// Saves the table whenever it changes, and forgets the targets that have been away for too long.
    async fn save_and_sweep(self: Arc<Self>, ccbids: Arc<CcbIdTable>) {
        let mut swept = Instant::now();
        loop {
            let interval = self.settings().sweep_interval;
            tokio::select! {
                () = ccbids.changed() => {}
                () = self.reconfigured.notified() => continue,
                () = tokio::time::sleep_until(swept + interval) => {
                    swept = Instant::now();
                    ccbids.sweep(2 * interval);
                }
            }
            while !ccbids.save().await {
                tokio::time::sleep(SAVE_RETRY_PAUSE).await;
                ccbids.sweep(2 * interval);
            }
        }
    }
}
