//! The commands that every daemon answers.

use std::sync::Arc;

use eyrie_security::AccessLevel;
use eyrie_wire::Command;
use tokio::sync::mpsc;
use tracing::info;

use crate::{AdminRequest, AfterCommand, CommandRequest, Daemon};

/// `condor_ping` sends these to learn what it may do.
const PINGS: [(Command, &[AccessLevel]); 11] = [
    (Command::DC_NOP, &[AccessLevel::Allow]),
    (Command::DC_NOP_READ, &[AccessLevel::Read]),
    (Command::DC_NOP_WRITE, &[AccessLevel::Write]),
    (Command::DC_NOP_NEGOTIATOR, &[AccessLevel::Negotiator]),
    (Command::DC_NOP_ADMINISTRATOR, &[AccessLevel::Administrator]),
    (Command::DC_NOP_OWNER, &[AccessLevel::Administrator]),
    (Command::DC_NOP_CONFIG, &[AccessLevel::Config]),
    (Command::DC_NOP_DAEMON, &[AccessLevel::Daemon]),
    (Command::DC_NOP_ADVERTISE_STARTD, &[AccessLevel::AdvertiseStartd]),
    (Command::DC_NOP_ADVERTISE_SCHEDD, &[AccessLevel::AdvertiseSchedd]),
    (Command::DC_NOP_ADVERTISE_MASTER, &[AccessLevel::AdvertiseMaster]),
];
const ADMINISTRATOR: &[AccessLevel] = &[AccessLevel::Administrator];

pub(crate) fn route(daemon: &Arc<Daemon>, control: mpsc::Sender<AdminRequest>) {
    crate::tokens::route(daemon);
    for (command, levels) in PINGS {
        daemon.route(&[command], levels, async |_| Ok(AfterCommand::Close));
    }
    // These choose how long running jobs may take to end. A daemon that runs some takes these itself.
    let manners = [Command::DC_SET_PEACEFUL_SHUTDOWN, Command::DC_SET_FORCE_SHUTDOWN];
    daemon.route(&manners, ADMINISTRATOR, async |_| Ok(AfterCommand::Close));

    let name = daemon.entry().to_string();
    let reconfigure = [Command::DC_RECONFIG, Command::DC_RECONFIG_FULL];
    let off = [Command::DC_OFF_GRACEFUL, Command::DC_OFF_FAST, Command::DC_OFF_PEACEFUL, Command::DC_OFF_FORCE];
    daemon.route(&[&reconfigure[..], &off].concat(), ADMINISTRATOR, move |request| {
        let command = request.command();
        let peer = request.peer();
        let control = control.clone();
        info!(peer = %peer.socket(), user = peer.user(), "{name} got {command}");
        let order = if off.contains(&command) { AdminRequest::Exit(name.clone()) } else { AdminRequest::Reconfigure };
        async move {
            // Nobody is listening only when the process is on its way out.
            let _ = control.send(order).await;
            Ok(AfterCommand::Close)
        }
    });

    let instance = format!("{}{:012x}", crate::EYRIE_INSTANCE, fastrand::u64(..) >> 16);
    daemon.route(&[Command::DC_QUERY_INSTANCE], &[AccessLevel::Allow], move |mut request: CommandRequest| {
        let instance = instance.clone();
        async move {
            let stream = request.stream()?;
            stream.send(stream.message().bytes(instance.as_bytes())).await?;
            Ok(AfterCommand::Close)
        }
    });

    let this = daemon.clone();
    daemon.route(&[Command::DC_INVALIDATE_KEY], &[AccessLevel::Allow], move |mut request: CommandRequest| {
        let daemon = this.clone();
        async move {
            let text = request.receive().await?.string()?;
            daemon.security().forget_session(text.lines().next().unwrap_or_default());
            Ok(AfterCommand::Close)
        }
    });

    let this = daemon.clone();
    daemon.route(&[Command::DC_CONFIG_VAL, Command::CONFIG_VAL], &[AccessLevel::Read], move |request| {
        crate::config_val::answer(request, this.general().config.clone())
    });
}
