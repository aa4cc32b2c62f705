//! What belongs to the process as a whole: its user, its folders and its limits.

use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::Context;
use eyrie_config::{BadKnob, Config};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, User, chown, getgrouplist, setgroups, setresgid, setresuid};
use tokio::signal::unix::SignalKind;
use tracing::{info, warn};

use super::daemon_list::{COLLECTOR, DaemonListEntry, STARTD};

/// With these a batch system warns its job that time is running out.
pub(super) const WARNING_SIGNALS: [SignalKind; 3] =
    [SignalKind::user_defined1(), SignalKind::user_defined2(), SignalKind::from_raw(nix::libc::SIGXCPU)];

pub struct ProcessSettings {
    /// Whom to run as, if started as root.
    pub account: Option<(Uid, Gid)>,
    pub(super) is_account_chosen: bool,
    folders: Vec<PathBuf>,
    /// Only a startd or a stock daemon needs these.
    stock_folders: Vec<PathBuf>,
    /// `None` for as many as the hard limit allows.
    pub descriptors: Option<u64>,
    pub(super) has_family: bool,
    pub(super) verbose: bool,
    pub(super) logs_json: bool,
}

impl ProcessSettings {
    /// `played` are the configs of the daemons that Eyrie plays.
    pub(super) fn read(master: &Config, played: &[&Config], stock: &[DaemonListEntry]) -> Result<Self, BadKnob> {
        let paths = |knobs: &[&str]| knobs.iter().map(|knob| master.path(knob)).collect::<Result<Vec<_>, _>>();
        let mut verbose = false;
        for config in played {
            let flags = [config.list("ALL_DEBUG")?, config.list(&format!("{}_DEBUG", config.subsystem()))?].concat();
            verbose |=
                flags.iter().any(|flag| ["D_FULLDEBUG", "D_ALL", "D_ALWAYS:2"].contains(&flag.to_uppercase().as_str()));
        }
        Ok(Self {
            account: account(master)?,
            folders: paths(&["LOG", "SPOOL"])?,
            stock_folders: paths(match (stock.is_empty(), played.iter().any(|config| config.subsystem() == STARTD)) {
                (true, false) => &[],
                (true, true) => &["EXECUTE"],
                (false, _) => &["LOCK", "RUN", "EXECUTE"],
            })?,
            is_account_chosen: master.is_set("CONDOR_IDS"),
            descriptors: descriptors(master, played)?,
            has_family: master.boolean("SEC_USE_FAMILY_SESSION")?,
            verbose,
            logs_json: match master.get("EYRIE_LOG_FORMAT")?.map(|format| format.to_lowercase()).as_deref() {
                None | Some("text") => false,
                Some("json") => true,
                Some(_) => return Err(master.bad("EYRIE_LOG_FORMAT", "expected text or json")),
            },
        })
    }

    /// While it is root, it makes the folders for the account that it is about to become.
    pub(super) fn prepare(&self) -> anyhow::Result<()> {
        for folder in self.folders.iter().chain(&self.stock_folders).filter(|folder| !folder.exists()) {
            let advice =
                || format!("cannot make {}; set LOCAL_DIR to a folder that this user may write", folder.display());
            std::fs::create_dir_all(folder).with_context(advice)?;
            if let Some((uid, gid)) = self.account.filter(|_| Uid::current().is_root()) {
                chown(folder, Some(uid), Some(gid)).with_context(advice)?;
            }
        }
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let wanted = self.descriptors.unwrap_or(hard);
        // Root may raise the hard limit, as far as the kernel's own.
        let kernel = std::fs::read_to_string("/proc/sys/fs/nr_open").ok().and_then(|most| most.trim().parse().ok());
        let most = wanted.min(kernel.unwrap_or(hard));
        if setrlimit(Resource::RLIMIT_NOFILE, most, most.max(hard)).is_err() {
            warn!("*_MAX_FILE_DESCRIPTORS ask for {wanted} descriptors, and the hard limit allows {hard}; raise that");
            setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        }
        Ok(())
    }
}

/// Makes the process independent of whoever started it. The umask is HTCondor's: jobs' users must be able to pass
/// through the folders that the daemons make, and nobody else may write there. Inherited descriptors stay open, since a
/// stock master passes sockets so, but no child gets them.
pub fn shed_inheritance() {
    umask(Mode::from_bits_truncate(0o022));
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<RawFd> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|number| *number > 2) {
        #[expect(unsafe_code, reason = "an inherited descriptor is a bare number")]
        // SAFETY: this sets a flag and touches no memory. It fails, harmlessly, for the listing's own descriptor.
        unsafe {
            nix::libc::fcntl(number, nix::libc::F_SETFD, nix::libc::FD_CLOEXEC)
        };
    }
}

/// For good: there is no way back.
pub(super) fn give_up_root((uid, gid): (Uid, Gid)) -> anyhow::Result<()> {
    become_user((uid, gid), uid).map(|()| info!("gave up root, and runs as {uid}.{gid}"))
}

/// For a schedd or a startd, which takes root up again only to become a job's user, or to read a key.
pub(super) fn set_root_aside((uid, gid): (Uid, Gid)) -> anyhow::Result<()> {
    become_user((uid, gid), Uid::from_raw(0)).map(|()| info!("runs as {uid}.{gid}, and as their users for jobs"))
}

/// `kept` is the user that it can still become.
fn become_user((uid, gid): (Uid, Gid), kept: Uid) -> anyhow::Result<()> {
    let name = User::from_uid(uid)?.and_then(|user| std::ffi::CString::new(user.name).ok());
    let groups = name.map_or(Ok(vec![gid]), |name| getgrouplist(&name, gid))?;
    let changed = setgroups(&groups).and_then(|()| setresgid(gid, gid, gid)).and_then(|()| setresuid(kept, uid, kept));
    changed.with_context(|| format!("cannot become user {uid}.{gid}; check CONDOR_IDS"))
}

fn account(master: &Config) -> Result<Option<(Uid, Gid)>, BadKnob> {
    let Some(ids) = std::env::var("CONDOR_IDS").ok().or(master.get("CONDOR_IDS")?) else {
        return Ok(User::from_name("condor").ok().flatten().map(|user| (user.uid, user.gid)));
    };
    let ids = ids
        .split_once('.')
        .and_then(|(uid, gid)| Some((Uid::from_raw(uid.parse().ok()?), Gid::from_raw(gid.parse().ok()?))));
    let ids = ids.ok_or_else(|| master.bad("CONDOR_IDS", "it must be two numbers, as in 1234.1234"))?;
    Ok(Some(ids).filter(|(uid, _)| !uid.is_root()))
}

/// Stock gives each process its own limit, so the one process that stands for them all needs their sum.
fn descriptors(master: &Config, played: &[&Config]) -> Result<Option<u64>, BadKnob> {
    let limit = |config: &Config, subsystem: &str| {
        let knob = [format!("{subsystem}_MAX_FILE_DESCRIPTORS"), "MAX_FILE_DESCRIPTORS".into()]
            .into_iter()
            .find(|knob| config.is_set(knob));
        knob.map_or(Ok(None), |knob| config.optional::<usize>(&knob))
            .map(|limit| limit.filter(|n| *n > 0).map(|n| n as u64))
    };
    let mut collectors = None;
    let mut others = limit(master, "SHARED_PORT")?;
    for config in played {
        match limit(config, config.subsystem())? {
            Some(own) if config.subsystem() == COLLECTOR => {
                collectors = Some(own.saturating_add(collectors.unwrap_or(0)))
            }
            own => others = others.max(own),
        }
    }
    // A limit meant for another daemon must not starve a collector that was given none.
    let has_collector = played.iter().any(|config| config.subsystem() == COLLECTOR);
    let floor =
        getrlimit(Resource::RLIMIT_NOFILE).ok().filter(|_| has_collector && collectors.is_none()).map(|(_, hard)| hard);
    Ok(collectors.max(others).max(floor))
}
