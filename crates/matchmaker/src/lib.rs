//! Decides which request gets which slot. No I/O and no clock: a [`RoundInput`] goes in, and a [`MatchPlan`] comes out.
//!
//! The `rota` gives each group its turn and its quota. `shares` cuts that among the group's submitters. In a `turn`,
//! one submitter's requests take the slots that a `finder` picks. The `state` counts what has gone.

mod ad_view;
mod consumption_policy;
mod finder;
mod group_order;
mod groups;
mod limits;
mod network;
mod pie;
mod planner;
mod policy;
mod pslot_preemption;
mod round_state;
mod search;
mod significant;
mod slot;
mod submitter_limit;
#[cfg(test)]
mod tests;
mod timer;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
pub use groups::{AccountingGroup, GroupQuota, GroupState, GroupTree, QuotaRules, ROOT_GROUP};
pub use limits::{ConcurrencyLimits, parse_limits};
pub use network::IpProtocols;
pub use policy::{MatchPolicy, PreemptionPolicy};
pub use significant::SignificantAttributes;
pub use slot::{ChildSlot, SlotOffer, SlotStanding, holder};

/// Everything that one plan depends on.
#[derive(Clone, Default)]
pub struct RoundInput {
    /// The Unix time that every expression sees.
    pub now: i64,
    pub policy: Arc<MatchPolicy>,
    pub kind: RoundKind,
    /// Shortens the policy's time for each submitter.
    pub time_per_submitter: Option<Duration>,
    /// Counts up, so that groups take turns at the slots that rounding leaves over.
    pub rotation: usize,
    /// The slots that may be handed out. Of two that rank alike, the earlier goes first.
    pub slots: Vec<SlotOffer>,
    pub pool: PoolPartition,
    /// Under [`MatchPolicy::partition_by`], the parts that `slots` lie in.
    pub partitions: Vec<PoolPartition>,
    /// The weight of the lightest slot, free or not.
    pub least_weight: f64,
    /// How much of each concurrency limit is in use, by lower-case name.
    pub limits: HashMap<String, f64>,
    /// Everybody who asks for a slot, or holds one of `slots`.
    pub accounts: Vec<UserShare>,
    pub submitters: Vec<SubmitterDemand>,
}

/// How much of the pool a round has to give, which decides how shares are rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RoundKind {
    /// All that is free. Submitters are served in order of priority, as in stock.
    #[default]
    Cycle,
    /// A slot or a few. Whoever is furthest behind is served first, or the best priorities would get every round-up.
    BetweenCycles,
}

/// The pool, or the slots of one site.
#[derive(Clone, Default)]
pub struct PoolPartition {
    /// Of all its slots, free or not: the pie that users share.
    pub weight: f64,
    /// What the groups' quotas divide. It differs from `weight` where every slot weighs 1 but some can be carved.
    pub capacity: f64,
    /// The weight that each group's own users hold. Missing entries are zero.
    pub usage: Vec<f64>,
}

/// One user, whose jobs may wait at several schedds.
#[derive(Clone, Copy, Default)]
pub struct UserShare {
    /// The effective priority, above zero. Shares are in inverse proportion to it.
    pub priority: f64,
    /// The weight of the slots that the user already holds.
    pub usage: f64,
    /// Below this usage, the user is served before the others of the group.
    pub floor: f64,
    pub ceiling: Option<f64>,
    /// An index into [`MatchPolicy::groups`].
    pub group: usize,
}

/// One user at one schedd.
#[derive(Clone, Default)]
pub struct SubmitterDemand {
    /// An index into [`RoundInput::accounts`].
    pub account: usize,
    /// The same number for all submitters of one schedd.
    pub schedd: usize,
    pub protocols: IpProtocols,
    /// The weight of its idle jobs, which is its group's claim to quota.
    pub demand: f64,
    /// The same for its running jobs. If no submitter has this, the slots that the group holds stand for them.
    pub running: Option<f64>,
    /// In the schedd's order. `None` if they are still on their way: the share is then left untouched.
    pub requests: Option<Arc<Vec<ResourceRequest>>>,
}

/// A job that stands for `count` jobs like it.
#[derive(Clone)]
pub struct ResourceRequest {
    pub ad: Ad,
    pub count: usize,
    /// It has been refused by every slot but those marked [`SlotOffer::is_new`].
    pub only_new: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct MatchPlan {
    /// One for each of [`RoundInput::submitters`].
    pub outcomes: Vec<SubmitterMatches>,
    /// For each of [`RoundInput::accounts`], its fraction of its group's pie in the first spin, and that fraction's weight.
    pub shares: Vec<(f64, f64)>,
    pub groups: Vec<GroupState>,
    /// How often the quotas were divided.
    pub divisions: usize,
    /// How many turns groups had.
    pub pies: usize,
    /// How often a pie was cut.
    pub spins: usize,
}

/// What one submitter gets. Requests and slots are given by their index.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubmitterMatches {
    pub matches: Vec<PlannedMatch>,
    /// The requests that got fewer slots than they asked for.
    pub rejections: Vec<(usize, RejectReason)>,
    /// What would keep the submitter from one more slot, were one free.
    pub bound: Option<RejectReason>,
    /// The requests that were not reached in time are neither matched nor rejected.
    pub out_of_time: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PlannedMatch {
    pub request: usize,
    pub slot: usize,
    /// Which of the slot's [`SlotOffer::claims`] goes with it.
    pub claim: usize,
    /// How many of the request's jobs it is expected to run.
    pub jobs: usize,
    pub cost: f64,
    /// The job's `ConcurrencyLimits` on this slot, in lower case.
    pub limits: Option<String>,
    /// Those of the slot's [`SlotOffer::children`] that must make room.
    pub victims: Vec<usize>,
    /// The group in whose turn it was made. That is the root after autoregroup.
    pub group: usize,
}

/// Of the reasons that several slots give, the last in this order counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RejectReason {
    /// No slot on offer and the job accept each other.
    NoMatch,
    /// One does, but it shares no IP version with the schedd.
    Network,
    /// One does, but it is claimed and may not be taken away.
    PreemptionRefused,
    ConcurrencyLimit(Arc<str>),
    /// One does, but it is beyond the submitter's share.
    Share,
    Quota,
    Ceiling,
}

impl RoundInput {
    /// `elapsed` tells how long planning has taken so far. It is compared only with the policy's time limits.
    pub fn plan(&self, elapsed: &(dyn Fn() -> Duration + Sync)) -> MatchPlan {
        let constants = search::RoundConstants::new(self);
        planner::Planner::new(&constants, finder::FastFinder::new(finder::FinderTuning::default()), elapsed).allocate()
    }
}
