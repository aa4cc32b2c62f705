//! Version strings. Stock peers choose what to send by the version that we claim.

/// New enough for everything that a central manager needs, and too old to promise what Eyrie lacks.
pub const VERSION: &str = concat!("$CondorVersion: 24.0.0 2026-12-25 BuildID: eyrie-", env!("CARGO_PKG_VERSION"), " $");

/// The version that a daemon of this subsystem claims to those who connect to it.
///
/// A collector is a broker too, and stock peers ask for a relay only from [`Version::RELAYS`] on. All else that they
/// turn on between the two versions concerns schedds, startds, shadows and starters.
pub fn handshake_version(subsystem: &str) -> &'static str {
    match subsystem {
        "COLLECTOR" => concat!("$CondorVersion: 25.12.0 2026-12-25 BuildID: eyrie-", env!("CARGO_PKG_VERSION"), " $"),
        _ => VERSION,
    }
}

pub const PLATFORM: &str =
    if cfg!(target_arch = "aarch64") { "$CondorPlatform: AARCH64-Linux $" } else { "$CondorPlatform: X86_64-Linux $" };

/// Major, minor and patch. A peer that names none is `0.0.0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16, pub u16, pub u16);

impl Version {
    /// The first whose broker can carry a connection between two hidden daemons.
    pub const RELAYS: Self = Self(25, 12, 0);

    /// Reads `$CondorVersion: X.Y.Z … $`, or a bare `X.Y.Z`.
    pub fn parse(text: &str) -> Option<Self> {
        let number = text.trim_start_matches("$CondorVersion:").split_whitespace().next()?;
        let mut parts = number.split('.').map(|part| part.parse().ok());
        Some(Self(parts.next()??, parts.next()??, parts.next()??))
    }
}
