//! A pool of glideins, and what its owner may ask of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_security::Security;
use eyrie_wire::Address;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::link::{ClosedPort, loopback};
use crate::{GlideinCatalog, SlotLayout, SwarmError, glidein};

/// Real glideins have a CPU each. With more handshakes under way than this, the swarm's own queue would make the
/// server time them out.
const MOST_JOINING: usize = 2000;

pub struct SwarmPlan {
    pub catalog: Arc<GlideinCatalog>,
    pub layout: SlotLayout,
    /// Glideins are dealt out to these in turn.
    pub collectors: Vec<Address>,
    /// The number of the first glidein, so that several swarms can share a pool.
    pub first: u64,
    /// Whether each also registers with its collector's broker.
    pub ccb: bool,
    pub round_trip: Duration,
    /// Without one, a glidein re-advertises only when it is told to.
    pub update_interval: Option<Duration>,
    /// The mean time between a slot's changes of state.
    pub job_time: Option<Duration>,
    /// The mean time until a glidein leaves and is replaced, while the swarm is churning.
    pub lifetime: Option<Duration>,
}

/// Dropping it closes every connection, without a word to the collector.
pub struct Swarm {
    shared: Arc<Shared>,
    _glideins: JoinSet<()>,
}

/// A glidein that is connected, and has sent all its slots.
#[derive(Clone)]
pub struct ConnectedGlidein {
    pub seat: usize,
    pub machine: Arc<str>,
    pub slots: usize,
    /// Each of its slots was last sent with at least this `UpdateSequenceNumber`.
    pub sequence: u32,
    pub since: Instant,
}

/// What the glideins have done so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SwarmCounts {
    /// At present.
    pub connected: usize,
    pub joins: usize,
    pub failed_joins: usize,
    pub lost_connections: usize,
    pub ccb_ids_kept: usize,
    pub refreshes: usize,
    pub slots_sent: usize,
    pub state_changes: usize,
    pub calls_answered: usize,
    pub left: usize,
    pub died: usize,
    pub last_error: Option<String>,
}

pub(crate) struct Shared {
    pub(crate) plan: SwarmPlan,
    pub(crate) security: Security,
    pub(crate) port: ClosedPort,
    pub(crate) joining: Semaphore,
    pub(crate) orders: watch::Sender<Orders>,
    pub(crate) seats: Vec<Mutex<Option<ConnectedGlidein>>>,
    pub(crate) tally: Mutex<SwarmCounts>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Orders {
    /// How many refreshes have been asked for, and over how long the last is to be spread.
    pub(crate) refreshes: u32,
    pub(crate) spread: Duration,
    pub(crate) is_silent: bool,
    pub(crate) is_churning: bool,
}

impl SwarmPlan {
    /// Nearby glideins that register, send their slots, and then wait.
    pub fn quiet(catalog: Arc<GlideinCatalog>, layout: SlotLayout, collectors: Vec<Address>) -> Self {
        let (first, round_trip, update_interval, job_time, lifetime) = Default::default();
        Self { catalog, layout, collectors, first, ccb: true, round_trip, update_interval, job_time, lifetime }
    }
}

impl Swarm {
    /// Starts every glidein at once, on the current runtime. `security` is a startd's.
    pub fn start(plan: SwarmPlan, security: eyrie_security::SecuritySettings) -> Result<Self, SwarmError> {
        plan.collectors.first().ok_or(eyrie_daemon::DialError::NoCollector)?;
        plan.collectors.iter().try_for_each(|collector| loopback(collector).map(drop))?;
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

    pub fn roster(&self) -> Vec<ConnectedGlidein> {
        self.shared.seats.iter().filter_map(|seat| seat.lock().clone()).collect()
    }

    /// Whether that glidein is still there, on the same connections.
    pub fn has(&self, glidein: &ConnectedGlidein) -> bool {
        let seat = self.shared.seats.get(glidein.seat);
        seat.is_some_and(|seat| seat.lock().as_ref().is_some_and(|now| now.since == glidein.since))
    }

    /// Has each glidein send all its slots again, at its own moment within `spread`.
    pub fn refresh(&self, spread: Duration) {
        self.shared.orders.send_modify(|orders| (orders.refreshes, orders.spread) = (orders.refreshes + 1, spread));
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
