//! The ads of the slots, and of the startd itself.

use eyrie_classad::{Ad, AdBuilder, Secrets, Value};
use eyrie_job::attr;

use super::derived_attributes::describe_latches;
use super::state::Machine;
use crate::activation::{Activation, JobTimes};
use crate::claim::StartdClaim;
use crate::resources::{Resources, STANDARD_RESOURCES};
use crate::slot::{Slot, SlotKind, SlotState};
use crate::slot_id::SlotId;

/// What a partitionable slot lists of each of its dynamic slots as `Child<name>`, besides their resources.
const CHILD_ATTRIBUTES: [&str; 10] = [
    "Name",
    "DSlotId",
    "State",
    "Activity",
    "EnteredCurrentState",
    "CurrentRank",
    "RemoteOwner",
    "RemoteUser",
    "AccountingGroup",
    "RetirementTimeRemaining",
];

/// What a slot shows of its job's usage, whatever `STARTD_JOB_ATTRS` lists.
const USAGE_ATTRIBUTES: [&str; 9] = [
    "ImageSize",
    "ResidentSetSize",
    "MemoryUsage",
    "DiskUsage",
    "ScratchDirFileCount",
    "CpusUsage",
    "NumPids",
    "JobPid",
    "CgroupEnforced",
];

impl Machine {
    /// The slot's ad as the policy and jobs see it. It lacks a partitionable slot's lists, which only a collector needs.
    pub(crate) fn slot_ad(&self, id: SlotId) -> Ad {
        self.cron_ads.describe_slot(id, |cron_ads| self.slot_ad_with(id, cron_ads))
    }

    /// The slot's whole ad, and its claim ids.
    pub(crate) fn ad_for_collector(&self, id: SlotId) -> Option<(Ad, Secrets)> {
        let slot = self.slots.get(&id)?;
        let ad = self.slot_ad(id);
        let claim_id = slot.advertised_id.text.expose();
        let secrets = Secrets::of("ClaimId", claim_id).merged(&Secrets::of("Capability", claim_id));
        if slot.kind != SlotKind::Partitionable {
            return Some((ad, secrets));
        }
        let children = self.slots.range(id.children());
        let child_ads = Vec::from_iter(children.clone().map(|(id, _)| self.slot_ad(*id)));
        let names = CHILD_ATTRIBUTES.into_iter().chain(self.settings.child_attributes.iter().map(String::as_str));
        let mut ad = ad.edit();
        for name in names.chain(slot.resources.all.iter().map(|resource| &*resource.name)) {
            ad.set(&format!("Child{name}"), Value::from_iter(child_ads.iter().map(|child| child.value(name))));
        }
        ad.set("PslotRollupInformation", true);
        let child_claim_ids = children
            .map(|(_, child)| child.claim.as_ref().map_or(&child.advertised_id, |claim| &claim.id).text.expose());
        Some((ad.build(), secrets.merged(&Secrets::list("ChildClaimIds", child_claim_ids))))
    }

    /// The ad of the startd itself, whose `MyType` is `StartD`.
    pub(crate) fn daemon_ad(&self) -> Ad {
        let mut ad = self.host_ad.edit();
        self.describe_drain(&mut ad);
        for (index, resource) in self.layout.total.all.iter().enumerate() {
            let claimed = self.slots.values().filter(|slot| slot.claim.is_some());
            let in_use: i64 = claimed.map(|slot| slot.resources.all[index].amount).sum();
            ad.set(&format!("TotalInUse{}", resource.name), in_use);
        }
        if let Some(reason) = self.disk_faults.values().next() {
            ad.set("EyrieScratchFault", reason.as_str());
        }
        ad.set("MyType", "StartD").set("Name", self.name.as_str()).set("TotalSlots", self.slots.len() as i64).build()
    }

    /// Rebuilds the attributes that all slots have in common. `measured` has those that come from outside the machine.
    pub(crate) fn describe_host(&mut self, mut measured: AdBuilder, load: f64) {
        let total = &self.layout.total;
        let mut ad = self.settings.host_facts.edit();
        ad.merge(&measured.set("TotalLoadAvg", load).build()).set("MyType", "Machine").set("TargetType", "Job");
        let custom_names = total.custom().iter().map(|resource| &*resource.name);
        let names = Vec::from_iter(STANDARD_RESOURCES.into_iter().chain(["Swap"]).chain(custom_names));
        ad.set("MachineResources", names.join(" "));
        let jobs_load = self.slots.values().map(cores_in_use).fold(0.0, |sum, cores| sum + cores);
        ad.set("TotalCondorLoadAvg", jobs_load);
        for resource in total.custom() {
            ad.set(&format!("Detected{}", resource.name), resource.amount);
        }
        ad.set_text("WithinResourceLimits", &within_resource_limits(total));
        self.add_totals(&mut ad);
        let ad = ad.build();
        // Built from nothing, the ad is a base that the slots' ads can share.
        self.host_ad = Ad::builder().merge(&ad).set("StartdIpAddr", ad.value("MyAddress")).build();
        self.divide_owner_load(load - jobs_load);
        for id in self.slot_ids() {
            self.update_cross_slot_attributes(id);
        }
    }

    /// Brings up to date the totals and statistics that all slots show. It visits each slot.
    pub(crate) fn describe_totals(&mut self) {
        let mut ad = self.host_ad.edit();
        self.add_totals(&mut ad);
        self.host_ad = ad.build();
    }

    fn add_totals(&self, ad: &mut AdBuilder) {
        for resource in &self.layout.total.all {
            ad.set(&format!("Total{}", resource.name), resource.amount);
        }
        self.statistics.describe(self.now, ad);
        self.describe_drain_costs(ad);
    }

    /// The load that no job accounts for fills the cores of the owner's slots first, then idle ones, and those of jobs last.
    fn divide_owner_load(&mut self, load: f64) {
        let mut left = load.max(0.0);
        let mut slots = Vec::from_iter(self.slots.values_mut());
        slots.sort_by_key(|slot| slot.state.min(SlotState::Matched));
        for slot in slots {
            slot.owner_load = left.min(slot.resources.cpus() as f64);
            left -= slot.owner_load;
        }
    }

    /// The startd's own attributes are set last, so that neither the config nor a cron job can forge them.
    fn slot_ad_with(&self, id: SlotId, cron_ads: &[&Ad]) -> Ad {
        let Some(slot) = self.slots.get(&id) else { return Ad::default() };
        let mut ad = self.host_ad.edit();
        ad.merge(&slot.config.attributes).merge(&self.cross_slot_ad);
        for cron_ad in cron_ads {
            ad.merge(cron_ad);
        }
        ad.set("Name", &*slot.name).set("SlotID", id.number as i64).set("SlotType", slot.kind.name());
        ad.set("SlotTypeID", self.layout.slots[id.layout_index()].slot_type as i64);
        ad.set("State", slot.state.name()).set("Activity", slot.state.activity());
        ad.set("EnteredCurrentState", slot.entered_state_at).set("EnteredCurrentActivity", slot.entered_activity_at);
        ad.set("TotalSlots", self.slots.len() as i64).set("MyCurrentTime", self.now);
        // The other statistics may lag, but a `START` may count on this one being exact.
        ad.set("JobStarts", self.statistics.job_starts.total());
        self.describe_times(id, slot, &mut ad);
        describe_latches(slot, &mut ad);
        self.describe_resources(id, slot, &mut ad);
        self.describe_disk_faults(slot, &mut ad);

        ad.set_text("Requirements", self.requirements(slot)).set("NumPids", 0).set("AcceptedWhileDraining", false);
        if let Some(start) = self.drain.as_ref().and_then(|drain| drain.start.as_ref()) {
            ad.set_expr("Start", start);
        }
        self.describe_drain(&mut ad);
        ad.set("CurrentRank", slot.claim.as_ref().map_or(0.0, |claim| claim.rank)).set("RetirementTimeRemaining", 0);
        if let Some(claim) = &slot.claim {
            self.describe_claim(claim, &mut ad);
        }
        if let Some(preempting) = &slot.preempting {
            describe_preempting_claim(&preempting.claim, &mut ad);
        }
        ad.build()
    }

    fn requirements(&self, slot: &Slot) -> &'static str {
        let is_closed = self.shutdown.is_some()
            || slot.advertised_id.is_void()
            || self.drain.as_ref().is_some_and(|drain| drain.start.is_none() || slot.claim.is_some())
            || matches!(slot.state, SlotState::Matched | SlotState::Vacating | SlotState::Killing);
        if is_closed {
            "false"
        } else if self.disk_faults.is_empty() {
            "START && WithinResourceLimits"
        } else {
            "EyrieScratchTakesJob && START && WithinResourceLimits"
        }
    }

    fn describe_resources(&self, id: SlotId, slot: &Slot, ad: &mut AdBuilder) {
        let totals = match slot.kind {
            SlotKind::Partitionable => &self.layout.slots[id.layout_index()].resources,
            SlotKind::Static | SlotKind::Dynamic => &slot.resources,
        };
        for (resource, total) in slot.resources.all.iter().zip(&totals.all) {
            ad.set(&resource.name, resource.amount).set(&format!("TotalSlot{}", resource.name), total.amount);
            if let Some(ids) = total.assigned_ids() {
                ad.set(&format!("Assigned{}", resource.name), ids);
            }
        }
        match slot.kind {
            SlotKind::Static => {}
            SlotKind::Partitionable => {
                ad.set("PartitionableSlot", true);
                ad.set("NumDynamicSlots", self.slots.range(id.children()).count() as i64);
                ad.set("NumDynamicSlotsTime", slot.children_changed_at);
            }
            SlotKind::Dynamic => {
                ad.set("DynamicSlot", true).set("DSlotId", id.dynamic as i64).set("ParentSlotId", id.number as i64);
            }
        }
        let virtual_memory = if id.is_dynamic() { 0 } else { self.host_ad.int("TotalVirtualMemory").unwrap_or(0) };
        ad.set("VirtualMemory", virtual_memory / self.layout.slots.len() as i64);
        let in_hundredths = |load: f64| (load * 100.0).round() / 100.0;
        ad.set("CondorLoadAvg", in_hundredths(cores_in_use(slot)));
        ad.set("LoadAvg", in_hundredths(cores_in_use(slot) + slot.owner_load));
    }

    fn describe_times(&self, id: SlotId, slot: &Slot, ad: &mut AdBuilder) {
        for &state in slot.past_states.keys().filter(|state| **state != slot.state).chain([&slot.state]) {
            let seconds = slot.time_in(state, self.now);
            if seconds > 0 {
                ad.set(&format!("TotalTime{}{}", state.name(), state.activity()), seconds);
            }
        }
        let keyboard = &self.settings.keyboard;
        for (name, connected_slots, last_input) in [
            ("KeyboardIdle", keyboard.keyboard_slots, self.last_input.keyboard),
            ("ConsoleIdle", keyboard.console_slots, self.last_input.console),
        ] {
            let is_connected = id.number <= connected_slots;
            let idle_since = if is_connected { last_input } else { self.started_at - keyboard.disconnected_boost };
            ad.set(name, self.now - idle_since);
        }
    }

    fn describe_claim(&self, claim: &StartdClaim, ad: &mut AdBuilder) {
        let job = &claim.request.job;
        let schedd = &claim.request.schedd;
        ad.merge(&claim.match_attributes).set("RemoteUser", job.value(attr::USER));
        ad.set("ClientMachine", schedd.param("alias").unwrap_or(schedd.host()));
        ad.set("AcceptedWhileDraining", claim.began_while_draining).set("PublicClaimId", claim.id.text.public());
        if let Some(group) = accounting_group(job) {
            ad.set("AccountingGroup", group);
        }
        if let Some(limits) = &claim.concurrency_limits {
            ad.set("ConcurrencyLimits", limits.as_str());
        }
        let of_job = claim.activation.as_ref().map_or(JobTimes::default(), |activation| activation.times(self.now));
        let of_claim = claim.past_jobs.plus(of_job);
        for (name, seconds) in [
            ("TotalJobRunTime", of_job.running),
            ("TotalJobSuspendTime", of_job.suspended),
            ("TotalClaimRunTime", of_claim.running),
            ("TotalClaimSuspendTime", of_claim.suspended),
        ] {
            if seconds > 0 {
                ad.set(name, seconds);
            }
        }
        if let Some(activation) = &claim.activation {
            self.describe_job(job, activation, ad);
        }
    }

    fn describe_job(&self, job: &Ad, activation: &Activation, ad: &mut AdBuilder) {
        let number = |name| job.int(name).unwrap_or(0);
        ad.set("JobId", format!("{}.{}", number(attr::CLUSTER_ID), number(attr::PROC_ID)));
        ad.set("GlobalJobId", job.value("GlobalJobId"));
        ad.set("JobStart", activation.began_at).set("RetirementTimeRemaining", activation.retirement_left(self.now));
        let listed = self.settings.job_attributes.iter().map(String::as_str);
        // Only values are taken, since a user's expression could mean something else in the slot's ad.
        for name in listed.clone().filter(|name| job.attribute(name).is_some()) {
            ad.set(name, job.value(name));
        }
        ad.set("CpusUsage", 0.0);
        let usage = activation.usage.borrow();
        for name in listed.chain(USAGE_ATTRIBUTES) {
            if let Some(figure) = usage.attribute(name) {
                ad.copy(name, figure);
            }
        }
    }
}

fn describe_preempting_claim(claim: &StartdClaim, ad: &mut AdBuilder) {
    let job = &claim.request.job;
    ad.set("PreemptingUser", job.value(attr::USER)).set("PreemptingOwner", job.value(attr::USER));
    ad.set("PreemptingRank", claim.rank);
    if let Some(group) = accounting_group(job) {
        ad.set("PreemptingAccountingGroup", group);
    }
    if let Some(limits) = &claim.concurrency_limits {
        ad.set("PreemptingConcurrencyLimits", limits.as_str());
    }
}

/// The job's accounting group, with the domain of its user.
fn accounting_group(job: &Ad) -> Option<String> {
    let group = job.string(attr::ACCOUNTING_GROUP).filter(|group| !group.is_empty())?;
    let user = job.string(attr::USER)?;
    Some(format!("{group}@{}", user.rsplit('@').next()?))
}

fn cores_in_use(slot: &Slot) -> f64 {
    slot.activation().and_then(|activation| activation.usage.borrow().real("CpusUsage")).unwrap_or(0.0)
}

/// The text of `WithinResourceLimits` on a machine with these resources.
fn within_resource_limits(total: &Resources) -> String {
    let standard = STANDARD_RESOURCES.map(|name| format!("MY.{name} > 0 && TARGET.Request{name} <= MY.{name}"));
    let custom = |name: &str| format!("(TARGET.Request{name} =?= undefined || TARGET.Request{name} <= MY.{name})");
    let clauses = standard.into_iter().chain(total.custom().iter().map(|resource| custom(&resource.name)));
    Vec::from_iter(clauses.chain(["EyrieSupportsJob".into()])).join(" && ")
}
