//! The line that the schedd's log gets for each job's start, end, hold and eviction.

use eyrie_classad::Ad;
use eyrie_job::{JobId, attr};
use eyrie_queue::JobMilestone;
use tracing::info;

pub(super) struct MilestoneReport {
    pub(super) id: JobId,
    /// The job's ad as it was at the milestone.
    pub(super) job: Ad,
    pub(super) milestone: JobMilestone,
}

pub(super) fn write_all(reports: Vec<MilestoneReport>) {
    for MilestoneReport { id, job, milestone } in reports {
        let text = |name| job.string(name).unwrap_or_default();
        let owner = text(attr::OWNER);
        // A job's user can write `RemoteHost` and the reasons, so they are printed with their escapes.
        let slot = job.string(attr::REMOTE_HOST);
        let slot = slot.as_deref().unwrap_or("none").escape_debug();
        let what = match milestone {
            JobMilestone::Started => "has started".into(),
            JobMilestone::Completed => format!("has ended {}", exit_status(&job)),
            JobMilestone::Requeued => format!("has ended {}, and will run again", exit_status(&job)),
            JobMilestone::Evicted => format!("was evicted: {:?}", text(attr::VACATE_REASON)),
            JobMilestone::Held => format!("is held: {:?}", text(attr::HOLD_REASON)),
            JobMilestone::Removed => format!("was removed: {:?}", text(attr::REMOVE_REASON)),
        };
        info!(job = %id, owner = %owner, slot = %slot, "the job {what}");
    }
}

fn exit_status(job: &Ad) -> String {
    if job.boolean(attr::EXIT_BY_SIGNAL) == Some(true) {
        format!("by signal {}", job.int(attr::EXIT_SIGNAL).unwrap_or(0))
    } else {
        format!("with exit code {}", job.int(attr::EXIT_CODE).unwrap_or(0))
    }
}
