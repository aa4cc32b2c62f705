//! The pool over HTTP: a read-only API, Prometheus metrics and the dashboard.
//!
//! A `census` follows the store's change feed. Every two seconds it gives a `summary`, which the `history` and the
//! `metrics` are made from. Only `listing`, `changes` and the `why` questions read the ads for a visitor.
//! The `jobs` are asked of their schedd each time.

mod census;
mod changes;
mod gate;
mod history;
mod jobs;
mod listing;
mod local_user;
mod metrics;
mod reply;
mod routes;
mod server;
mod settings;
mod summary;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_client::why::Reach;
use eyrie_daemon::{Activity, Daemon};
use eyrie_incidents::Worker;
use eyrie_store::Store;
use eyrie_why::JobId;
pub use listing::groups_as_json;
use parking_lot::{Mutex, RwLock};
pub use settings::Settings;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinSet;

const TICK: Duration = Duration::from_secs(2);

/// The daemons whose pool is shown.
pub trait Manager: Send + Sync {
    fn store(&self) -> &Store;
    /// Its keys and its lists decide who may read.
    fn daemon(&self) -> &Daemon;
    fn collector_ad(&self) -> Ad;
    /// If one runs in this process.
    fn negotiator_ad(&self) -> Option<Ad>;
    /// It may block.
    fn explain(&self, question: Why) -> Result<serde_json::Value, String>;
}

pub enum Why {
    Job { id: JobId, schedd: Option<String>, reach: Reach },
    Idle { by: Option<String> },
    Worker(Option<Worker>),
}

/// Dropping it closes the port and every connection.
pub struct Web {
    site: Arc<Site>,
    _tasks: JoinSet<()>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} for HTTP: {cause}; change EYRIE_HTTP_ADDRESS")]
pub struct ListenError {
    address: SocketAddr,
    cause: io::Error,
}

struct Site {
    address: SocketAddr,
    settings: RwLock<Arc<Settings>>,
    /// `None` while the collector is off.
    manager: RwLock<Option<Arc<dyn Manager>>>,
    shown: Notify,
    summary: watch::Sender<Option<Arc<summary::Summary>>>,
    history: Mutex<history::History>,
    /// For passes over the ads, which leave the other cores to the pool.
    scans: Arc<Semaphore>,
    questions: Arc<Semaphore>,
    /// For asking schedds, so that silent ones hold up nothing else.
    queues: Arc<Semaphore>,
    streams: Arc<Semaphore>,
}

impl Web {
    /// It has no pool to show before [`Web::show`].
    pub fn start(settings: Settings) -> Result<Self, ListenError> {
        let listen = || {
            let listener = TcpListener::bind(settings.address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?))
        };
        let (address, listener) = listen().map_err(|cause| ListenError { address: settings.address, cause })?;
        tracing::info!(log = "MASTER", "the dashboard is at http://{address}/");
        let site = Arc::new(Site {
            address,
            settings: RwLock::new(settings.into()),
            manager: RwLock::default(),
            shown: Notify::new(),
            summary: watch::Sender::default(),
            history: Mutex::default(),
            scans: Semaphore::new(1).into(),
            questions: Semaphore::new(4).into(),
            queues: Semaphore::new(4).into(),
            streams: Semaphore::new(changes::MOST_STREAMS).into(),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(server::serve(listener, site.clone()));
        tasks.spawn(site.clone().keep_count());
        Ok(Self { site, _tasks: tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.site.address
    }

    pub fn listens_as(&self, settings: &Settings) -> bool {
        self.site.settings().address == settings.address
    }

    pub fn with(self, settings: Settings) -> Self {
        *self.site.settings.write() = settings.into();
        self
    }

    pub fn show(&self, manager: Option<Arc<dyn Manager>>) {
        *self.site.manager.write() = manager;
        self.site.shown.notify_one();
    }
}

impl Site {
    fn settings(&self) -> Arc<Settings> {
        self.settings.read().clone()
    }

    fn manager(&self) -> Option<Arc<dyn Manager>> {
        self.manager.read().clone()
    }

    async fn keep_count(self: Arc<Self>) {
        let census = Arc::new(Mutex::new(census::Census::default()));
        loop {
            let site = self.clone();
            let census = census.clone();
            let count = move || Activity::Housekeeping.count(|| site.count(&mut census.lock()));
            let _ = tokio::task::spawn_blocking(count).await;
            let _ = tokio::time::timeout(TICK, self.shown.notified()).await;
        }
    }

    fn count(&self, census: &mut census::Census) {
        let (Some(manager), settings) = (self.manager(), self.settings()) else { return };
        census.follow(manager.store().snapshot(&eyrie_store::Kind::Slot), &settings.sites);
        let summary = summary::Summary::take(&*manager, census, &settings);
        self.history.lock().add(&summary);
        self.summary.send_replace(Some(summary.into()));
    }
}
