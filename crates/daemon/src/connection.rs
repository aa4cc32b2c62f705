//! The life of an accepted TCP connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::net::TcpStream;
use eyrie_security::{AccessLevel, LocalEndpoint, Peer, SecurityError};
use eyrie_wire::{MAX_MESSAGE, Stream, WireError};
use tracing::{debug, warn};

use crate::batched_reads::BatchedReads;
use crate::fd_budget::{FdPermit, TransientConnection};
use crate::message_budget::{BudgetedSocket, FOR_COMMAND, WRITERS};
use crate::request::Link;
use crate::{AfterCommand, CommandRequest, CpuActivity, Daemon, PortRouter};

/// How long a peer may take over one message.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(30);
/// While descriptors are short: how long a peer may take over its first message, and over its handshake.
pub(crate) const FOR_OPENING: Duration = Duration::from_secs(1);
const FOR_HANDSHAKE: Duration = Duration::from_secs(5);
/// The longest message from a peer that may do no more than read, or has yet to say who it is.
const MAX_UNTRUSTED: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ServeError {
    #[error(transparent)]
    Security(#[from] SecurityError),
    #[error("no daemon with the shared-port name {name:?} took it: {cause}")]
    NotTaken { name: String, cause: io::Error },
}

/// How a connection's bytes travel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Carrier {
    Direct,
    /// A broker relays them, so the other end of the socket is not the peer.
    Broker,
}

/// A connection between two commands.
struct Idle {
    daemon: Arc<Daemon>,
    peer: Peer,
    link: Link,
}

pub(crate) async fn serve(socket: TcpStream, carrier: Carrier, visit: TransientConnection, entrance: PortRouter) {
    let Ok(from) = socket.peer_addr().map(|from| SocketAddr::new(from.ip().to_canonical(), from.port())) else {
        return;
    };
    // The steps are boxed so that a connection that is only waiting holds none of their state.
    let Some(idle) = Box::pin(pass(socket, from, carrier, visit, entrance)).await else { return };
    let scope = idle.daemon.clone();
    scope.scope(async move { converse(idle).await.unwrap_or_else(|why| why.log(from)) }).await;
}

/// Serves it until it ends, is closed to make room, or becomes a lasting connection.
async fn pass(
    socket: TcpStream,
    from: SocketAddr,
    carrier: Carrier,
    visit: TransientConnection,
    entrance: PortRouter,
) -> Option<Box<Idle>> {
    let served = async {
        let routed = CpuActivity::Handshakes.watch(Box::pin(entrance.route(socket, carrier))).await;
        let (socket, daemon, sock) = routed.map_err(|why| why.log(from)).ok()??;
        let first = Box::pin(first_command(socket, from, carrier, visit.0.clone(), daemon.clone(), sock));
        daemon.scope(async { seek_place(first.await).await.map_err(|why| why.log(from)).ok()? }).await
    };
    tokio::select! {
        biased;
        idle = served => idle,
        () = visit.dismissed() => None,
    }
}

/// One that finds no lasting place is still served while it has more to say, since a daemon sends its ads in a row.
async fn seek_place(mut step: Result<Option<Box<Idle>>, ServeError>) -> Result<Option<Box<Idle>>, ServeError> {
    while let Some(mut idle) = step? {
        if idle.link.seat.stay() {
            return Ok(Some(idle));
        }
        let Ok(readable) = tokio::time::timeout(FOR_OPENING, idle.link.stream.readable()).await else {
            idle.link.seat.turn_away(idle.peer.socket());
            break;
        };
        readable.inspect_err(|why| idle.ended(why))?;
        step = CpuActivity::Updates.watch(Box::pin(next_command(idle))).await;
    }
    Ok(None)
}

async fn converse(mut idle: Box<Idle>) -> Result<(), ServeError> {
    loop {
        let mut stopped = idle.daemon.stopped.subscribe();
        tokio::select! {
            biased;
            readable = idle.link.stream.readable() => readable.inspect_err(|why| idle.ended(why))?,
            // Its peer must learn that now, or it would lose its next update.
            _ = stopped.wait_for(|stopped| *stopped) => return Ok(()),
        }
        // Only updates keep a connection open.
        let Some(next) = CpuActivity::Updates.watch(Box::pin(next_command(idle))).await? else { return Ok(()) };
        idle = next;
    }
}

async fn first_command(
    socket: TcpStream,
    from: SocketAddr,
    carrier: Carrier,
    seat: Arc<FdPermit>,
    daemon: Arc<Daemon>,
    sock: Option<String>,
) -> Result<Option<Box<Idle>>, ServeError> {
    let local = socket.local_addr().map_err(WireError::from)?;
    let mut stream = Stream::new(BudgetedSocket::new(BatchedReads::new(socket), seat.clone()), MESSAGE_TIMEOUT);
    stream.set_limit(MAX_UNTRUSTED);
    let mut first = stream.receive().await?;
    seat.allow(FOR_HANDSHAKE);
    let address = daemon.address();
    // A stock shared port keeps the name that was asked for to itself.
    let is_relayed = carrier == Carrier::Broker;
    let us = LocalEndpoint { socket: local, sock: sock.as_deref().or(address.sock()), address: &address, is_relayed };
    let handshake = Box::pin(daemon.security().accept(&mut stream, (first.command()?, first), from, &us, &*daemon));
    let Some(accepted) = CpuActivity::Handshakes.watch(handshake).await? else {
        return Ok(None);
    };
    seat.allow(FOR_COMMAND);
    let levels = eyrie_security::CommandTable::levels(&*daemon, accepted.command).unwrap_or_default();
    if !levels.iter().any(|level| matches!(level, AccessLevel::Allow | AccessLevel::Read)) {
        stream.set_limit(MAX_MESSAGE);
        seat.unfinished.charge_to(Some(&WRITERS));
    }
    if levels.iter().all(|level| matches!(level, AccessLevel::Negotiator | AccessLevel::Administrator)) {
        seat.spare();
    }
    Ok(run(daemon, CommandRequest::new(accepted, Some(Link { stream, seat, follower: None }))).await)
}

async fn next_command(mut idle: Box<Idle>) -> Result<Option<Box<Idle>>, ServeError> {
    let mut message = idle.link.stream.receive().await.inspect_err(|why| idle.ended(why))?;
    let Idle { daemon, peer, link } = *idle;
    let accepted = daemon.security().admit(message.command()?, peer, Some(message), &*daemon).await?;
    Ok(run(daemon, CommandRequest::new(accepted, Some(link))).await)
}

async fn run(daemon: Arc<Daemon>, request: CommandRequest) -> Option<Box<Idle>> {
    let AfterCommand::KeepOpen(request) = daemon.handle(request).await else { return None };
    let (peer, link) = request.into_parts()?;
    link.seat.unfinished.clear();
    Some(Box::new(Idle { daemon, peer, link }))
}

impl Idle {
    fn ended(&mut self, why: &WireError) {
        let is_orderly = matches!(why, WireError::Closed | WireError::Truncated);
        if let Some(follower) = self.link.follower.take().filter(|_| is_orderly) {
            follower.hung_up();
        }
    }
}

impl ServeError {
    fn log(&self, from: SocketAddr) {
        match self.is_routine() {
            true => debug!(peer = %from, "connection ended: {self}"),
            false => warn!(peer = %from, "connection dropped: {self}"),
        }
    }

    /// Glideins vanish all the time, and a stock daemon tries its family's session on any local peer first.
    fn is_routine(&self) -> bool {
        match self {
            Self::Security(SecurityError::UnknownSession | SecurityError::Wire(WireError::Closed)) => true,
            Self::Security(SecurityError::Wire(WireError::Io(error))) => {
                matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::TimedOut)
            }
            _ => false,
        }
    }
}

impl From<WireError> for ServeError {
    fn from(error: WireError) -> Self {
        Self::Security(error.into())
    }
}
