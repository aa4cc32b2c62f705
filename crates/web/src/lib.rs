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
use eyrie_client::why::JobSearchScope;
use eyrie_daemon::{CpuActivity, Daemon};
use eyrie_incidents::WorkerQuery;
use eyrie_store::AdStore;
use eyrie_why::JobOrCluster;
pub use listing::groups_as_json;
use parking_lot::{Mutex, RwLock};
pub use settings::WebSettings;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinSet;

const TICK: Duration = Duration::from_secs(2);

/// The daemons whose pool is shown.
pub trait DashboardSource: Send + Sync {
    fn store(&self) -> &AdStore;
    /// Its keys and its lists decide who may read.
    fn daemon(&self) -> &Daemon;
    fn collector_ad(&self) -> Ad;
    /// If one runs in this process.
    fn negotiator_ad(&self) -> Option<Ad>;
    /// It may block.
    fn explain(&self, question: WhyQuery) -> Result<serde_json::Value, String>;
}

pub enum WhyQuery {
    Job { id: JobOrCluster, schedd: Option<String>, reach: JobSearchScope },
    Idle { by: Option<String> },
    Worker(Option<WorkerQuery>),
}

/// Dropping it closes the port and every connection.
pub struct WebServer {
    site: Arc<Site>,
    _tasks: JoinSet<()>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address} for HTTP: {cause}; change EYRIE_HTTP_ADDRESS")]
pub struct HttpListenError {
    address: SocketAddr,
    cause: io::Error,
}

struct Site {
    address: SocketAddr,
    settings: RwLock<Arc<WebSettings>>,
    /// `None` while the collector is off.
    manager: RwLock<Option<Arc<dyn DashboardSource>>>,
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

impl WebServer {
    /// It has no pool to show before [`WebServer::show`].
    pub fn start(settings: WebSettings) -> Result<Self, HttpListenError> {
        let listen = || {
            let listener = TcpListener::bind(settings.address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?))
        };
        let (address, listener) = listen().map_err(|cause| HttpListenError { address: settings.address, cause })?;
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

    pub fn listens_as(&self, settings: &WebSettings) -> bool {
        self.site.settings().address == settings.address
    }

    pub fn with(self, settings: WebSettings) -> Self {
        *self.site.settings.write() = settings.into();
        self
    }

    pub fn show(&self, manager: Option<Arc<dyn DashboardSource>>) {
        *self.site.manager.write() = manager;
        self.site.shown.notify_one();
    }
}

impl Site {
    fn settings(&self) -> Arc<WebSettings> {
        self.settings.read().clone()
    }

    fn manager(&self) -> Option<Arc<dyn DashboardSource>> {
        self.manager.read().clone()
    }

    async fn keep_count(self: Arc<Self>) {
        let census = Arc::new(Mutex::new(census::Census::default()));
        loop {
            let site = self.clone();
            let census = census.clone();
            let count = move || CpuActivity::Housekeeping.count(|| site.count(&mut census.lock()));
            let _ = tokio::task::spawn_blocking(count).await;
            let _ = tokio::time::timeout(TICK, self.shown.notified()).await;
        }
    }

    fn count(&self, census: &mut census::Census) {
        let (Some(manager), settings) = (self.manager(), self.settings()) else { return };
        census.follow(manager.store().snapshot(&eyrie_store::AdKind::Slot), &settings.sites);
        let summary = summary::Summary::take(&*manager, census, &settings);
        self.history.lock().add(&summary);
        self.summary.send_replace(Some(summary.into()));
    }
}
