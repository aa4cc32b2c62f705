//! What a job's ad says of the slots that it runs on, and has run on.

use eyrie_classad::{Ad, AdBuilder, EvalContext, Name, Value};
use eyrie_host::now;
use eyrie_job::attr;

use crate::claim::Claim;
use crate::job::RUN_PREFIX;
use crate::job::edit::is_identifier;
use crate::settings::ScheddSettings;

const MAX_RESOURCES: usize = 32;
/// The most `MachineAttr` names of a job, and the most runs for which each is kept.
const MAX_MACHINE_ATTRS: usize = 100;

/// For a job that starts on this claim.
pub(super) fn describe_match(claim: &Claim, old: &Ad, ad: &mut AdBuilder) {
    let slot = &claim.slot;
    let now = now();
    ad.set("RemoteHost", slot.value("Name")).set("RemoteSlotID", slot.value("SlotID"));
    ad.set("StartdIpAddr", claim.startd.to_string()).set("PublicClaimId", claim.public_id());
    ad.set("LastMatchTime", now).set("NumJobMatches", old.int("NumJobMatches").unwrap_or(0).saturating_add(1));
    ad.set("LastJobLeaseRenewal", now).set("JobCurrentReconnectAttempt", Value::Undefined);
    if let Some(socket) = claim.startd.sockets().first() {
        ad.set("StartdPrincipal", format!("{}/{}", eyrie_security::WORKER, socket.ip()));
    }
    if let Some(pool) = slot.attribute("RemotePool") {
        ad.copy("RemotePool", pool);
    }
    describe_resources(slot, old, ad, now);
    for name in MachineAttrs::of(old, &claim.schedd.settings()).names {
        ad.set(&format!("MachineAttr{name}0"), EvalContext::modest(now).my(slot).attribute(&Name::new(&name)));
    }
}

fn describe_resources(slot: &Ad, old: &Ad, ad: &mut AdBuilder, now: i64) {
    let resources = slot.string("MachineResources").unwrap_or("Cpus Memory Disk".into());
    for name in names_in(&resources).filter(|name| !name.eq_ignore_ascii_case("Swap")).take(MAX_RESOURCES) {
        if let Some(amount) = slot.int(name) {
            ad.set(&format!("{name}Provisioned"), amount);
        }
        // A request that follows the job's usage would else keep pace with it, and no policy could catch an overrun.
        if let Some(request) = old.attribute(&format!("Request{name}")).filter(|request| request.expr().is_some()) {
            let amount = EvalContext::modest(now).my(old).target(slot).attribute(request.name());
            if amount.as_real().is_some() {
                ad.set(&format!("{RUN_PREFIX}Request{name}"), amount);
            }
        }
    }
}

/// The attributes of its slots that a job keeps as `MachineAttr<Name><Age>`.
pub(super) struct MachineAttrs {
    names: Vec<String>,
    history_length: i64,
}

impl MachineAttrs {
    pub(super) fn of(job: &Ad, settings: &ScheddSettings) -> Self {
        let history_length = job.int(attr::JOB_MACHINE_ATTRS_HISTORY_LENGTH).unwrap_or(1).max(settings.machine_history);
        let own = job.string(attr::JOB_MACHINE_ATTRS).unwrap_or_default();
        let names = settings.machine_attributes.iter().map(String::as_str).chain(names_in(&own));
        let names = names.take(if history_length > 0 { MAX_MACHINE_ATTRS } else { 0 }).map(String::from).collect();
        Self { names, history_length: history_length.min(MAX_MACHINE_ATTRS as i64) }
    }

    pub(super) fn has_history(&self) -> bool {
        self.history_length > 1
    }

    /// Ages each by one run, so that the next match reads the latest as `<Name>1`. `<Name>0` stays too, as in HTCondor.
    pub(super) fn shift(&self, old: &Ad, ad: &mut AdBuilder) {
        for name in &self.names {
            for age in 1..self.history_length {
                let Some(younger) = old.attribute(&format!("MachineAttr{name}{}", age - 1)) else { break };
                ad.copy(&format!("MachineAttr{name}{age}"), younger);
            }
        }
    }
}

fn names_in(list: &str) -> impl Iterator<Item = &str> {
    list.split([' ', ',']).filter(|name| is_identifier(name))
}
