//! Gives the HTTP server what it shows.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_collector::Collector;
use eyrie_config::Config;
use eyrie_daemon::Daemon;
use eyrie_negotiator::Negotiator;
use eyrie_store::AdStore;
use eyrie_web::{DashboardSource, WhyQuery};
use serde_json::json;
use tokio::runtime::Handle;

use eyrie_client::PoolClient;
use eyrie_client::why::{about_idle, about_job};

pub(super) struct DashboardRoles {
    pub(super) daemon: Arc<Daemon>,
    pub(super) config: Config,
    pub(super) store: Arc<AdStore>,
    pub(super) collector: Arc<Collector>,
    pub(super) negotiator: Option<Arc<Negotiator>>,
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
