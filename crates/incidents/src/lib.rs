//! The record of workers that were refused or lost, with the cure for each cause. No I/O and no clock.

mod cause;
mod excerpt;
mod log;

pub use cause::Cause;
pub use excerpt::excerpt;
pub use log::{CauseTally, Incident, IncidentGroup, IncidentLog, NO_SITE, WorkerQuery, WorkerReport, WorkersReport};
