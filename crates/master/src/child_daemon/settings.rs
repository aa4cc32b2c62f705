//! The knobs by which the master restarts and stops a child.

use std::path::PathBuf;
use std::time::Duration;

use eyrie_config::{BadKnob, Config};
use eyrie_wire::Address;

use crate::address_file::address_file_path;
use crate::daemon_list::{DaemonListEntry, SCHEDD, STARTD, controller_of};
use crate::endpoint::HostEndpoints;
use crate::readiness::DaemonLocator;

const DEFAULT_GRACEFUL_TIMEOUT: Duration = Duration::from_secs(1800);
/// About four months, which keeps every sum of these within a `Duration`.
const MAX_BACKOFF_SECONDS: f64 = 1e7;

#[derive(Clone)]
pub(crate) struct ChildSettings {
    /// Its name in `DAEMON_LIST`.
    pub(crate) name: String,
    pub(crate) controller: Option<String>,
    pub(super) uses_daemon_core: bool,
    /// Whether it is a schedd or a startd.
    pub(super) has_jobs: bool,
    address_file: Option<PathBuf>,
    /// Its name on the shared port.
    sock: Option<String>,
    pub(super) backoff: RestartBackoff,
    /// When a graceful stop becomes a fast one.
    pub(super) graceful_timeout: Duration,
    /// When a fast stop becomes a kill.
    pub(super) fast_timeout: Duration,
}

/// After its nth failure in a row, counted from 0, a child waits `constant + factor^n` seconds, up to `ceiling`.
#[derive(Clone)]
pub(super) struct RestartBackoff {
    constant: f64,
    factor: f64,
    ceiling: f64,
    /// Once it has run this long, its failures are forgotten.
    pub(super) recovery: Duration,
}

impl ChildSettings {
    pub(crate) fn read(entry: &DaemonListEntry, master: &Config, host: &HostEndpoints) -> Result<Self, BadKnob> {
        let name = &entry.name;
        let endpoint = host.endpoint_of(entry, master)?;
        // The root helper acts on this. It is read here so that a mistake is found before anything starts.
        master.get(&format!("{name}_USERID"))?;
        Ok(Self {
            name: name.clone(),
            controller: controller_of(master, name)?,
            uses_daemon_core: entry.uses_daemon_core,
            has_jobs: matches!(entry.subsystem, Some(SCHEDD | STARTD)),
            address_file: address_file_path(master, entry.subsystem.unwrap_or(name), entry.local_name())?,
            sock: endpoint.sock.filter(|_| entry.uses_daemon_core),
            backoff: RestartBackoff::read(master, name)?,
            graceful_timeout: master.optional("SHUTDOWN_GRACEFUL_TIMEOUT")?.unwrap_or(DEFAULT_GRACEFUL_TIMEOUT),
            fast_timeout: master.seconds("SHUTDOWN_FAST_TIMEOUT")?,
        })
    }

    /// Behind the shared port, a child's address differs from its master's only in the `sock`.
    pub(super) fn locator(&self, master_address: &Address) -> DaemonLocator {
        let assigned = match (&self.sock, master_address.sock()) {
            (Some(sock), Some(_)) => Some(master_address.clone().with("sock", sock)),
            _ => None,
        };
        DaemonLocator { address_file: self.address_file.clone(), assigned }
    }
}

impl RestartBackoff {
    fn read(master: &Config, name: &str) -> Result<Self, BadKnob> {
        let number = |suffix: &str| -> Result<f64, BadKnob> {
            let number = match master.optional(&format!("MASTER_{name}_{suffix}"))? {
                Some(own) => own,
                None => master.real(&format!("MASTER_{suffix}"))?,
            };
            Ok(number.clamp(0.0, MAX_BACKOFF_SECONDS))
        };
        Ok(Self {
            constant: number("BACKOFF_CONSTANT")?,
            factor: number("BACKOFF_FACTOR")?,
            ceiling: number("BACKOFF_CEILING")?,
            recovery: Duration::try_from_secs_f64(number("RECOVER_FACTOR")?).unwrap_or_default(),
        })
    }

    pub(super) fn pause(&self, earlier_failures: i32) -> Duration {
        let seconds = self.constant + self.factor.powi(earlier_failures).ceil();
        Duration::from_secs_f64(seconds.min(self.ceiling).max(1.0))
    }
}

#[cfg(test)]
mod tests {
    use eyrie_config::ConfigSource;

    use super::*;

    #[test]
    fn the_pause_grows_to_its_ceiling_and_a_daemons_own_knobs_come_first() {
        let text = "MASTER_BACKOFF_CONSTANT = 9\nMASTER_BACKOFF_FACTOR = 2\nMASTER_BACKOFF_CEILING = 3600\n\
                    MASTER_HAD_BACKOFF_CEILING = 12";
        let master = Config::load(&ConfigSource::text(text), "MASTER", None).unwrap();
        let pauses = |name| {
            let backoff = RestartBackoff::read(&master, name).unwrap();
            [0, 1, 3, i32::MAX].map(|failures| backoff.pause(failures).as_secs())
        };
        assert_eq!(pauses("SCHEDD"), [10, 11, 17, 3600]);
        assert_eq!(pauses("HAD"), [10, 11, 12, 12]);
    }
}
