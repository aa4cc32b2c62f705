//! The commands by which peers fetch, request and approve tokens.

use std::sync::Arc;

use eyrie_security::AccessLevel;
use eyrie_wire::Command;

use crate::client::DaemonClient;
use crate::dispatcher::CommandDispatcher;
use crate::request::{AfterCommand, CommandError, CommandRequest};

const OPEN_TO_ALL: [Command; 5] = [
    Command::DC_GET_SESSION_TOKEN,
    Command::DC_START_TOKEN_REQUEST,
    Command::DC_FINISH_TOKEN_REQUEST,
    Command::DC_LIST_TOKEN_REQUEST,
    Command::DC_APPROVE_TOKEN_REQUEST,
];

pub(crate) fn route(daemon: &CommandDispatcher) {
    let client = daemon.client.clone();
    let handler = move |request| answer(client.clone(), request);
    // These commands follow DAEMON's policy but need no ALLOW entry; what a peer may do is decided with each answer.
    daemon.route(&OPEN_TO_ALL, &[AccessLevel::Daemon, AccessLevel::Allow], handler.clone());
    daemon.route(&[Command::DC_AUTO_APPROVE_TOKEN_REQUEST], &[AccessLevel::Administrator], handler);
}

async fn answer(client: Arc<DaemonClient>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
    // These commands must come by TCP: the sender of a datagram may be forged, and approval rules go by address.
    request.stream()?;
    let payload = request.receive().await?;
    let peer = request.peer().clone();
    let answers = client.security.answer_token_command(request.command(), payload, &peer).await?;
    let stream = request.stream()?;
    for answer in answers {
        stream.send(stream.message().ad(&answer)).await?;
    }
    Ok(AfterCommand::Close)
}
