//! Finds out whether a daemon that has hung up is still there.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Weak;
use std::time::Duration;

use eyrie_host::HostLocal;
use eyrie_wire::ccb::CcbContact;
use eyrie_wire::{Address, Stream, WireError};
use parking_lot::RwLock;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{DaemonClient, DialError};
use crate::shared_port::{is_sock_name, write_connect_request};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A shared port that has not hung up after this long has passed the connection on.
const HANG_UP_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BROKERS: usize = 4;
const MAX_SOCK_BYTES: usize = 100;

/// Bounds how many probes are on the network at once.
static PROBE_PERMITS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(64));
static LOCAL_BROKERS: HostLocal<RwLock<Vec<Weak<dyn LocalBroker>>>> = HostLocal::new(RwLock::default);

/// A broker in this process, which knows more than it could say over the wire.
pub trait LocalBroker: Send + Sync {
    /// The result is `None` if the contact names another broker.
    fn presence(&self, contact: &CcbContact) -> Option<BrokerPresence>;
}

/// What a broker knows of one of its targets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BrokerPresence {
    Connected,
    /// The target has lately closed its connection in good order.
    HungUp,
    /// The target lost its connection in some other way, or has yet to come back since the broker started.
    Missing,
}

/// What a probe has found out about a daemon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeResult {
    /// Its host refuses connections to its port, or it has hung up on a broker of this process.
    Gone,
    /// Its shared port hung up, as that also does when the daemon is too busy.
    TurnedAway,
    /// Its brokers do not have it, which is also so for a while after a restart or a reset.
    NotRegistered,
    /// It is there, or the network hides the answer.
    Inconclusive,
}

/// What one broker says about a daemon.
enum BrokerFinding {
    /// The daemon's port has been reached, so that no other broker needs to be asked.
    Reached(ProbeResult),
    HungUp,
    NotRegistered,
    /// The broker could not be asked, or gave no clear answer.
    Unknown,
    /// The contact has no IP address that may be dialled.
    Unusable,
}

pub(crate) fn add_local_broker(broker: Weak<dyn LocalBroker>) {
    let mut brokers = LOCAL_BROKERS.write();
    brokers.retain(|broker| broker.strong_count() > 0);
    brokers.push(broker);
}

impl DaemonClient {
    /// The peer wrote `address`, so nothing is dialled but `from`, where its connection came from, the brokers of
    /// this process, and those at `trusted_brokers`.
    pub(crate) async fn probe(&self, address: &Address, from: IpAddr, trusted_brokers: &[SocketAddr]) -> ProbeResult {
        if address.is_behind_ccb() {
            return self.probe_through_brokers(address, trusted_brokers).await;
        }
        let Some(socket) = address.sockets().into_iter().find(|socket| socket.ip() == from) else {
            return ProbeResult::Inconclusive;
        };
        let _permit = PROBE_PERMITS.acquire().await;
        match timeout(CONNECT_TIMEOUT, Box::pin(self.open_socket(&Address::of(socket, &[])))).await {
            Ok(Ok(opened)) => probe_shared_port(Stream::new(opened, CONNECT_TIMEOUT), address).await,
            Ok(Err(DialError::Unreachable { cause, .. })) if cause.kind() == ErrorKind::ConnectionRefused => {
                ProbeResult::Gone
            }
            _ => ProbeResult::Inconclusive,
        }
    }

    async fn probe_through_brokers(&self, address: &Address, trusted: &[SocketAddr]) -> ProbeResult {
        let mut has_hung_up = false;
        let mut is_unlisted = false;
        let mut is_in_doubt = false;
        for contact in address.ccb_contacts().into_iter().take(MAX_BROKERS) {
            match self.ask_broker(address, contact, trusted).await {
                BrokerFinding::Reached(result) => return result,
                BrokerFinding::HungUp => has_hung_up = true,
                BrokerFinding::NotRegistered => is_unlisted = true,
                BrokerFinding::Unknown => is_in_doubt = true,
                BrokerFinding::Unusable => {}
            }
        }
        if has_hung_up {
            ProbeResult::Gone
        } else if is_unlisted && !is_in_doubt {
            ProbeResult::NotRegistered
        } else {
            ProbeResult::Inconclusive
        }
    }

    async fn ask_broker(&self, address: &Address, contact: CcbContact, trusted: &[SocketAddr]) -> BrokerFinding {
        let presence = LOCAL_BROKERS.read().iter().find_map(|broker| broker.upgrade()?.presence(&contact));
        let mut sockets = contact.broker.sockets();
        match presence {
            // Without a shared port, the broker's target is the daemon itself.
            Some(BrokerPresence::Connected) if address.sock().is_none() => {
                return BrokerFinding::Reached(ProbeResult::Inconclusive);
            }
            Some(BrokerPresence::Connected) => {}
            Some(BrokerPresence::HungUp) => return BrokerFinding::HungUp,
            Some(BrokerPresence::Missing) => return BrokerFinding::NotRegistered,
            None => {
                sockets.retain(|socket| trusted.contains(socket));
                if sockets.is_empty() {
                    return BrokerFinding::Unknown;
                }
            }
        }
        let Some((&first, others)) = sockets.split_first() else { return BrokerFinding::Unusable };
        let mut broker = Address::of(first, others);
        for key in ["sock", "alias"] {
            if let Some(value) = contact.broker.param(key) {
                broker = broker.with(key, value);
            }
        }
        let route = address.clone().with("CCBID", CcbContact { broker, id: contact.id }.to_string());
        let _permit = PROBE_PERMITS.acquire().await;
        let port = match timeout(CONNECT_TIMEOUT, Box::pin(self.connect_by_ccb(&route))).await {
            Ok(Ok(connection)) => connection.stream,
            Ok(Err(why)) if why.is_not_registered() => return BrokerFinding::NotRegistered,
            _ => return BrokerFinding::Unknown,
        };
        BrokerFinding::Reached(probe_shared_port(port, address).await)
    }
}

/// Asks a port that has answered for the daemon behind it. A shared port says nothing, but hangs up if there is none.
async fn probe_shared_port(mut port: Stream, address: &Address) -> ProbeResult {
    let Some(sock) = address.sock().filter(|sock| sock.len() <= MAX_SOCK_BYTES && is_sock_name(sock)) else {
        return ProbeResult::Inconclusive;
    };
    let ask = async {
        let mut request = port.message();
        write_connect_request(&mut request, sock);
        port.send(&mut request).await?;
        port.readable().await
    };
    match timeout(HANG_UP_TIMEOUT, Box::pin(ask)).await {
        Ok(Err(WireError::Closed)) => ProbeResult::TurnedAway,
        _ => ProbeResult::Inconclusive,
    }
}
