//! What the tools tell of one job: a few values of its ad, in the form that `--json` prints.

use std::path::PathBuf;

use eyrie_classad::{Ad, Expr, path_from_text};
use eyrie_job::{JobId, JobStatus, attr};
use serde::Serialize;

use crate::query::JobQuery;

/// Any text from a job's ad is cut to this length.
const MAX_TEXT_CHARACTERS: usize = 500;

/// The attributes that a summary is made from.
const ATTRIBUTES: [&str; 25] = [
    attr::CLUSTER_ID,
    attr::PROC_ID,
    attr::OWNER,
    attr::JOB_BATCH_NAME,
    attr::JOB_STATUS,
    attr::Q_DATE,
    attr::ENTERED_CURRENT_STATUS,
    attr::TOTAL_SUBMIT_PROCS,
    attr::CMD,
    "EyrieProgram",
    attr::IWD,
    attr::USER_LOG,
    attr::ARGS,
    attr::ARGUMENTS,
    attr::REMOTE_WALL_CLOCK_TIME,
    attr::SHADOW_BDAY,
    attr::JOB_CURRENT_START_DATE,
    attr::REMOTE_HOST,
    attr::LAST_REMOTE_HOST,
    attr::HOLD_REASON,
    attr::REMOVE_REASON,
    attr::EXIT_BY_SIGNAL,
    attr::EXIT_CODE,
    attr::EXIT_SIGNAL,
    attr::JOB_SUCCESS_EXIT_CODE,
];

/// A job's `JobStatus` as the tools report it. They tell success from failure, which the status does not.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReportedState {
    Idle,
    /// It runs, or is sending back its output.
    Running,
    Suspended,
    Held,
    Removed,
    Completed,
    /// It completed, by a signal or with another exit code than that of success.
    Failed,
}

/// One job of the queue or the history. Its times are Unix times.
#[derive(Clone, Serialize)]
pub struct JobSummary {
    pub id: String,
    pub cluster: u32,
    pub process: u32,
    pub owner: String,
    pub batch: Option<String>,
    pub state: ReportedState,
    pub submitted: i64,
    /// When it came into its state.
    pub since: i64,
    pub run_seconds: i64,
    pub command: String,
    pub arguments: String,
    slot: Option<String>,
    /// Why it is held or removed.
    pub reason: Option<String>,
    exit_code: Option<i64>,
    signal: Option<i64>,
    /// How many jobs its cluster began with.
    #[serde(skip)]
    pub cluster_size: Option<u32>,
    /// Whether it is on a slot, as one that is held or removed still is while it sends back its streams.
    #[serde(skip)]
    pub(crate) has_slot: bool,
    #[serde(skip)]
    pub(crate) event_log: Option<PathBuf>,
    #[serde(skip)]
    success_code: i64,
}

/// How a job left the queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum JobEnding {
    ExitCode(i64),
    Signal(i64),
    Removed,
}

impl ReportedState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Held => "held",
            Self::Removed => "removed",
            Self::Completed => "completed",
            Self::Failed => "failed",
        }
    }
}

impl JobSummary {
    /// A query for the attributes that [`JobSummary::of`] reads.
    pub fn query(constraint: &Expr, limit: Option<usize>) -> JobQuery<'_> {
        JobQuery { constraint, projection: &ATTRIBUTES, limit }
    }

    /// `None` for an ad that is not a job's.
    pub fn of(ad: &Ad) -> Option<Self> {
        let text = |name| ad.string(name).map(|text| text.chars().take(MAX_TEXT_CHARACTERS).collect::<String>());
        let number = |name| u32::try_from(ad.int(name)?).ok();
        let cluster = number(attr::CLUSTER_ID)?;
        let process = number(attr::PROC_ID)?;
        let status = JobStatus::from_number(ad.int(attr::JOB_STATUS)?);
        let has_ended = status == Some(JobStatus::Completed);
        let was_killed = ad.boolean(attr::EXIT_BY_SIGNAL) == Some(true);
        let exit_code = ad.int(attr::EXIT_CODE).filter(|_| has_ended && !was_killed);
        let success_code = ad.int(attr::JOB_SUCCESS_EXIT_CODE).unwrap_or(0);
        let has_failed = was_killed || exit_code.is_some_and(|code| code != success_code);
        let state = match status {
            None | Some(JobStatus::Idle) => ReportedState::Idle,
            Some(JobStatus::Running | JobStatus::TransferringOutput) => ReportedState::Running,
            Some(JobStatus::Removed) => ReportedState::Removed,
            Some(JobStatus::Completed) if has_failed => ReportedState::Failed,
            Some(JobStatus::Completed) => ReportedState::Completed,
            Some(JobStatus::Held) => ReportedState::Held,
            Some(JobStatus::Suspended) => ReportedState::Suspended,
        };
        let is_active = matches!(state, ReportedState::Running | ReportedState::Suspended);
        let started = ad.int(attr::SHADOW_BDAY).or_else(|| ad.int(attr::JOB_CURRENT_START_DATE)).filter(|_| is_active);
        let this_run = started.map_or(0, |started| eyrie_host::now().saturating_sub(started).max(0));
        Some(Self {
            id: format!("{cluster}.{process}"),
            cluster,
            process,
            owner: text(attr::OWNER).unwrap_or_default(),
            batch: text(attr::JOB_BATCH_NAME),
            state,
            submitted: ad.int(attr::Q_DATE).unwrap_or(0),
            since: ad.int(attr::ENTERED_CURRENT_STATUS).unwrap_or(0),
            run_seconds: ad.int(attr::REMOTE_WALL_CLOCK_TIME).unwrap_or(0).saturating_add(this_run).max(0),
            command: text("EyrieProgram").or_else(|| text(attr::CMD)).unwrap_or_default(),
            arguments: text(attr::ARGUMENTS).or_else(|| text(attr::ARGS)).unwrap_or_default(),
            slot: text(attr::REMOTE_HOST)
                .filter(|_| is_active)
                .or_else(|| text(attr::LAST_REMOTE_HOST).filter(|_| has_ended)),
            reason: match state {
                ReportedState::Held => text(attr::HOLD_REASON),
                ReportedState::Removed => text(attr::REMOVE_REASON),
                _ => None,
            },
            exit_code,
            signal: ad.int(attr::EXIT_SIGNAL).filter(|_| has_ended && was_killed),
            cluster_size: number(attr::TOTAL_SUBMIT_PROCS),
            has_slot: ad.string(attr::REMOTE_HOST).is_some(),
            event_log: ad
                .string(attr::USER_LOG)
                .map(|log| path_from_text(&ad.string(attr::IWD).unwrap_or_default()).join(path_from_text(&log))),
            success_code,
        })
    }

    /// What is known of a job whose ad is gone, from an earlier record of it, or else from one of its cluster.
    pub(crate) fn ended(&self, process: u32, ending: JobEnding) -> Self {
        let (state, exit_code, signal) = match ending {
            JobEnding::ExitCode(code) if code == self.success_code => (ReportedState::Completed, Some(code), None),
            JobEnding::ExitCode(code) => (ReportedState::Failed, Some(code), None),
            JobEnding::Signal(signal) => (ReportedState::Failed, None, Some(signal)),
            JobEnding::Removed => (ReportedState::Removed, None, None),
        };
        let mut job = Self { process, state, exit_code, signal, reason: None, has_slot: false, ..self.clone() };
        if process != self.process {
            job.id = format!("{}.{process}", self.cluster);
            job.arguments.clear();
            job.slot = None;
            job.run_seconds = 0;
        }
        job
    }

    pub fn job_id(&self) -> JobId {
        JobId { cluster: self.cluster, proc: self.process }
    }

    /// The last part of the command's path.
    pub fn program(&self) -> &str {
        self.command.rsplit('/').next().unwrap_or_default()
    }

    /// How it ended, or else why it is held or removed, or else its slot.
    pub fn detail(&self) -> String {
        let ending = self
            .signal
            .map(|signal| format!("signal {signal}"))
            .or(self.exit_code.map(|code| format!("exit code {code}")));
        ending.or_else(|| self.reason.clone()).or_else(|| self.slot.clone()).unwrap_or_default()
    }
}
