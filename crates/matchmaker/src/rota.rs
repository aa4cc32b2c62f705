//! The groups' turns. Quotas are divided by demand, and each group takes its part, the most starved first. What a group
//! could not use is divided again.

use eyrie_classad::{Ad, EvalContext};

use crate::finder::Finder;
use crate::groups::{Quotas, Rounding, allot};
use crate::ledger::{Holdings, State};
use crate::shares::Pie;
use crate::turn::Table;
use crate::{GroupState, MatchPlan, RejectReason};

/// Bounds the turns that a small `GROUP_QUOTA_ROUND_ROBIN_RATE` makes in a big pool.
const MOST_STEPS: f64 = 1000.0;

/// The quotas of the whole pool, or of one part. All is by group.
struct Division {
    part: Option<usize>,
    quotas: Quotas,
    demand: Vec<f64>,
    allotted: Vec<f64>,
}

impl<'a, F: Finder<'a>> Table<'a, F> {
    pub(crate) fn allocate(mut self) -> MatchPlan {
        let round = self.round;
        let policy = &self.round.policy;
        let mut members = vec![Vec::new(); policy.groups.all().len()];
        let mut idle = vec![0.0; members.len()];
        for (guest, submitter) in round.submitters.iter().enumerate() {
            let group = round.accounts[submitter.account].group;
            idle[group] += submitter.demand;
            members[group].push(guest);
            if group != 0 && policy.groups.all()[group].autoregroup {
                members[0].push(guest);
            }
        }
        let mut divisions = Vec::new();
        if policy.has_groups() {
            let parts = (0..round.parts.len()).map(Some).chain(policy.partition_by.is_none().then_some(None));
            divisions.extend(parts.map(|part| self.division(part, &idle)));
            let state = |group: usize| GroupState {
                quota: self.quotas.own[group],
                subtree_quota: self.quotas.subtree[group],
                requested: self.ledger.pool.own[group] + idle[group],
                sort_key: 0.0,
            };
            self.plan.groups = (0..members.len()).map(state).collect();
            while self.divide(&mut divisions, &mut members) && self.plan.divisions < policy.quotas.divisions {}
        } else {
            self.share(Pie { group: 0, weight: round.pool.weight, quota: None, parts: &[] }, &mut members[0]);
        }
        self.conclude(&divisions)
    }

    fn division(&self, part: Option<usize>, idle: &[f64]) -> Division {
        let round = self.round;
        let policy = &self.round.policy;
        let capacity = part.map_or(&round.pool, |part| &round.parts[part]).capacity;
        let mut running = self.holdings(part).own.clone();
        if part.is_none() && round.submitters.iter().any(|submitter| submitter.running.is_some()) {
            running.fill(0.0);
            for submitter in &round.submitters {
                running[round.accounts[submitter.account].group] += submitter.running.unwrap_or(0.0);
            }
        }
        let demand = running.iter().zip(idle).map(|(running, idle)| running + idle).collect();
        Division { part, quotas: Quotas::new(&policy.groups, &policy.quotas, capacity), demand, allotted: Vec::new() }
    }

    /// Gives every group its turn. True if some group left part of what it was allotted.
    fn divide(&mut self, divisions: &mut [Division], members: &mut [Vec<usize>]) -> bool {
        let round = self.round;
        let policy = &self.round.policy;
        self.plan.divisions += 1;
        for division in divisions.iter_mut() {
            // A site is small, so the fractions that stock lets lie would be much of it.
            let pools = policy.ignore_weights || division.part.is_some();
            let rounding = if pools { Rounding::Pool(round.rotation) } else { Rounding::Keep };
            division.allotted = allot(&policy.groups, &division.quotas, &division.demand, rounding);
            if self.regroups(0) {
                // From its first turn on the root's quota is the whole pool, and what it leaves is surplus.
                division.quotas.own[0] = division.quotas.subtree[0];
            }
        }
        let order = self.order(divisions);
        let held = self.ledger.pool.own.clone();
        let has_surplus = policy.groups.all()[1..].iter().any(|group| group.accepts_surplus);
        let gaps = (0..held.len()).map(|group| self.gap(divisions, group, has_surplus));
        let widest = gaps.fold(0.0, f64::max);
        let step = policy.quotas.step.unwrap_or(f64::MAX).max(widest / MOST_STEPS);
        let steps = (widest / step).ceil().max(1.0) as usize;
        // A group whose requests are on their way keeps its allotment.
        let mut is_awaited = vec![false; held.len()];
        for guest in self.guests.iter().filter(|guest| guest.is_awaited) {
            is_awaited[round.accounts[guest.account].group] = true;
        }
        let is_owed = (1..held.len()).any(|group| is_awaited[group] && held[group] < total(divisions, group));
        for taken in 1..=steps {
            // While every group has what it aims at, none may grow.
            let reach = if taken == steps { f64::from(widest > 0.0) } else { taken as f64 * step / widest };
            for &group in &order {
                if !(is_owed && self.regroups(group)) {
                    self.give_turn(divisions, group, (held[group], reach), &mut members[group]);
                }
            }
            if self.ledger.open == 0 {
                break;
            }
        }

        let mut is_any_left = false;
        for division in divisions {
            for (group, &held) in self.holdings(division.part).own.iter().enumerate() {
                if (held < division.allotted[group] && !is_awaited[group]) || self.regroups(group) {
                    (division.demand[group], is_any_left) = (held, true);
                }
            }
        }
        is_any_left && self.ledger.open > 0 && !(is_owed && self.regroups(0))
    }

    /// The group may go the fraction `reach` of the way from what it `held` to its bound.
    fn give_turn(&mut self, divisions: &[Division], group: usize, (held, reach): (f64, f64), members: &mut Vec<usize>) {
        let pool = &self.round.pool;
        let holds = self.ledger.pool.own[group];
        let within_reach = |most: f64| Rounding::down(if most > held { held + (most - held) * reach } else { most });
        if members.is_empty() {
            return;
        }
        if self.regroups(group) {
            let weight = pool.weight.min(within_reach(pool.capacity));
            return self.share(Pie { group, weight, quota: None, parts: &[] }, members);
        }
        let allotted = total(divisions, group);
        let is_full = |division: &Division| {
            division.part.map_or(held, |part| self.ledger.parts[part].own[group]) >= division.allotted[group]
        };
        if allotted <= 0.0 || (self.round.policy.preemption.is_none() && divisions.iter().all(is_full)) {
            return;
        }
        let parts = self.part_bounds(divisions, group);
        let quota = match divisions {
            [whole @ Division { part: None, .. }] => {
                Rounding::down(within_reach(whole.target(group)).min(self.bar(whole, group)))
            }
            _ => {
                let rooms = parts.iter().zip(&self.ledger.parts).map(|(most, has)| (most - has.own[group]).max(0.0));
                within_reach(holds + rooms.sum::<f64>())
            }
        };
        self.share(Pie { group, weight: pool.weight.min(quota), quota: Some(quota), parts: &parts }, members);
    }

    fn order(&mut self, divisions: &[Division]) -> Vec<usize> {
        let round = self.round;
        let policy = &self.round.policy;
        for (group, settings) in policy.groups.all().iter().enumerate() {
            let (quota, allotted) = match self.regroups(group) {
                true => (round.pool.capacity, round.pool.capacity),
                false => (self.quotas.own[group], total(divisions, group)),
            };
            let mut ad = Ad::builder();
            ad.set("AccountingGroup", settings.name.as_str()).set("GroupQuota", quota);
            ad.set("GroupResourcesAllocated", allotted).set("GroupResourcesInUse", self.ledger.pool.own[group]);
            let ad = ad.build();
            let context = EvalContext::new(round.now);
            let key = policy.quotas.order.as_ref().and_then(|order| order.eval(&context.my(&ad)).as_real());
            self.plan.groups[group].sort_key = key.filter(|key| key.is_finite()).unwrap_or(f32::MAX.into());
            (self.plan.groups[group].quota, self.ledger.shown.group_quota[group]) = (quota, quota);
        }

        // A schedd carves a partitionable slot for as many jobs as it has. If there is not one for every group, a group
        // that wants more than its quota could leave nothing for a group that wants less.
        let states = &self.plan.groups;
        let waiting = (0..states.len()).filter(|&group| states[group].requested > self.ledger.pool.own[group]).count();
        let unclaimed = round.slots.iter().zip(&self.ledger.states);
        let unclaimed = unclaimed.filter(|(slot, state)| slot.holder.is_none() && **state != State::Closed);
        let unclaimed: Vec<_> = unclaimed.map(|(slot, _)| slot).take(waiting).collect();
        let is_scarce =
            unclaimed.len() < waiting && unclaimed.iter().any(|slot| slot.is_partitionable && slot.assets.is_none());
        let is_greedy = |group: usize| states[group].requested > states[group].quota;
        let mut order: Vec<_> = (0..states.len()).collect();
        order.sort_by(|&a, &b| {
            let [tier_a, tier_b] = [a, b].map(|group| (self.regroups(group), is_scarce && is_greedy(group)));
            let by_key = states[a].sort_key.total_cmp(&states[b].sort_key);
            tier_a.cmp(&tier_b).then(by_key).then(is_greedy(a).cmp(&is_greedy(b)))
        });
        order
    }

    /// Says of every request that is left over why.
    fn conclude(mut self, divisions: &[Division]) -> MatchPlan {
        let round = self.round;
        // Whoever of a group holds least for their priority is next in line there.
        let standing = |account: usize| (self.ledger.usage[account] + 0.5) * round.accounts[account].priority;
        let mut foremost = vec![f64::MAX; round.policy.groups.all().len()];
        for guest in self.guests.iter().filter(|guest| guest.is_waiting()) {
            let group = round.accounts[guest.account].group;
            foremost[group] = foremost[group].min(standing(guest.account));
        }
        let bound = |account: usize| {
            let terms = &round.accounts[account];
            let usage = self.ledger.usage[account];
            let is_over_share = (usage - 0.5) * terms.priority > foremost[terms.group];
            match terms.ceiling {
                Some(ceiling) if ceiling - usage.trunc() < round.least_weight.max(1.0) => Some(RejectReason::Ceiling),
                _ if self.is_at_quota(divisions, terms.group) => Some(RejectReason::Quota),
                _ => is_over_share.then_some(RejectReason::Share),
            }
        };
        let bounds: Vec<_> = self.guests.iter().map(|guest| bound(guest.account)).collect();
        for (guest, bound) in bounds.into_iter().enumerate() {
            self.guests[guest].award.bound = bound;
            let group = round.accounts[self.guests[guest].account].group;
            let is_free = round.policy.groups.all()[group].autoregroup;
            self.explain(guest, &if is_free { Vec::new() } else { self.part_bounds(divisions, group) });
        }
        self.plan.awards = self.guests.into_iter().map(|guest| guest.award).collect();
        self.plan
    }

    /// A group that holds the whole pool is held back by the pool's size, not by its quota.
    fn is_at_quota(&self, divisions: &[Division], group: usize) -> bool {
        let is_full = |division: &Division| self.holdings(division.part).own[group] >= self.most(division, group);
        !divisions.is_empty()
            && !self.round.policy.groups.all()[group].autoregroup
            && self.ledger.pool.own[group] < self.round.pool.capacity
            && divisions.iter().all(is_full)
    }

    fn part_bounds(&self, divisions: &[Division], group: usize) -> Vec<f64> {
        divisions.iter().filter(|division| division.part.is_some()).map(|part| self.most(part, group)).collect()
    }

    fn most(&self, division: &Division, group: usize) -> f64 {
        Rounding::down(division.target(group).min(self.bar(division, group)))
    }

    /// The most that the group may hold for the sake of those above it, and itself, that accept no surplus.
    fn bar(&self, division: &Division, group: usize) -> f64 {
        let policy = &self.round.policy;
        let holdings = self.holdings(division.part);
        let room = |above| Some((division.quotas.bar(&policy.groups, above)? - holdings.subtree[above]).max(0.0));
        let rooms = policy.groups.lineage(group).filter(|_| policy.quotas.strict).filter_map(room);
        holdings.own[group] + rooms.fold(f64::MAX, f64::min)
    }

    /// How far the group is from what it is allotted, or from its quota where there is no surplus to be had.
    fn gap(&self, divisions: &[Division], group: usize, has_surplus: bool) -> f64 {
        let gap = |division: &Division| {
            let aim = if has_surplus { division.allotted[group] } else { division.quotas.own[group] };
            let aim = if self.regroups(group) { division.quotas.subtree[0] } else { aim };
            (aim - self.holdings(division.part).own[group]).max(0.0)
        };
        divisions.iter().map(gap).sum()
    }

    /// Under autoregroup the root goes last, with no quota, and its turn is open to the groups that ask for that.
    fn regroups(&self, group: usize) -> bool {
        group == 0 && self.round.policy.groups.all()[0].autoregroup
    }

    fn holdings(&self, part: Option<usize>) -> &Holdings {
        part.map_or(&self.ledger.pool, |part| &self.ledger.parts[part])
    }
}

impl Division {
    /// Demand is only an estimate, so a group may always go up to its quota.
    fn target(&self, group: usize) -> f64 {
        self.allotted[group].max(self.quotas.own[group])
    }
}

fn total(divisions: &[Division], group: usize) -> f64 {
    divisions.iter().map(|division| division.allotted[group]).sum()
}
