//! What each user has used, and the priority that follows from it.

mod file;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use eyrie_matchmaker::GroupState;
pub(crate) use eyrie_matchmaker::ROOT_GROUP;
pub use file::AccountsError;
pub(crate) use file::AccountsFile;
pub(crate) use settings::Accounting;

const BEST_PRIORITY: f64 = 0.5;
const LEAST_FACTOR: f64 = 1.0;
/// The largest priority or factor. It keeps their product finite.
pub(crate) const WORST: f64 = 1e18;
const MOST_ACCOUNTS: usize = 200_000;
const LONGEST_NAME: usize = 512;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Accounts {
    /// Users and groups.
    by_name: BTreeMap<String, Account>,
    /// The Unix time up to which usage has been charged.
    updated: i64,
    edits: u64,
    /// What the last cycle made of each group.
    quotas: BTreeMap<String, GroupState>,
    /// How much of each concurrency limit is in use.
    limits: Vec<(String, f64)>,
}

/// What the accounts tell the matchmaker about one user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Terms {
    /// The effective priority.
    pub(crate) priority: f64,
    pub(crate) floor: f64,
    pub(crate) ceiling: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Account {
    /// The real priority: a moving average of the weight held. Lower is better.
    priority: f64,
    /// Set by an administrator.
    factor: Option<f64>,
    floor: Option<f64>,
    ceiling: Option<f64>,
    /// For a group, by its own users.
    held: Usage,
    /// For a group, by its own users and those of the groups below it.
    held_in_subtree: Usage,
    slot_seconds: f64,
    weight_seconds: f64,
    first_use: i64,
    last_use: i64,
    /// The fraction of the pool that was its due in the last cycle, and that fraction's weight. Not saved.
    share: (f64, f64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub(crate) slots: i64,
    pub(crate) weight: f64,
}

/// An administrator's change to one account.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Edit {
    Factor(f64),
    Priority(f64),
    WeightSeconds(f64),
    FirstUse(i64),
    LastUse(i64),
    ResetUsage,
    Delete,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refused {
    #[error("a user's name must have 1 to {LONGEST_NAME} bytes, and no white space")]
    Name,
    #[error("that is the name of a group")]
    Group,
    #[error("there are {MOST_ACCOUNTS} accounts already; remove some with condor_userprio -delete")]
    Full,
    #[error("the value must be a number no greater than {WORST:e}")]
    Value,
}

impl Accounts {
    /// Charges everybody for what they have held since the last call.
    pub(crate) fn advance(&mut self, now: i64, half_life: Duration) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.updated, now)).max(0) as f64;
        let kept = 0.5_f64.powf(seconds / half_life.as_secs_f64());
        for account in self.by_name.values_mut() {
            let Usage { slots, weight } = account.held;
            let goal = weight.max(account.held_in_subtree.weight);
            account.priority = (goal + (account.priority - goal) * kept).max(BEST_PRIORITY);
            account.slot_seconds += slots as f64 * seconds;
            account.weight_seconds += weight * seconds;
            if slots > 0 {
                account.last_use = now;
                account.first_use = if account.first_use == 0 { now } else { account.first_use };
            }
        }
    }

    /// Replaces what everybody holds, and opens an account for each newcomer. Accounts with nothing to remember go.
    pub(crate) fn rebuild<'a>(&mut self, holders: impl IntoIterator<Item = (&'a str, Usage)>, settings: &Accounting) {
        self.by_name.retain(|_, account| {
            (account.held, account.held_in_subtree, account.share) = Default::default();
            *account != Account::NEW
        });
        holders.into_iter().for_each(|(name, usage)| self.hold(name, usage, settings));
    }

    /// Replaces what one user holds, and passes the difference on to their groups.
    pub(crate) fn hold(&mut self, name: &str, usage: Usage, settings: &Accounting) {
        let groups = &settings.groups;
        let account = if groups.named(name).is_some() { Err(Refused::Group) } else { self.open(name) };
        let before = match account {
            Ok(account) => std::mem::replace(&mut account.held, usage),
            Err(error) => return tracing::warn!("no account is kept for {name:.80?}: {error}"),
        };
        let own = groups.of(name);
        // As in stock, the root's account is only for those who are in no other group.
        for group in groups.lineage(own).filter(|&group| group == own || group != 0) {
            let account = self.by_name.entry(groups.all()[group].name.clone()).or_insert(Account::NEW);
            account.held_in_subtree.exchange(before, usage);
            if group == own {
                account.held.exchange(before, usage);
            }
        }
    }

    /// Adds a new match to what the user holds.
    pub(crate) fn charge(&mut self, name: &str, weight: f64) {
        if let Some(account) = self.by_name.get_mut(name) {
            account.held.add(weight);
        }
    }

    /// `states` runs parallel to the tree's groups.
    #[allow(dead_code)]
    pub(crate) fn note_groups(&mut self, states: &[GroupState], settings: &Accounting) {
        let groups = settings.groups.all();
        if states.len() == groups.len() {
            self.quotas = groups.iter().map(|group| group.name.clone()).zip(states.iter().copied()).collect();
        }
    }

    #[allow(dead_code)]
    pub(crate) fn note_limits(&mut self, in_use: Vec<(String, f64)>) {
        self.limits = in_use;
    }

    /// Grows with each edit and each lease that ends.
    #[allow(dead_code)]
    pub(crate) fn edits(&self) -> u64 {
        self.edits
    }

    pub(crate) fn note_share(&mut self, name: &str, share: f64, pool_weight: f64) {
        if let Some(account) = self.by_name.get_mut(name) {
            account.share = (share, share * pool_weight);
        }
    }

    pub(crate) fn terms(&self, name: &str, settings: &Accounting) -> Terms {
        let account = self.by_name.get(name).unwrap_or(&Account::NEW);
        Terms {
            priority: account.priority * account.factor.unwrap_or_else(|| settings.factor(name)),
            floor: account.floor.unwrap_or(0.0),
            ceiling: account.ceiling,
        }
    }

    pub(crate) fn edit(&mut self, name: &str, edit: Edit, now: i64) -> Result<(), Refused> {
        // Before the first cycle the clock is not running, and that cycle would age the edit by decades.
        if self.updated == 0 {
            self.updated = now;
        }
        let at_least = |value: f64, least| if value <= WORST { Ok(value.max(least)) } else { Err(Refused::Value) };
        match edit {
            Edit::Factor(factor) => self.open(name)?.factor = Some(at_least(factor, LEAST_FACTOR)?),
            Edit::Priority(priority) => self.open(name)?.priority = at_least(priority, BEST_PRIORITY)?,
            Edit::WeightSeconds(usage) => self.open(name)?.weight_seconds = at_least(usage, 0.0)?,
            Edit::FirstUse(time) => self.open(name)?.first_use = time,
            Edit::LastUse(time) => self.open(name)?.last_use = time,
            Edit::ResetUsage => self.open(name)?.reset_usage(now),
            Edit::Delete => _ = self.by_name.remove(name),
        }
        self.edits += 1;
        Ok(())
    }

    pub(crate) fn reset_all_usage(&mut self, now: i64) {
        self.edits += 1;
        self.by_name.values_mut().for_each(|account| account.reset_usage(now));
    }

    fn open(&mut self, name: &str) -> Result<&mut Account, Refused> {
        if !is_user_name(name) {
            return Err(Refused::Name);
        }
        if self.by_name.len() >= MOST_ACCOUNTS && !self.by_name.contains_key(name) {
            return Err(Refused::Full);
        }
        Ok(self.by_name.entry(name.to_owned()).or_insert(Account::NEW))
    }
}

pub(crate) fn is_user_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len()) && name != ROOT_GROUP && !name.contains(char::is_whitespace)
}

impl Account {
    const NEW: Self = Self {
        priority: BEST_PRIORITY,
        factor: None,
        floor: None,
        ceiling: None,
        held: Usage { slots: 0, weight: 0.0 },
        held_in_subtree: Usage { slots: 0, weight: 0.0 },
        slot_seconds: 0.0,
        weight_seconds: 0.0,
        first_use: 0,
        last_use: 0,
        share: (0.0, 0.0),
    };

    fn reset_usage(&mut self, now: i64) {
        (self.slot_seconds, self.weight_seconds, self.first_use) = (0.0, 0.0, now);
    }
}

impl Usage {
    pub(crate) fn add(&mut self, weight: f64) {
        self.slots += 1;
        self.weight += weight;
    }

    /// Replaces one part of a sum.
    fn exchange(&mut self, old: Self, new: Self) {
        self.slots += new.slots - old.slots;
        // Rounding must not leave weight behind when the last slot goes.
        self.weight = if self.slots > 0 { (self.weight - old.weight + new.weight).max(0.0) } else { 0.0 };
    }
}
