//! How a transfer ended.

use std::io;
use std::path::Path;

use eyrie_classad::Ad;
use eyrie_job::HoldCode;
use eyrie_wire::WireError;
use rustix::io::Errno;

// Between peers, the two hold codes of a transfer say which end failed. In a job's ad they say whether outputs or inputs did.
pub(crate) const RECEIVE_FAILED: HoldCode = HoldCode::TRANSFER_OUTPUT_ERROR;
pub(crate) const SEND_FAILED: HoldCode = HoldCode::TRANSFER_INPUT_ERROR;

/// Which of a job's files a transfer moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SandboxKind {
    Input,
    Output,
}

/// What a transfer moved.
#[derive(Clone, Debug, Default)]
pub struct TransferTotals {
    /// The files that went over this connection. Folders do not count.
    pub files: u64,
    pub bytes: u64,
    pub folders: u64,
    /// The files that the worker was told to fetch, or says that it stored.
    pub urls: u64,
    /// The job has not ended: these are a checkpoint, or what an eviction saved.
    pub intermediate: bool,
    /// The numbers in the peer's `TransferStats`, such as `HttpsSizeBytes`. The peer may have made them up.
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
    pub code: HoldCode,
    /// `HoldReasonSubCode`: an errno, a plugin's status, or 0.
    pub subcode: i64,
    /// `HoldReason`. It is one line.
    pub reason: String,
    /// The job is not to blame, so it should not be held.
    pub try_again: bool,
    /// What had moved before the failure.
    pub totals: TransferTotals,
}

/// What went wrong at one end. [`Self::into_failure`] adds which files were moving, and between which hosts.
#[derive(Clone, Debug)]
pub(crate) struct TransferError {
    pub(crate) code: HoldCode,
    pub(crate) subcode: i64,
    pub(crate) detail: String,
    pub(crate) try_again: bool,
    pub(crate) is_at_peer: bool,
}

impl TransferError {
    pub(crate) fn new(code: HoldCode, subcode: i64, detail: String) -> Self {
        Self { code, subcode, detail, try_again: false, is_at_peer: false }
    }

    pub(crate) fn errno(code: HoldCode, errno: Errno, detail: String) -> Self {
        Self::new(code, errno.raw_os_error().into(), detail)
    }

    pub(crate) fn reading(path: &Path, error: impl Into<io::Error>) -> Self {
        Self::io(SEND_FAILED, &format!("reading from file {}", path.display()), &error.into())
    }

    pub(crate) fn writing(path: &Path, error: impl Into<io::Error>) -> Self {
        Self::io(RECEIVE_FAILED, &format!("writing to file {}", path.display()), &error.into())
    }

    pub(crate) fn io(code: HoldCode, doing: &str, error: &io::Error) -> Self {
        let own_refusal = (error.kind() == io::ErrorKind::PermissionDenied).then_some(Errno::ACCESS.raw_os_error());
        let errno = error.raw_os_error().or(own_refusal).unwrap_or(0);
        let text = error.to_string();
        let text = text.split(" (os error").next().unwrap_or_default();
        // This process is short of something, which says nothing about the job.
        let try_again = matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM));
        Self { try_again, ..Self::new(code, errno.into(), format!("{doing}: (errno {errno}) {text}")) }
    }

    pub(crate) fn too_large(kind: SandboxKind, max_bytes: u64) -> Self {
        let (code, way, knob) = match kind {
            SandboxKind::Input => (HoldCode::MAX_TRANSFER_INPUT_SIZE_EXCEEDED, "upload", "input"),
            SandboxKind::Output => (HoldCode::MAX_TRANSFER_OUTPUT_SIZE_EXCEEDED, "download", "output"),
        };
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

    /// The failure as the job's owner is told of it. `place` says at which host it happened.
    pub(crate) fn into_failure(self, kind: SandboxKind, place: &str, moved: TransferTotals) -> TransferFailure {
        let (files, usual_code) = match kind {
            SandboxKind::Input => ("input", HoldCode::TRANSFER_INPUT_ERROR),
            SandboxKind::Output => ("output", HoldCode::TRANSFER_OUTPUT_ERROR),
        };
        let reason = one_line(&format!("Transfer {files} files failure at {place}. Details: {}", self.detail));
        // A peer must not pick the code: some mean that the user or the schedd held the job.
        let code = match self.code {
            HoldCode::MAX_TRANSFER_INPUT_SIZE_EXCEEDED | HoldCode::MAX_TRANSFER_OUTPUT_SIZE_EXCEEDED => self.code,
            _ => usual_code,
        };
        TransferFailure { code, subcode: self.subcode, reason, try_again: self.try_again, totals: moved }
    }
}

impl From<WireError> for TransferError {
    fn from(error: WireError) -> Self {
        let subcode = if let WireError::Io(error) = &error { error.raw_os_error().unwrap_or(0) } else { 0 };
        Self { try_again: true, ..Self::new(RECEIVE_FAILED, subcode.into(), format!("the connection failed: {error}")) }
    }
}

/// Replaces control characters, since a line break in a file's name would let a worker forge an event in the job's log.
pub(crate) fn one_line(text: &str) -> String {
    text.replace(char::is_control, " ")
}
