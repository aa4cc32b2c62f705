//! The schedd role.
//!
//! Tools reach the `queue` by `qmgmt`, `actions` and `query`. A negotiator's matches (`negotiate`) become `claim`s, each a
//! task that has one job after another `run`. The `saver` keeps the queue in the `ledger`, and only then has the `post`
//! write users' event logs, and finished jobs `retire` to the `history`. A tool's change is an `order`, which is saved
//! before it is carried out. Users' expressions are evaluated in `turns`.

mod access;
mod actions;
mod admission;
mod advertise;
mod claim;
mod cloud;
mod describe;
mod event;
mod flock;
mod history;
mod job;
mod ledger;
mod local;
mod negotiate;
mod order;
mod pace;
mod policy;
mod post;
mod qmgmt;
mod query;
mod queue;
mod restart;
mod retire;
mod run;
mod saver;
mod scan;
mod settings;
mod shutdown;
mod spool;
mod suspects;
mod sweep;
mod turns;
mod user_file;
mod users;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64};

use eyrie_config::BadKnob;
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_host::hash::HashMap;
use eyrie_os_user::OsUserCache;
use eyrie_wire::Command;
use job::{Place, Status};
use ledger::QueueDb;
pub use ledger::QueueDbError;
use pace::Pace;
use parking_lot::{Mutex, RwLock};
use queue::{Queue, Signals};
use saver::Saver;
pub use settings::ScheddSettings;
pub use shutdown::ScheddShutdown;
use tokio::sync::{mpsc, watch};

/// `condor_preen` removes what it does not know from `SPOOL`, and spares names that start like this.
const QUEUE_FILE: &str = "job_queue.log.sqlite";

pub struct Schedd {
    daemon: Arc<Daemon>,
    name: String,
    settings: RwLock<Arc<ScheddSettings>>,
    queue: Mutex<Queue>,
    signals: Arc<Signals>,
    pending: Mutex<saver::Pending>,
    post: post::Post,
    accounts: OsUserCache,
    /// By claim id: whether the startd has ended the claim.
    claims: Mutex<HashMap<Arc<str>, watch::Sender<bool>>>,
    latest_claim: AtomicI64,
    /// By transfer key.
    ferries: Mutex<HashMap<String, Arc<run::Ferry>>>,
    transfers: eyrie_transfer::TransferQueue,
    suspects: Mutex<suspects::Suspects>,
    starts: Pace,
    stops: Pace,
    notices: Mutex<advertise::Notices>,
    atlas: flock::near::Atlas,
    offers: Mutex<Vec<flock::offers::Held>>,
    fleets: cloud::Fleets,
    turns: turns::Turns,
    users: Mutex<users::UserRecords>,
    /// Held from reading the users' records until their successors are saved.
    editing_users: tokio::sync::Mutex<()>,
    /// Whether a graceful stop waits for the running jobs.
    is_peaceful: AtomicBool,
    is_stopping: AtomicBool,
}

#[derive(Debug, thiserror::Error)]
pub enum ScheddStartError {
    #[error(transparent)]
    Config(#[from] BadKnob),
    #[error(transparent)]
    Ledger(#[from] QueueDbError),
    #[error("cannot start a thread for the queue: {0}; check the limit on processes")]
    Thread(std::io::Error),
}

impl Schedd {
    /// It reads the whole queue first, which takes seconds for a million jobs.
    pub fn start(daemon: Arc<Daemon>, mut settings: ScheddSettings) -> Result<Arc<Self>, ScheddStartError> {
        settings.obstacle.take().map_or(Ok(()), Err)?;
        let thread = eyrie_host::DedicatedThread::start("queue-database").map_err(ScheddStartError::Thread)?;
        let (mut ledger, mut contents) =
            QueueDb::open(&settings.spool.join(QUEUE_FILE), settings.stock_queue.as_ref())?;
        restart::follow_own_port(&mut ledger, &mut contents, &daemon.direct_address());
        let claims = std::mem::take(&mut contents.claims);
        let signals = Arc::<Signals>::default();
        let schedd = Arc::new(Self {
            name: daemon.name(settings.name.as_deref()),
            queue: Mutex::new(Queue::new(contents.next_cluster, &settings.accounting_domain, signals.clone())),
            transfers: eyrie_transfer::TransferQueue::new(0, 0),
            accounts: OsUserCache::new(settings.admits_root),
            settings: RwLock::new(settings.into()),
            daemon,
            signals,
            pending: Mutex::default(),
            post: post::Post::default(),
            claims: Mutex::default(),
            latest_claim: claims.last().map_or(0, |(number, _)| *number).into(),
            ferries: Mutex::default(),
            suspects: Mutex::default(),
            starts: Pace::default(),
            stops: Pace::default(),
            notices: Mutex::default(),
            atlas: flock::near::Atlas::default(),
            offers: Mutex::default(),
            fleets: cloud::Fleets::default(),
            turns: turns::Turns::default(),
            users: std::mem::take(&mut contents.users).into(),
            editing_users: tokio::sync::Mutex::default(),
            is_peaceful: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
        });
        schedd.apply_settings();
        schedd.queue.lock().reports_status_changes =
            schedd.settings().stock_queue.as_ref().is_some_and(|log| log.is_live);
        let carried_out = Vec::from_iter(contents.orders.iter().map(|(number, _)| *number));
        let latest_letter = contents.letters.last().map(|(number, _)| *number);
        let latest_row = latest_letter.max(carried_out.last().copied()).unwrap_or(0);
        let finished = contents.jobs.iter().filter(|(_, job, _)| Status::of(job).is_final()).count();
        let recorded = schedd.settings().history.as_ref().map(|history| retire::latest_records(history, finished));
        let running = schedd.restore(contents);

        schedd.write_own_ad();
        let (finished, to_retire) = mpsc::unbounded_channel();
        let daemon = &schedd.daemon;
        daemon.spawn(Saver { schedd: schedd.clone(), ledger, latest_row, carried_out, finished }.run(thread));
        daemon.spawn(schedd.clone().keep_retiring(to_retire, recorded.unwrap_or_default()));
        daemon.spawn(schedd.clone().keep_sweeping());
        daemon.spawn(schedd.clone().keep_dismissing());
        daemon.spawn(schedd.clone().keep_advertising());
        daemon.spawn(schedd.clone().keep_rescheduling());
        daemon.spawn(schedd.clone().keep_starting_here());
        daemon.spawn(schedd.clone().keep_flocking());
        let (in_cloud, running): (Vec<_>, Vec<_>) =
            running.into_iter().partition(|(job, _)| Place::of(&job.ad) == Place::Cloud);
        schedd.start_cloud(in_cloud);
        running.into_iter().for_each(|(job, claim)| schedd.resume(job, &claim));
        schedd.release_orphans(claims);
        schedd.route();
        Ok(schedd)
    }

    /// The name, `SPOOL` and `ACCOUNTING_DOMAIN` change only with a restart.
    pub fn reconfigure(&self, mut settings: ScheddSettings) {
        let old = self.settings();
        if let Some(obstacle) = settings.obstacle() {
            return tracing::error!("the schedd keeps its old settings: {obstacle}");
        }
        if (&old.name, &old.spool, &old.accounting_domain)
            != (&settings.name, &settings.spool, &settings.accounting_domain)
        {
            tracing::warn!("a new SCHEDD_NAME, SPOOL or ACCOUNTING_DOMAIN takes effect only after a restart");
            settings.spool.clone_from(&old.spool);
        }
        if old.stock_queue != settings.stock_queue {
            tracing::warn!("a new JOB_QUEUE_LOG or EYRIE_WRITE_JOB_QUEUE_LOG takes effect only after a restart");
        }
        *self.settings.write() = settings.into();
        self.apply_settings();
        self.notices.lock().outdate();
        [&self.signals.advertise, &self.signals.start_here].iter().for_each(|signal| signal.notify_one());
    }

    fn settings(&self) -> Arc<ScheddSettings> {
        self.settings.read().clone()
    }

    fn apply_settings(&self) {
        let settings = self.settings();
        if let Some(history) = &settings.history {
            history.protect();
        }
        self.transfers.resize(settings.max_uploads, settings.max_downloads);
        settings.bytes_to_queue.inspect(|bytes| self.transfers.set_threshold(*bytes));
        self.atlas.redraw(&settings.flock_to, &settings.preferences);
        self.queue.lock().stop_distinguishing();
    }

    fn route(self: &Arc<Self>) {
        use AccessLevel::{Administrator, Allow, Negotiator, Read, Write};
        self.answer(&[Command::QMGMT_READ_CMD], &[Read], Self::manage_queue);
        self.answer(&[Command::QMGMT_WRITE_CMD], &[Write], Self::manage_queue);
        self.answer(&[Command::QUERY_JOB_ADS, Command::QUERY_JOB_ADS_WITH_AUTH], &[Read], Self::show_jobs);
        self.answer(&[Command::QUERY_SCHEDD_HISTORY], &[Read], Self::show_history);
        self.answer(&[Command::QUERY_SCHEDD_ADS, Command::QUERY_SUBMITTOR_ADS], &[Read], Self::show_ads);
        self.answer(&[Command::ACT_ON_JOBS], &[Write], Self::act_on_jobs);
        self.answer(&[Command::QUERY_USERREC_ADS], &[Read], Self::show_users);
        self.answer(&[Command::ENABLE_USERREC, Command::DISABLE_USERREC], &[Administrator], Self::act_on_users);
        self.answer(&[Command::SPOOL_JOB_FILES_WITH_PERMS], &[Write], Self::take_spooled);
        self.answer(&[Command::TRANSFER_DATA_WITH_PERMS], &[Write], Self::give_spooled);
        self.answer(&[Command::RESCHEDULE], &[Write], Self::reschedule);
        self.answer(&[Command::NEGOTIATE], &[Negotiator], Self::negotiate);
        // A worker in a claim's session holds no level, so these two ask for the first themselves, of any other peer.
        self.answer(&[Command::ALIVE, Command::RELEASE_CLAIM], &[Read, Allow], Self::hear_of_claim);
        self.answer(&[Command::FILETRANS_UPLOAD, Command::FILETRANS_DOWNLOAD], &[Write, Allow], Self::move_files);
    }

    fn answer<F>(
        self: &Arc<Self>,
        commands: &[Command],
        levels: &'static [AccessLevel],
        handler: fn(Arc<Self>, CommandRequest) -> F,
    ) where
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        let schedd = self.clone();
        self.daemon.route(commands, levels, move |request| handler(schedd.clone(), request));
    }

    /// Lets in a worker that calls in a claim's session, and anyone who holds the level.
    async fn admit_worker(&self, peer: &eyrie_security::Peer, level: AccessLevel) -> Result<(), CommandError> {
        if peer.method() == Some("MATCH") && peer.user() == eyrie_security::WORKER {
            return Ok(());
        }
        self.daemon.security().authorize(peer, &[level]).await.map_err(|why| CommandError::Refused(why.to_string()))
    }
}

/// Runs what computes at length, or waits for the disk, away from the I/O threads.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match eyrie_host::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}
