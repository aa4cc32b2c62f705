//! What is held and what is left, as a round goes on.

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;

use crate::{GroupTree, PlannedMatch, PoolPartition, RoundInput, parse_limits};

pub(crate) struct Ledger {
    /// By account.
    pub(crate) usage: Vec<f64>,
    pub(crate) pool: Holdings,
    pub(crate) parts: Vec<Holdings>,
    pub(crate) limits: HashMap<String, f64>,
    pub(crate) shown: Shown,
    /// By slot. One that is closed stays closed.
    pub(crate) states: Vec<State>,
    pub(crate) open: usize,
    /// What is left of each slot that is carved, and how many of its claim ids are gone.
    pub(crate) leftovers: HashMap<usize, (Ad, usize)>,
    /// The accounts that were charged since usage was last shown.
    unshown: Vec<usize>,
}

/// By group.
pub(crate) struct Holdings {
    pub(crate) own: Vec<f64>,
    pub(crate) subtree: Vec<f64>,
}

/// The figures that expressions read.
pub(crate) struct Shown {
    pub(crate) usage: Vec<f64>,
    pub(crate) group_usage: Vec<f64>,
    pub(crate) group_quota: Vec<f64>,
    /// Grows when a usage does.
    pub(crate) edition: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum State {
    Untouched,
    Carved,
    Closed,
}

impl Ledger {
    pub(crate) fn new(round: &RoundInput, group_quota: Vec<f64>) -> Self {
        let usage: Vec<_> = round.accounts.iter().map(|account| account.usage).collect();
        let pool = Holdings::of(&round.pool, &round.policy.groups);
        Self {
            shown: Shown { usage: usage.clone(), group_usage: pool.own.clone(), group_quota, edition: 0 },
            usage,
            pool,
            parts: round.parts.iter().map(|part| Holdings::of(part, &round.policy.groups)).collect(),
            limits: round.limits.clone(),
            states: vec![State::Untouched; round.slots.len()],
            open: round.slots.len(),
            leftovers: HashMap::default(),
            unshown: Vec::new(),
        }
    }

    pub(crate) fn claims_gone(&self, slot: usize) -> usize {
        self.leftovers.get(&slot).map_or(0, |(_, gone)| *gone)
    }

    /// `leftover` is what a consumption policy leaves of the slot.
    pub(crate) fn enter(&mut self, round: &RoundInput, account: usize, found: &PlannedMatch, leftover: Option<Ad>) {
        let groups = &round.policy.groups;
        let group = round.accounts[account].group;
        let slot = &round.slots[found.slot];
        self.usage[account] += found.cost;
        self.unshown.push(account);
        for holdings in self.parts.get_mut(slot.part).into_iter().chain([&mut self.pool]) {
            holdings.add(groups, group, found.cost);
        }
        for (name, amount) in parse_limits(found.limits.as_deref().unwrap_or_default()) {
            *self.limits.entry(name.to_owned()).or_default() += amount;
        }
        match leftover.filter(|_| found.claim + 1 < slot.claims) {
            Some(ad) => {
                self.leftovers.insert(found.slot, (ad, found.claim + 1));
                self.states[found.slot] = State::Carved;
            }
            None => {
                self.leftovers.remove(&found.slot);
                self.states[found.slot] = State::Closed;
                self.open -= 1;
            }
        }
    }

    /// Lets expressions see the matches made so far.
    pub(crate) fn show(&mut self, round: &RoundInput) {
        self.shown.edition += u64::from(!self.unshown.is_empty());
        for account in self.unshown.drain(..) {
            let group = round.accounts[account].group;
            (self.shown.usage[account], self.shown.group_usage[group]) = (self.usage[account], self.pool.own[group]);
        }
    }
}

impl Holdings {
    fn of(part: &PoolPartition, groups: &GroupTree) -> Self {
        let count = groups.all().len();
        let mut holdings = Self { own: vec![0.0; count], subtree: vec![0.0; count] };
        part.usage.iter().take(count).enumerate().for_each(|(group, &weight)| holdings.add(groups, group, weight));
        holdings
    }

    fn add(&mut self, groups: &GroupTree, group: usize, weight: f64) {
        self.own[group] += weight;
        groups.lineage(group).for_each(|above| self.subtree[above] += weight);
    }
}
