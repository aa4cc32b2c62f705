//! The values of a job's `JobStatus`.

use eyrie_classad::{Ad, Value};

use crate::attr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum JobStatus {
    Idle = 1,
    Running = 2,
    Removed = 3,
    Completed = 4,
    Held = 5,
    TransferringOutput = 6,
    Suspended = 7,
}

impl JobStatus {
    pub const ALL: [Self; 7] = [
        Self::Idle,
        Self::Running,
        Self::Removed,
        Self::Completed,
        Self::Held,
        Self::TransferringOutput,
        Self::Suspended,
    ];

    pub fn from_number(number: i64) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.number() == number)
    }

    pub const fn number(self) -> i64 {
        self as i64
    }

    /// `None` if the ad lacks the attribute, or has a number that HTCondor does not use.
    pub fn of(job: &Ad) -> Option<Self> {
        Self::from_number(job.int(attr::JOB_STATUS)?)
    }

    /// Whether the job will never run again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Removed | Self::Completed)
    }

    /// Whether a run of the job is under way.
    pub fn is_running(self) -> bool {
        matches!(self, Self::Running | Self::TransferringOutput | Self::Suspended)
    }
}

impl From<JobStatus> for Value<'_> {
    fn from(value: JobStatus) -> Self {
        value.number().into()
    }
}
