//! The texts of the config files, for the pool itself and for HTCondor workers that join it.

use std::net::SocketAddrV4;
use std::path::Path;

use nix::unistd::{Uid, User};

/// The pool's `UID_DOMAIN` and `TRUST_DOMAIN`.
pub const DOMAIN: &str = "eyrie.local";
/// Root may submit. Its jobs run as another user, who cannot reach its files, so those are always transferred.
pub(crate) const FOR_ROOT: &str = "\
CONDOR_IDS = 0.0
FS_ROOT_TO_CONDOR = false
EYRIE_ROOT_MAY_SUBMIT = true
STARTD.FILESYSTEM_DOMAIN = jobs.invalid
";
/// Without root the pool is its owner's alone. Other users of the host get no name in it, unless they have a token.
pub(crate) const FOR_ONE_USER: &str = "\
CERTIFICATE_MAPFILE = $(LOCAL_DIR)/local-users.map
CERTIFICATE_MAPFILE_ASSUME_HASH_KEYS = true
EYRIE_HTTP_OWNER_ONLY = true
EYRIE_ISOLATE_REMOTE_JOBS = true
";

fn owner() -> String {
    User::from_uid(Uid::current()).ok().flatten().map_or("condor".into(), |user| user.name)
}

/// The map file for users who prove their name through the file system. Root does so as `condor`, or as the owner.
pub(crate) fn local_users() -> String {
    let known = [owner(), "condor".into()].map(|name| format!("FS \"{name}\" \"{name}\"\n"));
    known.concat() + "FS /(.*)/ \\1@unmapped\n"
}

pub(crate) fn manager_config(folder: &Path, address: SocketAddrV4, knobs: &str) -> String {
    let owner = owner();
    format!(
        "\
# `eyrie up` writes this file at each start. Put your own settings in local.conf, beside it.
LOCAL_DIR = {folder}
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR, SCHEDD, STARTD
CONDOR_HOST = {ip}
NETWORK_INTERFACE = {ip}
BIND_ALL_INTERFACES = false
SEC_PASSWORD_DIRECTORY = $(LOCAL_DIR)/keys
{pool}\
ALLOW_WRITE = *@{DOMAIN}
ALLOW_ADMINISTRATOR = {owner}@{DOMAIN}, condor@{DOMAIN}, condor@password
ALLOW_NEGOTIATOR = $(ALLOW_ADMINISTRATOR)
ALLOW_DAEMON = $(ALLOW_ADMINISTRATOR), worker@{DOMAIN}
NEGOTIATOR_CYCLE_DELAY = 1
SCHEDD_MIN_INTERVAL = 1
SCHEDD.SEC_DEFAULT_AUTHENTICATION_METHODS = FS, IDTOKENS
SCHEDD.DENY_READ = worker@{DOMAIN}
EYRIE_PRIVATE_JOBS = true
MachineMaxVacateTime = 20
FILETRANSFER_PLUGINS =
EYRIE_HIDE_FROM_JOBS = \"$(LOCAL_DIR)/worker-tokens\", \"$(LOCAL_DIR)/glidein.token\", \"$(LOCAL_DIR)/annexes\"
{knobs}\
include ifexist : $(LOCAL_DIR)/local.conf
",
        folder = folder.display(),
        ip = address.ip(),
        pool = pool_config(address),
    )
}

pub(crate) fn worker_config(folder: &Path, address: SocketAddrV4) -> String {
    format!(
        "\
DAEMON_LIST = MASTER, STARTD, SCHEDD
SHARED_PORT_PORT = 0
{interface}{pool}\
ALLOW_WRITE = *@{DOMAIN}
# The token must belong to the user who starts condor_master: copy it if that is someone else.
SEC_TOKEN_DIRECTORY = {folder}/worker-tokens
",
        folder = folder.display(),
        interface = if address.ip().is_loopback() { "NETWORK_INTERFACE = 127.0.0.1\n" } else { "" },
        pool = pool_config(address),
    )
}

/// What the manager and its workers have in common.
fn pool_config(address: SocketAddrV4) -> String {
    format!(
        "\
COLLECTOR_HOST = {address}
ENABLE_IPV6 = false
UID_DOMAIN = {DOMAIN}
TRUST_DOMAIN = {DOMAIN}
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = IDTOKENS, FS
SEC_READ_AUTHENTICATION = REQUIRED
SEC_CLIENT_AUTHENTICATION = OPTIONAL
ALLOW_READ = *@{DOMAIN}, condor@password
"
    )
}
