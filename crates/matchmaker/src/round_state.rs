//! What has been handed out and what is left, as a round goes on.

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;

use crate::{GroupTree, PlannedMatch, PoolPartition, RoundInput, parse_limits};

pub(crate) struct RoundState {
    /// The weight that each account holds.
    pub(crate) usage: Vec<f64>,
    /// What the groups hold in the whole pool.
    pub(crate) pool: UsageByGroup,
    /// What they hold in each partition.
    pub(crate) partitions: Vec<UsageByGroup>,
    /// How much of each concurrency limit is in use.
    pub(crate) limits: HashMap<String, f64>,
    pub(crate) published: PublishedUsage,
    /// The state of each slot on offer.
    pub(crate) slot_states: Vec<OfferState>,
    /// How many slots are not closed.
    pub(crate) open: usize,
    /// What is left of each slot that is carved, and how many of its claim ids are gone.
    pub(crate) leftovers: HashMap<usize, (Ad, usize)>,
    /// The accounts that were charged since usage was last shown.
    unpublished: Vec<usize>,
}

/// The weight that groups hold, indexed by group: through their `own` users, and with their `subtree`.
pub(crate) struct UsageByGroup {
    pub(crate) own: Vec<f64>,
    pub(crate) subtree: Vec<f64>,
}

/// The figures that expressions read, such as `SubmitterUserResourcesInUse`. They lag behind the matches until
/// [`RoundState::publish_usage`] is called.
pub(crate) struct PublishedUsage {
    pub(crate) usage: Vec<f64>,
    pub(crate) group_usage: Vec<f64>,
    pub(crate) group_quota: Vec<f64>,
    /// Grows whenever a usage does, so that a cached rank order can tell that it is out of date.
    pub(crate) version: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OfferState {
    Untouched,
    /// A consumption policy has taken a part of it, and the rest is still on offer.
    Carved,
    /// It is handed out, and stays so for the rest of the round.
    Closed,
}

impl RoundState {
    pub(crate) fn new(round: &RoundInput, group_quota: Vec<f64>) -> Self {
        let usage: Vec<_> = round.accounts.iter().map(|account| account.usage).collect();
        let pool = UsageByGroup::of(&round.pool, &round.policy.groups);
        Self {
            published: PublishedUsage { usage: usage.clone(), group_usage: pool.own.clone(), group_quota, version: 0 },
            usage,
            pool,
            partitions: round
                .partitions
                .iter()
                .map(|partition| UsageByGroup::of(partition, &round.policy.groups))
                .collect(),
            limits: round.limits.clone(),
            slot_states: vec![OfferState::Untouched; round.slots.len()],
            open: round.slots.len(),
            leftovers: HashMap::default(),
            unpublished: Vec::new(),
        }
    }

    pub(crate) fn claims_gone(&self, slot: usize) -> usize {
        self.leftovers.get(&slot).map_or(0, |(_, gone)| *gone)
    }

    /// Charges a match to its account, and takes its slot off the offer. `leftover` is what a consumption policy leaves
    /// of the slot.
    pub(crate) fn record_match(
        &mut self,
        round: &RoundInput,
        account: usize,
        found: &PlannedMatch,
        leftover: Option<Ad>,
    ) {
        let groups = &round.policy.groups;
        let group = round.accounts[account].group;
        let slot = &round.slots[found.slot];
        self.usage[account] += found.cost;
        self.unpublished.push(account);
        for group_usage in self.partitions.get_mut(slot.partition).into_iter().chain([&mut self.pool]) {
            group_usage.add(groups, group, found.cost);
        }
        for (name, amount) in parse_limits(found.limits.as_deref().unwrap_or_default()) {
            *self.limits.entry(name.to_owned()).or_default() += amount;
        }
        match leftover {
            Some(ad) if found.claim + 1 < slot.claims => {
                self.leftovers.insert(found.slot, (ad, found.claim + 1));
                self.slot_states[found.slot] = OfferState::Carved;
            }
            _ => {
                self.leftovers.remove(&found.slot);
                self.slot_states[found.slot] = OfferState::Closed;
                self.open -= 1;
            }
        }
    }

    /// Lets expressions see the matches made so far.
    pub(crate) fn publish_usage(&mut self, round: &RoundInput) {
        self.published.version += u64::from(!self.unpublished.is_empty());
        for account in self.unpublished.drain(..) {
            let group = round.accounts[account].group;
            self.published.usage[account] = self.usage[account];
            self.published.group_usage[group] = self.pool.own[group];
        }
    }
}

impl UsageByGroup {
    fn of(partition: &PoolPartition, groups: &GroupTree) -> Self {
        let count = groups.all().len();
        let mut group_usage = Self { own: vec![0.0; count], subtree: vec![0.0; count] };
        for (group, &weight) in partition.usage.iter().take(count).enumerate() {
            group_usage.add(groups, group, weight);
        }
        group_usage
    }

    fn add(&mut self, groups: &GroupTree, group: usize, weight: f64) {
        self.own[group] += weight;
        for above in groups.lineage(group) {
            self.subtree[above] += weight;
        }
    }
}
