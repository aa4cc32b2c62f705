//! A hidden port's link to one broker, over which it is asked to connect to requesters.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_wire::ccb::{CcbContact, CcbMessage, MAX_NOTE};
use eyrie_wire::{Address, Command, OutgoingMessage, Stream, WireError};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::client::failed;
use crate::connection::{Carrier, MESSAGE_TIMEOUT};
use crate::{Daemon, DialError};

/// The most connections to requesters that may be under way at once.
const MAX_CALLS: usize = 1024;
/// Heartbeats that may go unanswered before the link counts as dead.
const MAX_UNANSWERED: u8 = 2;
const FIRST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct CcbListener {
    daemon: Arc<Daemon>,
    broker: Address,
    /// Takes the broker and each contact that it grants.
    news: mpsc::Sender<(Address, String)>,
    /// With these the broker gives the same number again.
    contact: String,
    cookie: String,
}

impl CcbListener {
    pub(crate) fn new(daemon: Arc<Daemon>, broker: Address, news: mpsc::Sender<(Address, String)>) -> Self {
        Self { daemon, broker, news, contact: String::new(), cookie: String::new() }
    }

    pub(crate) async fn keep(mut self) {
        let mut pause = Duration::ZERO;
        loop {
            let began = Instant::now();
            let Err(why) = self.register_and_serve().await;
            let longest = self.daemon.general().reach.reconnect.max(FIRST_PAUSE);
            pause = if began.elapsed() > longest { FIRST_PAUSE } else { (pause * 2).clamp(FIRST_PAUSE, longest) };
            warn!("the broker in CCB_ADDRESS will be tried again within {} s: {why}", pause.as_secs());
            tokio::time::sleep(jittered(pause, 0.5)).await;
        }
    }

    async fn register_and_serve(&mut self) -> Result<Infallible, DialError> {
        let mut link = self.daemon.dial(&self.broker, Command::CCB_REGISTER, None).await?;
        link.set_limit(MAX_NOTE);
        self.register(&mut link).await.map_err(|cause| failed(&self.broker, cause))?;
        self.serve(link).await.map_err(|cause| failed(&self.broker, cause))
    }

    async fn register(&mut self, link: &mut Stream) -> Result<(), WireError> {
        let name = format!("{} {}", self.daemon.entry(), self.daemon.entrance.direct());
        let ccbid = self.contact.clone();
        let secret = self.cookie.clone();
        link.send(
            CcbMessage { ccbid, secret, name, ..CcbMessage::of(Command::CCB_REGISTER) }.write(&mut link.message()),
        )
        .await?;
        let granted = CcbMessage::read(&mut link.receive().await?)?;
        // A tunnel's contact has more numbers, and is passed on as it is for stock requesters to use.
        let entry = granted.ccbid.split(' ').next().unwrap_or_default().splitn(3, '#').take(2);
        if granted.ccbid.len() > 2048 || CcbContact::parse(&Vec::from_iter(entry).join("#")).is_none() {
            return Err(WireError::Malformed("no CCBID of the form address#number"));
        }
        info!("registered with the broker {} as {}", self.broker, granted.ccbid);
        (self.contact, self.cookie) = (granted.ccbid, granted.secret);
        // Nobody is listening only when the daemon is stopping.
        let _ = self.news.send((self.broker.clone(), self.contact.clone())).await;
        Ok(())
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

    async fn serve(&self, mut link: Stream) -> Result<Infallible, WireError> {
        let mut calls = JoinSet::new();
        let mut unanswered = 0;
        let mut quiet_since = Instant::now();
        let mut reconfigured = self.daemon.monitor.reconfigurations();
        loop {
            let heartbeat = self.daemon.general().reach.heartbeat;
            let beat = quiet_since + jittered(heartbeat.unwrap_or_default(), 0.9);
            let note = tokio::select! {
                Some(Ok(report)) = calls.join_next() => report,
                readable = link.readable() => {
                    readable?;
                    let note = CcbMessage::read(&mut link.receive().await?)?;
                    (unanswered, quiet_since) = (0, Instant::now());
                    if note.command != Some(Command::CCB_REQUEST) {
                        continue;
                    }
                    if calls.len() < MAX_CALLS {
                        let carrier = self.carrier_to(&note.address);
                        calls.spawn(self.daemon.scope(answer(self.daemon.clone(), note, carrier)));
                        continue;
                    }
                    report(note, Err("the daemon is connecting to too many requesters already".into()))
                }
                () = tokio::time::sleep_until(beat), if heartbeat.is_some() => {
                    if unanswered == MAX_UNANSWERED {
                        return Err(WireError::TimedOut(heartbeat.unwrap_or_default().as_secs()));
                    }
                    (unanswered, quiet_since) = (unanswered + 1, Instant::now());
                    CcbMessage::of(Command::ALIVE)
                }
                _ = reconfigured.changed() => continue,
            };
            link.send(note.write(&mut link.message())).await?;
        }
    }
}

/// Other daemons may share a broker's port, each under a name of its own.
fn is_same_daemon(broker: &Address, other: &Address) -> bool {
    let is_same_port = (broker.host(), broker.port()) == (other.host(), other.port())
        || broker.sockets().iter().any(|socket| other.sockets().contains(socket));
    is_same_port && other.sock().is_none_or(|sock| Some(sock) == broker.sock())
}

async fn answer(daemon: Arc<Daemon>, request: CcbMessage, carrier: Carrier) -> CcbMessage {
    let outcome = tokio::time::timeout(MESSAGE_TIMEOUT, call(&daemon, &request, carrier)).await;
    let outcome = outcome.unwrap_or_else(|_| Err("the requester did not take the connection in time".into()));
    report(request, outcome.inspect_err(|why| warn!("cannot connect back to a broker's requester: {why}")))
}

async fn call(daemon: &Daemon, request: &CcbMessage, carrier: Carrier) -> Result<(), String> {
    let address = Address::parse(&request.address).map_err(|why| format!("its address is {why}"))?;
    let address = address.seen_from(daemon.client.network.private_name.as_deref());
    let (mut socket, _) = daemon.client.open_to(&address).await.map_err(|why| why.to_string())?;
    let mut message = OutgoingMessage::new(None);
    let hello = CcbMessage { command: None, ..request.clone() };
    hello.write(message.command(Command::CCB_REVERSE_CONNECT));
    socket.write_all(&message.into_clear_packet()).await.map_err(|why| format!("{address}: {why}"))?;
    daemon.entrance.admit(socket, carrier);
    Ok(())
}

fn report(request: CcbMessage, outcome: Result<(), String>) -> CcbMessage {
    CcbMessage { request: request.request, secret: request.secret, ..CcbMessage::outcome(outcome) }
}

/// From `least` of the time to all of it, so that hosts that started together drift apart.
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
