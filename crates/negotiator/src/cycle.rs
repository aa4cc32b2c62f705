//! The negotiation cycle: survey the pool, gather requests, plan, deliver.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use eyrie_matchmaker::{Account, Plan, Reason, Request, Round, Submitter};
use foldhash::HashSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::conversation::{Ration, Verdict};
use crate::pool::Pool;
use crate::schedds::{Answer, Event, Line, Schedds};
use crate::statistics::{Statistics, Stopwatch};
use crate::survey::{HandedOut, Schedd, Survey, Waiting};
use crate::{Negotiator, Settings};

/// How long one schedd may keep the others waiting. An answer that comes later is used in the next cycle.
const PATIENCE: Duration = Duration::from_secs(3);
const MOST_CONVERSATIONS: usize = 4096;
const MOST_REQUESTS: usize = 10_000;
/// With nothing to give, requests are read only to tell their owners why they wait.
const MOST_REQUESTS_IN_A_FULL_POOL: usize = 200;
const MOST_BYTES_PER_SUBMITTER: usize = 32 << 20;
const MOST_BYTES: usize = 1 << 30;

/// What lasts from one cycle to the next.
struct Cycles {
    negotiator: Arc<Negotiator>,
    schedds: Schedds,
    handed_out: HandedOut,
    /// Requests that no plan has seen yet.
    answers: BTreeMap<Schedd, Answer>,
    /// The schedds whose last conversation brought nothing. No share is kept for them.
    failing: HashSet<Schedd>,
}

pub(crate) async fn run_forever(negotiator: Arc<Negotiator>) {
    let (schedds, handed_out, answers, failing) = Default::default();
    let mut cycles = Cycles { negotiator, schedds, handed_out, answers, failing };
    loop {
        let start = Instant::now();
        cycles.negotiator.cycle_wanted.store(false, Ordering::Relaxed);
        cycles.run(start).await;
        cycles.rest(start..Instant::now()).await;
    }
}

impl Cycles {
    async fn run(&mut self, start: Instant) {
        let (settings, now) = (self.negotiator.settings(), eyrie_daemon::now());
        let (mut watch, mut statistics) = (Stopwatch::start(), Statistics::new(now));
        let store = self.negotiator.store.lock().clone();
        let pool = match &store {
            Some(store) => Pool::of(store),
            None => match Pool::download(&self.negotiator.daemon, settings.policy.slot_weight.as_ref()).await {
                Ok(pool) => pool,
                Err(error) => return tracing::warn!("skipping a negotiation cycle: {error}"),
            },
        };
        statistics.reading = watch.lap();

        let mut survey = self.survey(pool, &settings, now).await;
        (statistics.total_slots, statistics.free_slots) = (survey.total_slots, survey.free.len());
        statistics.accounting = watch.lap();

        let awaited = self.gather(&mut survey, start + settings.pacing.interval).await;
        statistics.fetching = watch.lap();

        let mut answers: Vec<_> = std::mem::take(&mut self.answers).into_values().collect();
        statistics.count_requests(&answers, &awaited);
        let (round, users) = self.round(&mut survey, &mut answers, &awaited, &settings, now);
        statistics.arranging = watch.lap();

        let (round, plan) = self.plan(round).await;
        statistics.count_plan(&plan, |index| &users[round.submitters[index].account]);
        self.charge(&round, &plan, &users);
        self.deliver(answers, &round, &plan, &survey).await;
        statistics.matching = watch.lap();

        statistics.end = eyrie_daemon::now();
        statistics.log();
        self.negotiator.history.lock().push(statistics, settings.history_length);
        self.negotiator.advertise_accounts(survey.usage.keys().map(String::as_str));
        if settings.update_after_cycle {
            self.negotiator.announce.notify_one();
        }
        if let Err(error) = self.negotiator.save().await {
            tracing::warn!("{error}");
        }
    }

    /// Waits until the next cycle is due.
    async fn rest(&mut self, last: Range<Instant>) {
        loop {
            let is_wanted = !self.answers.is_empty() || self.negotiator.cycle_wanted.load(Ordering::Relaxed);
            tokio::select! {
                () = sleep_until(self.negotiator.settings().pacing.next(&last, is_wanted)) => return,
                () = self.negotiator.wake.notified() => {}
                (schedd, event) = self.schedds.next() => self.note(schedd, event),
            }
        }
    }

    /// Takes stock of the pool, and brings the accounts up to date.
    async fn survey(&mut self, pool: Pool, settings: &Arc<Settings>, now: i64) -> Survey {
        let (mut handed_out, settings) = (std::mem::take(&mut self.handed_out), settings.clone());
        let work = move |negotiator: &Negotiator| {
            let survey = Survey::take(&pool, &mut handed_out, &settings, now);
            let mut accounts = negotiator.accounts.lock();
            accounts.advance(now, settings.accounting.half_life);
            accounts.rebuild(survey.usage.iter().map(|(user, usage)| (user.as_str(), *usage)), &settings.accounting);
            (survey, handed_out)
        };
        let survey;
        (survey, self.handed_out) = self.negotiator.off_thread(work).await;
        survey
    }

    /// Asks every schedd for its requests. Returns the submitters whose share is kept although they are late.
    async fn gather(&mut self, survey: &mut Survey, next_cycle: Instant) -> Vec<Waiting> {
        let mut asked = self.ask(survey);
        let patience = Instant::now() + PATIENCE;
        while !asked.is_empty() {
            let is_needed = !self.answers.is_empty() || self.negotiator.cycle_wanted.load(Ordering::Relaxed);
            tokio::select! {
                // While nobody else is waiting, a slow schedd holds up nobody.
                () = sleep_until(if is_needed { patience } else { patience.max(next_cycle) }) => break,
                () = self.negotiator.wake.notified() => {}
                (schedd, event) = self.schedds.next() => {
                    asked.remove(&schedd);
                    self.note(schedd, event);
                }
            }
        }
        asked.into_iter().filter(|(schedd, _)| !self.failing.contains(schedd)).flat_map(|(_, late)| late).collect()
    }

    fn ask(&mut self, survey: &mut Survey) -> BTreeMap<Schedd, Vec<Waiting>> {
        let mut waiting = std::mem::take(&mut survey.waiting);
        let submitters = waiting.values().map(Vec::len).sum::<usize>().max(1);
        let ration = Ration {
            requests: if survey.free.is_empty() { MOST_REQUESTS_IN_A_FULL_POOL } else { MOST_REQUESTS },
            bytes: MOST_BYTES_PER_SUBMITTER.min(MOST_BYTES / submitters),
        };
        self.failing.retain(|schedd| waiting.contains_key(schedd));
        for schedd in self.schedds.busy().chain(self.answers.keys()) {
            waiting.remove(schedd);
        }
        let significant = Arc::<str>::from(survey.significant.as_str());
        waiting.retain(|schedd, submitters| {
            let has_room = self.schedds.busy().len() + self.answers.len() < MOST_CONVERSATIONS;
            if has_room {
                let line = Line::new(schedd.clone(), &self.negotiator, significant.clone());
                self.schedds.ask(line, submitters.clone(), ration);
            } else {
                tracing::warn!(peer = %schedd.address, "skipping a schedd: {MOST_CONVERSATIONS} are being served already");
            }
            has_room
        });
        waiting
    }

    fn note(&mut self, schedd: Schedd, event: Option<Event>) {
        match event {
            Some(Event::Answered(answer)) if answer.submitters.iter().any(|(_, requests)| requests.is_some()) => {
                self.failing.remove(&schedd);
                self.answers.insert(schedd, *answer);
            }
            Some(Event::Answered(answer)) => {
                let users = answer.submitters.into_iter().map(|(submitter, _)| submitter.user);
                self.negotiator.history.lock().note_failures(users);
                self.failing.insert(schedd);
            }
            Some(Event::Delivered(unsent)) => unsent.iter().for_each(|slot| self.handed_out.take_back(slot)),
            None => _ = self.failing.insert(schedd),
        }
    }

    /// The matchmaker's input, and the name of each of its accounts. The submitters of `answers` come first, in order.
    fn round(
        &self,
        survey: &mut Survey,
        answers: &mut [Answer],
        awaited: &[Waiting],
        settings: &Settings,
        now: i64,
    ) -> (Round, Vec<String>) {
        let answered = answers.iter_mut().flat_map(|answer| &mut answer.submitters);
        let answered = answered.map(|(submitter, requests)| (&*submitter, Some(requests.take().unwrap_or_default())));
        let everybody: Vec<_> = answered.chain(awaited.iter().map(|submitter| (submitter, None))).collect();
        let users = Vec::from_iter(BTreeSet::from_iter(everybody.iter().map(|(submitter, _)| submitter.user.clone())));

        let accounts = self.negotiator.accounts.lock();
        let account = |user: &String| Account {
            priority: accounts.terms(user, &settings.accounting).priority,
            usage: survey.usage.get(user).map_or(0.0, |usage| usage.weight),
        };
        let submitter = |(submitter, requests): (&Waiting, Option<Vec<Request>>)| {
            warn_of_limits(&submitter.user, requests.as_deref().unwrap_or_default());
            Submitter { account: users.partition_point(|user| *user < submitter.user), requests }
        };
        let round = Round {
            now,
            policy: settings.policy.clone(),
            accounts: users.iter().map(account).collect(),
            submitters: everybody.into_iter().map(submitter).collect(),
            slots: std::mem::take(&mut survey.free),
            pool_weight: survey.pool_weight,
            least_weight: survey.least_weight,
        };
        (round, users)
    }

    async fn plan(&mut self, round: Round) -> (Round, Plan) {
        let work = move |negotiator: &Negotiator| {
            let start = std::time::Instant::now();
            let plan = round.plan(&|| if *negotiator.stopping.borrow() { Duration::MAX } else { start.elapsed() });
            (round, plan)
        };
        self.negotiator.off_thread(work).await
    }

    fn charge(&self, round: &Round, plan: &Plan, users: &[String]) {
        let mut accounts = self.negotiator.accounts.lock();
        for (user, share) in users.iter().zip(&plan.shares) {
            accounts.note_share(user, *share, round.pool_weight);
        }
        for (submitter, award) in round.submitters.iter().zip(&plan.awards) {
            for found in &award.matches {
                accounts.charge(&users[submitter.account], round.slots[found.slot].weight);
            }
        }
    }

    async fn deliver(&mut self, answers: Vec<Answer>, round: &Round, plan: &Plan, survey: &Survey) {
        let (mut outcomes, mut told) = (round.submitters.iter().zip(&plan.awards), HashSet::default());
        for Answer { line, submitters } in answers {
            let mut letters = Vec::new();
            for ((waiting, _), (submitter, award)) in submitters.into_iter().zip(&mut outcomes) {
                let job = |request: usize| submitter.requests.as_deref().unwrap_or_default()[request].ad.clone();
                let mut verdicts = Vec::new();
                for found in &award.matches {
                    let slot = &survey.records[found.slot];
                    tracing::debug!("matched {} to {}", slot.key, waiting.user);
                    self.handed_out.remember(slot, waiting.user.clone());
                    verdicts.push(Verdict::Match(job(found.request), slot.clone()));
                }
                let rejection = |&(request, reason): &(usize, Reason)| Verdict::Rejection(job(request), reason);
                verdicts.extend(award.rejections.iter().map(rejection));
                letters.push((waiting, verdicts));
            }
            told.insert(line.schedd.clone());
            self.schedds.tell(line, letters);
        }
        let patience = Instant::now() + PATIENCE;
        while !told.is_empty()
            && let Ok((schedd, event)) = timeout_at(patience, self.schedds.next()).await
        {
            told.remove(&schedd);
            self.note(schedd, event);
        }
    }
}

fn warn_of_limits(user: &str, requests: &[Request]) {
    let is_limited =
        |ad: &eyrie_classad::Ad| ad.attribute("ConcurrencyLimits").is_some_and(|limits| limits.text() != "\"\"");
    if requests.iter().any(|request| is_limited(&request.ad)) {
        tracing::warn!(
            "jobs of {user} set ConcurrencyLimits, which Eyrie does not enforce yet; they are matched without limit. \
             Run the stock negotiator if the limits must hold"
        );
    }
}
