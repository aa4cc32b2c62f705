//! Getting events into users' logs, each exactly once.
//!
//! An event is saved with the change that it tells of, and its row is deleted once it is written. One that a crash leaves
//! in doubt is looked for at the end of its log first. Each owner has a task, so a stuck disk delays only its users.

mod append;
mod backlog;

use std::collections::BTreeMap;
use std::io;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use append::UnwrittenEvents;
use backlog::LogBacklog;
use eyrie_classad::path_from_text;
use eyrie_daemon::Daemon;
use eyrie_host::Instant;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::{UserLogEntry, attr};
use eyrie_os_user::{OsUserCache, on_owner_thread};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout_at;

use crate::database::{PendingEvents, RowId};
use crate::settings::SharedSettings;

/// How long a reply waits for its events to be written.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct UserLogWriter(Arc<UserLogState>);

struct UserLogState {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    os_users: Arc<OsUserCache>,
    /// By owner. Only those whose task is running have an entry.
    owners: Mutex<HashMap<String, OwnerEvents>>,
    /// The rows of the events that are written or given up, which the next save deletes.
    written_rows: Mutex<Vec<RowId>>,
}

/// What waits for one owner's task.
#[derive(Default)]
struct OwnerEvents {
    by_path: BTreeMap<String, UnwrittenEvents>,
    /// Each is dropped once the task has tried to write the events that came before it.
    waiters: Vec<oneshot::Sender<()>>,
    /// Wakes the task while it waits to try a log again.
    wake: Arc<Notify>,
    /// When the write began that is under way.
    writing_since: Option<Instant>,
}

/// The text of each entry, once for each log that is to get it.
pub(crate) fn format_events(entries: &[UserLogEntry]) -> Vec<PendingEvents> {
    let mut formatted = Vec::new();
    let mut zone = None;
    for entry in entries {
        let paths = entry.paths();
        if paths.is_empty() {
            continue;
        }
        let zone = zone.get_or_insert_with(|| eyrie_host::local_time().time_zone().clone());
        let time = zone.to_datetime(jiff::Timestamp::from_second(entry.time).unwrap_or_default());
        let text = entry.text(time.strftime("%Y-%m-%d %H:%M:%S"));
        let owner = entry.job.string(attr::OWNER).unwrap_or_default();
        for path in paths {
            formatted.push(PendingEvents { owner: owner.to_string(), path, text: text.clone() });
        }
    }
    formatted
}

impl UserLogWriter {
    pub(crate) fn new(daemon: &Arc<Daemon>, settings: &SharedSettings, os_users: &Arc<OsUserCache>) -> Self {
        Self(Arc::new(UserLogState {
            daemon: daemon.clone(),
            settings: settings.clone(),
            os_users: os_users.clone(),
            owners: Mutex::default(),
            written_rows: Mutex::default(),
        }))
    }

    /// Starts to write events that have just been saved.
    pub(crate) fn write(&self, saved: Vec<(RowId, PendingEvents)>) {
        self.enqueue(saved, UnwrittenEvents::new);
    }

    /// Starts to write events that were found in the database at a start, as far as their logs lack them.
    pub(crate) fn write_restored(&self, saved: Vec<(RowId, PendingEvents)>) {
        self.enqueue(saved, UnwrittenEvents::in_doubt);
    }

    /// Waits a little for these owners' events to be written. It does not wait for a disk that has hung.
    pub(crate) async fn wait_until_written(&self, owners: impl IntoIterator<Item = String>) {
        let owners: HashSet<String> = owners.into_iter().collect();
        let now = Instant::now();
        let waits: Vec<_> = owners.iter().filter_map(|owner| self.add_waiter(owner, now)).collect();
        for (deadline, written) in waits {
            // The caller goes on whether the events were written or not.
            let _ = timeout_at(deadline, written).await;
        }
    }

    /// As [`Self::wait_until_written`], for every owner.
    pub(crate) async fn wait_until_all_written(&self) {
        let owners: Vec<String> = self.0.owners.lock().keys().cloned().collect();
        self.wait_until_written(owners).await;
    }

    /// The rows that the database no longer needs.
    pub(crate) fn take_written_rows(&self) -> Vec<RowId> {
        take(&mut self.0.written_rows.lock())
    }

    /// For rows whose deletion could not be saved.
    pub(crate) fn return_written_rows(&self, rows: Vec<RowId>) {
        self.0.written_rows.lock().extend(rows);
    }

    fn enqueue(&self, saved: Vec<(RowId, PendingEvents)>, unwritten: fn(RowId, String) -> UnwrittenEvents) {
        let mut owners = self.0.owners.lock();
        for (row, PendingEvents { owner, path, text }) in saved {
            let waiting = owners.entry(owner).or_insert_with_key(|owner| {
                self.0.daemon.spawn(self.clone().write_for_owner(owner.clone()));
                OwnerEvents::default()
            });
            waiting.by_path.entry(path).or_default().add(unwritten(row, text));
            waiting.wake.notify_one();
        }
    }

    /// `None` if the owner has no events to write, or if a write has hung for longer than anyone waits.
    fn add_waiter(&self, owner: &str, now: Instant) -> Option<(Instant, oneshot::Receiver<()>)> {
        let mut owners = self.0.owners.lock();
        let waiting = owners.get_mut(owner)?;
        let deadline = waiting.writing_since.unwrap_or(now) + WRITE_TIMEOUT;
        if deadline <= now {
            return None;
        }
        let (written_tx, written_rx) = oneshot::channel();
        waiting.waiters.push(written_tx);
        waiting.wake.notify_one();
        Some((deadline, written_rx))
    }

    /// One owner's task. It ends when none of that owner's events is left.
    async fn write_for_owner(self, owner: String) {
        let mut backlog = LogBacklog::default();
        while let Some(taken) = self.begin_write(&owner, &backlog) {
            let due = backlog.take_due(taken.by_path, Instant::now());
            for (path, events, written) in self.append_as_owner(&owner, due).await {
                let done = match written {
                    Ok(()) => Some(events),
                    Err(why) => backlog.keep_or_give_up(path, events, &why, Instant::now()),
                };
                if let Some(events) = done {
                    self.0.written_rows.lock().extend(events.rows);
                }
            }
            drop(taken.waiters);
            if let Some(waiting) = self.0.owners.lock().get_mut(&owner) {
                waiting.writing_since = None;
            }
            if let Some(retry_at) = backlog.next_retry() {
                // Either new events or the time of the retry end the wait.
                let _ = timeout_at(retry_at, taken.wake.notified()).await;
            }
        }
    }

    /// Takes all that waits for the owner's task. If there is nothing left to write, the task must end.
    fn begin_write(&self, owner: &str, backlog: &LogBacklog) -> Option<OwnerEvents> {
        let mut owners = self.0.owners.lock();
        let waiting = owners.get_mut(owner)?;
        if waiting.by_path.is_empty() && backlog.is_empty() {
            owners.remove(owner);
            return None;
        }
        let emptied = OwnerEvents {
            wake: waiting.wake.clone(),
            writing_since: Some(Instant::now()),
            by_path: BTreeMap::new(),
            waiters: Vec::new(),
        };
        Some(std::mem::replace(waiting, emptied))
    }

    async fn append_as_owner(
        &self,
        owner: &str,
        due: Vec<(String, UnwrittenEvents)>,
    ) -> Vec<(String, UnwrittenEvents, io::Result<()>)> {
        let os_user = self.0.os_users.look_up(owner).await;
        let durability = self.0.settings.get().user_log_sync;
        let append = move |(path, mut events): (String, UnwrittenEvents)| {
            let written = match &os_user {
                Ok(os_user) => os_user.with_rights(|| events.append_to(&path_from_text(&path), durability)).flatten(),
                Err(why) => Err(io::Error::other(why.to_string())),
            };
            (path, events, written)
        };
        on_owner_thread(owner, move || due.into_iter().map(append).collect()).await
    }
}
