//! Eyrie under the name `condor_master`: what the flags of HTCondor's master do.
//!
//! Most flags stand for a knob, and are passed to the config as `_CONDOR_` variables.

mod background;
mod pid_file;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use eyrie_config::{Config, ConfigSource};

use crate::address_file::address_file_path;
use crate::daemon_list::MASTER;
use crate::log::{StderrUse, log_path};
use crate::plan::ProcessRole;
use crate::root_helper::RootHelperSetup;
use crate::run::supervise;
use crate::supervisor::SupervisorOptions;
use background::{Forked, fork_into_background};
use pid_file::PidFile;

/// The command line of `condor_master`.
#[derive(Debug, Default, PartialEq)]
pub struct MasterFlags {
    pub placement: MasterPlacement,
    /// `-c`: the config file, in place of `CONDOR_CONFIG`.
    pub config: Option<String>,
    /// `-local-name`: the prefix of the knobs that are for this master alone.
    pub local_name: Option<String>,
    /// `-n`: in place of `MASTER_NAME`.
    pub name: Option<String>,
    /// `-p`: a port of the master's own.
    pub port: Option<u16>,
    /// `-sock`: the master's name on the shared port.
    pub sock: Option<String>,
    /// `-l`: in place of `LOG`, for the master's own files.
    pub log_folder: Option<String>,
    /// `-a`: a suffix for the name of the master's log.
    pub log_suffix: Option<String>,
    /// `-d`: `LOG`, `SPOOL`, `EXECUTE` and the startd's name are made unique to this process.
    pub has_dynamic_folders: bool,
    /// `-pidfile`: where to write the master's process id.
    pub pid_file: Option<PathBuf>,
    /// `-r`: the time after which it exits gracefully.
    pub run_for: Option<Duration>,
}

/// Where the master runs, and where it logs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MasterPlacement {
    /// `-b`: detached, with its log in a file.
    #[default]
    Background,
    /// `-f`: attached, with its log in a file.
    Foreground,
    /// `-t`: attached, with its log on standard error.
    Terminal,
}

/// Runs the daemons as `condor_master` would. In the background, the caller's process returns once they have started.
///
/// Call this before any thread is started.
pub fn run_as_condor_master(flags: &MasterFlags) -> anyhow::Result<ExitCode> {
    let mut waiting_parent = None;
    if flags.placement == MasterPlacement::Background {
        match fork_into_background().context("cannot go into the background")? {
            Forked::Parent(exit_code) => return Ok(exit_code),
            Forked::Child(parent) => waiting_parent = Some(parent),
        }
    }
    let mut pid_file = None;
    supervise(flags.supervisor_options()?, |_| {
        // Only now, so that a second master, which does not start, leaves the first one's file alone.
        pid_file = flags.pid_file.as_deref().and_then(PidFile::write);
        if let Some(parent) = waiting_parent {
            parent.release().context("cannot go into the background")?;
        }
        Ok(())
    })
}

/// `condor_master -k`: stops the master whose process id is in the file, and waits until it has gone.
pub fn kill_master(flags: &MasterFlags, pid_file: PathBuf) -> anyhow::Result<()> {
    if pid_file.is_absolute() {
        return pid_file::stop_process_in(&pid_file);
    }
    let source = ConfigSource::from_process().with_variables(&flags.config_variable());
    pid_file::stop_process_in(&flags.load(&source)?.path("LOG")?.join(pid_file))
}

impl MasterFlags {
    fn supervisor_options(&self) -> anyhow::Result<SupervisorOptions> {
        let mut for_all = self.config_variable();
        let source = ConfigSource::from_process();
        if self.has_dynamic_folders {
            for_all.extend(dynamic_folders(&self.load(&source.with_variables(&for_all))?)?);
        }
        if let Some(run_for) = self.run_for {
            // A startd advertises the time that is left as TimeToLive.
            let deadline = eyrie_host::now().saturating_add_unsigned(run_for.as_secs());
            for_all.push(("DAEMON_DEATHTIME".into(), deadline.to_string()));
        }
        let source = source.with_variables(&for_all);
        let config = self.load(&source)?;

        let mut extra_folders = Vec::from_iter(self.log_folder.iter().map(PathBuf::from));
        let mut master_knobs = self.master_knobs(&source)?;
        if config.get("MASTER_INSTANCE_LOCK")?.is_none() {
            master_knobs.push(("MASTER_INSTANCE_LOCK", "$(LOCK)/InstanceLock".into()));
            extra_folders.push(config.path("LOCK")?);
        }
        // With the master's own prefix, they override any setting of the config.
        let prefix = self.local_name.as_deref().unwrap_or(MASTER);
        let for_master = master_knobs.into_iter().map(|(knob, value)| (format!("_CONDOR_{prefix}.{knob}"), value));

        Ok(SupervisorOptions {
            helper_setup: RootHelperSetup {
                variables: for_all.into_iter().map(|(name, value)| (name, value.into())).collect(),
                local_name: self.local_name.clone(),
                stderr: StderrUse::LinesWithoutFile,
            },
            extra_folders,
            run_for: self.run_for,
            ..SupervisorOptions::new(ProcessRole::Master, source.with_variables(&Vec::from_iter(for_master)))
        })
    }

    /// The knobs that the flags set for the master alone.
    fn master_knobs(&self, source: &ConfigSource) -> anyhow::Result<Vec<(&'static str, String)>> {
        let mut knobs = Vec::new();
        if let Some(name) = &self.name {
            knobs.push(("MASTER_NAME", name.clone()));
        }
        let port = self.port.map(|port| format!("-p {port}"));
        let sock = self.sock.as_ref().map(|sock| format!("-sock {sock}"));
        if port.is_some() || sock.is_some() {
            knobs.push(("MASTER_ARGS", Vec::from_iter(port.into_iter().chain(sock)).join(" ")));
        }

        // The other daemons keep the LOG of the config, which may also hold the files by which they find each other.
        let moved_log = Vec::from_iter(self.log_folder.clone().map(|folder| ("_CONDOR_LOG".to_owned(), folder)));
        let config = self.load(&source.with_variables(&moved_log))?;
        if self.log_folder.is_some()
            && let Some(file) = address_file_path(&config, MASTER, config.local_name())?
        {
            knobs.push(("MASTER_ADDRESS_FILE", file.display().to_string()));
        }
        if self.placement == MasterPlacement::Terminal {
            knobs.push(("MASTER_LOG", "2>".into()));
        } else if (self.log_folder.is_some() || self.log_suffix.is_some())
            && let Some(file) = log_path(&config, &config)?
        {
            let suffix = self.log_suffix.as_ref().map(|suffix| format!(".{suffix}")).unwrap_or_default();
            knobs.push(("MASTER_LOG", format!("{}{suffix}", file.display())));
        }
        Ok(knobs)
    }

    fn config_variable(&self) -> Vec<(String, String)> {
        Vec::from_iter(self.config.clone().map(|file| ("CONDOR_CONFIG".to_owned(), file)))
    }

    fn load(&self, source: &ConfigSource) -> anyhow::Result<Config> {
        Ok(Config::load(source, MASTER, self.local_name.as_deref())?)
    }
}

/// Lets several masters share one config, by adding this host's address and this process's id to their folders.
fn dynamic_folders(config: &Config) -> anyhow::Result<Vec<(String, String)>> {
    let pid = std::process::id();
    let suffix = format!("{}-{pid}", config.text("IP_ADDRESS")?);
    let mut variables = Vec::new();
    for knob in ["LOG", "SPOOL", "EXECUTE"] {
        variables.push((format!("_CONDOR_{knob}"), format!("{}.{suffix}", config.text(knob)?)));
    }
    let startd_name = match config.get("STARTD_NAME")? {
        Some(name) => format!("{pid}@{name}"),
        None => pid.to_string(),
    };
    variables.push(("_CONDOR_STARTD_NAME".into(), startd_name));
    Ok(variables)
}
