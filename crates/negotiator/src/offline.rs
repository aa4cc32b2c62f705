//! Marking the offline slots that jobs want, so that `condor_rooster` or a provisioner can bring them up.

use eyrie_classad::{Ad, Expr, Value};
use eyrie_daemon::Daemon;
use eyrie_host::hash::HashMap;
use eyrie_matchmaker::MatchPlan;
use eyrie_wire::Command;

use crate::round_input::RoundBuilder;

/// Merges `MachineLastMatchTime` and its kin into the collector's ad of each offline slot that the plan has matched.
pub(crate) fn mark(daemon: &Daemon, builder: &RoundBuilder, plan: &MatchPlan) {
    // One change for each ad, since a queue to a remote collector keeps only the last.
    let mut changes = HashMap::default();
    for (index, outcome) in plan.outcomes.iter().enumerate() {
        let requests = builder.round.submitters[index].requests.as_ref().map_or(&[][..], |all| all);
        for found in &outcome.matches {
            let slot = &builder.round.slots[found.slot].ad;
            let request = &requests[found.request];
            let name = slot.string("Name").unwrap_or_default();
            if let Some((first, id)) = first_slot(slot, &name).zip(slot.int("SlotID")) {
                let change = changes.entry(first).or_insert_with(|| addressed(slot));
                change.set(&format!("slot{id}_MachineLastMatchTime"), builder.round.now);
            }
            let change = changes.entry(name.into_owned()).or_insert_with(|| addressed(slot));
            change.set("MachineLastMatchTime", builder.round.now).set("MachineMatchCount", request.count as i64);
            let schedd = Value::from(builder.schedds[index].address.as_str());
            let count = request.count;
            let autocluster = request.ad.int("AutoClusterId").unwrap_or(-1);
            let list = format!("{{ [ Scheduler = {schedd}; AutoclusterID = {autocluster}; RequestCount = {count} ] }}");
            if let Ok(list) = Expr::parse(&list) {
                change.set_expr("OfflineMatches", &list);
            }
        }
    }
    for (name, mut change) in changes {
        daemon.advertise(Command::MERGE_STARTD_AD, change.set("Name", name).build());
    }
}

/// Begins a change to a slot's ad, with the address by which HTCondor's collector finds it.
fn addressed(slot: &Ad) -> eyrie_classad::AdBuilder {
    let mut change = Ad::builder();
    if let Some(address) = slot.attribute("StartdIpAddr") {
        change.copy("StartdIpAddr", address);
    }
    change
}

/// The name of the slot that stands for the whole machine.
fn first_slot(slot: &Ad, name: &str) -> Option<String> {
    slot.string("OfflinePrimarySlotName").map(String::from).or_else(|| {
        let (local, host) = name.split_once('@')?;
        Some(format!("{}1@{host}", &local[..local.find(|next: char| next.is_ascii_digit())?]))
    })
}
