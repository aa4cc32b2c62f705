//! Carrying a connection between two daemons of which neither can dial the other. HTCondor calls it streaming.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use eyrie_wire::ccb::CcbMessage;
use eyrie_wire::{Command, Stream, WireError};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tracing::debug;

use crate::Broker;
use crate::refusal::{CcbRefusal, while_waiting};
use crate::request_queue::RequestQueue;
use crate::stats::{BrokerCounter, BrokerGauge};

const CHUNK: usize = 32 << 10;
/// How long one end may carry on after the other has finished.
const LINGER: Duration = Duration::from_secs(60);

/// A target that has connected to the broker for a requester.
pub(crate) struct PendingRelay {
    permit: RelayPermit,
    target: Stream,
    /// What the target would have said, had it reached the requester itself.
    hello: Box<CcbMessage>,
}

/// Counts one relay against the limits for as long as it lives.
struct RelayPermit {
    broker: Arc<Broker>,
    stage: BrokerGauge,
}

impl Broker {
    /// Has the target connect to the broker, and waits until it does.
    pub(crate) async fn await_target(
        self: &Arc<Self>,
        queue: Arc<RequestQueue>,
        message: &CcbMessage,
        requester: &mut Stream,
    ) -> Result<PendingRelay, CcbRefusal> {
        self.stats.add(BrokerCounter::RelayRequests, 1);
        let limits = self.settings().relay.ok_or(CcbRefusal::NoRelay)?;
        let (handshakes, relays) = self.stats.rise_for_handshake();
        let permit = RelayPermit { broker: self.clone(), stage: BrokerGauge::Handshakes };
        if handshakes + relays > limits.sessions {
            return Err(CcbRefusal::Limit("CCB_SERVER_MAX_STREAMING_SESSIONS"));
        }
        if handshakes > limits.handshakes {
            return Err(CcbRefusal::Limit("CCB_SERVER_MAX_STREAMING_HANDSHAKES"));
        }
        // The broker makes a connect id of its own, since the requester's might be guessable, or be that of another
        // request.
        let mut callback = self.daemon.expect_reverse_connection()?;
        let address = self.address().to_string();
        let mut pending = queue.push(address.clone(), callback.connect_id(), message.name.clone())?;
        let hello = CcbMessage {
            address,
            secret: message.secret.clone(),
            request: pending.number().to_string(),
            ..CcbMessage::default()
        };
        let arrival = async {
            let mut arrival = pin!(callback.arrival());
            tokio::select! {
                biased;
                arrived = &mut arrival => return Ok(arrived),
                report = pending.report() => report?,
            }
            Ok(arrival.await)
        };
        let (target, _) = while_waiting(requester, limits.handshake_timeout, arrival).await?;
        Ok(PendingRelay { permit, target, hello: Box::new(hello) })
    }
}

impl PendingRelay {
    /// Carries bytes both ways until both ends have finished. The ends authenticate each other and encrypt, so the
    /// broker cannot read what it carries.
    pub(crate) async fn relay(self, mut requester: Stream) {
        let Self { mut permit, target, hello } = self;
        let stats = &permit.broker.stats;
        if let Err(why) = Box::pin(introduce(&mut requester, hello)).await {
            return debug!("a requester left as its relay began: {why}");
        }
        stats.begin_relay();
        permit.stage = BrokerGauge::Relays;

        let (requester, from_requester) = requester.into_transport();
        let (target, from_target) = target.into_transport();
        let (requester_in, requester_out) = tokio::io::split(requester);
        let (target_in, target_out) = tokio::io::split(target);
        let count = |bytes| stats.add(BrokerCounter::RelayBytes, bytes);
        let mut there = pin!(pump(from_requester, requester_in, target_out, count));
        let mut back = pin!(pump(from_target, target_in, requester_out, count));
        let (first, rest) = tokio::select! {
            ended = &mut there => (ended, back),
            ended = &mut back => (ended, there),
        };
        if let Err(why) = first.and(tokio::time::timeout(LINGER, rest).await.map_err(io::Error::from).flatten()) {
            debug!("a relay broke: {why}");
            stats.add(BrokerCounter::RelaysFailed, 1);
        }
    }
}

/// Tells the requester that it is relayed, and greets it as the target would have.
async fn introduce(requester: &mut Stream, hello: Box<CcbMessage>) -> Result<(), WireError> {
    let mut answer = requester.message();
    let mut greeting = requester.message();
    CcbMessage { is_relayed: true, ..CcbMessage::outcome(Ok(())) }.write(&mut answer);
    hello.write(greeting.command(Command::CCB_REVERSE_CONNECT));
    requester.send_all(&mut [answer, greeting]).await
}

/// Copies one direction until it ends, and passes the end on. `chunk` is what had been read already. While nothing
/// flows it holds no buffer.
async fn pump(
    mut chunk: Vec<u8>,
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    count: impl Fn(usize),
) -> io::Result<()> {
    let copied = async {
        loop {
            to.write_all(&std::mem::take(&mut chunk)).await?;
            let read = poll_fn(|context| {
                let mut space = [MaybeUninit::uninit(); CHUNK];
                let mut buffer = ReadBuf::uninit(&mut space);
                Pin::new(&mut from).poll_read(context, &mut buffer).map_ok(|()| buffer.filled().to_vec())
            });
            chunk = read.await?;
            match chunk.len() {
                0 => return Ok(()),
                bytes => count(bytes),
            }
        }
    };
    let copied = copied.await;
    // It fails only if that end has gone as well.
    let _ = to.shutdown().await;
    copied
}

impl Drop for RelayPermit {
    fn drop(&mut self) {
        self.broker.stats.fall(self.stage);
    }
}
