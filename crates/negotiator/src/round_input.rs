//! Puts the slots, the submitters and their accounts into the matchmaker's terms, and remembers what its indices stand
//! for.

use std::sync::Arc;

use eyrie_host::hash::HashMap;
use eyrie_matchmaker::{ChildSlot, IpProtocols, RoundInput, RoundKind, SubmitterDemand, UserShare};
use eyrie_store::AdRecord;

use crate::accountant::Accountant;
use crate::claim_ids;
use crate::schedds::ScheddId;
use crate::settings::DemandUnit;
use crate::slot_inventory::{OfferedSlot, SlotInventory, SlotRole};
use crate::submitters::{RetryScope, SubmitterState};

pub(crate) struct RoundBuilder {
    pub(crate) round: RoundInput,
    /// The name of each of the round's accounts.
    pub(crate) users: Vec<String>,
    /// The schedd of each of its submitters.
    pub(crate) schedds: Vec<ScheddId>,
    /// Where each of its slots came from.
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
        Self {
            round,
            users: Vec::new(),
            schedds: Vec::new(),
            sources: Vec::new(),
            account_of: HashMap::default(),
            partition_of: HashMap::default(),
        }
    }

    /// Adds a submitter with its requests. Those of one schedd must be added one after another.
    pub(crate) fn add_submitter(
        &mut self,
        inventory: &SlotInventory,
        schedd: &ScheddId,
        user: &str,
        submitter: &SubmitterState,
        retry: RetryScope,
    ) {
        let previous = if self.schedds.last() == Some(schedd) { self.round.submitters.last() } else { None };
        let unit = inventory.settings.demand_unit;
        let is_cycle = self.round.kind == RoundKind::Cycle;
        // Slot ads show a running job sooner than submitter ads do, but can stand in for them only if both count in
        // slot weight.
        let is_counted_alike = unit == DemandUnit::SlotWeight && !self.round.policy.ignore_weights;
        let demand = SubmitterDemand {
            schedd: previous.map_or(self.schedds.len(), |previous| previous.schedd),
            account: self.account(user),
            protocols: IpProtocols::of(&schedd.address),
            demand: submitter.demand(unit),
            running: (is_cycle && !is_counted_alike).then(|| submitter.running(unit)),
            requests: submitter.round_requests(retry),
        };
        self.round.submitters.push(demand);
        self.schedds.push(schedd.clone());
    }

    /// Whether some request must be tried on every slot, and not only on those that are new.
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
        let dynamic_slots = if inventory.children.is_empty() { Vec::new() } else { claim_ids::of_children(record) };
        for (name, claim) in dynamic_slots {
            if !claim.is_empty()
                && let Some((ad, holder)) = inventory.children.get(name.as_str())
            {
                slot.children.push(ChildSlot { ad: ad.clone(), holder: self.account(holder) });
                children.push(claim);
            }
        }
        self.round.slots.push(slot);
        self.sources.push(SlotSource { record: record.clone(), partition: summary.partition.clone(), children });
    }

    /// Fills in the priority and usage of every user. Call it after all submitters and slots have been added.
    pub(crate) fn close(&mut self, inventory: &SlotInventory, accountant: &Accountant) {
        let settings = &inventory.settings;
        let account = |user: &String| {
            let terms = accountant.terms(user, &settings.accounting);
            let usage = inventory.slot_usage.held(user).against_share();
            let group = settings.policy.groups.of(user);
            UserShare { priority: terms.priority, usage, floor: terms.floor, ceiling: terms.ceiling, group }
        };
        self.round.accounts = self.users.iter().map(account).collect();
    }

    /// The index of a user's account, which is added if it is new.
    fn account(&mut self, user: &str) -> usize {
        self.account_of.get(user).copied().unwrap_or_else(|| {
            self.account_of.insert(user.to_owned(), self.users.len());
            self.users.push(user.to_owned());
            self.users.len() - 1
        })
    }
}
