//! What the matchmaker is given for one round.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;

use crate::{IpProtocols, MatchPolicy, SlotOffer};

/// Everything that one plan depends on.
#[derive(Clone, Default)]
pub struct RoundInput {
    /// The Unix time that every expression sees.
    pub now: i64,
    pub policy: Arc<MatchPolicy>,
    /// Whether this is a negotiation cycle, or a round between two.
    pub kind: RoundKind,
    /// A limit for this round that may be shorter than `NEGOTIATOR_MAX_TIME_PER_SUBMITTER`.
    pub time_per_submitter: Option<Duration>,
    /// A number that grows from round to round, so that groups take turns at the slots that rounding leaves over.
    pub rotation: usize,
    /// The slots that may be handed out. Of two that rank alike, the earlier goes first.
    pub slots: Vec<SlotOffer>,
    /// The size and usage of the whole pool.
    pub pool: PoolPartition,
    /// Under [`MatchPolicy::partition_by`], the size and usage of each partition that `slots` lie in.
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
    /// A negotiation cycle, which offers every free slot. Submitters are served in order of priority, as in HTCondor.
    #[default]
    Cycle,
    /// A round for the few slots that have come free since the last. The submitter furthest below its share is served
    /// first, since otherwise the best priorities would win every time.
    BetweenCycles,
}

/// The pool, or the slots of one site.
#[derive(Clone, Default)]
pub struct PoolPartition {
    /// The weight of all its slots, free or not. This is the pie that submitters share.
    pub weight: f64,
    /// The total that the groups' quotas divide. It differs from `weight` where slot weights are ignored, since a
    /// partitionable slot then weighs 1 but counts for its cores.
    pub capacity: f64,
    /// The weight that each group's own users hold. Missing entries are zero.
    pub usage: Vec<f64>,
}

/// What the accountant knows of one user, whose jobs may wait at several schedds.
#[derive(Clone, Copy, Default)]
pub struct UserShare {
    /// The effective priority, above zero. Shares are in inverse proportion to it.
    pub priority: f64,
    /// The weight of the slots that the user already holds.
    pub usage: f64,
    /// Below this usage, the user is served before the others of the group.
    pub floor: f64,
    /// The most weight that the user may hold.
    pub ceiling: Option<f64>,
    /// An index into [`MatchPolicy::groups`].
    pub group: usize,
}

/// A submitter, which is one user at one schedd, and what it asks for.
#[derive(Clone, Default)]
pub struct SubmitterDemand {
    /// An index into [`RoundInput::accounts`].
    pub account: usize,
    /// The same number for all submitters of one schedd.
    pub schedd: usize,
    /// The IP versions of its schedd.
    pub protocols: IpProtocols,
    /// The weight of its idle jobs, which is its group's claim to quota.
    pub demand: f64,
    /// The weight of its running jobs. If no submitter gives this, the slots that the group holds are counted instead.
    pub running: Option<f64>,
    /// Its resource requests, in the schedd's order. `None` if they have not arrived yet, in which case its share is
    /// kept free for it.
    pub requests: Option<Arc<Vec<ResourceRequest>>>,
}

/// One job of an autocluster, which stands for `count` jobs like it.
#[derive(Clone)]
pub struct ResourceRequest {
    pub ad: Ad,
    pub count: usize,
    /// Whether only the slots marked [`SlotOffer::is_new`] need testing, because all others have refused it before.
    pub only_new: bool,
}
