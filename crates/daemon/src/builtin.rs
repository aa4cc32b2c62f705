//! The commands that every daemon answers. Most of their names begin with `DC_`.

use std::sync::Arc;

use eyrie_security::AccessLevel;
use eyrie_wire::Command;
use eyrie_wire::ccb::CcbMessage;
use tokio::sync::{mpsc, watch};
use tracing::info;

use crate::client::DaemonClient;
use crate::dispatcher::CommandDispatcher;
use crate::request::{AfterCommand, CommandError, CommandRequest};
use crate::settings::CommonSettings;
use crate::{config_val, tokens};

/// How an Eyrie daemon's answer to `DC_QUERY_INSTANCE` begins. A stock daemon's answer is all hexadecimal.
pub const EYRIE_INSTANCE: &str = "Eyr1";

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
const RECONFIG_COMMANDS: [Command; 2] = [Command::DC_RECONFIG, Command::DC_RECONFIG_FULL];
const OFF_COMMANDS: [Command; 4] =
    [Command::DC_OFF_GRACEFUL, Command::DC_OFF_FAST, Command::DC_OFF_PEACEFUL, Command::DC_OFF_FORCE];
/// These choose how long running jobs may take to end. A role that runs jobs takes them over.
const SHUTDOWN_MODE_COMMANDS: [Command; 2] = [Command::DC_SET_PEACEFUL_SHUTDOWN, Command::DC_SET_FORCE_SHUTDOWN];

/// What a daemon asks of whoever runs it, mostly on an administrator's command.
#[derive(Debug, PartialEq)]
pub enum AdminRequest {
    Reconfigure,
    /// The daemon with this name in `DAEMON_LIST` was told to exit.
    Exit(String),
    /// The startd has done its work, and is not to be started again.
    Retire,
}

pub(crate) fn route(
    daemon: &CommandDispatcher,
    settings: watch::Receiver<Arc<CommonSettings>>,
    admin_requests: mpsc::Sender<AdminRequest>,
) {
    use AccessLevel::{Administrator, Allow, Read};

    tokens::route(daemon);
    for (command, levels) in PINGS {
        daemon.route(&[command], levels, async |_| Ok(AfterCommand::Close));
    }
    daemon.route(&SHUTDOWN_MODE_COMMANDS, &[Administrator], async |_| Ok(AfterCommand::Close));

    let name = daemon.name.clone();
    daemon.route(&[&RECONFIG_COMMANDS[..], &OFF_COMMANDS].concat(), &[Administrator], move |request| {
        pass_on_admin_command(request, name.clone(), admin_requests.clone())
    });

    let instance = format!("{EYRIE_INSTANCE}{:012x}", fastrand::u64(..) >> 16);
    daemon.route(&[Command::DC_QUERY_INSTANCE], &[Allow], move |request| query_instance(request, instance.clone()));

    let client = daemon.client.clone();
    daemon.route(&[Command::DC_INVALIDATE_KEY], &[Allow], move |request| invalidate_key(request, client.clone()));

    let client = daemon.client.clone();
    daemon.route(&[Command::CCB_REVERSE_CONNECT], &[Allow], move |request| reverse_connect(request, client.clone()));

    daemon.route(&[Command::DC_CONFIG_VAL, Command::CONFIG_VAL], &[Read], move |request| {
        config_val::answer(request, settings.borrow().config.clone())
    });
}

async fn pass_on_admin_command(
    request: CommandRequest,
    daemon_name: Arc<str>,
    admin_requests: mpsc::Sender<AdminRequest>,
) -> Result<AfterCommand, CommandError> {
    let command = request.command();
    info!(peer = %request.peer().socket(), user = request.peer().user(), "{daemon_name} got {command}");
    drop(request);
    let admin_request = if OFF_COMMANDS.contains(&command) {
        AdminRequest::Exit(daemon_name.to_string())
    } else {
        AdminRequest::Reconfigure
    };
    // Nobody is listening only when the process is on its way out.
    let _ = admin_requests.send(admin_request).await;
    Ok(AfterCommand::Close)
}

/// `DC_QUERY_INSTANCE`: 16 bytes out, which are new each time that the daemon starts.
async fn query_instance(mut request: CommandRequest, instance: String) -> Result<AfterCommand, CommandError> {
    let stream = request.stream()?;
    stream.send(stream.message().bytes(instance.as_bytes())).await?;
    Ok(AfterCommand::Close)
}

/// `DC_INVALIDATE_KEY`: the id of a security session that the peer does not know.
async fn invalidate_key(mut request: CommandRequest, client: Arc<DaemonClient>) -> Result<AfterCommand, CommandError> {
    let text = request.receive().await?.string()?;
    client.security.forget_session(text.lines().next().unwrap_or_default());
    Ok(AfterCommand::Close)
}

/// `CCB_REVERSE_CONNECT`: the peer has connected because this daemon asked its broker, and now waits for a command.
async fn reverse_connect(mut request: CommandRequest, client: Arc<DaemonClient>) -> Result<AfterCommand, CommandError> {
    let hello = CcbMessage::read(&mut request.receive().await?)?;
    let from = request.peer().socket();
    client.expected_connections.deliver(&hello, request.into_stream()?, from);
    Ok(AfterCommand::Close)
}
