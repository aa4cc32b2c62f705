//! What an administrator can change in an account, for good or on a lease, and the bounds on those changes.

const MIN_FACTOR: f64 = 1.0;

/// The largest priority or priority factor. It keeps their product finite.
pub(crate) const WORST_PRIORITY: f64 = 1e18;
pub(super) const MAX_ACCOUNTS: usize = 200_000;
pub(super) const MAX_NAME_LENGTH: usize = 512;

/// An administrator's change to one account, as `condor_userprio` asks for it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AccountEdit {
    Set(AdminSetting, f64),
    Lease {
        setting: AdminSetting,
        value: f64,
        seconds: i64,
    },
    CancelLease(AdminSetting),
    Priority(f64),
    /// Sets `WeightedAccumulatedUsage`.
    WeightSeconds(f64),
    FirstUse(i64),
    LastUse(i64),
    ResetUsage,
    Delete,
}

/// Why an account cannot be opened or changed.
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

/// The values of an account that can be leased as well as set.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AdminSetting {
    Factor,
    Floor,
    Ceiling,
}

/// The value of one setting, which may be temporary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LeasedValue {
    /// `None` is the configured factor, no floor, or no ceiling.
    pub(super) value: Option<f64>,
    pub(super) lease: Option<SettingLease>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct SettingLease {
    /// When the lease ends, in Unix time.
    pub(super) until: i64,
    /// The value that comes back then.
    pub(super) before: Option<f64>,
}

impl AdminSetting {
    pub(super) const ALL: [Self; 3] = [Self::Factor, Self::Floor, Self::Ceiling];

    /// Its name in ads, and in HTCondor's file.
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

    /// The value that a number from a tool or a file stands for. A floor of 0 and a ceiling of -1 mean none.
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

    /// As in HTCondor, a lease that is running still brings its old value back.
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

    /// Ends the lease, if there is one, and brings back the value from before it.
    pub(super) fn cancel(&mut self) -> Option<SettingLease> {
        let lease = self.lease.take()?;
        self.value = lease.before;
        Some(lease)
    }

    /// Ends the lease if its time is up, and says whether it did.
    pub(super) fn expire(&mut self, now: i64) -> bool {
        self.lease.is_some_and(|lease| lease.until <= now) && self.cancel().is_some()
    }
}

/// Refuses a number that is too large, and NaN.
pub(super) fn bounded(value: f64) -> Result<f64, AccountRefusal> {
    if value <= WORST_PRIORITY { Ok(value) } else { Err(AccountRefusal::Value) }
}
