//! What the database holds, and what one save changes of it.

use std::collections::BTreeMap;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_job::JobId;
use eyrie_queue::{JobRow, UserChange, UserRecords};

/// The id of a row of claims, of pending events or of users' changes.
pub(crate) type RowId = i64;

/// The whole queue, as it is read at a start.
#[derive(Default)]
pub(crate) struct QueueContents {
    pub(crate) next_cluster: u32,
    /// Where the schedd listened when it last started; empty if that is not known.
    pub(crate) address: String,
    pub(crate) clusters: BTreeMap<u32, Ad>,
    /// In the order of their ids.
    pub(crate) jobs: Vec<StoredJob>,
    /// Every claim that the schedd held, with a job or without.
    pub(crate) claims: Vec<(RowId, Arc<str>)>,
    /// Events that may or may not have reached their logs.
    pub(crate) events: Vec<(RowId, PendingEvents)>,
    /// The users' changes whose effects are not among the jobs yet, oldest first.
    pub(crate) user_changes: Vec<(RowId, UserChange)>,
    pub(crate) users: UserRecords,
}

pub(crate) struct StoredJob {
    pub(crate) id: JobId,
    pub(crate) ad: Ad,
    /// The stored form of its `Placement`, while it may be running.
    pub(crate) claim: Option<Arc<str>>,
}

/// The text of whole events, on its way to one user log.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PendingEvents {
    /// The account with whose rights the log is written.
    pub(crate) owner: String,
    pub(crate) path: String,
    pub(crate) text: String,
}

/// What one transaction changes. A cluster, a job or a claim that comes with `None` is deleted.
#[derive(Default)]
pub(crate) struct QueueChanges {
    /// Zero to leave it as it is.
    pub(crate) next_cluster: u32,
    pub(crate) address: Option<String>,
    pub(crate) clusters: Vec<(u32, Option<Ad>)>,
    pub(crate) jobs: Vec<(JobId, Option<JobRow>)>,
    /// For the live log alone: each job's ad just after each change of its `JobStatus`, in order.
    pub(crate) status_changes: Vec<(JobId, Ad)>,
    pub(crate) claims: Vec<(RowId, Option<Arc<str>>)>,
    pub(crate) events: Vec<(RowId, PendingEvents)>,
    /// The rows of events that have reached their logs.
    pub(crate) written_events: Vec<RowId>,
    pub(crate) user_changes: Vec<(RowId, UserChange)>,
    /// The rows of users' changes whose effects are among `jobs`.
    pub(crate) applied_user_changes: Vec<RowId>,
    /// All of the records, if any has changed.
    pub(crate) users: Option<UserRecords>,
    /// The clusters that were seen in a stock schedd's queue.
    pub(crate) imported: Vec<ClusterIdentity>,
}

/// Tells a cluster from another that a different schedd has given the same id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClusterIdentity {
    pub(super) number: u32,
    /// Its `QDate`.
    pub(super) submitted: i64,
}

impl QueueContents {
    /// Each cluster's id and its jobs.
    pub(crate) fn jobs_by_cluster(&self) -> impl Iterator<Item = (u32, &[StoredJob])> {
        self.jobs.chunk_by(|a, b| a.id.cluster == b.id.cluster).map(|jobs| (jobs[0].id.cluster, jobs))
    }
}

impl QueueChanges {
    /// Whether it changes anything in the database.
    pub(super) fn has_rows(&self) -> bool {
        let counts = [
            self.clusters.len(),
            self.jobs.len(),
            self.claims.len(),
            self.events.len(),
            self.written_events.len(),
            self.user_changes.len(),
            self.applied_user_changes.len(),
            self.imported.len(),
        ];
        counts.iter().any(|count| *count > 0) || self.next_cluster > 0 || self.address.is_some() || self.users.is_some()
    }
}

impl ClusterIdentity {
    pub(super) fn of(number: u32, cluster: &Ad) -> Self {
        Self { number, submitted: cluster.int(eyrie_job::attr::Q_DATE).unwrap_or(0) }
    }
}
