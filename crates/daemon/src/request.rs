//! What a command's handler gets, and what it gives back.

use std::any::Any;

use eyrie_security::{Accepted, Peer};
use eyrie_wire::{Command, Message, Stream, WireError};

/// One authorized command.
pub struct Request {
    accepted: Accepted,
    /// `None` if it came by UDP.
    stream: Option<Stream>,
    pub(crate) follower: Option<Box<dyn Follower>>,
}

/// What a role remembers of a connection from one command to the next.
pub trait Follower: Any + Send + Sync {
    /// The peer closed the connection in good order, as the kernel does for a process that dies. It is not called
    /// after a reset or a timeout, which a network can cause, nor when this end closes.
    fn hung_up(self: Box<Self>);
}

/// What becomes of the connection.
pub enum Then {
    Close,
    /// Wait for another command from the same peer, for as long as it takes.
    KeepOpen(Box<Request>),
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

impl Request {
    pub(crate) fn new(accepted: Accepted, stream: Option<Stream>) -> Self {
        Self { accepted, stream, follower: None }
    }

    pub fn command(&self) -> Command {
        self.accepted.command
    }

    pub fn peer(&self) -> &Peer {
        &self.accepted.peer
    }

    /// The command's payload, and after that the peer's next message.
    pub async fn receive(&mut self) -> Result<Message, CommandError> {
        match self.accepted.payload.take() {
            Some(payload) => Ok(payload),
            None => Ok(self.stream()?.receive().await?),
        }
    }

    pub fn stream(&mut self) -> Result<&mut Stream, CommandError> {
        self.stream.as_mut().ok_or(CommandError::NeedsTcp)
    }

    /// Takes the connection away from the daemon, which reads no more commands from it.
    pub fn into_stream(self) -> Result<Stream, CommandError> {
        self.stream.ok_or(CommandError::NeedsTcp)
    }

    /// The connection's follower, which `make` gives if it has none yet. `None` over UDP.
    pub fn follower<F: Follower>(&mut self, make: impl FnOnce(&Peer) -> F) -> Option<&mut F> {
        self.stream.as_ref()?;
        let follower: &mut dyn Any = &mut **self.follower.get_or_insert_with(|| Box::new(make(&self.accepted.peer)));
        follower.downcast_mut()
    }

    pub fn keep_open(self) -> Then {
        Then::KeepOpen(Box::new(self))
    }

    pub(crate) fn into_parts(self) -> Option<(Peer, Stream)> {
        Some((self.accepted.peer, self.stream?))
    }
}
