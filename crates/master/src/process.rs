//! What belongs to the process as a whole: its name, its user, its folders and its limits.

use std::ffi::CString;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use eyrie_config::{BadKnob, Config};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, User, chown};
use tracing::warn;
use tracing_subscriber::filter::LevelFilter;

use crate::daemon_list::{COLLECTOR, DaemonListEntry, STARTD};
use crate::log::{LogFormat, log_level};

/// The settings that all the daemons of one process share.
pub struct ProcessSettings {
    /// The user and group to run as, if root starts the process.
    pub account: Option<(Uid, Gid)>,
    /// Whether `CONDOR_IDS` is set, so that staying root is what the administrator wants.
    pub(crate) has_condor_ids: bool,
    /// The folders to make if they are missing.
    folders: Vec<PathBuf>,
    /// The limit on open descriptors; `None` for as many as the hard limit allows.
    pub descriptors: Option<u64>,
    pub(crate) uses_family_session: bool,
    pub(crate) log_level: LevelFilter,
    pub(crate) log_format: LogFormat,
}

impl ProcessSettings {
    /// `daemons` are the configs of the daemons in this process, and `children` are those that it starts.
    pub(crate) fn read(master: &Config, daemons: &[&Config], children: &[DaemonListEntry]) -> Result<Self, BadKnob> {
        let mut folder_knobs = vec!["LOG", "SPOOL"];
        if !children.is_empty() {
            folder_knobs.extend(["LOCK", "RUN", "EXECUTE"]);
        } else if daemons.iter().any(|config| config.subsystem() == STARTD) {
            folder_knobs.push("EXECUTE");
        }
        Ok(Self {
            log_level: log_level(daemons)?,
            account: condor_account(master)?,
            has_condor_ids: master.is_set("CONDOR_IDS"),
            folders: folder_knobs.into_iter().map(|knob| master.path(knob)).collect::<Result<_, _>>()?,
            descriptors: descriptor_limit(master, daemons)?,
            uses_family_session: master.boolean("SEC_USE_FAMILY_SESSION")?,
            log_format: LogFormat::read(master)?,
        })
    }

    /// Makes the missing folders and sets the limit on descriptors, both of which may need root.
    pub(crate) fn prepare(&self) -> anyhow::Result<()> {
        for folder in &self.folders {
            self.make_folder(folder)?;
        }
        let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let wanted = self.descriptors.unwrap_or(hard_limit);
        // Root may raise the hard limit, as far as the kernel's own.
        let kernel_limit =
            std::fs::read_to_string("/proc/sys/fs/nr_open").ok().and_then(|text| text.trim().parse().ok());
        let limit = wanted.min(kernel_limit.unwrap_or(hard_limit));
        if setrlimit(Resource::RLIMIT_NOFILE, limit, limit.max(hard_limit)).is_err() {
            warn!(
                "*_MAX_FILE_DESCRIPTORS ask for {wanted} descriptors, and the hard limit allows {hard_limit}; raise that"
            );
            setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
        }
        Ok(())
    }

    /// Makes a folder if it is missing. Root gives it to the account that the process is about to become.
    pub(crate) fn make_folder(&self, folder: &Path) -> anyhow::Result<()> {
        if folder.exists() {
            return Ok(());
        }
        let advice = || format!("cannot make {}; set LOCAL_DIR to a folder that this user may write", folder.display());
        std::fs::create_dir_all(folder).with_context(advice)?;
        if let Some((uid, gid)) = self.account
            && Uid::current().is_root()
        {
            chown(folder, Some(uid), Some(gid)).with_context(advice)?;
        }
        Ok(())
    }
}

/// Sets the name that `ps` and `top` show, of which the kernel keeps 15 bytes. The command line stays as it is.
///
/// Eyrie starts its own helpers as `/proc/self/exe`, which works even after an upgrade has replaced the program, and
/// would name each of them "exe". Call this on the main thread.
pub fn set_process_name(name: &str) {
    if let Ok(name) = CString::new(name) {
        // A process that a sandbox does not let rename itself works just as well.
        let _ = nix::sys::prctl::set_name(&name);
    }
}

/// Makes the process independent of whoever started it.
///
/// The umask becomes HTCondor's: jobs' users must be able to pass through the folders that the daemons make, and nobody
/// else may write there. Inherited descriptors stay open, since a stock master passes sockets so, but no child gets them.
pub fn reset_umask_and_descriptors() {
    umask(Mode::from_bits_truncate(0o022));
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in descriptors.into_iter().filter(|descriptor| *descriptor > 2) {
        #[expect(unsafe_code, reason = "an inherited descriptor is a bare number")]
        // SAFETY: this sets a flag and touches no memory. It fails, harmlessly, for the listing's own descriptor.
        unsafe {
            nix::libc::fcntl(descriptor, nix::libc::F_SETFD, nix::libc::FD_CLOEXEC)
        };
    }
}

/// The account that `CONDOR_IDS` names, or else the user `condor`. It is never root's.
fn condor_account(master: &Config) -> Result<Option<(Uid, Gid)>, BadKnob> {
    let Some(ids) = std::env::var("CONDOR_IDS").ok().or(master.get("CONDOR_IDS")?) else {
        return Ok(User::from_name("condor").ok().flatten().map(|user| (user.uid, user.gid)));
    };
    match ids.split_once('.').map(|(uid, gid)| (uid.parse(), gid.parse())) {
        Some((Ok(0), Ok(_))) => Ok(None),
        Some((Ok(uid), Ok(gid))) => Ok(Some((Uid::from_raw(uid), Gid::from_raw(gid)))),
        _ => Err(master.bad("CONDOR_IDS", "it must be two numbers, as in 1234.1234")),
    }
}

/// HTCondor gives each collector's process its own limit, so the one process that stands for them all needs their sum.
fn descriptor_limit(master: &Config, daemons: &[&Config]) -> Result<Option<u64>, BadKnob> {
    let mut for_collectors = None;
    let mut for_others = max_file_descriptors(master, "SHARED_PORT")?;
    for config in daemons {
        match max_file_descriptors(config, config.subsystem())? {
            Some(limit) if config.subsystem() == COLLECTOR => {
                for_collectors = Some(limit.saturating_add(for_collectors.unwrap_or(0)));
            }
            limit => for_others = for_others.max(limit),
        }
    }
    // A limit meant for another daemon must not starve a collector that was given none.
    if for_collectors.is_none() && daemons.iter().any(|config| config.subsystem() == COLLECTOR) {
        for_collectors = getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(_, hard_limit)| hard_limit);
    }
    Ok(for_collectors.max(for_others))
}

fn max_file_descriptors(config: &Config, subsystem: &str) -> Result<Option<u64>, BadKnob> {
    for knob in [&format!("{subsystem}_MAX_FILE_DESCRIPTORS"), "MAX_FILE_DESCRIPTORS"] {
        if config.is_set(knob) {
            return Ok(config.optional::<usize>(knob)?.filter(|limit| *limit > 0).map(|limit| limit as u64));
        }
    }
    Ok(None)
}
