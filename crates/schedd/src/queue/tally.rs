//! How many jobs are in each state: in all, for each user, and for each submitter.

use eyrie_classad::Ad;
use foldhash::HashMap;

use crate::job::{Status, runs_here};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Tally {
    /// By status, for jobs that run on workers and then for those that run here.
    jobs: [[i64; 6]; 2],
    /// By status, of the jobs that run on workers.
    cores: [i64; 6],
}

#[derive(Debug, PartialEq)]
pub(crate) struct Tallies {
    accounting_domain: String,
    pub(crate) all: Tally,
    pub(crate) users: HashMap<String, Tally>,
    pub(crate) submitters: HashMap<String, Tally>,
}

impl Tally {
    pub(crate) fn count(&mut self, job: &Ad, status: Status, by: i64) {
        let is_here = runs_here(job);
        self.jobs[usize::from(is_here)][status as usize] += by;
        self.cores[status as usize] += if is_here { 0 } else { by * cores(job) };
    }

    pub(crate) fn on_workers(&self, status: Status) -> i64 {
        self.jobs[0][status as usize]
    }

    pub(crate) fn here(&self, status: Status) -> i64 {
        self.jobs[1][status as usize]
    }

    pub(crate) fn cores(&self, status: Status) -> i64 {
        self.cores[status as usize]
    }

    pub(crate) fn total(&self) -> i64 {
        self.jobs.as_flattened().iter().sum()
    }
}

impl Tallies {
    pub(super) fn new(accounting_domain: &str) -> Self {
        let (all, users, submitters) = Default::default();
        Self { accounting_domain: accounting_domain.into(), all, users, submitters }
    }

    /// The name under which the negotiator accounts for the job.
    pub(crate) fn submitter(&self, job: &Ad) -> String {
        match job.string("AccountingGroup").filter(|group| !group.is_empty()) {
            Some(group) => format!("{group}@{}", self.accounting_domain),
            None => job.string("User").unwrap_or_default().into(),
        }
    }

    pub(crate) fn of_user(&self, user: &str) -> Tally {
        self.users.get(user).copied().unwrap_or_default()
    }

    pub(super) fn count(&mut self, job: &Ad, status: Status, by: i64) {
        let mut change = Tally::default();
        change.count(job, status, by);
        let add = |tally: &mut Tally| {
            let sums = tally.jobs.as_flattened_mut().iter_mut().chain(&mut tally.cores);
            sums.zip(change.jobs.as_flattened().iter().chain(&change.cores)).for_each(|(sum, more)| *sum += more);
        };
        add(&mut self.all);
        let (user, submitter) = (job.string("User").unwrap_or_default().into_owned(), self.submitter(job));
        for (tallies, name) in [(&mut self.users, user), (&mut self.submitters, submitter)] {
            let mut tally = tallies.get(&name).copied().unwrap_or_default();
            add(&mut tally);
            _ = if tally.total() == 0 { tallies.remove(&name) } else { tallies.insert(name, tally) };
        }
    }
}

/// Whether two versions of a job count the same, given the same status.
pub(super) fn count_alike(old: &Ad, new: &Ad) -> bool {
    cores(old) == cores(new) && old.string("AccountingGroup") == new.string("AccountingGroup")
}

/// Only a literal counts: an expression could give another number when the job is taken off again.
fn cores(job: &Ad) -> i64 {
    job.attribute("RequestCpus").and_then(|cpus| cpus.text().parse().ok()).unwrap_or(1).clamp(0, 1 << 20)
}
