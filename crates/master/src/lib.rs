//! `eyrie serve`: what `condor_master` and its daemons would do, in one process.

mod address_file;
mod child_daemon;
#[cfg(test)]
mod compatibility;
mod daemon_list;
mod dashboard;
mod endpoint;
pub mod log;
mod master_daemon;
mod plan;
mod ports;
mod process;
mod root_helper;
mod root_keys;
mod running;
mod saved_state;
mod supervisor;
mod under_master;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use eyrie_config::ConfigSource;
use eyrie_daemon::Inheritance;
use nix::sys::signal::SigSet;
pub use plan::{DaemonSpec, ForDaemon, MasterPlan, ProcessRole};
pub use process::shed_inheritance;
pub use root_helper::run as run_keeper;
use supervisor::{Supervisor, SupervisorOptions};

/// It reads CONDOR_CONFIG and stays in the foreground. SIGHUP applies a new config; SIGTERM stops it.
#[derive(clap::Args)]
pub struct Args {}

pub fn run(Args {}: Args) -> anyhow::Result<ExitCode> {
    supervise(SupervisorOptions::new(ProcessRole::Master, ConfigSource::from_process()), |_| Ok(()))
}

/// Serves a config that is the user's own. Once all is listening, `ready` is told where the dashboard is.
pub fn run_own(
    config: PathBuf,
    ready: impl FnOnce(Option<SocketAddr>) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    supervise(SupervisorOptions::own(ProcessRole::Master, config), ready)
}

/// Runs a startd by itself, on a port of its own. `config` gives the text each time that it is to be read.
pub fn run_startd(mut config: impl FnMut() -> String + 'static) -> anyhow::Result<ExitCode> {
    let source = Box::new(move || ConfigSource::generated(&config()));
    supervise(SupervisorOptions { part: ProcessRole::Glidein, own_config: None, source, inheritance: None }, |_| Ok(()))
}

/// Plays the daemon that a stock master has started this process as; `None` if none has.
pub fn run_as_child() -> anyhow::Result<Option<ExitCode>> {
    let Some(inheritance) = Inheritance::take()? else { return Ok(None) };
    let part =
        under_master::part(std::env::args_os().map(|word| word.to_string_lossy().into()).collect(), &inheritance)?;
    let served = supervise(
        SupervisorOptions {
            inheritance: Some(inheritance),
            ..SupervisorOptions::new(part, ConfigSource::from_process())
        },
        |_| Ok(()),
    );
    // Under a master nobody reads standard error.
    served.inspect_err(|why| tracing::error!("{why:#}")).map(Some)
}

fn supervise(
    options: SupervisorOptions,
    ready: impl FnOnce(Option<SocketAddr>) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    // A stock master starts its daemons with nearly every signal blocked.
    SigSet::empty().thread_set_mask()?;
    shed_inheritance();
    crate::log::start();
    tracing::info!("Eyrie {} is starting", env!("CARGO_PKG_VERSION"));
    let runtime = eyrie_daemon::daemon_runtime(eyrie_daemon::io_threads())?;
    let has_master = options.inheritance.is_some();
    let outcome = runtime.block_on(async {
        let supervisor = Supervisor::start(options).await.inspect_err(|_| crate::log::release())?;
        ready(supervisor.web_address())?;
        let has_retired = supervisor.run().await;
        Ok(if has_retired && has_master { ExitCode::from(child_daemon::STAY_DOWN as u8) } else { ExitCode::SUCCESS })
    });
    // A stuck name lookup must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}
