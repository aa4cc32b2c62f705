//! HTCondor's words for a job, which the schedd, the startd and the tools share. It does no I/O.

pub mod attr;
mod hold_code;
mod id;
mod queue_call;
pub mod starter_call;
mod status;
mod universe;

pub use hold_code::HoldCode;
pub use id::{BadJobId, JobId};
pub use queue_call::QueueCall;
pub use status::JobStatus;
pub use universe::Universe;
