//! Negotiation by accounting groups, which is the outer loop of a round.
//!
//! The quotas are divided by demand, and the groups negotiate in order, the most starved first. What a group could not
//! use is divided again.

use eyrie_classad::{Ad, EvalContext};

use crate::finder::SlotFinder;
use crate::groups::{EffectiveQuotas, QuotaRounding, allocate_quotas};
use crate::pie::Pie;
use crate::planner::RoundPlanner;
use crate::round_state::{OfferState, UsageByGroup};
use crate::{GroupState, MatchPlan, RejectReason};

/// Bounds the turns that a small `GROUP_QUOTA_ROUND_ROBIN_RATE` makes in a big pool.
const MAX_STEPS: f64 = 1000.0;

/// The division of the quotas in the whole pool, or in one partition. Every list is indexed by group.
struct QuotaDivision {
    /// `None` for the whole pool.
    partition: Option<usize>,
    quotas: EffectiveQuotas,
    demand: Vec<f64>,
    /// What each group may hold, with its part of the surplus.
    allocated: Vec<f64>,
}

/// How far a group may grow in one step of the round robin.
#[derive(Clone, Copy)]
struct RoundRobinStep {
    /// What the group held before the first step.
    held: f64,
    /// The fraction of the way from `held` to its allocation.
    reach: f64,
}

impl<'a, F: SlotFinder<'a>> RoundPlanner<'a, F> {
    /// Runs the whole round. `members` below lists the submitters of each group.
    pub(crate) fn allocate(mut self) -> MatchPlan {
        let round = self.round;
        let policy = &self.round.policy;
        let mut members = vec![Vec::new(); policy.groups.all().len()];
        let mut idle = vec![0.0; members.len()];
        for (submitter, input) in round.submitters.iter().enumerate() {
            let group = round.accounts[input.account].group;
            idle[group] += input.demand;
            members[group].push(submitter);
            if group != 0 && policy.groups.all()[group].autoregroup {
                members[0].push(submitter);
            }
        }
        let mut divisions = Vec::new();
        if policy.has_groups() {
            divisions.extend((0..round.partitions.len()).map(|partition| self.division(Some(partition), &idle)));
            if policy.partition_by.is_none() {
                divisions.push(self.division(None, &idle));
            }
            let state = |group: usize| GroupState {
                quota: self.quotas.own[group],
                subtree_quota: self.quotas.subtree[group],
                requested: self.state.pool.own[group] + idle[group],
                sort_key: 0.0,
            };
            self.plan.groups = (0..members.len()).map(state).collect();
            while self.divide(&mut divisions, &mut members) && self.plan.divisions < policy.quotas.divisions {}
        } else {
            self.share_pie(Pie { group: 0, weight: round.pool.weight, quota: None, partitions: &[] }, &mut members[0]);
        }
        self.finish(&divisions)
    }

    fn division(&self, partition: Option<usize>, idle: &[f64]) -> QuotaDivision {
        let round = self.round;
        let policy = &self.round.policy;
        let capacity = partition.map_or(&round.pool, |partition| &round.partitions[partition]).capacity;
        let mut running = self.group_usage(partition).own.clone();
        if partition.is_none() && round.submitters.iter().any(|input| input.running.is_some()) {
            running.fill(0.0);
            for input in &round.submitters {
                running[round.accounts[input.account].group] += input.running.unwrap_or(0.0);
            }
        }
        let demand = running.iter().zip(idle).map(|(running, idle)| running + idle).collect();
        QuotaDivision {
            partition,
            quotas: EffectiveQuotas::new(&policy.groups, &policy.quotas, capacity),
            demand,
            allocated: Vec::new(),
        }
    }

    /// Divides the quotas once, and lets every group negotiate. True if some group left a part of its allocation, so
    /// that dividing again may help another.
    fn divide(&mut self, divisions: &mut [QuotaDivision], members: &mut [Vec<usize>]) -> bool {
        let round = self.round;
        let policy = &self.round.policy;
        self.plan.divisions += 1;
        for division in divisions.iter_mut() {
            // A partition is small, so the fractions that HTCondor leaves unused would be much of it.
            let pools = policy.ignore_weights || division.partition.is_some();
            let rounding = if pools { QuotaRounding::Pool(round.rotation) } else { QuotaRounding::Keep };
            division.allocated = allocate_quotas(&policy.groups, &division.quotas, &division.demand, rounding);
            if self.is_autoregroup_root(0) {
                // From its first turn on the root's quota is the whole pool, and what it leaves is surplus.
                division.quotas.own[0] = division.quotas.subtree[0];
            }
        }
        let order = self.order(divisions);
        let held = self.state.pool.own.clone();
        let has_surplus = policy.groups.all()[1..].iter().any(|group| group.accepts_surplus);
        let gaps = (0..held.len()).map(|group| self.gap(divisions, group, has_surplus));
        let widest = gaps.fold(0.0, f64::max);
        let step = policy.quotas.step.unwrap_or(f64::MAX).max(widest / MAX_STEPS);
        let steps = (widest / step).ceil().max(1.0) as usize;
        // A group whose requests have not arrived yet keeps its allocation.
        let mut is_awaited = vec![false; held.len()];
        for progress in self.progress.iter().filter(|progress| progress.is_awaited) {
            is_awaited[round.accounts[progress.account].group] = true;
        }
        let is_quota_reserved =
            (1..held.len()).any(|group| is_awaited[group] && held[group] < total_allocation(divisions, group));
        for taken in 1..=steps {
            // If every group already has its allocation, none may grow.
            let reach = if taken == steps { f64::from(widest > 0.0) } else { taken as f64 * step / widest };
            for &group in &order {
                if !(is_quota_reserved && self.is_autoregroup_root(group)) {
                    self.negotiate_group(
                        divisions,
                        group,
                        RoundRobinStep { held: held[group], reach },
                        &mut members[group],
                    );
                }
            }
            if self.state.open == 0 {
                break;
            }
        }

        let mut is_any_left = false;
        for division in divisions {
            for (group, &held) in self.group_usage(division.partition).own.iter().enumerate() {
                if (held < division.allocated[group] && !is_awaited[group]) || self.is_autoregroup_root(group) {
                    division.demand[group] = held;
                    is_any_left = true;
                }
            }
        }
        is_any_left && self.state.open > 0 && !(is_quota_reserved && self.is_autoregroup_root(0))
    }

    /// Works out how much the group may hold in this step, and shares that among its `members`.
    fn negotiate_group(
        &mut self,
        divisions: &[QuotaDivision],
        group: usize,
        step: RoundRobinStep,
        members: &mut Vec<usize>,
    ) {
        let RoundRobinStep { held, reach } = step;
        let pool = &self.round.pool;
        let holds = self.state.pool.own[group];
        let within_reach =
            |most: f64| QuotaRounding::down(if most > held { held + (most - held) * reach } else { most });
        if members.is_empty() {
            return;
        }
        if self.is_autoregroup_root(group) {
            let weight = pool.weight.min(within_reach(pool.capacity));
            return self.share_pie(Pie { group, weight, quota: None, partitions: &[] }, members);
        }
        let allocated = total_allocation(divisions, group);
        let is_full = |division: &QuotaDivision| {
            division.partition.map_or(held, |partition| self.state.partitions[partition].own[group])
                >= division.allocated[group]
        };
        if allocated <= 0.0 || (self.round.policy.preemption.is_none() && divisions.iter().all(is_full)) {
            return;
        }
        let partitions = self.partition_limits(divisions, group);
        let quota = match divisions {
            [whole @ QuotaDivision { partition: None, .. }] => {
                QuotaRounding::down(within_reach(whole.target(group)).min(self.strict_limit(whole, group)))
            }
            _ => {
                let rooms =
                    partitions.iter().zip(&self.state.partitions).map(|(most, has)| (most - has.own[group]).max(0.0));
                within_reach(holds + rooms.sum::<f64>())
            }
        };
        self.share_pie(
            Pie { group, weight: pool.weight.min(quota), quota: Some(quota), partitions: &partitions },
            members,
        );
    }

    /// The order in which the groups negotiate, by `GROUP_SORT_EXPR`.
    fn order(&mut self, divisions: &[QuotaDivision]) -> Vec<usize> {
        let round = self.round;
        let policy = &self.round.policy;
        for (group, settings) in policy.groups.all().iter().enumerate() {
            let (quota, allocated) = match self.is_autoregroup_root(group) {
                true => (round.pool.capacity, round.pool.capacity),
                false => (self.quotas.own[group], total_allocation(divisions, group)),
            };
            let mut ad = Ad::builder();
            ad.set("AccountingGroup", settings.name.as_str()).set("GroupQuota", quota);
            ad.set("GroupResourcesAllocated", allocated).set("GroupResourcesInUse", self.state.pool.own[group]);
            let ad = ad.build();
            let context = EvalContext::new(round.now);
            let key = policy.quotas.order.as_ref().and_then(|order| order.eval(&context.my(&ad)).as_real());
            self.plan.groups[group].sort_key = key.filter(|key| key.is_finite()).unwrap_or(f32::MAX.into());
            self.plan.groups[group].quota = quota;
            self.state.published.group_quota[group] = quota;
        }

        // A schedd carves a partitionable slot for as many jobs as it has. If there is not one for every group, a group
        // that wants more than its quota could leave nothing for a group that wants less.
        let states = &self.plan.groups;
        let waiting = (0..states.len()).filter(|&group| states[group].requested > self.state.pool.own[group]).count();
        let unclaimed = round.slots.iter().zip(&self.state.slot_states);
        let unclaimed = unclaimed.filter(|(slot, state)| slot.holder.is_none() && **state != OfferState::Closed);
        let unclaimed: Vec<_> = unclaimed.map(|(slot, _)| slot).take(waiting).collect();
        let is_scarce = unclaimed.len() < waiting
            && unclaimed.iter().any(|slot| slot.is_partitionable && slot.consumption_policy.is_none());
        let is_over_quota = |group: usize| states[group].requested > states[group].quota;
        let mut order: Vec<_> = (0..states.len()).collect();
        order.sort_by(|&a, &b| {
            let tier = |group| (self.is_autoregroup_root(group), is_scarce && is_over_quota(group));
            let by_key = states[a].sort_key.total_cmp(&states[b].sort_key);
            tier(a).cmp(&tier(b)).then(by_key).then(is_over_quota(a).cmp(&is_over_quota(b)))
        });
        order
    }

    /// Finishes the plan, with the reason for every request that is left over.
    fn finish(mut self, divisions: &[QuotaDivision]) -> MatchPlan {
        let round = self.round;
        // Within a group, the user who holds least for their priority is next in line.
        let standing = |account: usize| (self.state.usage[account] + 0.5) * round.accounts[account].priority;
        let mut next_in_line = vec![f64::MAX; round.policy.groups.all().len()];
        for submitter in self.progress.iter().filter(|submitter| submitter.is_waiting()) {
            let group = round.accounts[submitter.account].group;
            next_in_line[group] = next_in_line[group].min(standing(submitter.account));
        }
        let bound = |account: usize| {
            let user = &round.accounts[account];
            let usage = self.state.usage[account];
            let is_over_share = (usage - 0.5) * user.priority > next_in_line[user.group];
            match user.ceiling {
                Some(ceiling) if ceiling - usage.trunc() < round.least_weight.max(1.0) => Some(RejectReason::Ceiling),
                _ if self.is_at_quota(divisions, user.group) => Some(RejectReason::Quota),
                _ => is_over_share.then_some(RejectReason::Share),
            }
        };
        let bounds: Vec<_> = self.progress.iter().map(|submitter| bound(submitter.account)).collect();
        for (submitter, bound) in bounds.into_iter().enumerate() {
            self.progress[submitter].outcome.bound = bound;
            let group = round.accounts[self.progress[submitter].account].group;
            let has_autoregroup = round.policy.groups.all()[group].autoregroup;
            self.explain_rejections(
                submitter,
                &if has_autoregroup { Vec::new() } else { self.partition_limits(divisions, group) },
            );
        }
        self.plan.outcomes = self.progress.into_iter().map(|submitter| submitter.outcome).collect();
        self.plan
    }

    /// A group that holds the whole pool is held back by the pool's size, not by its quota.
    fn is_at_quota(&self, divisions: &[QuotaDivision], group: usize) -> bool {
        let is_full = |division: &QuotaDivision| {
            self.group_usage(division.partition).own[group] >= self.group_limit(division, group)
        };
        !divisions.is_empty()
            && !self.round.policy.groups.all()[group].autoregroup
            && self.state.pool.own[group] < self.round.pool.capacity
            && divisions.iter().all(is_full)
    }

    /// The most that the group may hold in each partition.
    fn partition_limits(&self, divisions: &[QuotaDivision], group: usize) -> Vec<f64> {
        divisions
            .iter()
            .filter(|division| division.partition.is_some())
            .map(|partition| self.group_limit(partition, group))
            .collect()
    }

    fn group_limit(&self, division: &QuotaDivision, group: usize) -> f64 {
        QuotaRounding::down(division.target(group).min(self.strict_limit(division, group)))
    }

    /// The most that the group may hold without taking itself, or an ancestor that accepts no surplus, over its quota.
    fn strict_limit(&self, division: &QuotaDivision, group: usize) -> f64 {
        let policy = &self.round.policy;
        let group_usage = self.group_usage(division.partition);
        let room =
            |above| Some((division.quotas.strict_limit(&policy.groups, above)? - group_usage.subtree[above]).max(0.0));
        if !policy.quotas.strict {
            return f64::MAX;
        }
        let rooms = policy.groups.lineage(group).filter_map(room);
        group_usage.own[group] + rooms.fold(f64::MAX, f64::min)
    }

    /// How far the group is from what it is allotted, or from its quota where there is no surplus to be had.
    fn gap(&self, divisions: &[QuotaDivision], group: usize, has_surplus: bool) -> f64 {
        let gap = |division: &QuotaDivision| {
            let aim = if has_surplus { division.allocated[group] } else { division.quotas.own[group] };
            let aim = if self.is_autoregroup_root(group) { division.quotas.subtree[0] } else { aim };
            (aim - self.group_usage(division.partition).own[group]).max(0.0)
        };
        divisions.iter().map(gap).sum()
    }

    /// Under autoregroup the root goes last, with no quota, and its turn is open to the groups that ask for that.
    fn is_autoregroup_root(&self, group: usize) -> bool {
        group == 0 && self.round.policy.groups.all()[0].autoregroup
    }

    fn group_usage(&self, partition: Option<usize>) -> &UsageByGroup {
        partition.map_or(&self.state.pool, |partition| &self.state.partitions[partition])
    }
}

impl QuotaDivision {
    /// Demand is only an estimate, so a group may always go up to its quota.
    fn target(&self, group: usize) -> f64 {
        self.allocated[group].max(self.quotas.own[group])
    }
}

fn total_allocation(divisions: &[QuotaDivision], group: usize) -> f64 {
    divisions.iter().map(|division| division.allocated[group]).sum()
}
