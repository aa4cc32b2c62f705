//! What a collector shares with the task that forwards to one parent.

use eyrie_wire::Address;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::backlog::ForwardBacklog;

pub(crate) struct ParentLink {
    pub(crate) address: Address,
    pub(crate) backlog: Mutex<ForwardBacklog>,
    /// Tells the task that the backlog has changed.
    pub(crate) woken: Notify,
    /// Whether the task is sending to a parent that answers.
    pub(crate) is_busy: watch::Sender<bool>,
    /// Tells the task to end, because the parent has left `CONDOR_VIEW_HOST`.
    pub(crate) dismissed: Notify,
}

impl ParentLink {
    pub(crate) fn new(address: Address) -> Self {
        Self {
            address,
            backlog: Mutex::default(),
            woken: Notify::new(),
            is_busy: watch::Sender::new(false),
            dismissed: Notify::new(),
        }
    }

    /// Changes the backlog, and wakes the task.
    pub(crate) fn note(&self, change: impl Fn(&mut ForwardBacklog)) {
        change(&mut self.backlog.lock());
        self.woken.notify_one();
    }
}
