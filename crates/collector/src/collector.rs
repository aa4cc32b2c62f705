//! The state that a collector's command handlers and tasks share.

use std::sync::Arc;

use eyrie_daemon::{CpuActivity, Daemon};
use eyrie_host::now;
use eyrie_store::{AdStore, CollectorOrigin};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::completeness::ViewCompleteness;
use crate::forward::link::ParentLink;
use crate::forward::trail::ForwardMark;
use crate::persistent_ad_log::PersistentAdLog;
use crate::settings::CollectorSettings;
use crate::stats::{ByUniverse, CollectorStats};

/// A running collector, or a sub-collector in the same process.
pub struct Collector {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) store: Arc<AdStore>,
    pub(crate) completeness: Arc<ViewCompleteness>,
    /// The origin of the ads that come in by this collector.
    pub(crate) origin: CollectorOrigin,
    /// The collector that this one is a view of.
    pub(crate) parent: Option<Arc<Collector>>,
    /// The collectors outside this process to which it forwards.
    pub(crate) parent_links: RwLock<Vec<Arc<ParentLink>>>,
    /// What it adds to the trail of each ad that it forwards.
    pub(crate) mark: String,
    pub(crate) settings: RwLock<Arc<CollectorSettings>>,
    pub(crate) reconfigured: Notify,
    pub(crate) stats: Mutex<CollectorStats>,
    /// The most jobs that it has seen running, for `MaxJobsRunning*`.
    pub(crate) most_running: Mutex<ByUniverse>,
    /// Where offline and absent ads are kept through a restart. Only the top has one.
    pub(crate) journal: Option<Mutex<PersistentAdLog>>,
}

/// What all the collectors of one tree share. It outlives them, so that a collector which restarts keeps its ads.
#[derive(Clone, Default)]
pub struct CollectorContents {
    pub store: Arc<AdStore>,
    pub(crate) completeness: Arc<ViewCompleteness>,
    pub(crate) mark: ForwardMark,
}

impl Collector {
    pub(crate) fn new(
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
            stats: Mutex::new(CollectorStats::new(now())),
            most_running: Mutex::default(),
            settings: RwLock::new(Arc::new(settings)),
            reconfigured: Notify::new(),
            journal: None,
        }
    }

    /// Runs work that may take long where it cannot delay a connection.
    pub(crate) async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        activity: CpuActivity,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        let collector = self.clone();
        eyrie_host::spawn_blocking(move || activity.count(|| work(&collector))).await.ok()
    }

    pub(crate) fn settings(&self) -> Arc<CollectorSettings> {
        self.settings.read().clone()
    }

    pub(crate) fn name(&self) -> String {
        self.daemon.name(self.settings().name.as_deref())
    }
}
