//! What the schedd has changed by itself, on its way to the disk.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_host::hash::HashSet;
use eyrie_job::{JobId, UserLogEntry, attr};

/// What one write must make durable. The rows are in no order.
#[derive(Default)]
pub struct SaveBatch {
    /// A cluster that has left the queue has `None`.
    pub clusters: Vec<(u32, Option<Ad>)>,
    /// A job that has left the queue has `None`.
    pub jobs: Vec<(JobId, Option<JobRow>)>,
    /// These go to the users' logs once the rows are on disk. They are given only once, even if the write fails.
    pub log_entries: Vec<UserLogEntry>,
    /// Each job's ad just after each change of its `JobStatus`, in order. It is empty unless that was asked for.
    pub status_changes: Vec<(JobId, Ad)>,
}

/// A job as it is stored.
pub struct JobRow {
    pub ad: Ad,
    /// Only the attributes in which the job differs from this ad are written.
    pub cluster: Ad,
    /// The job's placement, in its stored form.
    pub claim: Option<Arc<str>>,
}

/// What has changed since the last batch was begun.
#[derive(Default)]
pub(crate) struct UnsavedChanges {
    pub(crate) rows: UnsavedRows,
    pub(crate) log_entries: Vec<UserLogEntry>,
    pub(crate) reports_status_changes: bool,
}

/// The part of a batch that the queue remembers until it hears whether the batch was saved.
#[derive(Default)]
pub(crate) struct UnsavedRows {
    pub(crate) clusters: HashSet<u32>,
    pub(crate) jobs: HashSet<JobId>,
    pub(crate) status_changes: Vec<(JobId, Ad)>,
    /// The jobs that may go to the history once these rows are on disk.
    pub(crate) finished: Vec<JobId>,
}

impl UnsavedChanges {
    pub(crate) fn note_status_change(&mut self, id: JobId, old: &Ad, new: &Ad) {
        if self.reports_status_changes && old.int(attr::JOB_STATUS) != new.int(attr::JOB_STATUS) {
            self.rows.status_changes.push((id, new.clone()));
        }
    }
}

impl UnsavedRows {
    /// Takes back the rows of a batch that was not saved.
    pub(crate) fn put_back(&mut self, earlier: Self) {
        self.clusters.extend(earlier.clusters);
        self.jobs.extend(earlier.jobs);
        self.status_changes.splice(..0, earlier.status_changes);
        self.finished.splice(..0, earlier.finished);
    }
}
