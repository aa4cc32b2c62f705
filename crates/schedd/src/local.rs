//! The scheduler universe: jobs that run on the schedd's own host, as DAGMan does.

mod process;

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Value};
use eyrie_host::{Instant, now};
use eyrie_job::attr;
use nix::sys::signal::Signal;
use nix::sys::statvfs::statvfs;
use process::Process;
use tokio::time::{sleep, sleep_until};
use tracing::warn;

use crate::job::{Hold, JobId, Place, Status, code, evaluated_int};
use crate::queue::{Ending, Stop, Taken};
use crate::run::{absorb_exit, vacated};
use crate::{Schedd, off_thread};

/// Their `Requirements` may come true with time alone.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
/// Between two looks at the idle jobs.
const PAUSE: Duration = Duration::from_millis(200);
/// How long a job has after its signal, unless it sets `JobMaxVacateTime`.
const VACATE_SECONDS: i64 = 600;
const AT_SHUTDOWN: Duration = Duration::from_secs(5);

impl Schedd {
    /// It also ends the cool-downs of jobs of every universe.
    pub(crate) async fn keep_starting_here(self: Arc<Self>) {
        loop {
            let next_cool_down_end = self.queue.lock().end_cool_downs();
            let until_then = next_cool_down_end.map(|end| Duration::from_secs(end.saturating_sub(now()).max(0) as u64));
            let wait = until_then.unwrap_or(LOOK_AGAIN).min(LOOK_AGAIN);
            let _ = tokio::time::timeout(wait, self.signals.start_here.notified()).await;
            let schedd = self.clone();
            for job in off_thread(move || schedd.choose_here()).await {
                self.daemon.spawn(self.clone().run_here(job));
            }
            sleep(PAUSE).await;
        }
    }

    /// They are idle afterwards, and start again with the schedd.
    pub(crate) async fn stop_jobs_here(&self) {
        let deadline = Instant::now() + AT_SHUTDOWN;
        self.is_stopping.store(true, Relaxed);
        while self.queue.lock().tallies.all.here(Status::Running) > 0 && Instant::now() < deadline {
            {
                let mut queue = self.queue.lock();
                let all = queue.range(JobId::default()..=JobId { cluster: u32::MAX, proc: 0 });
                let running = Vec::from_iter(
                    all.filter(|(_, job)| job.claim.is_some() && Place::of(&job.ad) == Place::Here).map(|(id, _)| id),
                );
                running.into_iter().for_each(|id| queue.stop(id, Stop::Gently));
            }
            sleep(PAUSE).await;
        }
    }

    /// Marks as running the jobs that may start now.
    fn choose_here(&self) -> Vec<Taken> {
        let idle = Vec::from_iter(self.queue.lock().idle_here().map(|(id, job)| (id, job.clone())));
        if idle.is_empty() || self.is_stopping.load(Relaxed) {
            return Vec::new();
        }
        let settings = self.settings();
        let mut chosen = Vec::new();
        let free =
            statvfs(&settings.spool).map_or(0, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()));
        let mut own_ad = self.own_ad().edit().set("Disk", (free >> 10) as i64).build();
        for (id, job) in idle {
            let (running, of_user) = {
                let tallies = &self.queue.lock().tallies;
                (tallies.all, tallies.of_user(&job.string(attr::USER).unwrap_or_default()))
            };
            if own_ad.int("TotalSchedulerJobsRunning") != Some(running.here(Status::Running)) {
                own_ad = own_ad.edit().set("TotalSchedulerJobsRunning", running.here(Status::Running)).build();
            }
            let context = EvalContext::modest(now());
            let may_start = !(0..=of_user.here(Status::Running)).contains(&settings.max_here_per_owner)
                && settings.start_here.iter().all(|start| start.eval(&context.my(&own_ad).target(&job)).is_true())
                && context.my(&job).target(&own_ad).attribute(&"Requirements".into()).is_true();
            let mut queue = self.queue.lock();
            if let Some(taken) = may_start.then(|| queue.take(id)).flatten() {
                queue.start(id, "".into(), |_, _| {});
                chosen.push(taken);
            }
        }
        chosen
    }

    async fn run_here(self: Arc<Self>, mut job: Taken) {
        let ending = match self.launch_here(&job).await {
            Ok(process) => self.follow_here(&mut job, process).await,
            Err(ending) => ending,
        };
        self.end_run(job.id, ending);
    }

    async fn launch_here(&self, job: &Taken) -> Result<Process, Ending> {
        let account = self.accounts.find(&job.ad.string(attr::OWNER).unwrap_or_default()).await;
        let account = account.map_err(|why| Ending::Refused(Hold::new(code::NO_ACCOUNT, why)))?;
        self.saved().await.map_err(|_| Ending::Unused)?;
        let process = match Process::start(job.id, job.ad.clone(), account, self.settings()).await {
            Ok(process) => process,
            Err(why) if why.is_passing() => return Err(self.put_off(job.id, &why)),
            Err(hold) => return Err(Ending::Refused(hold)),
        };
        self.queue.lock().note_execution(job.id, &self.daemon.direct_address().to_string());
        Ok(process)
    }

    /// For a job that could not be started for a reason that may pass, such as a directory that is not mounted.
    fn put_off(&self, id: JobId, why: &Hold) -> Ending {
        let seconds = self.settings().policy.scheduler_cool_down;
        warn!("job {id} did not start, and is tried again in {seconds} s: {}", why.reason);
        self.queue.lock().edit_job(id, |job| _ = job.cool_down(seconds).ad.set("LastShadowException", &*why.reason));
        Ending::Unused
    }

    async fn follow_here(&self, job: &mut Taken, mut process: Process) -> Ending {
        let mut told = Stop::No;
        let mut deadline = None;
        let status = loop {
            told = tokio::select! {
                status = process.wait() => break status,
                Ok(stop) = async { job.stop.wait_for(|stop| *stop > told).await.map(|stop| *stop) } => stop,
                () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => Stop::AtOnce,
            };
            let seconds =
                evaluated_int(&job.ad, attr::JOB_MAX_VACATE_TIME, now()).unwrap_or(VACATE_SECONDS).clamp(0, 1 << 24);
            deadline = (told == Stop::Gently).then(|| Instant::now() + Duration::from_secs(seconds as u64));
            let status = self.queue.lock().job(job.id).map(|job| job.status);
            process.signal(if told == Stop::Gently { soft_signal(&job.ad, status) } else { Signal::SIGKILL });
        };
        let Some(status) = status.filter(|_| told == Stop::No) else { return vacated() };
        let id = job.id;
        let cool_down = self.settings().policy.scheduler_cool_down;
        self.queue.lock().edit_job(id, |job| {
            absorb_exit(id, ExitStatus::into_raw(status).into(), &Ad::default(), job);
            let Some(code) = status.code() else { return };
            job.ad.set("ExitStatus", i64::from(code));
            if code != 0 && job.old.boolean(attr::DISABLE_COOL_DOWN) != Some(true) {
                job.cool_down(cool_down);
            }
        });
        Ending::Exited
    }
}

fn soft_signal(job: &Ad, status: Option<Status>) -> Signal {
    let named = |attribute| match job.value(attribute) {
        Value::Str(name) => name.to_uppercase().parse().ok(),
        number => Signal::try_from(number.as_int()? as i32).ok(),
    };
    let particular = match status {
        Some(Status::Removed) => named(attr::REMOVE_KILL_SIG),
        Some(Status::Held) => named(attr::HOLD_KILL_SIG),
        _ => None,
    };
    particular.or_else(|| named(attr::KILL_SIG)).unwrap_or(Signal::SIGTERM)
}
