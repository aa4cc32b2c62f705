//! The sums over a pool's slots. Whatever is added can be taken away again.

use std::collections::BTreeMap;

use eyrie_host::hash::{HashMap, HashSet};
use eyrie_matchmaker::{GroupTree, PoolPartition, parse_limits};

use super::Reading;
use crate::accounts::Usage;

/// Sums that have gone up and down by fractions end within this of zero.
const DUST: f64 = 1e-7;

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) slots: usize,
    pub(crate) pool: PoolPartition,
    /// With the number of slots and charges in each.
    parts: HashMap<String, (isize, PoolPartition)>,
    /// How many slots have each weight. The bits of a weight sort as it does.
    weights: BTreeMap<u64, isize>,
    users: HashMap<String, Held>,
    pub(crate) limits: HashMap<String, f64>,
    /// The users whose holdings have changed since this was last emptied.
    pub(crate) changed: HashSet<String>,
    /// Some quota, ceiling or limit may have gained room since this was last cleared.
    pub(crate) is_relieved: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Held {
    pub(crate) usage: Usage,
    /// Slots that still run another job. They count against a share, so that no round preempts for it twice, but
    /// they do not worsen a priority.
    promised: Usage,
}

/// What one claim costs.
pub(crate) struct Charge {
    pub(crate) user: String,
    pub(crate) weight: f64,
    pub(crate) part: Option<String>,
    pub(crate) limits: String,
    pub(crate) is_promise: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sign {
    Add = 1,
    Remove = -1,
}

impl Held {
    pub(crate) fn against_share(&self) -> f64 {
        self.usage.weight + self.promised.weight
    }
}

impl Tally {
    pub(crate) fn held(&self, user: &str) -> Held {
        self.users.get(user).copied().unwrap_or_default()
    }

    pub(crate) fn holders(&self) -> impl Iterator<Item = &str> {
        self.users.keys().map(String::as_str)
    }

    pub(crate) fn part(&self, name: &str) -> PoolPartition {
        self.parts.get(name).map(|(_, part)| part.clone()).unwrap_or_default()
    }

    pub(crate) fn least_weight(&self) -> f64 {
        self.weights.keys().next().map_or(0.0, |&bits| f64::from_bits(bits))
    }

    pub(super) fn count(&mut self, slot: &Reading, sign: Sign, groups: &GroupTree) {
        self.slots = self.slots.saturating_add_signed(sign as isize);
        let alike = self.weights.entry(slot.weight.abs().to_bits()).or_default();
        *alike += sign as isize;
        if *alike <= 0 {
            self.weights.remove(&slot.weight.abs().to_bits());
        }
        self.edit_parts(slot.part.as_deref(), sign, |part| {
            shift(&mut part.weight, slot.size.0, sign);
            shift(&mut part.capacity, slot.size.1, sign);
        });
        for (user, is_promise) in [(&slot.user, false), (&slot.heir, true)] {
            if let Some(user) = user {
                self.hold(user, slot.weight, is_promise, sign);
                self.hold_in_group(groups.of(user), slot.part.as_deref(), slot.weight, sign);
            }
        }
        self.use_limits(&slot.limits, sign);
        self.is_relieved |= (sign == Sign::Add) == slot.user.is_none();
    }

    pub(crate) fn charge(&mut self, charge: &Charge, sign: Sign, groups: &GroupTree) {
        self.hold(&charge.user, charge.weight, charge.is_promise, sign);
        self.hold_in_group(groups.of(&charge.user), charge.part.as_deref(), charge.weight, sign);
        self.use_limits(&charge.limits, sign);
        self.is_relieved |= sign == Sign::Remove;
    }

    fn hold(&mut self, user: &str, weight: f64, is_promise: bool, sign: Sign) {
        if !self.changed.contains(user) {
            self.changed.insert(user.to_owned());
        }
        let held = match self.users.get_mut(user) {
            Some(held) => held,
            None => self.users.entry(user.to_owned()).or_default(),
        };
        let usage = if is_promise { &mut held.promised } else { &mut held.usage };
        usage.slots = (usage.slots + sign as i64).max(0);
        shift(&mut usage.weight, weight, sign);
        if held.usage.slots + held.promised.slots == 0 {
            self.users.remove(user);
        }
    }

    fn hold_in_group(&mut self, group: usize, part: Option<&str>, weight: f64, sign: Sign) {
        self.edit_parts(part, sign, |part| {
            part.usage.resize(part.usage.len().max(group + 1), 0.0);
            shift(&mut part.usage[group], weight, sign);
        });
    }

    fn edit_parts(&mut self, name: Option<&str>, sign: Sign, edit: impl Fn(&mut PoolPartition)) {
        edit(&mut self.pool);
        if let Some(name) = name {
            let (users, part) = self.parts.entry(name.to_owned()).or_default();
            *users += sign as isize;
            edit(part);
            if *users <= 0 {
                self.parts.remove(name);
            }
        }
    }

    fn use_limits(&mut self, list: &str, sign: Sign) {
        for (name, amount) in parse_limits(list) {
            let in_use = self.limits.entry(name.to_owned()).or_default();
            shift(in_use, amount, sign);
            if *in_use == 0.0 {
                self.limits.remove(name);
            }
        }
    }
}

fn shift(sum: &mut f64, by: f64, sign: Sign) {
    *sum += by * f64::from(sign as i8);
    if *sum < DUST {
        *sum = 0.0;
    }
}
