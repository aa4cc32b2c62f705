//! A slot, its claim, and the job that runs under that. Times are Unix time.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use eyrie_classad::{Ad, Binding, EvalScope, Name};
use eyrie_job::attr;
use eyrie_wire::Address;
use tokio::sync::{mpsc, oneshot, watch};

use crate::claim_id::IssuedClaimId;
use crate::machine::Latch;
use crate::order::{Eviction, StarterOrder};
use crate::policy::SlotConfig;
use crate::resources::Resources;
use crate::starter::ShadowReconnect;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SlotState {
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
    pub(crate) terms: Arc<SlotConfig>,
    /// For a partitionable slot, what is left.
    pub(crate) resources: Resources,
    pub(crate) phase: SlotState,
    pub(crate) entered_state: i64,
    pub(crate) entered_activity: i64,
    /// The seconds that it has spent in each phase, before it entered the present one.
    pub(crate) past_phases: BTreeMap<SlotState, i64>,
    /// When a dynamic slot was last carved from it, or given back.
    pub(crate) children_changed: i64,
    /// Its part of the machine's load that no job accounts for.
    pub(crate) owner_load: f64,
    pub(crate) latches: BTreeMap<String, Latch>,
    /// The claim id that is advertised. In a claimed slot it is for preempting.
    pub(crate) offer: IssuedClaimId,
    pub(crate) matched_at: Option<i64>,
    pub(crate) claim: Option<SlotClaim>,
    /// It takes over when the claim ends, and its schedd is answered then.
    pub(crate) successor: Option<(SlotClaim, oneshot::Sender<()>)>,
}

/// What a schedd asks for a slot with.
#[derive(Clone)]
pub(crate) struct ClaimRequest {
    pub(crate) job: Ad,
    pub(crate) schedd: Address,
    /// `None` if the connection does not show where the schedd is.
    pub(crate) from: Option<IpAddr>,
    pub(crate) alive_interval: i64,
}

pub(crate) struct SlotClaim {
    pub(crate) claim_id: IssuedClaimId,
    /// Its job is the latest one.
    pub(crate) application: ClaimRequest,
    /// What the schedd said of the match when it asked for the claim, as the slot shows it. No job can change it.
    pub(crate) match_attributes: Ad,
    pub(crate) concurrency_limits: Option<String>,
    /// Of the jobs that have ended.
    pub(crate) past_jobs: JobTimes,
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
    pub(crate) run: Option<Activation>,
}

pub(crate) struct Activation {
    pub(crate) orders: watch::Sender<StarterOrder>,
    pub(crate) usage: watch::Receiver<Ad>,
    pub(crate) returns: mpsc::Sender<ShadowReconnect>,
    pub(crate) began: i64,
    pub(crate) vacating_since: Option<i64>,
    /// `SUSPEND_CLAIM` holds until `CONTINUE_CLAIM`, whatever the policy says.
    pub(crate) is_suspended_by_user: bool,
    /// As the policy last had it. It stays as it is once the job has been told to leave.
    pub(crate) allowance: TimeToLeave,
    /// Whether `PREEMPT` has been true of it.
    pub(crate) was_preempted: bool,
    suspended_since: Option<i64>,
    past_suspensions: i64,
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct JobTimes {
    pub(crate) running: i64,
    pub(crate) suspended: i64,
}

/// The seconds that a running job has been promised.
#[derive(Clone, Copy, Default)]
pub(crate) struct TimeToLeave {
    /// Of running, from its start.
    pub(crate) retirement: i64,
    pub(crate) vacating: i64,
}

/// Two ads as one, in which the first has the last word.
pub(crate) struct Overlay<'a>(pub(crate) &'a Ad, pub(crate) &'a Ad);

impl EvalScope for Overlay<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.0.lookup(name).or_else(|| self.1.lookup(name))
    }

    fn names(&self) -> Vec<Name> {
        let beneath = self.1.names().into_iter().filter(|name| self.0.get(name).is_none());
        self.0.names().into_iter().chain(beneath).collect()
    }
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

impl SlotState {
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
    pub(crate) fn new(
        name: Arc<str>,
        kind: Kind,
        terms: Arc<SlotConfig>,
        resources: Resources,
        offer: IssuedClaimId,
        now: i64,
    ) -> Self {
        Self {
            name,
            kind,
            terms,
            resources,
            phase: SlotState::Unclaimed,
            entered_state: now,
            entered_activity: now,
            past_phases: BTreeMap::new(),
            children_changed: now,
            owner_load: 0.0,
            latches: BTreeMap::new(),
            offer,
            matched_at: None,
            claim: None,
            successor: None,
        }
    }

    pub(crate) fn enter(&mut self, phase: SlotState, now: i64) {
        *self.past_phases.entry(self.phase).or_default() += now - self.entered_activity;
        if self.phase.state() != phase.state() {
            self.entered_state = now;
        }
        self.phase = phase;
        self.entered_activity = now;
    }

    pub(crate) fn time_in(&self, phase: SlotState, now: i64) -> i64 {
        let present = if self.phase == phase { now - self.entered_activity } else { 0 };
        self.past_phases.get(&phase).unwrap_or(&0) + present
    }

    pub(crate) fn job(&self) -> Option<&Ad> {
        self.claim.as_ref().map(|claim| &claim.application.job)
    }

    pub(crate) fn run(&self) -> Option<&Activation> {
        self.claim.as_ref()?.run.as_ref()
    }
}

impl SlotClaim {
    /// For how long it outlasts its schedd's silence.
    pub(crate) fn lease(&self, alives_missed: i64) -> i64 {
        let own = self.application.job.int(attr::JOB_LEASE_DURATION).filter(|lease| *lease > 0);
        own.unwrap_or(self.application.alive_interval.saturating_mul(alives_missed)).clamp(3, 1 << 30)
    }
}

impl JobTimes {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { running: self.running + other.running, suspended: self.suspended + other.suspended }
    }
}

impl Activation {
    pub(crate) fn new(
        orders: watch::Sender<StarterOrder>,
        usage: watch::Receiver<Ad>,
        returns: mpsc::Sender<ShadowReconnect>,
        now: i64,
    ) -> Self {
        Self {
            orders,
            usage,
            returns,
            began: now,
            vacating_since: None,
            is_suspended_by_user: false,
            allowance: TimeToLeave::default(),
            was_preempted: false,
            suspended_since: None,
            past_suspensions: 0,
        }
    }

    pub(crate) fn times(&self, now: i64) -> JobTimes {
        let suspended = self.past_suspensions + self.suspended_since.map_or(0, |since| now - since);
        JobTimes { running: now - self.began - suspended, suspended }
    }

    /// Time spent suspended does not use it up.
    pub(crate) fn retirement_left(&self, now: i64) -> i64 {
        (self.allowance.retirement - self.times(now).running).max(0)
    }

    pub(crate) fn tell(&mut self, order: StarterOrder, now: i64) {
        if order.cause().is_some() {
            self.vacating_since.get_or_insert(now);
        }
        self.orders.send_if_modified(|told| told.replace(order));
        if *self.orders.borrow() == StarterOrder::Suspend {
            self.suspended_since.get_or_insert(now);
        } else if let Some(since) = self.suspended_since.take() {
            self.past_suspensions += now - since;
        }
    }
}
