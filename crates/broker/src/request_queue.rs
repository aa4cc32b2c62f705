//! The requests that wait for one target. Requesters never touch its connection, so none can hold up another.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_wire::Command;
use eyrie_wire::ccb::CcbMessage;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

/// The most requests that wait for one target.
const MAX_REQUESTS: usize = 4096;

#[derive(Default)]
pub(crate) struct RequestQueue {
    state: Mutex<RequestQueueState>,
    changed: Notify,
}

#[derive(Default)]
struct RequestQueueState {
    requests: BTreeMap<u64, Box<QueuedRequest>>,
    /// The number of the latest request that was queued.
    latest: u64,
    /// The number of the latest that was sent to the target.
    sent: u64,
    is_closed: bool,
}

struct QueuedRequest {
    message: CcbMessage,
    report: oneshot::Sender<Result<(), TargetFailure>>,
}

/// A requester's hold on its request, which is withdrawn when this is dropped.
pub(crate) struct PendingRequest {
    queue: Arc<RequestQueue>,
    number: u64,
    report: oneshot::Receiver<Result<(), TargetFailure>>,
}

/// Why the target did not connect.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TargetFailure {
    #[error("the daemon has {MAX_REQUESTS} requests waiting already")]
    Busy,
    #[error("the daemon lost its connection to the broker")]
    Gone,
    #[error("the daemon could not connect: {0}")]
    Failed(String),
}

/// What the target's task should do next.
pub(crate) enum TargetStep {
    Send(Box<CcbMessage>),
    Wait,
    HangUp,
}

impl RequestQueue {
    /// Queues a request that the target connect to `address`, and show `secret` there.
    pub(crate) fn push(
        self: Arc<Self>,
        address: String,
        secret: &str,
        name: String,
    ) -> Result<PendingRequest, TargetFailure> {
        let mut state = self.state.lock();
        if state.is_closed {
            return Err(TargetFailure::Gone);
        }
        if state.requests.len() >= MAX_REQUESTS {
            return Err(TargetFailure::Busy);
        }
        state.latest += 1;
        let number = state.latest;
        let (sender, report) = oneshot::channel();
        let request = number.to_string();
        let secret = secret.into();
        let message = CcbMessage { address, secret, name, request, ..CcbMessage::of(Command::CCB_REQUEST) };
        state.requests.insert(number, Box::new(QueuedRequest { message, report: sender }));
        drop(state);
        self.wake();
        Ok(PendingRequest { queue: self, number, report })
    }

    pub(crate) fn next(&self) -> TargetStep {
        let mut state = self.state.lock();
        let unsent =
            state.requests.range(state.sent + 1..).next().map(|(&number, queued)| (number, queued.message.clone()));
        match unsent {
            _ if state.is_closed => TargetStep::HangUp,
            Some((number, message)) => {
                state.sent = number;
                TargetStep::Send(Box::new(message))
            }
            None => TargetStep::Wait,
        }
    }

    /// Passes the target's report on, if its requester is still there.
    pub(crate) fn pass_report(&self, report: CcbMessage) {
        let Ok(number) = report.request.parse() else { return };
        let mut state = self.state.lock();
        // A report may be about a request of the same number on an earlier connection.
        if state.requests.get(&number).is_some_and(|queued| queued.message.secret == report.secret)
            && let Some(queued) = state.requests.remove(&number)
        {
            let outcome = if report.result == Some(true) { Ok(()) } else { Err(TargetFailure::Failed(report.error)) };
            // The requester may be leaving at this very moment.
            let _ = queued.report.send(outcome);
        }
    }

    /// Fails every request, and has the target's task hang up.
    pub(crate) fn close(&self) {
        *self.state.lock() = RequestQueueState { is_closed: true, ..RequestQueueState::default() };
        self.wake();
    }

    pub(crate) fn wake(&self) {
        self.changed.notify_one();
    }

    pub(crate) fn woken(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }
}

impl PendingRequest {
    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    /// Waits for the target to say whether it has connected.
    pub(crate) async fn report(&mut self) -> Result<(), TargetFailure> {
        (&mut self.report).await.map_err(|_| TargetFailure::Gone)?
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        let requests = &mut self.queue.state.lock().requests;
        requests.remove(&self.number);
        if requests.is_empty() {
            // Even an empty map keeps a node, and an idle target should hold none.
            *requests = BTreeMap::new();
        }
    }
}
