//! The way in to the daemons behind one port, however a connection came about.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_host::hash::SipHashMap;
use eyrie_host::net::TcpStream;
use eyrie_wire::{Address, Command, WireError};
use parking_lot::RwLock;
use tokio::io::{AsyncReadExt, Interest, ReadBuf};
use tokio::sync::watch;

use crate::connection::{self, Carrier, ServeError};
use crate::fd_budget::FD_BUDGET;
use crate::{Daemon, SharedPortForwarder};

/// A packet header and a command.
const OPENING: usize = 13;
const MAX_CONNECT_MESSAGE: usize = 4096;

#[derive(Clone)]
pub struct PortRouter(Arc<Shared>);

struct Shared {
    direct: Address,
    public: watch::Sender<Address>,
    residents: RwLock<Residents>,
    is_open: watch::Sender<bool>,
}

#[derive(Default)]
struct Residents {
    here: SipHashMap<String, Arc<Daemon>>,
    /// Who gets datagrams, and the connections that name nobody.
    default: String,
    /// Where to look for a daemon that is not in this process.
    neighbours: Option<SharedPortForwarder>,
}

impl PortRouter {
    pub(crate) fn new(direct: Address) -> Self {
        let (residents, is_open) = Default::default();
        Self(Arc::new(Shared { public: watch::Sender::new(direct.clone()), direct, residents, is_open }))
    }

    /// Leads connections for `sock` to a daemon. At first, "" stands for those that name nobody.
    pub fn attach(&self, sock: &str, daemon: &Arc<Daemon>) {
        self.0.residents.write().here.insert(sock.into(), daemon.clone());
        if !self.is_shared() {
            self.open();
        }
    }

    /// Says that every daemon of a shared port is attached. Until then peers wait in the kernel's queue, since one
    /// that is turned away may not try again for minutes.
    pub fn open(&self) {
        self.0.is_open.send_replace(true);
    }

    pub(crate) async fn opened(&self) {
        // The sender is this entrance's own.
        let _ = self.0.is_open.subscribe().wait_for(|is_open| *is_open).await;
    }

    pub fn detach(&self, daemon: &Arc<Daemon>) {
        self.0.residents.write().here.retain(|_, resident| !Arc::ptr_eq(resident, daemon));
    }

    pub fn is_shared(&self) -> bool {
        self.0.residents.read().neighbours.is_some()
    }

    /// Makes this a shared port: what names nobody goes to `default`, and other names to stock daemons.
    pub fn share(&self, default: &str, neighbours: SharedPortForwarder) {
        let mut residents = self.0.residents.write();
        (residents.default, residents.neighbours) = (default.into(), Some(neighbours));
    }

    /// The address of the port itself, without any broker or private network.
    pub fn direct(&self) -> &Address {
        &self.0.direct
    }

    /// The address that the daemons here advertise, less their `sock`.
    pub fn public(&self) -> watch::Receiver<Address> {
        self.0.public.subscribe()
    }

    pub(crate) fn publish(&self, address: Address) {
        self.0.public.send_if_modified(|old| std::mem::replace(old, address.clone()) != address);
    }

    /// Serves a connection on which the peer is about to speak as a client.
    pub(crate) fn admit(&self, socket: TcpStream, carrier: Carrier) {
        let visit = FD_BUDGET.enter(connection::FOR_OPENING);
        tokio::spawn(crate::contain_panics(connection::serve(socket, carrier, visit, self.clone())));
    }

    /// For a connection from a stock shared port, which does not say how it came about. One whose other end is the
    /// port of one of its brokers is a relay, or cannot be told from one.
    pub(crate) fn infer_carrier(&self, socket: &TcpStream) -> Carrier {
        let Ok(from) = socket.peer_addr() else { return Carrier::Broker };
        let from = SocketAddr::new(from.ip().to_canonical(), from.port());
        let contacts = self.0.public.borrow().contacts();
        let is_broker = contacts.iter().any(|contact| contact.broker.sockets().contains(&from));
        if is_broker { Carrier::Broker } else { Carrier::Direct }
    }

    pub(crate) fn default_resident(&self) -> Option<Arc<Daemon>> {
        let residents = self.0.residents.read();
        residents.here.get(&residents.default).cloned()
    }

    /// The daemon that the connection is for; `None` if that is a stock daemon, which now has it.
    pub(crate) async fn route(
        &self,
        mut socket: TcpStream,
        carrier: Carrier,
    ) -> Result<Option<(TcpStream, Arc<Daemon>, Option<String>)>, ServeError> {
        let asked = tokio::time::timeout(connection::MESSAGE_TIMEOUT, requested_name(&mut socket)).await;
        let asked = asked.map_err(|_| WireError::TimedOut(connection::MESSAGE_TIMEOUT.as_secs()))??;
        let (name, daemon, neighbours) = {
            let residents = self.0.residents.read();
            let name = asked.clone().unwrap_or_else(|| residents.default.clone());
            let daemon = residents.here.get(&name).cloned();
            (name, daemon, residents.neighbours.clone())
        };
        match (daemon, neighbours) {
            (Some(daemon), _) => Ok(Some((socket, daemon, asked))),
            (None, Some(neighbours)) => match neighbours.hand_over(socket, carrier, &name) {
                Ok(()) => Ok(None),
                Err(cause) => Err(ServeError::NotTaken { name, cause }),
            },
            (None, None) => Err(ServeError::NotTaken { name, cause: io::ErrorKind::NotFound.into() }),
        }
    }
}

/// Takes the shared-port message off the front of a connection, if there is one, and not a byte more.
async fn requested_name(socket: &mut TcpStream) -> Result<Option<String>, WireError> {
    let opening = peek(socket).await?;
    if opening[5..] != Command::SHARED_PORT_CONNECT.0.to_be_bytes() {
        return Ok(None);
    }
    let length = u32::from_be_bytes([opening[1], opening[2], opening[3], opening[4]]) as usize;
    if opening[0] == 0 || !(8..=MAX_CONNECT_MESSAGE).contains(&length) {
        return Err(WireError::Malformed("a shared-port request that is not one packet of at most 4 KiB"));
    }
    let mut packet = vec![0; 5 + length];
    socket.read_exact(&mut packet).await?;
    let name = packet[OPENING..].split(|byte| *byte == 0).next().unwrap_or_default();
    Ok(Some(String::from_utf8_lossy(name).into()))
}

async fn peek(socket: &TcpStream) -> Result<[u8; OPENING], WireError> {
    let mut opening = [0; OPENING];
    let socket = match socket {
        TcpStream::Real(socket) => socket,
        TcpStream::Simulated(socket) => {
            let mut buffer = ReadBuf::new(&mut opening);
            poll_fn(|context| socket.poll_peek(context, &mut buffer)).await?;
            return if buffer.filled().is_empty() { Err(WireError::Closed) } else { Ok(opening) };
        }
    };
    loop {
        let has_ended = socket.ready(Interest::READABLE).await?.is_read_closed();
        let peeked = socket.try_io(Interest::READABLE, || {
            use std::os::fd::AsRawFd;
            match nix::sys::socket::recv(socket.as_raw_fd(), &mut opening, nix::sys::socket::MsgFlags::MSG_PEEK)? {
                // Saying so makes the runtime wait for more bytes, rather than report these again.
                1..OPENING if !has_ended && opening[0] <= 10 => Err(io::ErrorKind::WouldBlock.into()),
                count => Ok(count),
            }
        });
        match peeked {
            Ok(0) => return Err(WireError::Closed),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            other => return Ok(other.map(|_| opening)?),
        }
    }
}
