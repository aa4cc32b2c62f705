//! Why the queue cannot be opened, saved, imported or handed over.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};

use eyrie_job::JobId;
use eyrie_store::journal::UnreadableJournal;
use rusqlite::ErrorCode;

/// The extension of the file by which the administrator agrees to start with what damage has left.
pub(super) const CONSENT_EXTENSION: &str = "accept-loss";

/// An error of SQLite's or of the file system's.
type StorageFailure = Box<dyn Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum QueueDbError {
    #[error(
        "the queue in {} has format version {found}, and this Eyrie knows versions up to {known}; run the newer Eyrie \
         that wrote it", .path.display()
    )]
    Newer { path: PathBuf, found: i64, known: usize },
    #[error("another schedd is using the queue in {}; stop it, or give this one a SPOOL of its own", .path.display())]
    InUse { path: PathBuf },
    #[error("cannot read the queue in {}: {why}; check that the daemon's user may write to that folder", .path.display())]
    Read { path: PathBuf, why: StorageFailure },
    #[error(
        "the queue in {0} is damaged: {loss}. Jobs that were acknowledged may be missing, and finished ones may run again. \
         Restore it and its -wal file, or create the file {0}.{CONSENT_EXTENSION} to start with what is left", .path.display()
    )]
    Incomplete { path: PathBuf, loss: QueueLoss },
    #[error(
        "the queue in {0} is damaged: {why}. Restore it and its -wal file, or move both away and create the file \
         {0}.{CONSENT_EXTENSION} to start with an empty queue", .path.display()
    )]
    Corrupt { path: PathBuf, why: StorageFailure },
    #[error("cannot save the queue in {}: {why}; check the disk", .path.display())]
    Write { path: PathBuf, why: StorageFailure },
    #[error(
        "cannot import stock's queue from {}: {why}; nothing was imported. Put that right. Setting JOB_QUEUE_LOG to \
         nothing starts the schedd without that queue, but any job that Eyrie had handed over to it then runs again", .path.display()
    )]
    Import { path: PathBuf, why: QueueImportError },
    #[error(
        "a stock schedd has gone on from {}, which was only a copy of Eyrie's queue, so both have the same jobs; nothing \
         was imported. To keep Eyrie's queue, move that file away. To keep HTCondor's, move away the files whose names \
         begin with {}", .stock.display(), .own.display()
    )]
    Diverged { own: PathBuf, stock: PathBuf },
    #[error("cannot write {}, which a stock schedd would start from: {why}; check the disk", .path.display())]
    Export { path: PathBuf, why: io::Error },
}

/// What a damaged database has lost.
#[derive(Debug, thiserror::Error)]
pub enum QueueLoss {
    #[error("the file is missing or empty")]
    Everything,
    #[error("it lacks the last {0} of its saves")]
    Saves(i64),
    #[error("{count} of its rows are not as they were written, first that of {first}")]
    Rows { count: usize, first: String },
}

/// Why Eyrie cannot go on from a stock schedd's queue without losing a job, or dropping a guard.
#[derive(Debug, thiserror::Error)]
pub enum QueueImportError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Journal(#[from] UnreadableJournal),
    #[error("it is damaged at line {0}, which is no operation of a journal")]
    GarbledLine(usize),
    #[error("it is damaged at line {0}: that is no job's id")]
    BadKey(usize),
    #[error("it is damaged at line {line}: job {id} has no cluster")]
    NoCluster { line: usize, id: JobId },
    #[error(
        "{0} has a MaxJobsRunning, which Eyrie's schedd does not enforce; lift it with condor_qusers under HTCondor"
    )]
    MaxJobsRunning(String),
    #[error(
        "cluster {0} has jobs yet to materialize, which Eyrie's schedd cannot make; let it finish, or remove it, under \
         HTCondor"
    )]
    UnfinishedFactory(u32),
    #[error(
        "HTCondor runs cluster {cluster} as {os_user}, and Eyrie would run it as its owner, {owner}; let it finish, or \
         remove it, under HTCondor"
    )]
    OtherOsUser { cluster: u32, os_user: String, owner: String },
}

impl QueueDbError {
    pub(super) fn read(path: &Path, why: rusqlite::Error) -> Self {
        let path = path.into();
        match why.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => Self::InUse { path },
            None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Corrupt { path, why: why.into() }
            }
            Some(_) => Self::Read { path, why: why.into() },
        }
    }

    pub(super) fn write(path: &Path, why: impl Into<StorageFailure>) -> Self {
        Self::Write { path: path.into(), why: why.into() }
    }

    pub(super) fn import(path: &Path, why: impl Into<QueueImportError>) -> Self {
        Self::Import { path: path.into(), why: why.into() }
    }

    pub(super) fn export(path: &Path, why: io::Error) -> Self {
        Self::Export { path: path.into(), why }
    }
}
