//! What the negotiator knows, as the analysis takes it.

use std::time::Duration;

use eyrie_classad::{Ad, Expr, Name};

use crate::WaitReason;

/// Everything that one analysis reads.
pub struct PoolView<'a> {
    /// The Unix time that every expression sees.
    pub now: i64,
    pub slots: Vec<SlotView>,
    /// Everybody with idle jobs.
    pub submitters: Vec<SubmitterView>,
    pub slot_constraint: Option<&'a Expr>,
    pub job_constraint: Option<&'a Expr>,
    /// The job attributes by which schedds are asked to tell jobs apart.
    pub significant: Vec<Name>,
    /// The knobs whose expressions may read jobs, by name.
    pub policies: Vec<(&'static str, &'a Expr)>,
    pub views: &'a dyn MatchViews,
    /// How long the analysis has taken so far.
    pub elapsed: &'a dyn Fn() -> Duration,
    pub time_limit: Duration,
}

/// Gives ads as matching sees them, with the attributes that the negotiator adds. A submitter is given by its index in
/// [`PoolView::submitters`].
pub trait MatchViews {
    fn slot(&self, slot: &Ad) -> Ad;
    fn job(&self, job: &Ad, submitter: usize) -> Ad;
    /// Whether the submitter's schedd and the slot share an IP version.
    fn reaches(&self, submitter: usize, slot: &Ad) -> bool;
}

pub struct SlotView {
    pub ad: Ad,
    pub availability: SlotAvailability,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlotAvailability {
    Free,
    /// Handed to a schedd, which has yet to claim it.
    Matched,
    Claimed,
    /// Unclaimed, but not offered, because its startd is about to shut down.
    Leaving,
    Offline,
}

/// One user at one schedd.
#[derive(Clone)]
pub struct SubmitterView {
    pub user: String,
    pub schedd: String,
    pub group: String,
    pub idle_jobs: usize,
    pub contact: ScheddContact,
    /// The effective priority. Lower is better.
    pub priority: f64,
    /// The weight that the user holds.
    pub usage: f64,
    /// What would keep the user from one more slot, were one free.
    pub bound: Option<MatchObstacle>,
    pub requests: Vec<RequestView>,
    /// A time limit cut the submitter's turn short.
    pub out_of_time: bool,
}

/// How the negotiator last fared with a submitter's schedd.
#[derive(Clone, Debug, PartialEq)]
pub enum ScheddContact {
    /// The schedd's first answer is still to come.
    Awaited,
    Answered,
    /// It failed for this reason, which may be that the schedd is silent.
    Failed(String),
    /// `NEGOTIATOR_SUBMITTER_CONSTRAINT` leaves the submitter out.
    Excluded,
    /// The submitter's ad has `SkipMatchmaking`.
    Skipped,
}

/// A resource request: one job that stands for others like it.
#[derive(Clone)]
pub struct RequestView {
    pub ad: Ad,
    /// How many of them are not matched yet.
    pub count: usize,
    pub obstacle: Option<MatchObstacle>,
}

/// What kept a request from a slot that fits it.
#[derive(Clone, Debug, PartialEq)]
pub enum MatchObstacle {
    IpVersion,
    Preemption,
    Share,
    Quota,
    Ceiling,
    /// The concurrency limit of this name.
    Limit(String),
}

impl ScheddContact {
    /// Why the submitter took no part in matching.
    pub(crate) fn reason(&self) -> Option<WaitReason> {
        match self {
            Self::Answered => None,
            Self::Awaited => Some(WaitReason::NotYetConsidered),
            Self::Failed(_) => Some(WaitReason::ScheddUnreachable),
            Self::Excluded => Some(WaitReason::SubmitterConstraint),
            Self::Skipped => Some(WaitReason::Skipped),
        }
    }
}

impl SubmitterView {
    /// The jobs that the requests stand for. A schedd may offer only the first few.
    pub(crate) fn offered_jobs(&self) -> usize {
        self.requests.iter().fold(0, |sum, request| sum.saturating_add(request.count.max(1)))
    }
}

impl RequestView {
    /// What a schedd adds to a request for the protocol's sake.
    const BOOKKEEPING: [&str; 5] =
        ["AutoClusterId", "ServerTime", "WantMatchDiagnostics", "_condor_RESOURCE_COUNT", "WantPslotPreemption"];
    /// The attributes that a schedd sends whether or not they are significant.
    pub(crate) const IDENTITY: [&str; 3] = ["GlobalJobId", "ClusterId", "ProcId"];

    /// Whether all the jobs of a request agree on an attribute of its ad.
    pub(crate) fn is_shared(name: &Name) -> bool {
        !Self::BOOKKEEPING.iter().chain(&Self::IDENTITY).any(|other| name.is(other))
    }
}
