//! The simulated pool of `eyrie up --demo`. It is a process of its own, so that it does not count as the manager's load.

use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};

use anyhow::Context;

/// Starts the demo's process. It ends when the handle is dropped, or when its parent dies.
pub(crate) fn start(config: &Path) -> anyhow::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("demo").env("CONDOR_CONFIG", config).stdin(Stdio::piped()).spawn().context("cannot start the demo")
}

pub(crate) fn run() -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let orphaned = tokio::task::spawn_blocking(|| std::io::copy(&mut std::io::stdin(), &mut std::io::sink()));
        tokio::select! {
            _ = orphaned => Ok(ExitCode::SUCCESS),
            Err(error) = eyrie_swarm::run_demo(eyrie_personal_pool::DOMAIN) => Err(error).context("the demo has stopped"),
        }
    });
    runtime.shutdown_background();
    outcome
}
