//! What each group may hold: its demand up to its quota, and a part of what the others leave.
//!
//! Unused quota is offered to the nearest relatives first. Only what a whole subtree leaves goes further up.

use super::{GroupTree, Quotas};

/// Sums of fractions land a hair below the whole number that they stand for.
const HAIR: f64 = 1e-6;

#[derive(Clone, Copy)]
pub(crate) enum Rounding {
    Keep,
    /// The fractions are pooled into whole slots. The number says who is first in line for them.
    Pool(usize),
}

impl Rounding {
    pub(crate) fn down(weight: f64) -> f64 {
        (weight + HAIR).floor()
    }
}

struct Market<'a> {
    groups: &'a GroupTree,
    quotas: &'a Quotas,
    rounding: Rounding,
    allotted: Vec<f64>,
    /// What the group's own users still lack.
    lack: Vec<f64>,
    /// The same, with the subtrees that accept surplus.
    subtree_lack: Vec<f64>,
}

#[derive(Clone, Copy)]
struct Bid {
    group: usize,
    weight: f64,
    lack: f64,
    won: f64,
}

pub(crate) fn allot(groups: &GroupTree, quotas: &Quotas, demand: &[f64], rounding: Rounding) -> Vec<f64> {
    let allotted: Vec<_> = demand.iter().zip(&quotas.own).map(|(demand, quota)| demand.min(*quota)).collect();
    let spare = quotas.own.iter().zip(&allotted).map(|(quota, allotted)| quota - allotted).collect();
    let mut market =
        Market { groups, quotas, rounding: Rounding::Keep, allotted, lack: Vec::new(), subtree_lack: Vec::new() };
    market.trade(demand, spare);
    if let Rounding::Pool(_) = rounding {
        let take_fraction = |allotted: &mut f64| std::mem::replace(allotted, Rounding::down(*allotted)) - *allotted;
        let fractions = market.allotted.iter_mut().map(take_fraction).collect();
        market.rounding = rounding;
        market.trade(demand, fractions);
    }
    market.allotted
}

impl Market<'_> {
    fn trade(&mut self, demand: &[f64], mut spare: Vec<f64>) {
        self.lack = demand.iter().zip(&self.allotted).map(|(demand, got)| self.rounded(demand - got)).collect();
        self.subtree_lack = self.lack.clone();
        for group in (0..demand.len()).rev() {
            let taken = self.rounded(spare[group]).min(self.subtree_lack[group]);
            self.hand_down(group, taken);
            if let Some(parent) = self.groups.lineage(group).nth(1) {
                spare[parent] += spare[group] - taken;
                if self.groups.all()[group].accepts_surplus {
                    self.subtree_lack[parent] += self.subtree_lack[group];
                }
            }
        }
    }

    fn rounded(&self, weight: f64) -> f64 {
        match self.rounding {
            Rounding::Keep => weight.max(0.0),
            Rounding::Pool(_) => Rounding::down(weight).max(0.0),
        }
    }

    /// A group's own users bid beside its children.
    fn hand_down(&mut self, group: usize, amount: f64) {
        if amount <= 0.0 {
            return;
        }
        let takers = self.groups.children(group).iter().filter(|&&child| self.groups.all()[child].accepts_surplus);
        let bid = |group, weight, lack| Bid { group, weight, lack, won: 0.0 };
        let mut bids: Vec<_> =
            takers.map(|&child| bid(child, self.quotas.subtree[child], self.subtree_lack[child])).collect();
        bids.push(bid(group, self.quotas.own[group], self.lack[group]));
        bids.retain(|bid| bid.lack > 0.0);
        match self.rounding {
            Rounding::Keep => {
                let left = fill(&mut bids, amount, |bid| bid.weight);
                fill(&mut bids, left, |bid| f64::from(bid.weight <= 0.0));
            }
            Rounding::Pool(first) => deal(&mut bids, amount, first),
        }
        self.subtree_lack[group] -= amount;
        for bid in bids {
            if bid.group == group {
                self.allotted[group] += bid.won;
                self.lack[group] -= bid.won;
            } else {
                self.hand_down(bid.group, bid.won);
            }
        }
    }
}

/// In proportion to `weight`, and to nobody more than they lack. Returns what is left.
fn fill(bids: &mut [Bid], mut amount: f64, weight: impl Fn(&Bid) -> f64) -> f64 {
    let mut bids: Vec<_> = bids.iter_mut().filter(|bid| weight(bid) > 0.0).collect();
    bids.sort_by(|a, b| (a.lack / weight(a)).total_cmp(&(b.lack / weight(b))));
    let mut weights: f64 = bids.iter().map(|bid| weight(bid)).sum();
    for bid in bids {
        bid.won = bid.lack.min(amount * (weight(bid) / weights.max(weight(bid))));
        amount -= bid.won;
        weights -= weight(bid);
    }
    amount
}

/// One each, round and round. There are fewer to deal than there are groups.
fn deal(bids: &mut [Bid], mut amount: f64, first: usize) {
    bids.sort_by(|a, b| b.weight.total_cmp(&a.weight).then(b.lack.total_cmp(&a.lack)));
    bids.rotate_left(first % bids.len().max(1));
    while amount >= 1.0 && bids.iter().any(|bid| bid.won < bid.lack) {
        for bid in bids.iter_mut().filter(|bid| bid.won < bid.lack).take(amount as usize) {
            bid.won += 1.0;
            amount -= 1.0;
        }
    }
}
