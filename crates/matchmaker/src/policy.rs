//! The knobs that decide who gets which slot.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Name};

use crate::{ConcurrencyLimits, GroupTree, QuotaRules};

#[derive(Clone, Default)]
pub struct MatchPolicy {
    /// `NEGOTIATOR_PRE_JOB_RANK`, which counts before the job's own `Rank`. `MY` is the slot.
    pub pre_job_rank: Option<Expr>,
    /// `NEGOTIATOR_POST_JOB_RANK`, which settles what the job's own `Rank` leaves tied. `MY` is the slot.
    pub post_job_rank: Option<Expr>,
    /// `SLOT_WEIGHT`, for the slots that have no `SlotWeight`.
    pub slot_weight: Option<Expr>,
    /// Whether `slot_weight` replaces even a slot's own `SlotWeight`.
    pub force_slot_weight: bool,
    /// Every slot weighs 1.
    pub ignore_weights: bool,
    /// Slots for which this is not true are no part of the pool.
    pub slot_constraint: Option<Expr>,
    /// `EYRIE_PARTITION_BY`. The slots with the same value form a partition, and quotas apply within each.
    pub partition_by: Option<Expr>,
    /// `NEGOTIATOR_MATCH_EXPRS`: attributes that every slot gains.
    pub match_exprs: Vec<(Name, Expr)>,
    /// `None` if `NEGOTIATOR_CONSIDER_PREEMPTION` is false.
    pub preemption: Option<PreemptionPolicy>,
    pub groups: Arc<GroupTree>,
    pub quotas: QuotaRules,
    pub limits: ConcurrencyLimits,
    /// Nobody is held to a share.
    pub ignore_priorities: bool,
    /// A partitionable slot is expected to run as many jobs as it has room for.
    pub depth_first: bool,
    /// Expressions see usage change with each match. Otherwise it is brought up to date for each request.
    pub live_usage: bool,
    /// `NEGOTIATOR_MATCHLIST_CACHING`, which in HTCondor also changes how the submitter limit is tested.
    pub match_lists: bool,
    /// `NEGOTIATOR_MAX_TIME_PER_PIESPIN`. The other three limits are `_PER_SUBMITTER`, `_PER_SCHEDD` and `_PER_CYCLE`.
    pub time_per_turn: Option<Duration>,
    pub time_per_submitter: Option<Duration>,
    pub time_per_schedd: Option<Duration>,
    pub time_per_round: Option<Duration>,
}

#[derive(Clone, Default)]
pub struct PreemptionPolicy {
    /// `PREEMPTION_REQUIREMENTS`, which must hold for a preemption by user priority. `MY` is the slot.
    pub requirements: Option<Expr>,
    /// `PREEMPTION_RANK`, which orders the claimed slots that the other ranks leave tied.
    pub rank: Option<Expr>,
    /// Whether a slot may be preempted while its job has retirement time left.
    pub early: bool,
    /// `ALLOW_PSLOT_PREEMPTION`: several dynamic slots may be preempted to make room for one job.
    pub partitionable: bool,
}

impl MatchPolicy {
    /// The slot weight that its user is charged.
    pub fn weight(&self, slot: &Ad, now: i64) -> f64 {
        if self.ignore_weights { 1.0 } else { self.stated_weight(slot, now) }
    }

    /// A consumption policy charges by this even where weights are ignored, as in HTCondor.
    pub(crate) fn stated_weight(&self, slot: &Ad, now: i64) -> f64 {
        /// Keeps sums finite, whatever a startd says.
        const MAX_WEIGHT: f64 = 1e15;
        let context = EvalContext::new(now).my(slot);
        let own = if self.force_slot_weight { None } else { slot.attribute("SlotWeight") };
        let own = own.and_then(|weight| context.attribute(weight.name()).as_real());
        let weight = own.or_else(|| self.slot_weight.as_ref()?.eval(&context).as_real());
        weight.filter(|weight| (0.0..=MAX_WEIGHT).contains(weight)).unwrap_or(1.0)
    }

    /// Whether any job could take this claimed slot. With HTCondor's defaults none can, so most slots are never tested.
    pub fn may_preempt(&self, slot: &Ad) -> bool {
        let Some(preemption) = &self.preemption else { return false };
        let rank_may_rise = || {
            slot.attribute("Rank").is_some_and(|rank| rank.expr().is_some())
                || slot.real("Rank") > slot.real("PreemptingRank").or_else(|| slot.real("CurrentRank"))
        };
        (preemption.is_by_priority() || rank_may_rise())
            && (preemption.early || slot.int("RetirementTimeRemaining").unwrap_or(0) <= 0)
            && slot.boolean("PartitionableSlot") != Some(true)
            && !(preemption.partitionable
                && ["DynamicSlot", "PslotRollupInformation"].iter().all(|name| slot.boolean(name) == Some(true)))
    }

    pub fn has_groups(&self) -> bool {
        self.groups.all().len() > 1
    }
}

impl PreemptionPolicy {
    /// Whether one user could ever take a slot from another by priority.
    pub fn is_by_priority(&self) -> bool {
        self.requirements.as_ref().and_then(Expr::as_literal).is_none_or(|value| value.is_true())
    }
}
