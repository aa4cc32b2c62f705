//! What the negotiator knows of the pool, and one round of matching on it. All of it computes, so it runs off the I/O
//! threads. It talks to nobody: a round ends in letters, which the `cycle` sends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_matchmaker::{Award, Match, Plan, Portion, Preemption, Protocols};
use eyrie_store::Snapshot;
use tokio::time::Instant;

use crate::census::{self, Census, Charge, Role};
use crate::conversation::{Grant, Verdict};
use crate::draft::Draft;
use crate::findings::{Contact, Finding, Findings};
use crate::handouts::{self, Handouts};
use crate::pool::Pool;
use crate::roster::{Freshness, Roster, Schedd};
use crate::schedds::{Ending, Event, Waiting};
use crate::statistics::Statistics;
use crate::{Negotiator, Settings, claims, offline};

/// A submitter whose requests take longer than this to match is left for the next cycle.
const TIME_BETWEEN_CYCLES: Duration = Duration::from_secs(5);

pub(crate) struct Market {
    pub(crate) census: Census,
    pub(crate) roster: Roster,
    pub(crate) handouts: Handouts,
    /// The slot keys and claim ids that are on their way to each schedd.
    posted: BTreeMap<Schedd, Vec<(Box<str>, String)>>,
    /// Whether changes are matched between cycles.
    is_followed: bool,
    /// Something has happened that may let an earlier request have a slot that it could not have before.
    pub(crate) has_news: bool,
    /// Slots or shares are set aside for a schedd that has yet to send its list.
    has_reservations: bool,
    /// How many rounds have handed out a slot.
    rotation: usize,
    /// When matching last ran.
    time: i64,
    /// The accounts' count of edits, as last seen.
    edits: u64,
}

/// What each submitter of one schedd is told.
pub(crate) type Letters = Vec<(Waiting, Vec<Verdict>)>;

impl Market {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self {
            census: Census::take(Snapshot::default(), settings, 0),
            roster: Roster::default(),
            handouts: Handouts::default(),
            posted: BTreeMap::new(),
            is_followed: false,
            has_news: false,
            has_reservations: false,
            rotation: 0,
            time: 0,
            edits: 0,
        }
    }

    /// Takes stock of the whole pool, and brings the accounts up to date.
    pub(crate) fn survey(&mut self, negotiator: &Negotiator, pool: Pool, settings: Arc<Settings>, is_followed: bool) {
        let now = eyrie_daemon::now();
        self.census = Census::take(pool.slots, settings.clone(), now);
        self.is_followed = is_followed;
        if !is_followed {
            self.census.stop_following();
        }
        self.handouts.charge_all(&mut self.census);
        let settling = if is_followed { handouts::SETTLING } else { Duration::ZERO };
        self.handouts.review(&mut self.census, settling, Instant::now());
        self.roster.renew(pool.submitters, &settings, now);

        let mut accounts = negotiator.accounts.lock();
        accounts.advance(now, settings.accounting.half_life);
        accounts.rebuild(self.users().map(|user| (user, self.census.tally.held(user).usage)), &settings.accounting);
        self.census.tally.changed.clear();
    }

    /// Catches up with the collector.
    pub(crate) fn follow(&mut self, negotiator: &Negotiator, slots: Option<Snapshot>, submitters: Snapshot) {
        if self.roster.follow(submitters, &self.census.settings, eyrie_daemon::now()) {
            // A submitter that has left, or wants less, leaves its share to the others.
            self.census.tally.is_relieved = true;
            self.has_news |= self.has_reservations;
            self.publish(negotiator);
        }
        let Some(slots) = slots else { return };
        let significant = self.census.significant.len();
        self.census.follow(slots);
        if self.census.significant.len() > significant {
            self.roster.outdate();
        }
        self.handouts.review(&mut self.census, handouts::SETTLING, Instant::now());
        self.update_accounts(negotiator);

        let has_arrivals = std::mem::take(&mut self.census.has_arrivals);
        if self.is_anybody_waiting() {
            let is_held_back = || self.roster.queues().any(|(_, queue)| queue.is_held_back());
            self.has_news |= has_arrivals || (self.census.tally.is_relieved && is_held_back());
        } else {
            self.census.new.clear();
        }
    }

    /// Takes note of how a conversation has ended.
    pub(crate) fn hear(&mut self, Ending { schedd, event, time }: Ending) {
        for (key, claim) in self.posted.remove(&schedd).unwrap_or_default() {
            self.handouts.note_sent(&key, &claim, time);
        }
        let desk = self.roster.desks.entry(schedd).or_default();
        let (unsent, failures) = match event {
            Some(Event::Answered(answer)) => {
                self.has_news = true;
                return desk.answered(*answer, &self.census.significant, time);
            }
            Some(Event::Delivered { unsent, failures }) => (unsent, failures),
            None => (Vec::new(), desk.queues.keys().map(|user| (user.clone(), "a fault in Eyrie".into())).collect()),
        };
        desk.end(time);
        for (user, why) in failures {
            desk.queues.get_mut(&user).into_iter().for_each(|queue| queue.failed(&why, time));
            self.has_news = true;
        }
        for grant in unsent {
            self.handouts.take_back(&mut self.census, &grant.slot.key, &grant.claim);
        }
    }

    pub(crate) fn is_anybody_waiting(&self) -> bool {
        self.roster.queues().any(|(_, queue)| queue.is_waiting() || queue.requests.is_none())
    }

    /// Everybody who holds a slot or has jobs, some of them twice.
    pub(crate) fn users(&self) -> impl Iterator<Item = &str> {
        let submitters = self.roster.queues().filter(|(_, queue)| queue.has_jobs());
        self.census.tally.holders().chain(submitters.map(|(user, _)| user.as_str()))
    }

    /// Plans with every list that is known. What falls to a fresh list is handed out. What falls to an old one is set
    /// aside, and that list is read again.
    pub(crate) fn round(
        &mut self,
        negotiator: &Negotiator,
        portion: Portion,
        statistics: &mut Statistics,
    ) -> BTreeMap<Schedd, Letters> {
        let mut draft = self.draft(portion);
        let is_open = |role: &Role| matches!(role, Role::Free | Role::Preemptable(_));
        let offers: Vec<_> = if draft.needs_old_slots() {
            self.census.offers.values().collect()
        } else {
            self.census.new.iter().filter_map(|key| self.census.offers.get(key)).collect()
        };
        for offer in
            offers.into_iter().filter(|offer| is_open(&offer.reading.role) && !self.handouts.has(&offer.record.key))
        {
            draft.add_slot(&self.census, offer);
        }
        let plan = self.plan(negotiator, &mut draft);
        self.census.new.clear();
        (self.time, self.has_news, self.has_reservations, self.census.tally.is_relieved) =
            (draft.round.now, false, false, false);

        let handouts = self.handouts.keys().len();
        let mut letters = BTreeMap::<_, Letters>::new();
        for (index, award) in plan.awards.iter().enumerate() {
            if let Some(letter) = self.settle(&draft, index, award, statistics) {
                letters.entry(draft.schedds[index].clone()).or_default().push(letter);
            }
        }
        for queue in self.roster.desks.values_mut().flat_map(|desk| desk.queues.values_mut()) {
            if queue.freshness == Freshness::Fresh {
                queue.freshness = Freshness::Old;
            }
        }
        self.rotation += usize::from(self.handouts.keys().len() > handouts);
        self.update_accounts(negotiator);
        if portion == Portion::Whole {
            statistics.count_plan(&plan);
            self.note_plan(negotiator, &draft, &plan);
            self.mark_offline_slots(negotiator);
            // Stock's rounding leaves slots for the next cycle.
            self.census.tally.is_relieved = true;
        }
        self.publish(negotiator);
        letters
    }

    fn draft(&mut self, portion: Portion) -> Draft {
        let mut draft = Draft::new(&self.census, portion, self.rotation);
        let (now, is_relieved) = (Instant::now(), self.census.tally.is_relieved || self.has_reservations);
        let is_cycle = portion == Portion::Whole;
        draft.round.time_per_submitter = (!is_cycle).then_some(TIME_BETWEEN_CYCLES);
        // Where slots can be taken from them, those who only hold slots have a share too.
        let counts_holders = draft.round.policy.preemption.as_ref().is_some_and(Preemption::is_by_priority);
        for (schedd, desk) in &mut self.roster.desks {
            let is_silent = desk.silence(now).is_some();
            for (user, queue) in desk.queues.iter_mut().filter(|(_, queue)| queue.has_jobs()) {
                // Without matching on change, a list that has had its round is not read again before the next cycle.
                let is_served = !self.is_followed && queue.freshness == Freshness::Old && queue.is_waiting();
                if is_silent || queue.has_failed() {
                    // It misses this round's new slots.
                    queue.reasons.fill(None);
                } else if !is_cycle && (queue.out_of_time || is_served) {
                    continue;
                } else if is_cycle || counts_holders || queue.is_waiting() || queue.requests.is_none() {
                    draft.add_submitter(&self.census, schedd, user, queue, is_relieved);
                }
            }
        }
        draft
    }

    fn plan(&self, negotiator: &Negotiator, draft: &mut Draft) -> Plan {
        draft.close(&self.census, negotiator);
        let start = std::time::Instant::now();
        draft.round.plan(&|| if *negotiator.stopping.borrow() { Duration::MAX } else { start.elapsed() })
    }

    /// The letter to one submitter, if its list was fresh.
    fn settle(
        &mut self,
        draft: &Draft,
        index: usize,
        award: &Award,
        statistics: &mut Statistics,
    ) -> Option<(Waiting, Vec<Verdict>)> {
        let submitter = &draft.round.submitters[index];
        let (user, desk) = (&draft.users[submitter.account], self.roster.desks.get_mut(&draft.schedds[index])?);
        let (is_idle, queue) = (desk.busy_since().is_none(), desk.queues.get_mut(user)?);
        let Some(bid) = &submitter.requests else {
            self.has_reservations = true;
            return None;
        };
        let is_delivered = is_idle && queue.freshness == Freshness::Fresh;
        if award.out_of_time {
            statistics.note_out_of_time(user);
        }
        if is_delivered {
            statistics.count_award(&draft.schedds[index], user, queue.idle_jobs, award);
        }
        queue.settle(bid, award, is_delivered);
        if !is_delivered {
            self.has_reservations |= !award.matches.is_empty();
            self.census.new.extend(award.matches.iter().map(|found| draft.sources[found.slot].record.key.clone()));
            return None;
        }
        let waiting = Waiting { user: user.clone(), record: queue.record.clone() };
        let reasons = queue.reasons.iter().zip(bid.iter());
        let rejections: Vec<_> = reasons
            .filter_map(|(reason, request)| Some(Verdict::Rejection(request.ad.clone(), reason.clone()?)))
            .collect();
        let matches = award.matches.iter().filter_map(|found| {
            Some(Verdict::Match(bid[found.request].ad.clone(), self.hand_out(draft, index, found)?.into()))
        });
        Some((waiting, matches.chain(rejections).collect()))
    }

    fn hand_out(&mut self, draft: &Draft, index: usize, found: &Match) -> Option<Grant> {
        let account = draft.round.submitters[index].account;
        let (source, user, policy) = (&draft.sources[found.slot], &draft.users[account], &draft.round.policy);
        let claim = claims::of(&source.record).into_iter().nth(found.claim)?;
        tracing::debug!("matched {} to {user}", source.record.key);
        let charge = Charge {
            user: user.clone(),
            weight: found.cost,
            part: source.part.clone(),
            limits: found.limits.clone().unwrap_or_default(),
            is_promise: draft.round.slots[found.slot].holder.is_some(),
        };
        self.handouts.add(&mut self.census, &source.record, claim.clone(), charge);
        let posted = self.posted.entry(draft.schedds[index].clone()).or_default();
        posted.push((source.record.key.clone(), claim.clone()));
        Some(Grant {
            slot: source.record.clone(),
            claim,
            victims: found.victims.iter().map(|&child| source.children[child].clone()).collect(),
            limits: found.limits.clone(),
            policy: policy.clone(),
            group: draft.round.accounts[account].group,
            turn_of: found.group,
        })
    }

    /// An offline slot is matched only with jobs that no live one took, and costs nobody anything.
    fn mark_offline_slots(&mut self, negotiator: &Negotiator) {
        if !self.census.offers.values().any(|offer| offer.reading.role == Role::Offline) {
            return;
        }
        let mut draft = self.draft(Portion::Whole);
        (draft.round.portion, draft.round.time_per_submitter) = (Portion::Trickle, Some(TIME_BETWEEN_CYCLES));
        for requests in draft.round.submitters.iter_mut().filter_map(|submitter| submitter.requests.as_mut()) {
            Arc::make_mut(requests).iter_mut().for_each(|request| request.only_new = false);
        }
        for offer in self.census.offers.values().filter(|offer| offer.reading.role == Role::Offline) {
            draft.add_slot(&self.census, offer);
        }
        let plan = self.plan(negotiator, &mut draft);
        offline::mark(&negotiator.daemon, &draft, &plan);
    }

    fn note_plan(&self, negotiator: &Negotiator, draft: &Draft, plan: &Plan) {
        let mut accounts = negotiator.accounts.lock();
        for (user, &(share, weight)) in draft.users.iter().zip(&plan.shares).filter(|(_, (share, _))| *share > 0.0) {
            accounts.note_share(user, share, weight / share);
        }
        accounts.note_groups(&plan.groups, &self.census.settings.accounting);
    }

    fn update_accounts(&mut self, negotiator: &Negotiator) {
        let (tally, settings) = (&mut self.census.tally, &self.census.settings.accounting);
        let mut accounts = negotiator.accounts.lock();
        if !tally.changed.is_empty() {
            accounts.advance(eyrie_daemon::now(), settings.half_life);
            for user in std::mem::take(&mut tally.changed) {
                accounts.hold(&user, tally.held(&user).usage, settings);
            }
        }
        accounts.note_limits(tally.limits.iter().map(|(name, &amount)| (name.clone(), amount)).collect());
        tally.is_relieved |= std::mem::replace(&mut self.edits, accounts.edits()) != self.edits;
    }

    pub(crate) fn publish(&self, negotiator: &Negotiator) {
        let (settings, now, mut submitters) = (&self.census.settings, Instant::now(), Vec::new());
        let accounts = negotiator.accounts.lock();
        for (schedd, desk) in &self.roster.desks {
            let silence = desk
                .silence(now)
                .map(|time| Contact::Failed(format!("it has been silent for over {} s", time.as_secs())));
            let idle = desk.queues.iter().filter(|(_, queue)| queue.record.ad.int("IdleJobs") > Some(0));
            submitters.extend(idle.map(|(user, queue)| Finding {
                user: user.clone(),
                schedd_name: queue.record.ad.string("ScheddName").unwrap_or_default().into(),
                idle_jobs: queue.idle_jobs,
                protocols: Protocols::of(&schedd.address),
                contact: silence.clone().filter(|_| queue.has_jobs()).unwrap_or_else(|| queue.contact.clone()),
                priority: accounts.terms(user, &settings.accounting).priority,
                usage: self.census.tally.held(user).against_share(),
                group: settings.policy.groups.of(user),
                bound: queue.bound.clone(),
                requests: queue.requests.clone().unwrap_or_default(),
                reasons: queue.reasons.clone(),
                out_of_time: queue.out_of_time,
            }));
        }
        let (handed_out, significant) =
            (self.handouts.keys().cloned().collect(), census::listed(&self.census.significant));
        *negotiator.findings.lock() = Arc::new(Findings { time: self.time, submitters, handed_out, significant });
    }
}
