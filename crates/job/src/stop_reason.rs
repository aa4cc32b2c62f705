//! Why a job is held or its run is cut short.

use crate::hold_code::HoldCode;
use crate::values::one_line;

/// A job's `HoldReason` or `VacateReason`, with its code and subcode. The codes decide which of the two it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StopReason {
    pub message: String,
    pub code: HoldCode,
    pub subcode: i64,
}

impl StopReason {
    /// The message may come from a user or a worker, so it is cut down to one line.
    pub fn new(code: HoldCode, message: impl AsRef<str>) -> Self {
        Self { message: one_line(message.as_ref()), code, subcode: 0 }
    }

    pub fn with_subcode(self, subcode: i64) -> Self {
        Self { subcode, ..self }
    }

    /// Whether the job is to wait for another run, and not to be held.
    pub fn is_requeue(&self) -> bool {
        self.code.is_requeue(self.subcode)
    }
}
