//! The task that keeps one fleet's jobs and instances in step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_ec2::Ec2Error;
use eyrie_host::Instant;
use eyrie_host::hash::HashMap;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::joining::JoinWatch;
use super::launch::REST;
use super::{Access, Berth, FORCED, PAUSE};
use crate::Schedd;
use crate::job::{Hold, JobId, Status, code, one_line};
use crate::queue::{Ending, Job, Stop, Taken};

pub(super) const TAG: &str = "EyrieFleet";
/// Between passes, at most, while a job is on its way in or out.
const WHILE_BUSY: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Fleet {
    pub(super) schedd: Arc<Schedd>,
    pub(super) access: Access,
    pub(super) tag: String,
    pub(super) jobs: BTreeMap<JobId, (Taken, Berth)>,
    /// When each of `Order::market` was last found to be sold out, and EC2's words.
    pub(super) sold_out: HashMap<Vec<(String, String)>, (Instant, String)>,
    pub(super) joins: JoinWatch,
}

impl Fleet {
    pub(super) fn new(schedd: Arc<Schedd>, access: Access, tag: String) -> Self {
        Self { schedd, access, tag, jobs: BTreeMap::new(), sold_out: HashMap::default(), joins: JoinWatch::new() }
    }

    pub(super) async fn run(mut self, woken: Arc<Notify>) {
        let mut pause = PAUSE;
        loop {
            self.rest(pause, &woken).await;
            if !self.take_arrivals() {
                return;
            }
            let outcome = self.pass().await;
            self.abandon_forced();
            if let Err(why) = outcome {
                self.note_failure(&why);
                pause = (pause * 2).clamp(Duration::from_secs(2), LONGEST_PAUSE);
                continue;
            }
            pause = PAUSE;
            let is_settled =
                self.jobs.keys().all(|id| self.status(*id) == Some(Status::Running) && !self.awaits_join(*id));
            let interval = self.schedd.settings().cloud_interval;
            if !self.jobs.is_empty() || !self.sold_out.is_empty() {
                let _ = timeout(if is_settled { interval } else { interval.min(WHILE_BUSY) }, woken.notified()).await;
            }
        }
    }

    /// The pause after a failure ends early when another instance is to be terminated, since that one costs money.
    async fn rest(&self, pause: Duration, woken: &Notify) {
        let unwanted = || self.those(|id, berth| berth.instance.is_some() && !self.is_wanted(id)).len();
        sleep(PAUSE).await;
        if pause > PAUSE {
            let before = unwanted();
            let more_unwanted = async {
                while unwanted() <= before {
                    woken.notified().await;
                    sleep(PAUSE).await;
                }
            };
            let _ = timeout(pause, more_unwanted).await;
        }
    }

    /// False if there is nothing left to look after.
    fn take_arrivals(&mut self) -> bool {
        let mut fleets = self.schedd.fleets.0.lock();
        let arrivals = fleets.get_mut(&self.access).into_iter().flat_map(|dock| dock.arrivals.drain(..));
        self.jobs.extend(arrivals.map(|(job, berth)| (job.id, (job, berth))));
        self.sold_out.retain(|_, (since, _)| since.elapsed() < REST);
        // A job that has just been given back may return, and must not ask again for what is sold out.
        let is_done = self.jobs.is_empty() && self.sold_out.is_empty();
        if is_done {
            fleets.remove(&self.access);
        }
        !is_done
    }

    /// Jobs that have no instance are held if they never could get one.
    fn note_failure(&mut self, why: &Ec2Error) {
        let Access { owner, url, .. } = &self.access;
        let text = why.to_string();
        warn!("the instances of {owner} at {url:?} will be looked after later: {text:?}");
        for id in self.those(|_, _| true) {
            if self.jobs[&id].1.launch.is_none() && why.is_final() {
                self.hold(id, &text);
                self.give_back(id, Ending::Unused);
            } else if !self.is_wanted(id) || self.status(id) != Some(Status::Running) {
                self.note_problem(id, &text);
            }
        }
    }

    /// For those that a pass has failed to clear up.
    fn abandon_forced(&mut self) {
        let is_forced = |job: &Job| job.status == Status::Removed && job.ad.boolean(FORCED) == Some(true);
        for id in self.those(|id, _| self.schedd.queue.lock().job(id).is_some_and(is_forced)) {
            warn!("job {id} is removed by force; look for instances whose tag {TAG} is {}", self.tag);
            self.give_back(id, vacated());
        }
    }

    pub(super) fn those(&self, test: impl Fn(JobId, &Berth) -> bool) -> Vec<JobId> {
        self.jobs.iter().filter(|(id, (_, berth))| test(**id, berth)).map(|(id, _)| *id).collect()
    }

    pub(super) fn is_wanted(&self, id: JobId) -> bool {
        self.jobs.get(&id).is_some_and(|(job, _)| *job.stop.borrow() == Stop::No)
            && matches!(self.status(id), Some(Status::Idle | Status::Running))
    }

    pub(super) fn record(&mut self, id: JobId, change: impl FnOnce(&mut Berth)) {
        let Some((_, berth)) = self.jobs.get_mut(&id) else { return };
        change(berth);
        self.schedd.queue.lock().set_claim(id, berth.text());
    }

    pub(super) fn hold(&self, id: JobId, why: &str) {
        if self.is_wanted(id) {
            self.schedd.queue.lock().hold(id, &Hold::new(code::CANNOT_START, why));
        }
    }

    pub(super) fn note_problem(&self, id: JobId, why: &str) {
        self.schedd.queue.lock().annotate(id, |_, ad| _ = ad.set("EyrieCloudProblem", one_line(why)));
    }

    pub(super) fn key_name(&self, id: JobId) -> String {
        format!("eyrie-{}-{id}", self.tag)
    }

    pub(super) fn status(&self, id: JobId) -> Option<Status> {
        Some(self.schedd.queue.lock().job(id)?.status)
    }

    pub(super) fn give_back(&mut self, id: JobId, ending: Ending) {
        self.jobs.remove(&id);
        self.schedd.queue.lock().end(id, ending, &self.schedd.settings().policy);
    }
}

pub(super) fn vacated() -> Ending {
    Ending::Failed(Hold::new(code::USER_VACATE, "Its instance was terminated"))
}
