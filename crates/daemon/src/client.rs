//! Dialling other daemons.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use eyrie_classad::{Ad, Secrets, peek_line};
use eyrie_security::{ClaimId, Security, SecurityError, Target};
use eyrie_wire::{Address, Command, Message, Outgoing, Stream, WireError};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::Network;
use crate::connection::PATIENCE;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The answer to a query is one message, however large the pool.
const MAX_ANSWER: usize = 8 << 30;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);

/// The calling side of a daemon or a tool. It keeps its sessions from one call to the next.
pub struct Client {
    pub(crate) security: Security,
    network: Network,
    reply_to: Option<Address>,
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

impl Client {
    pub fn new(security: eyrie_security::Settings, network: Network) -> Self {
        Self::with(security, network, None)
    }

    pub(crate) fn with(security: eyrie_security::Settings, network: Network, reply_to: Option<Address>) -> Self {
        Self { security: Security::new(security, crate::now), network, reply_to }
    }

    /// Connects and starts a command, whose payload may follow at once. It uses the claim's session if the
    /// daemon knows that, and otherwise authenticates as usual.
    pub async fn dial(
        &self,
        address: &Address,
        command: Command,
        mut claim: Option<&ClaimId>,
    ) -> Result<Stream, DialError> {
        // The claim's session, the family's and a remembered one may each turn out to be forgotten.
        for attempts_left in (0..4).rev() {
            let (mut stream, to) = self.connect(address).await?;
            match Box::pin(self.security.start(&mut stream, &to, command, claim.take())).await {
                Ok(_) => return Ok(stream),
                Err(SecurityError::UnknownSession) if attempts_left > 0 => {}
                Err(cause) => return Err(failed(address, cause)),
            }
        }
        Err(failed(address, SecurityError::UnknownSession))
    }

    /// The ads that the first collector to answer gives. The error is the first collector's.
    pub async fn query(
        &self,
        collectors: &[Address],
        command: Command,
        query: &Ad,
    ) -> Result<Vec<(Ad, Secrets)>, DialError> {
        let mut first_error = None;
        for address in collectors {
            let answer = async {
                let stream = self.dial(address, command, None).await?;
                ask(stream, query).await.map_err(|cause| failed(address, cause))
            };
            match answer.await {
                Ok(ads) => return Ok(ads),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or(DialError::NoCollector))
    }

    /// Sends a command by UDP, and says so; false if the session has no cipher that works there.
    pub async fn send_datagram(
        &self,
        address: &Address,
        command: Command,
        payload: impl Fn(&mut Outgoing),
    ) -> Result<bool, DialError> {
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

    async fn connect<'a>(&'a self, address: &'a Address) -> Result<(Stream, Target<'a>), DialError> {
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
        let (opened, socket) =
            reach.await.map_err(|cause| DialError::Unreachable { address: address.clone().into(), cause })?;
        let mut stream = Stream::new(opened, PATIENCE);
        if let Some(sock) = address.sock() {
            let mut hello = stream.message();
            hello.command(Command::SHARED_PORT_CONNECT).string(sock).string("Eyrie").int(-1).int(0);
            stream.send(&mut hello).await.map_err(|cause| failed(address, cause))?;
            stream.start_afresh();
        }
        Ok((stream, self.target(address, socket)))
    }

    /// The few worth trying, best first. Never empty.
    async fn sockets(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        let mut sockets = address.sockets();
        if sockets.is_empty() {
            sockets.extend(timeout(CONNECT_TIMEOUT, tokio::net::lookup_host((address.host(), address.port()))).await??);
        }
        sockets.retain(|&socket| self.source(socket).is_ok());
        sockets.sort_by_key(|socket| socket.is_ipv4() != self.network.prefer_outbound_ipv4);
        sockets.truncate(4);
        if sockets.is_empty() { Err(no_common_version()) } else { Ok(sockets) }
    }

    async fn open(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        crate::port::tune(&self.network, &socket2::SockRef::from(&socket))?;
        if !self.network.bind_all && !to.ip().is_loopback() {
            socket.bind(self.source(to)?)?;
        }
        timeout(CONNECT_TIMEOUT, socket.connect(to)).await?
    }

    fn source(&self, to: SocketAddr) -> io::Result<SocketAddr> {
        self.network.bind_ip(to.ip()).map(|ip| SocketAddr::new(ip, 0)).ok_or_else(no_common_version)
    }

    fn target<'a>(&'a self, address: &'a Address, socket: SocketAddr) -> Target<'a> {
        Target { address, socket, reply_to: self.reply_to.as_ref() }
    }
}

pub(crate) fn failed(address: &Address, cause: impl Into<SecurityError>) -> DialError {
    DialError::Failed { address: address.clone().into(), cause: cause.into() }
}

fn no_common_version() -> io::Error {
    io::Error::other("it has no address of an IP version that ENABLE_IPV4 and ENABLE_IPV6 allow")
}

async fn ask(mut stream: Stream, query: &Ad) -> Result<Vec<(Ad, Secrets)>, WireError> {
    stream.send(stream.message().ad(query)).await?;
    stream.set_limit(MAX_ANSWER);
    stream.set_timeout(ANSWER_TIMEOUT);
    let answer = stream.receive().await?;
    tokio::task::spawn_blocking(|| read_answer(answer)).await.map_err(io::Error::other)?
}

fn read_answer(mut answer: Message) -> Result<Vec<(Ad, Secrets)>, WireError> {
    let mut ads: Vec<(Ad, Secrets)> = Vec::new();
    let mut latest_from = std::collections::HashMap::new();
    while answer.int()? != 0 {
        let lines = answer.ad_lines()?;
        let address = peek_line(&lines, "MyAddress").map(String::from);
        let sibling = latest_from.get(&address).map(|&at: &usize| &ads[at].0);
        match Ad::from_lines(&lines, sibling.as_slice()) {
            Ok(ad) => {
                latest_from.insert(address, ads.len());
                ads.push(ad);
            }
            Err(why) => tracing::warn!("an ad in a collector's answer was skipped: {why}"),
        }
    }
    Ok(ads)
}
