//! Flocking: running jobs on other pools' slots.
//!
//! `levels` says which pools a submitter asks, as in HTCondor. Eyrie adds a rule for which of its jobs may then go, so
//! that jobs with large files prefer their own pool: that is `route`, which draws on `stats` and `survey`.

mod levels;
mod route;
mod stats;
mod survey;

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::Daemon;
use eyrie_host::hash::HashMap;
use eyrie_host::{Instant, now};
use eyrie_job::{JobId, JobStatus, attr};
use eyrie_queue::{AutoclusterRequest, QueueCounts};
use levels::FlockLevels;
pub(crate) use levels::RoundResult;
use parking_lot::Mutex;
pub(crate) use route::FlockRoute;
pub(crate) use stats::FlockLink;
use stats::FlockStats;

use crate::blocking::off_thread;
use crate::queue::QueueHandle;
use crate::settings::SharedSettings;

/// The schedd's own pool counts as out of reach when its collector has taken no ad for this long.
const HOME_UNREACHABLE_AFTER: Duration = Duration::from_secs(5);
const MIN_WATCH_INTERVAL: Duration = Duration::from_millis(500);
const MAX_WATCH_INTERVAL: Duration = Duration::from_secs(10);
/// The most autoclusters of one submitter that are watched. The rest wait for the other pools' negotiation cycles.
const MAX_WATCHED: usize = 2000;
const MAX_SURVEYED: usize = 200;
const SURVEY_LIFETIME_SECONDS: i64 = 60;

pub(crate) struct Flocking {
    daemon: Arc<Daemon>,
    settings: SharedSettings,
    queue: QueueHandle,
    levels: Mutex<FlockLevels>,
    stats: FlockStats,
    ready_jobs: Mutex<ReadyJobCounts>,
}

/// By submitter: how many of its idle jobs may go to each pool of `FLOCK_TO` now.
type ReadyJobCounts = HashMap<String, Vec<usize>>;

/// What one look at the idle jobs has found.
#[derive(Default)]
struct IdleJobReview {
    ready_jobs: ReadyJobCounts,
    /// The autoclusters whose wait depends on whether the schedd's own pool could run them, where that is not known.
    to_survey: Vec<AutoclusterRequest>,
}

impl Flocking {
    pub(crate) fn new(daemon: &Arc<Daemon>, settings: &SharedSettings, queue: &QueueHandle) -> Arc<Self> {
        Arc::new(Self {
            daemon: daemon.clone(),
            settings: settings.clone(),
            queue: queue.clone(),
            levels: Mutex::default(),
            stats: FlockStats::default(),
            ready_jobs: Mutex::default(),
        })
    }

    pub(crate) fn apply_settings(&self) {
        self.stats.set_pools(&self.settings.get().flock.pools);
    }

    /// How many pools of `FLOCK_TO` the submitter asks for slots.
    pub(crate) fn level(&self, submitter: &str) -> usize {
        let rules = self.settings.get().flock.levels;
        self.levels.lock().level(submitter, rules)
    }

    /// Takes in a round of negotiation with the pool of `pool_level`, after which the submitter may ask further pools.
    pub(crate) fn note_round(&self, submitter: &str, pool_level: usize, result: RoundResult) {
        let rules = self.settings.get().flock.levels;
        if self.levels.lock().note_round(submitter, pool_level, result, rules, Instant::now()) {
            self.queue.signals().reschedule.notify_one();
            self.queue.signals().advertise.notify_one();
        }
    }

    /// Raises the levels of the submitters whom their pools ignore. `is_unreachable` is given another pool's level.
    pub(crate) fn update_levels(&self, counts: &QueueCounts, is_unreachable: impl Fn(usize) -> bool) {
        let rules = self.settings.get().flock.levels;
        let with_idle_jobs = counts.submitters.iter().filter(|(_, jobs)| jobs.on_slots(JobStatus::Idle) > 0);
        let is_unreachable = |level| if level == 0 { self.is_home_unreachable() } else { is_unreachable(level) };
        if self.levels.lock().update(with_idle_jobs.map(|(name, _)| name), is_unreachable, rules, Instant::now()) {
            self.queue.signals().reschedule.notify_one();
        }
    }

    /// `None` for a pool that is not in `FLOCK_TO`.
    pub(crate) fn route_to(&self, pool: &str) -> Option<FlockRoute<'_>> {
        let settings = self.settings.get();
        let link = self.stats.link(pool)?;
        let pool = settings.flock.pools.iter().find(|listed| listed.name == pool)?;
        let uncapped = link.limiter.rate().or(pool.assumed_rate.map(|rate| rate as f64));
        let rate = uncapped.into_iter().chain(pool.max_rate.map(|rate| rate as f64)).reduce(f64::min);
        Some(FlockRoute {
            stats: &self.stats,
            rate,
            wait_factor: settings.flock.wait_factor,
            backlog_seconds: rate.map_or(0.0, |rate| link.expected_bytes() as f64 / rate),
            max_silence_seconds: settings.flock.levels.silence_timeout.as_secs().try_into().unwrap_or(i64::MAX),
            is_home_unreachable: self.is_home_unreachable(),
            link,
            now: now(),
        })
    }

    /// The link to the `RemotePool` of a slot or a running job. `None` in the schedd's own pool.
    pub(crate) fn link_to_pool_of(&self, ad: &Ad) -> Option<Arc<FlockLink>> {
        self.stats.link(&ad.string(attr::REMOTE_POOL)?)
    }

    /// Later jobs of the same owner and program are expected to send back as much.
    pub(crate) fn note_output_size(&self, job: &Ad, bytes: u64) {
        self.stats.note_output_size(job, bytes);
    }

    /// The time until which an idle job takes only its own pool's slots, if that is still to come.
    pub(crate) fn waits_until(&self, id: JobId, job: &Ad) -> Option<i64> {
        let verdict = self.queue.read(|queue| queue.home_pool_verdict(id))?;
        let earliest = self.all_routes().iter().map(|route| route.earliest_time(&verdict, job)).min()?;
        (earliest > now()).then_some(earliest)
    }

    /// How many of the submitter's idle jobs may go to the pool of `pool_level`, as of the latest look.
    pub(crate) fn ready_jobs(&self, submitter: &str, pool_level: usize) -> usize {
        let count = || self.ready_jobs.lock().get(submitter)?.get(pool_level.checked_sub(1)?).copied();
        count().unwrap_or(0)
    }

    /// A job becomes free to leave with time alone, so this task looks for such jobs and has the other pools told.
    pub(crate) async fn watch_idle_jobs(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let has_idle_jobs = || self.queue.read(|queue| queue.counts().all.on_slots(JobStatus::Idle) > 0);
            if !self.settings.get().flock.pools.is_empty() && has_idle_jobs() {
                let flocking = self.clone();
                let review = off_thread(move || flocking.review_idle_jobs()).await;
                self.publish_ready_jobs(review.ready_jobs);
                if !review.to_survey.is_empty() {
                    survey::survey_home_pool(&self.daemon, self.queue.clone(), review.to_survey).await;
                }
            }
            // With a large queue this spends about a tenth of its time looking.
            tokio::time::sleep((began.elapsed() * 10).clamp(MIN_WATCH_INTERVAL, MAX_WATCH_INTERVAL)).await;
        }
    }

    fn review_idle_jobs(&self) -> IdleJobReview {
        let mut review = IdleJobReview::default();
        for submitter in self.queue.read(|queue| Vec::from_iter(queue.counts().submitters.keys().cloned())) {
            let requests =
                self.queue.read(|queue| Vec::from_iter(queue.resource_requests(&submitter).take(MAX_WATCHED)));
            let mut routes = self.all_routes();
            let mut ready = vec![0; routes.len()];
            for request in requests {
                let verdict = self.queue.read(|queue| {
                    for (count, route) in ready.iter_mut().zip(&mut routes) {
                        *count += route.count_ready_jobs(queue, &request);
                    }
                    queue.home_pool_verdict(request.first)
                });
                let Some(verdict) = verdict else { continue };
                if verdict.survey.is_none_or(|survey| now() - survey.time > SURVEY_LIFETIME_SECONDS)
                    && review.to_survey.len() < MAX_SURVEYED
                    && routes.iter().any(|route| route.is_costly(&request.job))
                {
                    review.to_survey.push(request);
                }
            }
            review.ready_jobs.insert(submitter, ready);
        }
        review
    }

    fn publish_ready_jobs(&self, ready_jobs: ReadyJobCounts) {
        let has_grown = ready_jobs.iter().any(|(submitter, counts)| {
            (1..).zip(counts).any(|(pool_level, count)| *count > self.ready_jobs(submitter, pool_level))
        });
        *self.ready_jobs.lock() = ready_jobs;
        if has_grown {
            self.queue.signals().reschedule.notify_one();
        }
        self.queue.signals().advertise.notify_one();
    }

    fn all_routes(&self) -> Vec<FlockRoute<'_>> {
        self.settings.get().flock.pools.iter().filter_map(|pool| self.route_to(&pool.name)).collect()
    }

    fn is_home_unreachable(&self) -> bool {
        self.daemon.updates_failing_for() >= HOME_UNREACHABLE_AFTER
    }
}
