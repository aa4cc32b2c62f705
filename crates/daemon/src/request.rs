//! What a command's handler gets, and what it gives back.

use std::any::Any;
use std::sync::Arc;

use eyrie_security::{AuthorizedCommand, Peer};
use eyrie_wire::{Command, Message, Stream, WireError};

use crate::fd_budget::{FdPermit, grace};

/// One authorized command.
pub struct CommandRequest {
    accepted: AuthorizedCommand,
    /// It is `None` if the command came by UDP.
    connection: Option<AcceptedConnection>,
}

/// What a connection keeps from one command to the next.
pub(crate) struct AcceptedConnection {
    pub(crate) stream: Stream,
    pub(crate) permit: Arc<FdPermit>,
    pub(crate) state: Option<Box<dyn ConnectionState>>,
}

/// What a role remembers of a connection from one command to the next.
pub trait ConnectionState: Any + Send + Sync {
    /// The peer closed the connection in good order, as the kernel does for a process that dies. It is not called
    /// after a reset or a timeout, which a network can cause, nor when this end closes.
    fn hung_up(self: Box<Self>);
}

/// What becomes of the connection.
pub enum AfterCommand {
    Close,
    /// Wait for another command from the same peer, for as long as it takes if there are descriptors to exempt.
    KeepOpen(Box<CommandRequest>),
}

/// Why a handler failed. The error is logged with the peer's name, and the connection is closed.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("it needs a reply, so it must come by TCP")]
    NeedsTcp,
    #[error("{0}")]
    Refused(String),
}

impl CommandRequest {
    pub(crate) fn new(accepted: AuthorizedCommand, connection: Option<AcceptedConnection>) -> Self {
        Self { accepted, connection }
    }

    pub fn command(&self) -> Command {
        self.accepted.command
    }

    pub fn peer(&self) -> &Peer {
        &self.accepted.peer
    }

    /// The command's payload, and after that the peer's next message.
    pub async fn receive(&mut self) -> Result<Message, CommandError> {
        if let Some(payload) = self.accepted.payload.take() {
            return Ok(payload);
        }
        let connection = self.connection.as_mut().ok_or(CommandError::NeedsTcp)?;
        connection.permit.grant(grace::PAYLOAD);
        let message = connection.stream.receive().await?;
        connection.permit.grant(grace::COMMAND);
        Ok(message)
    }

    /// As [`CommandRequest::receive`], in a long conversation: what came before no longer counts as an unfinished message.
    pub async fn receive_next_call(&mut self) -> Result<Message, CommandError> {
        if let Some(connection) = &self.connection {
            connection.permit.unfinished.clear();
        }
        self.receive().await
    }

    /// The connection, for the reply. A command that came by UDP has none.
    pub fn stream(&mut self) -> Result<&mut Stream, CommandError> {
        Ok(&mut self.connection.as_mut().ok_or(CommandError::NeedsTcp)?.stream)
    }

    /// Takes the connection away from the daemon, which reads no more commands from it.
    pub fn into_stream(self) -> Result<Stream, CommandError> {
        let connection = self.connection.ok_or(CommandError::NeedsTcp)?;
        connection.permit.unfinished.charge_to(None);
        Ok(connection.stream)
    }

    /// As [`CommandRequest::into_stream`], for a transfer that may be long and must not be closed to make room.
    pub fn into_lasting_stream(self) -> Result<Stream, CommandError> {
        if let Some(connection) = &self.connection {
            connection.permit.exempt();
        }
        self.into_stream()
    }

    /// Asks for a place among the lasting connections, before [`CommandRequest::into_stream`]. False if descriptors are too
    /// short, which is logged.
    pub fn try_make_lasting(&self) -> bool {
        let Some(AcceptedConnection { permit, .. }) = &self.connection else { return false };
        let is_lasting = permit.try_make_lasting();
        if !is_lasting {
            permit.note_turned_away(self.peer().socket());
        }
        is_lasting
    }

    /// The role's state for this connection, which `make` gives if there is none yet. The result is `None` over UDP.
    pub fn connection_state<F: ConnectionState>(&mut self, make: impl FnOnce(&Peer) -> F) -> Option<&mut F> {
        let state = &mut self.connection.as_mut()?.state;
        let state: &mut dyn Any = &mut **state.get_or_insert_with(|| Box::new(make(&self.accepted.peer)));
        state.downcast_mut()
    }

    /// The result of a handler whose peer may send another command on this connection.
    pub fn keep_open(self) -> AfterCommand {
        AfterCommand::KeepOpen(Box::new(self))
    }

    pub(crate) fn into_parts(self) -> Option<(Peer, AcceptedConnection)> {
        Some((self.accepted.peer, self.connection?))
    }
}
