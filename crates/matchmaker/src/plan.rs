//! What the matchmaker makes of one round.

use std::sync::Arc;

use crate::GroupState;

/// Who gets which slot, and why the others get none.
#[derive(Debug, Default, PartialEq)]
pub struct MatchPlan {
    /// One for each of [`RoundInput::submitters`](crate::RoundInput::submitters).
    pub outcomes: Vec<SubmitterMatches>,
    /// For each of [`RoundInput::accounts`](crate::RoundInput::accounts), its slice of its group's pie in the first spin.
    pub shares: Vec<PieSlice>,
    /// One for each group of the policy, or none in a pool without groups.
    pub groups: Vec<GroupState>,
    /// How many times the quotas were divided among the groups.
    pub divisions: usize,
    /// How many times a group negotiated.
    pub pies: usize,
    /// How many times a pie was cut among submitters.
    pub spins: usize,
}

/// A user's fair share, which `condor_userprio` shows as `SubmitterShare` and `SubmitterLimit`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PieSlice {
    pub fraction: f64,
    /// That fraction of the pie's weight.
    pub weight: f64,
}

/// What one submitter gets. Requests and slots are given by their index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubmitterMatches {
    pub matches: Vec<PlannedMatch>,
    /// The requests that got fewer slots than they asked for.
    pub rejections: Vec<(usize, RejectReason)>,
    /// What would keep the submitter from one more slot, were one free.
    pub bound: Option<RejectReason>,
    /// Whether a time limit ended its turn. The requests that were not reached are neither matched nor rejected.
    pub out_of_time: bool,
}

/// One slot, given to one resource request.
#[derive(Clone, Debug, PartialEq)]
pub struct PlannedMatch {
    pub request: usize,
    pub slot: usize,
    /// Which of the slot's claim ids goes to the schedd, counted from 0.
    pub claim: usize,
    /// How many of the request's jobs it is expected to run.
    pub jobs: usize,
    /// The weight that the submitter is charged.
    pub cost: f64,
    /// The job's `ConcurrencyLimits` on this slot, in lower case.
    pub limits: Option<String>,
    /// The indices of the [`SlotOffer::children`](crate::SlotOffer::children) that are preempted to make room.
    pub victims: Vec<usize>,
    /// The match's `RemoteNegotiatingGroup`: the submitter's own group, or the root under autoregroup.
    pub group: usize,
}

/// Why a resource request got no more slots. If slots give different reasons, the latest in this order counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RejectReason {
    /// No slot on offer and the job accept each other.
    NoMatch,
    /// A slot matches, but it shares no IP version with the schedd.
    Network,
    /// A slot matches, but it is claimed and may not be preempted.
    PreemptionRefused,
    /// The concurrency limit of this name has no room.
    ConcurrencyLimit(Arc<str>),
    /// A slot matches, but it would take the submitter over its submitter limit.
    Share,
    /// A slot matches, but the group's quota is used up.
    Quota,
    /// The user has reached the ceiling that an administrator set.
    Ceiling,
}
