//! Running as one daemon of a master, which is stock or Eyrie's own.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon, Inheritance, ParentMaster};
use eyrie_wire::Command;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tracing::warn;

use super::daemon_list::{COLLECTOR, MASTER, NEGOTIATOR, SCHEDD, STARTD};
use super::master_daemon::{MasterOrder, StopMode};
use super::plan::ProcessRole;

/// The master kills a daemon that it has not heard from for this long.
const PROMISE: Duration = Duration::from_secs(3600);
const ROLES: [&str; 4] = [COLLECTOR, NEGOTIATOR, SCHEDD, STARTD];

/// The daemon that the master means this process to be. It does not say, so unless an argument or the program's
/// name does, it is the one whose knob names this program.
pub(super) fn part(mut arguments: Vec<String>, inheritance: &Inheritance) -> anyhow::Result<ProcessRole> {
    let program = arguments.remove(0).to_uppercase();
    let named = |role: &&str| {
        program.ends_with(role) || arguments.first().is_some_and(|first| first.eq_ignore_ascii_case(role))
    };
    let local_name = arguments.windows(2).find(|pair| pair[0] == "-local-name").map(|pair| pair[1].to_uppercase());
    let subsystem = match (ROLES.into_iter().find(named), local_name) {
        (Some(subsystem), _) => subsystem,
        (None, Some(name)) if name.contains(NEGOTIATOR) || arguments.iter().any(|word| word == "negotiator") => {
            NEGOTIATOR
        }
        (None, Some(name)) if name.contains(SCHEDD) || arguments.iter().any(|word| word == "schedd") => SCHEDD,
        (None, Some(name)) if name.contains(STARTD) || arguments.iter().any(|word| word == "startd") => STARTD,
        (None, Some(_)) => COLLECTOR,
        (None, None) => by_config(inheritance)?,
    };
    Ok(ProcessRole::Child { subsystem, arguments, has_stock_master: !inheritance.sockets.is_empty() })
}

fn by_config(inheritance: &Inheritance) -> anyhow::Result<&'static str> {
    let master = Config::load(&ConfigSource::from_process(), MASTER, None)?;
    let listed = master.list("DAEMON_LIST")?;
    let us = std::env::current_exe()?;
    let is_us = |name: &&str| {
        let program = master.optional::<PathBuf>(name).ok().flatten().and_then(|path| path.canonicalize().ok());
        program.as_ref() == Some(&us) && listed.iter().any(|entry| entry.eq_ignore_ascii_case(name))
    };
    let candidates = Vec::from_iter(ROLES.into_iter().filter(is_us));
    let by_sock = |sock: &str| candidates.iter().copied().find(|role| sock.to_uppercase().starts_with(role));
    Ok(match (&candidates[..], inheritance.sockets.sock()) {
        (&[only], _) => only,
        (_, Some(sock)) if let Some(role) = by_sock(sock) => role,
        ([COLLECTOR, ..], Some(_)) => COLLECTOR,
        _ => bail!("cannot tell which daemon to be; set COLLECTOR_ARGS = collector, and so for each of the others"),
    })
}

/// Takes the master's signals, keeps telling it that all is well, and leaves when it does.
pub(super) fn attend(
    parent: ParentMaster,
    has_stock_master: bool,
    daemon: &Arc<Daemon>,
    orders: mpsc::UnboundedSender<MasterOrder>,
) -> anyhow::Result<()> {
    parent.session.iter().try_for_each(|claim| daemon.security().obey_parent(claim))?;
    let signals = orders.clone();
    daemon.route(&[Command::DC_RAISESIGNAL], &[AccessLevel::Daemon], move |request| {
        take_signal(request, signals.clone())
    });
    // Eyrie's master has its keeper start daemons, and that ends when the master does.
    let pid = if has_stock_master { parent.pid } else { nix::unistd::getppid().as_raw() };
    daemon.spawn(async move {
        while nix::unistd::getppid().as_raw() == pid {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let _ = orders.send(MasterOrder::Exit(StopMode::Fast));
    });
    let this = daemon.clone();
    daemon.spawn(async move {
        while let Some(address) = &parent.address {
            let told = async {
                let mut stream = this.dial(address, Command::DC_CHILDALIVE, parent.session.as_ref()).await?;
                anyhow::Ok(
                    stream.send(stream.message().int(std::process::id().into()).int(PROMISE.as_secs() as i64)).await?,
                )
            };
            told.await.unwrap_or_else(|why| warn!("cannot tell the master that this daemon is alive: {why}"));
            tokio::time::sleep(PROMISE / 4).await;
        }
    });
    Ok(())
}

async fn take_signal(
    mut request: CommandRequest,
    orders: mpsc::UnboundedSender<MasterOrder>,
) -> Result<AfterCommand, CommandError> {
    let number = request.receive().await?.int()?;
    let _ = orders.send(match Signal::try_from(number as i32) {
        Ok(Signal::SIGHUP) => MasterOrder::Reconfigure,
        Ok(Signal::SIGTERM) => MasterOrder::Exit(StopMode::Graceful),
        Ok(Signal::SIGQUIT) => MasterOrder::Exit(StopMode::Fast),
        _ => return Err(CommandError::Refused(format!("signal {number} means nothing to Eyrie"))),
    });
    Ok(AfterCommand::Close)
}
