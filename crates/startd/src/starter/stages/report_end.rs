//! The last stage: telling the log and the shadow how the run ended.

use std::process::ExitStatus;

use eyrie_classad::Ad;
use eyrie_job::StopReason;

use crate::starter::context::{Starter, has_hold_code};
use crate::starter::job_log::log_end;
use crate::starter::shadow_client::ShadowClient;

/// Returns once the shadow has been told, or is gone for good.
pub(in crate::starter) async fn report_end(
    starter: &Starter,
    shadow: &ShadowClient,
    job: &Ad,
    outcome: Result<ExitStatus, StopReason>,
) {
    log_end(job, starter.slot_id, &outcome);
    let usage = starter.current_usage();
    let was_told_to_leave = starter.stop_reason().is_some();
    let reply = match outcome {
        Ok(status) => shadow.report_exit(status, usage),
        Err(reason) if was_told_to_leave && !has_hold_code(&reason) => shadow.report_eviction(&reason, &usage),
        Err(reason) => shadow.report_error(&reason, usage),
    };
    // A shadow that is gone for good leaves nobody to tell.
    let _ = reply.await;
}
