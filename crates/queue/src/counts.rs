//! How many jobs have each status: in all, for each user, and for each submitter.
//!
//! Only literal values are counted by, since an expression could give something else when the job is taken off again.

use std::hash::Hash;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
use eyrie_job::{JobStatus, RunsOn, attr, literal_string};

/// Jobs are counted under the statuses from 1 to 5.
const STATUSES: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub struct QueueCounts {
    accounting_domain: String,
    pub all: JobCounts,
    /// Only users who have jobs are listed.
    pub users: HashMap<String, JobCounts>,
    pub submitters: HashMap<String, JobCounts>,
    /// The jobs that run in other pools, by submitter and pool.
    pub flocked: HashMap<(String, String), JobCounts>,
}

/// A suspended job is counted as running too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobCounts {
    /// By where they run, and by status.
    jobs: [[i64; STATUSES]; 3],
    /// The `RequestCpus` of the jobs that run on slots, by status.
    cores: [i64; STATUSES],
    suspended: i64,
}

impl QueueCounts {
    pub(crate) fn new(accounting_domain: &str) -> Self {
        Self {
            accounting_domain: accounting_domain.into(),
            all: JobCounts::default(),
            users: HashMap::default(),
            submitters: HashMap::default(),
            flocked: HashMap::default(),
        }
    }

    /// The name under which the negotiator accounts for the job.
    pub fn submitter(&self, job: &Ad) -> String {
        match job.attribute(attr::ACCOUNTING_GROUP).and_then(literal_string).filter(|group| !group.is_empty()) {
            Some(group) => format!("{group}@{}", self.accounting_domain),
            None => job.string(attr::USER).unwrap_or_default().into(),
        }
    }

    pub fn of_user(&self, user: &str) -> JobCounts {
        self.users.get(user).copied().unwrap_or_default()
    }

    /// Adds the job if `change` is 1, and takes it off if that is -1.
    pub(crate) fn count(&mut self, job: &Ad, status: JobStatus, change: i64) {
        let count = |counts: &mut JobCounts| counts.count(job, status, change);
        count(&mut self.all);
        let submitter = self.submitter(job);
        if status.is_running()
            && let Some(pool) = job.attribute(attr::REMOTE_POOL).and_then(literal_string)
        {
            adjust(&mut self.flocked, (submitter.clone(), pool), count);
        }
        adjust(&mut self.users, job.string(attr::USER).unwrap_or_default().into(), count);
        adjust(&mut self.submitters, submitter, count);
    }
}

impl JobCounts {
    /// Counts a job under the status that its ad shows.
    pub fn add(&mut self, job: &Ad) {
        self.count(job, JobStatus::of(job).unwrap_or(JobStatus::Held), 1);
    }

    pub fn on_slots(&self, status: JobStatus) -> i64 {
        self.jobs[RunsOn::Slot as usize][column(status)]
    }

    /// The jobs of the scheduler universe.
    pub fn local(&self, status: JobStatus) -> i64 {
        self.jobs[RunsOn::Schedd as usize][column(status)]
    }

    /// The jobs of every other universe.
    pub fn remote(&self, status: JobStatus) -> i64 {
        self.on_slots(status) + self.jobs[RunsOn::Ec2 as usize][column(status)]
    }

    /// The cores that the jobs of [`Self::on_slots`] ask for.
    pub fn cores(&self, status: JobStatus) -> i64 {
        self.cores[column(status)]
    }

    pub fn suspended(&self) -> i64 {
        self.suspended
    }

    pub fn total(&self) -> i64 {
        self.jobs.as_flattened().iter().sum()
    }

    fn count(&mut self, job: &Ad, status: JobStatus, change: i64) {
        let runs_on = RunsOn::of(job);
        self.jobs[runs_on as usize][column(status)] += change;
        if status == JobStatus::Suspended {
            self.suspended += change;
        }
        if runs_on == RunsOn::Slot {
            self.cores[column(status)] += change * requested_cores(job);
        }
    }
}

/// Whether two versions of a job's ad are counted the same, given the same status.
pub(crate) fn count_alike(old: &Ad, new: &Ad) -> bool {
    let text = |job, name| Ad::attribute(job, name).map(|attribute| attribute.text());
    [attr::REQUEST_CPUS, attr::ACCOUNTING_GROUP, attr::REMOTE_POOL]
        .iter()
        .all(|name| text(old, name) == text(new, name))
}

fn adjust<K: Eq + Hash>(table: &mut HashMap<K, JobCounts>, key: K, count: impl Fn(&mut JobCounts)) {
    let mut counts = table.get(&key).copied().unwrap_or_default();
    count(&mut counts);
    if counts.total() == 0 {
        table.remove(&key);
    } else {
        table.insert(key, counts);
    }
}

fn column(status: JobStatus) -> usize {
    let counted_as = if status.is_running() { JobStatus::Running } else { status };
    counted_as as usize - 1
}

fn requested_cores(job: &Ad) -> i64 {
    job.attribute(attr::REQUEST_CPUS).and_then(|cpus| cpus.text().parse().ok()).unwrap_or(1).clamp(0, 1 << 20)
}
