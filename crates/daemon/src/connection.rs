//! The life of an accepted TCP connection: its routing, its handshake, its first command, and any commands after that.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_host::net::TcpStream;
use eyrie_meter::CpuActivity;
use eyrie_security::{AccessLevel, CommandTable, LocalEndpoint, Peer, SecurityError};
use eyrie_wire::{MAX_MESSAGE, Stream, WireError};
use tracing::{debug, warn};

use crate::batched_reads::BatchedReads;
use crate::budgeted_socket::BudgetedSocket;
use crate::dispatcher::CommandDispatcher;
use crate::fd_budget::{FdPermit, TransientConnection, grace};
use crate::message_budget::WRITERS_BUDGET;
use crate::network::{Carrier, MESSAGE_TIMEOUT};
use crate::request::{AcceptedConnection, AfterCommand, CommandRequest};
use crate::routing_table::{RouteError, RoutedConnection, RoutingTable};

/// The longest message from a peer that may do no more than read, or has yet to say who it is.
const MAX_UNTRUSTED_MESSAGE: usize = 1 << 20;

/// A connection between two commands.
struct IdleConnection {
    daemon: Arc<CommandDispatcher>,
    peer: Peer,
    connection: AcceptedConnection,
}

/// What is left after a command: the connection, if its handler has kept it open.
type CommandResult = Result<Option<Box<IdleConnection>>, SecurityError>;

pub(crate) async fn serve(
    socket: TcpStream,
    carrier: Carrier,
    transient: TransientConnection,
    daemons: Arc<RoutingTable>,
) {
    let Ok(from) = socket.peer_addr().map(|from| SocketAddr::new(from.ip().to_canonical(), from.port())) else {
        return;
    };
    // Each stage is boxed, so that a connection that is only waiting holds none of their state.
    let Some(idle) = Box::pin(serve_transient(socket, from, carrier, transient, daemons)).await else { return };
    let daemon = idle.daemon.clone();
    daemon.scope(async move { serve_lasting(idle).await.unwrap_or_else(|why| log_end(&why, from)) }).await;
}

/// Serves the connection until it ends, is closed to make room, or becomes a lasting one.
async fn serve_transient(
    socket: TcpStream,
    from: SocketAddr,
    carrier: Carrier,
    transient: TransientConnection,
    daemons: Arc<RoutingTable>,
) -> Option<Box<IdleConnection>> {
    let served = async {
        let routed = match CpuActivity::Handshakes.watch(Box::pin(daemons.route(socket, carrier))).await {
            Ok(routed) => routed?,
            Err(why) => {
                log_unrouted(why, from);
                return None;
            }
        };
        let daemon = routed.daemon.clone();
        let first = Box::pin(first_command(routed, from, carrier, transient.permit.clone()));
        let lasting = async { become_lasting(first.await).await.inspect_err(|why| log_end(why, from)).ok()? };
        daemon.scope(lasting).await
    };
    tokio::select! {
        biased;
        idle = served => idle,
        () = transient.shed() => None,
    }
}

/// A connection that cannot become a lasting one is still served while it has more to say, since a daemon sends its ads
/// in a row.
async fn become_lasting(mut last_command: CommandResult) -> CommandResult {
    while let Some(mut idle) = last_command? {
        if idle.connection.permit.try_make_lasting() {
            return Ok(Some(idle));
        }
        let Ok(readable) = tokio::time::timeout(grace::FIRST_MESSAGE, idle.connection.stream.readable()).await else {
            idle.connection.permit.note_turned_away(idle.peer.socket());
            break;
        };
        readable.inspect_err(|why| idle.note_end(why))?;
        last_command = CpuActivity::Updates.watch(Box::pin(next_command(idle))).await;
    }
    Ok(None)
}

async fn serve_lasting(mut idle: Box<IdleConnection>) -> Result<(), SecurityError> {
    loop {
        let mut is_stopped = idle.daemon.is_stopped();
        tokio::select! {
            biased;
            readable = idle.connection.stream.readable() => readable.inspect_err(|why| idle.note_end(why))?,
            // The peer must learn now that the daemon has stopped, or it would lose its next update.
            _ = is_stopped.wait_for(|is_stopped| *is_stopped) => return Ok(()),
        }
        // Only updates keep a connection open.
        let Some(next) = CpuActivity::Updates.watch(Box::pin(next_command(idle))).await? else { return Ok(()) };
        idle = next;
    }
}

async fn first_command(
    routed: RoutedConnection,
    from: SocketAddr,
    carrier: Carrier,
    permit: Arc<FdPermit>,
) -> CommandResult {
    let RoutedConnection { socket, daemon, sock } = routed;
    let local = socket.local_addr().map_err(WireError::from)?;
    let mut stream = Stream::new(BudgetedSocket::new(BatchedReads::new(socket), permit.clone()), MESSAGE_TIMEOUT);
    stream.set_limit(MAX_UNTRUSTED_MESSAGE);
    let mut first = stream.receive().await?;

    permit.grant(grace::HANDSHAKE);
    let address = daemon.address();
    // A stock shared port keeps the name that was asked for to itself.
    let sock = sock.as_deref().or(address.sock());
    let us = LocalEndpoint { socket: local, sock, address: &address, is_relayed: carrier == Carrier::Broker };
    let handshake = Box::pin(daemon.security().accept(&mut stream, (first.command()?, first), from, &us, &*daemon));
    let Some(accepted) = CpuActivity::Handshakes.watch(handshake).await? else {
        return Ok(None);
    };

    permit.grant(grace::COMMAND);
    let levels = daemon.levels(accepted.command).unwrap_or_default();
    if !levels.iter().any(|level| matches!(level, AccessLevel::Allow | AccessLevel::Read)) {
        stream.set_limit(MAX_MESSAGE);
        permit.unfinished.charge_to(Some(&WRITERS_BUDGET));
    }
    if levels.iter().all(|level| matches!(level, AccessLevel::Negotiator | AccessLevel::Administrator)) {
        permit.exempt();
    }
    Ok(handle(daemon, CommandRequest::new(accepted, Some(AcceptedConnection { stream, permit, state: None }))).await)
}

/// A later command needs no handshake, but is authorized on its own.
async fn next_command(mut idle: Box<IdleConnection>) -> CommandResult {
    let mut message = idle.connection.stream.receive().await.inspect_err(|why| idle.note_end(why))?;
    let IdleConnection { daemon, peer, connection } = *idle;
    let accepted = daemon.security().admit(message.command()?, peer, Some(message), &*daemon).await?;
    Ok(handle(daemon, CommandRequest::new(accepted, Some(connection))).await)
}

async fn handle(daemon: Arc<CommandDispatcher>, request: CommandRequest) -> Option<Box<IdleConnection>> {
    let AfterCommand::KeepOpen(request) = daemon.handle(request).await else { return None };
    let (peer, connection) = request.into_parts()?;
    connection.permit.unfinished.clear();
    Some(Box::new(IdleConnection { daemon, peer, connection }))
}

impl IdleConnection {
    /// Tells the role if the peer has closed the connection in good order.
    fn note_end(&mut self, why: &WireError) {
        if let Some(state) = self.connection.state.take()
            && matches!(why, WireError::Closed | WireError::Truncated)
        {
            state.hung_up();
        }
    }
}

fn log_unrouted(why: RouteError, from: SocketAddr) {
    match why {
        RouteError::Wire(why) => log_end(&why.into(), from),
        RouteError::NotTaken { .. } => warn!(peer = %from, "connection dropped: {why}"),
    }
}

fn log_end(why: &SecurityError, from: SocketAddr) {
    if is_routine(why) {
        debug!(peer = %from, "connection ended: {why}");
    } else {
        warn!(peer = %from, "connection dropped: {why}");
    }
}

/// Glideins vanish all the time, and a stock daemon tries its family's session on any local peer first.
fn is_routine(why: &SecurityError) -> bool {
    match why {
        SecurityError::UnknownSession | SecurityError::Wire(WireError::Closed) => true,
        SecurityError::Wire(WireError::Io(error)) => {
            matches!(error.kind(), io::ErrorKind::ConnectionReset | io::ErrorKind::TimedOut)
        }
        _ => false,
    }
}
