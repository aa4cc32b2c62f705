//! The HTTP server of the dashboard, and the daemons that it shows.

use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_collector::Collector;
use eyrie_config::Config;
use eyrie_daemon::Daemon;
use eyrie_negotiator::Negotiator;
use eyrie_store::AdStore;
use eyrie_web::{DashboardSource, WebServer, WebSettings, WhyQuery};
use serde_json::json;
use tokio::runtime::Handle;

use eyrie_client::PoolClient;
use eyrie_client::why::{about_idle, about_job};

/// The server, while the config asks for one, and the name of the collector whose pool it shows.
#[derive(Default)]
pub(crate) struct DashboardServer(Option<(WebServer, String)>);

impl DashboardServer {
    /// Starts, reconfigures or stops the server. One whose address stays the same keeps its connections.
    pub(crate) fn apply(&mut self, wanted: Option<(WebSettings, String)>) -> anyhow::Result<()> {
        let running = self.0.take();
        let Some((settings, collector)) = wanted else { return Ok(()) };
        let server = match running.filter(|(server, _)| server.listens_as(&settings)) {
            Some((server, _)) => server.with(settings),
            None => WebServer::start(settings)?,
        };
        self.0 = Some((server, collector));
        Ok(())
    }

    pub(crate) fn address(&self) -> Option<SocketAddr> {
        self.0.as_ref().map(|(server, _)| server.address())
    }

    /// `roles_of` gives the daemons around a collector, unless that is off.
    pub(crate) fn show(&self, roles_of: impl FnOnce(&str) -> Option<DashboardRoles>) {
        if let Some((server, collector)) = &self.0 {
            server.show(roles_of(collector).map(|roles| Arc::new(roles) as _));
        }
    }
}

/// A collector, and the negotiator that reads its store.
pub(crate) struct DashboardRoles {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) config: Config,
    pub(crate) store: Arc<AdStore>,
    pub(crate) collector: Arc<Collector>,
    pub(crate) negotiator: Option<Arc<Negotiator>>,
}

impl DashboardSource for DashboardRoles {
    fn store(&self) -> &AdStore {
        &self.store
    }

    fn daemon(&self) -> &Daemon {
        &self.daemon
    }

    fn collector_ad(&self) -> Ad {
        self.collector.ad()
    }

    fn negotiator_ad(&self) -> Option<Ad> {
        self.negotiator.as_ref().map(|negotiator| negotiator.ad())
    }

    /// It asks as the command line does, but with the collector's credentials.
    fn explain(&self, question: WhyQuery) -> Result<serde_json::Value, String> {
        let tool = PoolClient::of_daemon(&self.daemon, self.config.clone());
        let runtime = Handle::current();
        match question {
            WhyQuery::Job { id, schedd, reach } => runtime
                .block_on(about_job(&tool, id, schedd, None, reach))
                .map(|report| json!(report))
                .map_err(|why| why.to_string()),
            WhyQuery::Idle { by } => {
                runtime.block_on(about_idle(&tool, by, None)).map(|report| json!(report)).map_err(|why| why.to_string())
            }
            WhyQuery::Worker(worker) => Ok(self.collector.explain(worker.as_ref())),
        }
    }
}
