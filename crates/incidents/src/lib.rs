//! The record of workers that were refused or lost, with the cure for each cause. It does no I/O and reads no clock.
//!
//! A daemon notes an incident, with its `cause`, in the `log`. `eyrie why` asks for a `report` on one worker or on all.

mod cause;
mod excerpt;
mod log;
mod report;

pub use cause::IncidentCause;
pub use excerpt::excerpt;
pub use log::{Incident, IncidentLog, NO_SITE};
pub use report::{CauseTally, IncidentGroup, WorkerQuery, WorkerReport, WorkersReport};
