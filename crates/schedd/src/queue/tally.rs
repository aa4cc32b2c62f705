//! How many jobs are in each state: in all, for each user, and for each submitter.
//!
//! Only literals count: an expression could give something else when the job is taken off again.

use std::hash::Hash;

use eyrie_classad::Ad;
use eyrie_host::hash::HashMap;
use eyrie_job::attr;

use crate::job::{Place, Status, literal_string};

/// The `JobStatus` of a suspended job.
const SUSPENDED: &str = "7";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    /// By place and status.
    jobs: [[i64; 6]; 3],
    /// By status, of the jobs that run on workers.
    cores: [i64; 6],
    /// These count as running too.
    suspended: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tallies {
    accounting_domain: String,
    pub(crate) all: Tally,
    pub(crate) users: HashMap<String, Tally>,
    pub(crate) submitters: HashMap<String, Tally>,
    /// Of the jobs that run in other pools, by submitter and pool.
    pub(crate) away: HashMap<(String, String), Tally>,
}

impl Tally {
    pub(crate) fn count(&mut self, job: &Ad, status: Status, by: i64) {
        let place = Place::of(job);
        self.jobs[place as usize][status as usize] += by;
        self.suspended += if job.attribute(attr::JOB_STATUS).is_some_and(|it| it.text() == SUSPENDED) { by } else { 0 };
        self.cores[status as usize] += if place == Place::Workers { by * cores(job) } else { 0 };
    }

    pub(crate) fn on_workers(&self, status: Status) -> i64 {
        self.jobs[Place::Workers as usize][status as usize]
    }

    pub(crate) fn here(&self, status: Status) -> i64 {
        self.jobs[Place::Here as usize][status as usize]
    }

    pub(crate) fn away_from_here(&self, status: Status) -> i64 {
        self.on_workers(status) + self.jobs[Place::Cloud as usize][status as usize]
    }

    pub(crate) fn cores(&self, status: Status) -> i64 {
        self.cores[status as usize]
    }

    pub(crate) fn suspended(&self) -> i64 {
        self.suspended
    }

    pub(crate) fn total(&self) -> i64 {
        self.jobs.as_flattened().iter().sum()
    }
}

impl Tallies {
    pub(super) fn new(accounting_domain: &str) -> Self {
        let (all, users, submitters, away) = Default::default();
        Self { accounting_domain: accounting_domain.into(), all, users, submitters, away }
    }

    /// The name under which the negotiator accounts for the job.
    pub(crate) fn submitter(&self, job: &Ad) -> String {
        match job.attribute(attr::ACCOUNTING_GROUP).and_then(literal_string).filter(|group| !group.is_empty()) {
            Some(group) => format!("{group}@{}", self.accounting_domain),
            None => job.string(attr::USER).unwrap_or_default().into(),
        }
    }

    pub(crate) fn of_user(&self, user: &str) -> Tally {
        self.users.get(user).copied().unwrap_or_default()
    }

    pub(super) fn count(&mut self, job: &Ad, status: Status, by: i64) {
        self.all.count(job, status, by);
        let count = |tally: &mut Tally| tally.count(job, status, by);
        let submitter = self.submitter(job);
        if let Some(pool) = job.attribute("RemotePool").filter(|_| status == Status::Running).and_then(literal_string) {
            adjust(&mut self.away, (submitter.clone(), pool), count);
        }
        adjust(&mut self.users, job.string(attr::USER).unwrap_or_default().into(), count);
        adjust(&mut self.submitters, submitter, count);
    }
}

fn adjust<K: Eq + Hash>(tallies: &mut HashMap<K, Tally>, key: K, count: impl Fn(&mut Tally)) {
    let mut tally = tallies.get(&key).copied().unwrap_or_default();
    count(&mut tally);
    _ = if tally.total() == 0 { tallies.remove(&key) } else { tallies.insert(key, tally) };
}

/// Whether two versions of a job count the same, given the same status.
pub(super) fn count_alike(old: &Ad, new: &Ad) -> bool {
    let is_same = |name| old.attribute(name).map(|it| it.text()) == new.attribute(name).map(|it| it.text());
    [attr::JOB_STATUS, "RequestCpus", attr::ACCOUNTING_GROUP, "RemotePool"].into_iter().all(is_same)
}

fn cores(job: &Ad) -> i64 {
    job.attribute("RequestCpus").and_then(|cpus| cpus.text().parse().ok()).unwrap_or(1).clamp(0, 1 << 20)
}
