//! The pool over HTTP: a read-only API, Prometheus metrics and the dashboard.
//!
//! The `server` accepts connections, `access` decides who may ask, and `routes` picks the handler.
//! The `slot_counts` follow the store's changes. Every two seconds they give a `summary`, which the `history` and the
//! `metrics` are made from. Only `listing`, `changes` and the `why` questions read the ads for a request.
//! The `jobs` are asked of their schedd each time.

mod access;
mod changes;
mod connection;
mod history;
mod jobs;
mod listing;
mod local_user;
mod metrics;
mod reply;
mod routes;
mod server;
mod settings;
mod slot_counts;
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
use state::WebState;
use tokio::task::JoinSet;

const SUMMARY_INTERVAL: Duration = Duration::from_secs(2);

/// The HTTP server. Dropping it closes the port and every connection.
pub struct WebServer {
    state: Arc<WebState>,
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
        let state = Arc::new(WebState::new(address, settings));
        let mut tasks = JoinSet::new();
        tasks.spawn(server::serve(listener, state.clone()));
        tasks.spawn(keep_summarizing(state.clone()));
        Ok(Self { state, _tasks: tasks })
    }

    pub fn address(&self) -> SocketAddr {
        self.state.address
    }

    /// Whether it could take these settings without listening anew.
    pub fn listens_as(&self, settings: &WebSettings) -> bool {
        self.state.settings().address == settings.address
    }

    /// Takes new settings, which have the same address.
    pub fn with(self, settings: WebSettings) -> Self {
        *self.state.settings.write() = settings.into();
        self
    }

    /// Sets whose pool is shown: `None` while the collector is off.
    pub fn show(&self, manager: Option<Arc<dyn DashboardSource>>) {
        *self.state.manager.write() = manager;
        self.state.shown.notify_one();
    }
}

/// Summarizes the pool at each interval, and at once when the source changes.
async fn keep_summarizing(state: Arc<WebState>) {
    let slot_counts = Arc::new(Mutex::new(slot_counts::SlotCountsBySite::default()));
    loop {
        let work = {
            let state = state.clone();
            let slot_counts = slot_counts.clone();
            move || CpuActivity::Housekeeping.count(|| summarize(&state, &mut slot_counts.lock()))
        };
        // After a panic, the last summary stands until the next is made.
        let _ = eyrie_host::spawn_blocking(work).await;
        tokio::select! {
            () = state.shown.notified() => {}
            () = tokio::time::sleep(SUMMARY_INTERVAL) => {}
        }
    }
}

fn summarize(state: &WebState, slot_counts: &mut slot_counts::SlotCountsBySite) {
    let Some(manager) = state.manager() else { return };
    let settings = state.settings();
    slot_counts.follow(manager.store().snapshot(&eyrie_store::AdKind::Slot), &settings.sites);
    let summary = summary::PoolSummary::take(&*manager, slot_counts, &settings);
    state.history.lock().add(&summary);
    state.summary.send_replace(Some(summary.into()));
}
