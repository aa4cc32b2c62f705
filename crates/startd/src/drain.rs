//! A request to drain the machine, as `condor_drain` and `condor_defrag` make it.

use eyrie_classad::Expr;

use crate::eviction::ShutdownMode;
use crate::slot_id::SlotId;

pub(crate) struct DrainRequest {
    pub(crate) id: String,
    pub(crate) reason: String,
    pub(crate) mode: ShutdownMode,
    /// What stands for `START` during the drain. Jobs that it lets in are evicted once the older ones have left.
    pub(crate) start: Option<Expr>,
    pub(crate) afterwards: AfterDrain,
    /// Whether any claim from before the request is left.
    pub(crate) has_older_claims: bool,
}

/// What the startd does once it is drained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AfterDrain {
    Stay,
    Resume,
    Exit,
    Restart,
    Reconfigure,
}

/// What the machine remembers of its drains. Times are Unix time.
#[derive(Default)]
pub(crate) struct DrainHistory {
    pub(crate) last_start: Option<i64>,
    pub(crate) last_stop: Option<i64>,
    /// The core-seconds of work that draining has thrown away.
    pub(crate) badput: i64,
    /// When the longest retirement of a job from before the present request ends.
    pub(crate) retirements_end: i64,
}

/// Why a drain is not begun, or not cancelled.
#[derive(Debug, thiserror::Error)]
pub(crate) enum DrainError {
    #[error("it is draining already, under the request id {0}; cancel that first")]
    AlreadyDraining(String),
    #[error("the check is not true of {0}")]
    CheckFailed(SlotId),
    #[error("it has no request to drain with that id")]
    UnknownRequest,
}
