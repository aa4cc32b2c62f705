//! The connection broker (CCB), through which a daemon behind a NAT or a firewall can be reached.
//!
//! 1. Such a daemon, the `target`, registers and keeps its connection open. It gets a CCBID from the `ccbid_table`,
//!    which the `reconnect_file` carries through a restart.
//! 2. Whoever wants to reach it sends a `request` with that CCBID, which waits in the target's `request_queue`.
//! 3. The target then connects to the requester. If the requester cannot be dialled either, both connect to the broker,
//!    which serves as a `relay`.
//!
//! `broker` is the state that those share. `presence` tells the collector whether a target is still there, with the
//! help of `hang_ups`.

mod broker;
mod ccbid_table;
mod hang_ups;
mod presence;
mod reconnect_file;
mod refusal;
mod relay;
mod request;
mod request_queue;
mod settings;
mod stats;
mod target;

use std::sync::Arc;

pub use broker::Broker;
use eyrie_daemon::{AccessLevel, Daemon};
use eyrie_host::hash::SipHashMap;
use eyrie_wire::Command;
pub use settings::BrokerSettings;
use tracing::warn;

/// Who may register. A glidein may hold no more than the right to advertise itself.
const TARGETS: &[AccessLevel] =
    &[AccessLevel::Daemon, AccessLevel::AdvertiseStartd, AccessLevel::AdvertiseSchedd, AccessLevel::AdvertiseMaster];

impl Broker {
    /// Starts to serve `CCB_REGISTER` and `CCB_REQUEST`, and adds the broker's statistics to the daemon's ad.
    pub fn start(daemon: Arc<Daemon>, settings: BrokerSettings) -> Arc<Self> {
        let broker = Arc::new(Self::new(daemon, settings));
        Daemon::add_local_broker(&broker);
        let this = broker.clone();
        broker.daemon.route(&[Command::CCB_REGISTER], TARGETS, move |request| this.clone().register(request));
        let this = broker.clone();
        broker
            .daemon
            .route(&[Command::CCB_REQUEST], &[AccessLevel::Read], move |request| this.clone().request(request));
        let weak = Arc::downgrade(&broker);
        broker.daemon.extend_ad(move |ad| {
            if let Some(broker) = weak.upgrade() {
                broker.stats.write(ad, broker.ccbids.get().map_or(0, |ccbids| ccbids.len()));
            }
        });
        broker
    }

    /// Takes new settings. Only a new place for the reconnect file needs a restart.
    pub fn reconfigure(&self, settings: BrokerSettings) {
        if self.ccbids.get().is_some_and(|ccbids| ccbids.path() != settings.file(&self.address())) {
            warn!("the new place of the CCB reconnect file takes effect at the next restart");
        }
        if settings.enabled {
            self.targets.lock().get_or_insert_default();
        } else {
            self.hang_up();
        }
        self.stats.set_window(settings.window);
        *self.settings.write() = Arc::new(settings);
        self.reconfigured.notify_one();
        for queue in self.targets.lock().iter().flat_map(SipHashMap::values) {
            queue.wake();
        }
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
        for queue in targets.iter().flat_map(SipHashMap::values) {
            queue.close();
        }
    }
}
