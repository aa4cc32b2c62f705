//! The file of `-pidfile`, and stopping the process that such a file names.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracing::error;

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The file is removed when this is dropped.
pub(super) struct PidFile(PathBuf);

impl PidFile {
    /// As in HTCondor, the file is written as the condor user, and the daemons run on if it cannot be.
    pub(super) fn write(path: &Path) -> Option<Self> {
        if let Err(why) = fs::write(path, format!("{}\n", std::process::id())) {
            error!("cannot write the process id to {}: {why}", path.display());
            return None;
        }
        Some(Self(path.into()))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        // The process is exiting, and an administrator may have removed the file already.
        let _ = fs::remove_file(&self.0);
    }
}

/// Sends SIGTERM to the process whose id is in the file, and waits until it has exited.
pub(super) fn stop_process_in(path: &Path) -> anyhow::Result<()> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    // To the kernel, 0 and negative numbers stand for many processes.
    let pid = text.trim().parse().ok().filter(|pid| *pid > 0).map(Pid::from_raw);
    let pid = pid.with_context(|| format!("{} holds no process id", path.display()))?;
    kill(pid, Signal::SIGTERM).with_context(|| format!("cannot stop process {pid}, which {} names", path.display()))?;
    while kill(pid, None).is_ok() && !is_zombie(pid) {
        std::thread::sleep(EXIT_POLL_INTERVAL);
    }
    Ok(())
}

/// In a container, nothing may ever reap a master that has gone into the background.
fn is_zombie(pid: Pid) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The state follows the name, which is in brackets and may itself hold some.
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'))
}
