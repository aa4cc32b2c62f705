//! What a slot tells its job, and why.

/// HTCondor's numbers for why a job was held or, from 1000 on, sent back to wait.
pub(crate) mod code {
    pub(crate) const CANNOT_START: i64 = 6;
    pub(crate) const NO_OUTPUT: i64 = 7;
    pub(crate) const NO_INPUT: i64 = 8;
    pub(crate) const OUTPUT_TRANSFER: i64 = 12;
    pub(crate) const INPUT_TRANSFER: i64 = 13;
    pub(crate) const NO_FOLDER: i64 = 14;
    pub(crate) const POLICY_HOLD: i64 = 21;
    pub(crate) const OVERRUN: i64 = 34;
    pub(crate) const REQUEUE: i64 = 1005;
    pub(crate) const STARTER_ERROR: i64 = 1007;
    pub(crate) const DISCONNECTED: i64 = 1008;
    pub(crate) const DEACTIVATED: i64 = 1009;
    pub(crate) const VACATED: i64 = 1010;
    pub(crate) const PREEMPT: i64 = 1011;
    pub(crate) const SHUTDOWN: i64 = 1013;
    pub(crate) const DRAINING: i64 = 1014;
    pub(crate) const RELEASED: i64 = 1017;
    pub(crate) const RANK: i64 = 1018;
    pub(crate) const PRIORITY: i64 = 1019;
    pub(crate) const NO_SCRATCH: i64 = 1024;
}

/// Why a job did not run to its end.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cause {
    pub(crate) code: i64,
    pub(crate) subcode: i64,
    pub(crate) text: String,
}

/// Once it is `Vacate` or `Kill`, it never goes back.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum StarterOrder {
    Run,
    Suspend,
    Vacate(Cause),
    Kill(Cause),
}

/// How long a running job may take to leave, from the gentlest on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownMode {
    /// As long as it likes.
    Peaceful,
    /// Its retirement time, of which the end is for vacating.
    Graceful,
    /// Its time for vacating.
    Quick,
    Fast,
}

/// A reason for a claim to end.
#[derive(Clone, Debug)]
pub(crate) struct Eviction {
    pub(crate) pace: ShutdownMode,
    pub(crate) cause: Cause,
}

impl Cause {
    pub(crate) fn new(code: i64, text: impl Into<String>) -> Self {
        Self { code, subcode: 0, text: text.into() }
    }

    pub(crate) fn with(self, subcode: i64) -> Self {
        Self { subcode, ..self }
    }

    pub(crate) fn holds(&self) -> bool {
        self.code < 1000
    }

    pub(crate) fn at(self, pace: ShutdownMode) -> Eviction {
        Eviction { pace, cause: self }
    }
}

impl StarterOrder {
    /// Why the job must go, if it must.
    pub(crate) fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Run | Self::Suspend => None,
            Self::Vacate(cause) | Self::Kill(cause) => Some(cause),
        }
    }

    /// True if that changed it. The first cause stays.
    pub(crate) fn replace(&mut self, new: Self) -> bool {
        let new = match (&*self, new) {
            (Self::Vacate(first), Self::Kill(_)) => Self::Kill(first.clone()),
            (Self::Vacate(_) | Self::Kill(_), _) => return false,
            (_, new) => new,
        };
        std::mem::replace(self, new) != *self
    }
}

impl Eviction {
    /// Keeps whichever is quicker.
    pub(crate) fn join(self, known: &mut Option<Self>) {
        if known.as_ref().is_none_or(|known| known.pace < self.pace) {
            *known = Some(self);
        }
    }
}
