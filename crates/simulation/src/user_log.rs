//! Reads a user log as a workflow manager would, and knows which event may follow which.

use eyrie_job::JobId;

/// The head of one event.
#[derive(Clone, Debug)]
pub(crate) struct LoggedEvent {
    pub(crate) number: u8,
    pub(crate) job: JobId,
    /// Such as `2020-01-01 00:01:05`, which sorts as the time does.
    pub(crate) time: String,
    is_hold_by_user: bool,
}

/// What a reader of the log takes a job to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LoggedState {
    Unknown,
    Idle,
    Running,
    HeldBySystem,
    HeldByUser,
    Ended,
}

const SUBMIT: u8 = 0;
const EXECUTE: u8 = 1;
const EVICTED: u8 = 4;
pub(crate) const TERMINATED: u8 = 5;
const IMAGE_SIZE: u8 = 6;
pub(crate) const ABORTED: u8 = 9;
const HELD: u8 = 12;
const RELEASED: u8 = 13;
const REMOTE_ERROR: u8 = 21;
const DISCONNECTED: u8 = 22;
const RECONNECTED: u8 = 23;
const RECONNECT_FAILED: u8 = 24;
const FILE_TRANSFER: u8 = 40;

/// The error is the text of an event that is not well formed.
pub(crate) fn parse(log: &str) -> Result<Vec<LoggedEvent>, &str> {
    log.split_inclusive("\n...\n").map(|text| LoggedEvent::parse(text).ok_or(text)).collect()
}

impl LoggedEvent {
    /// An event begins like `005 (012.000.000) 2020-01-01 00:01:05 Job terminated.`
    fn parse(text: &str) -> Option<Self> {
        let (number, rest) = text.strip_suffix("\n...\n")?.split_once(" (")?;
        let (id, rest) = rest.split_once(".000) ")?;
        let (cluster, proc) = id.split_once('.')?;
        let job = JobId { cluster: cluster.parse().ok()?, proc: proc.parse().ok()? };
        let is_hold_by_user = rest.contains("Job was held.") && rest.contains("\tCode 1 Subcode");
        Some(Self { number: number.parse().ok()?, job, time: rest.get(..19)?.into(), is_hold_by_user })
    }
}

impl LoggedState {
    /// The state after an event, or `None` if that event cannot come now.
    pub(crate) fn after(self, event: &LoggedEvent) -> Option<Self> {
        match (self, event.number) {
            (Self::Unknown, SUBMIT) => Some(Self::Idle),
            (Self::Idle, EXECUTE) => Some(Self::Running),
            // A job that the log still shows as idle may be on a worker already, where it gets its inputs.
            (Self::Idle | Self::Running, FILE_TRANSFER | REMOTE_ERROR | DISCONNECTED | RECONNECTED) => Some(self),
            (Self::Idle | Self::Running, EVICTED | RECONNECT_FAILED) => Some(Self::Idle),
            (Self::Running, IMAGE_SIZE) => Some(Self::Running),
            (Self::Running, TERMINATED) => Some(Self::Ended),
            // As in HTCondor, a user's hold takes the place of any other.
            (Self::Idle | Self::HeldBySystem, HELD) if event.is_hold_by_user => Some(Self::HeldByUser),
            (Self::Idle, HELD) => Some(Self::HeldBySystem),
            (Self::HeldBySystem | Self::HeldByUser, RELEASED) => Some(Self::Idle),
            (Self::Idle | Self::HeldBySystem | Self::HeldByUser, ABORTED) => Some(Self::Ended),
            _ => None,
        }
    }
}
