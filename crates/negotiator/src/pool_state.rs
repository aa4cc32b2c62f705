//! What the negotiator knows of the pool: its slots, its submitters and the pending matches.
//!
//! Keeping this up to date computes, so it happens away from the I/O threads. `round` matches on it.

mod round;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_matchmaker::IpProtocols;
use eyrie_store::AdSnapshot;
use eyrie_why::ScheddContact;

use crate::last_round::{LastRound, SubmitterReport};
use crate::pending_matches::{self, PendingMatches};
use crate::pool::PoolAds;
use crate::schedds::{ExchangeResult, FinishedExchange, NegotiateError, ScheddId};
use crate::settings::NegotiatorSettings;
use crate::shared::SharedState;
use crate::slot_inventory::{self, SlotInventory};
use crate::submitters::SubmitterTable;

pub(crate) struct PoolState {
    pub(crate) inventory: SlotInventory,
    pub(crate) submitters: SubmitterTable,
    pub(crate) pending_matches: PendingMatches,
    /// The slot keys and claim ids that are on their way to each schedd.
    in_transit: BTreeMap<ScheddId, Vec<(Box<str>, String)>>,
    mode: MatchingMode,
    /// Whether something has happened that may get a waiting request a slot, so that a round is worth running.
    pub(crate) needs_round: bool,
    /// Whether the last round set slots or shares aside for a submitter whose requests had yet to be read.
    has_reservations: bool,
    /// How many rounds have handed out a slot.
    rotation: usize,
    /// When matching last ran, in Unix time.
    time: i64,
    /// The accountant's count of edits, as last seen.
    edits: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MatchingMode {
    /// The collector is in this process, and its changes are matched between cycles.
    OnChange,
    /// As in HTCondor, the pool is read only at the start of a cycle.
    CyclesOnly,
}

impl PoolState {
    pub(crate) fn new(settings: Arc<NegotiatorSettings>) -> Self {
        Self {
            inventory: SlotInventory::take(AdSnapshot::default(), settings, 0),
            submitters: SubmitterTable::default(),
            pending_matches: PendingMatches::default(),
            in_transit: BTreeMap::new(),
            mode: MatchingMode::CyclesOnly,
            needs_round: false,
            has_reservations: false,
            rotation: 0,
            time: 0,
            edits: 0,
        }
    }

    /// Starts a cycle: reads the whole pool afresh, and has the accountant update the priorities.
    pub(crate) fn begin_cycle(
        &mut self,
        shared: &SharedState,
        pool: PoolAds,
        settings: Arc<NegotiatorSettings>,
        mode: MatchingMode,
    ) {
        let now = eyrie_host::now();
        let had_warning = self.inventory.warning.is_some();
        self.inventory = SlotInventory::take(pool.slots, settings.clone(), now);
        if !had_warning && let Some(warning) = &self.inventory.warning {
            tracing::warn!("{warning}");
        }
        self.mode = mode;
        if mode == MatchingMode::CyclesOnly {
            self.inventory.stop_following();
        }
        self.pending_matches.charge_all(&mut self.inventory);
        let settling = match mode {
            MatchingMode::OnChange => pending_matches::PSLOT_SETTLING_TIME,
            MatchingMode::CyclesOnly => Duration::ZERO,
        };
        self.pending_matches.review(&mut self.inventory, settling, Instant::now());
        self.submitters.renew(pool.submitters, &settings, now);

        let mut accountant = shared.accountant.lock();
        accountant.advance(now, settings.accounting.half_life);
        accountant
            .rebuild(self.users().map(|user| (user, self.inventory.slot_usage.held(user).usage)), &settings.accounting);
        self.inventory.slot_usage.changed.clear();
    }

    /// Catches up with the collector's changes between cycles. Without `slots`, only submitters are looked at.
    pub(crate) fn follow(&mut self, shared: &SharedState, slots: Option<AdSnapshot>, submitter_ads: AdSnapshot) {
        if self.submitters.follow(submitter_ads, &self.inventory.settings, eyrie_host::now()) {
            // A submitter that has left, or wants less, leaves its share to the others.
            self.inventory.slot_usage.has_gained_room = true;
            self.needs_round |= self.has_reservations;
            self.publish(shared);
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
            self.publish(shared);
        }
        self.update_accounts(shared);

        let has_arrivals = std::mem::take(&mut self.inventory.has_arrivals);
        if self.is_anybody_waiting() {
            let is_held_back = || self.submitters.iter().any(|(_, submitter)| submitter.is_held_back());
            self.needs_round |= has_arrivals || (self.inventory.slot_usage.has_gained_room && is_held_back());
        } else {
            self.inventory.new.clear();
        }
    }

    /// Takes in the result of an exchange with a schedd.
    pub(crate) fn finish_exchange(&mut self, FinishedExchange { schedd, result, time }: FinishedExchange) {
        for (key, claim) in self.in_transit.remove(&schedd).unwrap_or_default() {
            self.pending_matches.note_sent(&key, &claim, time);
        }
        let schedd_state = self.submitters.schedds.entry(schedd).or_default();
        let (unsent, failures) = match result {
            Some(ExchangeResult::Answered(answer)) => {
                self.needs_round = true;
                return schedd_state.answered(*answer, &self.inventory.significant, time);
            }
            Some(ExchangeResult::Delivered { unsent, failures }) => (unsent, failures),
            None => (
                Vec::new(),
                schedd_state.submitters.keys().map(|user| (user.clone(), Arc::new(NegotiateError::Panicked))).collect(),
            ),
        };
        schedd_state.end(time);
        for (user, why) in failures {
            if let Some(submitter) = schedd_state.submitters.get_mut(&user) {
                submitter.failed(&why.to_string(), time);
            }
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

    /// Tells the accountant of the usage that has changed, and notices an administrator's edits.
    fn update_accounts(&mut self, shared: &SharedState) {
        let slot_usage = &mut self.inventory.slot_usage;
        let settings = &self.inventory.settings.accounting;
        let mut accountant = shared.accountant.lock();
        if !slot_usage.changed.is_empty() {
            accountant.advance(eyrie_host::now(), settings.half_life);
            for user in std::mem::take(&mut slot_usage.changed) {
                accountant.set_usage(&user, slot_usage.held(&user).usage, settings);
            }
        }
        accountant.note_limits(slot_usage.limits.iter().map(|(name, &amount)| (name.clone(), amount)).collect());
        if accountant.edits() != self.edits {
            self.edits = accountant.edits();
            slot_usage.has_gained_room = true;
        }
    }

    /// Records the state of each submitter for `eyrie why`.
    fn publish(&self, shared: &SharedState) {
        let settings = &self.inventory.settings;
        let now = Instant::now();
        let mut submitters = Vec::new();
        let accountant = shared.accountant.lock();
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
                contact: match &silence {
                    Some(silence) if submitter.has_jobs() => silence.clone(),
                    _ => submitter.contact.clone(),
                },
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
        *shared.last_round.lock() = Arc::new(LastRound { time: self.time, submitters, handed_out, significant });
    }
}
