//! Connections that seem to come from afar.
//!
//! The whole round trip is spent before the swarm speaks, so the server sees each message when a distant peer's would
//! arrive.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use eyrie_security::{DialTarget, Security, SecurityError};
use eyrie_wire::{Address, Command, OutgoingMessage, Stream, WireError};
use nix::sys::socket::{setsockopt, sockopt::IpBindAddressNoPort};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::time::{Sleep, sleep, timeout};

/// The time for one connect or one message. It is long, so that a server that is merely behind is not made to start over.
pub(crate) const IO_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum SwarmError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error(transparent)]
    Security(#[from] SecurityError),
    #[error(transparent)]
    Dial(#[from] eyrie_daemon::DialError),
    #[error(transparent)]
    Listen(#[from] eyrie_daemon::ListenError),
    #[error(transparent)]
    Knob(#[from] eyrie_config::BadKnob),
    #[error(transparent)]
    Config(#[from] eyrie_config::LoadError),
    #[error("{0} is not an IPv4 loopback address, and the swarm talks to no other")]
    NotLoopback(Box<Address>),
    #[error("the session is not encrypted, and the swarm needs that; set SEC_DEFAULT_ENCRYPTION = REQUIRED")]
    NotEncrypted,
    #[error("the broker answered: {0}")]
    Refused(String),
    #[error("the schedd {0}")]
    Unexpected(&'static str),
    #[error("a transfer failed: {0}")]
    Transfer(String),
}

/// Where a simulated peer is.
#[derive(Clone, Copy)]
pub(crate) struct PeerLocation {
    pub(crate) ip: Ipv4Addr,
    pub(crate) round_trip: Duration,
}

/// A socket that delays each write that follows a read by one round trip.
struct DelayedSocket {
    socket: TcpStream,
    round_trip: Duration,
    /// Runs from the last read; the next write waits for it.
    delay: Option<Pin<Box<Sleep>>>,
}

impl PeerLocation {
    pub(crate) const NEARBY: Self = Self { ip: Ipv4Addr::LOCALHOST, round_trip: Duration::ZERO };

    /// Connects and starts a command. A session that the server has forgotten is replaced at once.
    pub(crate) async fn dial(self, security: &Security, to: &Address, command: Command) -> Result<Stream, SwarmError> {
        let target = DialTarget { address: to, socket: loopback(to)?, is_relayed: false, reply_to: None };
        let attempt = || async {
            let mut stream = self.open(to).await?;
            security.start(&mut stream, &target, command, None).await?;
            // Ready-made ads have the encoding of an encrypted stream, in which even "" has a length.
            if stream.message().string("").pending() == 1 { Err(SwarmError::NotEncrypted) } else { Ok(stream) }
        };
        match attempt().await {
            Err(SwarmError::Security(SecurityError::UnknownSession)) => attempt().await,
            outcome => outcome,
        }
    }

    /// Connects, and gets past a shared port.
    pub(crate) async fn open(self, to: &Address) -> Result<Stream, SwarmError> {
        if !self.round_trip.is_zero() {
            // TCP's handshake, and the way there for the first message.
            sleep(self.round_trip * 3 / 2).await;
        }
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        // Otherwise each bind would take a port from every address's supply.
        setsockopt(&socket, IpBindAddressNoPort, &true).map_err(io::Error::from)?;
        socket.bind((self.ip, 0).into())?;
        let mut socket = timeout(IO_TIMEOUT, socket.connect(loopback(to)?)).await.map_err(io::Error::from)??;
        if let Some(sock) = to.sock() {
            let mut message = OutgoingMessage::new(None);
            message.command(Command::SHARED_PORT_CONNECT).string(sock).string("swarm").int(-1).int(0);
            socket.write_all(&message.into_clear_packet()).await?;
        }
        Ok(Stream::new(DelayedSocket { socket, round_trip: self.round_trip, delay: None }, IO_TIMEOUT))
    }
}

/// A port that refuses every connection for as long as this lives, for the addresses of simulated startds.
pub(crate) struct ClosedPort {
    pub(crate) number: u16,
    _socket: TcpSocket,
}

impl ClosedPort {
    pub(crate) fn reserve() -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        Ok(Self { number: socket.local_addr()?.port(), _socket: socket })
    }
}

/// The address's loopback socket. Any other address is refused.
pub(crate) fn loopback(address: &Address) -> Result<SocketAddr, SwarmError> {
    let found = address.sockets().into_iter().find(|socket| socket.is_ipv4() && socket.ip().is_loopback());
    found.ok_or_else(|| SwarmError::NotLoopback(address.clone().into()))
}

impl AsyncRead for DelayedSocket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        if !self.round_trip.is_zero() {
            self.delay = Some(Box::pin(sleep(self.round_trip)));
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for DelayedSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Some(delay) = &mut self.delay {
            ready!(delay.as_mut().poll(context));
            self.delay = None;
        }
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[test]
fn no_other_host_is_dialled() {
    assert!(loopback(&Address::new("127.3.2.1", 9618)).is_ok());
    for host in ["192.0.2.1", "cm.example"] {
        assert!(matches!(loopback(&Address::new(host, 9618)), Err(SwarmError::NotLoopback(_))));
    }
}
