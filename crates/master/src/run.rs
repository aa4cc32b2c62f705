//! The ways to run daemons in this process. Each returns when they have stopped.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use eyrie_config::ConfigSource;
use eyrie_daemon::Inheritance;
use nix::sys::signal::SigSet;
use tracing::{error, info};

use crate::child_daemon::EXIT_NO_RESTART;
use crate::log::{self, StderrUse};
use crate::plan::ProcessRole;
use crate::process::{reset_umask_and_descriptors, set_process_name};
use crate::supervisor::{Supervisor, SupervisorExit, SupervisorOptions};
use crate::under_master::intended_subsystem;

/// How long the exit waits for blocking work. A name lookup that is stuck must not hold it up.
const BLOCKING_WORK_TIMEOUT: Duration = Duration::from_millis(200);

/// Runs the daemons of `CONDOR_CONFIG`, in the foreground.
pub fn run_master() -> anyhow::Result<ExitCode> {
    supervise(SupervisorOptions::new(ProcessRole::Master, ConfigSource::from_process()), |_| Ok(()))
}

/// Runs the daemons of a config that is the user's own, without giving up root. Once they are listening, `on_start` is
/// told where the dashboard is.
pub fn run_personal_pool(
    config: PathBuf,
    on_start: impl FnOnce(Option<SocketAddr>) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    supervise(SupervisorOptions::with_own_config(ProcessRole::Master, config), on_start)
}

/// Runs a glidein: a startd by itself, on a port of its own. `config` gives the text each time that it is to be read.
pub fn run_glidein(mut config: impl FnMut() -> String + 'static) -> anyhow::Result<ExitCode> {
    let mut options = SupervisorOptions::new(ProcessRole::Glidein, ConfigSource::text(""));
    options.source = Box::new(move || ConfigSource::generated(&config()));
    supervise(options, |_| Ok(()))
}

/// Runs the daemon that a master has started this process as, or gives `None` if no master has started it.
pub fn run_as_child() -> anyhow::Result<Option<ExitCode>> {
    let Some(inheritance) = Inheritance::take()? else { return Ok(None) };
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let program = words.next().unwrap_or_default();
    let arguments = Vec::from_iter(words);
    let subsystem = intended_subsystem(&program, &arguments, &inheritance)?;
    // Only HTCondor's master passes sockets on.
    let has_stock_master = !inheritance.sockets.is_empty();
    if !has_stock_master {
        set_process_name(&format!("eyrie-{}", subsystem.to_lowercase()));
    }
    let role = ProcessRole::Child { subsystem, arguments, has_stock_master };
    let mut options = SupervisorOptions::new(role, ConfigSource::from_process());
    options.inheritance = Some(inheritance);
    supervise(options, |_| Ok(())).map(Some)
}

pub(crate) fn supervise(
    options: SupervisorOptions,
    on_start: impl FnOnce(Option<SocketAddr>) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    // HTCondor's master starts its daemons with nearly every signal blocked.
    SigSet::empty().thread_set_mask()?;
    reset_umask_and_descriptors();
    log::start()?;
    info!("Eyrie {} is starting", env!("CARGO_PKG_VERSION"));
    let is_child = options.inheritance.is_some();
    let logs_only_to_files = options.helper_setup.stderr == StderrUse::LinesWithoutFile;

    let runtime = eyrie_daemon::daemon_runtime(eyrie_daemon::io_threads())?;
    let outcome = runtime.block_on(async {
        let supervisor = Supervisor::start(options).await?;
        on_start(supervisor.dashboard_address())?;
        anyhow::Ok(supervisor.run().await)
    });
    runtime.shutdown_timeout(BLOCKING_WORK_TIMEOUT);
    // The caller prints the error on standard error, which under a master, or in the background, nobody may ever read.
    if let Err(why) = &outcome
        && (is_child || logs_only_to_files && log::is_configured())
    {
        error!("{why:#}");
    }
    // The lines that led to the error must be printed before it.
    log::flush();
    Ok(if outcome? == SupervisorExit::Retired && is_child { EXIT_NO_RESTART.into() } else { ExitCode::SUCCESS })
}
