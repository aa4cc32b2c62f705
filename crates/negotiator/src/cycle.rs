//! The negotiator's main loop: a negotiation cycle every `NEGOTIATOR_INTERVAL`, and in between a round for whatever has
//! changed.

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
use crate::pool_state::{MatchingMode, PoolState};
use crate::protocol::{RequestListLimit, RequestOutcome};
use crate::schedds::{ScheddConnection, ScheddExchanges, ScheddId};
use crate::slot_inventory::SlotInventory;
use crate::statistics::{CycleStatistics, PhaseTimer};
use crate::submitters::ListFreshness;
use crate::{Negotiator, inform};

/// How often the collector's ads are looked at for changes.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often slots are looked at while no request waits.
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long one schedd may keep the others waiting, where changes are matched between cycles. After that the round goes
/// ahead, and the shares of its submitters are kept free.
const SCHEDD_WAIT_ON_CHANGE: Duration = Duration::from_millis(400);
/// The same where only cycles match. It is also how long a cycle waits for its matches to be delivered.
const SCHEDD_WAIT: Duration = Duration::from_secs(3);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const MAX_EXCHANGES: usize = 4096;
/// The most resource requests that are read of one submitter.
const MAX_REQUESTS: usize = 10_000;
/// With nothing to give before the next cycle, requests are read only to tell their owners why they wait.
const MAX_REQUESTS_IN_A_FULL_POOL: usize = 200;
const MAX_BYTES_PER_SUBMITTER: usize = 32 << 20;
/// The most bytes of requests that are kept of all submitters together.
const MAX_BYTES: usize = 1 << 30;

struct CycleLoop {
    negotiator: Arc<Negotiator>,
    /// `None` only while another thread works on it.
    pool_state: Option<Box<PoolState>>,
    schedds: ScheddExchanges,
    /// The collector's ads, if their changes are matched between cycles.
    followed_store: Option<Arc<AdStore>>,
    last: Option<LastCycle>,
    /// What the rounds since the last cycle have done.
    between: CycleStatistics,
    /// When the slots were last looked at.
    slots_seen: Instant,
    /// When the last round's planning began and ended.
    planned: Range<Instant>,
    /// Since when the next round has been put off.
    wanted_since: Option<Instant>,
    /// When the accounts were last saved.
    saved: Instant,
}

struct LastCycle {
    span: Range<Instant>,
    /// How much of that was spent computing, rather than waiting for schedds.
    busy: Duration,
}

pub(crate) async fn run_forever(negotiator: Arc<Negotiator>) {
    let now = Instant::now();
    let mut cycles = CycleLoop {
        pool_state: Some(PoolState::new(negotiator.settings()).into()),
        negotiator,
        schedds: ScheddExchanges::default(),
        followed_store: None,
        last: None,
        between: CycleStatistics::default(),
        wanted_since: None,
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
        let pause = if is_polling { POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
        cycles.wait(cycles.next_cycle().min(Instant::now() + pause)).await;
    }
}

impl CycleLoop {
    fn next_cycle(&self) -> Instant {
        let Some(LastCycle { span: last, busy }) = &self.last else { return self.saved };
        // Where changes are matched anyway, the cycles that `RESCHEDULE` asks for may take only a hundredth of the
        // time.
        let may_be_wanted = self.followed_store.is_none() || last.start.elapsed() > *busy * 100;
        let settings = self.negotiator.settings();
        let is_outdated =
            self.followed_store.is_some() && !Arc::ptr_eq(&settings, &self.pool_state().inventory.settings);
        let is_wanted = may_be_wanted && self.negotiator.cycle_wanted.load(Ordering::Relaxed);
        if is_wanted || is_outdated { settings.pacing.earliest(last) } else { settings.pacing.regular(last) }
    }

    /// One negotiation cycle: read the pool, update the priorities, fetch the requests, match, deliver and publish.
    async fn cycle(&mut self) {
        let start = Instant::now();
        let settings = self.negotiator.settings();
        self.negotiator.cycle_wanted.store(false, Ordering::Relaxed);
        let mut timer = PhaseTimer::start();
        let mut statistics = CycleStatistics::new(eyrie_host::now());
        let store = self.negotiator.store.lock().clone();
        self.followed_store = if settings.on_change { store.clone() } else { None };
        let pool = match &store {
            Some(store) => PoolAds::of(store),
            None => match PoolAds::download(&self.negotiator.daemon, Some(&settings)).await {
                Ok(pool) => pool,
                Err(error) => {
                    self.last = Some(LastCycle { span: start..Instant::now(), busy: Duration::ZERO });
                    return tracing::warn!("skipping a negotiation cycle: {error}");
                }
            },
        };
        statistics.reading_ads = timer.lap();

        let used = settings.clone();
        let mode = if self.followed_store.is_some() { MatchingMode::OnChange } else { MatchingMode::CyclesOnly };
        self.with_state(move |pool_state, negotiator| pool_state.begin_cycle(&negotiator.shared, pool, used, mode))
            .await;
        statistics.count_slots(&self.pool_state().inventory);
        statistics.accounting = timer.lap();
        let read_and_accounted = start.elapsed();

        self.fetch_requests(start + settings.pacing.interval).await;
        statistics.count_absent(&self.pool_state().submitters);
        statistics.fetching = timer.lap();

        let mut delivering = self.round(RoundKind::Cycle, &mut statistics).await;
        let busy = read_and_accounted + (self.planned.end - self.planned.start);
        let wait_until = Instant::now() + SCHEDD_WAIT;
        while !delivering.is_empty() && Instant::now() < wait_until {
            for schedd in self.wait(Instant::now() + POLL_INTERVAL).await {
                delivering.remove(&schedd);
            }
            self.catch_up().await;
        }
        statistics.matching = timer.lap();

        statistics.finish(std::mem::take(&mut self.between), eyrie_host::now());
        self.negotiator.history.lock().push(statistics, settings.history_length);
        self.negotiator.advertise_accounts(HashSet::from_iter(self.pool_state().users()));
        if settings.update_after_cycle {
            self.negotiator.announce.notify_one();
        }
        self.save().await;
        self.last = Some(LastCycle { span: start..Instant::now(), busy });
    }

    /// Asks every schedd for its resource requests, and waits for those that answer promptly.
    async fn fetch_requests(&mut self, next_cycle: Instant) {
        let wait = if self.followed_store.is_some() { SCHEDD_WAIT_ON_CHANGE } else { SCHEDD_WAIT };
        let wait_until = Instant::now() + wait;
        let mut asked = HashSet::default();
        loop {
            self.ask(Some(&mut asked));
            let now = Instant::now();
            let submitters = &self.pool_state().submitters;
            let is_expected = submitters.schedds.values().any(|schedd| schedd.is_expected(now, |_| true));
            let is_being_read = submitters.iter().any(|(_, submitter)| submitter.freshness == ListFreshness::BeingRead);
            // A slow schedd is waited for until the next cycle, as long as that holds up nobody else.
            let (deadline, is_worth_waiting) = if self.is_anybody_held_up() {
                (wait_until, is_expected)
            } else {
                (wait_until.max(next_cycle), is_expected || is_being_read)
            };
            if now >= deadline || !is_worth_waiting {
                return;
            }
            self.wait(deadline.min(now + POLL_INTERVAL)).await;
        }
    }

    /// Whether waiting for a slow schedd delays somebody else's matches.
    fn is_anybody_held_up(&self) -> bool {
        let submitters = &self.pool_state().submitters;
        let has_work_between_cycles = |store: &Arc<AdStore>| {
            submitters.iter().any(|(_, submitter)| submitter.has_failed())
                || submitters.lags(&store.snapshot(&AdKind::Submitter))
        };
        submitters.iter().any(|(_, submitter)| submitter.freshness == ListFreshness::Fresh)
            || self.negotiator.cycle_wanted.load(Ordering::Relaxed)
            || self.followed_store.as_ref().is_some_and(has_work_between_cycles)
    }

    /// What happens between cycles. Without matching on change, that is only serving the schedds that were late.
    async fn catch_up(&mut self) {
        let now = Instant::now();
        if let Some(store) = &self.followed_store {
            // A partitionable slot's settling time starts when its claim is seen, so that must not wait for the next
            // job.
            let is_pressing =
                self.pool_state().is_anybody_waiting() || self.pool_state().pending_matches.keys().len() > 0;
            let is_due = now >= self.slots_seen + if is_pressing { POLL_INTERVAL } else { IDLE_POLL_INTERVAL };
            let slots = is_due.then(|| store.snapshot(&AdKind::Slot));
            let submitters = store.snapshot(&AdKind::Submitter);
            if is_due {
                self.slots_seen = now;
            }
            self.with_state(move |pool_state, negotiator| pool_state.follow(&negotiator.shared, slots, submitters))
                .await;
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

    /// Whether to run a round between cycles now. Each round is followed by a rest of its own length, and a round waits
    /// briefly for a submitter's first list of requests.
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
        if !pool_state.needs_round && !is_overdue {
            return false;
        }
        let wanted_since = *self.wanted_since.get_or_insert(now);
        is_rested && (!is_newcomer_near || now >= wanted_since + SCHEDD_WAIT_ON_CHANGE)
    }

    /// Starts to fetch the requests of each schedd that is due. In a cycle, `asked` makes sure that each is asked only
    /// once.
    fn ask(&mut self, mut asked: Option<&mut HashSet<ScheddId>>) {
        let Some(pool_state) = self.pool_state.as_deref_mut() else { return };
        let now = Instant::now();
        let kind = if asked.is_some() { RoundKind::Cycle } else { RoundKind::BetweenCycles };
        let has_slots = self.followed_store.is_some() || !pool_state.inventory.offers.is_empty();
        let submitters = pool_state.submitters.iter().filter(|(_, submitter)| submitter.idle_jobs > 0).count().max(1);
        let limit = RequestListLimit {
            requests: if has_slots { MAX_REQUESTS } else { MAX_REQUESTS_IN_A_FULL_POOL },
            bytes: MAX_BYTES_PER_SUBMITTER.min(MAX_BYTES / submitters),
        };
        for (schedd, schedd_state) in &mut pool_state.submitters.schedds {
            if self.schedds.count() >= MAX_EXCHANGES {
                return tracing::warn!("some schedds must wait: {MAX_EXCHANGES} are being served already");
            }
            if asked.as_ref().is_some_and(|asked| asked.contains(schedd)) {
                continue;
            }
            let waiting = schedd_state.ask(kind, now);
            if !waiting.is_empty() {
                if let Some(asked) = &mut asked {
                    asked.insert(schedd.clone());
                }
                schedd_state.begin(now);
                self.schedds.ask(connection_to(schedd, &self.negotiator, &pool_state.inventory), waiting, limit);
            }
        }
    }

    /// Makes a plan, and starts to deliver it. Returns the schedds that are being sent something.
    async fn round(&mut self, kind: RoundKind, statistics: &mut CycleStatistics) -> HashSet<ScheddId> {
        let start = Instant::now();
        let mut counted = std::mem::take(statistics);
        let plan = move |pool_state: &mut PoolState, negotiator: &Negotiator| {
            let outcomes_by_schedd = pool_state.round(&negotiator.shared, &negotiator.daemon, kind, &mut counted);
            (outcomes_by_schedd, counted)
        };
        let (mut outcomes_by_schedd, counted) = self.with_state(plan).await;
        *statistics = counted;
        self.planned = start..Instant::now();
        self.wanted_since = None;
        let mut delivering = HashSet::default();
        let Some(pool_state) = self.pool_state.as_deref_mut() else { return delivering };
        for (schedd, schedd_state) in &mut pool_state.submitters.schedds {
            let connection = schedd_state.connection.take();
            let to_send = outcomes_by_schedd.remove(schedd).unwrap_or_default();
            let outcomes = || to_send.iter().flat_map(|(_, outcomes)| outcomes);
            if outcomes().next().is_none() {
                continue;
            }
            if pool_state.inventory.settings.inform_startd {
                for outcome in outcomes() {
                    if let RequestOutcome::Match(_, slot_match) = outcome {
                        let Negotiator { daemon, permits, .. } = &*self.negotiator;
                        inform::startd(daemon, permits, slot_match, pool_state.inventory.settings.timeout);
                    }
                }
            }
            schedd_state.begin(self.planned.end);
            let connection =
                connection.unwrap_or_else(|| connection_to(schedd, &self.negotiator, &pool_state.inventory));
            self.schedds.tell(connection, to_send);
            delivering.insert(schedd.clone());
        }
        delivering
    }

    /// Sleeps until `until`, or until something happens. Returns the schedds whose exchanges have ended.
    async fn wait(&mut self, until: Instant) -> Vec<ScheddId> {
        let finished = tokio::select! {
            biased;
            finished = self.schedds.finished() => finished,
            () = sleep_until(until) => return Vec::new(),
            () = self.negotiator.wake.notified() => return Vec::new(),
        };
        let ended = finished.iter().map(|exchange| exchange.schedd.clone()).collect();
        self.with_state(move |pool_state, _| {
            for exchange in finished {
                pool_state.finish_exchange(exchange);
            }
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
        self.pool_state.as_ref().expect("`with_state` puts it back, and is cancelled only with the whole loop")
    }

    /// Lends the pool's state to `work` on another thread, since all that is done with it computes.
    async fn with_state<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut PoolState, &Negotiator) -> T + Send + 'static,
    ) -> T {
        let mut pool_state = self.pool_state.take().expect("only one call runs at a time");
        let (done, pool_state) =
            self.negotiator.off_thread(move |negotiator| (work(&mut pool_state, negotiator), pool_state)).await;
        self.pool_state = Some(pool_state);
        done
    }
}

fn connection_to(schedd: &ScheddId, negotiator: &Negotiator, inventory: &SlotInventory) -> ScheddConnection {
    ScheddConnection::new(schedd.clone(), negotiator.daemon.clone(), negotiator.name.clone(), inventory)
}
