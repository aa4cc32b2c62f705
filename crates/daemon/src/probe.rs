//! Finding out whether a daemon that has hung up is still there.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use eyrie_host::HostLocal;
use eyrie_wire::ccb::CcbContact;
use eyrie_wire::{Address, Command, Stream, WireError};
use parking_lot::RwLock;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::{Daemon, DialError};

/// How many probes may be on the network at once.
static TURNS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(64));
/// How long one may take to connect.
const DEADLINE: Duration = Duration::from_secs(10);
/// A shared port that has not hung up by now has passed the connection on.
const SILENCE: Duration = Duration::from_secs(2);
const MAX_BROKERS: usize = 4;
/// How a stock broker and an Eyrie one say that they have no such target.
const UNLISTED: [&str; 2] =
    ["no daemon is currently registered with that id", "no daemon is connected with the CCB id"];

static LOCAL_BROKERS: HostLocal<RwLock<Vec<Weak<dyn LocalBroker>>>> = HostLocal::new(RwLock::default);

/// A broker in this process, which knows more than it could say over the wire.
pub trait LocalBroker: Send + Sync {
    /// `None` if the contact names another broker.
    fn presence(&self, contact: &CcbContact) -> Option<BrokerPresence>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BrokerPresence {
    Connected,
    /// The target has lately closed its connection in good order.
    HungUp,
    /// It lost its connection in some other way, or has yet to come back since the broker started.
    Missing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeResult {
    /// Its host refuses connections to its port, or it has hung up on a broker of this process.
    Gone,
    /// Its shared port hung up, as it also does when the daemon is too busy.
    TurnedAway,
    /// Its brokers do not have it, which is also so for a while after a restart or a reset.
    Unlisted,
    /// It is there, or the network hides the answer.
    Nothing,
}

impl Daemon {
    /// Lets the probes of every daemon in this process consult the broker, for as long as it lives.
    pub fn add_local_broker(broker: &Arc<impl LocalBroker + 'static>) {
        let mut brokers = LOCAL_BROKERS.write();
        brokers.retain(|broker| broker.strong_count() > 0);
        brokers.push(Arc::<_>::downgrade(broker) as _);
    }

    /// The peer wrote `address`, so nothing is dialled but `from`, where its connection came from, the brokers of
    /// this process, and those at `trusted_brokers`.
    pub async fn probe(&self, address: &Address, from: IpAddr, trusted_brokers: &[SocketAddr]) -> ProbeResult {
        if address.is_hidden() {
            return self.probe_hidden(address, trusted_brokers).await;
        }
        let Some(socket) = address.sockets().into_iter().find(|socket| socket.ip() == from) else {
            return ProbeResult::Nothing;
        };
        let _turn = TURNS.acquire().await;
        match timeout(DEADLINE, Box::pin(self.client.open_to(&Address::of(socket, &[])))).await {
            Ok(Ok((opened, _))) => knock(Stream::new(opened, DEADLINE), address).await,
            Ok(Err(DialError::Unreachable { cause, .. })) if cause.kind() == ErrorKind::ConnectionRefused => {
                ProbeResult::Gone
            }
            _ => ProbeResult::Nothing,
        }
    }

    async fn probe_hidden(&self, address: &Address, trusted: &[SocketAddr]) -> ProbeResult {
        let mut has_hung_up = false;
        let mut is_unlisted = false;
        let mut is_in_doubt = false;
        for contact in address.contacts().into_iter().take(MAX_BROKERS) {
            let presence = LOCAL_BROKERS.read().iter().find_map(|broker| broker.upgrade()?.presence(&contact));
            let sockets = contact.broker.sockets();
            let may_ask = match presence {
                // Without a shared port, the target is the daemon itself.
                Some(BrokerPresence::Connected) if address.sock().is_none() => return ProbeResult::Nothing,
                Some(BrokerPresence::Connected) => true,
                Some(BrokerPresence::HungUp | BrokerPresence::Missing) => false,
                None => sockets.iter().any(|socket| trusted.contains(socket)),
            };
            if !may_ask {
                has_hung_up |= presence == Some(BrokerPresence::HungUp);
                is_unlisted |= presence == Some(BrokerPresence::Missing);
                is_in_doubt |= presence.is_none();
                continue;
            }
            let allowed: Vec<_> =
                sockets.into_iter().filter(|one| presence.is_some() || trusted.contains(one)).collect();
            let Some((&first, others)) = allowed.split_first() else { continue };
            let kept = ["sock", "alias"].into_iter().filter_map(|key| Some((key, contact.broker.param(key)?)));
            let broker = kept.fold(Address::of(first, others), |broker, (key, value)| broker.with(key, value));
            let way = address.clone().with("CCBID", CcbContact { broker, id: contact.id }.to_string());
            let _turn = TURNS.acquire().await;
            match timeout(DEADLINE, Box::pin(self.client.through_brokers(&way))).await {
                Ok(Ok((stream, ..))) => return knock(stream, address).await,
                Ok(Err(DialError::Unreachable { cause, .. }))
                    if UNLISTED.iter().any(|words| cause.to_string().contains(words)) =>
                {
                    is_unlisted = true;
                }
                _ => is_in_doubt = true,
            }
        }
        match (has_hung_up, is_unlisted && !is_in_doubt) {
            (true, _) => ProbeResult::Gone,
            (false, true) => ProbeResult::Unlisted,
            (false, false) => ProbeResult::Nothing,
        }
    }
}

/// Asks a port that has answered for the daemon behind it. A shared port says nothing, but hangs up if there is none.
async fn knock(mut port: Stream, address: &Address) -> ProbeResult {
    let is_name =
        |sock: &&str| sock.len() <= 100 && sock.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
    let Some(sock) = address.sock().filter(is_name) else { return ProbeResult::Nothing };
    let asking = async {
        port.send(port.message().command(Command::SHARED_PORT_CONNECT).string(sock).string("Eyrie").int(-1).int(0))
            .await?;
        port.readable().await
    };
    match timeout(SILENCE, Box::pin(asking)).await {
        Ok(Err(WireError::Closed)) => ProbeResult::TurnedAway,
        _ => ProbeResult::Nothing,
    }
}
