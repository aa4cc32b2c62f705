//! Building the schedd's parts, each from the handles that it needs, and starting their tasks.

use std::io;
use std::sync::Arc;

use eyrie_config::BadKnob;
use eyrie_daemon::Daemon;
use eyrie_host::DedicatedThread;
use eyrie_host::hash::HashSet;
use eyrie_os_user::OsUserCache;
use eyrie_queue::{Placement, status_of};
use eyrie_transfer::TransferQueue;

use crate::advertise::ScheddAdvertiser;
use crate::archive::{Archiver, latest_records};
use crate::black_holes::BlackHoles;
use crate::claim::ClaimTable;
use crate::commit::{Committer, DatabaseWriter};
use crate::database::{QUEUE_FILE, QueueDb, QueueDbError, RowId};
use crate::dependents::DependentRemover;
use crate::dispatch::Dispatcher;
use crate::ec2_universe::Ec2Universe;
use crate::flock::Flocking;
use crate::job_transfers::TransferServer;
use crate::negotiate::Negotiations;
use crate::periodic_policy::PolicyTimer;
use crate::queue::QueueHandle;
use crate::restore::{follow_own_port, restore_queue};
use crate::scan::QueueScanner;
use crate::schedd_ad::ScheddAds;
use crate::scheduler_universe::SchedulerUniverse;
use crate::settings::{ScheddSettings, SharedSettings};
use crate::shadow::Shadows;
use crate::spool::Spool;
use crate::time_slices::TimeSlices;
use crate::user_log::UserLogWriter;

/// The parts that keep the queue and the files of its jobs.
pub(crate) struct QueueParts {
    pub(crate) daemon: Arc<Daemon>,
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) committer: Committer,
    pub(crate) user_log: UserLogWriter,
    pub(crate) scanner: QueueScanner,
    pub(crate) time_slices: TimeSlices,
    pub(crate) spool: Spool,
    pub(crate) os_users: Arc<OsUserCache>,
    pub(crate) transfer_queue: Arc<TransferQueue>,
}

/// The parts that find slots for jobs and run them, as far as a command, a reconfig or a stop must reach them.
pub(crate) struct RunParts {
    pub(crate) ads: Arc<ScheddAds>,
    pub(crate) advertiser: Arc<ScheddAdvertiser>,
    pub(crate) flocking: Arc<Flocking>,
    pub(crate) negotiations: Arc<Negotiations>,
    pub(crate) claims: Arc<ClaimTable>,
    pub(crate) transfers: Arc<TransferServer>,
    pub(crate) scheduler_universe: Arc<SchedulerUniverse>,
}

/// The claims that the last run of the schedd held, in the order of their rows.
type SavedClaims = Vec<(RowId, Arc<str>)>;

#[derive(Debug, thiserror::Error)]
pub enum ScheddStartError {
    #[error(transparent)]
    Config(#[from] BadKnob),
    #[error(transparent)]
    Database(#[from] QueueDbError),
    #[error("cannot start a thread for the queue: {0}; check the limit on processes")]
    Thread(io::Error),
}

impl QueueParts {
    /// Opens the database and fills the queue from it.
    pub(crate) fn start(
        daemon: Arc<Daemon>,
        settings: ScheddSettings,
    ) -> Result<(Self, SavedClaims), ScheddStartError> {
        let shared_settings = SharedSettings::new(settings);
        let settings = shared_settings.get();
        let database_thread = DedicatedThread::start("queue-database").map_err(ScheddStartError::Thread)?;
        let (mut database, mut contents) =
            QueueDb::open(&settings.spool.join(QUEUE_FILE), settings.job_queue_log.as_ref())?;
        follow_own_port(&mut database, &mut contents, &daemon.direct_address());

        let queue = QueueHandle::new(contents.next_cluster, &settings.accounting_domain, settings.queue.clone());
        if settings.job_queue_log.as_ref().is_some_and(|log| log.is_live) {
            queue.report_status_changes();
        }
        let os_users = Arc::new(OsUserCache::new(settings.admits_root));
        let user_log = UserLogWriter::new(&daemon, &shared_settings, &os_users);
        let writer = DatabaseWriter::new(database, &contents, &queue, &user_log);
        let time_slices = TimeSlices::default();
        let parts = Self {
            committer: Committer::of(&writer),
            scanner: QueueScanner::new(&queue, &shared_settings, &time_slices),
            spool: Spool::new(&shared_settings, &os_users),
            transfer_queue: Arc::new(TransferQueue::new(0, 0)),
            settings: shared_settings,
            daemon,
            queue,
            user_log,
            time_slices,
            os_users,
        };
        parts.apply_settings();

        let finished = contents.jobs.iter().filter(|job| status_of(&job.ad).is_final()).count();
        let already_recorded = settings.history.as_ref().map(|history| latest_records(history, finished));
        let saved_claims = std::mem::take(&mut contents.claims);
        restore_queue(contents, &parts.queue, &parts.user_log);
        parts.daemon.spawn(writer.run(database_thread));
        parts.spawn_upkeep(already_recorded.unwrap_or_default());
        Ok((parts, saved_claims))
    }

    pub(crate) fn reconfigure(&self, settings: ScheddSettings) {
        let queue_settings = settings.queue.clone();
        self.settings.replace(settings);
        self.apply_settings();
        self.queue.reconfigure(queue_settings);
    }

    fn apply_settings(&self) {
        let settings = self.settings.get();
        if let Some(history) = &settings.history {
            history.protect();
        }
        self.transfer_queue.resize(settings.max_uploads, settings.max_downloads);
        if let Some(bytes) = settings.bytes_to_queue {
            self.transfer_queue.set_threshold(bytes);
        }
    }

    /// Starts the tasks that move jobs on without being asked.
    fn spawn_upkeep(&self, already_recorded: HashSet<String>) {
        let Self { daemon, settings, queue, scanner, .. } = self;
        let dependents = DependentRemover::new(daemon, queue, scanner);
        daemon.spawn(dependents.clone().keep_removing());

        let archiver = Archiver {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            user_log: self.user_log.clone(),
            spool: self.spool.clone(),
            dependents,
            already_recorded,
        };
        daemon.spawn(archiver.run());

        let policy_timer = PolicyTimer {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            scanner: scanner.clone(),
            time_slices: self.time_slices.clone(),
        };
        daemon.spawn(policy_timer.clone().keep_reviewing_jobs());
        daemon.spawn(policy_timer.keep_reviewing_finished_jobs());

        daemon.spawn(queue.clone().end_cool_downs());
    }
}

impl RunParts {
    /// Also reconnects to the jobs that were running, and releases the saved claims that had no job.
    pub(crate) fn start(parts: &QueueParts, saved_claims: SavedClaims) -> Self {
        let QueueParts { daemon, settings, queue, committer, spool, os_users, transfer_queue, .. } = parts;
        let name: Arc<str> = daemon.name(settings.get().name.as_deref()).into();
        let latest_claim_row = saved_claims.last().map_or(0, |(row, _)| *row);

        let flocking = Flocking::new(daemon, settings, queue);
        let ads = ScheddAds::new(daemon, settings, queue, transfer_queue, &name);
        let advertiser = ScheddAdvertiser::new(daemon, settings, queue, &ads, &flocking);
        let black_holes = BlackHoles::new(settings);
        let claims = ClaimTable::new(daemon, settings, committer, &name, latest_claim_row);
        let transfers = TransferServer::new(daemon, settings, queue, spool, os_users, transfer_queue, &flocking);
        let shadows = Shadows::new(daemon, settings, queue, committer, os_users, &transfers);
        let dispatcher = Dispatcher::new(daemon, settings, queue, &claims, &shadows, &black_holes, &flocking);
        let negotiations =
            Negotiations::new(daemon, settings, queue, &dispatcher, &advertiser, &black_holes, &flocking);
        let scheduler_universe = SchedulerUniverse::new(daemon, settings, queue, committer, os_users, &ads);
        let ec2_universe = Ec2Universe::new(daemon, settings, queue, committer, os_users);

        flocking.apply_settings();
        ads.write_ad_files();
        for (job, placement) in queue.take_restored() {
            match placement {
                Placement::Ec2(record) => ec2_universe.resume(job, &record),
                placement => dispatcher.resume(job, placement.first_slot()),
            }
        }
        dispatcher.release_orphans(saved_claims);

        daemon.spawn(advertiser.clone().keep_advertising());
        daemon.spawn(advertiser.clone().keep_rescheduling());
        daemon.spawn(flocking.clone().watch_idle_jobs());
        daemon.spawn(black_holes.keep_forgetting());
        daemon.spawn(scheduler_universe.clone().keep_starting_jobs());
        daemon.spawn(ec2_universe.keep_admitting_jobs());
        Self { ads, advertiser, flocking, negotiations, claims, transfers, scheduler_universe }
    }

    /// Comes after the new settings are in force.
    pub(crate) fn reconfigure(&self, queue: &QueueHandle) {
        self.flocking.apply_settings();
        self.advertiser.refresh_all();
        queue.signals().advertise.notify_one();
        // `START_SCHEDULER_UNIVERSE` may now let a job start.
        queue.signals().local_jobs.notify_one();
    }
}
