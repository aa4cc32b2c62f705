//! The grid universe, for EC2: a job is an instance.
//!
//! The jobs of one owner, endpoint and key are a `fleet`, which has a task. Again and again that task lists the
//! instances that carry the fleet's tag, and `reconcile`s them with the jobs: it brings each job's status up to date,
//! terminates the instances that no job wants, and has the missing ones `launch`ed. A launch is on disk before it is
//! sent, and a job leaves the queue only after its instance has ended, so a crash loses track of no instance.

mod annex;
mod connection;
mod fleet;
mod join_watch;
mod launch;
mod reconcile;
mod record;
mod spec;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Value;
use eyrie_daemon::Daemon;
use eyrie_host::hash::HashMap;
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_os_user::OsUserCache;
use eyrie_queue::{JobEvent, RunEnd, ec2_endpoint};
use fleet::{Ec2Context, Ec2Job, Fleet};
use parking_lot::Mutex;
use record::{Ec2Account, InstanceRecord};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use crate::commit::Committer;
use crate::queue::{QueueHandle, TakenJob};
use crate::settings::SharedSettings;

/// Jobs that come within this time of each other are launched together.
const BATCH_DELAY: Duration = Duration::from_millis(200);
/// The longest time between two listings while an instance is on its way in or out.
const BUSY_PROBE_INTERVAL: Duration = Duration::from_secs(10);
const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// Each call to EC2 holds a blocking thread, which the rest of the schedd needs too.
const MAX_CALLS_AT_ONCE: usize = 32;
const TAG_LENGTH: usize = 16;
/// What these say of a job's earlier instance would pass for news of the next.
const OF_EARLIER_INSTANCE: [&str; 5] = [
    attr::JOB_CURRENT_START_DATE,
    attr::GRID_JOB_ID,
    attr::GRID_JOB_STATUS,
    attr::EC2_INSTANCE_NAME,
    attr::EC2_STATUS_REASON_CODE,
];

pub(crate) struct Ec2Universe {
    context: Ec2Context,
    settings: SharedSettings,
    /// There is an entry for each fleet.
    fleets: Mutex<HashMap<Ec2Account, PendingJobs>>,
}

/// The jobs that wait for their fleet's task to take them over.
struct PendingJobs {
    fleet_tag: String,
    jobs: Vec<Ec2Job>,
    wake_fleet: Arc<Notify>,
}

impl Ec2Universe {
    pub(crate) fn new(
        daemon: &Arc<Daemon>,
        settings: &SharedSettings,
        queue: &QueueHandle,
        committer: &Committer,
        os_users: &Arc<OsUserCache>,
    ) -> Arc<Self> {
        let context = Ec2Context {
            daemon: daemon.clone(),
            queue: queue.clone(),
            committer: committer.clone(),
            os_users: os_users.clone(),
            call_permits: Arc::new(Semaphore::new(MAX_CALLS_AT_ONCE)),
        };
        Arc::new(Self { context, settings: settings.clone(), fleets: Mutex::default() })
    }

    /// Takes back a job that may have had an instance when the schedd stopped. `stored` is its [`InstanceRecord`].
    ///
    /// Every such job must be back before [`Self::keep_admitting_jobs`] starts the fleets, which would otherwise
    /// terminate its instance as a stray.
    pub(crate) fn resume(&self, taken: TakenJob, stored: &str) {
        match serde_json::from_str::<InstanceRecord>(stored) {
            Ok(record) => {
                let mut fleets = self.fleets.lock();
                let pending =
                    fleets.entry(record.account.clone()).or_insert_with(|| PendingJobs::new(&record.fleet_tag));
                pending.jobs.push(Ec2Job { taken, record });
            }
            Err(why) => {
                self.refuse(&taken, &format!("The record of its instance is damaged ({why}); end that by hand"))
            }
        }
    }

    /// Hands each idle job to its fleet, and wakes the fleets whenever one of their jobs has changed.
    pub(crate) async fn keep_admitting_jobs(self: Arc<Self>) {
        for (account, pending) in &*self.fleets.lock() {
            self.spawn_fleet(account, pending);
        }
        let queue = &self.context.queue;
        loop {
            while let Some(job) = queue.update(|queue| queue.take(queue.first_idle_ec2_job()?)) {
                self.admit(job);
                tokio::task::coop::consume_budget().await;
            }
            for pending in self.fleets.lock().values() {
                pending.wake_fleet.notify_one();
            }
            queue.signals().ec2_jobs.notified().await;
            sleep(BATCH_DELAY).await;
        }
    }

    fn admit(self: &Arc<Self>, taken: TakenJob) {
        let job = &taken.ad;
        let key_files =
            [attr::EC2_ACCESS_KEY_ID, attr::EC2_SECRET_ACCESS_KEY].map(|name| spec::absolute_path(job, name));
        let (Some(url), [Some(key_id_file), Some(secret_file)]) = (ec2_endpoint(job), key_files) else {
            return self
                .refuse(&taken, "It needs `grid_resource = ec2 URL`, ec2_access_key_id and ec2_secret_access_key");
        };
        let random = match eyrie_security::new_secret() {
            Ok(random) => random,
            Err(why) => return self.refuse(&taken, &why.to_string()),
        };
        let owner = job.string(attr::OWNER).unwrap_or_default().into();
        let account = Ec2Account { owner, url, key_files: [key_id_file, secret_file] };

        let mut fleets = self.fleets.lock();
        let pending = fleets.entry(account.clone()).or_insert_with(|| {
            let pending = PendingJobs::new(&random[..TAG_LENGTH]);
            self.spawn_fleet(&account, &pending);
            pending
        });
        let record = InstanceRecord::new(account, pending.fleet_tag.clone());
        self.context.queue.update(|queue| {
            queue.send(taken.id, JobEvent::Placed(record.to_placement()));
            queue.annotate(taken.id, |job| {
                for name in OF_EARLIER_INSTANCE.into_iter().filter(|name| job.old.attribute(name).is_some()) {
                    job.ad.set(name, Value::Undefined);
                }
            });
        });
        pending.jobs.push(Ec2Job { taken, record });
    }

    fn refuse(&self, job: &TakenJob, why: &str) {
        let queue = &self.context.queue;
        queue.send(job.id, JobEvent::Hold(StopReason::new(HoldCode::FAILED_TO_CREATE_PROCESS, why)));
        queue.end_run(job.id, RunEnd::NotStarted);
    }

    fn spawn_fleet(self: &Arc<Self>, account: &Ec2Account, pending: &PendingJobs) {
        let fleet = Fleet::new(self.context.clone(), account.clone(), pending.fleet_tag.clone());
        self.context.daemon.spawn(self.clone().run_fleet(fleet, pending.wake_fleet.clone()));
    }

    async fn run_fleet(self: Arc<Self>, mut fleet: Fleet, woken: Arc<Notify>) {
        let mut retry_delay = Duration::ZERO;
        loop {
            sleep(BATCH_DELAY).await;
            if !retry_delay.is_zero() {
                // An instance that is no longer wanted costs money, so it ends the delay early.
                let _ = timeout(retry_delay, another_instance_unwanted(&fleet, &woken)).await;
            }
            if !self.hand_over_pending_jobs(&mut fleet) {
                return;
            }
            let outcome = fleet.reconcile().await;
            fleet.give_up_abandoned_jobs();
            if let Err(why) = outcome {
                fleet.note_failure(&why);
                retry_delay = (retry_delay * 2).clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY);
                continue;
            }
            retry_delay = Duration::ZERO;
            if fleet.has_work() {
                let interval = self.settings.get().ec2_probe_interval;
                let interval = if fleet.is_steady() { interval } else { interval.min(BUSY_PROBE_INTERVAL) };
                // A changed job and the timeout both call for a new listing.
                let _ = timeout(interval, woken.notified()).await;
            }
        }
    }

    /// False if the fleet has nothing left to look after. It is then gone, and a later job starts a new one.
    fn hand_over_pending_jobs(&self, fleet: &mut Fleet) -> bool {
        let mut fleets = self.fleets.lock();
        if let Some(pending) = fleets.get_mut(&fleet.account) {
            fleet.jobs.extend(pending.jobs.drain(..).map(|job| (job.taken.id, job)));
        }
        fleet.forget_old_shortages();
        if !fleet.has_work() {
            fleets.remove(&fleet.account);
        }
        fleet.has_work()
    }
}

impl PendingJobs {
    fn new(fleet_tag: &str) -> Self {
        Self { fleet_tag: fleet_tag.into(), jobs: Vec::new(), wake_fleet: Arc::default() }
    }
}

/// Returns when more of the fleet's instances are to be terminated than at the call.
async fn another_instance_unwanted(fleet: &Fleet, woken: &Notify) {
    let unwanted = || fleet.jobs_where(|id, record| record.instance_id.is_some() && !fleet.is_wanted(id)).len();
    let before = unwanted();
    while unwanted() <= before {
        woken.notified().await;
        sleep(BATCH_DELAY).await;
    }
}
