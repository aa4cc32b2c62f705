//! The collector, which keeps the ads of the pool's daemons in an [`eyrie_store::AdStore`] and answers queries for
//! them.
//!
//! `routes` gives each of the `commands` to its handler. An ad's life is:
//!
//! 1. `update` takes it in, if `admission` and `ownership` allow, and adds what `stamp` says.
//! 2. `forward_sender` passes it on to `CONDOR_VIEW_HOST`. An Eyrie there takes it in by `forward_receiver`.
//! 3. `reply` answers a `query` for it, by a `scan` of the store, once `query_permits` has room.
//! 4. `removal` lets it expire or be invalidated, and `departure` removes it early if its startd has died.
//! 5. `offline` may keep it as absent, in the `persistent_ad_log`. `saved` carries all ads through a restart.
//!
//! `collector` is the state that those share, and `view` makes sub-collectors share one store. The collector describes
//! itself in `own_ad`, with its `stats` and `completeness`, and records refused and lost workers in `incidents`.

mod admission;
mod collector;
mod commands;
mod completeness;
mod departure;
mod forward;
mod forward_receiver;
mod forward_sender;
mod incidents;
mod offline;
mod own_ad;
mod ownership;
mod persistent_ad_log;
mod private_ad;
mod query;
mod query_permits;
mod removal;
mod reply;
mod routes;
mod saved;
mod scan;
mod settings;
mod stamp;
mod stats;
mod update;
mod view;

use std::sync::Arc;
use std::time::Duration;

pub use collector::{Collector, CollectorContents};
use commands::CommandAction;
use eyrie_daemon::{CpuActivity, Daemon, LocalCollector};
use eyrie_host::now;
use eyrie_security::Peer;
use ownership::SenderAuthority;
use parking_lot::Mutex;
pub use persistent_ad_log::JournalError;
use persistent_ad_log::PersistentAdLog;
pub use saved::{OwnAds, RestoreCounts, SavedAds, StartingCollector};
pub use settings::CollectorSettings;
use tracing::warn;
use update::AdUpdate;

impl Collector {
    /// Starts a collector that is on its own, or is the top of a tree. `ads` may have been restored from a saved state.
    pub fn start(
        daemon: Arc<Daemon>,
        ads: CollectorContents,
        settings: CollectorSettings,
    ) -> Result<Arc<Self>, JournalError> {
        let opened = settings.journal.as_deref().map(PersistentAdLog::open).transpose()?;
        let (journal, kept) = opened.unzip();
        let collector = Arc::new(Self { journal: journal.map(Mutex::new), ..Self::new(daemon, ads, settings) });
        collector.restore(kept.unwrap_or_default());
        collector.open();
        collector.daemon.spawn(collector.clone().expire_forever());
        Ok(collector)
    }

    /// Starts a sub-collector of `parent`. It has the ads of any earlier one with its entry in `DAEMON_LIST`.
    pub fn start_view(daemon: Arc<Daemon>, parent: &Arc<Self>, settings: CollectorSettings) -> Arc<Self> {
        let origin = parent.store.view(daemon.list_name(), parent.origin);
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

    /// Takes new settings. Only `COLLECTOR_PERSISTENT_AD_LOG` needs a restart.
    pub fn reconfigure(self: &Arc<Self>, settings: CollectorSettings) {
        if self.parent.is_none() && settings.journal != self.settings().journal {
            warn!("the new COLLECTOR_PERSISTENT_AD_LOG takes effect at the next restart");
        }
        let is_policy_new = settings.forward != self.settings().forward;
        *self.settings.write() = Arc::new(settings);
        if is_policy_new {
            self.forward_everything();
        }
        self.connect_parents();
        self.reconfigured.notify_one();
    }

    /// Withdraws the collector's own ad, gives forwarding a moment to finish, and saves the offline ads.
    pub async fn stop(self: &Arc<Self>) {
        match self.parent {
            None => self.completeness.close_top(now()),
            Some(_) => self.completeness.close_view(now()),
        }
        self.withdraw_itself();
        self.finish_forwarding().await;
        self.off_thread(CpuActivity::Housekeeping, |collector| collector.save_offline_ads()).await;
    }

    /// The function by which the other daemons of this process update and invalidate their ads, without a connection.
    pub fn local(self: &Arc<Self>) -> LocalCollector {
        let socket = self.daemon.address().sockets().first().copied().unwrap_or(([127, 0, 0, 1], 0).into());
        let collector = self.clone();
        let peer = Peer::family(socket);
        Arc::new(move |command, ad, secrets| match CommandAction::of(command) {
            Some(CommandAction::Invalidate(kind)) => {
                collector.invalidate(kind, ad, &peer, SenderAuthority::AllAds).log(&peer)
            }
            _ => {
                let update = AdUpdate { command, ad: ad.clone(), secrets: secrets.clone(), private: None };
                if let Err(why) = collector.take_update(&update, &peer, SenderAuthority::AllAds) {
                    warn!("{command} from this process was refused: {why}");
                }
            }
        })
    }

    /// Begins to serve commands, to forward and to advertise.
    fn open(self: &Arc<Self>) {
        self.completeness.open(now(), self.settings().lifetime);
        routes::add(self);
        self.connect_parents();
        self.daemon.set_local_collector(Some(self.local()));
        self.daemon.spawn(self.clone().advertise_itself());
    }

    /// Once a second, removes the ads that have expired and saves the offline ones.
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
}
