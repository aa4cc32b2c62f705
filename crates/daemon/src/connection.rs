//! The life of an accepted TCP connection.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use eyrie_security::{Endpoint, Level, Peer, SecurityError};
use eyrie_wire::{MAX_MESSAGE, Stream, WireError};
use tokio::net::TcpStream;
use tracing::{debug, warn};

use crate::paced::Paced;
use crate::{Activity, Daemon, Entrance, Follower, Request, Then};

/// How long a peer may take over one message.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// The longest message from a peer that may do no more than read, or has yet to say who it is.
const MAX_UNTRUSTED: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unserved {
    #[error(transparent)]
    Security(#[from] SecurityError),
    #[error("no daemon with the shared-port name {name:?} took it: {cause}")]
    NotTaken { name: String, cause: io::Error },
}

/// A connection between two commands.
struct Idle {
    daemon: Arc<Daemon>,
    peer: Peer,
    stream: Stream,
    follower: Option<Box<dyn Follower>>,
}

/// Each open connection holds a clone.
static OPEN: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

pub(crate) fn count() -> usize {
    Arc::strong_count(&OPEN) - 1
}

pub(crate) async fn serve(socket: TcpStream, entrance: Entrance) {
    let _counted = OPEN.clone();
    let Ok(from) = socket.peer_addr().map(|from| SocketAddr::new(from.ip().to_canonical(), from.port())) else {
        return;
    };
    // The steps are boxed so that a connection that is only waiting holds none of their state.
    match Activity::Handshakes.watch(Box::pin(entrance.route(socket))).await {
        Ok(Some((socket, daemon, sock))) => {
            let (first, scope) = (Box::pin(first_command(socket, from, daemon.clone(), sock)), daemon);
            scope.scope(async move { converse(first.await).await.unwrap_or_else(|why| why.log(from)) }).await;
        }
        Ok(None) => {}
        Err(why) => why.log(from),
    }
}

async fn converse(mut step: Result<Option<Box<Idle>>, Unserved>) -> Result<(), Unserved> {
    while let Some(mut idle) = step? {
        let mut stopped = idle.daemon.stopped.subscribe();
        tokio::select! {
            biased;
            readable = idle.stream.readable() => readable.inspect_err(|why| idle.ended(why))?,
            // Its peer must learn that now, or it would lose its next update.
            _ = stopped.wait_for(|stopped| *stopped) => break,
        }
        // Only updates keep a connection open.
        step = Activity::Updates.watch(Box::pin(next_command(idle))).await;
    }
    Ok(())
}

async fn first_command(
    socket: TcpStream,
    from: SocketAddr,
    daemon: Arc<Daemon>,
    sock: Option<String>,
) -> Result<Option<Box<Idle>>, Unserved> {
    let local = socket.local_addr().map_err(WireError::from)?;
    let mut stream = Stream::new(Paced::new(socket), PATIENCE);
    stream.set_limit(MAX_UNTRUSTED);
    let mut first = stream.receive().await?;
    let address = daemon.address();
    // A stock shared port keeps the name that was asked for to itself.
    let us = Endpoint { socket: local, sock: sock.as_deref().or(address.sock()), address: &address };
    let handshake = Box::pin(daemon.security().accept(&mut stream, (first.command()?, first), from, &us, &*daemon));
    let Some(accepted) = Activity::Handshakes.watch(handshake).await? else {
        return Ok(None);
    };
    let levels = eyrie_security::Commands::levels(&*daemon, accepted.command).unwrap_or_default();
    if !levels.iter().any(|level| matches!(level, Level::Allow | Level::Read)) {
        stream.set_limit(MAX_MESSAGE);
    }
    Ok(run(daemon, Request::new(accepted, Some(stream))).await)
}

async fn next_command(mut idle: Box<Idle>) -> Result<Option<Box<Idle>>, Unserved> {
    let mut message = idle.stream.receive().await.inspect_err(|why| idle.ended(why))?;
    let Idle { daemon, peer, stream, follower } = *idle;
    let accepted = daemon.security().admit(message.command()?, peer, Some(message), &*daemon).await?;
    let mut request = Request::new(accepted, Some(stream));
    request.follower = follower;
    Ok(run(daemon, request).await)
}

async fn run(daemon: Arc<Daemon>, request: Request) -> Option<Box<Idle>> {
    let Then::KeepOpen(mut request) = daemon.handle(request).await else { return None };
    let follower = request.follower.take();
    request.into_parts().map(|(peer, stream)| Box::new(Idle { daemon, peer, stream, follower }))
}

impl Idle {
    fn ended(&mut self, why: &WireError) {
        if let Some(follower) = self.follower.take().filter(|_| matches!(why, WireError::Closed | WireError::Truncated))
        {
            follower.hung_up();
        }
    }
}

impl Unserved {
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

impl From<WireError> for Unserved {
    fn from(error: WireError) -> Self {
        Self::Security(error.into())
    }
}
