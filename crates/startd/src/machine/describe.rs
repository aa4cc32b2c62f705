//! The slots' ads.

use eyrie_classad::{Ad, AdBuilder, Secrets, Value};

use super::{Machine, OF_THE_MATCH};
use crate::assets::{Assets, STANDARD};
use crate::slot::{Claim, Kind, Phase, Slot, SlotId};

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

impl Machine {
    /// `daemon` is what every daemon says of itself.
    pub(crate) fn describe_host(&mut self, mut daemon: AdBuilder, load: f64) {
        let total = &self.layout.total;
        let mut ad = self.settings.facts.edit();
        ad.merge(&daemon.set("TotalLoadAvg", load).build()).set("MyType", "Machine").set("TargetType", "Job");
        let names = STANDARD.into_iter().chain(["Swap"]).chain(total.custom().iter().map(|asset| &*asset.name));
        ad.set("MachineResources", Vec::from_iter(names).join(" "));
        ad.set("TotalCondorLoadAvg", self.slots.values().map(cores_in_use).sum::<f64>() + 0.0);
        total.0.iter().for_each(|asset| _ = ad.set(&format!("Total{}", asset.name), asset.amount));
        total.custom().iter().for_each(|asset| _ = ad.set(&format!("Detected{}", asset.name), asset.amount));
        ad.set_text("WithinResourceLimits", &limits(total));
        let ad = ad.build();
        // As a base of its own, which the slots' ads then share.
        self.host = Ad::builder().merge(&ad).set("StartdIpAddr", ad.value("MyAddress")).build();
    }

    pub(crate) fn daemon_ad(&self) -> Ad {
        let mut ad = self.host.edit();
        self.describe_drain(&mut ad);
        ad.set("MyType", "StartD").set("Name", self.name.as_str()).set("TotalSlots", self.slots.len() as i64).build()
    }

    /// Without the lists of a partitionable slot, which only a collector needs.
    pub(crate) fn ad(&self, id: SlotId) -> Ad {
        self.reports.describe_slot(id, |reports| self.ad_with(id, reports))
    }

    /// `reports` are the ads of cron jobs that are meant for this slot.
    fn ad_with(&self, id: SlotId, reports: &[&Ad]) -> Ad {
        let Some(slot) = self.slots.get(&id) else { return Ad::default() };
        let (mut ad, plan) = (self.host.edit(), &self.layout.slots[id.0 - 1]);
        ad.merge(&slot.terms.attributes);
        for report in reports {
            ad.merge(report);
        }
        ad.set("Name", &*slot.name).set("SlotID", id.0 as i64).set("SlotType", format!("{:?}", slot.kind));
        ad.set("SlotTypeID", plan.kind as i64 * if slot.kind == Kind::Dynamic { -1 } else { 1 });
        ad.set("State", slot.phase.state()).set("Activity", slot.phase.activity());
        ad.set("EnteredCurrentState", slot.entered_state).set("EnteredCurrentActivity", slot.entered_activity);
        ad.set("TotalSlots", self.slots.len() as i64).set("MyCurrentTime", self.now);
        let size = if slot.kind == Kind::Partitionable { &plan.size } else { &slot.assets };
        for (asset, whole) in slot.assets.0.iter().zip(&size.0) {
            ad.set(&asset.name, asset.amount).set(&format!("TotalSlot{}", asset.name), whole.amount);
            let ids = whole.ids.as_ref().filter(|ids| !ids.is_empty());
            ids.map(|ids| ad.set(&format!("Assigned{}", asset.name), ids.join(",")));
        }
        _ = match slot.kind {
            Kind::Static => &mut ad,
            Kind::Partitionable => {
                ad.set("PartitionableSlot", true).set("NumDynamicSlots", self.slots.range(id.children()).count() as i64)
            }
            Kind::Dynamic => ad.set("DynamicSlot", true).set("DSlotId", id.1 as i64),
        };
        let figure = |name| self.host.real(name).unwrap_or(0.0);
        let others = (figure("TotalLoadAvg") - figure("TotalCondorLoadAvg")).max(0.0) / figure("TotalCpus").max(1.0);
        ad.set("CondorLoadAvg", cores_in_use(slot))
            .set("LoadAvg", cores_in_use(slot) + others * slot.assets.cpus() as f64);

        let is_shut = self.leaving.is_some()
            || self.drain.as_ref().is_some_and(|drain| drain.start.is_none() || slot.claim.is_some());
        let is_open = !is_shut && !matches!(slot.phase, Phase::Matched | Phase::Vacating | Phase::Killing);
        ad.set_text("Requirements", if is_open { "START && WithinResourceLimits" } else { "false" });
        self.drain.iter().filter_map(|drain| drain.start.as_ref()).for_each(|start| _ = ad.set_expr("Start", start));
        self.describe_drain(&mut ad);
        ad.set("CurrentRank", slot.claim.as_ref().map_or(0.0, |claim| claim.rank)).set("RetirementTimeRemaining", 0);
        slot.claim.iter().for_each(|claim| self.describe_claim(claim, &mut ad));
        if let Some((successor, _)) = &slot.successor {
            let job = &successor.application.job;
            ad.set("PreemptingUser", job.value("User"))
                .set("PreemptingOwner", job.value("User"))
                .set("PreemptingRank", successor.rank);
            accounting_group(job).map(|group| ad.set("PreemptingAccountingGroup", group));
        }
        let ad = ad.build();
        let left =
            slot.job().zip(slot.run()).map(|(job, run)| run.began + self.allowance(&ad, job).retirement - self.now);
        left.filter(|left| *left > 0).map_or(ad.clone(), |left| ad.edit().set("RetirementTimeRemaining", left).build())
    }

    /// With its claim ids.
    pub(crate) fn whole_ad(&self, id: SlotId) -> Option<(Ad, Secrets)> {
        let (slot, ad) = (self.slots.get(&id)?, self.ad(id));
        let secrets =
            Secrets::of("ClaimId", slot.offer.id.expose()).merged(&Secrets::of("Capability", slot.offer.id.expose()));
        if slot.kind != Kind::Partitionable {
            return Some((ad, secrets));
        }
        let (children, mut ad) = (self.slots.range(id.children()), ad.edit());
        let ads = Vec::from_iter(children.clone().map(|(id, _)| self.ad(*id)));
        for name in OF_CHILDREN.into_iter().chain(slot.assets.0.iter().map(|asset| &*asset.name)) {
            ad.set(&format!("Child{name}"), Value::from_iter(ads.iter().map(|child| child.value(name))));
        }
        let claims =
            children.map(|(_, child)| child.claim.as_ref().map_or(&child.offer, |claim| &claim.ticket).id.expose());
        Some((ad.set("PslotRollupInformation", true).build(), secrets.merged(&Secrets::list("ChildClaimIds", claims))))
    }

    fn describe_drain(&self, ad: &mut AdBuilder) {
        if let Some(drain) = &self.drain {
            ad.set("Draining", true)
                .set("DrainingRequestId", drain.id.as_str())
                .set("DrainReason", drain.reason.as_str());
            ad.set("LastDrainStartTime", drain.began);
        }
    }

    fn describe_claim(&self, claim: &Claim, ad: &mut AdBuilder) {
        let (job, schedd) = (&claim.application.job, &claim.application.schedd);
        ad.set("RemoteUser", job.value("User")).set("RemoteOwner", job.value("User"));
        ad.set("ClientMachine", schedd.param("alias").unwrap_or(schedd.host()));
        ad.set("AcceptedWhileDraining", claim.began_while_draining).set("TotalClaimRunTime", self.now - claim.began);
        accounting_group(job).map(|group| ad.set("AccountingGroup", group));
        let renamed = [("RemoteScheddName", "ScheddName"), ("RemoteProject", "ProjectName")];
        for (name, from) in OF_THE_MATCH.map(|name| (name, name)).into_iter().chain(renamed) {
            job.attribute(from).map(|_| ad.set(name, job.value(from)));
        }
        job.string("ConcurrencyLimits").map(|limits| ad.set("ConcurrencyLimits", limits.to_lowercase()));
        let Some(run) = &claim.run else { return };
        let number = |name| job.int(name).unwrap_or(0);
        ad.set("JobId", format!("{}.{}", number("ClusterId"), number("ProcId")))
            .set("GlobalJobId", job.value("GlobalJobId"));
        ad.set("JobStart", run.began).set("TotalJobRunTime", self.now - run.began);
        // Values only, since a user's expression could mean something else in the slot's ad.
        for name in self.settings.job_attributes.iter().filter(|name| job.attribute(name).is_some()) {
            ad.set(name, job.value(name));
        }
        let usage = run.usage.borrow();
        for name in
            ["ImageSize", "ResidentSetSize", "MemoryUsage", "DiskUsage", "ScratchDirFileCount", "CpusUsage", "NumPids"]
        {
            usage.attribute(name).map(|figure| ad.copy(name, figure));
        }
    }
}

fn accounting_group(job: &Ad) -> Option<String> {
    let (group, user) = (job.string("AccountingGroup").filter(|group| !group.is_empty())?, job.string("User")?);
    Some(format!("{group}@{}", user.rsplit('@').next()?))
}

fn cores_in_use(slot: &Slot) -> f64 {
    slot.run().and_then(|run| run.usage.borrow().real("CpusUsage")).unwrap_or(0.0)
}

fn limits(total: &Assets) -> String {
    let standard = STANDARD.map(|name| format!("MY.{name} > 0 && TARGET.Request{name} <= MY.{name}"));
    let custom = |name: &str| format!("(TARGET.Request{name} =?= undefined || TARGET.Request{name} <= MY.{name})");
    let clauses = standard.into_iter().chain(total.custom().iter().map(|asset| custom(&asset.name)));
    Vec::from_iter(clauses.chain(["EyrieSupportsJob".into()])).join(" && ")
}
