//! The broker role (CCB). A daemon that cannot be dialled, the target, keeps a connection open to here. A requester
//! asks over that for the target to connect to it, or, if it cannot be dialled either, to be relayed.

mod ccbid_table;
mod hang_ups;
mod reconnect_file;
mod relay;
mod request;
mod request_queue;
mod settings;
mod stats;
mod target;

use std::sync::{Arc, OnceLock};

use eyrie_daemon::{AccessLevel, Daemon};
use eyrie_host::hash::SipHashMap;
use eyrie_wire::{Address, Command};
use parking_lot::{Mutex, RwLock};
pub use settings::BrokerSettings;
use tokio::sync::Notify;
use tracing::warn;

use crate::ccbid_table::CcbIdTable;
use crate::hang_ups::RecentHangUps;
use crate::request_queue::RequestQueue;
use crate::stats::BrokerStats;

/// A pilot may hold no more than the right to advertise itself.
const TARGETS: &[AccessLevel] =
    &[AccessLevel::Daemon, AccessLevel::AdvertiseStartd, AccessLevel::AdvertiseSchedd, AccessLevel::AdvertiseMaster];

pub struct Broker {
    daemon: Arc<Daemon>,
    settings: RwLock<Arc<BrokerSettings>>,
    reconfigured: Notify,
    /// The targets that are connected, by id. `None` while the broker is off.
    targets: Mutex<Option<SipHashMap<u64, Arc<RequestQueue>>>>,
    hang_ups: Mutex<RecentHangUps>,
    /// Opened for the first target, so that a broker that nobody uses has no task and no file.
    ccbids: OnceLock<Arc<CcbIdTable>>,
    stats: BrokerStats,
}

impl Broker {
    pub fn start(daemon: Arc<Daemon>, settings: BrokerSettings) -> Arc<Self> {
        let broker = Arc::new(Self {
            daemon,
            targets: Mutex::new(settings.enabled.then(SipHashMap::default)),
            stats: BrokerStats::new(settings.window),
            settings: RwLock::new(Arc::new(settings)),
            reconfigured: Notify::new(),
            hang_ups: Mutex::new(RecentHangUps::new()),
            ccbids: OnceLock::new(),
        });
        Daemon::add_local_broker(&broker);
        let one = broker.clone();
        let two = broker.clone();
        let three = Arc::downgrade(&broker);
        broker.daemon.route(&[Command::CCB_REGISTER], TARGETS, move |request| one.clone().register(request));
        broker.daemon.route(&[Command::CCB_REQUEST], &[AccessLevel::Read], move |request| two.clone().request(request));
        broker.daemon.describe_also(move |ad| {
            if let Some(broker) = three.upgrade() {
                broker.stats.write(ad, broker.ccbids.get().map_or(0, |ccbids| ccbids.len()));
            }
        });
        broker
    }

    pub fn reconfigure(&self, settings: BrokerSettings) {
        if self.ccbids.get().is_some_and(|ccbids| ccbids.path() != settings.file(&self.address())) {
            warn!("the new place of the CCB reconnect file takes effect at the next restart");
        }
        match settings.enabled {
            true => _ = self.targets.lock().get_or_insert_default(),
            false => self.hang_up(),
        }
        self.stats.set_window(settings.window);
        *self.settings.write() = Arc::new(settings);
        self.reconfigured.notify_one();
        self.targets.lock().iter().flat_map(SipHashMap::values).for_each(|queue| queue.wake());
    }

    /// Disconnects the targets, and saves their ids.
    pub async fn stop(&self) {
        self.hang_up();
        if let Some(ccbids) = self.ccbids.get() {
            ccbids.save().await;
        }
    }

    fn hang_up(&self) {
        let targets = self.targets.lock().take();
        targets.iter().flat_map(SipHashMap::values).for_each(|queue| queue.close());
    }

    /// Where anyone can dial it.
    fn address(&self) -> Address {
        self.daemon.address().without("CCBID").without("PrivAddr").without("PrivNet")
    }

    fn settings(&self) -> Arc<BrokerSettings> {
        self.settings.read().clone()
    }
}
