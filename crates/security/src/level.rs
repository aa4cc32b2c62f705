//! Authorization levels, such as READ and DAEMON, and which of them imply others.

use std::fmt;

/// The authorization level that a command needs. `Client` is the level that a client demands of its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessLevel {
    Allow,
    Read,
    Write,
    Negotiator,
    Administrator,
    Config,
    Daemon,
    Client,
    AdvertiseStartd,
    AdvertiseSchedd,
    AdvertiseMaster,
}

/// A set of levels, with all that they imply.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct AccessLevelSet(u16);

impl AccessLevel {
    pub(crate) const ALL: [Self; 11] = [
        Self::Allow,
        Self::Read,
        Self::Write,
        Self::Negotiator,
        Self::Administrator,
        Self::Config,
        Self::Daemon,
        Self::Client,
        Self::AdvertiseStartd,
        Self::AdvertiseSchedd,
        Self::AdvertiseMaster,
    ];

    /// Reads a level as the knobs spell it, in any case.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|level| level.name().eq_ignore_ascii_case(name))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Allow => "ALLOW",
            Self::Read => "READ",
            Self::Write => "WRITE",
            Self::Negotiator => "NEGOTIATOR",
            Self::Administrator => "ADMINISTRATOR",
            Self::Config => "CONFIG",
            Self::Daemon => "DAEMON",
            Self::Client => "CLIENT",
            Self::AdvertiseStartd => "ADVERTISE_STARTD",
            Self::AdvertiseSchedd => "ADVERTISE_SCHEDD",
            Self::AdvertiseMaster => "ADVERTISE_MASTER",
        }
    }

    /// The level that whoever holds this one holds too.
    pub(crate) fn implies(self) -> Option<Self> {
        match self {
            Self::Allow | Self::Read | Self::Client => None,
            Self::Administrator | Self::Daemon => Some(Self::Write),
            _ => Some(Self::Read),
        }
    }

    /// The names under which this level's settings are looked for, in order. This is not implication.
    pub(crate) fn setting_names(self, legacy: bool) -> impl Iterator<Item = &'static str> {
        let next = move |level: &Self| match level {
            Self::AdvertiseStartd | Self::AdvertiseSchedd | Self::AdvertiseMaster => Some(Self::Daemon),
            Self::Daemon if legacy => Some(Self::Write),
            _ => None,
        };
        std::iter::successors(Some(self), next).map(Self::name).chain(["DEFAULT"])
    }
}

impl fmt::Display for AccessLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl AccessLevelSet {
    pub(crate) fn of(levels: impl IntoIterator<Item = AccessLevel>) -> Self {
        let implied = levels.into_iter().flat_map(|level| std::iter::successors(Some(level), |level| level.implies()));
        Self(implied.fold(0, |set, level| set | 1 << level as u16))
    }

    pub(crate) fn contains(self, level: AccessLevel) -> bool {
        self.0 & 1 << level as u16 != 0
    }
}
