//! When a job may take another pool's slot: once its own pool has passed it over, and then only if it must, or if it has
//! waited for as long as moving its files would take.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_config::{BadKnob, Config};
use eyrie_host::hash::HashMap;
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_transfer::RateLimitedLink;
use eyrie_wire::Address;
use foldhash::fast::FixedState;
use parking_lot::Mutex;

use crate::Schedd;
use crate::job::JobId;
use crate::queue::{Demand, Queue};

/// A stock negotiator does not always say no. One that asks again after so many seconds has passed the jobs over.
const FAIR_CHANCE: i64 = 5;
/// So many of an autocluster's first jobs stand for all of them.
const JUDGED: usize = 200;
const MAX_PROGRAMS: usize = 10_000;
const LONGEST_WAIT: f64 = 7.0 * 86_400.0;
const MIB: f64 = (1 << 20) as f64;

pub(crate) struct Preferences {
    /// How many times its transfers' duration a job waits.
    patience: f64,
    /// For each pool of `FLOCK_TO`, in bytes a second: the rate to assume, and the cap.
    rates: Vec<[Option<u64>; 2]>,
    pub(crate) rank: Option<Expr>,
    /// For how long offers are gathered before the best are taken.
    pub(super) window: Duration,
}

/// What the schedd's own pool makes of an autocluster.
#[derive(Clone, Copy, Default)]
pub(crate) struct Look {
    asked: Option<Mark>,
    /// The oldest request that may still be answered.
    open: Option<Mark>,
    passed_over: Option<Mark>,
    /// Whether any slot would run these jobs if it were empty, and when that was found.
    pub(super) fits: Option<(bool, i64)>,
}

/// The time of a request, and its last job. It stands for the jobs up to that one that were idle by then.
type Mark = (i64, JobId);

/// What has been learnt of other pools, and of jobs' sizes.
#[derive(Default)]
pub(crate) struct Atlas {
    routes: Mutex<HashMap<String, Arc<Route>>>,
    /// The bytes that a program last sent back, by a hash of its name and its owner's.
    outputs: Mutex<HashMap<u64, u64>>,
}

#[derive(Default)]
pub(crate) struct Route {
    pub(crate) link: RateLimitedLink,
    /// For each job that is on its way there and lacks its inputs, their bytes; and the sum.
    booked: Mutex<(HashMap<JobId, u64>, u128)>,
}

/// The way to one pool, as it is now.
pub(crate) struct Journey<'a> {
    atlas: &'a Atlas,
    route: Arc<Route>,
    rate: Option<f64>,
    patience: f64,
    /// The seconds of transfers that are ahead of the next job's.
    backlog: f64,
    /// After so many seconds without a word from its own pool, a job counts as passed over.
    silence: i64,
    is_home_away: bool,
    now: i64,
}

impl Preferences {
    pub(crate) fn read(config: &Config, pools: &[(String, Address)]) -> Result<Self, BadKnob> {
        let mut rates = vec![[None; 2]; pools.len()];
        for (at, knob) in ["EYRIE_FLOCK_LINK_RATE", "EYRIE_FLOCK_BANDWIDTH"].into_iter().enumerate() {
            let usual = config.bytes(knob)?;
            for (rates, (_, address)) in rates.iter_mut().zip(pools) {
                let host = address.host().replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
                rates[at] = config.bytes(&format!("{knob}_{host}"))?.or(usual).filter(|rate| *rate > 0);
            }
        }
        let patience = config.optional("EYRIE_FLOCK_PATIENCE")?.unwrap_or(1.0);
        if !(0.0..=1000.0).contains(&patience) {
            return Err(config.bad("EYRIE_FLOCK_PATIENCE", "expected a number from 0 to 1000"));
        }
        let window = config.optional("EYRIE_FLOCK_OFFER_WINDOW")?.unwrap_or(Duration::from_secs(5));
        if window > Duration::from_secs(60) {
            return Err(config.bad("EYRIE_FLOCK_OFFER_WINDOW", "a match does not last; give at most 60 seconds"));
        }
        Ok(Self { patience, rates, rank: config.optional("EYRIE_FLOCK_RANK")?, window })
    }
}

impl Look {
    /// Its own pool has been told of the jobs up to `last`.
    pub(crate) fn note_asked(&mut self, last: JobId, now: i64) {
        self.passed_over = self.passed_over.max(self.open.take_if(|(time, _)| now - *time >= FAIR_CHANCE));
        self.open.get_or_insert((now, last));
        self.asked = Some((now, last));
    }

    pub(crate) fn note_refused(&mut self) {
        self.passed_over = self.passed_over.max(self.asked);
    }
}

impl Route {
    /// The job has its inputs, or will not need them.
    pub(crate) fn settle(&self, id: JobId) {
        let (each, sum) = &mut *self.booked.lock();
        *sum -= u128::from(each.remove(&id).unwrap_or(0));
    }

    fn book(&self, id: JobId, bytes: u64) {
        let (each, sum) = &mut *self.booked.lock();
        *sum = *sum + u128::from(bytes) - u128::from(each.insert(id, bytes).unwrap_or(0));
    }
}

impl Atlas {
    pub(crate) fn route(&self, pool: &str) -> Option<Arc<Route>> {
        self.routes.lock().get(pool).cloned()
    }

    /// Keeps what it knows of the pools that are still listed.
    pub(crate) fn redraw(&self, pools: &[(String, Address)], preferences: &Preferences) {
        let mut routes = self.routes.lock();
        routes.retain(|known, _| pools.iter().any(|(name, _)| name == known));
        for ((name, _), [_, cap]) in pools.iter().zip(&preferences.rates) {
            routes.entry(name.clone()).or_default().link.set_cap(*cap);
        }
    }

    pub(crate) fn note_output(&self, job: &Ad, bytes: u64) {
        let mut outputs = self.outputs.lock();
        if outputs.len() >= MAX_PROGRAMS {
            outputs.clear();
        }
        outputs.insert(program(job), bytes);
    }

    /// Both ways, less the one MiB to which a small input is rounded up.
    fn bytes(&self, job: &Ad) -> f64 {
        let stated = |name| job.real(name).map(|size| size.clamp(0.0, 1e9) * MIB);
        let seen = || self.outputs.lock().get(&program(job)).map(|bytes| *bytes as f64);
        (stated(attr::TRANSFER_INPUT_SIZE_MB).unwrap_or(0.0) + stated("EyrieOutputMB").or_else(seen).unwrap_or(0.0)
            - MIB)
            .max(0.0)
    }
}

fn program(job: &Ad) -> u64 {
    FixedState::default().hash_one(["Owner", "Cmd"].map(|name| job.string(name)))
}

impl Schedd {
    /// `None` for a pool that is not in `FLOCK_TO`.
    pub(crate) fn journey(&self, pool: &str) -> Option<Journey<'_>> {
        let settings = self.settings();
        let route = self.atlas.route(pool)?;
        let now = now();
        let [assumed, cap] = settings.preferences.rates[settings.flock_to.iter().position(|(name, _)| name == pool)?];
        let rates = [route.link.rate().or(assumed.map(|rate| rate as f64)), cap.map(|rate| rate as f64)];
        let rate = rates.into_iter().flatten().reduce(f64::min);
        let backlog = rate.map_or(0.0, |rate| route.booked.lock().1 as f64 / rate);
        Some(Journey {
            atlas: &self.atlas,
            rate,
            patience: settings.preferences.patience,
            silence: settings.flocking.patience.as_secs().min(1 << 40) as i64,
            is_home_away: self.is_home_away(),
            backlog,
            route,
            now,
        })
    }

    pub(crate) fn is_home_away(&self) -> bool {
        self.daemon.unheard_for() >= Duration::from_secs(5)
    }

    /// The time until which an idle job takes only its own pool's slots, if that is still to come.
    pub(crate) fn waits_until(&self, id: JobId, job: &Ad) -> Option<i64> {
        let settings = self.settings();
        let look = *self.queue.lock().look(id)?;
        let journeys = settings.flock_to.iter().filter_map(|(pool, _)| self.journey(pool));
        journeys.map(|journey| journey.earliest(&look, job)).min().filter(|time| *time > now())
    }
}

impl Journey<'_> {
    /// How many of the autocluster's jobs may go now. Later calls count with their files.
    pub(crate) fn count(&mut self, queue: &Queue, demand: &Demand) -> usize {
        let Some((look, jobs)) = queue.alike(demand.first) else { return 0 };
        let mut going = 0;
        for (id, job) in jobs.take(JUDGED) {
            if self.admits(&look, id, job) {
                self.backlog += self.seconds(job);
                going += 1;
            }
        }
        if going == JUDGED { demand.count } else { going }
    }

    /// The first job like this one that may go now. Its inputs are then expected on the link.
    pub(crate) fn pick(&self, queue: &Queue, like: JobId) -> Option<JobId> {
        let (look, jobs) = queue.alike(like)?;
        let (id, job) = jobs.take(JUDGED).find(|(id, job)| self.admits(&look, *id, job))?;
        self.route.book(id, (job.real(attr::TRANSFER_INPUT_SIZE_MB).unwrap_or(0.0) * MIB - MIB) as u64);
        Some(id)
    }

    /// Whether the job would wait, if its own pool could run it.
    pub(super) fn is_costly(&self, job: &Ad) -> bool {
        self.patience * self.seconds(job) > 0.0
    }

    fn admits(&self, look: &Look, id: JobId, job: &Ad) -> bool {
        let is_passed_over = look.passed_over.is_some_and(|(time, last)| id <= last && idle_since(job) <= time)
            || self.now.saturating_sub(idle_since(job)) >= self.silence;
        self.is_home_away || is_passed_over && self.earliest(look, job) <= self.now
    }

    fn earliest(&self, look: &Look, job: &Ad) -> i64 {
        if self.is_home_away || matches!(look.fits, Some((false, _))) || !self.is_costly(job) {
            return 0;
        }
        let wait = (self.patience * (self.backlog + self.seconds(job))).min(LONGEST_WAIT);
        idle_since(job).saturating_add(wait.round() as i64)
    }

    fn seconds(&self, job: &Ad) -> f64 {
        self.rate.map_or(0.0, |rate| self.atlas.bytes(job) / rate)
    }
}

fn idle_since(job: &Ad) -> i64 {
    job.int("EnteredCurrentStatus").unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::{ad, queue_of};

    const FIRST: JobId = JobId { cluster: 1, proc: 0 };
    const SECOND: JobId = JobId { cluster: 2, proc: 0 };

    fn journey(atlas: &Atlas, now: i64) -> Journey<'_> {
        let route = Arc::default();
        let rate = Some(MIB);
        Journey { atlas, route, rate, patience: 1.0, backlog: 0.0, silence: 600, is_home_away: false, now }
    }

    #[test]
    fn a_job_goes_only_once_its_own_pool_has_refused_it_asked_twice_or_kept_silent() {
        let atlas = Atlas::default();
        let job = ad("EnteredCurrentStatus = 1000");
        let mut look = Look::default();
        let going = |look: &Look, now| [FIRST, SECOND].map(|id| journey(&atlas, now).admits(look, id, &job));
        look.note_asked(FIRST, 1000);
        assert_eq!([going(&look, 1599), going(&look, 1600)], [[false, false], [true, true]]);
        look.note_asked(SECOND, 1004);
        assert_eq!(going(&look, 1004), [false, false]);
        look.note_asked(SECOND, 1005);
        assert_eq!(going(&look, 1005), [true, false]);
        look.note_refused();
        assert_eq!(going(&look, 1005), [true, true]);
        assert!(
            !journey(&atlas, 1006).admits(&look, FIRST, &ad("EnteredCurrentStatus = 1006")),
            "it was held till now"
        );
    }

    #[test]
    fn it_waits_for_as_long_as_its_files_and_those_ahead_would_take_unless_it_must_go() {
        let atlas = Atlas::default();
        let look = Look::default();
        let job = ad(r#"EnteredCurrentStatus = 1000; TransferInputSizeMB = 31; Cmd = "sim""#);
        assert_eq!(journey(&atlas, 0).earliest(&look, &job), 1030);
        atlas.note_output(&job, 20 << 20);
        assert_eq!(journey(&atlas, 0).earliest(&look, &job), 1050);
        assert_eq!(journey(&atlas, 0).earliest(&look, &job.edit().set("EyrieOutputMB", 5).build()), 1035);
        assert_eq!(Journey { backlog: 10.0, patience: 2.0, ..journey(&atlas, 0) }.earliest(&look, &job), 1120);
        assert_eq!(journey(&atlas, 0).earliest(&Look { fits: Some((false, 0)), ..look }, &job), 0);
        assert_eq!(Journey { rate: None, ..journey(&atlas, 0) }.earliest(&look, &job), 0);
    }

    #[test]
    fn inputs_are_booked_once_for_each_job_until_it_settles() {
        let atlas = Atlas::default();
        let queue = queue_of(&[("TransferInputSizeMB = 11", 1)]);
        let journey = Journey { is_home_away: true, ..journey(&atlas, 0) };
        let booked = || journey.route.booked.lock().1 >> 20;
        journey.route.book(SECOND, 5 << 20);
        for _ in 0..2 {
            assert_eq!((journey.pick(&queue, FIRST), booked()), (Some(FIRST), 15));
        }
        for _ in 0..2 {
            journey.route.settle(FIRST);
            assert_eq!(booked(), 5);
        }
    }
}
