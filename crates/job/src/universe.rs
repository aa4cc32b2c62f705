//! The values of a job's `JobUniverse`, and where a job of each runs.

use eyrie_classad::{Ad, Value};

use crate::attr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Universe {
    /// The container and docker universes are vanilla jobs with an image.
    Vanilla = 5,
    Scheduler = 7,
    Grid = 9,
    Java = 10,
    Parallel = 11,
    Local = 12,
    Vm = 13,
}

/// What runs a job, which follows from its universe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunsOn {
    /// A slot of a worker, which the negotiator finds.
    Slot,
    /// The schedd's own host: the scheduler universe.
    Schedd,
    /// An instance that is launched for it: the grid universe.
    Ec2,
}

impl Universe {
    pub const ALL: [Self; 7] =
        [Self::Vanilla, Self::Scheduler, Self::Grid, Self::Java, Self::Parallel, Self::Local, Self::Vm];

    pub fn from_number(number: i64) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.number() == number)
    }

    pub const fn number(self) -> i64 {
        self as i64
    }

    /// `None` if the ad lacks the attribute, or has a number that HTCondor does not use.
    pub fn of(job: &Ad) -> Option<Self> {
        Self::from_number(job.int(attr::JOB_UNIVERSE)?)
    }

    /// The word that a submit file has for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vanilla => "vanilla",
            Self::Scheduler => "scheduler",
            Self::Grid => "grid",
            Self::Java => "java",
            Self::Parallel => "parallel",
            Self::Local => "local",
            Self::Vm => "vm",
        }
    }
}

impl From<Universe> for Value<'_> {
    fn from(value: Universe) -> Self {
        value.number().into()
    }
}

impl RunsOn {
    pub fn of(job: &Ad) -> Self {
        match Universe::of(job) {
            Some(Universe::Scheduler) => Self::Schedd,
            Some(Universe::Grid) => Self::Ec2,
            _ => Self::Slot,
        }
    }
}
