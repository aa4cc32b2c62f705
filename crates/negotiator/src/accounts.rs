//! What each user has used, and the priority that follows from it.

mod file;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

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
    users: BTreeMap<String, Account>,
    /// The Unix time up to which usage has been charged.
    updated: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Account {
    /// The real priority: a moving average of the weight held. Lower is better.
    priority: f64,
    /// Set by an administrator.
    factor: Option<f64>,
    held: Usage,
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
        for account in self.users.values_mut() {
            let Usage { slots, weight } = account.held;
            account.priority = (weight + (account.priority - weight) * kept).max(BEST_PRIORITY);
            account.slot_seconds += slots as f64 * seconds;
            account.weight_seconds += weight * seconds;
            if slots > 0 {
                account.last_use = now;
                account.first_use = if account.first_use == 0 { now } else { account.first_use };
            }
        }
    }

    /// Replaces what everybody holds, and opens an account for each newcomer. Accounts with nothing to remember go.
    pub(crate) fn rebuild<'a>(&mut self, holders: impl IntoIterator<Item = (&'a str, Usage)>) {
        self.users.retain(|_, account| {
            (account.held, account.share) = Default::default();
            *account != Account::NEW
        });
        for (name, usage) in holders {
            match self.open(name) {
                Ok(account) => account.held = usage,
                Err(error) => tracing::warn!("no account is kept for {name:.80?}: {error}"),
            }
        }
    }

    /// Adds a new match to what the user holds.
    pub(crate) fn charge(&mut self, name: &str, weight: f64) {
        if let Some(account) = self.users.get_mut(name) {
            account.held.add(weight);
        }
    }

    pub(crate) fn note_share(&mut self, name: &str, share: f64, pool_weight: f64) {
        if let Some(account) = self.users.get_mut(name) {
            account.share = (share, share * pool_weight);
        }
    }

    pub(crate) fn effective_priority(&self, name: &str, settings: &Accounting) -> f64 {
        let account = self.users.get(name).unwrap_or(&Account::NEW);
        account.priority * account.factor.unwrap_or_else(|| settings.factor(name))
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
            Edit::Delete => _ = self.users.remove(name),
        }
        Ok(())
    }

    pub(crate) fn reset_all_usage(&mut self, now: i64) {
        self.users.values_mut().for_each(|account| account.reset_usage(now));
    }

    fn open(&mut self, name: &str) -> Result<&mut Account, Refused> {
        if !is_user_name(name) {
            return Err(Refused::Name);
        }
        if self.users.len() >= MOST_ACCOUNTS && !self.users.contains_key(name) {
            return Err(Refused::Full);
        }
        Ok(self.users.entry(name.to_owned()).or_insert(Account::NEW))
    }
}

pub(crate) fn is_user_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len()) && name != ROOT_GROUP && !name.contains(char::is_whitespace)
}

impl Account {
    const NEW: Self = Self {
        priority: BEST_PRIORITY,
        factor: None,
        held: Usage { slots: 0, weight: 0.0 },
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
}
