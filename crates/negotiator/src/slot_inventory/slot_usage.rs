//! The sums over a pool's slots: its size, and what each user, group and concurrency limit holds. Whatever is added can
//! be taken away again.

use std::collections::BTreeMap;

use eyrie_host::hash::{HashMap, HashSet};
use eyrie_matchmaker::{GroupTree, PoolPartition, parse_limits};

use super::summary::SlotSummary;
use crate::accountant::WeightedUsage;

/// A sum that has gone up and down by fractions ends within this of zero.
const ROUNDING_ERROR: f64 = 1e-7;

#[derive(Default)]
pub(crate) struct SlotUsage {
    pub(crate) slots: usize,
    pub(crate) pool: PoolPartition,
    /// Each partition by name, with a count of the slots and charges in it.
    partitions: HashMap<String, (isize, PoolPartition)>,
    /// How many slots have each weight. The bits of a weight sort as it does.
    weights: BTreeMap<u64, isize>,
    users: HashMap<String, UserUsage>,
    /// How much of each concurrency limit is in use.
    pub(crate) limits: HashMap<String, f64>,
    /// The users whose holdings have changed since this was last emptied.
    pub(crate) changed: HashSet<String>,
    /// Whether some quota, ceiling or limit may have gained room since this was last cleared.
    pub(crate) has_gained_room: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct UserUsage {
    pub(crate) usage: WeightedUsage,
    /// The slots on which the user's preempting claim waits. They count against the user's share, so that no round
    /// preempts twice for it, but they do not worsen the user's priority.
    preempting: WeightedUsage,
}

/// What a match costs its user, until the collector shows the claim.
pub(crate) struct MatchCharge {
    pub(crate) user: String,
    pub(crate) weight: f64,
    pub(crate) partition: Option<String>,
    pub(crate) limits: String,
    pub(crate) stage: ClaimStage,
}

#[derive(Clone, Copy)]
pub(crate) enum ClaimStage {
    Running,
    /// It waits for another user's job to leave the slot.
    Preempting,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum UsageChange {
    Add = 1,
    Remove = -1,
}

impl UserUsage {
    pub(crate) fn against_share(&self) -> f64 {
        self.usage.weight + self.preempting.weight
    }
}

impl SlotUsage {
    pub(crate) fn held(&self, user: &str) -> UserUsage {
        self.users.get(user).copied().unwrap_or_default()
    }

    pub(crate) fn holders(&self) -> impl Iterator<Item = &str> {
        self.users.keys().map(String::as_str)
    }

    pub(crate) fn partition(&self, name: &str) -> PoolPartition {
        self.partitions.get(name).map(|(_, partition)| partition.clone()).unwrap_or_default()
    }

    pub(crate) fn least_weight(&self) -> f64 {
        self.weights.keys().next().map_or(0.0, |&bits| f64::from_bits(bits))
    }

    /// Adds a slot to the sums, or takes it out of them.
    pub(super) fn count(&mut self, slot: &SlotSummary, sign: UsageChange, groups: &GroupTree) {
        self.slots = self.slots.saturating_add_signed(sign as isize);
        let alike = self.weights.entry(slot.weight.abs().to_bits()).or_default();
        *alike += sign as isize;
        if *alike <= 0 {
            self.weights.remove(&slot.weight.abs().to_bits());
        }
        self.edit_partitions(slot.partition.as_deref(), sign, |partition| {
            shift(&mut partition.weight, slot.pie_weight, sign);
            shift(&mut partition.capacity, slot.capacity, sign);
        });
        for (user, claim) in [(&slot.user, ClaimStage::Running), (&slot.preempting_user, ClaimStage::Preempting)] {
            if let Some(user) = user {
                self.change_user(user, slot.weight, claim, sign);
                self.change_group(groups.of(user), slot.partition.as_deref(), slot.weight, sign);
            }
        }
        self.use_limits(&slot.limits, sign);
        // Room is gained when a free slot comes, or a used one goes.
        self.has_gained_room |= (sign == UsageChange::Add) == slot.user.is_none();
    }

    pub(crate) fn charge(&mut self, charge: &MatchCharge, sign: UsageChange, groups: &GroupTree) {
        self.change_user(&charge.user, charge.weight, charge.stage, sign);
        self.change_group(groups.of(&charge.user), charge.partition.as_deref(), charge.weight, sign);
        self.use_limits(&charge.limits, sign);
        self.has_gained_room |= sign == UsageChange::Remove;
    }

    fn change_user(&mut self, user: &str, weight: f64, stage: ClaimStage, sign: UsageChange) {
        if !self.changed.contains(user) {
            self.changed.insert(user.to_owned());
        }
        let held = match self.users.get_mut(user) {
            Some(held) => held,
            None => self.users.entry(user.to_owned()).or_default(),
        };
        let usage = match stage {
            ClaimStage::Running => &mut held.usage,
            ClaimStage::Preempting => &mut held.preempting,
        };
        usage.slots = (usage.slots + sign as i64).max(0);
        shift(&mut usage.weight, weight, sign);
        if held.usage.slots + held.preempting.slots == 0 {
            self.users.remove(user);
        }
    }

    fn change_group(&mut self, group: usize, partition: Option<&str>, weight: f64, sign: UsageChange) {
        self.edit_partitions(partition, sign, |partition| {
            partition.usage.resize(partition.usage.len().max(group + 1), 0.0);
            shift(&mut partition.usage[group], weight, sign);
        });
    }

    /// Applies `edit` to the whole pool, and to the partition of this name.
    fn edit_partitions(&mut self, name: Option<&str>, sign: UsageChange, edit: impl Fn(&mut PoolPartition)) {
        edit(&mut self.pool);
        if let Some(name) = name {
            let (users, partition) = self.partitions.entry(name.to_owned()).or_default();
            *users += sign as isize;
            edit(partition);
            if *users <= 0 {
                self.partitions.remove(name);
            }
        }
    }

    fn use_limits(&mut self, list: &str, sign: UsageChange) {
        for (name, amount) in parse_limits(list) {
            let in_use = self.limits.entry(name.to_owned()).or_default();
            shift(in_use, amount, sign);
            if *in_use == 0.0 {
                self.limits.remove(name);
            }
        }
    }
}

fn shift(sum: &mut f64, by: f64, sign: UsageChange) {
    *sum += by * f64::from(sign as i8);
    if *sum < ROUNDING_ERROR {
        *sum = 0.0;
    }
}
