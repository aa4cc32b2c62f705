//! What a swarm and its glideins share: the plan, the owner's orders, and the counts of what has happened.

use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_security::Security;
use eyrie_wire::Address;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use crate::link::ClosedPort;
use crate::{GlideinCatalog, GlideinLayout};

/// How many glideins a swarm has, where they report, and how they behave.
pub struct SwarmPlan {
    pub catalog: Arc<GlideinCatalog>,
    pub layout: GlideinLayout,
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

/// A glidein that is connected, and has sent all its slots.
#[derive(Clone)]
pub struct ConnectedGlidein {
    /// Its position in the [`GlideinLayout`].
    pub position: usize,
    pub machine: Arc<str>,
    pub slots: usize,
    /// Each of its slots was last sent with at least this `UpdateSequenceNumber`.
    pub sequence: u32,
    pub since: Instant,
}

/// What the glideins have done so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SwarmCounts {
    /// How many are connected now. The other counts only grow.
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

pub(crate) struct SwarmState {
    pub(crate) plan: SwarmPlan,
    pub(crate) security: Security,
    pub(crate) port: ClosedPort,
    pub(crate) joining: Semaphore,
    pub(crate) orders: watch::Sender<SwarmOrders>,
    pub(crate) positions: Vec<Mutex<Option<ConnectedGlidein>>>,
    pub(crate) counts: Mutex<SwarmCounts>,
}

/// What the swarm's owner has asked of every glidein.
#[derive(Clone, Copy, Default)]
pub(crate) struct SwarmOrders {
    /// How many refreshes have been asked for, and over how long the last is to be spread.
    pub(crate) refreshes: u32,
    pub(crate) spread: Duration,
    pub(crate) is_silent: bool,
    pub(crate) is_churning: bool,
}

impl SwarmPlan {
    /// Nearby glideins that register, send their slots, and then wait.
    pub fn quiet(catalog: Arc<GlideinCatalog>, layout: GlideinLayout, collectors: Vec<Address>) -> Self {
        Self {
            catalog,
            layout,
            collectors,
            first: 0,
            ccb: true,
            round_trip: Duration::ZERO,
            update_interval: None,
            job_time: None,
            lifetime: None,
        }
    }
}
