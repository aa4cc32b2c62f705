//! How a transfer ended.

use std::io;
use std::path::Path;

use eyrie_classad::Ad;
use eyrie_wire::WireError;
use rustix::io::Errno;

// Between peers, 12 and 13 say which end failed. In a job's ad they say whether outputs or inputs did.
pub(crate) const RECEIVE_FAILED: i64 = 12;
pub(crate) const SEND_FAILED: i64 = 13;
pub(crate) const OUTPUT: i64 = 12;
pub(crate) const INPUT: i64 = 13;
pub(crate) const INPUT_TOO_LARGE: i64 = 32;
pub(crate) const OUTPUT_TOO_LARGE: i64 = 33;

/// What a transfer moved.
#[derive(Clone, Debug, Default)]
pub struct TransferTotals {
    /// Those that went over this connection. Folders do not count.
    pub files: u64,
    pub bytes: u64,
    pub folders: u64,
    /// Those that the worker was told to fetch, or says that it stored.
    pub urls: u64,
    /// The job has not ended: these are a checkpoint, or what an eviction saved.
    pub intermediate: bool,
    /// The numbers in the peer's `TransferStats`, such as `HttpsSizeBytes`. It may have made them up.
    pub peer_stats: Ad,
    /// The same for the inputs that an Eyrie worker fetched from URLs, which it can only tell along with the outputs.
    pub peer_input_stats: Ad,
    /// What the job's owner should know although nothing failed, such as a link that was left out. Each is one line.
    pub notes: Vec<String>,
}

/// Why a transfer failed, at either end. The stream is of no more use.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct TransferFailure {
    /// `HoldReasonCode`: 13 for inputs and 12 for outputs, or 32 and 33 if they are too large.
    pub code: i64,
    /// `HoldReasonSubCode`: an errno, a plugin's status, or 0.
    pub subcode: i64,
    /// `HoldReason`. It is one line.
    pub reason: String,
    /// The job is not to blame, so it should not be held.
    pub try_again: bool,
    /// What had moved by then.
    pub moved: TransferTotals,
}

/// A failure, before it is known what the transfer was for.
#[derive(Clone, Debug)]
pub(crate) struct TransferError {
    pub(crate) code: i64,
    pub(crate) subcode: i64,
    pub(crate) detail: String,
    pub(crate) try_again: bool,
    pub(crate) is_at_peer: bool,
}

impl TransferError {
    pub(crate) fn new(code: i64, subcode: i64, detail: String) -> Self {
        Self { code, subcode, detail, try_again: false, is_at_peer: false }
    }

    pub(crate) fn errno(code: i64, errno: Errno, detail: String) -> Self {
        Self::new(code, errno.raw_os_error().into(), detail)
    }

    pub(crate) fn reading(path: &Path, error: impl Into<io::Error>) -> Self {
        Self::io(SEND_FAILED, &format!("reading from file {}", path.display()), &error.into())
    }

    pub(crate) fn writing(path: &Path, error: impl Into<io::Error>) -> Self {
        Self::io(RECEIVE_FAILED, &format!("writing to file {}", path.display()), &error.into())
    }

    pub(crate) fn io(code: i64, doing: &str, error: &io::Error) -> Self {
        let own_refusal = (error.kind() == io::ErrorKind::PermissionDenied).then_some(Errno::ACCESS.raw_os_error());
        let errno = error.raw_os_error().or(own_refusal).unwrap_or(0);
        let text = error.to_string();
        let text = text.split(" (os error").next().unwrap_or_default();
        // This process is short of something, which says nothing about the job.
        let try_again = matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM));
        Self { try_again, ..Self::new(code, errno.into(), format!("{doing}: (errno {errno}) {text}")) }
    }

    pub(crate) fn too_large(code: i64, max_bytes: u64) -> Self {
        let (way, knob) = if code == INPUT_TOO_LARGE { ("upload", "input") } else { ("download", "output") };
        let megabytes = max_bytes >> 20;
        let advice = format!("transfer less, or raise max_transfer_{knob}_mb");
        Self::new(code, 0, format!("max total {way} bytes exceeded (max={megabytes} MB); {advice}"))
    }

    /// On a worker, a disk that is full or broken is not the job's fault.
    pub(crate) fn blaming_scratch_disk(self) -> Self {
        let errors = [Errno::NOSPC, Errno::DQUOT, Errno::ROFS, Errno::IO];
        let is_the_disks = errors.iter().any(|errno| self.subcode == i64::from(errno.raw_os_error()));
        Self { try_again: self.try_again || is_the_disks, ..self }
    }

    pub(crate) fn with_advice(mut self, advice: &str) -> Self {
        self.detail = format!("{}; {advice}", self.detail);
        self
    }

    /// `code` is [`INPUT`] or [`OUTPUT`], and `place` says where it went wrong.
    pub(crate) fn into_failure(self, code: i64, place: &str, moved: TransferTotals) -> TransferFailure {
        let files = if code == INPUT { "input" } else { "output" };
        let reason = one_line(&format!("Transfer {files} files failure at {place}. Details: {}", self.detail));
        // A peer must not pick the code: some mean that the user or the schedd held the job.
        let code = if matches!(self.code, INPUT_TOO_LARGE | OUTPUT_TOO_LARGE) { self.code } else { code };
        TransferFailure { code, subcode: self.subcode, reason, try_again: self.try_again, moved }
    }
}

impl From<WireError> for TransferError {
    fn from(error: WireError) -> Self {
        let subcode = if let WireError::Io(error) = &error { error.raw_os_error().unwrap_or(0) } else { 0 };
        Self { try_again: true, ..Self::new(RECEIVE_FAILED, subcode.into(), format!("the connection failed: {error}")) }
    }
}

/// A line break in a file's name would let a worker forge an event in the job's log.
pub(crate) fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
