//! The collector role: it takes updates, answers queries, lets ads expire and forwards them.

mod commands;
mod completeness;
mod departure;
mod forward;
mod incidents;
mod offline;
mod own_ad;
mod ownership;
mod persistent_ad_log;
mod query;
mod query_permits;
mod removal;
mod reply;
mod saved;
mod scan;
mod settings;
mod stamp;
mod stats;
mod update;
mod view;

use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::{CpuActivity, Daemon, LocalCollector};
use eyrie_host::now;
use eyrie_security::Peer;
use eyrie_store::{AdStore, CollectorOrigin};
use ownership::SenderAuthority;
use parking_lot::{Mutex, RwLock};
pub use persistent_ad_log::JournalError;
pub use saved::{CollectorContents, OwnAds, RestoreCounts, SavedAds, StartingCollector};
pub use settings::CollectorSettings;
use tokio::sync::Notify;
use tracing::warn;

pub struct Collector {
    daemon: Arc<Daemon>,
    store: Arc<AdStore>,
    completeness: Arc<completeness::ViewCompleteness>,
    /// What marks the ads that come in by this collector.
    origin: CollectorOrigin,
    /// The collector that this one is a view of.
    parent: Option<Arc<Collector>>,
    /// The parents outside this process.
    parent_links: RwLock<Vec<Arc<forward::ParentLink>>>,
    /// What the ads that it forwards are marked with.
    mark: String,
    settings: RwLock<Arc<CollectorSettings>>,
    reconfigured: Notify,
    stats: Mutex<stats::CollectorStats>,
    most_running: Mutex<own_ad::ByUniverse>,
    /// Where offline and absent ads are kept through a restart. Only the top has one.
    journal: Option<Mutex<persistent_ad_log::PersistentAdLog>>,
}

impl Collector {
    /// Starts the top of a tree, or a collector on its own.
    pub fn start(
        daemon: Arc<Daemon>,
        ads: CollectorContents,
        settings: CollectorSettings,
    ) -> Result<Arc<Self>, JournalError> {
        let opened = settings.journal.as_deref().map(persistent_ad_log::PersistentAdLog::open).transpose()?;
        let (journal, kept) = opened.unzip();
        let collector = Arc::new(Self { journal: journal.map(Mutex::new), ..Self::new(daemon, ads, settings) });
        collector.restore(kept.unwrap_or_default());
        collector.open();
        collector.daemon.spawn(collector.clone().expire_forever());
        Ok(collector)
    }

    pub fn reconfigure(self: &Arc<Self>, settings: CollectorSettings) {
        if self.parent.is_none() && settings.journal != self.settings().journal {
            warn!("the new COLLECTOR_PERSISTENT_AD_LOG takes effect at the next restart");
        }
        let is_policy_new = settings.forward != self.settings().forward;
        *self.settings.write() = Arc::new(settings);
        self.connect_parents(is_policy_new);
        self.reconfigured.notify_one();
    }

    pub async fn stop(self: &Arc<Self>) {
        self.completeness.close(now(), self.parent.is_none());
        self.withdraw_itself();
        self.finish_forwarding().await;
        self.off_thread(CpuActivity::Housekeeping, |collector| collector.save_offline_ads()).await;
    }

    /// The way in for the other daemons of this process.
    pub fn local(self: &Arc<Self>) -> LocalCollector {
        let socket = self.daemon.address().sockets().first().copied().unwrap_or(([127, 0, 0, 1], 0).into());
        let collector = self.clone();
        let peer = Peer::family(socket);
        Arc::new(move |command, ad, secrets| match commands::CommandAction::of(command) {
            Some(commands::CommandAction::Invalidate(kind)) => {
                collector.invalidate(kind, ad, &peer, SenderAuthority::AllAds).log(&peer)
            }
            _ => {
                let update = update::AdUpdate { command, ad: ad.clone(), secrets: secrets.clone(), private: None };
                if let Err(why) = collector.take_update(&update, &peer, SenderAuthority::AllAds) {
                    warn!("{command} from this process was refused: {why}");
                }
            }
        })
    }

    fn new(
        daemon: Arc<Daemon>,
        CollectorContents { store, completeness, mark }: CollectorContents,
        settings: CollectorSettings,
    ) -> Self {
        Self {
            daemon,
            mark: mark.text(),
            store,
            completeness,
            parent_links: RwLock::default(),
            origin: CollectorOrigin::default(),
            parent: None,
            stats: Mutex::new(stats::CollectorStats::new(now())),
            most_running: Mutex::default(),
            settings: RwLock::new(Arc::new(settings)),
            reconfigured: Notify::new(),
            journal: None,
        }
    }

    fn open(self: &Arc<Self>) {
        self.completeness.open(now(), self.settings().lifetime);
        commands::route(self);
        self.connect_parents(false);
        self.daemon.set_local_collector(Some(self.local()));
        self.daemon.spawn(self.clone().advertise_itself());
    }

    async fn expire_forever(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let housekeeping = |collector: &Self| {
                collector.expire(now());
                collector.save_offline_ads();
            };
            self.off_thread(CpuActivity::Housekeeping, housekeeping).await;
        }
    }

    /// Runs work that may take long where it cannot delay a connection.
    async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        activity: CpuActivity,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let collector = self.clone();
        eyrie_host::spawn_blocking(move || activity.count(|| work(&collector))).await.ok()
    }

    fn settings(&self) -> Arc<CollectorSettings> {
        self.settings.read().clone()
    }
}
