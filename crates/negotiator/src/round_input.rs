//! Puts the census, the roster and the accounts into the matchmaker's terms, and remembers what its indices stand for.

use std::sync::Arc;

use eyrie_host::hash::HashMap;
use eyrie_matchmaker::{ChildSlot, IpProtocols, RoundInput, RoundKind, SubmitterDemand, UserShare};
use eyrie_store::AdRecord;

use crate::slot_inventory::{OfferedSlot, SlotInventory, SlotRole};
use crate::submitters::{ScheddId, SubmitterState};
use crate::{Negotiator, claim_ids};

pub(crate) struct RoundBuilder {
    pub(crate) round: RoundInput,
    /// By account.
    pub(crate) users: Vec<String>,
    /// By submitter.
    pub(crate) schedds: Vec<ScheddId>,
    /// By slot.
    pub(crate) sources: Vec<SlotSource>,
    account_of: HashMap<String, usize>,
    partition_of: HashMap<String, usize>,
}

pub(crate) struct SlotSource {
    pub(crate) record: Arc<AdRecord>,
    pub(crate) partition: Option<String>,
    /// The claim id of each of the slot's children.
    pub(crate) children: Vec<String>,
}

impl RoundBuilder {
    pub(crate) fn new(inventory: &SlotInventory, kind: RoundKind, rotation: usize) -> Self {
        let round = RoundInput {
            now: eyrie_host::now(),
            policy: inventory.settings.policy.clone(),
            kind,
            rotation,
            pool: inventory.slot_usage.pool.clone(),
            least_weight: inventory.slot_usage.least_weight(),
            limits: inventory.slot_usage.limits.clone(),
            ..RoundInput::default()
        };
        let (users, schedds, sources, account_of, partition_of) = Default::default();
        Self { round, users, schedds, sources, account_of, partition_of }
    }

    /// The submitters of one schedd must be added one after another.
    pub(crate) fn add_submitter(
        &mut self,
        inventory: &SlotInventory,
        schedd: &ScheddId,
        user: &str,
        submitter: &SubmitterState,
        has_gained_room: bool,
    ) {
        let previous = self.round.submitters.last().filter(|_| self.schedds.last() == Some(schedd));
        let is_weighted = inventory.settings.weighted_demand;
        let is_cycle = self.round.kind == RoundKind::Cycle;
        // Slots tell of running jobs sooner than schedds do, but only if both are counted alike.
        let is_counted_alike = is_weighted && !self.round.policy.ignore_weights;
        let demand = SubmitterDemand {
            schedd: previous.map_or(self.schedds.len(), |previous| previous.schedd),
            account: self.account(user),
            protocols: IpProtocols::of(&schedd.address),
            demand: submitter.demand(is_weighted),
            running: (is_cycle && !is_counted_alike).then(|| submitter.running(is_weighted)),
            requests: submitter.round_requests(has_gained_room),
        };
        self.round.submitters.push(demand);
        self.schedds.push(schedd.clone());
    }

    /// Whether some request has not been refused by the slots that are not new.
    pub(crate) fn needs_old_slots(&self) -> bool {
        let mut requests =
            self.round.submitters.iter().flat_map(|demand| demand.requests.iter().flat_map(|all| all.iter()));
        requests.any(|request| request.count > 0 && !request.only_new)
    }

    pub(crate) fn add_slot(&mut self, inventory: &SlotInventory, OfferedSlot { record, slot, summary }: &OfferedSlot) {
        let mut slot = slot.clone();
        slot.is_new = inventory.new.contains(&record.key);
        if let SlotRole::Preemptable(holder) = &summary.role {
            slot.holder = Some(self.account(holder));
        }
        if let Some(partition) = &summary.partition {
            slot.partition = *self.partition_of.entry(partition.clone()).or_insert_with(|| {
                self.round.partitions.push(inventory.slot_usage.partition(partition));
                self.round.partitions.len() - 1
            });
        }
        let mut children = Vec::new();
        for (name, claim) in if inventory.children.is_empty() { Vec::new() } else { claim_ids::of_children(record) } {
            if let Some((ad, holder)) = inventory.children.get(name.as_str()).filter(|_| !claim.is_empty()) {
                slot.children.push(ChildSlot { ad: ad.clone(), holder: self.account(holder) });
                children.push(claim);
            }
        }
        self.round.slots.push(slot);
        self.sources.push(SlotSource { record: record.clone(), partition: summary.partition.clone(), children });
    }

    /// Fills in the accounts. It comes last.
    pub(crate) fn close(&mut self, inventory: &SlotInventory, negotiator: &Negotiator) {
        let accountant = negotiator.accountant.lock();
        let settings = &inventory.settings;
        let account = |user: &String| {
            let terms = accountant.terms(user, &settings.accounting);
            let usage = inventory.slot_usage.held(user).against_share();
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
