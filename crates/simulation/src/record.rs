//! The facts that the rules judge: what the users were told, and which programs really ran.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_job::JobId;

use crate::scenario::ClusterPlan;

#[derive(Default)]
pub(crate) struct PoolRecord {
    /// The jobs whose submission was acknowledged, or left in doubt.
    pub(crate) jobs: BTreeMap<JobId, RecordedJob>,
    /// Jobs whose ids were acknowledged for two submissions.
    pub(crate) reused_ids: BTreeSet<JobId>,
    pub(crate) edits: Vec<RecordedEdit>,
    /// In the order of their starts on each worker.
    pub(crate) runs: Vec<ProgramRun>,
    /// When the collector started, each time with no ads.
    pub(crate) collector_starts: Vec<Duration>,
    /// Why a daemon could not start, though nothing was wrong with its machine.
    pub(crate) start_failure: Option<String>,
    /// What the users last saw that was still to be done.
    pub(crate) undrained: String,
    /// The schedd's history, which the users read once the pool has drained.
    pub(crate) history: Option<Vec<Ad>>,
}

/// What a tool told its user about a change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ToolVerdict {
    Acknowledged,
    /// The tool lost the schedd at a moment when it could not know.
    InDoubt,
    Failed,
}

pub(crate) struct RecordedJob {
    pub(crate) plan: ClusterPlan,
    pub(crate) submission: ToolVerdict,
    /// Whether its user has asked for its removal, whatever the answer.
    pub(crate) may_be_removed: bool,
}

/// Each edit sets an attribute of its own to true.
pub(crate) struct RecordedEdit {
    pub(crate) job: JobId,
    pub(crate) attribute: String,
    pub(crate) verdict: ToolVerdict,
}

/// One run of a job's program.
#[derive(Clone, Debug)]
pub(crate) struct ProgramRun {
    pub(crate) job: JobId,
    pub(crate) worker: usize,
    pub(crate) slot: String,
    pub(crate) started: Duration,
    pub(crate) ended: Option<Duration>,
    /// Whether it ran to its own end, and wrote its output.
    pub(crate) is_complete: bool,
}

impl ProgramRun {
    pub(crate) fn is_running_at(&self, time: Duration) -> bool {
        self.started <= time && self.ended.is_none_or(|ended| time < ended)
    }

    /// What it writes to its standard output if it completes.
    pub(crate) fn output(&self) -> String {
        format!("{self}\n")
    }
}

impl std::fmt::Display for ProgramRun {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { job, worker, slot, started, .. } = self;
        write!(out, "the run of {job} that began on {slot}@worker{worker} at {:.3}", started.as_secs_f64())
    }
}
