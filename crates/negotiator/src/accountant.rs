//! What each user and group has used, and the priority that follows from it.

mod database;
mod edit;
mod export;
mod import;
mod report;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use database::AccountantDb;
pub use database::AccountsError;
pub(crate) use edit::AdminSetting;
use edit::LeasedValue;
use eyrie_matchmaker::GroupState;
pub(crate) use eyrie_matchmaker::ROOT_GROUP;
pub(crate) use report::ListingForm;
pub(crate) use settings::AccountantSettings;

const BEST_PRIORITY: f64 = 0.5;
/// The largest priority or factor. It keeps their product finite.
pub(crate) const WORST_PRIORITY: f64 = 1e18;
const MAX_ACCOUNTS: usize = 200_000;
const MAX_NAME_LENGTH: usize = 512;
/// For how many seconds after its last use `condor_userprio` lists an account.
const LISTED_SECONDS: i64 = 86_400;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Accountant {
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
pub(crate) struct UserTerms {
    /// The effective priority.
    pub(crate) priority: f64,
    pub(crate) floor: f64,
    pub(crate) ceiling: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Account {
    /// The real priority: a moving average of the weight held. Lower is better.
    priority: f64,
    /// In the order of [`AdminSetting::ALL`].
    admin_settings: [LeasedValue; 3],
    /// For a group, by its own users.
    held: WeightedUsage,
    /// For a group, by its own users and those of the groups below it. Not saved.
    held_in_subtree: WeightedUsage,
    slot_seconds: f64,
    weight_seconds: f64,
    first_use: i64,
    last_use: i64,
    /// The fraction of the pool that was its due in the last cycle, and that fraction's weight. Not saved.
    share: (f64, f64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct WeightedUsage {
    pub(crate) slots: i64,
    pub(crate) weight: f64,
}

/// An administrator's change to one account.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AccountEdit {
    Set(AdminSetting, f64),
    Lease { setting: AdminSetting, value: f64, seconds: i64 },
    CancelLease(AdminSetting),
    Priority(f64),
    WeightSeconds(f64),
    FirstUse(i64),
    LastUse(i64),
    ResetUsage,
    Delete,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum AccountRefusal {
    #[error("a user's name must have 1 to {MAX_NAME_LENGTH} bytes, and no white space")]
    Name,
    #[error("that is the name of a group")]
    Group,
    #[error("there are {MAX_ACCOUNTS} accounts already; remove some with condor_userprio -delete")]
    Full,
    #[error("the value must be a number no greater than {WORST_PRIORITY:e}")]
    Value,
    #[error("a lease must last at least 1 second")]
    Duration,
    #[error("a lease is already in effect, for {seconds} more seconds; cancel it first")]
    Leased { seconds: i64 },
    #[error("no {} lease is in effect", .0.word())]
    NotLeased(AdminSetting),
}

impl Accountant {
    /// Charges everybody for what they have held since the last call, and ends the leases that have run out.
    pub(crate) fn advance(&mut self, now: i64, half_life: Duration) {
        let seconds = now.saturating_sub(std::mem::replace(&mut self.updated, now)).max(0) as f64;
        let kept = 0.5_f64.powf(seconds / half_life.as_secs_f64());
        for (name, account) in &mut self.by_name {
            let WeightedUsage { slots, weight } = account.held;
            let goal = weight.max(account.held_in_subtree.weight);
            account.priority = (goal + (account.priority - goal) * kept).max(BEST_PRIORITY);
            account.slot_seconds += slots as f64 * seconds;
            account.weight_seconds += weight * seconds;
            if slots > 0 {
                account.last_use = now;
                account.first_use = if account.first_use == 0 { now } else { account.first_use };
            }
            for (setting, leased) in AdminSetting::ALL.iter().zip(&mut account.admin_settings) {
                if leased.expire(now) {
                    tracing::info!("the lease on the {} of {name} has ended", setting.attribute());
                    self.edits += 1;
                }
            }
        }
    }

    /// Replaces what everybody holds, and opens an account for each newcomer. Accounts with nothing to remember go.
    pub(crate) fn rebuild<'a>(
        &mut self,
        holders: impl IntoIterator<Item = (&'a str, WeightedUsage)>,
        settings: &AccountantSettings,
    ) {
        self.by_name.retain(|_, account| {
            (account.held, account.held_in_subtree, account.share) = Default::default();
            !account.is_blank(self.updated)
        });
        self.make_room();
        holders.into_iter().for_each(|(name, usage)| self.set_usage(name, usage, settings));
    }

    /// Replaces what one user holds, and passes the difference on to their groups.
    pub(crate) fn set_usage(&mut self, name: &str, usage: WeightedUsage, settings: &AccountantSettings) {
        let groups = &settings.groups;
        let account = if groups.named(name).is_some() { Err(AccountRefusal::Group) } else { self.open(name) };
        let before = match account {
            Ok(account) => std::mem::replace(&mut account.held, usage),
            Err(error) => return tracing::warn!("no account is kept for {name:.80?}: {error}"),
        };
        let own = groups.of(name);
        // As in stock, the root's account is only for those who are in no other group.
        for group in groups.lineage(own).filter(|&group| group == own || group != 0) {
            let account = self.by_name.entry(groups.all()[group].name.clone()).or_insert(Account::NEW);
            account.held_in_subtree.replace_part(before, usage);
            if group == own {
                account.held.replace_part(before, usage);
            }
        }
    }

    /// `states` runs parallel to the tree's groups.
    pub(crate) fn note_groups(&mut self, states: &[GroupState], settings: &AccountantSettings) {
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

    pub(crate) fn terms(&self, name: &str, settings: &AccountantSettings) -> UserTerms {
        let account = self.by_name.get(name).unwrap_or(&Account::NEW);
        UserTerms {
            priority: account.priority * account.setting(AdminSetting::Factor).unwrap_or_else(|| settings.factor(name)),
            floor: account.setting(AdminSetting::Floor).unwrap_or(0.0),
            ceiling: account.setting(AdminSetting::Ceiling),
        }
    }

    pub(crate) fn edit(&mut self, name: &str, edit: AccountEdit, now: i64) -> Result<(), AccountRefusal> {
        // Before the first cycle the clock is not running, and that cycle would age the edit by decades.
        if self.updated == 0 {
            self.updated = now;
        }
        let mut account = self.by_name.get(name).copied().unwrap_or(Account::NEW);
        match edit {
            AccountEdit::Set(setting, value) => {
                account.admin_settings[setting as usize].set(setting.value_of(value)?, now)
            }
            AccountEdit::Lease { setting, value, seconds } => {
                account.admin_settings[setting as usize].lease(setting.value_of(value)?, seconds, now)?;
            }
            AccountEdit::CancelLease(setting) => {
                _ = account.admin_settings[setting as usize].cancel().ok_or(AccountRefusal::NotLeased(setting))?
            }
            AccountEdit::Priority(priority) => account.priority = bounded(priority)?.max(BEST_PRIORITY),
            AccountEdit::WeightSeconds(usage) => account.weight_seconds = bounded(usage)?.max(0.0),
            AccountEdit::FirstUse(time) => account.first_use = time,
            AccountEdit::LastUse(time) => account.last_use = time,
            AccountEdit::ResetUsage => account.reset_usage(now),
            // What is held is part of the groups' sums, and must be there to be taken off them.
            AccountEdit::Delete => {
                account = Account { held: account.held, held_in_subtree: account.held_in_subtree, ..Account::NEW };
            }
        }
        match edit {
            AccountEdit::Delete if account == Account::NEW => _ = self.by_name.remove(name),
            _ => *self.open(name)? = account,
        }
        self.edits += 1;
        Ok(())
    }

    /// Accounts with a setting are never dropped, so whoever may make them could crowd out everybody's history.
    pub(crate) fn has_room_to_spare_for(&self, name: &str) -> bool {
        self.by_name.len() < MAX_ACCOUNTS / 2 || self.by_name.contains_key(name)
    }

    pub(crate) fn reset_all_usage(&mut self, now: i64) {
        self.edits += 1;
        self.by_name.values_mut().for_each(|account| account.reset_usage(now));
    }

    fn open(&mut self, name: &str) -> Result<&mut Account, AccountRefusal> {
        if !is_user_name(name) {
            return Err(AccountRefusal::Name);
        }
        if self.by_name.len() >= MAX_ACCOUNTS && !self.by_name.contains_key(name) {
            return Err(AccountRefusal::Full);
        }
        Ok(self.by_name.entry(name.to_owned()).or_insert(Account::NEW))
    }

    /// A newcomer without an account would keep the best priority for ever, so old totals give way.
    fn make_room(&mut self) {
        if self.by_name.len() < MAX_ACCOUNTS {
            return;
        }
        let idle = self.by_name.iter().filter(|(_, account)| account.is_dormant(self.updated));
        let mut idle: Vec<_> = idle.map(|(name, account)| (account.last_use, name.clone())).collect();
        idle.sort_unstable();
        idle.truncate(MAX_ACCOUNTS / 100);
        idle.iter().for_each(|(_, name)| _ = self.by_name.remove(name));
        tracing::warn!("there are {MAX_ACCOUNTS} accounts; forgetting the {} that were idle longest", idle.len());
    }

    /// Makes what a file held fit for use, and works out what the groups hold.
    fn restore(mut by_name: BTreeMap<String, Account>, updated: i64, settings: &AccountantSettings) -> Self {
        let mut holders = Vec::new();
        for (name, account) in &mut by_name {
            account.priority = account.priority.clamp(BEST_PRIORITY, WORST_PRIORITY);
            let WeightedUsage { slots, weight } = std::mem::take(&mut account.held);
            if slots > 0 && !is_group_name(name) {
                holders.push((
                    name.clone(),
                    WeightedUsage { slots: slots.min(1 << 32), weight: weight.clamp(0.0, WORST_PRIORITY) },
                ));
            }
        }
        let mut accountant = Self { by_name, updated, ..Self::default() };
        holders.iter().for_each(|(name, usage)| accountant.set_usage(name, *usage, settings));
        accountant
    }
}

pub(crate) fn is_user_name(name: &str) -> bool {
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && name != ROOT_GROUP && !name.contains(char::is_whitespace)
}

/// Also true of a group that is no longer configured.
fn is_group_name(name: &str) -> bool {
    !name.contains('@')
}

fn bounded(value: f64) -> Result<f64, AccountRefusal> {
    if value <= WORST_PRIORITY { Ok(value) } else { Err(AccountRefusal::Value) }
}

impl Account {
    const NEW: Self = Self {
        priority: BEST_PRIORITY,
        admin_settings: [LeasedValue::UNSET; 3],
        held: WeightedUsage { slots: 0, weight: 0.0 },
        held_in_subtree: WeightedUsage { slots: 0, weight: 0.0 },
        slot_seconds: 0.0,
        weight_seconds: 0.0,
        first_use: 0,
        last_use: 0,
        share: (0.0, 0.0),
    };

    fn setting(&self, setting: AdminSetting) -> Option<f64> {
        self.admin_settings[setting as usize].value
    }

    /// It is matched as a new account would be, and is no longer listed.
    fn is_dormant(&self, now: i64) -> bool {
        let is_old = |time: i64| time == 0 || now.saturating_sub(time) > LISTED_SECONDS;
        (self.priority, self.admin_settings) == (BEST_PRIORITY, Self::NEW.admin_settings)
            && is_old(self.first_use.max(self.last_use))
    }

    fn is_blank(&self, now: i64) -> bool {
        self.is_dormant(now) && self.slot_seconds == 0.0 && self.weight_seconds == 0.0
    }

    fn reset_usage(&mut self, now: i64) {
        (self.slot_seconds, self.weight_seconds, self.first_use) = (0.0, 0.0, now);
    }
}

impl WeightedUsage {
    /// Replaces one part of a sum.
    fn replace_part(&mut self, old: Self, new: Self) {
        self.slots += new.slots - old.slots;
        // Rounding must not leave weight behind when the last slot goes.
        self.weight = if self.slots > 0 { (self.weight - old.weight + new.weight).max(0.0) } else { 0.0 };
    }
}
