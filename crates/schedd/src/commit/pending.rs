//! What waits for the next write to the database.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::database::{QueueChanges, QueueDbError, RowId};

#[derive(Default)]
pub(super) struct SaveRequests {
    pub(super) pending: Mutex<PendingSave>,
    /// Something was added to `pending`.
    pub(super) changed: Notify,
    /// Somebody waits for the next write, so it is not put off.
    pub(super) is_awaited: Notify,
}

#[derive(Default)]
pub(super) struct PendingSave {
    /// Those who wait for the queue's own changes to be durable.
    pub(super) waiters: Vec<SaveAnswer>,
    /// What tools have asked for, which the queue does not show yet.
    pub(super) commits: Vec<(QueueChanges, SaveAnswer)>,
    /// In order; `None` for a claim that has ended.
    pub(super) claims: Vec<(RowId, Option<Arc<str>>)>,
    /// Set if the next write is to be the last.
    pub(super) close: Option<SaveAnswer>,
    /// Whether the last write failed, or left the disk reserve less than whole.
    pub(super) is_short_of_room: bool,
}

pub(super) type SaveAnswer = oneshot::Sender<Result<(), SaveError>>;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum SaveError {
    /// One failure is shared by all who waited for that write.
    #[error(transparent)]
    Database(Arc<QueueDbError>),
    #[error("the schedd is stopping")]
    Stopping,
}

impl From<QueueDbError> for SaveError {
    fn from(why: QueueDbError) -> Self {
        Self::Database(Arc::new(why))
    }
}
