//! HTCondor's words for a job, which the schedd, the startd and the tools share. It does no I/O.

pub mod attr;
mod hold_code;
mod id;
mod queue_call;
pub mod starter_call;
mod status;
mod stop_reason;
mod transfer;
mod universe;
mod user_log;
mod values;
pub mod view;

pub use hold_code::HoldCode;
pub use id::{BadJobId, JobId};
pub use queue_call::QueueCall;
pub use status::JobStatus;
pub use stop_reason::StopReason;
pub use transfer::{TransferAttributes, TransferDirection, TransferStage};
pub use universe::{RunsOn, Universe};
pub use user_log::{EVENT_END, UserLogEntry, UserLogEvent};
pub use values::{evaluated_int, is_identifier, literal_string, one_line};
