//! Reaches a daemon that is behind a firewall, through one of the brokers (CCB servers) that its address names.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::time::Duration;

use eyrie_host::net::{TcpListener, TcpStream};
use eyrie_security::Peer;
use eyrie_wire::ccb::{CcbContact, CcbMessage, MAX_CCB_MESSAGE};
use eyrie_wire::{Address, Command, MAX_MESSAGE, Stream, Version, WireError};
use tokio::task::JoinSet;

use super::{DaemonClient, DialError, PortConnection};
use crate::network::{Carrier, DaemonAddress, MESSAGE_TIMEOUT};
use crate::reverse_connection::ExpectedConnections;
use crate::staggered::StaggeredAttempts;

/// How long one broker, or one method of connecting, is tried alone.
const HEAD_START: Duration = Duration::from_secs(2);
const MAX_BROKERS: usize = 8;
/// The most connections to a tool's listener that may have yet to show a connect id.
const MAX_UNIDENTIFIED: usize = 64;
/// How a stock broker and an Eyrie one say that they have no such target. The protocol has no code for it.
const NOT_REGISTERED: [&str; 2] =
    ["no daemon is currently registered with that id", "no daemon is connected with the CCB id"];

#[derive(Clone, Copy)]
enum CcbMethod {
    /// The daemon connects to us.
    Reversed,
    /// The daemon connects to the broker, which carries the bytes.
    Relayed,
}

/// Why no broker could connect us.
#[derive(Debug, thiserror::Error)]
pub(super) enum CcbConnectError {
    #[error("its CCBID is malformed, or is a tunnel, which Eyrie cannot use")]
    NoUsableContact,
    /// The failure of the broker that was tried first.
    #[error("its broker {}:{}: {cause}", .broker.host(), .broker.port())]
    Broker { broker: Box<Address>, cause: CcbRequestError },
}

/// Why one broker could not connect us.
#[derive(Debug, thiserror::Error)]
pub(super) enum CcbRequestError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("it answered: {0}")]
    Refused(String),
    #[error("both ends are hidden, and only a broker of HTCondor 25.12 or later can relay")]
    TooOld,
    #[error("the daemon did not connect back within {} s; check that it can reach this host", MESSAGE_TIMEOUT.as_secs())]
    TimedOut,
}

type BrokerDial<'a> = Pin<Box<dyn Future<Output = Result<(Stream, Peer), DialError>> + Send + 'a>>;

impl DaemonClient {
    pub(super) async fn connect_by_ccb(&self, address: &Address) -> Result<PortConnection, CcbConnectError> {
        let mut contacts = address.ccb_contacts();
        fastrand::shuffle(&mut contacts);
        contacts.truncate(MAX_BROKERS);
        let mut attempts = Vec::new();
        for &method in self.ccb_methods() {
            attempts.extend(contacts.iter().map(|contact| self.try_broker(address, contact, method)));
        }
        let connected = StaggeredAttempts::new(HEAD_START).run(attempts).await;
        let (_, mut connection) = connected.map_err(|why| why.unwrap_or(CcbConnectError::NoUsableContact))?;
        connection.stream.set_limit(MAX_MESSAGE);
        Ok(connection)
    }

    /// A daemon can seldom connect back to one that is behind a firewall itself.
    fn ccb_methods(&self) -> &'static [CcbMethod] {
        if !self.network.may_relay {
            &[CcbMethod::Reversed]
        } else if self.public_address().is_some_and(|own| own.is_behind_ccb()) {
            &[CcbMethod::Relayed, CcbMethod::Reversed]
        } else {
            &[CcbMethod::Reversed, CcbMethod::Relayed]
        }
    }

    async fn try_broker(
        &self,
        target: &Address,
        contact: &CcbContact,
        method: CcbMethod,
    ) -> Result<PortConnection, CcbConnectError> {
        let connect = async {
            match method {
                CcbMethod::Reversed => self.request_reversal(target, contact).await,
                CcbMethod::Relayed => self.request_relay(contact).await,
            }
        };
        let connected = tokio::time::timeout(MESSAGE_TIMEOUT, connect).await.unwrap_or(Err(CcbRequestError::TimedOut));
        connected.map_err(|cause| CcbConnectError::Broker { broker: contact.broker.clone().into(), cause })
    }

    async fn request_reversal(
        &self,
        target: &Address,
        contact: &CcbContact,
    ) -> Result<PortConnection, CcbRequestError> {
        let mut expected = self.expected_connections.add()?;
        let mut listening = JoinSet::new();
        let return_address = match self.public_address() {
            Some(own) => own.without("CCBID"),
            None => {
                let (listener, address) = self.listen_for(target).await.map_err(WireError::from)?;
                listening.spawn(accept_reverse_connections(listener, self.expected_connections.clone()));
                address
            }
        };
        let (mut broker, _) = self.dial_broker(contact).await?;
        broker.send(ccb_request(contact, &return_address, expected.connect_id()).write(&mut broker.message())).await?;
        let direct = |(stream, socket)| PortConnection { stream, socket, carrier: Carrier::Direct };
        // The connection and the broker's answer may come in either order.
        let mut arrival = pin!(expected.arrival());
        tokio::select! {
            biased;
            arrived = &mut arrival => return Ok(direct(arrived)),
            answer = broker.receive() => check_granted(CcbMessage::read(&mut answer?)?)?,
        }
        Ok(direct(arrival.await))
    }

    async fn request_relay(&self, contact: &CcbContact) -> Result<PortConnection, CcbRequestError> {
        let (mut broker, peer) = self.dial_broker(contact).await?;
        if peer.version() < Version::RELAYS {
            return Err(CcbRequestError::TooOld);
        }
        let expected = self.expected_connections.add()?;
        let return_address = self.public_address().unwrap_or_else(|| self.network.address(0));
        let request = CcbMessage { wants_relay: true, ..ccb_request(contact, &return_address, expected.connect_id()) };
        broker.send(request.write(&mut broker.message())).await?;
        check_granted(CcbMessage::read(&mut broker.receive().await?)?)?;
        if receive_hello(&mut broker).await?.secret != expected.connect_id() {
            return Err(WireError::Malformed("another request's connect id").into());
        }
        broker.reset_protection();
        Ok(PortConnection { stream: broker, socket: peer.socket(), carrier: Carrier::Broker })
    }

    /// The future is boxed because dialling leads here again. It goes no deeper: a broker is never dialled through another.
    fn dial_broker<'a>(&'a self, contact: &'a CcbContact) -> BrokerDial<'a> {
        Box::pin(async move {
            let broker = contact.broker.clone().without("CCBID");
            let (mut stream, peer) = self.start_command(&broker, Command::CCB_REQUEST, None).await?;
            stream.set_limit(MAX_CCB_MESSAGE);
            Ok((stream, peer))
        })
    }

    /// A tool has no port, so it opens one of an IP version that the target has too.
    async fn listen_for(&self, target: &Address) -> io::Result<(TcpListener, Address)> {
        let own_ips = &self.network.ips;
        let theirs = target.sockets();
        let common = own_ips.iter().find(|ip| theirs.iter().any(|socket| socket.is_ipv4() == ip.is_ipv4()));
        let ip = *common.unwrap_or(&own_ips[0]);
        let listener = TcpListener::bind(SocketAddr::new(self.network.bind_ip(ip).unwrap_or(ip), 0)).await?;
        if let TcpListener::Real(listener) = &listener {
            self.network.set_tcp_options(listener)?;
        }
        let address = Address::of(SocketAddr::new(ip, listener.local_addr()?.port()), &[]);
        Ok((listener, address))
    }

    fn public_address(&self) -> Option<Address> {
        self.own_address.as_ref().map(DaemonAddress::public)
    }
}

impl CcbConnectError {
    /// Whether the broker answered that the daemon is not registered there.
    pub(super) fn is_not_registered(&self) -> bool {
        let Self::Broker { cause: CcbRequestError::Refused(answer), .. } = self else { return false };
        NOT_REGISTERED.iter().any(|words| answer.contains(words))
    }
}

fn ccb_request(contact: &CcbContact, return_address: &Address, connect_id: &str) -> CcbMessage {
    CcbMessage {
        ccbid: contact.id.to_string(),
        address: return_address.to_string(),
        secret: connect_id.into(),
        name: "Eyrie".into(),
        ..CcbMessage::default()
    }
}

fn check_granted(answer: CcbMessage) -> Result<(), CcbRequestError> {
    if answer.result == Some(true) { Ok(()) } else { Err(CcbRequestError::Refused(answer.error)) }
}

/// Receives the message with which the target begins a reversed or relayed connection.
async fn receive_hello(stream: &mut Stream) -> Result<CcbMessage, WireError> {
    let mut message = stream.receive().await?;
    match message.command()? {
        Command::CCB_REVERSE_CONNECT => CcbMessage::read(&mut message),
        _ => Err(WireError::Malformed("another command where a reversed connection should start")),
    }
}

/// Serves a tool's listener, which takes nothing but reversed connections.
async fn accept_reverse_connections(listener: TcpListener, expected: ExpectedConnections) {
    let mut unidentified = JoinSet::new();
    while let Ok((socket, from)) = listener.accept().await {
        while unidentified.try_join_next().is_some() {}
        if unidentified.len() >= MAX_UNIDENTIFIED {
            unidentified.shutdown().await;
        }
        unidentified.spawn(identify(socket, from, expected.clone()));
    }
}

async fn identify(socket: TcpStream, from: SocketAddr, expected: ExpectedConnections) -> Result<(), WireError> {
    let mut stream = Stream::new(socket, MESSAGE_TIMEOUT);
    stream.set_limit(MAX_CCB_MESSAGE);
    let hello = receive_hello(&mut stream).await?;
    expected.deliver(&hello, stream, from);
    Ok(())
}
