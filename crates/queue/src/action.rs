//! What `condor_hold`, `condor_release`, `condor_rm` and `condor_vacate_job` ask for, and which jobs each suits.

use eyrie_classad::Ad;
use eyrie_job::{HoldCode, JobStatus, attr};
use serde::{Deserialize, Serialize};

use crate::admission_rules::check_features;
use crate::state::status_of;

/// The names of the variants are part of the database's format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueueAction {
    Hold,
    Release,
    Remove,
    /// `condor_rm -forcex`, for a job that is removed already and is slow to go.
    Force,
    Vacate,
    VacateFast,
}

/// What a tool is told of each job that it named. The numbers are those of HTCondor's protocol.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QueueActionOutcome {
    Success = 1,
    NotFound = 2,
    BadStatus = 3,
    AlreadyDone = 4,
    Denied = 5,
    /// The job has used up `SYSTEM_MAX_RELEASES`.
    LimitExceeded = 6,
}

impl QueueAction {
    /// What would come of the action, for a caller who may change the job.
    pub fn outcome(self, job: &Ad) -> QueueActionOutcome {
        let code = job.int(attr::HOLD_REASON_CODE).map(HoldCode);
        match (self, status_of(job)) {
            (Self::Hold, JobStatus::Held)
                if matches!(code, Some(HoldCode::USER_REQUEST | HoldCode::SPOOLING_INPUT)) =>
            {
                QueueActionOutcome::AlreadyDone
            }
            (Self::Hold, JobStatus::Idle | JobStatus::Running | JobStatus::Held) => QueueActionOutcome::Success,
            // A job from HTCondor's queue may be held for needing what Eyrie lacks.
            (Self::Release, JobStatus::Held)
                if code != Some(HoldCode::SPOOLING_INPUT) && check_features(job).is_ok() =>
            {
                QueueActionOutcome::Success
            }
            (Self::Remove, JobStatus::Removed) => QueueActionOutcome::AlreadyDone,
            (Self::Remove, _)
            | (Self::Force, JobStatus::Removed)
            | (Self::Vacate | Self::VacateFast, JobStatus::Running) => QueueActionOutcome::Success,
            _ => QueueActionOutcome::BadStatus,
        }
    }
}
