//! Setting aside a worker that fails every job at once.
//!
//! A quick failure may as well be the job's own fault. So the record is kept for each submitter apart, and a worker is
//! blamed only while at least as many others do well with that submitter's jobs as there are suspects. Even
//! then only those jobs avoid it whose kind has been started on such another worker, so no job loses the only one that fits.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use eyrie_classad::{Ad, Name};
use eyrie_host::Instant;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::attr;

/// A failure later than this says little about the worker.
pub(crate) const QUICK: Duration = Duration::from_secs(30);
/// The most that a request names.
const MAX_LISTED: usize = 1000;
/// For one submitter. Past this, the kinds that have long had no start are forgotten.
const MAX_KINDS: usize = 1000;
const WORKERS_PER_KIND: usize = 8;

/// Stands for what a job asks of a slot: its `Requirements`, its requests, and what those refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct JobKind(u64);

impl JobKind {
    pub(crate) fn of(job: &Ad) -> Self {
        // These change when a job has run, which must not make a retry a job of a new kind.
        let is_history = |name: &Name| {
            [attr::DISK_USAGE, attr::IMAGE_SIZE, "MemoryUsage"].iter().any(|usage| name.is(usage))
                || name.as_str().starts_with("MachineAttr")
        };
        let roots = ["Requirements", "RequestCpus", "RequestMemory", attr::REQUEST_DISK, "RequestGPUs"];
        let mut pending = Vec::from_iter(roots.into_iter().filter_map(|name| job.attribute(name)));
        let mut followed = HashSet::default();
        let mut hasher = DefaultHasher::new();
        while let Some(attribute) = pending.pop() {
            (attribute.name(), attribute.text()).hash(&mut hasher);
            let names = attribute.own_references().iter().filter(|name| !is_history(name) && followed.insert(*name));
            pending.extend(names.filter_map(|name| job.get(name)));
        }
        Self(hasher.finish())
    }
}

#[derive(Default)]
pub(crate) struct Suspects(HashMap<String, Record>);

/// One submitter's workers, by `Machine`.
#[derive(Default)]
struct Record {
    /// How many claims it holds on each, and when it last had one.
    seen: HashMap<String, (usize, Instant)>,
    /// Those whose latest jobs failed quickly: how many in a row, and when the last did.
    failing: HashMap<String, (usize, Instant)>,
    /// Some of the workers on which each kind of job has been started, latest last, and when.
    fitting: HashMap<JobKind, Vec<(String, Instant)>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) failures: usize,
    pub(crate) lasts: Duration,
    pub(crate) now: Instant,
}

impl Suspects {
    /// A claim begins or ends.
    pub(crate) fn note_claim(&mut self, submitter: &str, worker: &str, begins: bool, now: Instant) {
        let (claims, last) = self.0.entry(submitter.into()).or_default().seen.entry(worker.into()).or_insert((0, now));
        (*claims, *last) = (if begins { *claims + 1 } else { claims.saturating_sub(1) }, now);
    }

    pub(crate) fn note_start(&mut self, submitter: &str, worker: &str, kind: JobKind, now: Instant) {
        let Some(Record { failing, fitting, .. }) = self.0.get_mut(submitter) else { return };
        let workers = fitting.entry(kind).or_default();
        workers.retain(|(known, _)| known != worker);
        if workers.len() == WORKERS_PER_KIND {
            // Failing workers start the most jobs, and must not crowd out the others.
            workers.remove(workers.iter().position(|(known, _)| failing.contains_key(known)).unwrap_or(0));
        }
        workers.push((worker.into(), now));
    }

    /// True if this failure sets the worker aside.
    pub(crate) fn note_run(&mut self, submitter: &str, worker: &str, failed_quickly: bool, terms: Terms) -> bool {
        let Some(record) = self.0.get_mut(submitter) else { return false };
        if !failed_quickly {
            record.failing.remove(worker);
            return false;
        }
        let was_aside = record.is_set_aside(worker, terms);
        let (streak, last) = record.failing.entry(worker.into()).or_insert((0, terms.now));
        (*streak, *last) = (*streak + 1, terms.now);
        !was_aside && record.is_set_aside(worker, terms)
    }

    /// The kinds of job that must keep off this worker.
    pub(crate) fn kinds_that_shun(&self, submitter: &str, worker: &str, terms: Terms) -> HashSet<JobKind> {
        if self.is_set_aside(submitter, worker, terms) {
            self.kinds_that_run_elsewhere(submitter)
        } else {
            HashSet::default()
        }
    }

    /// The kinds of job that are known to fit a worker that is not failing.
    pub(crate) fn kinds_that_run_elsewhere(&self, submitter: &str) -> HashSet<JobKind> {
        let Some(record) = self.0.get(submitter) else { return HashSet::default() };
        let is_sound = |(worker, _): &(String, Instant)| !record.failing.contains_key(worker);
        record.fitting.iter().filter(|(_, workers)| workers.iter().any(is_sound)).map(|(kind, _)| *kind).collect()
    }

    fn is_set_aside(&self, submitter: &str, worker: &str, terms: Terms) -> bool {
        self.0.get(submitter).is_some_and(|record| record.is_set_aside(worker, terms))
    }

    pub(crate) fn set_aside(&self, submitter: &str, terms: Terms) -> Vec<&str> {
        let Some(record) = self.0.get(submitter) else { return Vec::new() };
        let workers = record.failing.keys().filter(|worker| record.is_set_aside(worker, terms));
        let mut workers = Vec::from_iter(workers.take(MAX_LISTED).map(String::as_str));
        workers.sort_unstable();
        workers
    }

    /// Forgets the workers that have long had no claim.
    pub(crate) fn sweep(&mut self, terms: Terms) {
        self.0.retain(|_, Record { seen, failing, fitting }| {
            seen.retain(|_, (claims, last)| *claims > 0 || terms.now - *last < terms.lasts.saturating_mul(2));
            failing.retain(|worker, _| seen.contains_key(worker));
            let is_crowded = fitting.len() > MAX_KINDS;
            fitting.retain(|_, workers| {
                workers.retain(|(worker, last)| {
                    seen.contains_key(worker) && (!is_crowded || terms.now - *last < terms.lasts)
                });
                !workers.is_empty()
            });
            !seen.is_empty()
        });
    }
}

impl Record {
    fn is_set_aside(&self, worker: &str, terms: Terms) -> bool {
        let is_suspect =
            |(streak, last): &(usize, Instant)| *streak >= terms.failures && terms.now - *last < terms.lasts;
        terms.failures > 0
            && self.failing.get(worker).is_some_and(is_suspect)
            && self.seen.len() >= 2 * self.failing.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_is_blamed_only_while_others_do_well_and_only_for_that_submitter() {
        let mut suspects = Suspects::default();
        let now = Instant::now();
        let terms = Terms { failures: 3, lasts: Duration::from_secs(600), now };
        ["bad", "good"].iter().for_each(|worker| suspects.note_claim("alice", worker, true, now));
        assert_eq!([(); 4].map(|()| suspects.note_run("alice", "bad", true, terms)), [false, false, true, false]);
        assert_eq!((suspects.set_aside("alice", terms), suspects.set_aside("bob", terms)), (vec!["bad"], vec![]));

        let later = Terms { now: now + terms.lasts, ..terms };
        assert!(!suspects.is_set_aside("alice", "bad", later) && suspects.note_run("alice", "bad", true, later));

        suspects.note_run("alice", "good", true, later);
        assert!(!suspects.is_set_aside("alice", "bad", later), "the jobs fail everywhere");
        suspects.note_run("alice", "good", false, later);
        assert!(suspects.is_set_aside("alice", "bad", later));
        suspects.note_run("alice", "bad", false, later);
        assert!(!suspects.is_set_aside("alice", "bad", later));
    }

    #[test]
    fn a_job_avoids_a_worker_only_if_its_kind_has_been_started_on_a_sound_one() {
        let kind = |job| JobKind::of(&crate::queue::tests::ad(job));
        let anywhere = kind("Requirements = Gpus >= Wanted && Disk > DiskUsage; Wanted = 0; DiskUsage = 1");
        let picky = kind("Requirements = Gpus >= Wanted && Disk > DiskUsage; Wanted = 1; DiskUsage = 1");
        assert_eq!(anywhere, kind("Requirements = Gpus >= Wanted && Disk > DiskUsage; Wanted = 0; DiskUsage = 50"));

        let mut suspects = Suspects::default();
        let terms = Terms { failures: 1, lasts: Duration::from_secs(600), now: Instant::now() };
        for (worker, kind) in [("plain", anywhere), ("gpu", anywhere), ("gpu", picky)] {
            suspects.note_claim("alice", worker, true, terms.now);
            suspects.note_start("alice", worker, kind, terms.now);
        }
        suspects.note_run("alice", "gpu", true, terms);
        assert_eq!(Vec::from_iter(suspects.kinds_that_shun("alice", "gpu", terms)), [anywhere]);
        assert!(suspects.kinds_that_shun("alice", "plain", terms).is_empty());
    }
}
