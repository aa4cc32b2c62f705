//! The states of a job. `life_cycle.rs` has the transitions between them.

use eyrie_classad::Ad;
use eyrie_job::{JobStatus, attr};

use crate::placement::Placement;

/// Where a job is in its life. Its `JobStatus` is derived from this.
#[derive(Debug, Default, PartialEq)]
pub enum JobState {
    /// It may be started.
    #[default]
    Idle,
    /// It counts as idle, but may not be started before this time.
    CoolingDown {
        until: i64,
    },
    /// A shadow has taken it, and is claiming a slot or launching an instance. It still counts as idle.
    Starting(Box<JobRun>),
    Running(Box<JobRun>),
    /// Its worker has suspended it.
    Suspended(Box<JobRun>),
    /// It was held or removed while a shadow had it. It shows its new status already, and the run has yet to end.
    Stopping(Box<JobRun>, AfterStop),
    Held,
    /// It will not run again, and stays for as long as its `LeaveJobInQueue` is true.
    Finished(FinalStatus),
    /// It is on its way to the history, and can no longer be changed.
    Leaving(FinalStatus),
}

/// What becomes of a job that is stopping, once its run has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterStop {
    /// It was held, and released again before it had stopped.
    Idle,
    Held,
    Removed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinalStatus {
    Completed,
    Removed,
}

/// One attempt to run a job, from when a shadow takes the job until it gives it back.
///
/// "Shadow" stands here for any task that runs a job, be it on a slot, on the schedd's host or in EC2.
#[derive(Debug, Default, PartialEq)]
pub struct JobRun {
    /// Set from when the job may be running somewhere.
    pub placement: Option<Placement>,
    /// What the shadow has been told. It only ever grows.
    pub stop: Option<JobStopMode>,
    pub(crate) deferred: DeferredEvents,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobStopMode {
    /// The job gets its soft kill signal, and time to save its work.
    Graceful,
    Fast,
}

/// The events of a hold or a removal that the user log gets only when the run has ended, after the worker's own.
///
/// They are saved as attributes of the job's ad, together with the hold, so that a crash loses neither.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct DeferredEvents {
    pub(crate) evicted: bool,
    pub(crate) held: bool,
}

impl JobState {
    /// The state of a job as the database has it: an ad, and a placement if the job may be running.
    pub(crate) fn restore(job: &Ad, placement: Option<Placement>) -> Self {
        let deferred = || DeferredEvents {
            evicted: job.boolean(attr::EYRIE_RUN_OWES_EVICTED_EVENT) == Some(true),
            held: job.boolean(attr::EYRIE_RUN_OWES_HELD_EVENT) == Some(true),
        };
        let run = |placement, stop| Box::new(JobRun { placement: Some(placement), stop, deferred: deferred() });
        let stopping = |placement, next| Self::Stopping(run(placement, Some(JobStopMode::Graceful)), next);
        // Only damage leaves a running job without a placement. No shadow finds it, so it is soon idle again.
        let running = |placement: Option<_>| run(placement.unwrap_or(Placement::Slots(Vec::new())), None);
        match (JobStatus::of(job).unwrap_or(JobStatus::Held), placement) {
            (JobStatus::Idle, None) => Self::Idle,
            (JobStatus::Idle, Some(placement)) => Self::Starting(run(placement, None)),
            (JobStatus::Running | JobStatus::TransferringOutput, placement) => Self::Running(running(placement)),
            (JobStatus::Suspended, placement) => Self::Suspended(running(placement)),
            (JobStatus::Held, None) => Self::Held,
            (JobStatus::Held, Some(placement)) => stopping(placement, AfterStop::Held),
            (JobStatus::Removed, None) => Self::Finished(FinalStatus::Removed),
            (JobStatus::Removed, Some(placement)) => stopping(placement, AfterStop::Removed),
            (JobStatus::Completed, _) => Self::Finished(FinalStatus::Completed),
        }
    }

    pub fn status(&self) -> JobStatus {
        match self {
            Self::Idle | Self::CoolingDown { .. } | Self::Starting(_) | Self::Stopping(_, AfterStop::Idle) => {
                JobStatus::Idle
            }
            Self::Running(_) => JobStatus::Running,
            Self::Suspended(_) => JobStatus::Suspended,
            Self::Held | Self::Stopping(_, AfterStop::Held) => JobStatus::Held,
            Self::Stopping(_, AfterStop::Removed) => JobStatus::Removed,
            Self::Finished(FinalStatus::Removed) | Self::Leaving(FinalStatus::Removed) => JobStatus::Removed,
            Self::Finished(FinalStatus::Completed) | Self::Leaving(FinalStatus::Completed) => JobStatus::Completed,
        }
    }

    /// The run, while a shadow has the job.
    pub fn run(&self) -> Option<&JobRun> {
        match self {
            Self::Starting(run) | Self::Running(run) | Self::Suspended(run) | Self::Stopping(run, _) => Some(run),
            _ => None,
        }
    }

    pub(crate) fn run_mut(&mut self) -> Option<&mut JobRun> {
        match self {
            Self::Starting(run) | Self::Running(run) | Self::Suspended(run) | Self::Stopping(run, _) => Some(run),
            _ => None,
        }
    }

    /// Takes out the run, if there is one, and leaves the state that the job has without it.
    pub(crate) fn take_run(&mut self) -> Option<Box<JobRun>> {
        match std::mem::take(self) {
            Self::Starting(run) | Self::Running(run) | Self::Suspended(run) => Some(run),
            Self::Stopping(run, next) => {
                *self = next.into();
                Some(run)
            }
            without_run => {
                *self = without_run;
                None
            }
        }
    }
}

impl From<AfterStop> for JobState {
    fn from(next: AfterStop) -> Self {
        match next {
            AfterStop::Idle => Self::Idle,
            AfterStop::Held => Self::Held,
            AfterStop::Removed => Self::Finished(FinalStatus::Removed),
        }
    }
}

/// The status that an ad shows, as one of five: a job that is suspended or transfers its output counts as running,
/// and one without a known status as held.
pub fn status_of(job: &Ad) -> JobStatus {
    match JobStatus::of(job) {
        Some(status) if status.is_running() => JobStatus::Running,
        status => status.unwrap_or(JobStatus::Held),
    }
}
