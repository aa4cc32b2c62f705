//! Running as one daemon of a master, which is HTCondor's or Eyrie's own.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon, Inheritance, ParentMaster};
use eyrie_wire::{Address, Command, OutgoingMessage};
use nix::sys::signal::Signal;
use nix::unistd::getppid;
use tracing::warn;

use crate::daemon_list::{COLLECTOR, MASTER, NEGOTIATOR, SCHEDD, STARTD, flag_value};
use crate::order::{MasterOrder, OrderSender, StopMode};

/// The master kills a daemon that it has not heard from for this long.
const NOT_RESPONDING_TIMEOUT: Duration = Duration::from_secs(3600);
/// How long a daemon's first report waits for its first ad to reach a collector that does not answer.
const FIRST_UPDATE_TIMEOUT: Duration = Duration::from_secs(5);
const CHILD_SUBSYSTEMS: [&str; 4] = [COLLECTOR, NEGOTIATOR, SCHEDD, STARTD];

/// The daemon that the master means this process to be.
///
/// The master does not say. So it is the one that the program's name or an argument names, or else the one whose knob
/// names this program.
pub(crate) fn intended_subsystem(
    program: &str,
    arguments: &[String],
    inheritance: &Inheritance,
) -> anyhow::Result<&'static str> {
    let is_named = |subsystem: &&str| {
        program.to_uppercase().ends_with(subsystem)
            || arguments.first().is_some_and(|first| first.eq_ignore_ascii_case(subsystem))
    };
    if let Some(subsystem) = CHILD_SUBSYSTEMS.into_iter().find(is_named) {
        return Ok(subsystem);
    }
    let Some(local_name) = flag_value(arguments, &["-local-name"]) else { return subsystem_by_config(inheritance) };
    let is_mentioned = |subsystem: &&str| {
        local_name.to_uppercase().contains(subsystem) || arguments.contains(&subsystem.to_lowercase())
    };
    Ok([NEGOTIATOR, SCHEDD, STARTD].into_iter().find(is_mentioned).unwrap_or(COLLECTOR))
}

fn subsystem_by_config(inheritance: &Inheritance) -> anyhow::Result<&'static str> {
    let master = Config::load(&ConfigSource::from_process(), MASTER, None)?;
    let daemon_list = master.list("DAEMON_LIST")?;
    let this_program = std::env::current_exe()?;
    let names_this_program = |subsystem: &&str| {
        let program = master.optional::<PathBuf>(subsystem).ok().flatten().and_then(|path| path.canonicalize().ok());
        program.as_ref() == Some(&this_program) && daemon_list.iter().any(|name| name.eq_ignore_ascii_case(subsystem))
    };
    let candidates = Vec::from_iter(CHILD_SUBSYSTEMS.into_iter().filter(names_this_program));
    let by_sock = |sock: &str| candidates.iter().copied().find(|subsystem| sock.to_uppercase().starts_with(subsystem));
    Ok(match (&candidates[..], inheritance.sockets.sock()) {
        (&[only], _) => only,
        (_, Some(sock)) if let Some(subsystem) = by_sock(sock) => subsystem,
        ([COLLECTOR, ..], Some(_)) => COLLECTOR,
        _ => bail!("cannot tell which daemon to be; set COLLECTOR_ARGS = collector, and so for each of the others"),
    })
}

/// A daemon's tie to the master that started it.
#[derive(Clone)]
pub(crate) struct MasterLink {
    pub(crate) master: ParentMaster,
    /// The process whose end means that the master has gone.
    pub(crate) parent_pid: i32,
    pub(crate) subsystem: &'static str,
    pub(crate) daemon: Arc<Daemon>,
}

impl MasterLink {
    /// From now on the daemon takes the master's signals, reports to it, and exits when it does.
    pub(crate) fn start(self, orders: &OrderSender) -> anyhow::Result<()> {
        let daemon = self.daemon.clone();
        if let Some(claim) = &self.master.session {
            daemon.security().accept_parent_session(claim)?;
        }
        let signal_orders = orders.clone();
        daemon.route(&[Command::DC_RAISESIGNAL], &[AccessLevel::Daemon], move |request| {
            raise_signal(request, signal_orders.clone())
        });
        daemon.spawn(exit_with_parent(self.parent_pid, orders.clone()));
        if let Some(address) = self.master.address.clone() {
            if self.subsystem == STARTD {
                daemon.spawn(self.clone().report_ready(address.clone()));
            }
            daemon.spawn(self.keep_reporting_alive(address));
        }
        Ok(())
    }

    /// `DC_CHILDALIVE`. The first ends the wait of `condor_who -wait`, whose caller may ask the collector next.
    async fn keep_reporting_alive(self, master: Address) {
        if matches!(self.subsystem, SCHEDD | STARTD) {
            tokio::select! {
                () = self.daemon.first_update_sent() => {}
                () = tokio::time::sleep(FIRST_UPDATE_TIMEOUT) => {}
            }
        }
        loop {
            self.report(&master, Command::DC_CHILDALIVE, "alive", |message| {
                message.int(std::process::id().into()).int(NOT_RESPONDING_TIMEOUT.as_secs() as i64)
            })
            .await;
            tokio::time::sleep(NOT_RESPONDING_TIMEOUT / 4).await;
        }
    }

    /// `DC_SET_READY`, which HTCondor's startd sends once it has advertised its slots.
    async fn report_ready(self, master: Address) {
        self.daemon.first_update_sent().await;
        let mut ad = Ad::builder();
        ad.set("DaemonPID", i64::from(std::process::id()))
            .set("DaemonName", self.subsystem)
            .set("DaemonState", "Ready");
        let ad = ad.build();
        self.report(&master, Command::DC_SET_READY, "ready", |message| message.ad(&ad)).await;
    }

    /// Sends one command, and tries again, ever less often, until it has left.
    async fn report(
        &self,
        master: &Address,
        command: Command,
        news: &str,
        payload: impl Fn(&mut OutgoingMessage) -> &mut OutgoingMessage,
    ) {
        let mut pause = Duration::from_secs(1);
        loop {
            let sent = async {
                let mut stream = self.daemon.dial(master, command, self.master.session.as_ref()).await?;
                stream.send(payload(&mut stream.message())).await?;
                anyhow::Ok(())
            };
            let Err(why) = sent.await else { return };
            warn!("cannot tell the master that this daemon is {news}: {why}");
            tokio::time::sleep(pause).await;
            pause = (pause * 4).min(NOT_RESPONDING_TIMEOUT / 4);
        }
    }
}

async fn exit_with_parent(parent_pid: i32, orders: OrderSender) {
    while getppid().as_raw() == parent_pid {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    orders.send(MasterOrder::Exit(StopMode::Fast));
}

/// `DC_RAISESIGNAL`: a signal's number in; no answer.
async fn raise_signal(mut request: CommandRequest, orders: OrderSender) -> Result<AfterCommand, CommandError> {
    let number = request.receive().await?.int()?;
    orders.send(match Signal::try_from(number as i32) {
        Ok(Signal::SIGHUP) => MasterOrder::Reconfigure,
        Ok(Signal::SIGTERM) => MasterOrder::Exit(StopMode::Graceful),
        Ok(Signal::SIGQUIT) => MasterOrder::Exit(StopMode::Fast),
        _ => return Err(CommandError::Refused(format!("signal {number} means nothing to Eyrie"))),
    });
    Ok(AfterCommand::Close)
}
