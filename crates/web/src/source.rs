//! What the HTTP server needs from the daemons whose pool it shows.

use eyrie_classad::Ad;
use eyrie_client::why::JobSearchScope;
use eyrie_daemon::Daemon;
use eyrie_incidents::WorkerQuery;
use eyrie_store::AdStore;
use eyrie_why::JobOrCluster;

/// The daemons whose pool is shown.
pub trait DashboardSource: Send + Sync {
    fn store(&self) -> &AdStore;
    /// The collector, whose keys and lists decide who may read.
    fn daemon(&self) -> &Daemon;
    fn collector_ad(&self) -> Ad;
    /// The negotiator's ad, if one runs in this process.
    fn negotiator_ad(&self) -> Option<Ad>;
    /// Gives the report, or else the message for the reply. It may block.
    fn explain(&self, question: WhyQuery) -> Result<serde_json::Value, String>;
}

/// A question of the `why` routes.
pub enum WhyQuery {
    Job { id: JobOrCluster, schedd: Option<String>, reach: JobSearchScope },
    Idle { by: Option<String> },
    Worker(Option<WorkerQuery>),
}
