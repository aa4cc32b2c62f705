//! The slots' ads.

use eyrie_classad::{Ad, AdBuilder, Secrets, Value};
use eyrie_job::attr;

use super::Machine;
use super::derived::describe_latches;
use crate::resources::{Resources, STANDARD};
use crate::slot::{Activation, JobTimes, Kind, Slot, SlotClaim, SlotId, SlotState};

/// What a partitionable slot lists of each slot that is carved from it, besides its resources.
const OF_CHILDREN: [&str; 10] = [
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

/// What a slot shows of its job's use, whatever `STARTD_JOB_ATTRS` lists.
const OF_USAGE: [&str; 9] = [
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
    /// `daemon` is what every daemon says of itself.
    pub(crate) fn describe_host(&mut self, mut daemon: AdBuilder, load: f64) {
        let total = &self.layout.total;
        let mut ad = self.settings.facts.edit();
        ad.merge(&daemon.set("TotalLoadAvg", load).build()).set("MyType", "Machine").set("TargetType", "Job");
        let names = STANDARD.into_iter().chain(["Swap"]).chain(total.custom().iter().map(|resource| &*resource.name));
        ad.set("MachineResources", Vec::from_iter(names).join(" "));
        ad.set("TotalCondorLoadAvg", self.slots.values().map(cores_in_use).sum::<f64>() + 0.0);
        total.custom().iter().for_each(|resource| _ = ad.set(&format!("Detected{}", resource.name), resource.amount));
        ad.set_text("WithinResourceLimits", &limits(total));
        self.add_totals(&mut ad);
        let ad = ad.build();
        // As a base of its own, which the slots' ads then share.
        self.host = Ad::builder().merge(&ad).set("StartdIpAddr", ad.value("MyAddress")).build();
        self.divide_owner_load(load - ad.real("TotalCondorLoadAvg").unwrap_or(0.0));
        for id in Vec::from_iter(self.slots.keys().copied()) {
            self.share_attributes(id);
        }
    }

    /// Brings up to date what all slots say of each other's jobs. It costs a look at each slot.
    pub(crate) fn describe_totals(&mut self) {
        let mut ad = self.host.edit();
        self.add_totals(&mut ad);
        self.host = ad.build();
    }

    fn add_totals(&self, ad: &mut AdBuilder) {
        for resource in &self.layout.total.0 {
            ad.set(&format!("Total{}", resource.name), resource.amount);
        }
        self.statistics.describe(self.now, ad);
        self.describe_drain_costs(ad);
    }

    /// The load that no job accounts for fills the cores of the owner's slots first, then idle ones, and those of jobs last.
    fn divide_owner_load(&mut self, load: f64) {
        let mut left = load.max(0.0);
        let mut slots = Vec::from_iter(self.slots.values_mut());
        slots.sort_by_key(|slot| slot.phase.min(SlotState::Matched));
        for slot in slots {
            slot.owner_load = left.min(slot.resources.cpus() as f64);
            left -= slot.owner_load;
        }
    }

    pub(crate) fn daemon_ad(&self) -> Ad {
        let mut ad = self.host.edit();
        self.describe_drain(&mut ad);
        for (at, resource) in self.layout.total.0.iter().enumerate() {
            let claimed = self.slots.values().filter(|slot| slot.claim.is_some());
            ad.set(
                &format!("TotalInUse{}", resource.name),
                claimed.map(|slot| slot.resources.0[at].amount).sum::<i64>(),
            );
        }
        if let Some(reason) = self.disk_faults.values().next() {
            ad.set("EyrieScratchFault", reason.as_str());
        }
        ad.set("MyType", "StartD").set("Name", self.name.as_str()).set("TotalSlots", self.slots.len() as i64).build()
    }

    /// Without the lists of a partitionable slot, which only a collector needs.
    pub(crate) fn ad(&self, id: SlotId) -> Ad {
        self.reports.describe_slot(id, |reports| self.ad_with(id, reports))
    }

    /// `reports` are the ads of cron jobs that are meant for this slot.
    fn ad_with(&self, id: SlotId, reports: &[&Ad]) -> Ad {
        let Some(slot) = self.slots.get(&id) else { return Ad::default() };
        let mut ad = self.host.edit();
        let plan = &self.layout.slots[id.0 - 1];
        ad.merge(&slot.terms.attributes).merge(&self.shared);
        for report in reports {
            ad.merge(report);
        }
        ad.set("Name", &*slot.name).set("SlotID", id.0 as i64).set("SlotType", format!("{:?}", slot.kind));
        ad.set("SlotTypeID", plan.kind as i64);
        ad.set("State", slot.phase.state()).set("Activity", slot.phase.activity());
        ad.set("EnteredCurrentState", slot.entered_state).set("EnteredCurrentActivity", slot.entered_activity);
        ad.set("TotalSlots", self.slots.len() as i64).set("MyCurrentTime", self.now);
        // A START may count on this one being exact.
        ad.set("JobStarts", self.statistics.job_starts.total());
        self.describe_times(id, slot, &mut ad);
        describe_latches(slot, &mut ad);
        let size = if slot.kind == Kind::Partitionable { &plan.size } else { &slot.resources };
        for (resource, whole) in slot.resources.0.iter().zip(&size.0) {
            ad.set(&resource.name, resource.amount).set(&format!("TotalSlot{}", resource.name), whole.amount);
            let ids = whole.ids.as_ref().filter(|ids| !ids.is_empty());
            ids.map(|ids| ad.set(&format!("Assigned{}", resource.name), ids.join(",")));
        }
        _ = match slot.kind {
            Kind::Static => &mut ad,
            Kind::Partitionable => ad
                .set("PartitionableSlot", true)
                .set("NumDynamicSlots", self.slots.range(id.children()).count() as i64)
                .set("NumDynamicSlotsTime", slot.children_changed),
            Kind::Dynamic => ad.set("DynamicSlot", true).set("DSlotId", id.1 as i64).set("ParentSlotId", id.0 as i64),
        };
        let swap = self.host.int("TotalVirtualMemory").filter(|_| slot.kind != Kind::Dynamic).unwrap_or(0);
        ad.set("VirtualMemory", swap / self.layout.slots.len() as i64);
        let in_hundredths = |load: f64| (load * 100.0).round() / 100.0;
        ad.set("CondorLoadAvg", in_hundredths(cores_in_use(slot)));
        ad.set("LoadAvg", in_hundredths(cores_in_use(slot) + slot.owner_load));
        self.describe_disk_faults(slot, &mut ad);

        let is_shut = self.leaving.is_some()
            || slot.offer.is_void
            || self.drain.as_ref().is_some_and(|drain| drain.start.is_none() || slot.claim.is_some());
        let is_open = !is_shut && !matches!(slot.phase, SlotState::Matched | SlotState::Vacating | SlotState::Killing);
        let requirements = match (is_open, self.disk_faults.is_empty()) {
            (false, _) => "false",
            (true, true) => "START && WithinResourceLimits",
            (true, false) => "EyrieScratchTakesJob && START && WithinResourceLimits",
        };
        ad.set_text("Requirements", requirements).set("NumPids", 0).set("AcceptedWhileDraining", false);
        self.drain.iter().filter_map(|drain| drain.start.as_ref()).for_each(|start| _ = ad.set_expr("Start", start));
        self.describe_drain(&mut ad);
        ad.set("CurrentRank", slot.claim.as_ref().map_or(0.0, |claim| claim.rank)).set("RetirementTimeRemaining", 0);
        slot.claim.iter().for_each(|claim| self.describe_claim(claim, &mut ad));
        if let Some((successor, _)) = &slot.successor {
            let job = &successor.application.job;
            ad.set("PreemptingUser", job.value(attr::USER))
                .set("PreemptingOwner", job.value(attr::USER))
                .set("PreemptingRank", successor.rank);
            accounting_group(job).map(|group| ad.set("PreemptingAccountingGroup", group));
            if let Some(limits) = &successor.concurrency_limits {
                ad.set("PreemptingConcurrencyLimits", limits.as_str());
            }
        }
        ad.build()
    }

    /// With its claim ids.
    pub(crate) fn whole_ad(&self, id: SlotId) -> Option<(Ad, Secrets)> {
        let slot = self.slots.get(&id)?;
        let ad = self.ad(id);
        let secrets =
            Secrets::of("ClaimId", slot.offer.id.expose()).merged(&Secrets::of("Capability", slot.offer.id.expose()));
        if slot.kind != Kind::Partitionable {
            return Some((ad, secrets));
        }
        let children = self.slots.range(id.children());
        let mut ad = ad.edit();
        let ads = Vec::from_iter(children.clone().map(|(id, _)| self.ad(*id)));
        let listed = OF_CHILDREN.into_iter().chain(self.settings.child_attributes.iter().map(String::as_str));
        for name in listed.chain(slot.resources.0.iter().map(|resource| &*resource.name)) {
            ad.set(&format!("Child{name}"), Value::from_iter(ads.iter().map(|child| child.value(name))));
        }
        let claims =
            children.map(|(_, child)| child.claim.as_ref().map_or(&child.offer, |claim| &claim.claim_id).id.expose());
        Some((ad.set("PslotRollupInformation", true).build(), secrets.merged(&Secrets::list("ChildClaimIds", claims))))
    }

    fn describe_times(&self, id: SlotId, slot: &Slot, ad: &mut AdBuilder) {
        for &phase in slot.past_phases.keys().filter(|phase| **phase != slot.phase).chain([&slot.phase]) {
            let seconds = slot.time_in(phase, self.now);
            if seconds > 0 {
                ad.set(&format!("TotalTime{}{}", phase.state(), phase.activity()), seconds);
            }
        }
        let keyboard = &self.settings.keyboard;
        for (name, connected_slots, last_input) in [
            ("KeyboardIdle", keyboard.keyboard_slots, self.last_input.keyboard),
            ("ConsoleIdle", keyboard.console_slots, self.last_input.console),
        ] {
            let since = if id.0 <= connected_slots { last_input } else { self.started - keyboard.disconnected_boost };
            ad.set(name, self.now - since);
        }
    }

    fn describe_claim(&self, claim: &SlotClaim, ad: &mut AdBuilder) {
        let job = &claim.application.job;
        let schedd = &claim.application.schedd;
        ad.merge(&claim.match_attributes).set("RemoteUser", job.value(attr::USER));
        ad.set("ClientMachine", schedd.param("alias").unwrap_or(schedd.host()));
        ad.set("AcceptedWhileDraining", claim.began_while_draining).set("PublicClaimId", claim.claim_id.id.public());
        accounting_group(job).map(|group| ad.set("AccountingGroup", group));
        if let Some(limits) = &claim.concurrency_limits {
            ad.set("ConcurrencyLimits", limits.as_str());
        }
        let of_job = claim.run.as_ref().map_or(JobTimes::default(), |run| run.times(self.now));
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
        if let Some(run) = &claim.run {
            self.describe_job(job, run, ad);
        }
    }

    fn describe_job(&self, job: &Ad, run: &Activation, ad: &mut AdBuilder) {
        let number = |name| job.int(name).unwrap_or(0);
        ad.set("JobId", format!("{}.{}", number("ClusterId"), number("ProcId")))
            .set("GlobalJobId", job.value("GlobalJobId"));
        ad.set("JobStart", run.began).set("RetirementTimeRemaining", run.retirement_left(self.now));
        let listed = self.settings.job_attributes.iter().map(String::as_str);
        // Values only, since a user's expression could mean something else in the slot's ad.
        for name in listed.clone().filter(|name| job.attribute(name).is_some()) {
            ad.set(name, job.value(name));
        }
        ad.set("CpusUsage", 0.0);
        let usage = run.usage.borrow();
        for name in listed.chain(OF_USAGE) {
            usage.attribute(name).map(|figure| ad.copy(name, figure));
        }
    }
}

fn accounting_group(job: &Ad) -> Option<String> {
    let group = job.string(attr::ACCOUNTING_GROUP).filter(|group| !group.is_empty())?;
    let user = job.string(attr::USER)?;
    Some(format!("{group}@{}", user.rsplit('@').next()?))
}

fn cores_in_use(slot: &Slot) -> f64 {
    slot.run().and_then(|run| run.usage.borrow().real("CpusUsage")).unwrap_or(0.0)
}

fn limits(total: &Resources) -> String {
    let standard = STANDARD.map(|name| format!("MY.{name} > 0 && TARGET.Request{name} <= MY.{name}"));
    let custom = |name: &str| format!("(TARGET.Request{name} =?= undefined || TARGET.Request{name} <= MY.{name})");
    let clauses = standard.into_iter().chain(total.custom().iter().map(|resource| custom(&resource.name)));
    Vec::from_iter(clauses.chain(["EyrieSupportsJob".into()])).join(" && ")
}
