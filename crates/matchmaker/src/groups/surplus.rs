//! What each group may hold: its demand up to its quota, and a part of what the others leave.
//!
//! Unused quota is offered to the nearest relatives first. Only what a whole subtree leaves goes further up.

use super::quotas::EffectiveQuotas;
use crate::GroupTree;

/// A sum of fractions can land this far below the whole number that it stands for.
const ROUNDING_ERROR: f64 = 1e-6;

/// What becomes of the fractions of a slot that groups are allocated.
#[derive(Clone, Copy)]
pub(crate) enum QuotaRounding {
    /// Each group keeps its fraction.
    Keep,
    /// The fractions are pooled into whole slots. The number says which group is first in line for them.
    Pool(usize),
}

impl QuotaRounding {
    pub(crate) fn down(weight: f64) -> f64 {
        (weight + ROUNDING_ERROR).floor()
    }
}

/// The allocations while surplus is being shared. Every list is indexed by group.
struct SurplusSharing<'a> {
    groups: &'a GroupTree,
    quotas: &'a EffectiveQuotas,
    rounding: QuotaRounding,
    allocated: Vec<f64>,
    /// What the group's own users still lack.
    unmet: Vec<f64>,
    /// What they lack together with the subgroups that accept surplus.
    subtree_unmet: Vec<f64>,
}

/// One group's claim to a part of some surplus.
#[derive(Clone, Copy)]
struct SurplusClaim {
    group: usize,
    weight: f64,
    unmet: f64,
    granted: f64,
}

/// The weight that each group's own users may hold, given the `demand` of each.
pub(crate) fn allocate_quotas(
    groups: &GroupTree,
    quotas: &EffectiveQuotas,
    demand: &[f64],
    rounding: QuotaRounding,
) -> Vec<f64> {
    let allocated: Vec<_> = demand.iter().zip(&quotas.own).map(|(demand, quota)| demand.min(*quota)).collect();
    let spare = quotas.own.iter().zip(&allocated).map(|(quota, allocated)| quota - allocated).collect();
    let mut sharing = SurplusSharing {
        groups,
        quotas,
        rounding: QuotaRounding::Keep,
        allocated,
        unmet: Vec::new(),
        subtree_unmet: Vec::new(),
    };
    sharing.share_surplus(demand, spare);
    if let QuotaRounding::Pool(_) = rounding {
        let mut fractions = Vec::with_capacity(sharing.allocated.len());
        for allocated in &mut sharing.allocated {
            let whole = QuotaRounding::down(*allocated);
            fractions.push(*allocated - whole);
            *allocated = whole;
        }
        sharing.rounding = rounding;
        sharing.share_surplus(demand, fractions);
    }
    sharing.allocated
}

impl SurplusSharing<'_> {
    /// Works from the leaves up. Each subtree uses what it can of its `spare` quota, and passes the rest to its parent.
    fn share_surplus(&mut self, demand: &[f64], mut spare: Vec<f64>) {
        self.unmet = demand.iter().zip(&self.allocated).map(|(demand, got)| self.rounded(demand - got)).collect();
        self.subtree_unmet = self.unmet.clone();
        for group in (0..demand.len()).rev() {
            let taken = self.rounded(spare[group]).min(self.subtree_unmet[group]);
            self.hand_down(group, taken);
            if let Some(parent) = self.groups.lineage(group).nth(1) {
                spare[parent] += spare[group] - taken;
                if self.groups.all()[group].accepts_surplus {
                    self.subtree_unmet[parent] += self.subtree_unmet[group];
                }
            }
        }
    }

    fn rounded(&self, weight: f64) -> f64 {
        match self.rounding {
            QuotaRounding::Keep => weight.max(0.0),
            QuotaRounding::Pool(_) => QuotaRounding::down(weight).max(0.0),
        }
    }

    /// Divides `amount` among a group's own users and its subgroups, in proportion to their quotas. Those without a
    /// quota get only what the others leave.
    fn hand_down(&mut self, group: usize, amount: f64) {
        if amount <= 0.0 {
            return;
        }
        let takers = self.groups.children(group).iter().filter(|&&child| self.groups.all()[child].accepts_surplus);
        let claim = |group, weight, unmet| SurplusClaim { group, weight, unmet, granted: 0.0 };
        let mut claims: Vec<_> =
            takers.map(|&child| claim(child, self.quotas.subtree[child], self.subtree_unmet[child])).collect();
        claims.push(claim(group, self.quotas.own[group], self.unmet[group]));
        claims.retain(|claim| claim.unmet > 0.0);
        match self.rounding {
            QuotaRounding::Keep => {
                let left = share_by_weight(&mut claims, amount, |claim| claim.weight);
                share_by_weight(&mut claims, left, |claim| f64::from(claim.weight <= 0.0));
            }
            QuotaRounding::Pool(first) => share_round_robin(&mut claims, amount, first),
        }
        self.subtree_unmet[group] -= amount;
        for claim in claims {
            if claim.group == group {
                self.allocated[group] += claim.granted;
                self.unmet[group] -= claim.granted;
            } else {
                self.hand_down(claim.group, claim.granted);
            }
        }
    }
}

/// Shares `amount` in proportion to `weight`, giving nobody more than they lack. Returns what is left.
fn share_by_weight(claims: &mut [SurplusClaim], mut amount: f64, weight: impl Fn(&SurplusClaim) -> f64) -> f64 {
    let mut claims: Vec<_> = claims.iter_mut().filter(|claim| weight(claim) > 0.0).collect();
    claims.sort_by(|a, b| (a.unmet / weight(a)).total_cmp(&(b.unmet / weight(b))));
    let mut weights: f64 = claims.iter().map(|claim| weight(claim)).sum();
    for claim in claims {
        claim.granted = claim.unmet.min(amount * (weight(claim) / weights.max(weight(claim))));
        amount -= claim.granted;
        weights -= weight(claim);
    }
    amount
}

/// Hands out whole slots in a round robin. The loop is short, since pooling yields fewer slots than there are groups.
fn share_round_robin(claims: &mut [SurplusClaim], mut amount: f64, first: usize) {
    claims.sort_by(|a, b| b.weight.total_cmp(&a.weight).then(b.unmet.total_cmp(&a.unmet)));
    claims.rotate_left(first % claims.len().max(1));
    while amount >= 1.0 && claims.iter().any(|claim| claim.granted < claim.unmet) {
        for claim in claims.iter_mut().filter(|claim| claim.granted < claim.unmet).take(amount as usize) {
            claim.granted += 1.0;
            amount -= 1.0;
        }
    }
}
