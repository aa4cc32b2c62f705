//! Connections that a daemon behind a firewall makes to this process, because a broker asked it to.

use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_host::hash::SipHashMap;
use eyrie_wire::ccb::{CcbMessage, random_cookie};
use eyrie_wire::{Stream, WireError};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tracing::debug;

/// Who waits for a connection, by connect id. Clones share the table.
#[derive(Clone, Default)]
pub(crate) struct ExpectedConnections(Arc<Mutex<SipHashMap<String, ConnectionWaiter>>>);

type ConnectionWaiter = oneshot::Sender<(Stream, SocketAddr)>;

/// A connection that is expected, for as long as this lives.
pub struct ReverseConnection {
    connect_id: String,
    arrival: oneshot::Receiver<(Stream, SocketAddr)>,
    expected: ExpectedConnections,
}

impl ExpectedConnections {
    pub(crate) fn add(&self) -> Result<ReverseConnection, WireError> {
        let connect_id = format!("{:016x}{:016x}", random_cookie()?, random_cookie()?);
        let (waiter, arrival) = oneshot::channel();
        self.0.lock().insert(connect_id.clone(), waiter);
        Ok(ReverseConnection { connect_id, arrival, expected: self.clone() })
    }

    /// Hands a connection to whoever waits for the connect id in its `CCB_REVERSE_CONNECT` message.
    pub(crate) fn deliver(&self, hello: &CcbMessage, mut stream: Stream, from: SocketAddr) {
        stream.reset_protection();
        let waiter = self.0.lock().remove(&hello.secret);
        if waiter.is_none_or(|waiter| waiter.send((stream, from)).is_err()) {
            debug!(peer = %from, "a reversed connection came that nobody is waiting for");
        }
    }
}

impl ReverseConnection {
    /// The secret by which the connection proves that it is the expected one.
    pub fn connect_id(&self) -> &str {
        &self.connect_id
    }

    /// The connection, on which the other daemon now waits for a command, and where it comes from. It is safe to cancel.
    pub async fn arrival(&mut self) -> (Stream, SocketAddr) {
        match (&mut self.arrival).await {
            Ok(arrival) => arrival,
            Err(_) => std::future::pending().await,
        }
    }
}

impl Drop for ReverseConnection {
    fn drop(&mut self) {
        self.expected.0.lock().remove(&self.connect_id);
    }
}
