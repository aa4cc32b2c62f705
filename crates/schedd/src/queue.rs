//! The jobs, in memory. No I/O: what must reach the disk collects in [`Unsaved`].

mod cool_down;
mod fate;
mod shapes;
mod tally;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, Name, Value};
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::attr;
pub(crate) use fate::{Ending, Stop};
pub(crate) use shapes::Demand;
use shapes::{ShapeId, Shapes};
pub(crate) use tally::{Tallies, Tally};
use tokio::sync::{Notify, watch};

use crate::event::Event;
use crate::flock::near::Look;
use crate::job::{JobId, Place, Status};
use crate::post::Letter;

pub(crate) struct Queue {
    clusters: HashMap<u32, Cluster>,
    jobs: BTreeMap<JobId, Job>,
    pub(crate) next_cluster: u32,
    pub(crate) tallies: Tallies,
    shapes: Shapes,
    /// Idle jobs of the scheduler universe.
    idle_here: BTreeSet<JobId>,
    idle_in_cloud: BTreeSet<JobId>,
    /// Idle jobs that may not start yet, by when they may.
    cooling: BTreeSet<(i64, JobId)>,
    /// How many jobs hold a claim, or wait for one.
    claimed: usize,
    /// Jobs that have ended, and whose `LeaveJobInQueue` is too costly to evaluate under the lock.
    undecided: BTreeSet<JobId>,
    /// How many jobs are on their way to the history.
    leaving: usize,
    /// False once the schedd is on its way out.
    starts_jobs: bool,
    /// Whether [`Unsaved::status_changes`] is kept.
    pub(crate) reports_status_changes: bool,
    pub(crate) unsaved: Unsaved,
    signals: Arc<Signals>,
}

struct Cluster {
    /// Its jobs' ads are edited copies of this, and so share its storage.
    ad: Ad,
    jobs: usize,
    /// When the first of its jobs was started, since the schedd was.
    first_match: Option<i64>,
}

pub(crate) struct Job {
    pub(crate) ad: Ad,
    pub(crate) status: Status,
    /// The autocluster that it is in, or was in when it was last idle.
    shape: ShapeId,
    /// While a task looks after it: how that task is told to stop it.
    keeper: Option<watch::Sender<Stop>>,
    /// While it may be running, what it takes to find it again. It holds the claim id, which is a secret.
    pub(crate) claim: Option<Arc<str>>,
    /// It is on its way to the history, and can no longer be changed.
    is_leaving: bool,
    cool_down: cool_down::CoolDown,
}

/// What has changed since the saver last looked.
#[derive(Default)]
pub(crate) struct Unsaved {
    pub(crate) clusters: HashSet<u32>,
    pub(crate) jobs: HashSet<JobId>,
    /// Each job's ad just after each change of its `JobStatus`, in order.
    pub(crate) status_changes: Vec<(JobId, Ad)>,
    pub(crate) letters: Vec<Letter>,
    /// Jobs that may go to the history once this is durable.
    pub(crate) finished: Vec<JobId>,
}

/// How the queue wakes the tasks around it.
#[derive(Default)]
pub(crate) struct Signals {
    pub(crate) save: Notify,
    /// Somebody waits for that.
    pub(crate) save_now: Notify,
    pub(crate) advertise: Notify,
    /// A job has become idle, so the negotiator should look.
    pub(crate) reschedule: Notify,
    /// The same, for claims that wait for a job.
    pub(crate) work: Notify,
    /// A job of the scheduler universe may be able to start.
    pub(crate) start_here: Notify,
    /// A job of the grid universe has changed its status.
    pub(crate) cloud: Notify,
    /// There is something for [`Queue::take_undecided`].
    pub(crate) dismiss: Notify,
    /// The schedd has been told to exit.
    pub(crate) leave: Notify,
}

/// A job that a task has taken. It must be given back with [`Queue::end`].
pub(crate) struct Taken {
    pub(crate) id: JobId,
    pub(crate) ad: Ad,
    pub(crate) stop: watch::Receiver<Stop>,
}

impl Queue {
    pub(crate) fn new(next_cluster: u32, accounting_domain: &str, signals: Arc<Signals>) -> Self {
        let (clusters, jobs, shapes, idle_here, idle_in_cloud, unsaved) = Default::default();
        let tallies = Tallies::new(accounting_domain);
        Self {
            clusters,
            jobs,
            next_cluster,
            tallies,
            shapes,
            idle_here,
            idle_in_cloud,
            claimed: 0,
            undecided: BTreeSet::new(),
            leaving: 0,
            starts_jobs: true,
            reports_status_changes: false,
            cooling: BTreeSet::new(),
            unsaved,
            signals,
        }
    }

    /// For a cluster that is on disk, before [`Queue::insert`] is called for each of its jobs.
    pub(crate) fn insert_cluster(&mut self, number: u32, ad: Ad, jobs: usize) {
        self.clusters.insert(number, Cluster { ad, jobs, first_match: None });
    }

    /// For a job that is on disk. One that has a claim comes back taken.
    pub(crate) fn insert(&mut self, id: JobId, ad: Ad, claim: Option<Arc<str>>) -> Option<Taken> {
        let (keeper, stop) = claim.as_ref().map(|_| watch::channel(Stop::No)).unzip();
        self.claimed += usize::from(claim.is_some() && Place::of(&ad) == Place::Workers);
        let job = Job {
            status: Status::of(&ad),
            ad: ad.clone(),
            shape: 0,
            keeper,
            claim,
            is_leaving: false,
            cool_down: Default::default(),
        };
        self.tallies.count(&job.ad, job.status, 1);
        self.jobs.insert(id, job);
        self.file(id);
        self.announce(id);
        stop.map(|stop| Taken { id, ad, stop })
    }

    pub(crate) fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    pub(crate) fn cluster(&self, number: u32) -> Option<&Ad> {
        self.clusters.get(&number).map(|cluster| &cluster.ad)
    }

    pub(crate) fn range(&self, ids: RangeInclusive<JobId>) -> impl Iterator<Item = (JobId, &Job)> {
        self.jobs.range(ids).map(|(id, job)| (*id, job))
    }

    pub(crate) fn claimed(&self) -> usize {
        self.claimed
    }

    pub(crate) fn idle_here(&self) -> impl Iterator<Item = (JobId, &Ad)> {
        self.idle_here.iter().filter_map(|id| Some((*id, &self.jobs.get(id)?.ad)))
    }

    /// Changes a job's ad, to be saved. `edit` is given the ad as it was. False if there is no such job.
    pub(crate) fn change(&mut self, id: JobId, edit: impl FnOnce(&Ad, &mut AdBuilder)) -> bool {
        let is_there = self.annotate(id, edit);
        if is_there {
            self.mark(id);
        }
        is_there
    }

    /// As [`Queue::change`], for what is not worth a write of its own.
    pub(crate) fn annotate(&mut self, id: JobId, edit: impl FnOnce(&Ad, &mut AdBuilder)) -> bool {
        let Some(old) = self.jobs.get(&id).filter(|job| !job.is_leaving).map(|job| job.ad.clone()) else {
            return false;
        };
        let mut edited = old.edit();
        edit(&old, &mut edited);
        let new = edited.build();
        let before = Status::of(&old);
        let after = Status::of(&new);
        if self.reports_status_changes && old.int(attr::JOB_STATUS) != new.int(attr::JOB_STATUS) {
            self.unsaved.status_changes.push((id, new.clone()));
        }
        let shape = self.unfile(id);
        if before != after || !tally::count_alike(&old, &new) {
            // In this order, so that a submitter's only job does not take its tally along.
            self.tallies.count(&new, after, 1);
            self.tallies.count(&old, before, -1);
            self.signals.advertise.notify_one();
        }
        self.jobs.entry(id).and_modify(|job| (job.ad, job.status) = (new, after));
        self.file(id);
        if before != after || self.jobs.get(&id).is_some_and(|job| job.shape != shape) {
            self.announce(id);
        }
        self.shapes.prune(shape);
        true
    }

    /// Gives the cluster's old ad, with which [`Queue::inherit`] must then be called for each of its jobs.
    pub(crate) fn change_cluster(&mut self, number: u32, changes: &[Change]) -> Option<Ad> {
        let cluster = self.clusters.get_mut(&number)?;
        let mut edited = cluster.ad.edit();
        changes.iter().for_each(|change| apply(*change, &mut edited));
        self.shapes.forget_cluster(number);
        self.unsaved.clusters.insert(number);
        self.signals.save.notify_one();
        Some(std::mem::replace(&mut cluster.ad, edited.build()))
    }

    /// Makes those of its cluster's changes for which the job has no value of its own. It is saved again in any case,
    /// since a job is stored as its differences from its cluster.
    pub(crate) fn inherit(&mut self, id: JobId, old_cluster: &Ad, changes: &[Change]) {
        self.change(id, |old, ad| {
            let text = |ad, name| Ad::attribute(ad, name).map(|attribute| attribute.text());
            let inherited = changes.iter().filter(|(name, _)| text(old, name) == text(old_cluster, name));
            inherited.for_each(|change| apply(*change, ad));
        });
    }

    /// Adds an event to the job's logs, once the queue as it is now is durable.
    pub(crate) fn tell(&mut self, id: JobId, event: &Event) {
        let Some(job) = self.jobs.get(&id) else { return };
        let before = self.unsaved.letters.len();
        self.unsaved.letters.extend(Letter::all(id, &job.ad, event));
        if self.unsaved.letters.len() > before {
            self.signals.save.notify_one();
        }
    }

    /// Takes a job that is idle and that nobody has taken.
    pub(crate) fn take(&mut self, id: JobId) -> Option<Taken> {
        self.jobs.get(&id).filter(|job| self.starts_jobs && job.is_available())?;
        let shape = self.unfile(id);
        let (keeper, stop) = watch::channel(Stop::No);
        self.shapes.prune(shape);
        let job = self.jobs.get_mut(&id)?;
        job.keeper = Some(keeper);
        self.claimed += usize::from(Place::of(&job.ad) == Place::Workers);
        Some(Taken { id, ad: job.ad.clone(), stop })
    }

    /// No job is taken from now on.
    pub(crate) fn stop_starting(&mut self) {
        self.starts_jobs = false;
    }

    /// Those in EC2 do not count, since they need no schedd to end well.
    pub(crate) fn has_running_jobs(&self) -> bool {
        self.claimed > 0 || self.tallies.all.here(Status::Running) > 0
    }

    pub(crate) fn has_jobs_leaving(&self) -> bool {
        self.leaving > 0
    }

    /// Jobs that have ended, for each of which [`Queue::dismiss`] is due unless it [`asks_to_stay`].
    pub(crate) fn take_undecided(&mut self) -> Vec<(JobId, Ad)> {
        let ids = std::mem::take(&mut self.undecided);
        ids.into_iter().filter_map(|id| Some((id, self.jobs.get(&id)?.ad.clone()))).collect()
    }

    /// Sends a job that has ended to the history, unless it has changed since it had this ad.
    pub(crate) fn dismiss(&mut self, id: JobId, ad: &Ad) {
        if let Some(job) = self.jobs.get_mut(&id).filter(|job| job.ad.is(ad) && job.may_leave()) {
            job.is_leaving = true;
            self.leaving += 1;
            self.unsaved.finished.push(id);
            self.signals.save.notify_one();
        }
    }

    pub(crate) fn take_for_cloud(&mut self) -> Option<Taken> {
        self.take(*self.idle_in_cloud.first()?)
    }

    /// Saves what it takes to find a taken job again, whatever its status.
    pub(crate) fn set_claim(&mut self, id: JobId, claim: Arc<str>) {
        self.jobs.entry(id).and_modify(|job| job.claim = Some(claim));
        self.mark(id);
    }

    /// For a job that is in the history.
    pub(crate) fn forget(&mut self, id: JobId) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.leaving -= usize::from(job.is_leaving);
        self.tallies.count(&job.ad, job.status, -1);
        self.signals.advertise.notify_one();
        self.mark(id);
        if self.clusters.get_mut(&id.cluster).is_some_and(|cluster| {
            cluster.jobs -= 1;
            cluster.jobs == 0
        }) {
            self.clusters.remove(&id.cluster);
            self.shapes.forget_cluster(id.cluster);
            self.unsaved.clusters.insert(id.cluster);
        }
    }

    /// Makes jobs that differ in any of these attributes ask for slots apart, while there are fewer than `most` such.
    pub(crate) fn distinguish_by(&mut self, names: impl IntoIterator<Item = Name>, most: usize) {
        for (id, look) in self.shapes.widen(names, most) {
            self.file(id);
            // Autoclusters have only been split.
            self.look(id).into_iter().for_each(|new| *new = look);
        }
    }

    /// Undoes [`Queue::distinguish_by`].
    pub(crate) fn stop_distinguishing(&mut self) {
        self.shapes.narrow().into_iter().for_each(|(id, _)| self.file(id));
    }

    /// What the submitter's idle jobs ask for, most urgent first.
    pub(crate) fn demands<'a>(&'a self, submitter: &str) -> impl Iterator<Item = Demand> + use<'a> {
        self.shapes
            .of(submitter)
            .take_while(|_| self.starts_jobs)
            .filter_map(|(shape, first)| Some(shape.demand(first, self.jobs.get(&first)?.ad.clone())))
    }

    /// The first idle job that asks for what this one does, or did.
    pub(crate) fn first_like(&self, id: JobId) -> Option<JobId> {
        self.shapes.first(self.jobs.get(&id)?.shape)
    }

    /// All such jobs, in order, and what the schedd's own pool makes of them.
    pub(crate) fn alike(&self, id: JobId) -> Option<(Look, impl Iterator<Item = (JobId, &Ad)>)> {
        let shape = self.shapes.get(self.jobs.get(&id)?.shape)?;
        Some((shape.look, shape.jobs.iter().filter_map(|id| Some((*id, &self.jobs.get(id)?.ad)))))
    }

    pub(crate) fn look(&mut self, id: JobId) -> Option<&mut Look> {
        self.shapes.look(self.jobs.get(&id)?.shape)
    }

    pub(crate) fn autoclusters(&self) -> usize {
        self.shapes.len()
    }

    fn mark(&mut self, id: JobId) {
        self.unsaved.jobs.insert(id);
        self.signals.save.notify_one();
    }

    /// Puts the job where its state says: among those that wait for a slot, this host or an instance, or that may leave.
    fn file(&mut self, id: JobId) {
        self.enter_cool_down(id);
        let Some((job, cluster)) = self.jobs.get_mut(&id).zip(self.clusters.get(&id.cluster)) else { return };
        if job.is_available() {
            match Place::of(&job.ad) {
                Place::Workers => job.shape = self.shapes.insert(id, &job.ad, &cluster.ad, &self.tallies),
                Place::Here => _ = self.idle_here.insert(id),
                Place::Cloud => _ = self.idle_in_cloud.insert(id),
            }
        } else if job.may_leave() {
            let ad = job.ad.clone();
            if ad.attribute(attr::LEAVE_JOB_IN_QUEUE).is_some_and(|wish| Value::literal(wish.text()).is_none()) {
                self.undecided.insert(id);
                self.signals.dismiss.notify_one();
            } else if !asks_to_stay(&ad) {
                self.dismiss(id, &ad);
            }
        }
    }

    /// Gives the autocluster, which stays until it is pruned so that a job that returns to it keeps its number.
    fn unfile(&mut self, id: JobId) -> ShapeId {
        let was_cooling = self.leave_cool_down(id);
        let Some(job) = self.jobs.get(&id) else { return 0 };
        if !was_cooling && job.is_available() && !self.idle_here.remove(&id) && !self.idle_in_cloud.remove(&id) {
            self.shapes.remove(id, job.shape);
        }
        job.shape
    }

    fn announce(&self, id: JobId) {
        self.signals.advertise.notify_one();
        let Some(job) = self.jobs.get(&id) else { return };
        match Place::of(&job.ad) {
            Place::Here => self.signals.start_here.notify_one(),
            Place::Cloud => self.signals.cloud.notify_one(),
            _ if job.is_available() => {
                self.signals.reschedule.notify_one();
                self.signals.work.notify_waiters();
            }
            _ => {}
        }
    }
}

impl Job {
    fn is_available(&self) -> bool {
        self.status == Status::Idle && self.keeper.is_none() && !self.cool_down.is_active()
    }

    fn may_leave(&self) -> bool {
        self.status.is_final() && self.keeper.is_none() && !self.is_leaving
    }

    /// Its `AutoClusterId`, while it is idle.
    pub(crate) fn autocluster(&self) -> Option<i64> {
        (self.status == Status::Idle && self.shape != 0).then_some(self.shape.into())
    }
}

/// An attribute's name and its new text; `None` removes it.
pub(crate) type Change<'a> = (&'a str, Option<&'a str>);

pub(crate) fn apply((name, text): Change, ad: &mut AdBuilder) {
    _ = if let Some(text) = text { ad.set_text(name, text) } else { ad.remove(name) };
}

/// Whether a job that has ended is to stay in the queue.
pub(crate) fn asks_to_stay(job: &Ad) -> bool {
    fate::lingers(job)
}

/// The ids of one cluster's jobs.
pub(crate) fn whole(cluster: u32) -> RangeInclusive<JobId> {
    JobId { cluster, proc: 0 }..=JobId { cluster, proc: u32::MAX }
}
