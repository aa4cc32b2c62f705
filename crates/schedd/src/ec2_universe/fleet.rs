//! A fleet: the EC2 jobs of one owner, endpoint and key, and the ways in which its task changes them in the queue.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Value;
use eyrie_daemon::Daemon;
use eyrie_ec2::{Ec2Error, Ec2Instance};
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use eyrie_job::{HoldCode, JobId, JobStatus, StopReason, UserLogEvent, attr, one_line};
use eyrie_os_user::OsUserCache;
use eyrie_queue::{JobEvent, QueuedJob, RunEnd};
use tokio::sync::Semaphore;
use tracing::warn;

use super::connection::Ec2Connection;
use super::join_watch::{JoinWatch, join_timeout};
use super::record::{Ec2Account, InstanceRecord};
use super::spec::CapacityPool;
use crate::commit::Committer;
use crate::queue::{QueueHandle, TakenJob};

/// The name of the tag that each of a fleet's instances carries.
pub(super) const FLEET_TAG: &str = "EyrieFleet";
/// EC2 may take some minutes to list what it has launched. After so many seconds, what it does not list is not there.
pub(super) const LISTING_LAG_SECONDS: i64 = 360;
/// For how long a capacity pool that is sold out is not asked again.
const SHORTAGE_DURATION: Duration = Duration::from_secs(60);

/// What all fleets share.
#[derive(Clone)]
pub(super) struct Ec2Context {
    pub(super) daemon: Arc<Daemon>,
    pub(super) queue: QueueHandle,
    pub(super) committer: Committer,
    pub(super) os_users: Arc<OsUserCache>,
    pub(super) call_permits: Arc<Semaphore>,
}

pub(super) struct Fleet {
    pub(super) context: Ec2Context,
    pub(super) account: Ec2Account,
    /// The value of [`FLEET_TAG`].
    pub(super) tag: String,
    pub(super) jobs: BTreeMap<JobId, Ec2Job>,
    pub(super) shortages: HashMap<CapacityPool, Ec2Shortage>,
    pub(super) joins: JoinWatch,
}

pub(super) struct Ec2Job {
    pub(super) taken: TakenJob,
    pub(super) record: InstanceRecord,
}

/// EC2's word that it has no more instances of some kind.
pub(super) struct Ec2Shortage {
    since: Instant,
    pub(super) message: String,
}

impl Fleet {
    pub(super) fn new(context: Ec2Context, account: Ec2Account, tag: String) -> Self {
        Self { context, account, tag, jobs: BTreeMap::new(), shortages: HashMap::default(), joins: JoinWatch::new() }
    }

    /// A shortage keeps a fleet alive, because a job that has just been given back may return, and must not ask again.
    pub(super) fn has_work(&self) -> bool {
        !self.jobs.is_empty() || !self.shortages.is_empty()
    }

    /// Whether no instance is on its way in or out.
    pub(super) fn is_steady(&self) -> bool {
        self.jobs.keys().all(|id| self.status(*id) == Some(JobStatus::Running) && !self.awaits_join(*id))
    }

    pub(super) fn jobs_where(&self, test: impl Fn(JobId, &InstanceRecord) -> bool) -> Vec<JobId> {
        self.jobs.iter().filter(|(id, job)| test(**id, &job.record)).map(|(id, _)| *id).collect()
    }

    pub(super) fn status(&self, id: JobId) -> Option<JobStatus> {
        self.context.queue.status(id)
    }

    /// False once the job has been held, removed or vacated.
    pub(super) fn is_wanted(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|job| job.taken.stop.borrow().is_none())
            && matches!(self.status(id), Some(JobStatus::Idle | JobStatus::Running))
    }

    /// Whether a request for the job's instance may have been sent.
    pub(super) fn is_launched(&self, id: JobId) -> bool {
        self.jobs[&id].record.launch.is_some()
    }

    /// Whether the job has an instance that is to join the pool, and has not been seen there.
    pub(super) fn awaits_join(&self, id: JobId) -> bool {
        let Ec2Job { taken, record } = &self.jobs[&id];
        record.instance_id.is_some() && !record.has_joined && join_timeout(&taken.ad).is_some()
    }

    /// Changes the job's record, to be saved.
    pub(super) fn update_record(&mut self, id: JobId, change: impl FnOnce(&mut InstanceRecord)) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        change(&mut job.record);
        self.context.queue.send(id, JobEvent::Placed(job.record.to_placement()));
    }

    /// Gives each job that waits for its launch the instance that has its token and its index.
    pub(super) fn assign_instances<'a>(&mut self, instances: impl Iterator<Item = &'a Ec2Instance>) {
        let by_launch = instances.map(|instance| ((instance.launch_token.as_str(), instance.launch_index), instance));
        let by_launch = HashMap::from_iter(by_launch);
        for id in self.jobs_where(|_, record| record.instance_id.is_none()) {
            let Some(launch) = self.jobs[&id].record.launch.clone() else { continue };
            let Some(instance) = by_launch.get(&(launch.token.as_str(), launch.index)) else { continue };
            self.update_record(id, |record| record.instance_id = Some(instance.id.clone()));
            let name = one_line(&instance.id);
            self.context.queue.update(|queue| {
                queue.edit(id, |job| {
                    job.ad
                        .set(attr::GRID_JOB_ID, format!("ec2 {} {} {name}", self.account.url, launch.token))
                        .set(attr::EC2_INSTANCE_NAME, name)
                        .set(attr::GRID_JOB_STATUS, "pending")
                        .set(attr::EYRIE_INSTANCE_TYPE, launch.instance_type.as_str())
                        .set(attr::EYRIE_CLOUD_PROBLEM, Value::Undefined);
                });
                queue.send(id, JobEvent::Log(UserLogEvent::GridSubmit));
            });
        }
    }

    pub(super) fn hold(&self, id: JobId, why: &str) {
        if self.is_wanted(id) {
            self.context.queue.send(id, JobEvent::Hold(StopReason::new(HoldCode::FAILED_TO_CREATE_PROCESS, why)));
        }
    }

    /// Shows in the job's ad why it makes no progress.
    pub(super) fn note_problem(&self, id: JobId, why: &str) {
        self.context.queue.annotate(id, |job| {
            job.ad.set(attr::EYRIE_CLOUD_PROBLEM, one_line(why));
        });
    }

    /// Gives the job back to the queue.
    pub(super) fn end_run(&mut self, id: JobId, end: RunEnd) {
        self.jobs.remove(&id);
        self.context.queue.end_run(id, end);
    }

    /// Gives back a job whose instance was not left to end by itself.
    pub(super) fn end_run_as_vacated(&mut self, id: JobId) {
        self.end_run(id, RunEnd::Failed(StopReason::new(HoldCode::USER_VACATE_JOB, "Its instance was terminated")));
    }

    /// For a failure to reach EC2 or to be let in. Jobs that have no instance are held if they never could get one.
    pub(super) fn note_failure(&mut self, why: &Ec2Error) {
        let Ec2Account { owner, url, .. } = &self.account;
        let message = why.to_string();
        warn!("the instances of {owner} at {url:?} will be looked after later: {message:?}");
        for id in Vec::from_iter(self.jobs.keys().copied()) {
            if !self.is_launched(id) && why.is_final() {
                self.hold(id, &message);
                self.end_run(id, RunEnd::NotStarted);
            } else if !self.is_wanted(id) || self.status(id) != Some(JobStatus::Running) {
                self.note_problem(id, &message);
            }
        }
    }

    /// Lets go of the jobs that `condor_rm -forcex` has removed, and whose instances could not be terminated.
    pub(super) fn give_up_abandoned_jobs(&mut self) {
        let is_abandoned = |id| self.context.queue.read(|queue| queue.job(id).is_some_and(QueuedJob::is_abandoned));
        for id in self.jobs_where(|id, _| is_abandoned(id)) {
            warn!("job {id} is removed by force; look for instances whose tag {FLEET_TAG} is {}", self.tag);
            self.end_run_as_vacated(id);
        }
    }

    pub(super) fn note_shortage(&mut self, pool: CapacityPool, message: String) {
        self.shortages.insert(pool, Ec2Shortage { since: Instant::now(), message });
    }

    pub(super) fn forget_old_shortages(&mut self) {
        self.shortages.retain(|_, shortage| shortage.since.elapsed() < SHORTAGE_DURATION);
    }

    /// The name of the key pair that is made for a job with an `ec2_keypair_file`.
    pub(super) fn key_pair_name(&self, id: JobId) -> String {
        format!("eyrie-{}-{id}", self.tag)
    }

    pub(super) async fn delete_key_pair(&self, ec2: &Ec2Connection, id: JobId) {
        if self.jobs[&id].taken.ad.attribute(attr::EC2_KEY_PAIR_FILE).is_none() {
            return;
        }
        let name = self.key_pair_name(id);
        if let Err(why) = ec2.call(move |client| client.delete_key_pair(&name)).await {
            warn!("the key pair {} is left behind: {:?}", self.key_pair_name(id), why.to_string());
        }
    }
}
