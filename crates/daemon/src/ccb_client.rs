//! Reaching a daemon that cannot be dialled, through one of its brokers.

use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::time::Duration;

use eyrie_host::net::{TcpListener, TcpStream};
use eyrie_security::Peer;
use eyrie_wire::ccb::{CcbContact, CcbMessage, MAX_NOTE};
use eyrie_wire::{Address, Command, MAX_MESSAGE, Stream, Version, WireError};
use tokio::task::JoinSet;

use crate::connection::{Carrier, MESSAGE_TIMEOUT};
use crate::reverse_connection::ExpectedConnections;
use crate::staggered::StaggeredAttempts;
use crate::{DaemonClient, DialError};

/// How long one broker, or one manner of connecting, is tried alone.
const HEAD_START: Duration = Duration::from_secs(2);
const MAX_BROKERS: usize = 8;
/// The most connections to a tool's listener that may have yet to say who they are.
const MAX_STRANGERS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum CcbMethod {
    /// The daemon connects to us.
    Reversed,
    /// The daemon connects to the broker, which carries the bytes.
    Relayed,
}

#[derive(Debug, thiserror::Error)]
enum BrokerError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("it answered: {0}")]
    Refused(String),
    #[error("both ends are hidden, and only a broker of HTCondor 25.12 or later can relay")]
    TooOld,
    #[error("the daemon did not connect back within {} s; check that it can reach this host", MESSAGE_TIMEOUT.as_secs())]
    NoCallback,
}

type Dialling<'a> = Pin<Box<dyn Future<Output = Result<(Stream, Peer), DialError>> + Send + 'a>>;

impl DaemonClient {
    /// A connection to the port of a hidden daemon, where that connection comes from, and who carries it.
    pub(crate) async fn through_brokers(&self, address: &Address) -> Result<(Stream, SocketAddr, Carrier), DialError> {
        let mut contacts = address.contacts();
        fastrand::shuffle(&mut contacts);
        contacts.truncate(MAX_BROKERS);
        let is_hidden = self.own_address().is_some_and(|own| own.is_hidden());
        let manners: &[_] = match (self.network.may_relay, is_hidden) {
            (false, _) => &[CcbMethod::Reversed],
            (true, false) => &[CcbMethod::Reversed, CcbMethod::Relayed],
            (true, true) => &[CcbMethod::Relayed, CcbMethod::Reversed],
        };
        let mut attempts = Vec::new();
        for &manner in manners {
            attempts.extend(contacts.iter().map(|contact| self.attempt(address, contact, manner)));
        }
        let (_, (mut stream, socket, carrier)) =
            StaggeredAttempts::new(HEAD_START).run(attempts).await.map_err(|why| {
                let why =
                    why.unwrap_or_else(|| "its CCBID is malformed, or is a tunnel, which Eyrie cannot use".into());
                DialError::Unreachable { address: address.clone().into(), cause: std::io::Error::other(why) }
            })?;
        stream.set_limit(MAX_MESSAGE);
        Ok((stream, socket, carrier))
    }

    async fn attempt(
        &self,
        to: &Address,
        contact: &CcbContact,
        manner: CcbMethod,
    ) -> Result<(Stream, SocketAddr, Carrier), String> {
        let connected = async {
            let ((stream, socket), carrier) = match manner {
                CcbMethod::Reversed => (self.reversed(to, contact).await?, Carrier::Direct),
                CcbMethod::Relayed => (self.relayed(contact).await?, Carrier::Broker),
            };
            Ok((stream, socket, carrier))
        };
        let connected = tokio::time::timeout(MESSAGE_TIMEOUT, connected).await.unwrap_or(Err(BrokerError::NoCallback));
        connected.map_err(|why| format!("its broker {}:{}: {why}", contact.broker.host(), contact.broker.port()))
    }

    async fn reversed(&self, to: &Address, contact: &CcbContact) -> Result<(Stream, SocketAddr), BrokerError> {
        let mut callback = self.expected.add()?;
        let mut listening = JoinSet::new();
        let here = match self.own_address() {
            Some(own) => own.without("CCBID"),
            None => {
                let (listener, here) = self.listen_for(to).await.map_err(WireError::from)?;
                listening.spawn(take_callbacks(listener, self.expected.clone()));
                here
            }
        };
        let (mut broker, _) = self.dial_broker(contact).await?;
        broker.send(request(contact, &here, callback.connect_id()).write(&mut broker.message())).await?;
        let mut arrival = pin!(callback.arrival());
        tokio::select! {
            biased;
            arrived = &mut arrival => return Ok(arrived),
            answer = broker.receive() => granted(CcbMessage::read(&mut answer?)?)?,
        }
        Ok(arrival.await)
    }

    async fn relayed(&self, contact: &CcbContact) -> Result<(Stream, SocketAddr), BrokerError> {
        let (mut broker, peer) = self.dial_broker(contact).await?;
        if peer.version() < Version::RELAYS {
            return Err(BrokerError::TooOld);
        }
        let callback = self.expected.add()?;
        let here = self.own_address().unwrap_or_else(|| self.network.address(0));
        let request = CcbMessage { wants_relay: true, ..request(contact, &here, callback.connect_id()) };
        broker.send(request.write(&mut broker.message())).await?;
        granted(CcbMessage::read(&mut broker.receive().await?)?)?;
        if hello(&mut broker).await?.secret != callback.connect_id() {
            return Err(WireError::Malformed("another request's connect id").into());
        }
        broker.start_afresh();
        Ok((broker, peer.socket()))
    }

    /// Boxed, since dialling a hidden daemon leads here. A broker is never dialled through another.
    fn dial_broker<'a>(&'a self, contact: &'a CcbContact) -> Dialling<'a> {
        Box::pin(async move {
            let (mut stream, peer) =
                self.start(&contact.broker.clone().without("CCBID"), Command::CCB_REQUEST, None).await?;
            stream.set_limit(MAX_NOTE);
            Ok((stream, peer))
        })
    }

    /// A tool has no port, so it opens one of an IP version that the daemon has too.
    async fn listen_for(&self, daemon: &Address) -> std::io::Result<(TcpListener, Address)> {
        let ips = &self.network.ips;
        let theirs = daemon.sockets();
        let shared = ips.iter().find(|ip| theirs.iter().any(|socket| socket.is_ipv4() == ip.is_ipv4()));
        let ip = *shared.unwrap_or(&ips[0]);
        let listener = TcpListener::bind(SocketAddr::new(self.network.bind_ip(ip).unwrap_or(ip), 0)).await?;
        if let TcpListener::Real(listener) = &listener {
            crate::port::tune(&self.network, &socket2::SockRef::from(listener))?;
        }
        let here = Address::of(SocketAddr::new(ip, listener.local_addr()?.port()), &[]);
        Ok((listener, here))
    }
}

fn request(contact: &CcbContact, here: &Address, connect_id: &str) -> CcbMessage {
    let ccbid = contact.id.to_string();
    let address = here.to_string();
    CcbMessage { ccbid, address, secret: connect_id.into(), name: "Eyrie".into(), ..CcbMessage::default() }
}

fn granted(answer: CcbMessage) -> Result<(), BrokerError> {
    if answer.result == Some(true) { Ok(()) } else { Err(BrokerError::Refused(answer.error)) }
}

async fn hello(stream: &mut Stream) -> Result<CcbMessage, WireError> {
    let mut message = stream.receive().await?;
    match message.command()? {
        Command::CCB_REVERSE_CONNECT => CcbMessage::read(&mut message),
        _ => Err(WireError::Malformed("another command where a reversed connection should start")),
    }
}

async fn take_callbacks(listener: TcpListener, expected: ExpectedConnections) {
    async fn greet(socket: TcpStream, from: SocketAddr, expected: ExpectedConnections) -> Result<(), WireError> {
        let mut stream = Stream::new(socket, MESSAGE_TIMEOUT);
        stream.set_limit(MAX_NOTE);
        let hello = hello(&mut stream).await?;
        expected.deliver(&hello, stream, from);
        Ok(())
    }
    let mut strangers = JoinSet::new();
    while let Ok((socket, from)) = listener.accept().await {
        while strangers.try_join_next().is_some() {}
        if strangers.len() >= MAX_STRANGERS {
            strangers.shutdown().await;
        }
        strangers.spawn(greet(socket, from, expected.clone()));
    }
}
