//! Why a claim must end, and how soon its job must leave.

use eyrie_job::{HoldCode, StopReason};

/// How long a running job may take to leave, from the gentlest mode on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownMode {
    /// The job runs for as long as it likes.
    Peaceful,
    /// The job has its retirement time, of which the end is for vacating.
    Graceful,
    /// The job has only its time for vacating.
    Quick,
    /// The job is killed at once.
    Fast,
}

/// A reason for a claim to end.
#[derive(Clone, Debug)]
pub(crate) struct Eviction {
    pub(crate) mode: ShutdownMode,
    pub(crate) reason: StopReason,
}

impl Eviction {
    pub(crate) fn new(mode: ShutdownMode, code: HoldCode, message: impl AsRef<str>) -> Self {
        Self { mode, reason: StopReason::new(code, message) }
    }

    /// The eviction of a claim in favour of a user whose priority is better.
    pub(crate) fn for_user_priority(mode: ShutdownMode) -> Self {
        Self::new(mode, HoldCode::STARTD_PREEMPTING_CLAIM_USER_PRIO, "Preempted for a Priority user")
    }

    /// Puts this eviction in `current`, unless the one that is there is at least as quick.
    pub(crate) fn merge_into(self, current: &mut Option<Self>) {
        if current.as_ref().is_none_or(|current| current.mode < self.mode) {
            *current = Some(self);
        }
    }
}
