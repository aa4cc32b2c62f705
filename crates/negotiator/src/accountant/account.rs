//! One user's or group's account.

use eyrie_matchmaker::{PieSlice, ROOT_GROUP};

use super::edit::{AdminSetting, LeasedValue, MAX_NAME_LENGTH};

/// The real priority of a user who has used nothing.
pub(super) const BEST_PRIORITY: f64 = 0.5;

/// For how many seconds after its last use `condor_userprio` lists an account.
const LISTED_SECONDS: i64 = 86_400;

/// The record of one user or group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Account {
    /// The real priority: a moving average of the weight held. Lower is better.
    pub(super) priority: f64,
    /// In the order of [`AdminSetting::ALL`].
    pub(super) admin_settings: [LeasedValue; 3],
    /// What it holds now. For a group, this is what its own users hold.
    pub(super) held: WeightedUsage,
    /// For a group, what its own users and those of its subgroups hold. It is not saved.
    pub(super) held_in_subtree: WeightedUsage,
    /// The slots that it has held, times the seconds for which it held them. Ads call this `AccumulatedUsage`.
    pub(super) slot_seconds: f64,
    /// The same in slot weight, which is `WeightedAccumulatedUsage`.
    pub(super) weight_seconds: f64,
    /// When it first held a slot, in Unix time, or 0 if it never has.
    pub(super) first_use: i64,
    /// When it last held one.
    pub(super) last_use: i64,
    /// Its fair share in the last cycle. It is not saved.
    pub(super) share: PieSlice,
}

/// A number of slots, and the sum of their slot weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct WeightedUsage {
    pub(crate) slots: i64,
    pub(crate) weight: f64,
}

impl Account {
    pub(super) const NEW: Self = Self {
        priority: BEST_PRIORITY,
        admin_settings: [LeasedValue::UNSET; 3],
        held: WeightedUsage { slots: 0, weight: 0.0 },
        held_in_subtree: WeightedUsage { slots: 0, weight: 0.0 },
        slot_seconds: 0.0,
        weight_seconds: 0.0,
        first_use: 0,
        last_use: 0,
        share: PieSlice { fraction: 0.0, weight: 0.0 },
    };

    pub(super) fn setting(&self, setting: AdminSetting) -> Option<f64> {
        self.admin_settings[setting as usize].value
    }

    /// Whether the account is matched as a new one would be, and is too old to be listed.
    pub(super) fn is_dormant(&self, now: i64) -> bool {
        let is_old = |time: i64| time == 0 || now.saturating_sub(time) > LISTED_SECONDS;
        (self.priority, self.admin_settings) == (BEST_PRIORITY, Self::NEW.admin_settings)
            && is_old(self.first_use.max(self.last_use))
    }

    /// Whether nothing would be lost by forgetting the account.
    pub(super) fn is_blank(&self, now: i64) -> bool {
        self.is_dormant(now) && self.slot_seconds == 0.0 && self.weight_seconds == 0.0
    }

    pub(super) fn reset_usage(&mut self, now: i64) {
        self.slot_seconds = 0.0;
        self.weight_seconds = 0.0;
        self.first_use = now;
    }
}

impl WeightedUsage {
    /// Replaces one part of a sum.
    pub(super) fn replace_part(&mut self, old: Self, new: Self) {
        self.slots += new.slots - old.slots;
        // Rounding must not leave weight behind when the last slot goes.
        self.weight = if self.slots > 0 { (self.weight - old.weight + new.weight).max(0.0) } else { 0.0 };
    }
}

pub(crate) fn is_user_name(name: &str) -> bool {
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && name != ROOT_GROUP && !name.contains(char::is_whitespace)
}

/// Whether the name is a group's, even one that is no longer configured. Only a user's name has a domain.
pub(super) fn is_group_name(name: &str) -> bool {
    !name.contains('@')
}
