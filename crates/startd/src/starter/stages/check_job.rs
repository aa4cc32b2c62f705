//! The first stage: giving back a job that this worker is sure to fail, before anything is made for it.

use eyrie_classad::Ad;
use eyrie_job::{HoldCode, StopReason, attr};

use crate::starter::context::Starter;
use crate::starter::limits::hold_for_disk;

pub(in crate::starter) fn check_job(starter: &Starter, job: &Ad) -> Result<(), StopReason> {
    if starter.isolation().is_some() && starter.services.launcher.abilities().isolation_method().is_none() {
        let message = "The worker must isolate this job, and its machine allows neither namespaces nor Landlock; allow \
                       one there, or set EYRIE_ISOLATE_JOBS = false";
        return Err(StopReason::new(HoldCode::STARTER_ERROR, message));
    }
    check_room_for_inputs(starter, job)
}

/// Inputs that cannot fit would fill the disk under the other jobs.
fn check_room_for_inputs(starter: &Starter, job: &Ad) -> Result<(), StopReason> {
    let megabytes = job.int(attr::TRANSFER_INPUT_SIZE_MB).unwrap_or(0);
    // The job's figure is rounded up, so it needs at least one less.
    let needed_kib = megabytes.saturating_sub(1).saturating_mul(1024);
    let slot_kib = starter.resources.disk_kib();
    if needed_kib <= slot_kib || needed_kib <= starter.services.scratch_disk.free_kib() {
        return Ok(());
    }
    Err(hold_for_disk(format!(
        "The job's inputs are {megabytes} MB, its slot has {slot_kib} KiB of disk, and the worker has no more to spare; \
         raise request_disk"
    )))
}
