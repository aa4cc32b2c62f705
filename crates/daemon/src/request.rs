//! What a command's handler gets, and what it gives back.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use eyrie_security::{AuthorizedCommand, Peer};
use eyrie_wire::{Command, Message, Stream, WireError};

use crate::fd_budget::FdPermit;
use crate::message_budget::FOR_COMMAND;

/// While descriptors are short, how long a peer may take over a command's payload.
const FOR_PAYLOAD: Duration = Duration::from_secs(2);

/// One authorized command.
pub struct CommandRequest {
    accepted: AuthorizedCommand,
    /// `None` if it came by UDP.
    link: Option<Link>,
}

/// What a connection keeps from one command to the next.
pub(crate) struct Link {
    pub(crate) stream: Stream,
    pub(crate) seat: Arc<FdPermit>,
    pub(crate) follower: Option<Box<dyn ConnectionState>>,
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
    /// Wait for another command from the same peer, for as long as it takes if there are descriptors to spare.
    KeepOpen(Box<CommandRequest>),
}

/// Logged with the peer's name, and the connection is closed.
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
    pub(crate) fn new(accepted: AuthorizedCommand, link: Option<Link>) -> Self {
        Self { accepted, link }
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
        let link = self.link.as_mut().ok_or(CommandError::NeedsTcp)?;
        link.seat.allow(FOR_PAYLOAD);
        let message = link.stream.receive().await?;
        link.seat.allow(FOR_COMMAND);
        Ok(message)
    }

    /// As [`CommandRequest::receive`], in a long conversation: what came before no longer counts as an unfinished message.
    pub async fn next_call(&mut self) -> Result<Message, CommandError> {
        self.link.iter().for_each(|link| link.seat.unfinished.clear());
        self.receive().await
    }

    pub fn stream(&mut self) -> Result<&mut Stream, CommandError> {
        Ok(&mut self.link.as_mut().ok_or(CommandError::NeedsTcp)?.stream)
    }

    /// Takes the connection away from the daemon, which reads no more commands from it.
    pub fn into_stream(self) -> Result<Stream, CommandError> {
        let link = self.link.ok_or(CommandError::NeedsTcp)?;
        link.seat.unfinished.charge_to(None);
        Ok(link.stream)
    }

    /// As [`CommandRequest::into_stream`], for a transfer that may be long and must not be closed to make room.
    pub fn into_lasting_stream(self) -> Result<Stream, CommandError> {
        self.link.iter().for_each(|link| link.seat.spare());
        self.into_stream()
    }

    /// Asks for a place among the lasting connections, before [`CommandRequest::into_stream`]. False if descriptors are too
    /// short, which is logged.
    pub fn stay(&self) -> bool {
        let Some(Link { seat, .. }) = &self.link else { return false };
        let may_stay = seat.stay();
        if !may_stay {
            seat.turn_away(self.peer().socket());
        }
        may_stay
    }

    /// The connection's follower, which `make` gives if it has none yet. `None` over UDP.
    pub fn follower<F: ConnectionState>(&mut self, make: impl FnOnce(&Peer) -> F) -> Option<&mut F> {
        let follower = &mut self.link.as_mut()?.follower;
        let follower: &mut dyn Any = &mut **follower.get_or_insert_with(|| Box::new(make(&self.accepted.peer)));
        follower.downcast_mut()
    }

    pub fn keep_open(self) -> AfterCommand {
        AfterCommand::KeepOpen(Box::new(self))
    }

    pub(crate) fn into_parts(self) -> Option<(Peer, Link)> {
        Some((self.accepted.peer, self.link?))
    }
}
