//! A slot, its claim, and the job that runs under that. Times are Unix time.

use std::net::IpAddr;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::Address;
use tokio::sync::{mpsc, oneshot, watch};

use crate::assets::Assets;
use crate::order::{Eviction, Order};
use crate::policy::Terms;
use crate::run::Return;
use crate::ticket::Ticket;

/// `slot2_5` is 2 and 5, and `slot2` is 2 and 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SlotId(pub(crate) usize, pub(crate) usize);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Static,
    Partitionable,
    Dynamic,
}

/// A state and an activity. The last six are those of a claimed slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Owner,
    Unclaimed,
    Matched,
    /// Other slots still have jobs.
    Draining,
    Drained,
    Idle,
    Busy,
    Suspended,
    Retiring,
    Vacating,
    Killing,
}

pub(crate) struct Slot {
    pub(crate) name: Arc<str>,
    pub(crate) kind: Kind,
    pub(crate) terms: Arc<Terms>,
    /// For a partitionable slot, what is left.
    pub(crate) assets: Assets,
    pub(crate) phase: Phase,
    pub(crate) entered_state: i64,
    pub(crate) entered_activity: i64,
    /// The claim id that is advertised. In a claimed slot it is for preempting.
    pub(crate) offer: Ticket,
    pub(crate) matched_at: Option<i64>,
    pub(crate) claim: Option<Claim>,
    /// It takes over when the claim ends, and its schedd is answered then.
    pub(crate) successor: Option<(Claim, oneshot::Sender<()>)>,
}

/// What a schedd asks for a slot with.
#[derive(Clone)]
pub(crate) struct Application {
    pub(crate) job: Ad,
    pub(crate) schedd: Address,
    pub(crate) from: IpAddr,
    pub(crate) alive_interval: i64,
}

pub(crate) struct Claim {
    pub(crate) ticket: Ticket,
    /// Its job is the latest one.
    pub(crate) application: Application,
    pub(crate) rank: f64,
    pub(crate) began: i64,
    pub(crate) renewed: i64,
    /// When the schedd was last asked whether it still has the claim.
    pub(crate) asked: i64,
    pub(crate) has_run: bool,
    pub(crate) began_while_draining: bool,
    /// Those that can be called off are not noted here until the job is told.
    pub(crate) eviction: Option<Eviction>,
    /// The schedd knows that it is over, or cannot be reached.
    pub(crate) is_forsaken: bool,
    pub(crate) run: Option<Running>,
}

pub(crate) struct Running {
    pub(crate) orders: watch::Sender<Order>,
    pub(crate) usage: watch::Receiver<Ad>,
    pub(crate) returns: mpsc::Sender<Return>,
    pub(crate) began: i64,
    pub(crate) vacating_since: Option<i64>,
    /// `SUSPEND_CLAIM` holds until `CONTINUE_CLAIM`, whatever the policy says.
    pub(crate) is_suspended_by_user: bool,
}

impl SlotId {
    pub(crate) fn top(self) -> Self {
        Self(self.0, 0)
    }

    pub(crate) fn children(self) -> std::ops::RangeInclusive<Self> {
        Self(self.0, 1)..=Self(self.0, usize::MAX)
    }
}

impl std::fmt::Display for SlotId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if self.1 == 0 { write!(f, "slot{}", self.0) } else { write!(f, "slot{}_{}", self.0, self.1) }
    }
}

impl Phase {
    pub(crate) fn state(self) -> &'static str {
        match self {
            Self::Owner => "Owner",
            Self::Unclaimed => "Unclaimed",
            Self::Matched => "Matched",
            Self::Draining | Self::Drained => "Drained",
            Self::Idle | Self::Busy | Self::Suspended | Self::Retiring => "Claimed",
            Self::Vacating | Self::Killing => "Preempting",
        }
    }

    pub(crate) fn activity(self) -> &'static str {
        match self {
            Self::Owner | Self::Unclaimed | Self::Matched | Self::Drained | Self::Idle => "Idle",
            Self::Busy => "Busy",
            Self::Suspended => "Suspended",
            Self::Draining | Self::Retiring => "Retiring",
            Self::Vacating => "Vacating",
            Self::Killing => "Killing",
        }
    }
}

impl Slot {
    pub(crate) fn job(&self) -> Option<&Ad> {
        self.claim.as_ref().map(|claim| &claim.application.job)
    }

    pub(crate) fn run(&self) -> Option<&Running> {
        self.claim.as_ref()?.run.as_ref()
    }
}

impl Claim {
    /// For how long it outlasts its schedd's silence.
    pub(crate) fn lease(&self, alives_missed: i64) -> i64 {
        let own = self.application.job.int("JobLeaseDuration").filter(|lease| *lease > 0);
        own.unwrap_or(self.application.alive_interval.saturating_mul(alives_missed)).clamp(3, 1 << 30)
    }
}

impl Running {
    pub(crate) fn tell(&mut self, order: Order, now: i64) {
        if order.cause().is_some() {
            self.vacating_since.get_or_insert(now);
        }
        self.orders.send_if_modified(|told| told.replace(order));
    }
}
