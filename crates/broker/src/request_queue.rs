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
    /// The numbers of the latest call to be placed, and to be passed on.
    latest: u64,
    sent: u64,
    is_closed: bool,
}

struct QueuedRequest {
    message: CcbMessage,
    report: oneshot::Sender<Result<(), String>>,
}

/// A request, which is withdrawn when this is dropped.
pub(crate) struct PendingRequest {
    queue: Arc<RequestQueue>,
    number: u64,
    report: oneshot::Receiver<Result<(), String>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum TargetFailure {
    #[error("the daemon has {MAX_REQUESTS} requests waiting already")]
    Busy,
    #[error("the daemon lost its connection to the broker")]
    Gone,
    #[error("the daemon could not connect: {0}")]
    Failed(String),
}

pub(crate) enum TargetStep {
    Send(Box<CcbMessage>),
    Wait,
    HangUp,
}

impl RequestQueue {
    /// Asks the target to connect to `address`, and to show `secret` there.
    pub(crate) fn push(
        self: Arc<Self>,
        address: String,
        secret: &str,
        name: String,
    ) -> Result<PendingRequest, TargetFailure> {
        let mut state = self.state.lock();
        if state.is_closed || state.requests.len() >= MAX_REQUESTS {
            return Err(if state.is_closed { TargetFailure::Gone } else { TargetFailure::Busy });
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
        let (Ok(number), mut state) = (report.request.parse(), self.state.lock()) else { return };
        // A report may be about a call of the same number on an earlier connection.
        if state.requests.get(&number).is_some_and(|queued| queued.message.secret == report.secret)
            && let Some(queued) = state.requests.remove(&number)
        {
            let _ = queued.report.send(if report.result == Some(true) { Ok(()) } else { Err(report.error) });
        }
    }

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

    pub(crate) async fn report(&mut self) -> Result<(), TargetFailure> {
        (&mut self.report).await.map_err(|_| TargetFailure::Gone)?.map_err(TargetFailure::Failed)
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
