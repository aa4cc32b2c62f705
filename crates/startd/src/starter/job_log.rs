//! The startd's line in its log for each job's start, end, hold and eviction.

use std::fmt;
use std::process::ExitStatus;

use eyrie_classad::Ad;
use eyrie_job::{JobId, StopReason, attr};
use tracing::info;

use crate::slot_id::SlotId;

pub(super) fn log_start(job: &Ad, slot: SlotId, pid: i32) {
    log(job, slot, format_args!("the job has started as process {pid}"));
}

pub(super) fn log_end(job: &Ad, slot: SlotId, outcome: &Result<ExitStatus, StopReason>) {
    match outcome {
        Ok(status) => log(job, slot, format_args!("the job has ended with {status}")),
        Err(reason) => {
            let fate = if reason.is_requeue() { "evicted" } else { "held" };
            log(job, slot, format_args!("the job is {fate} ({}): {}", reason.code.name(), reason.message));
        }
    }
}

/// The line names the schedd too, since ids are unique only within one.
fn log(job: &Ad, slot: SlotId, event: fmt::Arguments<'_>) {
    let id = JobId::of(job).unwrap_or_default();
    let owner = job.string(attr::OWNER).unwrap_or_default();
    let global_id = job.string("GlobalJobId").unwrap_or_default();
    let schedd = global_id.split('#').next().unwrap_or_default();
    info!(job = %id, owner = %owner, slot = %slot, schedd = %schedd, "{event}");
}
