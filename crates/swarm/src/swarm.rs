//! A pool of glideins, and what its owner may ask of it.

use std::sync::Arc;
use std::time::Duration;

use eyrie_security::Security;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::link::{ClosedPort, loopback};
use crate::state::{ConnectedGlidein, SwarmCounts, SwarmPlan, SwarmState};
use crate::{GlideinLayout, SwarmError, glidein};

/// Real glideins have a CPU each. With more handshakes under way than this, the swarm's own queue would make the
/// server time them out.
const MAX_JOINING: usize = 2000;

/// Simulated glideins that report to a collector. Dropping the swarm closes every connection, without a word to the collector.
pub struct Swarm {
    shared: Arc<SwarmState>,
    _glideins: JoinSet<()>,
}

impl Swarm {
    /// Starts every glidein at once, on the current runtime. `security` is a startd's.
    pub fn start(plan: SwarmPlan, security: eyrie_security::SecuritySettings) -> Result<Self, SwarmError> {
        plan.collectors.first().ok_or(eyrie_daemon::DialError::NoCollector)?;
        for collector in &plan.collectors {
            loopback(collector)?;
        }
        let shared = Arc::new(SwarmState {
            security: Security::new(security, eyrie_host::now),
            port: ClosedPort::reserve()?,
            joining: Semaphore::new(MAX_JOINING),
            orders: watch::Sender::default(),
            positions: plan.layout.0.iter().map(|_| Mutex::default()).collect(),
            counts: Mutex::default(),
            plan,
        });
        let positions = (0..shared.positions.len()).map(|position| glidein::run_glideins_at(shared.clone(), position));
        Ok(Self { _glideins: positions.collect(), shared })
    }

    pub fn layout(&self) -> &GlideinLayout {
        &self.shared.plan.layout
    }

    pub fn counts(&self) -> SwarmCounts {
        self.shared.counts.lock().clone()
    }

    /// The glideins that are connected now.
    pub fn connected_glideins(&self) -> Vec<ConnectedGlidein> {
        self.shared.positions.iter().filter_map(|position| position.lock().clone()).collect()
    }

    /// Whether that glidein is still there, on the same connections.
    pub fn has(&self, glidein: &ConnectedGlidein) -> bool {
        let position = self.shared.positions.get(glidein.position);
        position.is_some_and(|position| position.lock().as_ref().is_some_and(|current| current.since == glidein.since))
    }

    /// Has each glidein send all its slots again, at its own moment within `spread`.
    pub fn refresh(&self, spread: Duration) {
        self.shared.orders.send_modify(|orders| {
            orders.refreshes += 1;
            orders.spread = spread;
        });
    }

    /// While they are silent, glideins that have lost their connections stay away.
    pub fn set_silent(&self, is_silent: bool) {
        self.shared.orders.send_modify(|orders| orders.is_silent = is_silent);
    }

    /// Whether glideins leave and are replaced. At first they do not.
    pub fn set_churning(&self, is_churning: bool) {
        self.shared.orders.send_modify(|orders| orders.is_churning = is_churning);
    }
}
