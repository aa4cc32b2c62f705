//! Puts the census, the roster and the accounts into the matchmaker's terms, and remembers what its indices stand for.

use std::sync::Arc;

use eyrie_host::hash::HashMap;
use eyrie_matchmaker::{ChildSlot, IpProtocols, RoundExtent, RoundInput, SubmitterDemand, UserShare};
use eyrie_store::AdRecord;

use crate::census::{Census, Offer, Role};
use crate::roster::{Queue, Schedd};
use crate::{Negotiator, claims};

pub(crate) struct Draft {
    pub(crate) round: RoundInput,
    /// By account.
    pub(crate) users: Vec<String>,
    /// By submitter.
    pub(crate) schedds: Vec<Schedd>,
    /// By slot.
    pub(crate) sources: Vec<Source>,
    account_of: HashMap<String, usize>,
    part_of: HashMap<String, usize>,
}

pub(crate) struct Source {
    pub(crate) record: Arc<AdRecord>,
    pub(crate) part: Option<String>,
    /// The claim id of each of the slot's children.
    pub(crate) children: Vec<String>,
}

impl Draft {
    pub(crate) fn new(census: &Census, portion: RoundExtent, rotation: usize) -> Self {
        let round = RoundInput {
            now: eyrie_host::now(),
            policy: census.settings.policy.clone(),
            portion,
            rotation,
            pool: census.tally.pool.clone(),
            least_weight: census.tally.least_weight(),
            limits: census.tally.limits.clone(),
            ..RoundInput::default()
        };
        let (users, schedds, sources, account_of, part_of) = Default::default();
        Self { round, users, schedds, sources, account_of, part_of }
    }

    /// The submitters of one schedd must be added one after another.
    pub(crate) fn add_submitter(
        &mut self,
        census: &Census,
        schedd: &Schedd,
        user: &str,
        queue: &Queue,
        is_relieved: bool,
    ) {
        let previous = self.round.submitters.last().filter(|_| self.schedds.last() == Some(schedd));
        let is_weighted = census.settings.weighted_demand;
        let is_cycle = self.round.portion == RoundExtent::Whole;
        // Slots tell of running jobs sooner than schedds do, but only if both are counted alike.
        let is_counted_alike = is_weighted && !self.round.policy.ignore_weights;
        let submitter = SubmitterDemand {
            schedd: previous.map_or(self.schedds.len(), |previous| previous.schedd),
            account: self.account(user),
            protocols: IpProtocols::of(&schedd.address),
            demand: queue.demand(is_weighted),
            running: (is_cycle && !is_counted_alike).then(|| queue.running(is_weighted)),
            requests: queue.bid(is_relieved),
        };
        self.round.submitters.push(submitter);
        self.schedds.push(schedd.clone());
    }

    /// Whether some request has not been refused by the slots that are not new.
    pub(crate) fn needs_old_slots(&self) -> bool {
        let mut requests =
            self.round.submitters.iter().flat_map(|submitter| submitter.requests.iter().flat_map(|all| all.iter()));
        requests.any(|request| request.count > 0 && !request.only_new)
    }

    pub(crate) fn add_slot(&mut self, census: &Census, Offer { record, slot, reading }: &Offer) {
        let mut slot = slot.clone();
        slot.is_new = census.new.contains(&record.key);
        if let Role::Preemptable(holder) = &reading.role {
            slot.holder = Some(self.account(holder));
        }
        if let Some(part) = &reading.part {
            slot.part = *self.part_of.entry(part.clone()).or_insert_with(|| {
                self.round.parts.push(census.tally.part(part));
                self.round.parts.len() - 1
            });
        }
        let mut children = Vec::new();
        for (name, claim) in if census.children.is_empty() { Vec::new() } else { claims::of_children(record) } {
            if let Some((ad, holder)) = census.children.get(name.as_str()).filter(|_| !claim.is_empty()) {
                slot.children.push(ChildSlot { ad: ad.clone(), holder: self.account(holder) });
                children.push(claim);
            }
        }
        self.round.slots.push(slot);
        self.sources.push(Source { record: record.clone(), part: reading.part.clone(), children });
    }

    /// Fills in the accounts. It comes last.
    pub(crate) fn close(&mut self, census: &Census, negotiator: &Negotiator) {
        let accounts = negotiator.accounts.lock();
        let settings = &census.settings;
        let account = |user: &String| {
            let terms = accounts.terms(user, &settings.accounting);
            let usage = census.tally.held(user).against_share();
            let group = settings.policy.groups.of(user);
            UserShare { priority: terms.priority, usage, floor: terms.floor, ceiling: terms.ceiling, group }
        };
        self.round.accounts = self.users.iter().map(account).collect();
    }

    fn account(&mut self, user: &str) -> usize {
        self.account_of.get(user).copied().unwrap_or_else(|| {
            self.account_of.insert(user.to_owned(), self.users.len());
            self.users.push(user.to_owned());
            self.users.len() - 1
        })
    }
}
