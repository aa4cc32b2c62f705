//! What the commands tell of one job.

use std::io::{self, Write};
use std::path::PathBuf;

use eyrie_classad::{Ad, path_from_text};
use eyrie_job::attr;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use eyrie_terminal::table;

/// Of any text from a job's ad, in characters.
const LONGEST_TEXT: usize = 500;
const LONGEST_COMMAND_CELL: usize = 50;

pub(super) const ATTRIBUTES: [&str; 25] = [
    attr::CLUSTER_ID,
    attr::PROC_ID,
    "Owner",
    attr::JOB_BATCH_NAME,
    attr::JOB_STATUS,
    "QDate",
    "EnteredCurrentStatus",
    "TotalSubmitProcs",
    "Cmd",
    "EyrieProgram",
    "Iwd",
    attr::USER_LOG,
    "Args",
    "Arguments",
    attr::REMOTE_WALL_CLOCK_TIME,
    attr::SHADOW_BDAY,
    attr::JOB_CURRENT_START_DATE,
    "RemoteHost",
    "LastRemoteHost",
    "HoldReason",
    attr::REMOVE_REASON,
    "ExitBySignal",
    "ExitCode",
    "ExitSignal",
    attr::JOB_SUCCESS_EXIT_CODE,
];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Idle,
    /// Or sending back its output.
    Running,
    Suspended,
    Held,
    Removed,
    Completed,
    /// It completed, by a signal or with another exit code than that of success.
    Failed,
}

#[derive(Clone, Serialize)]
pub(super) struct Record {
    pub(super) id: String,
    pub(super) cluster: u32,
    pub(super) process: u32,
    pub(super) owner: String,
    pub(super) batch: Option<String>,
    pub(super) state: State,
    pub(super) submitted: i64,
    /// When it came into its state.
    since: i64,
    run_seconds: i64,
    pub(super) command: String,
    arguments: String,
    slot: Option<String>,
    /// Why it is held or removed.
    pub(super) reason: Option<String>,
    exit_code: Option<i64>,
    signal: Option<i64>,
    /// How many jobs its cluster began with.
    #[serde(skip)]
    pub(super) cluster_size: Option<u32>,
    /// It is on a slot, as one that is held or removed still is while it sends back its streams.
    #[serde(skip)]
    pub(super) has_slot: bool,
    #[serde(skip)]
    pub(super) event_log: Option<PathBuf>,
    #[serde(skip)]
    success_code: i64,
}

/// How a job left the queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    ExitCode(i64),
    Signal(i64),
    Removed,
}

impl State {
    pub(super) fn word(self) -> &'static str {
        ["idle", "running", "suspended", "held", "removed", "completed", "failed"][self as usize]
    }
}

impl Record {
    /// `None` for an ad that is not a job's.
    pub(super) fn of(ad: &Ad) -> Option<Self> {
        let text = |name| ad.string(name).map(|text| text.chars().take(LONGEST_TEXT).collect::<String>());
        let number = |name| u32::try_from(ad.int(name)?).ok();
        let cluster = number(attr::CLUSTER_ID)?;
        let process = number(attr::PROC_ID)?;
        let status = ad.int(attr::JOB_STATUS)?;
        let has_ended = status == 4;
        let was_killed = ad.boolean("ExitBySignal") == Some(true);
        let exit_code = ad.int("ExitCode").filter(|_| has_ended && !was_killed);
        let state = match status {
            2 | 6 => State::Running,
            3 => State::Removed,
            4 if was_killed
                || exit_code.is_some_and(|code| code != ad.int(attr::JOB_SUCCESS_EXIT_CODE).unwrap_or(0)) =>
            {
                State::Failed
            }
            4 => State::Completed,
            5 => State::Held,
            7 => State::Suspended,
            _ => State::Idle,
        };
        let is_active = matches!(state, State::Running | State::Suspended);
        let started = ad.int(attr::SHADOW_BDAY).or_else(|| ad.int(attr::JOB_CURRENT_START_DATE)).filter(|_| is_active);
        let this_run = started.map_or(0, |started| eyrie_host::now().saturating_sub(started).max(0));
        Some(Self {
            id: format!("{cluster}.{process}"),
            cluster,
            process,
            owner: text("Owner").unwrap_or_default(),
            batch: text(attr::JOB_BATCH_NAME),
            state,
            submitted: ad.int("QDate").unwrap_or(0),
            since: ad.int("EnteredCurrentStatus").unwrap_or(0),
            run_seconds: ad.int(attr::REMOTE_WALL_CLOCK_TIME).unwrap_or(0).saturating_add(this_run).max(0),
            command: text("EyrieProgram").or_else(|| text("Cmd")).unwrap_or_default(),
            arguments: text("Arguments").or_else(|| text("Args")).unwrap_or_default(),
            slot: text("RemoteHost").filter(|_| is_active).or_else(|| text("LastRemoteHost").filter(|_| has_ended)),
            reason: match state {
                State::Held => text("HoldReason"),
                State::Removed => text(attr::REMOVE_REASON),
                _ => None,
            },
            exit_code,
            signal: ad.int("ExitSignal").filter(|_| has_ended && was_killed),
            cluster_size: number("TotalSubmitProcs"),
            has_slot: ad.string("RemoteHost").is_some(),
            event_log: ad
                .string(attr::USER_LOG)
                .map(|log| path_from_text(&ad.string(attr::IWD).unwrap_or_default()).join(path_from_text(&log))),
            success_code: ad.int(attr::JOB_SUCCESS_EXIT_CODE).unwrap_or(0),
        })
    }

    /// What is known of a job whose ad is gone, from an earlier record of it, or else from one of its cluster.
    pub(super) fn ended(&self, process: u32, ending: Ending) -> Self {
        let (state, exit_code, signal) = match ending {
            Ending::ExitCode(code) if code == self.success_code => (State::Completed, Some(code), None),
            Ending::ExitCode(code) => (State::Failed, Some(code), None),
            Ending::Signal(signal) => (State::Failed, None, Some(signal)),
            Ending::Removed => (State::Removed, None, None),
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

    /// Without its folder.
    pub(super) fn program(&self) -> &str {
        self.command.rsplit('/').next().unwrap_or_default()
    }

    /// What there is to say about its state.
    pub(super) fn detail(&self) -> String {
        let ending = self
            .signal
            .map(|signal| format!("signal {signal}"))
            .or(self.exit_code.map(|code| format!("exit code {code}")));
        ending.or_else(|| self.reason.clone()).or_else(|| self.slot.clone()).unwrap_or_default()
    }
}

/// With the time at which each was submitted, or if they are `past`, at which each ended.
pub(super) fn write_table(out: &mut impl Write, records: &[Record], past: bool) -> io::Result<()> {
    let row = |job: &Record| {
        let mut command = format!("{} {}", job.program(), job.arguments);
        if let Some((end, _)) = command.char_indices().nth(LONGEST_COMMAND_CELL) {
            command.replace_range(end.., "...");
        }
        let time = moment(if past { job.since } else { job.submitted });
        let seconds = job.run_seconds;
        let run_time = format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        vec![job.id.clone(), job.owner.clone(), time, job.state.word().into(), run_time, command, job.detail()]
    };
    let headings = ["JOB", "OWNER", if past { "ENDED" } else { "SUBMITTED" }, "STATE", "RUN TIME", "COMMAND", "DETAIL"];
    table(out, &headings, records.iter().map(row))
}

pub(super) fn moment(unix: i64) -> String {
    let local = Timestamp::from_second(unix).map(|time| time.to_zoned(TimeZone::system()));
    local.map(|time| time.strftime("%b %d %H:%M").to_string()).unwrap_or_default()
}
