//! A port's registration with one broker, over which it is asked to connect to those who cannot connect to it.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_wire::ccb::{CcbContact, CcbMessage, MAX_CCB_MESSAGE};
use eyrie_wire::{Address, BadAddress, Command, OutgoingMessage, Stream, WireError};
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::client::{DaemonClient, DialError};
use crate::dispatcher::CommandDispatcher;
use crate::network::{Carrier, MESSAGE_TIMEOUT};
use crate::port_router::PortRouter;
use crate::settings::CommonSettings;

/// The most connections to requesters that may be under way at once.
const MAX_REVERSE_CONNECTS: usize = 1024;
/// Heartbeats that may go unanswered before the connection to the broker counts as dead.
const MAX_UNANSWERED: u8 = 2;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_CCBID_BYTES: usize = 2048;

pub(crate) struct CcbListener {
    daemon: Arc<CommandDispatcher>,
    port: PortRouter,
    settings: watch::Receiver<Arc<CommonSettings>>,
    broker: Address,
    grants: mpsc::Sender<CcbGrant>,
    /// The CCBID of the last registration. With that and its cookie, the broker grants the same one again.
    contact: String,
    reconnect_cookie: String,
}

/// A broker has registered the port, which can now be reached at `contact`.
pub(crate) struct CcbGrant {
    pub(crate) broker: Address,
    pub(crate) contact: String,
}

/// Why a requester did not get its connection. The broker passes the text on to it.
#[derive(Debug, thiserror::Error)]
enum ReverseConnectError {
    #[error("the daemon is connecting to too many requesters already")]
    TooMany,
    #[error("its address is {0}")]
    BadAddress(#[from] BadAddress),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("{address}: {cause}")]
    Write { address: Box<Address>, cause: io::Error },
    #[error("the requester did not take the connection in time")]
    TimedOut,
}

impl CcbListener {
    pub(crate) fn new(
        daemon: Arc<CommandDispatcher>,
        port: PortRouter,
        settings: watch::Receiver<Arc<CommonSettings>>,
        broker: Address,
        grants: mpsc::Sender<CcbGrant>,
    ) -> Self {
        Self { daemon, port, settings, broker, grants, contact: String::new(), reconnect_cookie: String::new() }
    }

    /// Registers, serves the broker's requests, and registers again whenever the connection is lost.
    pub(crate) async fn run(mut self) {
        let mut delay = Duration::ZERO;
        loop {
            let began = Instant::now();
            let Err(why) = self.register_and_serve().await;
            let longest = self.settings.borrow().reachability.max_reconnect_delay.max(FIRST_RETRY_DELAY);
            delay = if began.elapsed() > longest {
                FIRST_RETRY_DELAY
            } else {
                (delay * 2).clamp(FIRST_RETRY_DELAY, longest)
            };
            warn!("the broker in CCB_ADDRESS will be tried again within {} s: {why}", delay.as_secs());
            tokio::time::sleep(jittered(delay, 0.5)).await;
        }
    }

    async fn register_and_serve(&mut self) -> Result<Infallible, DialError> {
        let mut stream = self.daemon.client.dial(&self.broker, Command::CCB_REGISTER, None).await?;
        stream.set_limit(MAX_CCB_MESSAGE);
        self.register(&mut stream).await.map_err(|cause| DialError::failed(&self.broker, cause))?;
        self.serve(stream).await.map_err(|cause| DialError::failed(&self.broker, cause))
    }

    async fn register(&mut self, stream: &mut Stream) -> Result<(), WireError> {
        let registration = CcbMessage {
            ccbid: self.contact.clone(),
            secret: self.reconnect_cookie.clone(),
            name: format!("{} {}", self.daemon.name, self.port.direct()),
            ..CcbMessage::of(Command::CCB_REGISTER)
        };
        stream.send(registration.write(&mut stream.message())).await?;
        let granted = CcbMessage::read(&mut stream.receive().await?)?;
        // A tunnel's contact has more numbers, and is passed on as it is for stock requesters to use.
        let address_and_number = granted.ccbid.split(' ').next().unwrap_or_default().splitn(3, '#').take(2);
        if granted.ccbid.len() > MAX_CCBID_BYTES
            || CcbContact::parse(&Vec::from_iter(address_and_number).join("#")).is_none()
        {
            return Err(WireError::Malformed("no CCBID of the form address#number"));
        }
        info!("registered with the broker {} as {}", self.broker, granted.ccbid);
        self.contact = granted.ccbid;
        self.reconnect_cookie = granted.secret;
        // Nobody is listening only when the daemon is stopping.
        let _ = self.grants.send(CcbGrant { broker: self.broker.clone(), contact: self.contact.clone() }).await;
        Ok(())
    }

    /// Connects to each requester that the broker names, reports how that went, and sends heartbeats in between.
    async fn serve(&mut self, mut stream: Stream) -> Result<Infallible, WireError> {
        let mut connects = JoinSet::new();
        let mut unanswered = 0;
        let mut quiet_since = Instant::now();
        loop {
            let heartbeat = self.settings.borrow_and_update().reachability.heartbeat_interval;
            let next_heartbeat = quiet_since + jittered(heartbeat.unwrap_or_default(), 0.9);
            let message = tokio::select! {
                Some(Ok(report)) = connects.join_next() => report,
                readable = stream.readable() => {
                    readable?;
                    let request = CcbMessage::read(&mut stream.receive().await?)?;
                    unanswered = 0;
                    quiet_since = Instant::now();
                    if request.command != Some(Command::CCB_REQUEST) {
                        continue;
                    }
                    if connects.len() < MAX_REVERSE_CONNECTS {
                        connects.spawn(self.daemon.scope(self.answer(request)));
                        continue;
                    }
                    report(request, Err(ReverseConnectError::TooMany))
                }
                () = tokio::time::sleep_until(next_heartbeat), if heartbeat.is_some() => {
                    if unanswered == MAX_UNANSWERED {
                        return Err(WireError::TimedOut(heartbeat.unwrap_or_default().as_secs()));
                    }
                    unanswered += 1;
                    quiet_since = Instant::now();
                    CcbMessage::of(Command::ALIVE)
                }
                Ok(()) = self.settings.changed() => continue,
            };
            stream.send(message.write(&mut stream.message())).await?;
        }
    }

    /// Connects to one requester, and gives the report for the broker.
    fn answer(&self, request: CcbMessage) -> impl Future<Output = CcbMessage> + use<> {
        let client = self.daemon.client.clone();
        let port = self.port.clone();
        let carrier = self.carrier_to(&request.address);
        async move {
            let connect = reverse_connect(&client, &port, &request, carrier);
            let outcome =
                tokio::time::timeout(MESSAGE_TIMEOUT, connect).await.unwrap_or(Err(ReverseConnectError::TimedOut));
            report(request, outcome.inspect_err(|why| warn!("cannot connect back to a broker's requester: {why}")))
        }
    }

    /// A broker that relays gives its own address in place of the requester's.
    fn carrier_to(&self, requester: &str) -> Carrier {
        let granted = self.contact.split(' ').filter_map(|contact| Address::parse(contact.split('#').next()?).ok());
        let mut brokers = granted.chain([self.broker.clone()]);
        match Address::parse(requester) {
            Ok(requester) if !brokers.any(|broker| is_same_daemon(&broker, &requester)) => Carrier::Direct,
            _ => Carrier::Broker,
        }
    }
}

/// Connects to the requester, shows its connect id, and then serves the connection as if the port had accepted it.
async fn reverse_connect(
    client: &DaemonClient,
    port: &PortRouter,
    request: &CcbMessage,
    carrier: Carrier,
) -> Result<(), ReverseConnectError> {
    let address = Address::parse(&request.address)?;
    let address = address.seen_from(client.network.private_name.as_deref());
    let mut socket = client.open_socket(&address).await?;
    let mut message = OutgoingMessage::new(None);
    let hello = CcbMessage { command: None, ..request.clone() };
    hello.write(message.command(Command::CCB_REVERSE_CONNECT));
    let written = socket.write_all(&message.into_clear_packet()).await;
    written.map_err(|cause| ReverseConnectError::Write { address: Box::new(Address::clone(&address)), cause })?;
    port.serve(socket, carrier);
    Ok(())
}

fn report(request: CcbMessage, outcome: Result<(), ReverseConnectError>) -> CcbMessage {
    let outcome = CcbMessage::outcome(outcome.map_err(|why| why.to_string()));
    CcbMessage { request: request.request, secret: request.secret, ..outcome }
}

/// Other daemons may share a broker's port, each under a name of its own.
fn is_same_daemon(broker: &Address, other: &Address) -> bool {
    let is_same_port = (broker.host(), broker.port()) == (other.host(), other.port())
        || broker.sockets().iter().any(|socket| other.sockets().contains(socket));
    is_same_port && other.sock().is_none_or(|sock| Some(sock) == broker.sock())
}

/// A random time from the share `least` of `time` to all of it, so that hosts that started together drift apart.
fn jittered(time: Duration, least: f64) -> Duration {
    time.mul_f64(least + fastrand::f64() * (1.0 - least))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_daemon_that_shares_the_brokers_port_is_not_the_broker() {
        let broker = Address::parse("<10.0.0.1:9618?sock=collector>").unwrap();
        for (requester, expected) in [
            ("<10.0.0.1:9618?noUDP&sock=collector>", true),
            ("<10.0.0.1:9618>", true),
            ("<10.0.0.1:9618?sock=schedd_1>", false),
            ("<10.0.0.2:9618?sock=collector>", false),
        ] {
            assert_eq!(is_same_daemon(&broker, &Address::parse(requester).unwrap()), expected, "{requester}");
        }
    }
}
