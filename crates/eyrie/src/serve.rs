//! `eyrie serve`: what `condor_master` and its daemons would do, in one process.

mod address_file;
mod master;
mod plan;
mod supervisor;

use std::process::ExitCode;
use std::time::Duration;

use eyrie_config::Source;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use supervisor::Supervisor;

/// It reads CONDOR_CONFIG and stays in the foreground. SIGHUP applies a new config; SIGTERM stops it.
#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) fn run(Args {}: Args) -> anyhow::Result<ExitCode> {
    run_with(Source::from_process(), || Ok(()))
}

/// `ready` is called once every daemon is listening.
pub(crate) fn run_with(source: Source, ready: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<ExitCode> {
    crate::log::start();
    // Each glidein holds connections open, so the usual soft limit of 1,024 is nowhere near enough.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let supervisor = Supervisor::start(source).await?;
        ready()?;
        supervisor.run().await;
        Ok(ExitCode::SUCCESS)
    });
    // A stuck name lookup must not hold up the exit.
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome
}
