//! The values that an administrator sets on an account, for good or on a lease.

use super::{AccountRefusal, bounded};

const MIN_FACTOR: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AdminSetting {
    Factor,
    Floor,
    Ceiling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LeasedValue {
    /// `None` is the configured factor, no floor, or no ceiling.
    pub(super) value: Option<f64>,
    pub(super) lease: Option<SettingLease>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SettingLease {
    /// In Unix time.
    pub(super) until: i64,
    /// The value that comes back then.
    pub(super) before: Option<f64>,
}

impl AdminSetting {
    pub(super) const ALL: [Self; 3] = [Self::Factor, Self::Floor, Self::Ceiling];

    /// Its name in ads, and in stock's file.
    pub(crate) fn attribute(self) -> &'static str {
        match self {
            Self::Factor => "PriorityFactor",
            Self::Floor => "Floor",
            Self::Ceiling => "Ceiling",
        }
    }

    /// Its name in messages, which scripts around `condor_userprio` look for.
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Factor => "priority-factor",
            Self::Floor => "floor",
            Self::Ceiling => "ceiling",
        }
    }

    /// What a number from outside means: a floor of 0 and a ceiling of -1 are none.
    pub(super) fn value_of(self, number: f64) -> Result<Option<f64>, AccountRefusal> {
        let number = bounded(number)?;
        Ok(match self {
            Self::Factor => Some(number.max(MIN_FACTOR)),
            Self::Floor => (number > 0.0).then_some(number),
            Self::Ceiling => (number >= 0.0).then_some(number),
        })
    }
}

impl LeasedValue {
    pub(super) const UNSET: Self = Self { value: None, lease: None };

    /// As in stock, a lease that is running still brings its old value back.
    pub(super) fn set(&mut self, value: Option<f64>, now: i64) {
        self.expire(now);
        self.value = value;
    }

    pub(super) fn lease(&mut self, value: Option<f64>, seconds: i64, now: i64) -> Result<(), AccountRefusal> {
        self.expire(now);
        match self.lease {
            _ if seconds < 1 => Err(AccountRefusal::Duration),
            Some(lease) => Err(AccountRefusal::Leased { seconds: lease.until.saturating_sub(now) }),
            None => {
                *self = Self {
                    value,
                    lease: Some(SettingLease { until: now.saturating_add(seconds), before: self.value }),
                };
                Ok(())
            }
        }
    }

    /// Gives the lease that has ended, if there was one.
    pub(super) fn cancel(&mut self) -> Option<SettingLease> {
        self.lease.take().inspect(|lease| self.value = lease.before)
    }

    /// True if a lease has just ended.
    pub(super) fn expire(&mut self, now: i64) -> bool {
        self.lease.is_some_and(|lease| lease.until <= now) && self.cancel().is_some()
    }
}
