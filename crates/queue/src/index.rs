//! The lists and the counts that follow from the jobs' states, kept up so that nobody has to look at every job.

use std::collections::BTreeSet;

use eyrie_classad::Ad;
use eyrie_job::{JobId, JobStatus, RunsOn};

use crate::autocluster::Autoclusters;
use crate::counts::{QueueCounts, count_alike};
use crate::effect::Effect;
use crate::job::QueuedJob;
use crate::state::JobState;

pub(crate) struct JobIndex {
    pub(crate) counts: QueueCounts,
    /// The idle jobs that want slots.
    pub(crate) autoclusters: Autoclusters,
    /// The idle jobs of the scheduler universe.
    pub(crate) idle_local: BTreeSet<JobId>,
    pub(crate) idle_ec2: BTreeSet<JobId>,
    /// The jobs that are cooling down, by when that ends.
    pub(crate) cooling: BTreeSet<(i64, JobId)>,
    /// How many jobs have a claim on a slot, or wait for one.
    pub(crate) claimed: usize,
    /// How many jobs are on their way to the history.
    pub(crate) leaving: usize,
}

/// A job as the index had it before an event.
pub(crate) struct IndexedJob {
    ad: Ad,
    status: JobStatus,
    listing: JobListing,
}

/// Which list or count a job is in, apart from the counts by status.
#[derive(Clone, Copy, PartialEq)]
enum JobListing {
    Idle,
    CoolingDown { until: i64 },
    WithShadow,
    Leaving,
    Unlisted,
}

impl JobIndex {
    pub(crate) fn new(accounting_domain: &str) -> Self {
        Self {
            counts: QueueCounts::new(accounting_domain),
            autoclusters: Autoclusters::default(),
            idle_local: BTreeSet::new(),
            idle_ec2: BTreeSet::new(),
            cooling: BTreeSet::new(),
            claimed: 0,
            leaving: 0,
        }
    }

    pub(crate) fn insert(&mut self, id: JobId, job: &mut QueuedJob, cluster: &Ad, effects: &mut Vec<Effect>) {
        self.counts.count(&job.ad, job.status(), 1);
        self.list(id, job, cluster, effects);
        announce(job, effects);
    }

    pub(crate) fn remove(&mut self, id: JobId, job: &QueuedJob, effects: &mut Vec<Effect>) {
        self.counts.count(&job.ad, job.status(), -1);
        self.unlist(id, job, JobListing::of(job));
        effects.push(Effect::Advertise);
    }

    /// Follows an event that may have changed the job's ad or its state.
    pub(crate) fn update(
        &mut self,
        id: JobId,
        before: IndexedJob,
        job: &mut QueuedJob,
        cluster: &Ad,
        effects: &mut Vec<Effect>,
    ) {
        let listing = JobListing::of(job);
        let has_new_ad = !job.ad.is(&before.ad);
        let has_new_status = job.status() != before.status;
        if has_new_status || has_new_ad && !count_alike(&before.ad, &job.ad) {
            // Adding comes first, so that a submitter's only job does not take its counts along.
            self.counts.count(&job.ad, job.status(), 1);
            self.counts.count(&before.ad, before.status, -1);
            effects.push(Effect::Advertise);
        }
        let old_autocluster = job.autocluster;
        if listing != before.listing || has_new_ad && listing == JobListing::Idle {
            self.unlist(id, job, before.listing);
            self.list(id, job, cluster, effects);
            // Pruning comes last, so that a job that stays in its autocluster keeps its `AutoClusterId`.
            self.autoclusters.prune(old_autocluster);
        }
        let has_moved = listing != before.listing && listing != JobListing::WithShadow;
        if has_new_status || has_moved || job.autocluster != old_autocluster {
            announce(job, effects);
        }
    }

    fn list(&mut self, id: JobId, job: &mut QueuedJob, cluster: &Ad, effects: &mut Vec<Effect>) {
        match (JobListing::of(job), job.runs_on) {
            (JobListing::Idle, RunsOn::Slot) => {
                job.autocluster = self.autoclusters.insert(id, &job.ad, cluster, &self.counts);
            }
            (JobListing::Idle, RunsOn::Schedd) => {
                self.idle_local.insert(id);
            }
            (JobListing::Idle, RunsOn::Ec2) => {
                self.idle_ec2.insert(id);
            }
            (JobListing::CoolingDown { until }, _) => {
                self.cooling.insert((until, id));
                effects.push(Effect::SetTimer);
            }
            (JobListing::WithShadow, RunsOn::Slot) => self.claimed += 1,
            (JobListing::Leaving, _) => self.leaving += 1,
            (JobListing::WithShadow | JobListing::Unlisted, _) => {}
        }
    }

    fn unlist(&mut self, id: JobId, job: &QueuedJob, listing: JobListing) {
        match (listing, job.runs_on) {
            (JobListing::Idle, RunsOn::Slot) => self.autoclusters.remove(id, job.autocluster),
            (JobListing::Idle, RunsOn::Schedd) => {
                self.idle_local.remove(&id);
            }
            (JobListing::Idle, RunsOn::Ec2) => {
                self.idle_ec2.remove(&id);
            }
            (JobListing::CoolingDown { until }, _) => {
                self.cooling.remove(&(until, id));
            }
            (JobListing::WithShadow, RunsOn::Slot) => self.claimed -= 1,
            (JobListing::Leaving, _) => self.leaving -= 1,
            (JobListing::WithShadow | JobListing::Unlisted, _) => {}
        }
    }
}

impl IndexedJob {
    pub(crate) fn of(job: &QueuedJob) -> Self {
        Self { ad: job.ad.clone(), status: job.status(), listing: JobListing::of(job) }
    }
}

impl JobListing {
    fn of(job: &QueuedJob) -> Self {
        match job.state {
            JobState::Idle => Self::Idle,
            JobState::CoolingDown { until } => Self::CoolingDown { until },
            JobState::Starting(_) | JobState::Running(_) | JobState::Suspended(_) | JobState::Stopping(..) => {
                Self::WithShadow
            }
            JobState::Held | JobState::Finished(_) => Self::Unlisted,
            JobState::Leaving(_) => Self::Leaving,
        }
    }
}

/// Wakes whoever starts jobs of this one's kind.
fn announce(job: &QueuedJob, effects: &mut Vec<Effect>) {
    effects.push(Effect::Advertise);
    match (job.runs_on, &job.state) {
        (RunsOn::Slot, JobState::Idle) => effects.push(Effect::FindSlot),
        (RunsOn::Slot, _) => {}
        (RunsOn::Schedd, _) => effects.push(Effect::CheckLocalJobs),
        (RunsOn::Ec2, _) => effects.push(Effect::CheckEc2Jobs),
    }
}
