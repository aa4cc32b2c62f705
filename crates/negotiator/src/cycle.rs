//! When things happen: a full cycle every interval, and in between a round for whatever has changed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::hash::HashSet;
use eyrie_matchmaker::RoundKind;
use eyrie_store::{AdKind, AdStore};
use tokio::time::sleep_until;

use crate::pool::PoolAds;
use crate::pool_state::PoolState;
use crate::protocol::{RequestListLimit, RequestOutcome};
use crate::schedds::{ScheddConnection, ScheddExchanges};
use crate::statistics::{CycleStatistics, PhaseTimer};
use crate::submitters::{ListFreshness, ScheddId, SubmitterState};
use crate::{Negotiator, inform};

/// How often the collector's ads are looked at. Slots are looked at only once in `IDLE_POLL_INTERVAL` while nobody waits.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long one schedd may keep the others waiting, with matching on change and without. After that its share is kept.
const SCHEDD_WAIT_ON_CHANGE: Duration = Duration::from_millis(400);
const SCHEDD_WAIT: Duration = Duration::from_secs(3);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const MAX_EXCHANGES: usize = 4096;
const MOST_REQUESTS: usize = 10_000;
/// With nothing to give before the next cycle, requests are read only to tell their owners why they wait.
const MOST_REQUESTS_IN_A_FULL_POOL: usize = 200;
const MOST_BYTES_PER_SUBMITTER: usize = 32 << 20;
const MOST_BYTES: usize = 1 << 30;

struct CycleLoop {
    negotiator: Arc<Negotiator>,
    /// Away only while it is worked on.
    pool_state: Option<Box<PoolState>>,
    schedds: ScheddExchanges,
    /// The collector's ads, if matching follows their changes.
    followed_store: Option<Arc<AdStore>>,
    /// The last cycle, and what it computed for.
    last: Option<(Range<Instant>, Duration)>,
    /// What has been done since the last cycle.
    between: CycleStatistics,
    slots_seen: Instant,
    /// The last round.
    planned: Range<Instant>,
    /// Since when the next round has been put off.
    wanted_since: Option<Instant>,
    saved: Instant,
}

pub(crate) async fn run_forever(negotiator: Arc<Negotiator>) {
    let pool_state = Some(PoolState::new(negotiator.settings()).into());
    let now = Instant::now();
    let (schedds, followed_store, last, between, wanted_since) = Default::default();
    let mut cycles = CycleLoop {
        negotiator,
        pool_state,
        schedds,
        followed_store,
        last,
        between,
        wanted_since,
        slots_seen: now,
        planned: now..now,
        saved: now,
    };
    loop {
        if cycles.next_cycle() <= Instant::now() {
            cycles.cycle().await;
        } else {
            cycles.catch_up().await;
        }
        let is_polling = cycles.followed_store.is_some() || cycles.pool_state().needs_round;
        cycles
            .wait(cycles.next_cycle().min(Instant::now() + if is_polling { POLL_INTERVAL } else { IDLE_POLL_INTERVAL }))
            .await;
    }
}

impl CycleLoop {
    fn next_cycle(&self) -> Instant {
        let Some((last, work)) = &self.last else { return self.saved };
        // Changes are matched anyway, so schedds' wishes for a cycle may take only a hundredth of the time.
        let may_be_wanted = self.followed_store.is_none() || last.start.elapsed() > *work * 100;
        let settings = self.negotiator.settings();
        let is_outdated =
            self.followed_store.is_some() && !Arc::ptr_eq(&settings, &self.pool_state().inventory.settings);
        let is_wanted = may_be_wanted && self.negotiator.cycle_wanted.load(Ordering::Relaxed);
        settings.pacing.next(last, is_wanted || is_outdated)
    }

    async fn cycle(&mut self) {
        let start = Instant::now();
        let settings = self.negotiator.settings();
        self.negotiator.cycle_wanted.store(false, Ordering::Relaxed);
        let mut watch = PhaseTimer::start();
        let mut statistics = CycleStatistics::new(eyrie_host::now());
        let store = self.negotiator.store.lock().clone();
        self.followed_store = store.clone().filter(|_| settings.on_change);
        let pool = match &store {
            Some(store) => PoolAds::of(store),
            None => match PoolAds::download(&self.negotiator.daemon, Some(&settings)).await {
                Ok(pool) => pool,
                Err(error) => {
                    self.last = Some((start..Instant::now(), Duration::ZERO));
                    return tracing::warn!("skipping a negotiation cycle: {error}");
                }
            },
        };
        statistics.reading_ads = watch.lap();

        let used = settings.clone();
        let is_followed = self.followed_store.is_some();
        self.with_state(move |pool_state, negotiator| pool_state.begin_cycle(negotiator, pool, used, is_followed))
            .await;
        statistics.count_slots(&self.pool_state().inventory);
        statistics.accounting = watch.lap();
        let surveyed = start.elapsed();

        self.fetch_requests(start + settings.pacing.interval).await;
        statistics.count_absent(&self.pool_state().submitters);
        statistics.fetching = watch.lap();

        let mut delivering = self.round(RoundKind::Cycle, &mut statistics).await;
        let work = surveyed + (self.planned.end - self.planned.start);
        let wait_until = Instant::now() + SCHEDD_WAIT;
        while !delivering.is_empty() && Instant::now() < wait_until {
            for schedd in self.wait(Instant::now() + POLL_INTERVAL).await {
                delivering.remove(&schedd);
            }
            self.catch_up().await;
        }
        statistics.matching = watch.lap();

        statistics.finish(std::mem::take(&mut self.between), eyrie_host::now());
        self.negotiator.history.lock().push(statistics, settings.history_length);
        self.negotiator.advertise_accounts(HashSet::from_iter(self.pool_state().users()));
        if settings.update_after_cycle {
            self.negotiator.announce.notify_one();
        }
        self.save().await;
        self.last = Some((start..Instant::now(), work));
    }

    /// Asks every schedd for its requests, and waits for those that are prompt.
    async fn fetch_requests(&mut self, next_cycle: Instant) {
        let wait_until =
            Instant::now() + if self.followed_store.is_some() { SCHEDD_WAIT_ON_CHANGE } else { SCHEDD_WAIT };
        let mut asked = HashSet::default();
        loop {
            self.ask(Some(&mut asked));
            let now = Instant::now();
            let submitters = &self.pool_state().submitters;
            // While nobody else is waiting, a slow schedd holds up nobody.
            let is_needed = submitters.iter().any(|(_, submitter)| submitter.freshness == ListFreshness::Fresh)
                || self.negotiator.cycle_wanted.load(Ordering::Relaxed)
                || (self.followed_store.is_some() && submitters.iter().any(|(_, submitter)| submitter.has_failed()))
                || self
                    .followed_store
                    .as_ref()
                    .is_some_and(|store| submitters.lags(&store.snapshot(&AdKind::Submitter)));
            let deadline = if is_needed { wait_until } else { wait_until.max(next_cycle) };
            let is_coming = |submitter: &SubmitterState| submitter.freshness == ListFreshness::BeingRead;
            let is_expected = submitters.schedds.values().any(|schedd_state| schedd_state.is_expected(now, |_| true));
            if now >= deadline
                || !(is_expected || !is_needed && submitters.iter().any(|(_, submitter)| is_coming(submitter)))
            {
                return;
            }
            self.wait(deadline.min(now + POLL_INTERVAL)).await;
        }
    }

    /// What happens between cycles. Without matching on change, that is only serving the schedds that were late.
    async fn catch_up(&mut self) {
        let now = Instant::now();
        if let Some(store) = &self.followed_store {
            // A carved slot's rest starts when its claim is seen, so that must not wait for the next job.
            let is_pressing =
                self.pool_state().is_anybody_waiting() || self.pool_state().pending_matches.keys().len() > 0;
            let is_due = now >= self.slots_seen + if is_pressing { POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
            let slots = is_due.then(|| store.snapshot(&AdKind::Slot));
            let submitters = store.snapshot(&AdKind::Submitter);
            self.slots_seen = if is_due { now } else { self.slots_seen };
            self.with_state(move |pool_state, negotiator| pool_state.follow(negotiator, slots, submitters)).await;
        }
        if self.is_round_due(now) {
            let mut between = std::mem::take(&mut self.between);
            self.round(RoundKind::BetweenCycles, &mut between).await;
            self.between = between;
        }
        if self.followed_store.is_some() {
            self.ask(None);
        }
        if self.saved.elapsed() >= SAVE_INTERVAL {
            self.save().await;
        }
    }

    /// A round is followed by a rest of its own length. A list that is about to come for the first time is waited for.
    fn is_round_due(&mut self, now: Instant) -> bool {
        let pool_state = self.pool_state();
        // A share that was kept for a schedd must go to the others once that has been silent for too long.
        let is_silent =
            || pool_state.submitters.schedds.values().any(|schedd_state| schedd_state.silence(now).is_some());
        let is_overdue = self.followed_store.is_some() && now >= self.planned.end + IDLE_POLL_INTERVAL && is_silent();
        let is_rested = now >= self.planned.end + (self.planned.end - self.planned.start).min(IDLE_POLL_INTERVAL);
        let is_newcomer_near = pool_state.submitters.schedds.values().any(|schedd_state| {
            schedd_state.busy_since().is_some_and(|since| now < since + SCHEDD_WAIT_ON_CHANGE)
                && schedd_state.is_expected(now, |submitter| submitter.requests.is_none())
        });
        let is_wanted = pool_state.needs_round || is_overdue;
        let wanted_since = is_wanted.then(|| *self.wanted_since.get_or_insert(now));
        wanted_since.is_some_and(|since| is_rested && (!is_newcomer_near || now >= since + SCHEDD_WAIT_ON_CHANGE))
    }

    /// Starts a conversation with each schedd that is due for one. In a cycle, each is `asked` once.
    fn ask(&mut self, mut asked: Option<&mut HashSet<ScheddId>>) {
        let Some(pool_state) = self.pool_state.as_deref_mut() else { return };
        let now = Instant::now();
        let has_slots = self.followed_store.is_some() || !pool_state.inventory.offers.is_empty();
        let submitters = pool_state.submitters.iter().filter(|(_, submitter)| submitter.idle_jobs > 0).count().max(1);
        let limit = RequestListLimit {
            requests: if has_slots { MOST_REQUESTS } else { MOST_REQUESTS_IN_A_FULL_POOL },
            bytes: MOST_BYTES_PER_SUBMITTER.min(MOST_BYTES / submitters),
        };
        for (schedd, schedd_state) in &mut pool_state.submitters.schedds {
            if self.schedds.count() >= MAX_EXCHANGES {
                return tracing::warn!("some schedds must wait: {MAX_EXCHANGES} are being served already");
            }
            if asked.as_ref().is_some_and(|asked| asked.contains(schedd)) {
                continue;
            }
            let waiting = schedd_state.ask(asked.is_some(), now);
            if !waiting.is_empty() {
                asked.iter_mut().for_each(|asked| _ = asked.insert(schedd.clone()));
                schedd_state.begin(now);
                self.schedds.ask(
                    ScheddConnection::new(schedd.clone(), &self.negotiator, &pool_state.inventory),
                    waiting,
                    limit,
                );
            }
        }
    }

    /// Plans, and starts to deliver. Returns the schedds that are being told.
    async fn round(&mut self, kind: RoundKind, statistics: &mut CycleStatistics) -> HashSet<ScheddId> {
        let start = Instant::now();
        let mut counted = std::mem::take(statistics);
        let mut outcomes_by_schedd;
        (outcomes_by_schedd, *statistics) = self
            .with_state(move |pool_state, negotiator| (pool_state.round(negotiator, kind, &mut counted), counted))
            .await;
        (self.planned, self.wanted_since) = (start..Instant::now(), None);
        let mut delivering = HashSet::default();
        let Some(pool_state) = self.pool_state.as_deref_mut() else { return delivering };
        for (schedd, schedd_state) in &mut pool_state.submitters.schedds {
            let connection = schedd_state.connection.take();
            let to_send = outcomes_by_schedd.remove(schedd).unwrap_or_default();
            let outcomes = || to_send.iter().flat_map(|(_, outcomes)| outcomes);
            if outcomes().next().is_none() {
                continue;
            }
            for outcome in outcomes().filter(|_| pool_state.inventory.settings.inform_startd) {
                if let RequestOutcome::Match(_, slot_match) = outcome {
                    inform::startd(&self.negotiator, slot_match);
                }
            }
            schedd_state.begin(self.planned.end);
            self.schedds.tell(
                connection
                    .unwrap_or_else(|| ScheddConnection::new(schedd.clone(), &self.negotiator, &pool_state.inventory)),
                to_send,
            );
            delivering.insert(schedd.clone());
        }
        delivering
    }

    /// Sleeps until `until`, or until something happens. Returns the schedds whose conversations have ended.
    async fn wait(&mut self, until: Instant) -> Vec<ScheddId> {
        let finished = tokio::select! {
            biased;
            finished = self.schedds.finished() => finished,
            () = sleep_until(until) => return Vec::new(),
            () = self.negotiator.wake.notified() => return Vec::new(),
        };
        let ended = finished.iter().map(|exchange| exchange.schedd.clone()).collect();
        self.with_state(move |pool_state, _| {
            finished.into_iter().for_each(|exchange| pool_state.finish_exchange(exchange))
        })
        .await;
        ended
    }

    async fn save(&mut self) {
        self.saved = Instant::now();
        if let Err(error) = self.negotiator.save().await {
            tracing::warn!("{error}");
        }
    }

    fn pool_state(&self) -> &PoolState {
        self.pool_state.as_ref().expect("`work` puts it back, and is never cancelled but with the whole driver")
    }

    async fn with_state<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut PoolState, &Negotiator) -> T + Send + 'static,
    ) -> T {
        let mut pool_state = self.pool_state.take().expect("as in `market`");
        let done;
        (done, pool_state) =
            self.negotiator.off_thread(move |negotiator| (work(&mut pool_state, negotiator), pool_state)).await;
        self.pool_state = Some(pool_state);
        done
    }
}
