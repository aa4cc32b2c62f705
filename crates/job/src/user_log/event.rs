//! The kinds of event that a user log has, and HTCondor's number for each.

use crate::stop_reason::StopReason;
use crate::transfer::{TransferDirection, TransferStage};

/// An event has only what the job's ad does not. Hosts, startds and starters are given by their addresses.
#[derive(Clone, Debug, PartialEq)]
pub enum UserLogEvent {
    Submit {
        host: String,
    },
    /// The job's program has begun, perhaps in a scratch directory.
    Execute {
        host: String,
        scratch: Option<String>,
    },
    Evicted(StopReason),
    /// The job has exited, and is to run again for this reason.
    Requeued(String),
    Terminated,
    ImageSize,
    /// The job was removed, for this reason.
    Aborted(String),
    Suspended {
        processes: i64,
    },
    Unsuspended,
    Held(StopReason),
    Released(String),
    /// A message from the starter. A critical one ends the run.
    RemoteError {
        is_critical: bool,
        reason: StopReason,
    },
    Disconnected {
        reason: String,
        startd: String,
    },
    Reconnected {
        startd: String,
        starter: String,
    },
    ReconnectFailed(String),
    /// An EC2 instance has been launched for the job.
    GridSubmit,
    FileTransfer(TransferDirection, TransferStage),
}

impl UserLogEvent {
    /// The number with which the event's text begins, which is also its `EventTypeNumber`.
    pub fn number(&self) -> u8 {
        match self {
            Self::Submit { .. } => 0,
            Self::Execute { .. } => 1,
            Self::Evicted(_) | Self::Requeued(_) => 4,
            Self::Terminated => 5,
            Self::ImageSize => 6,
            Self::Aborted(_) => 9,
            Self::Suspended { .. } => 10,
            Self::Unsuspended => 11,
            Self::Held(_) => 12,
            Self::Released(_) => 13,
            Self::RemoteError { .. } => 21,
            Self::Disconnected { .. } => 22,
            Self::Reconnected { .. } => 23,
            Self::ReconnectFailed(_) => 24,
            Self::GridSubmit => 27,
            Self::FileTransfer(..) => 40,
        }
    }
}
