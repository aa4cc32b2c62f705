//! Hands a daemon's ads to all of its collectors, none of which can hold up the daemon or another collector.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_host::Instant;
use eyrie_wire::{Address, Command};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tracing::warn;

use crate::collector_updater::CollectorUpdater;
use crate::dispatcher::CommandDispatcher;
use crate::settings::CommonSettings;

/// How long a daemon that stops waits for its last ads to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// In seconds. A new capability is made six times in this time.
const CAPABILITY_LIFETIME: i64 = 3600;
/// The commands that send a daemon's own ad, and those that withdraw it.
const OWN_AD_UPDATES: [Command; 4] =
    [Command::UPDATE_MASTER_AD, Command::UPDATE_COLLECTOR_AD, Command::UPDATE_NEGOTIATOR_AD, Command::UPDATE_SCHEDD_AD];
const OWN_AD_INVALIDATIONS: [Command; 4] = [
    Command::INVALIDATE_MASTER_ADS,
    Command::INVALIDATE_COLLECTOR_ADS,
    Command::INVALIDATE_NEGOTIATOR_ADS,
    Command::INVALIDATE_SCHEDD_ADS,
];

/// Takes updates and invalidations for the collector in this process.
pub type LocalCollector = Arc<dyn Fn(Command, &Ad, &Secrets) + Send + Sync>;

pub(crate) struct Advertiser {
    dispatcher: Arc<CommandDispatcher>,
    local_collector: Mutex<Option<LocalCollector>>,
    updaters: Mutex<Vec<CollectorUpdater>>,
    sequence_number: AtomicI64,
    /// The daemon's own ad, unless it has been withdrawn.
    own_ad: Mutex<Option<(Command, Ad)>>,
    /// It is `None` when a new one must be made.
    capability: Mutex<Option<AdminCapability>>,
    hang_ups: Arc<Notify>,
    has_advertised: watch::Sender<bool>,
}

/// The private attribute by which the pool's administrators may command this daemon.
struct AdminCapability {
    secrets: Secrets,
    renewal_time: i64,
}

impl Advertiser {
    pub(crate) fn new(dispatcher: Arc<CommandDispatcher>) -> Self {
        Self {
            dispatcher,
            local_collector: Mutex::default(),
            updaters: Mutex::default(),
            sequence_number: AtomicI64::default(),
            own_ad: Mutex::default(),
            capability: Mutex::default(),
            hang_ups: Arc::default(),
            has_advertised: watch::Sender::new(false),
        }
    }

    /// Follows `COLLECTOR_HOST`, and keeps the connections to the collectors that are still listed.
    pub(crate) fn reconfigure(&self, settings: &CommonSettings) {
        *self.capability.lock() = None;
        let mut updaters = self.updaters.lock();
        let mut old = std::mem::take(&mut *updaters);
        for address in &settings.collectors {
            let protocol = settings.update_protocol(address);
            let kept = old.iter().position(|updater| updater.address() == address && updater.protocol == protocol);
            updaters.push(match kept {
                Some(index) => old.swap_remove(index),
                None => CollectorUpdater::start(&self.dispatcher.client, address, protocol, self.hang_ups.clone()),
            });
        }
    }

    pub(crate) fn set_local_collector(&self, collector: Option<LocalCollector>) {
        *self.local_collector.lock() = collector;
    }

    pub(crate) fn advertise(&self, command: Command, mut ad: Ad, mut secrets: Secrets) {
        if OWN_AD_INVALIDATIONS.contains(&command) {
            *self.own_ad.lock() = None;
        } else if OWN_AD_UPDATES.contains(&command) {
            // The ad is kept before the address is read, so that no change of address slips between the two.
            *self.own_ad.lock() = Some((command, ad.clone()));
            let sequence_number = self.sequence_number.fetch_add(1, Relaxed) + 1;
            ad = with_address(&ad, &self.dispatcher.address()).set("UpdateSequenceNumber", sequence_number).build();
            secrets = self.admin_capability();
        } else if command == Command::UPDATE_STARTD_AD {
            secrets = secrets.merged(&self.admin_capability());
        }
        let local_collector = self.local_collector.lock().clone();
        if let Some(collector) = local_collector {
            collector(command, &ad, &secrets);
        }
        for updater in &*self.updaters.lock() {
            updater.post(command, ad.clone(), secrets.clone());
        }
        if !*self.has_advertised.borrow() {
            self.has_advertised.send_replace(true);
        }
    }

    /// Sends the daemon's own ad again, since nobody can reach it at the old address.
    pub(crate) fn note_new_address(&self) {
        *self.capability.lock() = None;
        let own_ad = self.own_ad.lock().clone();
        if let Some((command, ad)) = own_ad {
            self.advertise(command, ad, Secrets::default());
        }
    }

    pub(crate) async fn first_update_sent(&self) {
        // The wait cannot fail, since `self` holds the sender.
        let _ = self.has_advertised.subscribe().wait_for(|has_advertised| *has_advertised).await;
        let waits = Vec::from_iter(self.updaters.lock().iter().map(CollectorUpdater::flushed_or_failing));
        for wait in waits {
            wait.await;
        }
    }

    pub(crate) async fn collector_hung_up(&self) {
        self.hang_ups.notified().await;
    }

    /// For how long the updates to every collector have been failing.
    pub(crate) fn failing_for(&self) -> Duration {
        self.updaters.lock().iter().map(CollectorUpdater::failing_for).min().unwrap_or_default()
    }

    /// Gives the queued ads a moment to leave, and closes the connections.
    pub(crate) async fn finish(&self) {
        self.set_local_collector(None);
        let updaters = std::mem::take(&mut *self.updaters.lock());
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        for updater in &updaters {
            // A collector that misses an invalidation lets the ad expire instead.
            let _ = tokio::time::timeout_at(deadline, updater.flushed()).await;
        }
    }

    fn admin_capability(&self) -> Secrets {
        let mut capability = self.capability.lock();
        let now = eyrie_host::now();
        capability.take_if(|capability| capability.renewal_time <= now);
        let make = || {
            let daemon = &*self.dispatcher;
            let made = daemon.security().admin_capability(&daemon.address(), daemon, CAPABILITY_LIFETIME);
            let secrets = made.inspect_err(|why| warn!("remote administration is off: {why}")).unwrap_or_default();
            AdminCapability { secrets, renewal_time: now + CAPABILITY_LIFETIME / 6 }
        };
        capability.get_or_insert_with(make).secrets.clone()
    }
}

/// An ad names its daemon's address under `MyAddress`, and under older names such as `MasterIpAddr`.
fn with_address(ad: &Ad, address: &Address) -> AdBuilder {
    let mut edited = ad.edit();
    let old = ad.attribute("MyAddress").map(|old| old.text());
    let new = address.to_string();
    for attribute in ad.iter().filter(|attribute| Some(attribute.text()) == old) {
        edited.set(attribute.name().as_str(), new.as_str());
    }
    edited
}
