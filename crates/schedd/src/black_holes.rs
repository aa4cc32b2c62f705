//! Finds black holes, which are workers that fail every job at once, and sets them aside.
//!
//! A quick failure may as well be the job's own fault. So each submitter has its own history of workers, and a worker is
//! blamed only while at least half of that submitter's workers do well. Even then a job avoids it only if a job of the
//! same kind has been started on a worker that does well, so no job loses the only worker that fits it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Name, Value};
use eyrie_host::Instant;
use eyrie_host::hash::{HashMap, HashSet};
use eyrie_job::attr;
use parking_lot::Mutex;
use tracing::warn;

use crate::settings::SharedSettings;

/// A job that fails later than this after its start says little about its worker.
pub(crate) const QUICK_FAILURE: Duration = Duration::from_secs(30);
const FORGET_INTERVAL: Duration = Duration::from_secs(60);
/// The most machines that a request to the negotiator excludes.
const MAX_EXCLUDED: usize = 1000;
/// When a submitter has more kinds of job than this, those that have long had no start are forgotten.
const MAX_KINDS: usize = 1000;
const WORKERS_PER_KIND: usize = 8;

/// How each submitter's jobs have fared on each worker. A worker is named by its `Machine`.
pub(crate) struct BlackHoles {
    settings: SharedSettings,
    by_submitter: Mutex<HashMap<String, WorkerHistory>>,
}

/// What one run shows of its worker.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WorkerHealth {
    Sound,
    FailedQuickly,
}

/// The machines that a submitter's requests to the negotiator exclude.
pub(crate) struct ExcludedMachines {
    /// Their names, as a ClassAd list.
    list: String,
    kinds: HashSet<JobKind>,
}

/// A hash of what a job asks of a slot: its `Requirements`, its requests, and the attributes that those refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct JobKind(u64);

impl BlackHoles {
    pub(crate) fn new(settings: &SharedSettings) -> Arc<Self> {
        Arc::new(Self { settings: settings.clone(), by_submitter: Mutex::default() })
    }

    pub(crate) fn note_claimed(&self, submitter: &str, worker: &str) {
        self.by_submitter.lock().entry(submitter.into()).or_default().note_claimed(worker, Instant::now());
    }

    pub(crate) fn note_released(&self, submitter: &str, worker: &str) {
        if let Some(history) = self.by_submitter.lock().get_mut(submitter) {
            history.note_released(worker, Instant::now());
        }
    }

    pub(crate) fn note_start(&self, submitter: &str, worker: &str, kind: JobKind) {
        if let Some(history) = self.by_submitter.lock().get_mut(submitter) {
            history.note_start(worker, kind, Instant::now());
        }
    }

    pub(crate) fn note_end(&self, submitter: &str, worker: &str, kind: JobKind, health: WorkerHealth) {
        let rule = self.rule();
        let mut by_submitter = self.by_submitter.lock();
        let Some(history) = by_submitter.get_mut(submitter) else { return };
        if history.note_end(worker, health, rule) && history.kinds_with_a_sound_worker().contains(&kind) {
            let seconds = rule.duration.as_secs();
            warn!(
                "{worker:?} is set aside for {seconds} s: it fails the jobs of {submitter} at once, and others do not"
            );
        }
    }

    /// The kinds of the submitter's jobs that must not start on this worker.
    pub(crate) fn kinds_that_avoid(&self, submitter: &str, worker: &str) -> HashSet<JobKind> {
        let rule = self.rule();
        self.by_submitter
            .lock()
            .get(submitter)
            .map(|history| history.kinds_that_avoid(worker, rule))
            .unwrap_or_default()
    }

    /// `None` if no worker is set aside for the submitter.
    pub(crate) fn excluded_machines(&self, submitter: &str) -> Option<ExcludedMachines> {
        let rule = self.rule();
        let by_submitter = self.by_submitter.lock();
        let history = by_submitter.get(submitter)?;
        let workers = history.set_aside(rule);
        if workers.is_empty() {
            return None;
        }
        let list = Value::from_iter(workers.into_iter().map(Value::from)).to_string();
        Some(ExcludedMachines { list, kinds: history.kinds_with_a_sound_worker() })
    }

    /// Forgets the workers that have long had no claim, and then the submitters that have no worker left.
    pub(crate) async fn keep_forgetting(self: Arc<Self>) {
        loop {
            tokio::time::sleep(FORGET_INTERVAL).await;
            let rule = self.rule();
            self.by_submitter.lock().retain(|_, history| {
                history.forget_old_workers(rule);
                !history.claimed.is_empty()
            });
        }
    }

    fn rule(&self) -> SetAsideRule {
        let settings = self.settings.get();
        SetAsideRule { failures: settings.set_aside_after, duration: settings.set_aside_for, now: Instant::now() }
    }
}

impl ExcludedMachines {
    /// The ClassAd list of the machines, if this job must avoid them.
    pub(crate) fn for_job(&self, job: &Ad) -> Option<&str> {
        self.kinds.contains(&JobKind::of(job)).then_some(&self.list)
    }
}

impl JobKind {
    pub(crate) fn of(job: &Ad) -> Self {
        // These change when a job has run, which must not make a retry a job of a new kind.
        let is_left_by_a_run = |name: &Name| {
            [attr::DISK_USAGE, attr::IMAGE_SIZE, attr::MEMORY_USAGE].iter().any(|usage| name.is(usage))
                || name.as_str().starts_with("MachineAttr")
        };
        let roots =
            [attr::REQUIREMENTS, attr::REQUEST_CPUS, attr::REQUEST_MEMORY, attr::REQUEST_DISK, attr::REQUEST_GPUS];
        let mut pending = Vec::from_iter(roots.into_iter().filter_map(|name| job.attribute(name)));
        let mut followed = HashSet::default();
        let mut hasher = DefaultHasher::new();
        while let Some(attribute) = pending.pop() {
            (attribute.name(), attribute.text()).hash(&mut hasher);
            for name in attribute.own_references() {
                if !is_left_by_a_run(name) && followed.insert(name) {
                    pending.extend(job.get(name));
                }
            }
        }
        Self(hasher.finish())
    }
}

/// `EYRIE_SET_ASIDE_AFTER` and `EYRIE_SET_ASIDE_FOR`, and the time at which they are applied.
#[derive(Clone, Copy)]
struct SetAsideRule {
    /// So many quick failures in a row set a worker aside; 0 means never.
    failures: usize,
    duration: Duration,
    now: Instant,
}

/// One submitter's workers.
#[derive(Default)]
struct WorkerHistory {
    claimed: HashMap<String, WorkerClaims>,
    /// The workers whose latest job failed quickly.
    failing: HashMap<String, FailureStreak>,
    /// Some of the workers on which each kind of job has been started, latest last.
    starts: HashMap<JobKind, Vec<StartOnWorker>>,
}

struct WorkerClaims {
    count: usize,
    changed: Instant,
}

struct FailureStreak {
    length: usize,
    latest: Instant,
}

struct StartOnWorker {
    worker: String,
    time: Instant,
}

impl WorkerHistory {
    fn note_claimed(&mut self, worker: &str, now: Instant) {
        let claims = self.claimed.entry(worker.into()).or_insert(WorkerClaims { count: 0, changed: now });
        *claims = WorkerClaims { count: claims.count + 1, changed: now };
    }

    fn note_released(&mut self, worker: &str, now: Instant) {
        if let Some(claims) = self.claimed.get_mut(worker) {
            *claims = WorkerClaims { count: claims.count.saturating_sub(1), changed: now };
        }
    }

    fn note_start(&mut self, worker: &str, kind: JobKind, now: Instant) {
        let starts = self.starts.entry(kind).or_default();
        starts.retain(|start| start.worker != worker);
        if starts.len() == WORKERS_PER_KIND {
            // Failing workers start the most jobs, and must not crowd out the others.
            starts.remove(starts.iter().position(|start| self.failing.contains_key(&start.worker)).unwrap_or(0));
        }
        starts.push(StartOnWorker { worker: worker.into(), time: now });
    }

    /// True if this run is the one that sets the worker aside.
    fn note_end(&mut self, worker: &str, health: WorkerHealth, rule: SetAsideRule) -> bool {
        if health == WorkerHealth::Sound {
            self.failing.remove(worker);
            return false;
        }
        let was_set_aside = self.is_set_aside(worker, rule);
        let streak = self.failing.entry(worker.into()).or_insert(FailureStreak { length: 0, latest: rule.now });
        *streak = FailureStreak { length: streak.length + 1, latest: rule.now };
        !was_set_aside && self.is_set_aside(worker, rule)
    }

    fn is_set_aside(&self, worker: &str, rule: SetAsideRule) -> bool {
        let Some(streak) = self.failing.get(worker) else { return false };
        let do_others_do_well = self.claimed.len() >= 2 * self.failing.len();
        (1..=streak.length).contains(&rule.failures) && rule.now - streak.latest < rule.duration && do_others_do_well
    }

    fn set_aside(&self, rule: SetAsideRule) -> Vec<&str> {
        let workers = self.failing.keys().filter(|worker| self.is_set_aside(worker, rule));
        let mut workers = Vec::from_iter(workers.take(MAX_EXCLUDED).map(String::as_str));
        workers.sort_unstable();
        workers
    }

    fn kinds_that_avoid(&self, worker: &str, rule: SetAsideRule) -> HashSet<JobKind> {
        if self.is_set_aside(worker, rule) { self.kinds_with_a_sound_worker() } else { HashSet::default() }
    }

    /// The kinds of job that are known to fit a worker that is not failing.
    fn kinds_with_a_sound_worker(&self) -> HashSet<JobKind> {
        let is_sound = |start: &StartOnWorker| !self.failing.contains_key(&start.worker);
        self.starts.iter().filter(|(_, starts)| starts.iter().any(is_sound)).map(|(kind, _)| *kind).collect()
    }

    fn forget_old_workers(&mut self, rule: SetAsideRule) {
        let Self { claimed, failing, starts } = self;
        claimed.retain(|_, claims| claims.count > 0 || rule.now - claims.changed < rule.duration.saturating_mul(2));
        failing.retain(|worker, _| claimed.contains_key(worker));
        let is_crowded = starts.len() > MAX_KINDS;
        let is_kept = |start: &StartOnWorker| {
            claimed.contains_key(&start.worker) && (!is_crowded || rule.now - start.time < rule.duration)
        };
        starts.retain(|_, of_kind| {
            of_kind.retain(is_kept);
            !of_kind.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::WorkerHealth::{FailedQuickly, Sound};
    use super::*;

    #[test]
    fn a_worker_is_blamed_only_while_others_do_well() {
        let mut history = WorkerHistory::default();
        let rule = SetAsideRule { failures: 3, duration: Duration::from_secs(600), now: Instant::now() };
        for worker in ["bad", "good"] {
            history.note_claimed(worker, rule.now);
        }
        assert_eq!([FailedQuickly; 4].map(|health| history.note_end("bad", health, rule)), [false, false, true, false]);
        assert_eq!(history.set_aside(rule), ["bad"]);
        assert!(history.set_aside(SetAsideRule { failures: 0, ..rule }).is_empty());

        let later = SetAsideRule { now: rule.now + rule.duration, ..rule };
        assert!(!history.is_set_aside("bad", later));
        assert!(history.note_end("bad", FailedQuickly, later), "one more failure is enough");

        history.note_end("good", FailedQuickly, later);
        assert!(!history.is_set_aside("bad", later), "the jobs fail everywhere");
        history.note_end("good", Sound, later);
        assert!(history.is_set_aside("bad", later));
        history.note_end("bad", Sound, later);
        assert!(!history.is_set_aside("bad", later));
    }

    #[test]
    fn a_job_avoids_a_worker_only_if_its_kind_has_been_started_on_a_sound_one() {
        let kind = |job| JobKind::of(&crate::queue::tests::ad(job));
        let anywhere = kind("Requirements = Gpus >= Wanted && Disk > DiskUsage; Wanted = 0; DiskUsage = 1");
        let picky = kind("Requirements = Gpus >= Wanted && Disk > DiskUsage; Wanted = 1; DiskUsage = 1");
        assert_eq!(anywhere, kind("Requirements = Gpus >= Wanted && Disk > DiskUsage; Wanted = 0; DiskUsage = 50"));

        let mut history = WorkerHistory::default();
        let rule = SetAsideRule { failures: 1, duration: Duration::from_secs(600), now: Instant::now() };
        for (worker, kind) in [("plain", anywhere), ("gpu", anywhere), ("gpu", picky)] {
            history.note_claimed(worker, rule.now);
            history.note_start(worker, kind, rule.now);
        }
        history.note_end("gpu", FailedQuickly, rule);
        assert_eq!(Vec::from_iter(history.kinds_that_avoid("gpu", rule)), [anywhere]);
        assert!(history.kinds_that_avoid("plain", rule).is_empty());
    }
}
