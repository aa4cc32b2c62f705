//! The state that every request of the HTTP server shares.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore, watch};

use crate::history::SummaryHistory;
use crate::settings::WebSettings;
use crate::source::DashboardSource;
use crate::summary::PoolSummary;

/// Each change stream keeps a snapshot of the pool alive.
pub(crate) const MAX_STREAMS: usize = 16;

pub(crate) struct WebState {
    pub(crate) address: SocketAddr,
    pub(crate) settings: RwLock<Arc<WebSettings>>,
    /// `None` while the collector is off.
    pub(crate) manager: RwLock<Option<Arc<dyn DashboardSource>>>,
    /// It is notified when the source is replaced.
    pub(crate) shown: Notify,
    pub(crate) summary: watch::Sender<Option<Arc<PoolSummary>>>,
    pub(crate) history: Mutex<SummaryHistory>,
    /// Permits for passes over the ads, which leave the other cores to the pool.
    pub(crate) scans: Arc<Semaphore>,
    /// Permits for asking the negotiator why.
    pub(crate) questions: Arc<Semaphore>,
    /// Permits for asking schedds, so that silent ones hold up nothing else.
    pub(crate) queues: Arc<Semaphore>,
    pub(crate) streams: Arc<Semaphore>,
}

impl WebState {
    pub(crate) fn new(address: SocketAddr, settings: WebSettings) -> Self {
        Self {
            address,
            settings: RwLock::new(settings.into()),
            manager: RwLock::default(),
            shown: Notify::new(),
            summary: watch::Sender::default(),
            history: Mutex::default(),
            scans: Semaphore::new(1).into(),
            questions: Semaphore::new(4).into(),
            queues: Semaphore::new(4).into(),
            streams: Semaphore::new(MAX_STREAMS).into(),
        }
    }

    pub(crate) fn settings(&self) -> Arc<WebSettings> {
        self.settings.read().clone()
    }

    pub(crate) fn manager(&self) -> Option<Arc<dyn DashboardSource>> {
        self.manager.read().clone()
    }
}
