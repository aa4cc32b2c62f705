//! What the queue asks the schedd to do.

use eyrie_classad::Ad;
use eyrie_job::JobId;

use crate::state::JobStopMode;

#[derive(Debug)]
pub enum Effect {
    /// Call `begin_save` soon, since there are changes for it.
    Save,
    /// Send the collector new ads, since the counts of jobs have changed.
    Advertise,
    /// A job wants a slot: offer it to the claims that wait for a job, and ask for a negotiation.
    FindSlot,
    /// A job of the scheduler universe has changed its status, so it or another may be able to start.
    CheckLocalJobs,
    /// A job of the grid universe has changed its status.
    CheckEc2Jobs,
    /// A job has begun to cool down. Send `TimePassed` at `next_cool_down_end`.
    SetTimer,
    /// Tell the job's shadow to stop it.
    Stop(JobId, JobStopMode),
    /// The job's shadow has given it back, and is told nothing more.
    ForgetShadow(JobId),
    /// The job has finished, and its `LeaveJobInQueue` is an expression. Evaluate that, and send the verdict.
    EvaluateLeaveInQueue(JobId),
    /// The job has finished and stays in the queue. Remove its dependents, and then send `DependentsRemoved`.
    RemoveDependents(JobId),
    /// The ends of these jobs are on disk. Write them to the history, and then send `Archived` for each.
    Archive(Vec<JobId>),
    /// Write a line about the job, whose ad this is, to the schedd's own log.
    Report(JobId, Ad, JobMilestone),
}

/// A step of a job's life that an administrator looks for in the schedd's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobMilestone {
    Started,
    Completed,
    /// It has exited, and its policy has it run again.
    Requeued,
    Evicted,
    Held,
    Removed,
}
