//! What the negotiator knows of the pool. All of it computes, so it is worked on off the I/O threads.

mod round;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::IpProtocols;
use eyrie_store::AdSnapshot;

use crate::census::{self, Census};
use crate::findings::{Contact, Finding, Findings};
use crate::handouts::{self, Handouts};
use crate::pool::Pool;
use crate::roster::{Roster, Schedd};
use crate::schedds::{Ending, Event};
use crate::{Negotiator, NegotiatorSettings};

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

impl Market {
    pub(crate) fn new(settings: Arc<NegotiatorSettings>) -> Self {
        Self {
            census: Census::take(AdSnapshot::default(), settings, 0),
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
    pub(crate) fn survey(
        &mut self,
        negotiator: &Negotiator,
        pool: Pool,
        settings: Arc<NegotiatorSettings>,
        is_followed: bool,
    ) {
        let now = eyrie_host::now();
        let had_warning = self.census.warning.is_some();
        self.census = Census::take(pool.slots, settings.clone(), now);
        if let Some(warning) = self.census.warning.as_ref().filter(|_| !had_warning) {
            tracing::warn!("{warning}");
        }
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
    pub(crate) fn follow(&mut self, negotiator: &Negotiator, slots: Option<AdSnapshot>, submitters: AdSnapshot) {
        if self.roster.follow(submitters, &self.census.settings, eyrie_host::now()) {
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
        let handed_out = self.handouts.keys().len();
        self.handouts.review(&mut self.census, handouts::SETTLING, Instant::now());
        if self.handouts.keys().len() < handed_out {
            self.publish(negotiator);
        }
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

    fn update_accounts(&mut self, negotiator: &Negotiator) {
        let tally = &mut self.census.tally;
        let settings = &self.census.settings.accounting;
        let mut accounts = negotiator.accounts.lock();
        if !tally.changed.is_empty() {
            accounts.advance(eyrie_host::now(), settings.half_life);
            for user in std::mem::take(&mut tally.changed) {
                accounts.hold(&user, tally.held(&user).usage, settings);
            }
        }
        accounts.note_limits(tally.limits.iter().map(|(name, &amount)| (name.clone(), amount)).collect());
        tally.is_relieved |= std::mem::replace(&mut self.edits, accounts.edits()) != self.edits;
    }

    fn publish(&self, negotiator: &Negotiator) {
        let settings = &self.census.settings;
        let now = Instant::now();
        let mut submitters = Vec::new();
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
                protocols: IpProtocols::of(&schedd.address),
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
        let handed_out = self.handouts.keys().cloned().collect();
        let significant = census::listed(&self.census.significant);
        *negotiator.findings.lock() = Arc::new(Findings { time: self.time, submitters, handed_out, significant });
    }
}
