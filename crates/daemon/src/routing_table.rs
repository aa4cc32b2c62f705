//! Finds the daemon that a new connection is for, by the shared-port name that it may begin with.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use eyrie_host::hash::SipHashMap;
use eyrie_host::net::TcpStream;
use eyrie_wire::{Command, WireError};
use nix::sys::socket::{MsgFlags, recv};
use parking_lot::RwLock;
use tokio::io::{AsyncReadExt, Interest, ReadBuf};

use crate::dispatcher::CommandDispatcher;
use crate::network::{Carrier, MESSAGE_TIMEOUT};
use crate::shared_port::SharedPortForwarder;

/// A packet's header is a byte that marks the end of its message, and its length.
const HEADER_BYTES: usize = 5;
/// A packet's header and a command.
const OPENING_BYTES: usize = HEADER_BYTES + 8;
/// HTCondor takes no packet whose first byte is greater.
const MAX_END_MARK: u8 = 10;
const MAX_CONNECT_MESSAGE: usize = 4096;

#[derive(Default)]
pub(crate) struct RoutingTable(RwLock<AttachedDaemons>);

#[derive(Default)]
struct AttachedDaemons {
    by_sock: SipHashMap<String, Arc<CommandDispatcher>>,
    /// The daemon with this name gets datagrams, and the connections that ask for no name.
    default_sock: String,
    /// Reaches the daemons that are not in this process. Only a shared port has one.
    forwarder: Option<SharedPortForwarder>,
}

/// A connection for a daemon of this process.
pub(crate) struct RoutedConnection {
    pub(crate) socket: TcpStream,
    pub(crate) daemon: Arc<CommandDispatcher>,
    /// The name that the peer asked for.
    pub(crate) sock: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum RouteError {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("no daemon with the shared-port name {name:?} took it: {cause}")]
    NotTaken { name: String, cause: io::Error },
}

impl RoutingTable {
    pub(crate) fn insert(&self, sock: &str, daemon: Arc<CommandDispatcher>) {
        self.0.write().by_sock.insert(sock.into(), daemon);
    }

    pub(crate) fn remove(&self, daemon: &Arc<CommandDispatcher>) {
        self.0.write().by_sock.retain(|_, attached| !Arc::ptr_eq(attached, daemon));
    }

    pub(crate) fn share(&self, default_sock: &str, forwarder: SharedPortForwarder) {
        let mut daemons = self.0.write();
        daemons.default_sock = default_sock.into();
        daemons.forwarder = Some(forwarder);
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.0.read().forwarder.is_some()
    }

    pub(crate) fn default_daemon(&self) -> Option<Arc<CommandDispatcher>> {
        let daemons = self.0.read();
        daemons.by_sock.get(&daemons.default_sock).cloned()
    }

    /// The result is `None` if the connection is for a daemon in another process, which now has it.
    pub(crate) async fn route(
        &self,
        mut socket: TcpStream,
        carrier: Carrier,
    ) -> Result<Option<RoutedConnection>, RouteError> {
        let sock = tokio::time::timeout(MESSAGE_TIMEOUT, requested_sock(&mut socket)).await;
        let sock = sock.map_err(|_| WireError::TimedOut(MESSAGE_TIMEOUT.as_secs()))??;
        let daemons = self.0.read();
        let name = sock.as_ref().unwrap_or(&daemons.default_sock);
        if let Some(daemon) = daemons.by_sock.get(name).cloned() {
            return Ok(Some(RoutedConnection { socket, daemon, sock }));
        }
        let name = name.clone();
        let forwarder = daemons.forwarder.clone();
        drop(daemons);
        let passed = match forwarder {
            Some(forwarder) => forwarder.pass(socket, carrier, &name),
            None => Err(io::ErrorKind::NotFound.into()),
        };
        passed.map_err(|cause| RouteError::NotTaken { name, cause })?;
        Ok(None)
    }
}

/// Takes the shared-port message off the front of a connection, if there is one, and not a byte more.
async fn requested_sock(socket: &mut TcpStream) -> Result<Option<String>, WireError> {
    let opening = peek_opening(socket).await?;
    if opening[HEADER_BYTES..] != Command::SHARED_PORT_CONNECT.0.to_be_bytes() {
        return Ok(None);
    }
    let ends_message = opening[0] != 0;
    let length = u32::from_be_bytes([opening[1], opening[2], opening[3], opening[4]]) as usize;
    if !ends_message || !(8..=MAX_CONNECT_MESSAGE).contains(&length) {
        return Err(WireError::Malformed("a shared-port request that is not one packet of at most 4 KiB"));
    }
    let mut packet = vec![0; HEADER_BYTES + length];
    socket.read_exact(&mut packet).await?;
    let name = packet[OPENING_BYTES..].split(|byte| *byte == 0).next().unwrap_or_default();
    Ok(Some(String::from_utf8_lossy(name).into()))
}

/// Looks at the first bytes without taking them, since the connection may yet be passed to another process. If the peer
/// sends fewer, the rest are zero.
async fn peek_opening(socket: &TcpStream) -> Result<[u8; OPENING_BYTES], WireError> {
    let mut opening = [0; OPENING_BYTES];
    let length = match socket {
        TcpStream::Real(socket) => peek_real(socket, &mut opening).await?,
        TcpStream::Simulated(socket) => {
            let mut buffer = ReadBuf::new(&mut opening);
            poll_fn(|context| socket.poll_peek(context, &mut buffer)).await?;
            buffer.filled().len()
        }
    };
    if length == 0 { Err(WireError::Closed) } else { Ok(opening) }
}

async fn peek_real(socket: &tokio::net::TcpStream, opening: &mut [u8; OPENING_BYTES]) -> io::Result<usize> {
    loop {
        let has_ended = socket.ready(Interest::READABLE).await?.is_read_closed();
        let peeked =
            socket.try_io(Interest::READABLE, || match recv(socket.as_raw_fd(), opening, MsgFlags::MSG_PEEK)? {
                // This error makes the runtime wait for more bytes, rather than report these again.
                1..OPENING_BYTES if !has_ended && opening[0] <= MAX_END_MARK => Err(io::ErrorKind::WouldBlock.into()),
                length => Ok(length),
            });
        if !peeked.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            return peeked;
        }
    }
}
