//! Making changes durable, many in one write, and only then acting on them.
//!
//! What a tool asks for, be it new jobs or a [`UserChange`], reaches the queue only once it is on disk. What the schedd
//! does by itself takes effect in memory at once; its events, and whoever must be told of it, wait for the disk. So the
//! order is always: save, then write the user log, then answer.

mod pending;
mod writer;

use std::sync::Arc;

use eyrie_queue::UserChange;
pub(crate) use pending::SaveError;
use pending::{PendingSave, SaveAnswer, SaveRequests};
use tokio::sync::oneshot;
pub(crate) use writer::DatabaseWriter;

use crate::database::{QueueChanges, RowId};

/// Asks the [`DatabaseWriter`] for saves.
#[derive(Clone)]
pub(crate) struct Committer(Arc<SaveRequests>);

impl Committer {
    pub(crate) fn of(writer: &DatabaseWriter) -> Self {
        Self(writer.requests().clone())
    }

    /// Returns once the queue, as it is now, is durable. After an error the save is tried again without being asked.
    pub(crate) async fn saved(&self) -> Result<(), SaveError> {
        self.ask(|pending, answer| pending.waiters.push(answer)).await
    }

    /// Returns once the new jobs, user records and changes are durable, and the queue shows them. After an error nothing
    /// has changed. The rows of events and changes get their ids here.
    pub(crate) async fn commit(&self, request: QueueChanges) -> Result<(), SaveError> {
        self.ask(|pending, answer| pending.commits.push((request, answer))).await
    }

    pub(crate) async fn commit_change(&self, change: UserChange) -> Result<(), SaveError> {
        self.commit(QueueChanges { user_changes: vec![(0, change)], ..QueueChanges::default() }).await
    }

    /// After this succeeds, a small change can be saved even if the disk has filled meanwhile.
    pub(crate) async fn check_room(&self) -> Result<(), SaveError> {
        let is_short_of_room = self.0.pending.lock().is_short_of_room;
        if is_short_of_room { self.commit(QueueChanges::default()).await } else { Ok(()) }
    }

    /// Saves a claim with the next write, so that one that has no job when the schedd crashes can be released
    /// afterwards. `None` deletes the row.
    pub(crate) fn save_claim(&self, row: RowId, claim: Option<Arc<str>>) {
        self.0.pending.lock().claims.push((row, claim));
        self.0.changed.notify_one();
    }

    /// Saves the queue for the last time. Whoever then waits for a save is never answered.
    pub(crate) async fn close(&self) -> Result<(), SaveError> {
        self.ask(|pending, answer| pending.close = Some(answer)).await
    }

    async fn ask(&self, add: impl FnOnce(&mut PendingSave, SaveAnswer)) -> Result<(), SaveError> {
        let (answer_tx, answer_rx) = oneshot::channel();
        add(&mut self.0.pending.lock(), answer_tx);
        self.0.changed.notify_one();
        self.0.is_awaited.notify_one();
        answer_rx.await.unwrap_or(Err(SaveError::Stopping))
    }
}
