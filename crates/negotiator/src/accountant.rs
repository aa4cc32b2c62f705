//! The accountant: what each user and group has used, and the priority that follows from it.
//!
//! `account` is the record of one user or group, and `edit` is what an administrator can change in it. `report` turns
//! accounts into ads, and `database` saves them. `import` and `export` read and write HTCondor's own file.

mod account;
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

use account::{Account, BEST_PRIORITY, is_group_name};
pub(crate) use account::{WeightedUsage, is_user_name};
pub(crate) use database::AccountantDb;
pub use database::AccountsError;
pub(crate) use edit::{AccountEdit, AccountRefusal, AdminSetting, WORST_PRIORITY};
use edit::{MAX_ACCOUNTS, bounded};
use eyrie_matchmaker::{GroupState, PieSlice};
pub(crate) use report::ListingForm;
pub(crate) use settings::AccountantSettings;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Accountant {
    /// The accounts of users, and of groups.
    by_name: BTreeMap<String, Account>,
    /// The Unix time up to which usage has been charged.
    updated: i64,
    /// How many edits there have been, counting each lease that has ended.
    edits: u64,
    /// What the last cycle made of each group.
    quotas: BTreeMap<String, GroupState>,
    /// How much of each concurrency limit is in use.
    limits: Vec<(String, f64)>,
}

/// What the accountant tells the matchmaker about one user.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct UserTerms {
    /// The effective priority: the real priority times the priority factor.
    pub(crate) priority: f64,
    pub(crate) floor: f64,
    pub(crate) ceiling: Option<f64>,
}

impl Accountant {
    /// Charges everybody for what they have held since the last call, and ends the leases that have run out.
    ///
    /// A real priority moves halfway towards the weight held in each `PRIORITY_HALFLIFE`.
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
                if account.first_use == 0 {
                    account.first_use = now;
                }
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
            account.held = WeightedUsage::default();
            account.held_in_subtree = WeightedUsage::default();
            account.share = PieSlice::default();
            !account.is_blank(self.updated)
        });
        self.make_room();
        for (name, usage) in holders {
            self.set_usage(name, usage, settings);
        }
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
        // As in HTCondor, the root's account is only for those who are in no other group.
        for group in groups.lineage(own).filter(|&group| group == own || group != 0) {
            let account = self.by_name.entry(groups.all()[group].name.clone()).or_insert(Account::NEW);
            account.held_in_subtree.replace_part(before, usage);
            if group == own {
                account.held.replace_part(before, usage);
            }
        }
    }

    /// Keeps the groups' quotas of the last cycle for the listings. `states` is indexed like the tree of groups.
    pub(crate) fn note_groups(&mut self, states: &[GroupState], settings: &AccountantSettings) {
        let groups = settings.groups.all();
        if states.len() == groups.len() {
            self.quotas = groups.iter().map(|group| group.name.clone()).zip(states.iter().copied()).collect();
        }
    }

    pub(crate) fn note_limits(&mut self, in_use: Vec<(String, f64)>) {
        self.limits = in_use;
    }

    /// A count that grows with each edit, and with each lease that ends.
    pub(crate) fn edits(&self) -> u64 {
        self.edits
    }

    pub(crate) fn note_share(&mut self, name: &str, share: PieSlice) {
        if let Some(account) = self.by_name.get_mut(name) {
            account.share = share;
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
                account.admin_settings[setting as usize].cancel().ok_or(AccountRefusal::NotLeased(setting))?;
            }
            AccountEdit::Priority(priority) => account.priority = bounded(priority)?.max(BEST_PRIORITY),
            AccountEdit::WeightSeconds(usage) => account.weight_seconds = bounded(usage)?.max(0.0),
            AccountEdit::FirstUse(time) => account.first_use = time,
            AccountEdit::LastUse(time) => account.last_use = time,
            AccountEdit::ResetUsage => account.reset_usage(now),
            // The usage stays, since it is part of the groups' sums and will have to be taken off them.
            AccountEdit::Delete => {
                account = Account { held: account.held, held_in_subtree: account.held_in_subtree, ..Account::NEW };
            }
        }
        match edit {
            AccountEdit::Delete if account == Account::NEW => {
                self.by_name.remove(name);
            }
            _ => *self.open(name)? = account,
        }
        self.edits += 1;
        Ok(())
    }

    /// Whether somebody who is no administrator may edit this account. An account with a setting is never dropped, so
    /// they could otherwise crowd out everybody's history.
    pub(crate) fn has_room_to_spare_for(&self, name: &str) -> bool {
        self.by_name.len() < MAX_ACCOUNTS / 2 || self.by_name.contains_key(name)
    }

    pub(crate) fn reset_all_usage(&mut self, now: i64) {
        self.edits += 1;
        for account in self.by_name.values_mut() {
            account.reset_usage(now);
        }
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

    /// Forgets the accounts that were idle longest, once the table is full. Otherwise a newcomer would get no account,
    /// and keep the best priority for ever.
    fn make_room(&mut self) {
        if self.by_name.len() < MAX_ACCOUNTS {
            return;
        }
        let idle = self.by_name.iter().filter(|(_, account)| account.is_dormant(self.updated));
        let mut idle: Vec<_> = idle.map(|(name, account)| (account.last_use, name.clone())).collect();
        idle.sort_unstable();
        idle.truncate(MAX_ACCOUNTS / 100);
        for (_, name) in idle.iter() {
            self.by_name.remove(name);
        }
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
        for (name, usage) in holders.iter() {
            accountant.set_usage(name, *usage, settings);
        }
        accountant
    }
}
