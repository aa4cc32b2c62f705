//! The requests that wait for one target. Requesters never touch its connection, so none can hold up another.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_wire::Command;
use eyrie_wire::ccb::CcbMessage;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

/// The most requests that wait for one target.
const MAX_CALLS: usize = 4096;

#[derive(Default)]
pub(crate) struct Line {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    calls: BTreeMap<u64, Box<Call>>,
    /// The numbers of the latest call to be placed, and to be passed on.
    placed: u64,
    sent: u64,
    is_closed: bool,
}

struct Call {
    note: CcbMessage,
    report: oneshot::Sender<Result<(), String>>,
}

/// A request, which is withdrawn when this is dropped.
pub(crate) struct Placed {
    line: Arc<Line>,
    number: u64,
    report: oneshot::Receiver<Result<(), String>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unanswered {
    #[error("the daemon has {MAX_CALLS} requests waiting already")]
    Busy,
    #[error("the daemon lost its connection to the broker")]
    Gone,
    #[error("the daemon could not connect: {0}")]
    Failed(String),
}

pub(crate) enum Next {
    Send(Box<CcbMessage>),
    Wait,
    HangUp,
}

impl Line {
    /// Asks the target to connect to `address`, and to show `secret` there.
    pub(crate) fn place(self: Arc<Self>, address: String, secret: &str, name: String) -> Result<Placed, Unanswered> {
        let mut state = self.state.lock();
        if state.is_closed || state.calls.len() >= MAX_CALLS {
            return Err(if state.is_closed { Unanswered::Gone } else { Unanswered::Busy });
        }
        state.placed += 1;
        let number = state.placed;
        let (sender, report) = oneshot::channel();
        let request = number.to_string();
        let secret = secret.into();
        let note = CcbMessage { address, secret, name, request, ..CcbMessage::of(Command::CCB_REQUEST) };
        state.calls.insert(number, Box::new(Call { note, report: sender }));
        drop(state);
        self.wake();
        Ok(Placed { line: self, number, report })
    }

    pub(crate) fn next(&self) -> Next {
        let mut state = self.state.lock();
        let unsent = state.calls.range(state.sent + 1..).next().map(|(&number, call)| (number, call.note.clone()));
        match unsent {
            _ if state.is_closed => Next::HangUp,
            Some((number, note)) => {
                state.sent = number;
                Next::Send(Box::new(note))
            }
            None => Next::Wait,
        }
    }

    /// Passes the target's report on, if its requester is still there.
    pub(crate) fn settle(&self, report: CcbMessage) {
        let (Ok(number), mut state) = (report.request.parse(), self.state.lock()) else { return };
        // A report may be about a call of the same number on an earlier connection.
        if state.calls.get(&number).is_some_and(|call| call.note.secret == report.secret)
            && let Some(call) = state.calls.remove(&number)
        {
            let _ = call.report.send(if report.result == Some(true) { Ok(()) } else { Err(report.error) });
        }
    }

    pub(crate) fn close(&self) {
        *self.state.lock() = State { is_closed: true, ..State::default() };
        self.wake();
    }

    pub(crate) fn wake(&self) {
        self.changed.notify_one();
    }

    pub(crate) fn woken(&self) -> impl Future<Output = ()> {
        self.changed.notified()
    }
}

impl Placed {
    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) async fn report(&mut self) -> Result<(), Unanswered> {
        (&mut self.report).await.map_err(|_| Unanswered::Gone)?.map_err(Unanswered::Failed)
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        let calls = &mut self.line.state.lock().calls;
        calls.remove(&self.number);
        if calls.is_empty() {
            // Even an empty map keeps a node, and an idle target should hold none.
            *calls = BTreeMap::new();
        }
    }
}
