//! Setting aside a worker that fails every job at once.
//!
//! A quick failure may as well be the job's own fault. So the record is kept for each submitter apart, and a worker is
//! blamed only while at least as many others do well with that submitter's jobs as there are suspects.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// A failure later than this says little about the worker.
pub(crate) const QUICK: Duration = Duration::from_secs(30);
/// The most that a request names.
const MAX_LISTED: usize = 1000;

#[derive(Default)]
pub(crate) struct Suspects(HashMap<String, Record>);

/// One submitter's workers, by `Machine`.
#[derive(Default)]
struct Record {
    /// How many claims it holds on each, and when it last had one.
    seen: HashMap<String, (usize, Instant)>,
    /// Those whose latest jobs failed quickly: how many in a row, and when the last did.
    failing: HashMap<String, (usize, Instant)>,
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

    pub(crate) fn is_set_aside(&self, submitter: &str, worker: &str, terms: Terms) -> bool {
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
        self.0.retain(|_, Record { seen, failing }| {
            seen.retain(|_, (claims, last)| *claims > 0 || terms.now - *last < terms.lasts.saturating_mul(2));
            failing.retain(|worker, _| seen.contains_key(worker));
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
        let (mut suspects, now) = (Suspects::default(), Instant::now());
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
}
