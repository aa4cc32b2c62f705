//! The queue itself: [`JobQueue::apply`], which takes each event to the part that it concerns, and the ways to read it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::vec::Drain;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
use eyrie_job::{JobId, JobStatus, RunsOn};

use crate::ad_edit::{AttributeChange, apply_change};
use crate::autocluster::AutoclusterRequest;
use crate::cluster::{JobCluster, cluster_range};
use crate::counts::QueueCounts;
use crate::effect::Effect;
use crate::event::{JobEvent, QueueEvent};
use crate::home_pool::HomePoolVerdict;
use crate::index::{IndexedJob, JobIndex};
use crate::job::{QueuedJob, SavedJob};
use crate::life_cycle::{self, TransitionContext};
use crate::placement::Placement;
use crate::save::{JobRow, SaveBatch, UnsavedChanges, UnsavedRows};
use crate::settings::QueueSettings;
use crate::users::UserRecords;

/// So many jobs are moved by one [`QueueEvent::Regroup`].
const REGROUPED_AT_ONCE: usize = 500;

pub struct JobQueue {
    settings: Arc<QueueSettings>,
    users: Arc<UserRecords>,
    clusters: HashMap<u32, JobCluster>,
    jobs: BTreeMap<JobId, QueuedJob>,
    index: JobIndex,
    next_cluster: u32,
    /// False once the schedd is about to exit.
    starts_jobs: bool,
    unsaved: UnsavedChanges,
    /// The rows of the batch that is being written.
    saving: UnsavedRows,
    /// This is empty between two events. It is kept so that an event allocates no list of its own.
    effects: Vec<Effect>,
}

impl JobQueue {
    pub fn new(next_cluster: u32, accounting_domain: &str, settings: Arc<QueueSettings>) -> Self {
        Self {
            settings,
            users: Arc::default(),
            clusters: HashMap::default(),
            jobs: BTreeMap::new(),
            index: JobIndex::new(accounting_domain),
            next_cluster,
            starts_jobs: true,
            unsaved: UnsavedChanges::default(),
            saving: UnsavedRows::default(),
            effects: Vec::new(),
        }
    }

    /// Gives the event's effects. `now` is in seconds since the epoch.
    ///
    /// It gives `None`, and changes nothing, if the event does not apply: the job is gone, say, or in another state.
    pub fn apply(&mut self, event: QueueEvent, now: i64) -> Option<Drain<'_, Effect>> {
        match event {
            QueueEvent::Job(_, JobEvent::Taken) if !self.starts_jobs => return None,
            QueueEvent::Job(id, JobEvent::Archived) => self.forget_job(id)?,
            QueueEvent::Job(id, event) => self.change_job(id, now, |cx| life_cycle::apply(cx, event))?,

            QueueEvent::ClusterIdTaken => self.next_cluster = self.next_cluster_id()? + 1,
            QueueEvent::ClusterSaved(number, ad) => {
                self.clusters.entry(number).or_insert_with(|| JobCluster::open(ad));
            }
            QueueEvent::JobSaved(job) => self.insert_job(job, now)?,
            QueueEvent::ClusterClosed(number) => {
                self.clusters.get_mut(&number)?.is_open = false;
                self.forget_cluster_if_done(number);
            }
            QueueEvent::ClusterEdited(number, changes) => self.edit_cluster(number, changes)?,
            QueueEvent::UsersSaved(users) => self.users = users.into(),

            QueueEvent::Saved => {
                let finished = std::mem::take(&mut self.saving).finished;
                if !finished.is_empty() {
                    self.effects.push(Effect::Archive(finished));
                }
            }
            QueueEvent::NotSaved => self.unsaved.rows.put_back(std::mem::take(&mut self.saving)),
            QueueEvent::ReportStatusChanges => self.unsaved.reports_status_changes = true,

            QueueEvent::SignificantAttributes { names, most } => self.index.autoclusters.add_significant(names, most),
            QueueEvent::Regroup => self.regroup()?,
            QueueEvent::HomePool(id, event) => {
                let autocluster = self.index.autoclusters.get_mut(self.jobs.get(&id)?.autocluster)?;
                autocluster.home_pool.note(event, now);
            }

            QueueEvent::TimePassed => self.end_cool_downs(now),
            QueueEvent::Reconfigured(settings) => {
                self.settings = settings;
                self.index.autoclusters.reset_significant();
            }
            QueueEvent::StopStarting => self.starts_jobs = false,
        }
        Some(self.effects.drain(..))
    }

    /// Gives what has changed since the last batch. [`QueueEvent::Saved`] or [`QueueEvent::NotSaved`] must follow.
    pub fn begin_save(&mut self) -> SaveBatch {
        self.saving = std::mem::take(&mut self.unsaved.rows);
        let row = |id: JobId| {
            let job = self.job(id)?;
            let cluster = self.cluster_ad(id.cluster)?.clone();
            Some(JobRow { ad: job.ad.clone(), cluster, claim: job.placement().map(Placement::to_stored) })
        };
        SaveBatch {
            clusters: self.saving.clusters.iter().map(|number| (*number, self.cluster_ad(*number).cloned())).collect(),
            jobs: self.saving.jobs.iter().map(|id| (*id, row(*id))).collect(),
            status_changes: self.saving.status_changes.clone(),
            log_entries: std::mem::take(&mut self.unsaved.log_entries),
        }
    }

    /// Runs a transition, which says whether it applied, and then brings the index up to date.
    fn change_job(
        &mut self,
        id: JobId,
        now: i64,
        transition: impl FnOnce(&mut TransitionContext) -> bool,
    ) -> Option<()> {
        let job = self.jobs.get_mut(&id)?;
        let cluster = self.clusters.get_mut(&id.cluster)?;
        let before = IndexedJob::of(job);
        let Self { settings, unsaved, effects, index, .. } = self;
        if !transition(&mut TransitionContext { id, job, cluster, settings, unsaved, effects, now }) {
            return None;
        }
        index.update(id, before, job, &cluster.ad, effects);
        Some(())
    }

    fn insert_job(&mut self, SavedJob { id, ad, placement }: SavedJob, now: i64) -> Option<()> {
        let Entry::Vacant(entry) = self.jobs.entry(id) else { return None };
        // Only damage leaves a job without its cluster, and the job is kept all the same.
        let cluster = self.clusters.entry(id.cluster).or_default();
        cluster.jobs += 1;
        let job = entry.insert(QueuedJob::new(ad, placement));
        let Self { settings, unsaved, effects, index, .. } = self;
        life_cycle::settle(&mut TransitionContext { id, job, cluster, settings, unsaved, effects, now });
        index.insert(id, job, &cluster.ad, effects);
        Some(())
    }

    fn forget_job(&mut self, id: JobId) -> Option<()> {
        let Entry::Occupied(entry) = self.jobs.entry(id) else { return None };
        if !entry.get().is_leaving() {
            return None;
        }
        self.index.remove(id, &entry.remove(), &mut self.effects);
        self.unsaved.rows.jobs.insert(id);
        self.effects.push(Effect::Save);
        if let Some(cluster) = self.clusters.get_mut(&id.cluster) {
            cluster.jobs -= 1;
            self.forget_cluster_if_done(id.cluster);
        }
        Some(())
    }

    fn forget_cluster_if_done(&mut self, number: u32) {
        if self.clusters.get(&number).is_some_and(JobCluster::is_done) {
            self.clusters.remove(&number);
            self.note_cluster_change(number);
        }
    }

    fn edit_cluster(&mut self, number: u32, changes: &[AttributeChange]) -> Option<()> {
        let cluster = self.clusters.get_mut(&number)?;
        let mut ad = cluster.ad.edit();
        for change in changes {
            apply_change(*change, &mut ad);
        }
        cluster.ad = ad.build();
        self.note_cluster_change(number);
        Some(())
    }

    fn note_cluster_change(&mut self, number: u32) {
        self.index.autoclusters.forget_cluster(number);
        self.unsaved.rows.clusters.insert(number);
        self.effects.push(Effect::Save);
    }

    fn regroup(&mut self) -> Option<()> {
        let JobIndex { autoclusters, counts, .. } = &mut self.index;
        let outdated = autoclusters.take_outdated(REGROUPED_AT_ONCE)?;
        for (id, home_pool) in outdated {
            let Some((job, cluster)) = self.jobs.get_mut(&id).zip(self.clusters.get(&id.cluster)) else { continue };
            job.autocluster = autoclusters.insert(id, &job.ad, &cluster.ad, counts);
            if let Some(autocluster) = autoclusters.get_mut(job.autocluster) {
                autocluster.home_pool = home_pool;
            }
        }
        Some(())
    }

    fn end_cool_downs(&mut self, now: i64) {
        let due = self.index.cooling.iter().take_while(|(until, _)| *until <= now);
        for id in Vec::from_iter(due.map(|(_, id)| *id)) {
            self.change_job(id, now, |cx| {
                life_cycle::settle(cx);
                true
            });
        }
    }
}

/// Reading the queue.
impl JobQueue {
    pub fn settings(&self) -> &Arc<QueueSettings> {
        &self.settings
    }

    pub fn users(&self) -> &Arc<UserRecords> {
        &self.users
    }

    pub fn counts(&self) -> &QueueCounts {
        &self.index.counts
    }

    /// `None` once all the ids that HTCondor's protocol can carry are used up.
    pub fn next_cluster_id(&self) -> Option<u32> {
        (self.next_cluster < i32::MAX as u32).then_some(self.next_cluster)
    }

    pub fn cluster_ad(&self, number: u32) -> Option<&Ad> {
        self.clusters.get(&number).map(|cluster| &cluster.ad)
    }

    pub fn job(&self, id: JobId) -> Option<&QueuedJob> {
        self.jobs.get(&id)
    }

    /// In the order of their ids.
    pub fn jobs(&self, ids: RangeInclusive<JobId>) -> impl Iterator<Item = (JobId, &QueuedJob)> {
        self.jobs.range(ids).map(|(id, job)| (*id, job))
    }

    pub fn jobs_of_cluster(&self, number: u32) -> impl Iterator<Item = (JobId, &QueuedJob)> {
        self.jobs(cluster_range(number))
    }

    /// How many jobs have a claim on a slot, or wait for one.
    pub fn claimed_jobs(&self) -> usize {
        self.index.claimed
    }

    /// Jobs in EC2 do not count, since they need no schedd to end well.
    pub fn has_running_jobs(&self) -> bool {
        self.index.claimed > 0 || self.counts().all.local(JobStatus::Running) > 0
    }

    /// Whether any job is on its way to the history.
    pub fn has_jobs_leaving(&self) -> bool {
        self.index.leaving > 0
    }

    /// The jobs of the scheduler universe that may be started.
    pub fn idle_local_jobs(&self) -> impl Iterator<Item = (JobId, &Ad)> {
        self.with_ads(self.index.idle_local.iter())
    }

    /// The jobs of the scheduler universe that may have a process. It looks at every job.
    pub fn running_local_jobs(&self) -> impl Iterator<Item = JobId> {
        let is_running = |job: &QueuedJob| job.runs_on == RunsOn::Schedd && job.placement().is_some();
        self.jobs.iter().filter(move |(_, job)| is_running(job)).map(|(id, _)| *id)
    }

    pub fn first_idle_ec2_job(&self) -> Option<JobId> {
        self.index.idle_ec2.first().copied()
    }

    /// When [`QueueEvent::TimePassed`] is next due.
    pub fn next_cool_down_end(&self) -> Option<i64> {
        self.index.cooling.first().map(|(until, _)| *until)
    }

    pub fn autocluster_count(&self) -> usize {
        self.index.autoclusters.len()
    }

    /// Whether [`QueueEvent::Regroup`] has work left. Until it is done, some jobs are grouped as they were before.
    pub fn is_regrouping(&self) -> bool {
        self.index.autoclusters.has_outdated()
    }

    /// What the submitter's idle jobs ask for, most urgent first.
    pub fn resource_requests<'a>(&'a self, submitter: &str) -> impl Iterator<Item = AutoclusterRequest> + use<'a> {
        let autoclusters = self.index.autoclusters.of_submitter(submitter).take_while(|_| self.starts_jobs);
        autoclusters.filter_map(|(autocluster, first)| Some(autocluster.request(first, self.job(first)?.ad.clone())))
    }

    /// The first idle job of the autocluster that this job is in, or was in when it was last idle.
    pub fn first_like(&self, id: JobId) -> Option<JobId> {
        self.index.autoclusters.get(self.job(id)?.autocluster)?.jobs.first().copied()
    }

    /// What the schedd's own pool makes of that autocluster, and all its jobs in order.
    pub fn jobs_like(&self, id: JobId) -> Option<(HomePoolVerdict, impl Iterator<Item = (JobId, &Ad)>)> {
        let autocluster = self.index.autoclusters.get(self.job(id)?.autocluster)?;
        Some((autocluster.home_pool, self.with_ads(autocluster.jobs.iter())))
    }

    pub fn home_pool_verdict(&self, id: JobId) -> Option<HomePoolVerdict> {
        Some(self.index.autoclusters.get(self.job(id)?.autocluster)?.home_pool)
    }

    fn with_ads<'a>(&'a self, ids: impl Iterator<Item = &'a JobId>) -> impl Iterator<Item = (JobId, &'a Ad)> {
        ids.filter_map(|id| Some((*id, &self.jobs.get(id)?.ad)))
    }
}
