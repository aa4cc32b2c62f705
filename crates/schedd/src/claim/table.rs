//! The claims that the schedd holds, and the commands with which a startd asks about one or ends it.
//!
//! Each claim is also saved in the queue's database, so that a schedd that restarts can release those that have no job.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_host::hash::HashMap;
use eyrie_queue::ClaimedSlot;
use eyrie_wire::Command;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::access::authorize_worker;
use crate::commit::Committer;
use crate::settings::SharedSettings;

/// The answer to `ALIVE` for a claim that the schedd does not have.
const UNKNOWN_CLAIM: i64 = -1;

pub(crate) struct ClaimTable {
    pub(super) daemon: Arc<Daemon>,
    pub(super) settings: SharedSettings,
    pub(super) schedd_name: Arc<str>,
    committer: Committer,
    /// By claim id: whether the startd has ended the claim.
    claims: Mutex<HashMap<Arc<str>, watch::Sender<bool>>>,
    latest_row: AtomicI64,
    keeps_saved_claims: AtomicBool,
}

impl ClaimTable {
    /// `latest_row` is the highest row id among the claims that are saved already.
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        committer: &Committer,
        schedd_name: &Arc<str>,
        latest_row: i64,
    ) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            schedd_name: schedd_name.clone(),
            committer: committer.clone(),
            claims: Mutex::default(),
            latest_row: latest_row.into(),
            keeps_saved_claims: AtomicBool::new(false),
        })
    }

    /// `ALIVE` and `RELEASE_CLAIM`: a claim id in. To `ALIVE`, the seconds until the next one is due out.
    pub(crate) async fn answer_startd(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        authorize_worker(&self.daemon, &request.peer().clone(), AccessLevel::Read).await?;
        let id = request.receive().await?.secret()?;
        let is_ended = self.claims.lock().get(id.as_str()).cloned();
        if request.command() == Command::ALIVE {
            let interval = self.settings.get().alive_interval.as_secs() as i64;
            let stream = request.stream()?;
            stream.send(stream.message().int(if is_ended.is_some() { interval } else { UNKNOWN_CLAIM })).await?;
        } else if let Some(is_ended) = is_ended {
            is_ended.send_replace(true);
        }
        Ok(AfterCommand::Close)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.claims.lock().is_empty()
    }

    /// For a schedd that is stopping. Its claims are dropped with their tasks, and must stay saved for the next start.
    pub(crate) fn keep_saved_claims(&self) {
        self.keeps_saved_claims.store(true, Relaxed);
    }

    pub(crate) fn delete_saved(&self, row: i64) {
        self.committer.save_claim(row, None);
    }

    /// Gives what tells whether the startd has ended the claim, or `None` if the schedd has that claim already.
    pub(super) fn insert(&self, id: Arc<str>) -> Option<watch::Receiver<bool>> {
        match self.claims.lock().entry(id) {
            Entry::Occupied(_) => None,
            Entry::Vacant(entry) => Some(entry.insert(watch::Sender::new(false)).subscribe()),
        }
    }

    pub(super) fn next_row(&self) -> i64 {
        self.latest_row.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn save(&self, row: i64, claim: &ClaimedSlot) {
        self.committer.save_claim(row, Some(claim.to_stored()));
    }

    pub(super) fn remove(&self, id: &str, row: i64) {
        self.claims.lock().remove(id);
        if !self.keeps_saved_claims.load(Relaxed) {
            self.delete_saved(row);
        }
    }
}
