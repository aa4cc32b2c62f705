//! A running job as its slot sees it, and the channels between that slot and the job's starter. Times are Unix time.

use eyrie_classad::{Ad, Secrets};
use eyrie_job::StopReason;
use eyrie_wire::Stream;
use tokio::sync::{mpsc, watch};

/// One job's use of a claim, from `ACTIVATE_CLAIM` until its starter has finished.
pub(crate) struct Activation {
    pub(crate) orders: watch::Sender<StarterOrder>,
    /// What the starter has measured of the job.
    pub(crate) usage: watch::Receiver<Ad>,
    pub(crate) reconnects: mpsc::Sender<ShadowReconnect>,
    pub(crate) began_at: i64,
    /// When the job was first told to leave.
    pub(crate) vacating_since: Option<i64>,
    /// `SUSPEND_CLAIM` holds until `CONTINUE_CLAIM`, whatever the policy says.
    pub(crate) is_suspended_by_user: bool,
    /// The policy's latest word on it, which stays as it is once the job has been told to leave.
    pub(crate) time_to_leave: TimeToLeave,
    /// Whether `PREEMPT` has ever been true of the job.
    pub(crate) was_preempted: bool,
    suspended_since: Option<i64>,
    past_suspensions: i64,
}

/// What a slot wants of its job. Once it is `Vacate` or `Kill`, it never goes back.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum StarterOrder {
    Run,
    Suspend,
    /// The job gets its soft kill signal.
    Vacate(StopReason),
    Kill(StopReason),
}

/// A new connection from a shadow that has found its job again with `CA_RECONNECT_JOB`.
pub(crate) struct ShadowReconnect {
    pub(crate) stream: Stream,
    /// The request, which has the shadow's new address and key for file transfers.
    pub(crate) ad: Ad,
    pub(crate) secrets: Secrets,
}

/// How many seconds a job has spent running, and how many suspended.
#[derive(Clone, Copy, Default)]
pub(crate) struct JobTimes {
    pub(crate) running: i64,
    pub(crate) suspended: i64,
}

/// The seconds that a running job has been promised.
#[derive(Clone, Copy, Default)]
pub(crate) struct TimeToLeave {
    /// `MaxJobRetirementTime`: how long it may run, counted from its start, before it is evicted.
    pub(crate) retirement: i64,
    /// `MachineMaxVacateTime`: how long it has between its soft kill signal and SIGKILL.
    pub(crate) vacating: i64,
}

impl Activation {
    pub(crate) fn new(
        orders: watch::Sender<StarterOrder>,
        usage: watch::Receiver<Ad>,
        reconnects: mpsc::Sender<ShadowReconnect>,
        now: i64,
    ) -> Self {
        Self {
            orders,
            usage,
            reconnects,
            began_at: now,
            vacating_since: None,
            is_suspended_by_user: false,
            time_to_leave: TimeToLeave::default(),
            was_preempted: false,
            suspended_since: None,
            past_suspensions: 0,
        }
    }

    pub(crate) fn times(&self, now: i64) -> JobTimes {
        let suspended = self.past_suspensions + self.suspended_since.map_or(0, |since| now - since);
        JobTimes { running: now - self.began_at - suspended, suspended }
    }

    /// `RetirementTimeRemaining`. Time spent suspended does not use it up.
    pub(crate) fn retirement_left(&self, now: i64) -> i64 {
        (self.time_to_leave.retirement - self.times(now).running).max(0)
    }

    pub(crate) fn is_suspended(&self) -> bool {
        *self.orders.borrow() == StarterOrder::Suspend
    }

    /// Passes an order to the starter, and keeps the job's times.
    pub(crate) fn order(&mut self, order: StarterOrder, now: i64) {
        if order.stop_reason().is_some() {
            self.vacating_since.get_or_insert(now);
        }
        self.orders.send_if_modified(|current| current.advance(order));
        if self.is_suspended() {
            self.suspended_since.get_or_insert(now);
        } else if let Some(since) = self.suspended_since.take() {
            self.past_suspensions += now - since;
        }
    }
}

impl StarterOrder {
    /// Why the job must leave, if it must.
    pub(crate) fn stop_reason(&self) -> Option<&StopReason> {
        match self {
            Self::Run | Self::Suspend => None,
            Self::Vacate(reason) | Self::Kill(reason) => Some(reason),
        }
    }

    /// Becomes `new` unless that would be a step back, and returns whether anything changed. The first reason stays.
    pub(crate) fn advance(&mut self, new: Self) -> bool {
        let new = match (&*self, new) {
            (Self::Vacate(first), Self::Kill(_)) => Self::Kill(first.clone()),
            (Self::Vacate(_) | Self::Kill(_), _) => return false,
            (Self::Run | Self::Suspend, new) => new,
        };
        std::mem::replace(self, new) != *self
    }
}

impl JobTimes {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { running: self.running + other.running, suspended: self.suspended + other.suspended }
    }
}
