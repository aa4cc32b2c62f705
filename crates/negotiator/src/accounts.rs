//! What each user and group has used, and the priority that follows from it.

mod dial;
mod export;
mod file;
mod import;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use dial::Dial;
use dial::Setting;
use eyrie_matchmaker::GroupState;
pub(crate) use eyrie_matchmaker::ROOT_GROUP;
pub use file::AccountsError;
pub(crate) use file::AccountsFile;
pub(crate) use report::Form;
pub(crate) use settings::Accounting;

const BEST_PRIORITY: f64 = 0.5;
/// The largest priority or factor. It keeps their product finite.
pub(crate) const WORST: f64 = 1e18;
const MOST_ACCOUNTS: usize = 200_000;
const LONGEST_NAME: usize = 512;
/// For how many seconds after its last use `condor_userprio` lists an account.
const LISTED_FOR: i64 = 86_400;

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
    /// In the order of [`Dial::ALL`].
    dials: [Setting; 3],
    /// For a group, by its own users.
    held: Usage,
    /// For a group, by its own users and those of the groups below it. Not saved.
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
    Set(Dial, f64),
    Lease { dial: Dial, value: f64, seconds: i64 },
    CancelLease(Dial),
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
    #[error("a lease must last at least 1 second")]
    Duration,
    #[error("a lease is already in effect, for {seconds} more seconds; cancel it first")]
    Leased { seconds: i64 },
    #[error("no {} lease is in effect", .0.word())]
    NotLeased(Dial),
}

impl Accounts {
    /// Charges everybody for what they have held since the last call, and ends the leases that have run out.
    pub(crate) fn advance(&mut self, now: i64, half_life: Duration) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.updated, now)).max(0) as f64;
        let kept = 0.5_f64.powf(seconds / half_life.as_secs_f64());
        for (name, account) in &mut self.by_name {
            let Usage { slots, weight } = account.held;
            let goal = weight.max(account.held_in_subtree.weight);
            account.priority = (goal + (account.priority - goal) * kept).max(BEST_PRIORITY);
            account.slot_seconds += slots as f64 * seconds;
            account.weight_seconds += weight * seconds;
            if slots > 0 {
                account.last_use = now;
                account.first_use = if account.first_use == 0 { now } else { account.first_use };
            }
            for (dial, setting) in Dial::ALL.iter().zip(&mut account.dials) {
                if setting.expire(now) {
                    tracing::info!("the lease on the {} of {name} has ended", dial.attribute());
                    self.edits += 1;
                }
            }
        }
    }

    /// Replaces what everybody holds, and opens an account for each newcomer. Accounts with nothing to remember go.
    pub(crate) fn rebuild<'a>(&mut self, holders: impl IntoIterator<Item = (&'a str, Usage)>, settings: &Accounting) {
        self.by_name.retain(|_, account| {
            (account.held, account.held_in_subtree, account.share) = Default::default();
            !account.is_blank(self.updated)
        });
        self.make_room();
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

    /// `states` runs parallel to the tree's groups.
    pub(crate) fn note_groups(&mut self, states: &[GroupState], settings: &Accounting) {
        let groups = settings.groups.all();
        if states.len() == groups.len() {
            self.quotas = groups.iter().map(|group| group.name.clone()).zip(states.iter().copied()).collect();
        }
    }

    pub(crate) fn note_limits(&mut self, in_use: Vec<(String, f64)>) {
        self.limits = in_use;
    }

    /// Grows with each edit and each lease that ends.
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
            priority: account.priority * account.dial(Dial::Factor).unwrap_or_else(|| settings.factor(name)),
            floor: account.dial(Dial::Floor).unwrap_or(0.0),
            ceiling: account.dial(Dial::Ceiling),
        }
    }

    pub(crate) fn edit(&mut self, name: &str, edit: Edit, now: i64) -> Result<(), Refused> {
        // Before the first cycle the clock is not running, and that cycle would age the edit by decades.
        if self.updated == 0 {
            self.updated = now;
        }
        let mut account = self.by_name.get(name).copied().unwrap_or(Account::NEW);
        match edit {
            Edit::Set(dial, value) => account.dials[dial as usize].set(dial.position(value)?, now),
            Edit::Lease { dial, value, seconds } => {
                account.dials[dial as usize].lease(dial.position(value)?, seconds, now)?;
            }
            Edit::CancelLease(dial) => _ = account.dials[dial as usize].cancel().ok_or(Refused::NotLeased(dial))?,
            Edit::Priority(priority) => account.priority = bounded(priority)?.max(BEST_PRIORITY),
            Edit::WeightSeconds(usage) => account.weight_seconds = bounded(usage)?.max(0.0),
            Edit::FirstUse(time) => account.first_use = time,
            Edit::LastUse(time) => account.last_use = time,
            Edit::ResetUsage => account.reset_usage(now),
            // What is held is part of the groups' sums, and must be there to be taken off them.
            Edit::Delete => {
                account = Account { held: account.held, held_in_subtree: account.held_in_subtree, ..Account::NEW };
            }
        }
        match edit {
            Edit::Delete if account == Account::NEW => _ = self.by_name.remove(name),
            _ => *self.open(name)? = account,
        }
        self.edits += 1;
        Ok(())
    }

    /// Accounts with a setting are never dropped, so whoever may make them could crowd out everybody's history.
    pub(crate) fn has_room_to_spare_for(&self, name: &str) -> bool {
        self.by_name.len() < MOST_ACCOUNTS / 2 || self.by_name.contains_key(name)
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

    /// A newcomer without an account would keep the best priority for ever, so old totals give way.
    fn make_room(&mut self) {
        if self.by_name.len() < MOST_ACCOUNTS {
            return;
        }
        let idle = self.by_name.iter().filter(|(_, account)| account.is_at_rest(self.updated));
        let mut idle: Vec<_> = idle.map(|(name, account)| (account.last_use, name.clone())).collect();
        idle.sort_unstable();
        idle.truncate(MOST_ACCOUNTS / 100);
        idle.iter().for_each(|(_, name)| _ = self.by_name.remove(name));
        tracing::warn!("there are {MOST_ACCOUNTS} accounts; forgetting the {} that were idle longest", idle.len());
    }

    /// Makes what a file held fit for use, and works out what the groups hold.
    fn restore(mut by_name: BTreeMap<String, Account>, updated: i64, settings: &Accounting) -> Self {
        let mut holders = Vec::new();
        for (name, account) in &mut by_name {
            account.priority = account.priority.clamp(BEST_PRIORITY, WORST);
            let Usage { slots, weight } = std::mem::take(&mut account.held);
            if slots > 0 && !is_group_name(name) {
                holders.push((name.clone(), Usage { slots: slots.min(1 << 32), weight: weight.clamp(0.0, WORST) }));
            }
        }
        let mut accounts = Self { by_name, updated, ..Self::default() };
        holders.iter().for_each(|(name, usage)| accounts.hold(name, *usage, settings));
        accounts
    }
}

pub(crate) fn is_user_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len()) && name != ROOT_GROUP && !name.contains(char::is_whitespace)
}

/// Also true of a group that is no longer configured.
fn is_group_name(name: &str) -> bool {
    !name.contains('@')
}

fn bounded(value: f64) -> Result<f64, Refused> {
    if value <= WORST { Ok(value) } else { Err(Refused::Value) }
}

impl Account {
    const NEW: Self = Self {
        priority: BEST_PRIORITY,
        dials: [Setting::UNSET; 3],
        held: Usage { slots: 0, weight: 0.0 },
        held_in_subtree: Usage { slots: 0, weight: 0.0 },
        slot_seconds: 0.0,
        weight_seconds: 0.0,
        first_use: 0,
        last_use: 0,
        share: (0.0, 0.0),
    };

    fn dial(&self, dial: Dial) -> Option<f64> {
        self.dials[dial as usize].value
    }

    /// It is matched as a new account would be, and is no longer listed.
    fn is_at_rest(&self, now: i64) -> bool {
        let is_old = |time: i64| time == 0 || now.saturating_sub(time) > LISTED_FOR;
        (self.priority, self.dials) == (BEST_PRIORITY, Self::NEW.dials) && is_old(self.first_use.max(self.last_use))
    }

    fn is_blank(&self, now: i64) -> bool {
        self.is_at_rest(now) && self.slot_seconds == 0.0 && self.weight_seconds == 0.0
    }

    fn reset_usage(&mut self, now: i64) {
        (self.slot_seconds, self.weight_seconds, self.first_use) = (0.0, 0.0, now);
    }
}

impl Usage {
    /// Replaces one part of a sum.
    fn exchange(&mut self, old: Self, new: Self) {
        self.slots += new.slots - old.slots;
        // Rounding must not leave weight behind when the last slot goes.
        self.weight = if self.slots > 0 { (self.weight - old.weight + new.weight).max(0.0) } else { 0.0 };
    }
}
