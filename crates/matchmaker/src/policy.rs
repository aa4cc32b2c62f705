//! What the administrator has decided.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Expr, Name};

use crate::ad_view::{AdView, GroupFigures, SuppliedAttributes, UserFigures};
use crate::{ConcurrencyLimits, GroupTree, QuotaRules};

#[derive(Clone, Default)]
pub struct MatchPolicy {
    /// Outranks the job's own `Rank`. `MY` is the slot.
    pub pre_job_rank: Option<Expr>,
    /// Settles what the job's own `Rank` leaves tied. `MY` is the slot.
    pub post_job_rank: Option<Expr>,
    /// Stands in for the `SlotWeight` of a slot that has none.
    pub slot_weight: Option<Expr>,
    /// It stands in for every slot's.
    pub force_slot_weight: bool,
    /// Every slot weighs 1.
    pub ignore_weights: bool,
    /// Slots for which this is not true are no part of the pool.
    pub slot_constraint: Option<Expr>,
    /// Quotas apply within each value that this has for a slot.
    pub partition_by: Option<Expr>,
    /// Attributes that every slot gains.
    pub match_exprs: Vec<(Name, Expr)>,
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
    /// A cycle follows the terms of stock's match lists: see `SubmitterLimit::has_room_for`.
    pub match_lists: bool,
    pub time_per_turn: Option<Duration>,
    pub time_per_submitter: Option<Duration>,
    pub time_per_schedd: Option<Duration>,
    pub time_per_round: Option<Duration>,
}

#[derive(Clone, Default)]
pub struct PreemptionPolicy {
    /// Must hold for a slot to go to another user whose job it does not rank higher. `MY` is the slot.
    pub requirements: Option<Expr>,
    /// Orders the claimed slots that the other ranks leave tied.
    pub rank: Option<Expr>,
    /// Even slots whose job has retirement time left.
    pub early: bool,
    /// Several dynamic slots may make room for one job.
    pub partitionable: bool,
}

impl MatchPolicy {
    /// What holding the slot costs.
    pub fn weight(&self, slot: &Ad, now: i64) -> f64 {
        if self.ignore_weights { 1.0 } else { self.stated_weight(slot, now) }
    }

    /// A consumption policy charges by this even where weights are ignored, as in stock.
    pub(crate) fn stated_weight(&self, slot: &Ad, now: i64) -> f64 {
        /// Keeps sums finite, whatever a startd says.
        const MAX_WEIGHT: f64 = 1e15;
        let context = EvalContext::new(now).my(slot);
        let own = slot.attribute("SlotWeight").filter(|_| !self.force_slot_weight);
        let own = own.and_then(|weight| context.attribute(weight.name()).as_real());
        let weight = own.or_else(|| self.slot_weight.as_ref()?.eval(&context).as_real());
        weight.filter(|weight| (0.0..=MAX_WEIGHT).contains(weight)).unwrap_or(1.0)
    }

    /// Whether any job could take this claimed slot. With stock's defaults none can, so most slots are never tested.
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

    /// An unclaimed slot as matching sees it.
    pub fn slot_view(&self, slot: &Ad) -> Ad {
        AdView::new(slot, &SuppliedAttributes::of_slots(self), None).to_ad()
    }

    /// A job as matching sees it, but for its group's usage and quota.
    pub fn job_view(&self, job: &Ad, priority: f64, usage: f64, group: usize) -> Ad {
        let name = self.groups.all().get(group).map_or(crate::ROOT_GROUP, |group| &group.name);
        let group = self.has_groups().then_some(GroupFigures { name, usage: None, quota: None });
        let user = UserFigures { priority, floor: 0.0, usage, group, negotiating_group: name, is_regrouped: false };
        AdView::new(job, &SuppliedAttributes::of_jobs(), Some(user)).to_ad()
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
