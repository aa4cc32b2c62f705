//! The commands that every daemon answers.

use std::sync::Arc;

use eyrie_security::Level;
use eyrie_wire::Command;
use tokio::sync::mpsc;
use tracing::info;

use crate::{Control, Daemon, Request, Then};

/// `condor_ping` sends these to learn what it may do.
const PINGS: [(Command, &[Level]); 11] = [
    (Command::DC_NOP, &[Level::Allow]),
    (Command::DC_NOP_READ, &[Level::Read]),
    (Command::DC_NOP_WRITE, &[Level::Write]),
    (Command::DC_NOP_NEGOTIATOR, &[Level::Negotiator]),
    (Command::DC_NOP_ADMINISTRATOR, &[Level::Administrator]),
    (Command::DC_NOP_OWNER, &[Level::Administrator]),
    (Command::DC_NOP_CONFIG, &[Level::Config]),
    (Command::DC_NOP_DAEMON, &[Level::Daemon]),
    (Command::DC_NOP_ADVERTISE_STARTD, &[Level::AdvertiseStartd]),
    (Command::DC_NOP_ADVERTISE_SCHEDD, &[Level::AdvertiseSchedd]),
    (Command::DC_NOP_ADVERTISE_MASTER, &[Level::AdvertiseMaster]),
];
const ADMINISTRATOR: &[Level] = &[Level::Administrator];

pub(crate) fn route(daemon: &Arc<Daemon>, control: mpsc::Sender<Control>) {
    crate::tokens::route(daemon);
    for (command, levels) in PINGS {
        daemon.route(&[command], levels, async |_| Ok(Then::Close));
    }
    // These choose how long running jobs may take to end. A daemon that runs some takes these itself.
    let manners = [Command::DC_SET_PEACEFUL_SHUTDOWN, Command::DC_SET_FORCE_SHUTDOWN];
    daemon.route(&manners, ADMINISTRATOR, async |_| Ok(Then::Close));

    let name = daemon.entry().to_string();
    let reconfigure = [Command::DC_RECONFIG, Command::DC_RECONFIG_FULL];
    let off = [Command::DC_OFF_GRACEFUL, Command::DC_OFF_FAST, Command::DC_OFF_PEACEFUL, Command::DC_OFF_FORCE];
    daemon.route(&[&reconfigure[..], &off].concat(), ADMINISTRATOR, move |request| {
        let command = request.command();
        let peer = request.peer();
        let control = control.clone();
        info!(peer = %peer.socket(), user = peer.user(), "{name} got {command}");
        let order = if off.contains(&command) { Control::Exit(name.clone()) } else { Control::Reconfigure };
        async move {
            // Nobody is listening only when the process is on its way out.
            let _ = control.send(order).await;
            Ok(Then::Close)
        }
    });

    let instance = format!("{}{:012x}", crate::EYRIE_INSTANCE, fastrand::u64(..) >> 16);
    daemon.route(&[Command::DC_QUERY_INSTANCE], &[Level::Allow], move |mut request: Request| {
        let instance = instance.clone();
        async move {
            let stream = request.stream()?;
            stream.send(stream.message().bytes(instance.as_bytes())).await?;
            Ok(Then::Close)
        }
    });

    let this = daemon.clone();
    daemon.route(&[Command::DC_INVALIDATE_KEY], &[Level::Allow], move |mut request: Request| {
        let daemon = this.clone();
        async move {
            let text = request.receive().await?.string()?;
            daemon.security().forget_session(text.lines().next().unwrap_or_default());
            Ok(Then::Close)
        }
    });

    let this = daemon.clone();
    daemon.route(&[Command::DC_CONFIG_VAL, Command::CONFIG_VAL], &[Level::Read], move |request| {
        crate::knobs::answer(request, this.general().config.clone())
    });
}
