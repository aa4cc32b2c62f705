//! What a starter tells its shadow of itself, when the job starts and when the shadow reconnects.

use eyrie_classad::{Ad, AdBuilder};
use eyrie_daemon::Daemon;

/// What the starter repeats of its slot's ad, besides the amounts of the resources.
const SLOT_ATTRIBUTES: [&str; 8] =
    ["Name", "Machine", "Arch", "OpSys", "UidDomain", "FileSystemDomain", "CondorVersion", "MachineResources"];

/// The starter's address is the startd's own.
pub(super) fn describe_starter(slot_ad: &Ad, daemon: &Daemon) -> AdBuilder {
    let mut ad = Ad::builder();
    let resources = slot_ad.string("MachineResources").unwrap_or_default();
    for name in SLOT_ATTRIBUTES.into_iter().chain(resources.split(' ')) {
        if let Some(attribute) = slot_ad.attribute(name) {
            ad.copy(name, attribute);
        }
    }
    ad.set("StarterIpAddr", daemon.address().to_string());
    ad
}
