//! What the negotiator knows of the pool. All of it computes, so it is worked on off the I/O threads.

mod round;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::IpProtocols;
use eyrie_store::AdSnapshot;

use crate::last_round::{LastRound, ScheddContact, SubmitterReport};
use crate::pending_matches::{self, PendingMatches};
use crate::pool::PoolAds;
use crate::schedds::{ExchangeResult, FinishedExchange};
use crate::slot_inventory::{self, SlotInventory};
use crate::submitters::{ScheddId, SubmitterTable};
use crate::{Negotiator, NegotiatorSettings};

pub(crate) struct PoolState {
    pub(crate) inventory: SlotInventory,
    pub(crate) submitters: SubmitterTable,
    pub(crate) pending_matches: PendingMatches,
    /// The slot keys and claim ids that are on their way to each schedd.
    in_transit: BTreeMap<ScheddId, Vec<(Box<str>, String)>>,
    /// Whether changes are matched between cycles.
    is_followed: bool,
    /// Something has happened that may let an earlier request have a slot that it could not have before.
    pub(crate) needs_round: bool,
    /// Slots or shares are set aside for a schedd that has yet to send its list.
    has_reservations: bool,
    /// How many rounds have handed out a slot.
    rotation: usize,
    /// When matching last ran.
    time: i64,
    /// The accounts' count of edits, as last seen.
    edits: u64,
}

impl PoolState {
    pub(crate) fn new(settings: Arc<NegotiatorSettings>) -> Self {
        Self {
            inventory: SlotInventory::take(AdSnapshot::default(), settings, 0),
            submitters: SubmitterTable::default(),
            pending_matches: PendingMatches::default(),
            in_transit: BTreeMap::new(),
            is_followed: false,
            needs_round: false,
            has_reservations: false,
            rotation: 0,
            time: 0,
            edits: 0,
        }
    }

    /// Takes stock of the whole pool, and brings the accounts up to date.
    pub(crate) fn begin_cycle(
        &mut self,
        negotiator: &Negotiator,
        pool: PoolAds,
        settings: Arc<NegotiatorSettings>,
        is_followed: bool,
    ) {
        let now = eyrie_host::now();
        let had_warning = self.inventory.warning.is_some();
        self.inventory = SlotInventory::take(pool.slots, settings.clone(), now);
        if let Some(warning) = self.inventory.warning.as_ref().filter(|_| !had_warning) {
            tracing::warn!("{warning}");
        }
        self.is_followed = is_followed;
        if !is_followed {
            self.inventory.stop_following();
        }
        self.pending_matches.charge_all(&mut self.inventory);
        let settling = if is_followed { pending_matches::PSLOT_SETTLING_TIME } else { Duration::ZERO };
        self.pending_matches.review(&mut self.inventory, settling, Instant::now());
        self.submitters.renew(pool.submitters, &settings, now);

        let mut accountant = negotiator.accountant.lock();
        accountant.advance(now, settings.accounting.half_life);
        accountant
            .rebuild(self.users().map(|user| (user, self.inventory.slot_usage.held(user).usage)), &settings.accounting);
        self.inventory.slot_usage.changed.clear();
    }

    /// Catches up with the collector.
    pub(crate) fn follow(&mut self, negotiator: &Negotiator, slots: Option<AdSnapshot>, submitter_ads: AdSnapshot) {
        if self.submitters.follow(submitter_ads, &self.inventory.settings, eyrie_host::now()) {
            // A submitter that has left, or wants less, leaves its share to the others.
            self.inventory.slot_usage.has_gained_room = true;
            self.needs_round |= self.has_reservations;
            self.publish(negotiator);
        }
        let Some(slots) = slots else { return };
        let significant = self.inventory.significant.len();
        self.inventory.follow(slots);
        if self.inventory.significant.len() > significant {
            self.submitters.outdate();
        }
        let handed_out = self.pending_matches.keys().len();
        self.pending_matches.review(&mut self.inventory, pending_matches::PSLOT_SETTLING_TIME, Instant::now());
        if self.pending_matches.keys().len() < handed_out {
            self.publish(negotiator);
        }
        self.update_accounts(negotiator);

        let has_arrivals = std::mem::take(&mut self.inventory.has_arrivals);
        if self.is_anybody_waiting() {
            let is_held_back = || self.submitters.iter().any(|(_, submitter)| submitter.is_held_back());
            self.needs_round |= has_arrivals || (self.inventory.slot_usage.has_gained_room && is_held_back());
        } else {
            self.inventory.new.clear();
        }
    }

    /// Takes note of how a conversation has ended.
    pub(crate) fn finish_exchange(&mut self, FinishedExchange { schedd, event, time }: FinishedExchange) {
        for (key, claim) in self.in_transit.remove(&schedd).unwrap_or_default() {
            self.pending_matches.note_sent(&key, &claim, time);
        }
        let schedd_state = self.submitters.schedds.entry(schedd).or_default();
        let (unsent, failures) = match event {
            Some(ExchangeResult::Answered(answer)) => {
                self.needs_round = true;
                return schedd_state.answered(*answer, &self.inventory.significant, time);
            }
            Some(ExchangeResult::Delivered { unsent, failures }) => (unsent, failures),
            None => (
                Vec::new(),
                schedd_state.submitters.keys().map(|user| (user.clone(), "a fault in Eyrie".into())).collect(),
            ),
        };
        schedd_state.end(time);
        for (user, why) in failures {
            schedd_state.submitters.get_mut(&user).into_iter().for_each(|submitter| submitter.failed(&why, time));
            self.needs_round = true;
        }
        for slot_match in unsent {
            self.pending_matches.cancel(&mut self.inventory, &slot_match.slot.key, &slot_match.claim);
        }
    }

    pub(crate) fn is_anybody_waiting(&self) -> bool {
        self.submitters.iter().any(|(_, submitter)| submitter.is_waiting() || submitter.requests.is_none())
    }

    /// Everybody who holds a slot or has jobs, some of them twice.
    pub(crate) fn users(&self) -> impl Iterator<Item = &str> {
        let submitters = self.submitters.iter().filter(|(_, submitter)| submitter.has_jobs());
        self.inventory.slot_usage.holders().chain(submitters.map(|(user, _)| user.as_str()))
    }

    fn update_accounts(&mut self, negotiator: &Negotiator) {
        let slot_usage = &mut self.inventory.slot_usage;
        let settings = &self.inventory.settings.accounting;
        let mut accountant = negotiator.accountant.lock();
        if !slot_usage.changed.is_empty() {
            accountant.advance(eyrie_host::now(), settings.half_life);
            for user in std::mem::take(&mut slot_usage.changed) {
                accountant.set_usage(&user, slot_usage.held(&user).usage, settings);
            }
        }
        accountant.note_limits(slot_usage.limits.iter().map(|(name, &amount)| (name.clone(), amount)).collect());
        slot_usage.has_gained_room |= std::mem::replace(&mut self.edits, accountant.edits()) != self.edits;
    }

    fn publish(&self, negotiator: &Negotiator) {
        let settings = &self.inventory.settings;
        let now = Instant::now();
        let mut submitters = Vec::new();
        let accountant = negotiator.accountant.lock();
        for (schedd, schedd_state) in &self.submitters.schedds {
            let silence = schedd_state
                .silence(now)
                .map(|time| ScheddContact::Failed(format!("it has been silent for over {} s", time.as_secs())));
            let idle =
                schedd_state.submitters.iter().filter(|(_, submitter)| submitter.record.ad.int("IdleJobs") > Some(0));
            submitters.extend(idle.map(|(user, submitter)| SubmitterReport {
                user: user.clone(),
                schedd_name: submitter.record.ad.string("ScheddName").unwrap_or_default().into(),
                idle_jobs: submitter.idle_jobs,
                protocols: IpProtocols::of(&schedd.address),
                contact: silence.clone().filter(|_| submitter.has_jobs()).unwrap_or_else(|| submitter.contact.clone()),
                priority: accountant.terms(user, &settings.accounting).priority,
                usage: self.inventory.slot_usage.held(user).against_share(),
                group: settings.policy.groups.of(user),
                bound: submitter.bound.clone(),
                requests: submitter.requests.clone().unwrap_or_default(),
                reasons: submitter.reasons.clone(),
                out_of_time: submitter.out_of_time,
            }));
        }
        let handed_out = self.pending_matches.keys().cloned().collect();
        let significant = slot_inventory::listed(&self.inventory.significant);
        *negotiator.last_round.lock() = Arc::new(LastRound { time: self.time, submitters, handed_out, significant });
    }
}
