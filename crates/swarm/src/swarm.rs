//! A pool of glideins, and what its owner may ask of it.

use std::sync::Arc;
use std::time::Duration;

use eyrie_security::Security;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::link::{ClosedPort, loopback};
use crate::state::{ConnectedGlidein, Shared, SwarmCounts, SwarmPlan};
use crate::{SlotLayout, SwarmError, glidein};

/// Real glideins have a CPU each. With more handshakes under way than this, the swarm's own queue would make the
/// server time them out.
const MOST_JOINING: usize = 2000;

/// Simulated glideins that report to a collector. Dropping the swarm closes every connection, without a word to the collector.
pub struct Swarm {
    shared: Arc<Shared>,
    _glideins: JoinSet<()>,
}

impl Swarm {
    /// Starts every glidein at once, on the current runtime. `security` is a startd's.
    pub fn start(plan: SwarmPlan, security: eyrie_security::SecuritySettings) -> Result<Self, SwarmError> {
        plan.collectors.first().ok_or(eyrie_daemon::DialError::NoCollector)?;
        for collector in &plan.collectors {
            loopback(collector)?;
        }
        let shared = Arc::new(Shared {
            security: Security::new(security, eyrie_host::now),
            port: ClosedPort::reserve()?,
            joining: Semaphore::new(MOST_JOINING),
            orders: watch::Sender::default(),
            seats: plan.layout.0.iter().map(|_| Mutex::default()).collect(),
            tally: Mutex::default(),
            plan,
        });
        let seats = (0..shared.seats.len()).map(|seat| glidein::keep_filled(shared.clone(), seat));
        Ok(Self { _glideins: seats.collect(), shared })
    }

    pub fn layout(&self) -> &SlotLayout {
        &self.shared.plan.layout
    }

    pub fn tally(&self) -> SwarmCounts {
        self.shared.tally.lock().clone()
    }

    /// The glideins that are connected now.
    pub fn roster(&self) -> Vec<ConnectedGlidein> {
        self.shared.seats.iter().filter_map(|seat| seat.lock().clone()).collect()
    }

    /// Whether that glidein is still there, on the same connections.
    pub fn has(&self, glidein: &ConnectedGlidein) -> bool {
        let seat = self.shared.seats.get(glidein.seat);
        seat.is_some_and(|seat| seat.lock().as_ref().is_some_and(|current| current.since == glidein.since))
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
