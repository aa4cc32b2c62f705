//! The scheduler universe: jobs that run on the schedd's own host, as DAGMan does.

mod process;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Value};
use eyrie_daemon::Daemon;
use eyrie_host::{Instant, disk, now};
use eyrie_job::{HoldCode, JobId, JobStatus, StopReason, attr, evaluated_int};
use eyrie_os_user::OsUserCache;
use eyrie_queue::{JobEvent, JobStopMode, Placement, RunEnd};
use nix::sys::signal::Signal;
use process::{LocalLauncher, LocalProcess};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::warn;

use crate::blocking::off_thread;
use crate::commit::Committer;
use crate::queue::{QueueHandle, TakenJob};
use crate::schedd_ad::ScheddAds;
use crate::settings::SharedSettings;
use crate::shadow::record_exit;

/// Idle jobs are checked at least this often, because their `Requirements` may come true with time alone.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// How long a job has after its signal, unless it sets `JobMaxVacateTime`.
const DEFAULT_VACATE_SECONDS: i64 = 600;
/// How long a schedd that is stopping waits for these jobs.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const RUNNING_COUNT: &str = "TotalSchedulerJobsRunning";

pub(crate) struct SchedulerUniverse {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    committer: Committer,
    os_users: Arc<OsUserCache>,
    ads: Arc<ScheddAds>,
    launcher: LocalLauncher,
}

impl SchedulerUniverse {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        committer: &Committer,
        os_users: &Arc<OsUserCache>,
        ads: &Arc<ScheddAds>,
    ) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            committer: committer.clone(),
            os_users: os_users.clone(),
            ads: ads.clone(),
            launcher: LocalLauncher::default(),
        })
    }

    pub(crate) async fn keep_starting_jobs(self: Arc<Self>) {
        loop {
            // The signal and the timeout both call for a check.
            let _ = timeout(MAX_CHECK_INTERVAL, self.queue.signals().local_jobs.notified()).await;
            let universe = self.clone();
            for job in off_thread(move || universe.take_startable_jobs()).await {
                self.daemon.spawn(self.clone().run(job));
            }
            sleep(MIN_CHECK_INTERVAL).await;
        }
    }

    /// For a schedd that is stopping. The jobs are idle afterwards, and start again with the schedd.
    pub(crate) async fn stop_jobs(&self) {
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        while self.queue.read(|queue| queue.counts().all.local(JobStatus::Running)) > 0 && Instant::now() < deadline {
            self.queue.update(|queue| {
                for id in Vec::from_iter(queue.running_local_jobs()) {
                    queue.send(id, JobEvent::Vacate(JobStopMode::Graceful));
                }
            });
            sleep(MIN_CHECK_INTERVAL).await;
        }
    }

    /// Marks as running the idle jobs that `START_SCHEDULER_UNIVERSE`, their own `Requirements` and their owner's limit
    /// let start.
    fn take_startable_jobs(&self) -> Vec<TakenJob> {
        let idle = self.queue.read(|queue| Vec::from_iter(queue.idle_local_jobs().map(|(id, job)| (id, job.clone()))));
        let mut started = Vec::new();
        if idle.is_empty() {
            return started;
        }
        let settings = self.settings.get();
        let free_kilobytes = disk::space(&settings.spool).map_or(0, |space| space.free_bytes >> 10);
        let mut schedd = self.ads.schedd_ad().edit().set("Disk", free_kilobytes as i64).build();
        for (id, job) in idle {
            let user = job.string(attr::USER).unwrap_or_default();
            let [running, running_for_user] = self.queue.read(|queue| {
                [queue.counts().all, queue.counts().of_user(&user)].map(|jobs| jobs.local(JobStatus::Running))
            });
            if schedd.int(RUNNING_COUNT) != Some(running) {
                schedd = schedd.edit().set(RUNNING_COUNT, running).build();
            }
            let limit = settings.max_scheduler_jobs_per_owner;
            let context = EvalContext::for_policy(now());
            let start = settings.start_scheduler_universe.as_ref();
            if (limit < 0 || running_for_user < limit)
                && start.is_none_or(|start| start.eval(&context.my(&schedd).target(&job)).is_true())
                && context.my(&job).target(&schedd).attribute(&attr::REQUIREMENTS.into()).is_true()
            {
                started.extend(self.queue.update(|queue| {
                    let taken = queue.take(id)?;
                    queue.start(id, Placement::Local, |_| {});
                    Some(taken)
                }));
            }
        }
        started
    }

    async fn run(self: Arc<Self>, mut job: TakenJob) {
        let end = match self.launch(&job).await {
            Ok(process) => self.supervise(&mut job, process).await,
            Err(end) => end,
        };
        self.queue.end_run(job.id, end);
    }

    async fn launch(&self, job: &TakenJob) -> Result<LocalProcess, RunEnd> {
        let owner = self.os_users.look_up(&job.ad.string(attr::OWNER).unwrap_or_default()).await.map_err(|why| {
            RunEnd::Refused(StopReason::new(HoldCode::FAILED_TO_ACCESS_USER_ACCOUNT, why.to_string()))
        })?;
        // The start must be on disk first. The committer has logged why it is not.
        self.committer.saved().await.map_err(|_| RunEnd::NotStarted)?;
        match self.launcher.launch(job.id, &job.ad, owner, &self.settings.get()).await {
            Ok(process) => {
                let host = self.daemon.direct_address().to_string();
                self.queue.send(job.id, JobEvent::Executing { host, scratch: None });
                Ok(process)
            }
            Err(reason) if reason.is_requeue() => {
                self.cool_down_after_failed_start(job.id, &reason);
                Err(RunEnd::NotStarted)
            }
            Err(reason) => Err(RunEnd::Refused(reason)),
        }
    }

    /// For a failure that may pass, such as a directory that is not mounted.
    fn cool_down_after_failed_start(&self, id: JobId, reason: &StopReason) {
        let seconds = self.settings.get().queue.policy.scheduler_cool_down;
        warn!("job {id} did not start, and is tried again in {seconds} s: {}", reason.message);
        self.queue.edit(id, |job| {
            job.cool_down(seconds).ad.set(attr::LAST_SHADOW_EXCEPTION, &*reason.message);
        });
    }

    /// Waits for the process to end, and signals it when the queue wants the job stopped.
    async fn supervise(&self, job: &mut TakenJob, mut process: LocalProcess) -> RunEnd {
        let mut stop_sent = None;
        let mut kill_at = None;
        let status = loop {
            stop_sent = tokio::select! {
                status = process.wait() => break status,
                Ok(mode) = async { job.stop.wait_for(|mode| *mode > stop_sent).await.map(|mode| *mode) } => mode,
                () = sleep_until(kill_at.unwrap_or_else(Instant::now)), if kill_at.is_some() => Some(JobStopMode::Fast),
            };
            if stop_sent == Some(JobStopMode::Graceful) {
                kill_at = Some(Instant::now() + vacate_time(&job.ad));
                process.signal(soft_kill_signal(&job.ad, self.queue.status(job.id)));
            } else {
                kill_at = None;
                process.signal(Signal::SIGKILL);
            }
        };
        match status {
            Some(status) if stop_sent.is_none() => {
                self.record_exit_status(job.id, status);
                RunEnd::Exited
            }
            _ => RunEnd::vacated(),
        }
    }

    fn record_exit_status(&self, id: JobId, status: ExitStatus) {
        let cool_down = self.settings.get().queue.policy.scheduler_cool_down;
        self.queue.edit(id, |job| {
            record_exit(id, status.into_raw().into(), &Ad::default(), job);
            let Some(code) = status.code() else { return };
            job.ad.set(attr::EXIT_STATUS, i64::from(code));
            if code != 0 && job.old.boolean(attr::DISABLE_COOL_DOWN) != Some(true) {
                job.cool_down(cool_down);
            }
        });
    }
}

fn vacate_time(job: &Ad) -> Duration {
    let seconds = evaluated_int(job, attr::JOB_MAX_VACATE_TIME, now()).unwrap_or(DEFAULT_VACATE_SECONDS);
    Duration::from_secs(seconds.clamp(0, 1 << 24) as u64)
}

/// The signal that asks the job to exit. It may have one for being removed, and another for being held.
fn soft_kill_signal(job: &Ad, status: Option<JobStatus>) -> Signal {
    let signal_in = |attribute| match job.value(attribute) {
        Value::Str(name) => name.to_uppercase().parse().ok(),
        number => Signal::try_from(number.as_int()? as i32).ok(),
    };
    let for_status = match status {
        Some(JobStatus::Removed) => signal_in(attr::REMOVE_KILL_SIG),
        Some(JobStatus::Held) => signal_in(attr::HOLD_KILL_SIG),
        _ => None,
    };
    for_status.or_else(|| signal_in(attr::KILL_SIG)).unwrap_or(Signal::SIGTERM)
}
