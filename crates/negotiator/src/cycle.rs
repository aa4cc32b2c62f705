//! When things happen: a full cycle every interval, and in between a round for whatever has changed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashSet;
use eyrie_matchmaker::RoundExtent;
use eyrie_store::{AdKind, AdStore};
use tokio::time::sleep_until;

use crate::conversation::{Ration, Verdict};
use crate::market::Market;
use crate::pool::Pool;
use crate::roster::{Freshness, Queue, Schedd};
use crate::schedds::{Line, Schedds};
use crate::statistics::{Statistics, Stopwatch};
use crate::{Negotiator, inform};

/// How often the collector's ads are looked at. Slots are looked at only once in `LULL` while nobody waits.
const TICK: Duration = Duration::from_millis(100);
const LULL: Duration = Duration::from_secs(1);
/// How long one schedd may keep the others waiting, with matching on change and without. After that its share is kept.
const GRACE: Duration = Duration::from_millis(400);
const PATIENCE: Duration = Duration::from_secs(3);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const MOST_CONVERSATIONS: usize = 4096;
const MOST_REQUESTS: usize = 10_000;
/// With nothing to give before the next cycle, requests are read only to tell their owners why they wait.
const MOST_REQUESTS_IN_A_FULL_POOL: usize = 200;
const MOST_BYTES_PER_SUBMITTER: usize = 32 << 20;
const MOST_BYTES: usize = 1 << 30;

struct Driver {
    negotiator: Arc<Negotiator>,
    /// Away only while it is worked on.
    market: Option<Box<Market>>,
    schedds: Schedds,
    /// The collector's ads, if matching follows their changes.
    followed: Option<Arc<AdStore>>,
    /// The last cycle, and what it computed for.
    last: Option<(Range<Instant>, Duration)>,
    /// What has been done since the last cycle.
    between: Statistics,
    slots_seen: Instant,
    /// The last round.
    planned: Range<Instant>,
    /// Since when the next round has been put off.
    wanted_since: Option<Instant>,
    saved: Instant,
}

pub(crate) async fn run_forever(negotiator: Arc<Negotiator>) {
    let market = Some(Market::new(negotiator.settings()).into());
    let now = Instant::now();
    let (schedds, followed, last, between, wanted_since) = Default::default();
    let mut driver = Driver {
        negotiator,
        market,
        schedds,
        followed,
        last,
        between,
        wanted_since,
        slots_seen: now,
        planned: now..now,
        saved: now,
    };
    loop {
        if driver.next_cycle() <= Instant::now() {
            driver.cycle().await;
        } else {
            driver.catch_up().await;
        }
        let is_watchful = driver.followed.is_some() || driver.market().has_news;
        driver.wait(driver.next_cycle().min(Instant::now() + if is_watchful { TICK } else { LULL })).await;
    }
}

impl Driver {
    fn next_cycle(&self) -> Instant {
        let Some((last, work)) = &self.last else { return self.saved };
        // Changes are matched anyway, so schedds' wishes for a cycle may take only a hundredth of the time.
        let may_be_wanted = self.followed.is_none() || last.start.elapsed() > *work * 100;
        let settings = self.negotiator.settings();
        let is_outdated = self.followed.is_some() && !Arc::ptr_eq(&settings, &self.market().census.settings);
        let is_wanted = may_be_wanted && self.negotiator.cycle_wanted.load(Ordering::Relaxed);
        settings.pacing.next(last, is_wanted || is_outdated)
    }

    async fn cycle(&mut self) {
        let start = Instant::now();
        let settings = self.negotiator.settings();
        self.negotiator.cycle_wanted.store(false, Ordering::Relaxed);
        let mut watch = Stopwatch::start();
        let mut statistics = Statistics::new(eyrie_host::now());
        let store = self.negotiator.store.lock().clone();
        self.followed = store.clone().filter(|_| settings.on_change);
        let pool = match &store {
            Some(store) => Pool::of(store),
            None => match Pool::download(&self.negotiator.daemon, Some(&settings)).await {
                Ok(pool) => pool,
                Err(error) => {
                    self.last = Some((start..Instant::now(), Duration::ZERO));
                    return tracing::warn!("skipping a negotiation cycle: {error}");
                }
            },
        };
        statistics.reading = watch.lap();

        let used = settings.clone();
        let is_followed = self.followed.is_some();
        self.work(move |market, negotiator| market.survey(negotiator, pool, used, is_followed)).await;
        statistics.count_slots(&self.market().census);
        statistics.accounting = watch.lap();
        let surveyed = start.elapsed();

        self.gather(start + settings.pacing.interval).await;
        statistics.count_absent(&self.market().roster);
        statistics.fetching = watch.lap();

        let mut told = self.round(RoundExtent::Whole, &mut statistics).await;
        let work = surveyed + (self.planned.end - self.planned.start);
        let patience = Instant::now() + PATIENCE;
        while !told.is_empty() && Instant::now() < patience {
            for schedd in self.wait(Instant::now() + TICK).await {
                told.remove(&schedd);
            }
            self.catch_up().await;
        }
        statistics.matching = watch.lap();

        statistics.finish(std::mem::take(&mut self.between), eyrie_host::now());
        self.negotiator.history.lock().push(statistics, settings.history_length);
        self.negotiator.advertise_accounts(HashSet::from_iter(self.market().users()));
        if settings.update_after_cycle {
            self.negotiator.announce.notify_one();
        }
        self.save().await;
        self.last = Some((start..Instant::now(), work));
    }

    /// Asks every schedd for its requests, and waits for those that are prompt.
    async fn gather(&mut self, next_cycle: Instant) {
        let patience = Instant::now() + if self.followed.is_some() { GRACE } else { PATIENCE };
        let mut asked = HashSet::default();
        loop {
            self.ask(Some(&mut asked));
            let now = Instant::now();
            let roster = &self.market().roster;
            // While nobody else is waiting, a slow schedd holds up nobody.
            let is_needed = roster.queues().any(|(_, queue)| queue.freshness == Freshness::Fresh)
                || self.negotiator.cycle_wanted.load(Ordering::Relaxed)
                || (self.followed.is_some() && roster.queues().any(|(_, queue)| queue.has_failed()))
                || self.followed.as_ref().is_some_and(|store| roster.lags(&store.snapshot(&AdKind::Submitter)));
            let deadline = if is_needed { patience } else { patience.max(next_cycle) };
            let is_coming = |queue: &Queue| queue.freshness == Freshness::BeingRead;
            let is_expected = roster.desks.values().any(|desk| desk.is_expected(now, |_| true));
            if now >= deadline || !(is_expected || !is_needed && roster.queues().any(|(_, queue)| is_coming(queue))) {
                return;
            }
            self.wait(deadline.min(now + TICK)).await;
        }
    }

    /// What happens between cycles. Without matching on change, that is only serving the schedds that were late.
    async fn catch_up(&mut self) {
        let now = Instant::now();
        if let Some(store) = &self.followed {
            // A carved slot's rest starts when its claim is seen, so that must not wait for the next job.
            let is_pressing = self.market().is_anybody_waiting() || self.market().handouts.keys().len() > 0;
            let is_due = now >= self.slots_seen + if is_pressing { TICK } else { LULL };
            let slots = is_due.then(|| store.snapshot(&AdKind::Slot));
            let submitters = store.snapshot(&AdKind::Submitter);
            self.slots_seen = if is_due { now } else { self.slots_seen };
            self.work(move |market, negotiator| market.follow(negotiator, slots, submitters)).await;
        }
        if self.is_round_due(now) {
            let mut between = std::mem::take(&mut self.between);
            self.round(RoundExtent::Trickle, &mut between).await;
            self.between = between;
        }
        if self.followed.is_some() {
            self.ask(None);
        }
        if self.saved.elapsed() >= SAVE_INTERVAL {
            self.save().await;
        }
    }

    /// A round is followed by a rest of its own length. A list that is about to come for the first time is waited for.
    fn is_round_due(&mut self, now: Instant) -> bool {
        let market = self.market();
        // A share that was kept for a schedd must go to the others once that has been silent for too long.
        let is_silent = || market.roster.desks.values().any(|desk| desk.silence(now).is_some());
        let is_overdue = self.followed.is_some() && now >= self.planned.end + LULL && is_silent();
        let is_rested = now >= self.planned.end + (self.planned.end - self.planned.start).min(LULL);
        let is_newcomer_near = market.roster.desks.values().any(|desk| {
            desk.busy_since().is_some_and(|since| now < since + GRACE)
                && desk.is_expected(now, |queue| queue.requests.is_none())
        });
        let is_wanted = market.has_news || is_overdue;
        let wanted_since = is_wanted.then(|| *self.wanted_since.get_or_insert(now));
        wanted_since.is_some_and(|since| is_rested && (!is_newcomer_near || now >= since + GRACE))
    }

    /// Starts a conversation with each schedd that is due for one. In a cycle, each is `asked` once.
    fn ask(&mut self, mut asked: Option<&mut HashSet<Schedd>>) {
        let Some(market) = self.market.as_deref_mut() else { return };
        let now = Instant::now();
        let has_slots = self.followed.is_some() || !market.census.offers.is_empty();
        let submitters = market.roster.queues().filter(|(_, queue)| queue.idle_jobs > 0).count().max(1);
        let ration = Ration {
            requests: if has_slots { MOST_REQUESTS } else { MOST_REQUESTS_IN_A_FULL_POOL },
            bytes: MOST_BYTES_PER_SUBMITTER.min(MOST_BYTES / submitters),
        };
        for (schedd, desk) in &mut market.roster.desks {
            if self.schedds.count() >= MOST_CONVERSATIONS {
                return tracing::warn!("some schedds must wait: {MOST_CONVERSATIONS} are being served already");
            }
            if asked.as_ref().is_some_and(|asked| asked.contains(schedd)) {
                continue;
            }
            let waiting = desk.ask(asked.is_some(), now);
            if !waiting.is_empty() {
                asked.iter_mut().for_each(|asked| _ = asked.insert(schedd.clone()));
                desk.begin(now);
                self.schedds.ask(Line::new(schedd.clone(), &self.negotiator, &market.census), waiting, ration);
            }
        }
    }

    /// Plans, and starts to deliver. Returns the schedds that are being told.
    async fn round(&mut self, portion: RoundExtent, statistics: &mut Statistics) -> HashSet<Schedd> {
        let start = Instant::now();
        let mut counted = std::mem::take(statistics);
        let mut letters;
        (letters, *statistics) =
            self.work(move |market, negotiator| (market.round(negotiator, portion, &mut counted), counted)).await;
        (self.planned, self.wanted_since) = (start..Instant::now(), None);
        let mut told = HashSet::default();
        let Some(market) = self.market.as_deref_mut() else { return told };
        for (schedd, desk) in &mut market.roster.desks {
            let line = desk.line.take();
            let letters = letters.remove(schedd).unwrap_or_default();
            let verdicts = || letters.iter().flat_map(|(_, verdicts)| verdicts);
            if verdicts().next().is_none() {
                continue;
            }
            for verdict in verdicts().filter(|_| market.census.settings.inform_startd) {
                if let Verdict::Match(_, grant) = verdict {
                    inform::startd(&self.negotiator, grant);
                }
            }
            desk.begin(self.planned.end);
            self.schedds
                .tell(line.unwrap_or_else(|| Line::new(schedd.clone(), &self.negotiator, &market.census)), letters);
            told.insert(schedd.clone());
        }
        told
    }

    /// Sleeps until `until`, or until something happens. Returns the schedds whose conversations have ended.
    async fn wait(&mut self, until: Instant) -> Vec<Schedd> {
        let endings = tokio::select! {
            biased;
            endings = self.schedds.endings() => endings,
            () = sleep_until(until) => return Vec::new(),
            () = self.negotiator.wake.notified() => return Vec::new(),
        };
        let ended = endings.iter().map(|ending| ending.schedd.clone()).collect();
        self.work(move |market, _| endings.into_iter().for_each(|ending| market.hear(ending))).await;
        ended
    }

    async fn save(&mut self) {
        self.saved = Instant::now();
        if let Err(error) = self.negotiator.save().await {
            tracing::warn!("{error}");
        }
    }

    fn market(&self) -> &Market {
        self.market.as_ref().expect("`work` puts it back, and is never cancelled but with the whole driver")
    }

    async fn work<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Market, &Negotiator) -> T + Send + 'static,
    ) -> T {
        let mut market = self.market.take().expect("as in `market`");
        let done;
        (done, market) = self.negotiator.off_thread(move |negotiator| (work(&mut market, negotiator), market)).await;
        self.market = Some(market);
        done
    }
}
