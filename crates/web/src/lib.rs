//! The pool over HTTP: a read-only API, Prometheus metrics and the dashboard.
//!
//! The `server` accepts connections, `access` decides who may ask, and `routes` picks the handler.
//! The `slot_counts` follow the store's changes. Every two seconds they give a `summary`, which the `history` and the
//! `metrics` are made from. Only `listing`, `changes` and the `why` questions read the ads for a request.
//! The `jobs` are asked of their schedd each time.

mod census;
mod changes;
mod connection;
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
mod source;
mod state;
mod summary;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use eyrie_daemon::CpuActivity;
pub use listing::groups_as_json;
use parking_lot::Mutex;
pub use settings::WebSettings;
pub use source::{DashboardSource, WhyQuery};
use state::Site;
use tokio::task::JoinSet;

const TICK: Duration = Duration::from_secs(2);

/// The HTTP server. Dropping it closes the port and every connection.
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

impl WebServer {
    /// Starts to listen. It has no pool to show before [`WebServer::show`].
    pub fn start(settings: WebSettings) -> Result<Self, HttpListenError> {
        let listen = || {
            let listener = TcpListener::bind(settings.address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, tokio::net::TcpListener::from_std(listener)?))
        };
        let (address, listener) = listen().map_err(|cause| HttpListenError { address: settings.address, cause })?;
        tracing::info!(log = "MASTER", "the dashboard is at http://{address}/");
        let site = Arc::new(Site::new(address, settings));
        let mut tasks = JoinSet::new();
        tasks.spawn(server::serve(listener, site.clone()));
        tasks.spawn(keep_summarizing(site.clone()));
        Ok(Self { site, _tasks: tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.site.address
    }

    /// Whether it could take these settings without listening anew.
    pub fn listens_as(&self, settings: &WebSettings) -> bool {
        self.site.settings().address == settings.address
    }

    /// Takes new settings, which have the same address.
    pub fn with(self, settings: WebSettings) -> Self {
        *self.site.settings.write() = settings.into();
        self
    }

    /// Sets whose pool is shown: `None` while the collector is off.
    pub fn show(&self, manager: Option<Arc<dyn DashboardSource>>) {
        *self.site.manager.write() = manager;
        self.site.shown.notify_one();
    }
}

/// Summarizes the pool at each interval, and at once when the source changes.
async fn keep_summarizing(site: Arc<Site>) {
    let census = Arc::new(Mutex::new(census::Census::default()));
    loop {
        let work = {
            let site = site.clone();
            let census = census.clone();
            move || CpuActivity::Housekeeping.count(|| summarize(&site, &mut census.lock()))
        };
        // After a panic, the last summary stands until the next is made.
        let _ = eyrie_host::spawn_blocking(work).await;
        tokio::select! {
            () = site.shown.notified() => {}
            () = tokio::time::sleep(TICK) => {}
        }
    }
}

fn summarize(site: &Site, census: &mut census::Census) {
    let Some(manager) = site.manager() else { return };
    let settings = site.settings();
    census.follow(manager.store().snapshot(&eyrie_store::AdKind::Slot), &settings.sites);
    let summary = summary::Summary::take(&*manager, census, &settings);
    site.history.lock().add(&summary);
    site.summary.send_replace(Some(summary.into()));
}
