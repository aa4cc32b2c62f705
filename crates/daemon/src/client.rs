//! Dialling other daemons.

use std::borrow::Cow;
use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use eyrie_host::net::{TcpStream, UdpSocket};
use eyrie_meter::CpuActivity;
use eyrie_security::{ClaimId, DialTarget, Peer, Security, SecurityError};
use eyrie_wire::{Address, Command, OutgoingMessage, Stream, Transport};
use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::NetworkSettings;
use crate::connection::{Carrier, MESSAGE_TIMEOUT};
use crate::daemon::behind;
use crate::reverse_connection::ExpectedConnections;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

type Connector = Box<dyn Fn(&Address) -> Option<Box<dyn Transport>> + Send + Sync>;

/// The calling side of a daemon or a tool. It keeps its sessions from one call to the next.
pub struct DaemonClient {
    pub(crate) security: Security,
    pub(crate) network: NetworkSettings,
    reply_to: Option<Address>,
    /// The public address of a daemon's port.
    port: Option<watch::Receiver<Address>>,
    pub(crate) expected: ExpectedConnections,
    /// The collector that answered the latest query.
    pub(crate) answered: Mutex<Option<Address>>,
    /// What stands in for TCP, in a benchmark.
    simulated: OnceLock<Connector>,
}

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot connect to {address}: {cause}")]
    Unreachable { address: Box<Address>, cause: io::Error },
    #[error("{address}: {cause}")]
    Failed { address: Box<Address>, cause: SecurityError },
    #[error("COLLECTOR_HOST names no collector to ask")]
    NoCollector,
}

impl DaemonClient {
    pub fn new(security: eyrie_security::SecuritySettings, network: NetworkSettings) -> Self {
        Self::with(security, network, None)
    }

    pub(crate) fn with(
        security: eyrie_security::SecuritySettings,
        network: NetworkSettings,
        reply_to: Option<Address>,
    ) -> Self {
        let (port, expected, answered, simulated) = Default::default();
        Self {
            security: Security::new(security, eyrie_host::now),
            network,
            reply_to,
            port,
            expected,
            answered,
            simulated,
        }
    }

    /// Has hidden daemons connect back to this port.
    pub(crate) fn at(self, port: watch::Receiver<Address>) -> Self {
        Self { port: Some(port), ..self }
    }

    /// Connects and starts a command, whose payload may follow at once. It uses the claim's session if the
    /// daemon knows that, and otherwise authenticates as usual.
    pub async fn dial(
        &self,
        address: &Address,
        command: Command,
        claim: Option<&ClaimId>,
    ) -> Result<Stream, DialError> {
        Ok(self.start(address, command, claim).await?.0)
    }

    /// How many connections it may dial and keep open.
    pub fn most_connections(&self) -> usize {
        if self.simulated.get().is_some() { usize::MAX } else { crate::fd_budget::FD_BUDGET.most_dialled() }
    }

    /// For a benchmark that needs more connections than there are descriptors: from now on `connect` makes them,
    /// unless it gives `None`. Only the first call counts.
    pub fn simulate_network(&self, connect: impl Fn(&Address) -> Option<Box<dyn Transport>> + Send + Sync + 'static) {
        let _ = self.simulated.set(Box::new(connect));
    }

    pub(crate) async fn start(
        &self,
        address: &Address,
        command: Command,
        mut claim: Option<&ClaimId>,
    ) -> Result<(Stream, Peer), DialError> {
        let address = &*self.locate(address).await?;
        // The claim's session, the family's and a remembered one may each turn out to be forgotten.
        for attempts_left in (0..4).rev() {
            let (mut stream, to) = self.connect(address).await?;
            let handshake = Box::pin(self.security.start(&mut stream, &to, command, claim.take()));
            match CpuActivity::Handshakes.watch(handshake).await {
                Ok(peer) => return Ok((stream, peer)),
                Err(SecurityError::UnknownSession) if attempts_left > 0 => {}
                Err(cause) => return Err(failed(address, cause)),
            }
        }
        Err(failed(address, SecurityError::UnknownSession))
    }

    /// Sends a command by UDP, and says so; false if the session has no cipher that works there.
    pub async fn send_datagram(
        &self,
        address: &Address,
        command: Command,
        payload: impl Fn(&mut OutgoingMessage),
    ) -> Result<bool, DialError> {
        let address = &*self.locate(address).await?;
        let unreachable = |cause| DialError::Unreachable { address: address.clone().into(), cause };
        let to = self.target(address, self.sockets(address).await.map_err(unreachable)?[0]);
        let mut packets = self.security.datagrams(&to, command, &payload);
        if matches!(packets, Ok(None)) {
            let (mut stream, to) = self.connect(address).await?;
            let prepared = Box::pin(self.security.prepare(&mut stream, &to, command)).await;
            packets = prepared.and_then(|()| self.security.datagrams(&to, command, &payload));
        }
        let Some(packets) = packets.map_err(|cause| failed(address, cause))? else { return Ok(false) };
        let send = async {
            let socket = UdpSocket::bind(self.source(to.socket)?).await?;
            for packet in packets {
                socket.send_to(&packet, to.socket).await?;
            }
            Ok(true)
        };
        send.await.map_err(unreachable)
    }

    /// Port 0 stands for this host's collector, which takes any free port and writes its address into a file. The
    /// file is read for each connection, since the collector gets another port each time that it starts.
    pub(crate) async fn locate<'a>(&self, address: &'a Address) -> Result<Cow<'a, Address>, DialError> {
        let Some(file) = self.network.collector_address_file.as_ref().filter(|_| address.port() == 0) else {
            return Ok(Cow::Borrowed(address));
        };
        let path = file.clone();
        let read = move || Address::parse(std::fs::read_to_string(path).ok()?.lines().next()?).ok();
        match eyrie_host::spawn_blocking(read).await {
            Ok(Some(found)) => Ok(Cow::Owned(found)),
            _ => {
                let cause = io::Error::other(format!("{} gives no address; is the collector running?", file.display()));
                Err(DialError::Unreachable { address: address.clone().into(), cause })
            }
        }
    }

    /// The request to a shared port leaves with the first message, which must be sent at once.
    pub(crate) async fn connect<'a>(&'a self, address: &'a Address) -> Result<(Stream, DialTarget<'a>), DialError> {
        let way = address.seen_from(self.network.private_name.as_deref());
        let (mut stream, socket, carrier) = if let Some(pipe) = self.simulated.get().and_then(|connect| connect(&way)) {
            let unreachable = |cause| DialError::Unreachable { address: address.clone().into(), cause };
            let socket = self.sockets(&way).await.map_err(unreachable)?[0];
            (Stream::new(pipe, MESSAGE_TIMEOUT), socket, Carrier::Direct)
        } else if way.is_hidden() {
            Box::pin(self.through_brokers(&way)).await?
        } else {
            let (opened, socket) = self.open_port(&way).await?;
            (Stream::new(opened, MESSAGE_TIMEOUT), socket, Carrier::Direct)
        };
        if let Some(sock) = way.sock() {
            stream.send_with_next(&mut asking_for(sock)).map_err(|cause| failed(address, cause))?;
            stream.start_afresh();
        }
        Ok((stream, DialTarget { is_relayed: carrier == Carrier::Broker, ..self.target(address, socket) }))
    }

    /// Connects without any broker, and gets past a shared port.
    pub(crate) async fn open_to(&self, address: &Address) -> Result<(TcpStream, SocketAddr), DialError> {
        let (mut opened, socket) = self.open_port(address).await?;
        if let Some(sock) = address.sock() {
            let asked = timeout(MESSAGE_TIMEOUT, opened.write_all(&asking_for(sock).into_clear_packet())).await;
            let asked = asked.unwrap_or_else(|late| Err(late.into()));
            asked.map_err(|cause| DialError::Unreachable { address: address.clone().into(), cause })?;
        }
        Ok((opened, socket))
    }

    async fn open_port(&self, address: &Address) -> Result<(TcpStream, SocketAddr), DialError> {
        let reach = async {
            let mut reached = Err(io::ErrorKind::AddrNotAvailable.into());
            for socket in self.sockets(address).await? {
                reached = self.open(socket).await.map(|opened| (opened, socket));
                if reached.is_ok() {
                    break;
                }
            }
            reached
        };
        reach.await.map_err(|cause| DialError::Unreachable { address: address.clone().into(), cause })
    }

    /// Where the pool reaches the daemon that this dials for; `None` in a tool.
    pub(crate) fn own_address(&self) -> Option<Address> {
        let port = self.port.as_ref()?.borrow().clone();
        Some(behind(port, self.reply_to.as_ref()?.sock()))
    }

    /// The few worth trying, best first. Never empty.
    pub(crate) async fn sockets(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        let mut sockets = address.sockets();
        if sockets.is_empty() {
            let host = address.host().to_owned();
            let port = address.port();
            let lookup = eyrie_host::spawn_blocking(move || eyrie_host::dns::lookup(&host, port));
            sockets = timeout(CONNECT_TIMEOUT, lookup).await???;
        }
        sockets.retain(|&socket| self.source(socket).is_ok());
        sockets.sort_by_key(|socket| socket.is_ipv4() != self.network.prefer_outbound_ipv4);
        sockets.truncate(4);
        if sockets.is_empty() { Err(no_common_version()) } else { Ok(sockets) }
    }

    async fn open(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let connecting = TcpStream::connect(to, |socket| {
            crate::port::tune(&self.network, &socket2::SockRef::from(socket))?;
            if !self.network.bind_all && !to.ip().is_loopback() {
                socket.bind(self.source(to)?)?;
            }
            Ok(())
        });
        timeout(CONNECT_TIMEOUT, connecting).await?
    }

    fn source(&self, to: SocketAddr) -> io::Result<SocketAddr> {
        self.network.bind_ip(to.ip()).map(|ip| SocketAddr::new(ip, 0)).ok_or_else(no_common_version)
    }

    fn target<'a>(&'a self, address: &'a Address, socket: SocketAddr) -> DialTarget<'a> {
        DialTarget { address, socket, is_relayed: false, reply_to: self.reply_to.as_ref() }
    }
}

pub(crate) fn failed(address: &Address, cause: impl Into<SecurityError>) -> DialError {
    DialError::Failed { address: address.clone().into(), cause: cause.into() }
}

fn asking_for(sock: &str) -> OutgoingMessage {
    let mut message = OutgoingMessage::new(None);
    message.command(Command::SHARED_PORT_CONNECT).string(sock).string("Eyrie").int(-1).int(0);
    message
}

fn no_common_version() -> io::Error {
    io::Error::other("it has no address of an IP version that ENABLE_IPV4 and ENABLE_IPV6 allow")
}
