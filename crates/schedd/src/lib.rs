//! The schedd: the shell around the job queue of `eyrie_queue`, which does no I/O itself.
//!
//! A job's way through this crate:
//!
//! 1. A tool submits it through `commands`, where the tools' other commands are too.
//! 2. `commit` saves it in the `database`. Only then does the `queue` show it, and `user_log` write its event.
//! 3. `advertise` tells the pool of it, and `negotiate` takes the negotiator's match. `flock` offers it to other pools.
//! 4. `dispatch` turns the match into a `claim`, on which a `shadow` runs the job, and `job_transfers` moves its files.
//!    Other jobs run in the `scheduler_universe` or the `ec2_universe`.
//! 5. `periodic_policy` may hold, release or remove it meanwhile.
//! 6. Once its end is saved, `archive` writes it to the `history` and clears its `spool` directory.
//!
//! Each part holds only the handles that it needs. `wiring` builds the parts, and `routes` gives each command to one.

mod access;
mod ad_text;
mod advertise;
mod archive;
mod black_holes;
mod blocking;
mod claim;
mod commands;
mod commit;
mod database;
mod dependents;
mod dispatch;
mod ec2_universe;
mod flock;
mod history;
mod job_transfers;
mod negotiate;
mod periodic_policy;
mod query_ad;
mod queue;
mod restore;
mod routes;
mod scan;
mod schedd_ad;
mod scheduler_universe;
mod settings;
mod shadow;
mod shutdown;
mod spool;
mod throttle;
mod time_slices;
mod user_file;
mod user_log;
mod wiring;

use std::sync::Arc;
use std::time::Duration;

pub use database::QueueDbError;
use eyrie_daemon::{AdminRequest, Daemon};
use eyrie_host::Instant;
pub use settings::ScheddSettings;
use shutdown::ExitControl;
pub use shutdown::ScheddShutdown;
use tokio::sync::mpsc;
use tracing::{error, warn};
pub use wiring::ScheddStartError;
use wiring::{QueueParts, RunParts};

/// How long a stop waits for finished jobs to reach the history. Those that do not, do so after the next start.
const HISTORY_TIMEOUT: Duration = Duration::from_secs(3);
const HISTORY_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A running schedd. Its tasks belong to its [`Daemon`], and end when that stops.
pub struct Schedd {
    queue_parts: QueueParts,
    run_parts: RunParts,
    exit: Arc<ExitControl>,
}

impl Schedd {
    /// Reads the whole queue, which takes seconds for a million jobs, and then starts to answer commands.
    pub fn start(daemon: Arc<Daemon>, mut settings: ScheddSettings) -> Result<Arc<Self>, ScheddStartError> {
        if let Some(obstacle) = settings.obstacle.take() {
            return Err(obstacle.into());
        }
        let (queue_parts, saved_claims) = QueueParts::start(daemon, settings)?;
        let run_parts = RunParts::start(&queue_parts, saved_claims);
        routes::route_commands(&queue_parts, &run_parts);
        let exit = Arc::new(ExitControl::new(&queue_parts.queue, &run_parts.claims));
        Ok(Arc::new(Self { queue_parts, run_parts, exit }))
    }

    /// The name, `SPOOL`, `ACCOUNTING_DOMAIN` and `JOB_QUEUE_LOG` change only with a restart.
    pub fn reconfigure(&self, mut new: ScheddSettings) {
        if let Some(obstacle) = new.obstacle() {
            error!("the schedd keeps its old settings: {obstacle}");
            return;
        }
        let old = self.queue_parts.settings.get();
        if old.name != new.name || old.spool != new.spool || old.accounting_domain != new.accounting_domain {
            warn!("a new SCHEDD_NAME, SPOOL or ACCOUNTING_DOMAIN takes effect only after a restart");
            new.spool.clone_from(&old.spool);
        }
        if old.job_queue_log != new.job_queue_log {
            warn!("a new JOB_QUEUE_LOG or EYRIE_WRITE_JOB_QUEUE_LOG takes effect only after a restart");
        }
        self.queue_parts.reconfigure(new);
        self.run_parts.reconfigure(&self.queue_parts.queue);
    }

    /// Has the schedd answer `condor_off` itself. It asks to exit through `control`.
    pub fn answer_off_commands(&self, control: mpsc::Sender<AdminRequest>) {
        let daemon = &self.queue_parts.daemon;
        routes::route_off_commands(daemon, &self.exit);
        let exit = self.exit.clone();
        let request = AdminRequest::Exit(daemon.list_name().into());
        daemon.spawn(async move {
            exit.wait_until_due().await;
            // Nobody listens only when the process is on its way out.
            let _ = control.send(request).await;
        });
    }

    /// True if the schedd may be stopped now. Otherwise it asks to exit once its running jobs have ended.
    pub fn begin_stop(&self, mode: ScheddShutdown) -> bool {
        self.exit.begin_stop(mode)
    }

    /// Saves the queue and withdraws its ads. Jobs on workers run on, for the next start to find.
    pub async fn stop(&self) {
        let QueueParts { queue, committer, user_log, .. } = &self.queue_parts;
        self.run_parts.claims.keep_saved_claims();
        queue.stop_starting();
        self.run_parts.scheduler_universe.stop_jobs().await;
        let deadline = Instant::now() + HISTORY_TIMEOUT;
        if committer.saved().await.is_ok() {
            while queue.read(|queue| queue.has_jobs_leaving()) && Instant::now() < deadline {
                tokio::time::sleep(HISTORY_POLL_INTERVAL).await;
            }
            user_log.wait_until_all_written().await;
        }
        if let Err(why) = committer.close().await {
            error!("{why}");
        }
        self.run_parts.advertiser.withdraw();
    }
}
