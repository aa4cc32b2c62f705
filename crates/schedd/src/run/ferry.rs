//! A running job's transfers. The starter opens a connection for each, and names the run by its transfer key.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eyrie_classad::{Ad, AdBuilder, Secrets};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest};
use eyrie_job::attr;
use eyrie_os_user::OsUser;
use eyrie_transfer::{SubmitSandbox, TransferContext, TransferProgress, may_use_spool};
use eyrie_wire::Command;
use tokio::sync::{Mutex, watch};
use tracing::warn;

use crate::Schedd;
use crate::event::Event;
use crate::flock::near::Route;
use crate::job::transfers::{Direction, TransferStep};
use crate::job::{Hold, JobId, code};
use crate::queue::Queue;

/// The most events that a worker may add to the job's log in one run.
const MAX_EVENTS: u64 = 1000;

pub(crate) struct Ferry {
    id: JobId,
    account: Arc<OsUser>,
    sandbox: SubmitSandbox,
    has_spool: bool,
    /// For a job in another pool.
    route: Option<Arc<Route>>,
    /// Held during a transfer. It has the latest one's failure, and whether that was of the inputs.
    latest: Mutex<Option<(Hold, bool)>>,
    state: watch::Sender<State>,
    events: AtomicU64,
}

#[derive(Clone, PartialEq)]
enum State {
    Open,
    /// In a way that another try would not mend.
    Failed(Box<Hold>),
    /// The run is over, so nothing more may be read or written.
    Closed,
}

/// The right of one run's worker to move its files.
pub(super) struct Pass {
    schedd: Arc<Schedd>,
    key: String,
    ferry: Arc<Ferry>,
}

impl Pass {
    pub(super) async fn issue(schedd: &Arc<Schedd>, id: JobId, job: &Ad) -> Result<Self, Hold> {
        let owner = job.string(attr::OWNER).unwrap_or_default();
        let account = schedd.accounts.find(&owner).await.map_err(|why| Hold::new(code::NO_ACCOUNT, why))?;
        let again = |why: String| Hold::new(code::SHOULD_REQUEUE, why);
        let has_spool = may_use_spool(job);
        if has_spool {
            schedd.make_spool(id, job).await.map_err(again)?;
        }
        let sandbox = schedd.sandbox(id, job, account.clone());
        let latest = Mutex::default();
        let state = watch::Sender::new(State::Open);
        let route = job.string("RemotePool").and_then(|pool| schedd.atlas.route(&pool));
        let ferry = Arc::new(Ferry { id, account, sandbox, has_spool, route, latest, state, events: 0.into() });
        let key = eyrie_security::new_secret().map_err(|why| again(why.to_string()))?;
        schedd.ferries.lock().insert(key.clone(), ferry.clone());
        Ok(Self { schedd: schedd.clone(), key, ferry })
    }

    pub(super) fn ferry(&self) -> &Arc<Ferry> {
        &self.ferry
    }

    pub(super) fn secrets(&self) -> Secrets {
        Secrets::of("TransferKey", &self.key)
    }

    /// It also stops a transfer that is under way.
    pub(super) fn revoke(&self) {
        self.schedd.ferries.lock().remove(&self.key);
        self.ferry.state.send_replace(State::Closed);
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.revoke();
    }
}

impl Ferry {
    /// Waits for a transfer to fail for good.
    pub(super) async fn failure(&self) -> Hold {
        let mut state = self.state.subscribe();
        loop {
            if let State::Failed(hold) = &*state.borrow_and_update() {
                return Hold::clone(hold);
            }
            // The sender is this ferry's own.
            let _ = state.changed().await;
        }
    }

    /// Waits for a transfer that is under way, and gives the latest one's failure.
    pub(super) async fn settle(&self) -> Option<Hold> {
        self.latest.lock().await.clone().map(|(hold, _)| hold)
    }

    /// Tells the starter which files an earlier run left, and what to send if this one is stopped.
    pub(super) async fn add_leftovers(&self, job: &mut AdBuilder) {
        self.sandbox.ask_for_streams(job);
        match if self.has_spool { self.sandbox.intermediate_files().await } else { Ok(None) } {
            Ok(files) => _ = files.map(|files| job.set("TransferIntermediate", files)),
            Err(why) => warn!("cannot list the spool folder of job {}: {why}", self.id),
        }
    }

    /// For an event that the worker has caused.
    pub(super) fn tell(&self, queue: &mut Queue, event: &Event) {
        if queue.logs_run(self.id) && self.events.fetch_add(1, Relaxed) < MAX_EVENTS {
            queue.tell(self.id, event);
        }
    }

    pub(super) fn ids(&self) -> (i64, i64) {
        (self.account.uid.as_raw().into(), self.account.gid.as_raw().into())
    }
}

impl Schedd {
    /// `FILETRANS_UPLOAD` and `FILETRANS_DOWNLOAD`: a transfer key, and then the job's inputs out or its outputs in.
    pub(crate) async fn move_files(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        self.admit_worker(&request.peer().clone(), AccessLevel::Write).await?;
        let key = request.receive().await?.secret()?;
        let ferry = self.ferries.lock().get(&key).cloned();
        let ferry =
            ferry.ok_or_else(|| CommandError::Refused("its transfer key is not that of a running job".into()))?;
        let is_input = request.command() == Command::FILETRANS_UPLOAD;
        let peer_version = request.peer().version();
        let mut stream = request.into_lasting_stream()?;
        let mut state = ferry.state.subscribe();
        let transfer = async {
            let mut latest = ferry.latest.lock().await;
            let id = ferry.id;
            let slot = self.queue.lock().job(id).and_then(|job| job.ad.string("RemoteHost").map(String::from));
            let direction = if is_input { Direction::Input } else { Direction::Output };
            let mut progress = |step| match step {
                TransferProgress::Queued => self.note_transfer(&ferry, direction, TransferStep::Queued),
                TransferProgress::Started => self.note_transfer(&ferry, direction, TransferStep::Started),
            };
            let peer_name = &slot.unwrap_or_default();
            let own_name = &self.daemon.hostname();
            let link = ferry.route.as_ref().map(|route| &route.link);
            let terms = TransferContext {
                queue: &self.transfers,
                link,
                peer_version,
                peer_name,
                own_name,
                progress: &mut progress,
            };
            let outcome = match is_input {
                true => ferry.sandbox.send_inputs(&mut stream, terms).await,
                false => ferry.sandbox.receive_outputs(&mut stream, terms).await,
            };
            let moved = outcome.as_ref().unwrap_or_else(|failure| &failure.moved);
            let bytes = moved.bytes;
            self.note_transfer(&ferry, direction, TransferStep::Finished(moved));
            if let Ok(moved) = &outcome {
                self.pass_on_notes(&ferry, &moved.notes);
            }
            ferry.route.iter().for_each(|route| route.settle(id));
            if !is_input && outcome.is_ok() && !self.settings().flock_to.is_empty() {
                self.queue.lock().job(id).inspect(|job| self.atlas.note_output(&job.ad, bytes));
            }
            // A starter that got no inputs may still send outputs, whose failure would hide the cause.
            if !is_input && matches!(*latest, Some((_, true))) {
                return;
            }
            let failure = outcome.err().map(|failure| match failure.try_again {
                true => Hold::new(code::SHOULD_REQUEUE, failure.reason),
                false => Hold::new(failure.code, failure.reason).with(failure.subcode),
            });
            *latest = failure.clone().map(|hold| (hold, is_input));
            if let Some(hold) = failure.filter(|hold| !hold.is_passing()) {
                ferry.state.send_if_modified(|state| {
                    *state == State::Open && std::mem::replace(state, State::Failed(hold.into())) == State::Open
                });
            }
        };
        tokio::select! {
            biased;
            _ = state.wait_for(|state| *state == State::Closed) => {}
            () = transfer => {}
        }
        Ok(AfterCommand::Close)
    }

    /// Tells the job's owner of files that were left out, or kept under other names.
    fn pass_on_notes(&self, ferry: &Ferry, notes: &[String]) {
        if !notes.is_empty() {
            let mut queue = self.queue.lock();
            queue.change(ferry.id, |_, ad| _ = ad.set("EyrieTransferNotes", notes.join("; ")));
            for note in notes {
                ferry.tell(&mut queue, &Event::RemoteError { is_critical: false, hold: &Hold::new(0, note) });
            }
        }
    }

    fn note_transfer(&self, ferry: &Ferry, direction: Direction, step: TransferStep) {
        let mut queue = self.queue.lock();
        queue.annotate_job(ferry.id, |job| job.note_transfer(direction, step));
        ferry.tell(&mut queue, &Event::Transfer(direction, step));
    }
}
