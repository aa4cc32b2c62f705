//! The task that owns the database. It gathers all that waits, writes it in one transaction, and then acts on it.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::DedicatedThread;
use eyrie_queue::{QueueEvent, SavedJob, SavedRequest};
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::pending::{SaveAnswer, SaveError, SaveRequests};
use crate::database::{PendingEvents, QueueChanges, QueueContents, QueueDb, ReserveUse, RowId};
use crate::queue::QueueHandle;
use crate::user_log::{UserLogWriter, format_events};

/// The longest time between two writes. A write retries a failed one, and deletes the events that have reached their logs.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a change that nobody waits for may wait for others. A short job makes a dozen, and each write has a sync.
const BATCH_DELAY: Duration = Duration::from_millis(250);
/// The least time between writes while they keep failing.
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub(crate) struct DatabaseWriter {
    database: QueueDb,
    queue: QueueHandle,
    user_log: UserLogWriter,
    requests: Arc<SaveRequests>,
    /// The id of the latest row of events or of a user's change.
    latest_row: RowId,
    /// The rows of the users' changes whose effects are in memory, and are not saved yet.
    applied_user_changes: Vec<RowId>,
    /// The events of writes that have failed. They go before any others.
    unsaved_events: Vec<PendingEvents>,
}

/// How one write went.
struct WriteOutcome {
    /// For the changes that the queue has made by itself.
    own: Result<(), SaveError>,
    /// For each of the tools' commits, in order.
    commits: Vec<Result<(), SaveError>>,
}

impl DatabaseWriter {
    /// `contents` is what `database` had at the start. Its users' changes must be applied before this runs.
    pub(crate) fn new(
        database: QueueDb,
        contents: &QueueContents,
        queue: &QueueHandle,
        user_log: &UserLogWriter,
    ) -> Self {
        let applied_user_changes: Vec<RowId> = contents.user_changes.iter().map(|(row, _)| *row).collect();
        let latest_events = contents.events.last().map(|(row, _)| *row);
        Self {
            database,
            queue: queue.clone(),
            user_log: user_log.clone(),
            requests: Arc::default(),
            latest_row: latest_events.max(applied_user_changes.last().copied()).unwrap_or(0),
            applied_user_changes,
            unsaved_events: Vec::new(),
        }
    }

    pub(super) fn requests(&self) -> &Arc<SaveRequests> {
        &self.requests
    }

    /// Saves until the queue is closed. The writes run on `thread`, so that they never wait behind other work that blocks.
    pub(crate) async fn run(mut self, thread: DedicatedThread) {
        let mut was_failing = false;
        loop {
            wait_for_changes(&self.queue, &self.requests).await;
            let close = self.requests.pending.lock().close.take();
            if let Some(answer) = close {
                answer_caller(answer, thread.run(move || self.close()).await);
                return;
            }
            let save = move || {
                let outcome = self.save();
                (self, outcome)
            };
            let (writer, outcome) = thread.run(save).await;
            self = writer;
            match &outcome {
                Err(_) if was_failing => sleep(RETRY_DELAY).await,
                Err(why) => error!("{why}. Until then no job is submitted, started or finished"),
                Ok(()) if was_failing => info!("the queue is being saved again"),
                Ok(()) => {}
            }
            was_failing = outcome.is_err();
        }
    }

    fn close(mut self) -> Result<(), SaveError> {
        self.requests.pending.lock().commits.clear();
        self.save()?;
        if !self.applied_user_changes.is_empty() {
            self.save()?;
        }
        Ok(self.database.close()?)
    }

    /// Gives the outcome for the queue's own changes. Each commit is told its own.
    fn save(&mut self) -> Result<(), SaveError> {
        // The waiters are taken first, so that all that they wait for is among the changes.
        let mut pending = self.requests.pending.lock();
        let waiters = take(&mut pending.waiters);
        let mut commits = take(&mut pending.commits);
        let claims = take(&mut pending.claims);
        drop(pending);
        // A tool that has given up waiting has told its user of a failure.
        commits.retain(|(_, answer)| !answer.is_closed());
        let own = QueueChanges { claims, ..self.take_own_changes() };
        for (commit, _) in &mut commits {
            self.number_rows(commit);
        }

        let outcome = self.write(&own, &commits.iter().map(|(commit, _)| commit).collect::<Vec<_>>());
        self.requests.pending.lock().is_short_of_room = outcome.own.is_err() || !self.database.has_whole_reserve();
        if outcome.own.is_ok() {
            self.user_log.write(own.events);
            self.queue.apply(QueueEvent::Saved);
        } else {
            self.keep_for_next_write(own);
            self.queue.apply(QueueEvent::NotSaved);
        }
        for waiter in waiters {
            answer_caller(waiter, outcome.own.clone());
        }
        for ((commit, answer), written) in commits.into_iter().zip(outcome.commits) {
            if written.is_ok() {
                self.apply_commit(commit);
            }
            answer_caller(answer, written);
        }
        outcome.own
    }

    /// What the queue has changed by itself since the last write. Its events are formatted here, outside its lock.
    fn take_own_changes(&mut self) -> QueueChanges {
        let batch = self.queue.begin_save();
        let mut events = take(&mut self.unsaved_events);
        events.extend(format_events(&batch.log_entries));
        QueueChanges {
            clusters: batch.clusters,
            jobs: batch.jobs,
            status_changes: batch.status_changes,
            events: self.one_row_per_log(events),
            written_events: self.user_log.take_written_rows(),
            applied_user_changes: take(&mut self.applied_user_changes),
            ..QueueChanges::default()
        }
    }

    fn number_rows(&mut self, commit: &mut QueueChanges) {
        commit.events = self.one_row_per_log(commit.events.drain(..).map(|(_, events)| events));
        for (row, _) in &mut commit.user_changes {
            *row = self.next_row();
        }
    }

    fn one_row_per_log(&mut self, events: impl IntoIterator<Item = PendingEvents>) -> Vec<(RowId, PendingEvents)> {
        let mut by_log = BTreeMap::<_, String>::new();
        for PendingEvents { owner, path, text } in events {
            *by_log.entry((owner, path)).or_default() += &text;
        }
        by_log.into_iter().map(|((owner, path), text)| (self.next_row(), PendingEvents { owner, path, text })).collect()
    }

    fn next_row(&mut self) -> RowId {
        self.latest_row += 1;
        self.latest_row
    }

    /// Writes all in one transaction. If that fails, it writes as much as there is room for.
    fn write(&mut self, own: &QueueChanges, commits: &[&QueueChanges]) -> WriteOutcome {
        if !commits.is_empty() && self.database.save(&[&[own], commits].concat(), ReserveUse::MustBeWhole).is_ok() {
            return WriteOutcome { own: Ok(()), commits: vec![Ok(()); commits.len()] };
        }
        let own_reserve = if own.applied_user_changes.is_empty() { ReserveUse::None } else { ReserveUse::Half };
        let own = self.database.save(&[own], own_reserve).map_err(SaveError::from);
        let save_alone = |commit: &&QueueChanges| {
            let reserve = reserve_for(commit);
            if reserve == ReserveUse::MustBeWhole {
                // No new work is taken while the schedd cannot save what it has.
                own.clone()?;
            }
            Ok(self.database.save(&[commit], reserve)?)
        };
        WriteOutcome { commits: commits.iter().map(save_alone).collect(), own }
    }

    /// Lets the queue show a commit that is durable. Since this happens between two writes, no write has only a part of
    /// the effects of a user's change.
    fn apply_commit(&mut self, commit: QueueChanges) {
        self.user_log.write(commit.events);
        let (rows, changes): (Vec<RowId>, _) = commit.user_changes.into_iter().unzip();
        let jobs = commit.jobs.into_iter().filter_map(|(id, row)| Some(SavedJob { id, ad: row?.ad, placement: None }));
        self.queue.apply_saved(SavedRequest {
            clusters: commit.clusters.into_iter().filter_map(|(number, ad)| Some((number, ad?))).collect(),
            jobs: jobs.collect(),
            users: commit.users,
            changes,
        });
        self.applied_user_changes.extend(rows);
    }

    /// The queue itself offers its jobs and clusters again.
    fn keep_for_next_write(&mut self, unsaved: QueueChanges) {
        self.applied_user_changes = unsaved.applied_user_changes;
        self.unsaved_events = unsaved.events.into_iter().map(|(_, events)| events).collect();
        self.user_log.return_written_rows(unsaved.written_events);
        self.requests.pending.lock().claims.splice(..0, unsaved.claims);
    }
}

async fn wait_for_changes(queue: &QueueHandle, requests: &SaveRequests) {
    tokio::select! {
        biased;
        () = queue.signals().save.notified() => {}
        () = requests.changed.notified() => {}
        () = sleep(IDLE_INTERVAL) => {}
    }
    // The write is due whether or not anybody comes to wait for it.
    let _ = timeout(BATCH_DELAY, requests.is_awaited.notified()).await;
}

/// Stopping jobs is how users make room on a full disk, so that may use the most of the reserve.
fn reserve_for(commit: &QueueChanges) -> ReserveUse {
    if commit.user_changes.is_empty() || !commit.jobs.is_empty() {
        ReserveUse::MustBeWhole
    } else if commit.user_changes.iter().all(|(_, change)| change.stops_jobs()) {
        ReserveUse::All
    } else {
        ReserveUse::Half
    }
}

fn answer_caller(answer: SaveAnswer, outcome: Result<(), SaveError>) {
    // The caller may have stopped waiting.
    let _ = answer.send(outcome);
}
