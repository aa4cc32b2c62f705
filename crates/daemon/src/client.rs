//! Connects to other daemons, and starts commands there.

mod ccb_client;
mod join_check;
mod probe;
mod query;

use std::borrow::Cow;
use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use eyrie_host::net::{TcpStream, UdpSocket};
use eyrie_meter::CpuActivity;
use eyrie_security::{ClaimId, DialTarget, Peer, Security, SecurityError, SecuritySettings};
use eyrie_wire::{Address, Command, OutgoingMessage, Stream, Transport};
pub use join_check::{JoinCheck, JoinStep};
use parking_lot::Mutex;
pub(crate) use probe::add_local_broker;
pub use probe::{BrokerPresence, LocalBroker, ProbeResult};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::fd_budget::FD_BUDGET;
use crate::network::{Carrier, DaemonAddress, MESSAGE_TIMEOUT, NetworkSettings};
use crate::reverse_connection::ExpectedConnections;
use crate::shared_port::write_connect_request;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most IP addresses of one daemon that are tried.
const MAX_SOCKETS: usize = 4;
/// The claim's session, the family's and a remembered one may each turn out to be forgotten, before a new one is made.
const MAX_FORGOTTEN_SESSIONS: usize = 3;

type BenchmarkConnector = Box<dyn Fn(&Address) -> Option<Box<dyn Transport>> + Send + Sync>;

/// The calling side of a daemon or a tool. It keeps its security sessions from one call to the next.
pub struct DaemonClient {
    pub(crate) security: Security,
    pub(crate) network: NetworkSettings,
    /// The address of the daemon that this dials for. A tool has none.
    own_address: Option<DaemonAddress>,
    pub(crate) expected_connections: ExpectedConnections,
    /// The collector that answered the latest query.
    last_collector: Mutex<Option<Address>>,
    benchmark_connector: OnceLock<BenchmarkConnector>,
}

/// Why a command could not be started, or a query got no answer.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot connect to {address}: {cause}")]
    Unreachable { address: Box<Address>, cause: io::Error },
    #[error("{address}: {cause}")]
    Failed { address: Box<Address>, cause: SecurityError },
    #[error("COLLECTOR_HOST names no collector to ask")]
    NoCollector,
}

/// A connection to a daemon's port, on which nothing has been said yet.
struct PortConnection {
    stream: Stream,
    /// The other end of the socket, which is the broker's if that carries the connection.
    socket: SocketAddr,
    carrier: Carrier,
}

impl DaemonClient {
    /// A tool's client.
    pub fn new(security: SecuritySettings, network: NetworkSettings) -> Self {
        Self {
            security: Security::new(security, eyrie_host::now),
            network,
            own_address: None,
            expected_connections: ExpectedConnections::default(),
            last_collector: Mutex::default(),
            benchmark_connector: OnceLock::new(),
        }
    }

    /// A daemon's client, which asks daemons behind firewalls to connect back to that daemon's port.
    pub(crate) fn of_daemon(security: SecuritySettings, network: NetworkSettings, address: DaemonAddress) -> Self {
        Self { own_address: Some(address), ..Self::new(security, network) }
    }

    /// Connects and starts a command, whose payload may follow at once. It uses the claim's session if the
    /// daemon knows that, and otherwise authenticates as usual.
    pub async fn dial(
        &self,
        address: &Address,
        command: Command,
        claim: Option<&ClaimId>,
    ) -> Result<Stream, DialError> {
        let (stream, _) = self.start_command(address, command, claim).await?;
        Ok(stream)
    }

    /// Sends a command by UDP. The result is false, and nothing is sent, if the session has no cipher that works there.
    pub async fn send_datagram(
        &self,
        address: &Address,
        command: Command,
        payload: impl Fn(&mut OutgoingMessage),
    ) -> Result<bool, DialError> {
        let address = &*self.locate(address).await?;
        let unreachable = |cause| DialError::unreachable(address, cause);
        let to = self.target(address, self.resolve(address).await.map_err(unreachable)?[0]);
        let mut packets = self.security.datagrams(&to, command, &payload);
        if matches!(packets, Ok(None)) {
            // A session can be made only over TCP.
            let (mut stream, to) = self.connect(address).await?;
            let prepared = Box::pin(self.security.prepare(&mut stream, &to, command)).await;
            packets = prepared.and_then(|()| self.security.datagrams(&to, command, &payload));
        }
        let Some(packets) = packets.map_err(|cause| DialError::failed(address, cause))? else { return Ok(false) };
        let send = async {
            let socket = UdpSocket::bind(self.source_for(to.socket)?).await?;
            for packet in packets {
                socket.send_to(&packet, to.socket).await?;
            }
            Ok(true)
        };
        send.await.map_err(unreachable)
    }

    /// How many connections it may dial and keep open.
    pub fn max_connections(&self) -> usize {
        if self.benchmark_connector.get().is_some() { usize::MAX } else { FD_BUDGET.max_outgoing() }
    }

    /// This is for a benchmark that needs more connections than there are descriptors. From now on `connect` makes them,
    /// unless it gives `None`.
    pub fn set_benchmark_connector(
        &self,
        connect: impl Fn(&Address) -> Option<Box<dyn Transport>> + Send + Sync + 'static,
    ) {
        // Only the first call counts.
        let _ = self.benchmark_connector.set(Box::new(connect));
    }

    async fn start_command(
        &self,
        address: &Address,
        command: Command,
        mut claim: Option<&ClaimId>,
    ) -> Result<(Stream, Peer), DialError> {
        let address = &*self.locate(address).await?;
        let mut forgotten_sessions = 0;
        loop {
            let (mut stream, to) = self.connect(address).await?;
            let handshake = Box::pin(self.security.start(&mut stream, &to, command, claim.take()));
            match CpuActivity::Handshakes.watch(handshake).await {
                Ok(peer) => return Ok((stream, peer)),
                Err(SecurityError::UnknownSession) if forgotten_sessions < MAX_FORGOTTEN_SESSIONS => {
                    forgotten_sessions += 1
                }
                Err(cause) => return Err(DialError::failed(address, cause)),
            }
        }
    }

    /// Port 0 of this host stands for its collector, which takes any free port and writes its address into a file. The
    /// file is read for each connection, since the collector gets another port each time that it starts.
    async fn locate<'a>(&self, address: &'a Address) -> Result<Cow<'a, Address>, DialError> {
        let (Some(file), 0) = (&self.network.collector_address_file, address.port()) else {
            return Ok(Cow::Borrowed(address));
        };
        let path = file.clone();
        let network = self.network.clone();
        let wanted = address.clone();
        let read = move || Address::parse(std::fs::read_to_string(path).ok()?.lines().next()?).ok();
        match eyrie_host::spawn_blocking(move || network.is_local(&wanted).then(read)).await {
            Ok(None) => Ok(Cow::Borrowed(address)),
            Ok(Some(Some(found))) => Ok(Cow::Owned(found)),
            _ => {
                let cause = io::Error::other(format!("{} gives no address; is the collector running?", file.display()));
                Err(DialError::unreachable(address, cause))
            }
        }
    }

    /// Connects to a daemon, through a broker if need be. The request to a shared port leaves with the first message,
    /// which must therefore be sent at once.
    async fn connect<'a>(&'a self, address: &'a Address) -> Result<(Stream, DialTarget<'a>), DialError> {
        let route = address.seen_from(self.network.private_name.as_deref());
        let direct = |stream, socket| PortConnection { stream, socket, carrier: Carrier::Direct };
        let PortConnection { mut stream, socket, carrier } =
            if let Some(pipe) = self.benchmark_connector.get().and_then(|connect| connect(&route)) {
                let sockets = self.resolve(&route).await.map_err(|cause| DialError::unreachable(address, cause))?;
                direct(Stream::new(pipe, MESSAGE_TIMEOUT), sockets[0])
            } else if route.is_behind_ccb() {
                let connected = Box::pin(self.connect_by_ccb(&route)).await;
                connected.map_err(|why| DialError::unreachable(&route, io::Error::other(why.to_string())))?
            } else {
                let (opened, socket) = self.open_port(&route).await?;
                direct(Stream::new(opened, MESSAGE_TIMEOUT), socket)
            };
        if let Some(sock) = route.sock() {
            let mut request = OutgoingMessage::new(None);
            write_connect_request(&mut request, sock);
            stream.send_with_next(&mut request).map_err(|cause| DialError::failed(address, cause))?;
            stream.reset_protection();
        }
        Ok((stream, DialTarget { is_relayed: carrier == Carrier::Broker, ..self.target(address, socket) }))
    }

    /// Connects without any broker, and gets past a shared port.
    pub(crate) async fn open_socket(&self, address: &Address) -> Result<TcpStream, DialError> {
        let (mut opened, _) = self.open_port(address).await?;
        if let Some(sock) = address.sock() {
            let mut request = OutgoingMessage::new(None);
            write_connect_request(&mut request, sock);
            let written = timeout(MESSAGE_TIMEOUT, opened.write_all(&request.into_clear_packet())).await;
            written.unwrap_or_else(|late| Err(late.into())).map_err(|cause| DialError::unreachable(address, cause))?;
        }
        Ok(opened)
    }

    /// Connects to the first of the port's IP addresses that answers. The error is the last one's.
    async fn open_port(&self, address: &Address) -> Result<(TcpStream, SocketAddr), DialError> {
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for socket in self.resolve(address).await.map_err(|cause| DialError::unreachable(address, cause))? {
            match self.open_tcp(socket).await {
                Ok(opened) => return Ok((opened, socket)),
                Err(cause) => failure = cause,
            }
        }
        Err(DialError::unreachable(address, failure))
    }

    async fn open_tcp(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let connecting = TcpStream::connect(to, |socket| {
            self.network.set_tcp_options(socket)?;
            if !self.network.binds_all_interfaces && !to.ip().is_loopback() {
                socket.bind(self.source_for(to)?)?;
            }
            Ok(())
        });
        timeout(CONNECT_TIMEOUT, connecting).await?
    }

    /// The few IP addresses and ports that are worth trying, best first. The list is never empty.
    async fn resolve(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        let mut sockets = address.sockets();
        if sockets.is_empty() {
            let host = address.host().to_owned();
            let port = address.port();
            let lookup = eyrie_host::spawn_blocking(move || eyrie_host::dns::lookup(&host, port));
            sockets = timeout(CONNECT_TIMEOUT, lookup).await???;
        }
        sockets.retain(|&socket| self.source_for(socket).is_ok());
        sockets.sort_by_key(|socket| socket.is_ipv4() != self.network.prefers_outbound_ipv4);
        sockets.truncate(MAX_SOCKETS);
        if sockets.is_empty() { Err(no_common_ip_version()) } else { Ok(sockets) }
    }

    /// Where to bind a socket that is to reach `to`.
    fn source_for(&self, to: SocketAddr) -> io::Result<SocketAddr> {
        self.network.bind_ip(to.ip()).map(|ip| SocketAddr::new(ip, 0)).ok_or_else(no_common_ip_version)
    }

    fn target<'a>(&'a self, address: &'a Address, socket: SocketAddr) -> DialTarget<'a> {
        DialTarget { address, socket, is_relayed: false, reply_to: self.own_address.as_ref().map(|own| &own.direct) }
    }
}

impl DialError {
    pub(crate) fn failed(address: &Address, cause: impl Into<SecurityError>) -> Self {
        Self::Failed { address: address.clone().into(), cause: cause.into() }
    }

    fn unreachable(address: &Address, cause: io::Error) -> Self {
        Self::Unreachable { address: address.clone().into(), cause }
    }
}

fn no_common_ip_version() -> io::Error {
    io::Error::other("it has no address of an IP version that ENABLE_IPV4 and ENABLE_IPV6 allow")
}
