//! All that can happen to the queue, and to a job in it.

use std::sync::Arc;

use eyrie_classad::{Ad, Name};
use eyrie_job::{HoldCode, JobId, StopReason, UserLogEvent};

use crate::action::QueueAction;
use crate::ad_edit::{AttributeChange, JobAdEdit};
use crate::home_pool::HomePoolEvent;
use crate::job::SavedJob;
use crate::placement::Placement;
use crate::policy::PolicyVerdict;
use crate::settings::QueueSettings;
use crate::state::JobStopMode;
use crate::users::UserRecords;

pub enum QueueEvent<'a> {
    Job(JobId, JobEvent<'a>),

    /// A tool has been given the id that `next_cluster_id` showed.
    ClusterIdTaken,
    /// A cluster with this ad is on disk. It is open for jobs until `ClusterClosed`.
    ClusterSaved(u32, Ad),
    JobSaved(SavedJob),
    ClusterClosed(u32),
    /// A user's edit of the cluster's ad is on disk. Each of its jobs then gets [`JobEvent::ClusterEdited`].
    ClusterEdited(u32, &'a [AttributeChange<'a>]),
    /// These records are on disk, and replace all earlier ones.
    UsersSaved(UserRecords),

    /// The batch that `begin_save` gave last is on disk.
    Saved,
    /// That batch could not be written, so the next one has its rows again.
    NotSaved,
    /// From now on a batch also lists every change of a job's status.
    ReportStatusChanges,

    /// A negotiator's matches depend on these attributes. They are added while there are fewer than `most` in all.
    SignificantAttributes {
        names: Vec<Name>,
        most: usize,
    },
    /// Moves a few hundred idle jobs into the autoclusters that the significant attributes now call for.
    Regroup,
    /// The schedd's own pool has had to do with this job's autocluster.
    HomePool(JobId, HomePoolEvent),

    /// Ends the cool-downs whose time has come.
    TimePassed,
    /// The config was read again. This also forgets the significant attributes that were added.
    Reconfigured(Arc<QueueSettings>),
    /// The schedd is about to exit, so no job is taken any more.
    StopStarting,
}

pub enum JobEvent<'a> {
    /// A shadow wants to run the job.
    Taken,
    /// The job may now be running here, whatever its status. An EC2 job is placed before its instance is launched.
    Placed(Placement),
    /// The run begins here. The function adds to the ad what only the shadow knows, such as the slot's name.
    Started(Placement, &'a mut dyn FnMut(&mut JobAdEdit)),
    /// The job's program has begun.
    Executing {
        host: String,
        scratch: Option<String>,
    },
    Suspended,
    Unsuspended,
    /// The shadow gives the job back. After an exit, `verdict` is what the policy's `at_exit` made of it.
    Ended {
        how: RunEnd,
        verdict: Option<PolicyVerdict>,
    },

    /// A user's `condor_hold`, `condor_release`, `condor_rm` or `condor_vacate_job` is on disk.
    Action {
        action: QueueAction,
        reason: &'a str,
        subcode: i64,
    },
    /// A user's `condor_qedit` is on disk.
    Edited(&'a [AttributeChange<'a>]),
    /// The job's cluster, whose ad was `old_cluster`, has had these changes.
    ClusterEdited {
        old_cluster: &'a Ad,
        changes: &'a [AttributeChange<'a>],
    },
    /// The job's input files are in the spool. The times are those of their transfer.
    Spooled {
        started: i64,
        finished: i64,
    },

    /// What the policy made of the job when it had the ad `judged`. It is void if the ad has changed since.
    Policy {
        judged: &'a Ad,
        verdict: PolicyVerdict,
    },
    /// The schedd holds the job for a reason of its own.
    Hold(StopReason),
    /// The schedd removes the job for a reason of its own.
    Remove {
        reason: &'a str,
        mode: JobStopMode,
    },
    /// The schedd has the job stopped. Unless it is held or removed too, it is then idle.
    Vacate(JobStopMode),

    /// A change to the job's ad, which is saved. It cannot change `JobStatus`.
    Edit(&'a mut dyn FnMut(&mut JobAdEdit)),
    /// As `Edit`, for what is not worth a write of its own.
    Annotate(&'a mut dyn FnMut(&mut JobAdEdit)),
    /// An event for the job's user log, which gets it once the job as it is now is on disk.
    Log(UserLogEvent),

    /// The jobs that this one names in `OtherJobRemoveRequirements` have been removed.
    DependentsRemoved,
    /// The job is in the history.
    Archived,
}

/// Why a shadow gives its job back.
#[derive(Debug)]
pub enum RunEnd {
    NotStarted,
    /// The job cannot be started as it is, and is held whatever the codes say.
    Refused(StopReason),
    /// The program has ended by itself, and the job's ad has its exit status.
    Exited,
    /// The run was cut short. The job is held or waits for another run, as the codes say.
    Failed(StopReason),
    /// The job was not found again after a restart of the schedd. Its user log has been told already.
    Lost(String),
}

impl RunEnd {
    /// The end of a run that the schedd has stopped.
    pub fn vacated() -> Self {
        Self::Failed(StopReason::new(HoldCode::SCHEDD_VACATE, "Job vacated by schedd"))
    }
}

impl QueueEvent<'_> {
    /// About how much work the event is, counted in jobs or in attributes that it changes.
    pub fn cost(&self) -> usize {
        match self {
            Self::Job(_, JobEvent::Edited(changes) | JobEvent::ClusterEdited { changes, .. }) => changes.len().max(1),
            _ => 1,
        }
    }
}
