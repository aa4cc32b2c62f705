//! Connections that a hidden daemon makes to this one because a broker asked it to.

use std::net::SocketAddr;
use std::sync::Arc;

use eyrie_host::hash::SipHashMap;
use eyrie_security::AccessLevel;
use eyrie_wire::ccb::{CcbMessage, unguessable};
use eyrie_wire::{Command, Stream, WireError};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tracing::debug;

use crate::{AfterCommand, CommandRequest, Daemon};

type Arrival = (Stream, SocketAddr);

/// By connect id.
#[derive(Clone, Default)]
pub(crate) struct ExpectedConnections(Arc<Mutex<SipHashMap<String, oneshot::Sender<Arrival>>>>);

/// A connection that is expected, for as long as this lives.
pub struct ReverseConnection {
    connect_id: String,
    arrival: oneshot::Receiver<Arrival>,
    expected: ExpectedConnections,
}

impl Daemon {
    /// Whoever connects to this daemon and shows the callback's connect id is handed over, once.
    pub fn expect_callback(&self) -> Result<ReverseConnection, WireError> {
        self.client.expected.add()
    }

    pub(crate) fn take_callbacks(&self) {
        let expected = self.client.expected.clone();
        self.route(&[Command::CCB_REVERSE_CONNECT], &[AccessLevel::Allow], move |mut request: CommandRequest| {
            let expected = expected.clone();
            async move {
                let hello = CcbMessage::read(&mut request.receive().await?)?;
                let from = request.peer().socket();
                expected.deliver(&hello, request.into_stream()?, from);
                Ok(AfterCommand::Close)
            }
        });
    }
}

impl ExpectedConnections {
    pub(crate) fn add(&self) -> Result<ReverseConnection, WireError> {
        let connect_id = format!("{:016x}{:016x}", unguessable()?, unguessable()?);
        let (sender, arrival) = oneshot::channel();
        self.0.lock().insert(connect_id.clone(), sender);
        Ok(ReverseConnection { connect_id, arrival, expected: self.clone() })
    }

    pub(crate) fn deliver(&self, hello: &CcbMessage, mut stream: Stream, from: SocketAddr) {
        stream.start_afresh();
        let waiter = self.0.lock().remove(&hello.secret);
        if waiter.is_none_or(|waiter| waiter.send((stream, from)).is_err()) {
            debug!(peer = %from, "a reversed connection came that nobody is waiting for");
        }
    }
}

impl ReverseConnection {
    /// A secret.
    pub fn connect_id(&self) -> &str {
        &self.connect_id
    }

    /// The connection, on which the hidden daemon now waits for a command. Safe to cancel.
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
