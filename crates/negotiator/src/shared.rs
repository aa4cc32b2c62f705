//! The part of the negotiator's state that a round of matching reads and writes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::accountant::Accountant;
use crate::last_round::LastRound;

pub(crate) struct SharedState {
    pub(crate) accountant: Mutex<Accountant>,
    /// Replaced whole after each round, so that a reader never holds up matching.
    pub(crate) last_round: Mutex<Arc<LastRound>>,
    /// Turns true when the negotiator stops, which also cuts short a plan that is under way.
    pub(crate) stopping: watch::Sender<bool>,
}
