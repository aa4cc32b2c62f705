//! The words for a job: its id, its status, and why it is held.

pub(crate) mod code;
pub(crate) mod edit;
pub(crate) mod rounding;
pub(crate) mod transfers;
pub(crate) mod view;

use std::fmt;

use eyrie_classad::{Ad, Attribute, EvalContext, Expr, Name, Value};
use eyrie_job::attr;

pub(crate) const SCHEDULER: i64 = 7;
pub(crate) const GRID: i64 = 9;

/// Starts the names of the schedd's own notes on a run, which leave the job's ad when the run ends.
pub(crate) const RUN_PREFIX: &str = "EyrieRun";

/// The longest reason that is kept, in bytes.
const MAX_REASON: usize = 8000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct JobId {
    pub(crate) cluster: u32,
    pub(crate) proc: u32,
}

/// The numbers are `JobStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Idle = 1,
    Running = 2,
    Removed = 3,
    Completed = 4,
    Held = 5,
}

/// Where a job of its universe runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Workers,
    Here,
    Cloud,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Hold {
    pub(crate) reason: String,
    pub(crate) code: i64,
    pub(crate) subcode: i64,
}

impl JobId {
    pub(crate) fn new(cluster: i64, proc: i64) -> Option<Self> {
        let number = |number| i32::try_from(number).ok()?.try_into().ok();
        Some(Self { cluster: number(cluster)?, proc: number(proc)? })
    }

    /// Reads `12.0`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (cluster, proc) = text.split_once('.')?;
        Self::new(cluster.parse().ok()?, proc.parse().ok()?)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.cluster, self.proc)
    }
}

impl Status {
    pub(crate) fn of(job: &Ad) -> Self {
        match job.int(attr::JOB_STATUS) {
            Some(1) => Self::Idle,
            // Stock's queue also has jobs that transfer their output, or are suspended.
            Some(2 | 6 | 7) => Self::Running,
            Some(3) => Self::Removed,
            Some(4) => Self::Completed,
            _ => Self::Held,
        }
    }

    pub(crate) fn is_final(self) -> bool {
        matches!(self, Self::Removed | Self::Completed)
    }
}

impl Hold {
    pub(crate) fn new(code: i64, reason: impl AsRef<str>) -> Self {
        Self { reason: one_line(reason.as_ref()), code, subcode: 0 }
    }

    pub(crate) fn with(self, subcode: i64) -> Self {
        Self { subcode, ..self }
    }

    /// Whether the codes ask for another try, and not for a hold.
    pub(crate) fn is_passing(&self) -> bool {
        !(1..code::FIRST_VACATE).contains(&self.code) || self.subcode <= -code::FIRST_VACATE
    }
}

impl Place {
    pub(crate) fn of(job: &Ad) -> Self {
        match job.int(attr::JOB_UNIVERSE) {
            Some(SCHEDULER) => Self::Here,
            Some(GRID) => Self::Cloud,
            _ => Self::Workers,
        }
    }
}

/// The attribute's value, if that is a string and takes no evaluation.
pub(crate) fn literal_string(attribute: Attribute) -> Option<String> {
    let value = attribute.expr().map_or_else(|| Value::literal(attribute.text()), Expr::as_literal);
    Some(value?.into_str()?.into())
}

/// A time or a limit that the user may have written as an expression. [`Ad::int`] gives one no clock, and few steps.
pub(crate) fn evaluated_int(job: &Ad, name: &str, now: i64) -> Option<i64> {
    EvalContext::modest(now).my(job).attribute(&Name::new(name)).as_int()
}

/// A line break in a user's or a worker's text would let it forge an event, or an attribute in the history.
pub(crate) fn one_line(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_REASON)].trim().replace(char::is_control, " ")
}
