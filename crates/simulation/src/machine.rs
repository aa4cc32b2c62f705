//! What a simulated machine keeps through the crashes of its process: its name, its address and its disk.

use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use crate::scenario::MachineRole;

pub(crate) const DOMAIN: &str = "pool.test";
/// The command port of every machine's first daemon.
pub(crate) const PORT: u16 = 9618;

pub(crate) struct PoolMachine {
    pub(crate) role: MachineRole,
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    /// A real folder, which stands for the machine's disk.
    pub(crate) folder: PathBuf,
    disk_full_until: Mutex<Duration>,
}

impl PoolMachine {
    /// `root` is the folder of the whole simulation.
    pub(crate) fn new(role: MachineRole, root: &Path) -> Self {
        let name = match role {
            MachineRole::Manager => "manager".into(),
            MachineRole::Negotiator => "negotiator".into(),
            MachineRole::Schedd => "schedd".into(),
            MachineRole::Login => "login".into(),
            MachineRole::Worker(number) => format!("worker{number}"),
        };
        Self { role, folder: root.join(&name), name, ip: ip_of(role), disk_full_until: Mutex::default() }
    }

    pub(crate) fn fill_disk(&self, until: Duration) {
        let mut full_until = self.disk_full_until.lock();
        *full_until = until.max(*full_until);
    }

    pub(crate) fn is_disk_full(&self, now: Duration) -> bool {
        now < *self.disk_full_until.lock()
    }
}

/// The addresses are from a range that is kept for documentation.
pub(crate) fn ip_of(role: MachineRole) -> IpAddr {
    let last = match role {
        MachineRole::Manager => 1,
        MachineRole::Negotiator => 2,
        MachineRole::Schedd => 3,
        MachineRole::Login => 4,
        MachineRole::Worker(number) => 10 + number as u8,
    };
    Ipv4Addr::new(192, 0, 2, last).into()
}
