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
use crate::request::{CcbRefusal, while_waiting};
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

/// One of the relays that the limits allow.
struct RelayPermit {
    broker: Arc<Broker>,
    stage: BrokerGauge,
}

impl Broker {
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
        // A connect id of our own: the requester's might be guessable, or be that of another request.
        let mut callback = self.daemon.expect_callback()?;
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
    /// The two ends then authenticate each other and encrypt, so the broker cannot read what it carries.
    pub(crate) async fn relay(self, mut requester: Stream) {
        let Self { mut permit, target, hello } = self;
        let stats = &permit.broker.stats;
        if let Err(why) = Box::pin(introduce(&mut requester, hello)).await {
            return debug!("a requester left as its relay began: {why}");
        }
        stats.begin_relay();
        permit.stage = BrokerGauge::Relays;

        let [(one, from_one), (two, from_two)] = [requester, target].map(Stream::into_transport);
        let (read_one, write_one) = tokio::io::split(one);
        let (read_two, write_two) = tokio::io::split(two);
        let count = |bytes| stats.add(BrokerCounter::RelayBytes, bytes);
        let mut there = pin!(pump(from_one, read_one, write_two, count));
        let mut back = pin!(pump(from_two, read_two, write_one, count));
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

async fn introduce(requester: &mut Stream, hello: Box<CcbMessage>) -> Result<(), WireError> {
    let mut answer = requester.message();
    let mut greeting = requester.message();
    CcbMessage { is_relayed: true, ..CcbMessage::outcome(Ok(())) }.write(&mut answer);
    hello.write(greeting.command(Command::CCB_REVERSE_CONNECT));
    requester.send_all(&mut [answer, greeting]).await
}

/// Copies one direction to its end, which it passes on. While nothing flows it holds no buffer.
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
