//! What a job's ad says of the slot that it runs on, and of those that it has run on.

use eyrie_classad::{Ad, EvalContext, Name, Value};
use eyrie_job::view::RUN_PREFIX;
use eyrie_job::{attr, is_identifier};
use eyrie_queue::JobAdEdit;

use crate::claim::ScheddClaim;
use crate::settings::ScheddSettings;

const MAX_RESOURCES: usize = 32;
/// The most `MachineAttr` names of a job, and the most runs for which each is kept.
const MAX_MACHINE_ATTRS: usize = 100;

/// Describes the slot in the ad of a job that starts on this claim.
pub(super) fn record_match(claim: &ScheddClaim, job: &mut JobAdEdit, settings: &ScheddSettings) {
    let slot = &claim.slot.ad;
    job.add(attr::NUM_JOB_MATCHES, 1);
    job.ad
        .set(attr::REMOTE_HOST, slot.value("Name"))
        .set(attr::REMOTE_SLOT_ID, slot.value("SlotID"))
        .set(attr::STARTD_IP_ADDR, claim.startd.to_string())
        .set(attr::PUBLIC_CLAIM_ID, claim.public_id())
        .set(attr::LAST_MATCH_TIME, job.now)
        .set(attr::LAST_JOB_LEASE_RENEWAL, job.now)
        .set(attr::JOB_CURRENT_RECONNECT_ATTEMPT, Value::Undefined);
    if let Some(socket) = claim.startd.sockets().first() {
        job.ad.set(attr::STARTD_PRINCIPAL, format!("{}/{}", eyrie_security::EXECUTE_SIDE_USER, socket.ip()));
    }
    if let Some(pool) = slot.attribute(attr::REMOTE_POOL) {
        job.ad.copy(attr::REMOTE_POOL, pool);
    }
    record_resources(slot, job);
    for name in MachineAttrs::of(job.old, settings).names {
        job.ad.set(
            &format!("MachineAttr{name}0"),
            EvalContext::for_policy(job.now).my(slot).attribute(&Name::new(&name)),
        );
    }
}

fn record_resources(slot: &Ad, job: &mut JobAdEdit) {
    let resources = slot.string("MachineResources").unwrap_or("Cpus Memory Disk".into());
    for name in names_in(&resources).filter(|name| !name.eq_ignore_ascii_case("Swap")).take(MAX_RESOURCES) {
        if let Some(amount) = slot.int(name) {
            job.ad.set(&format!("{name}Provisioned"), amount);
        }
        // A request that is an expression of the job's usage is frozen for this run. Otherwise it would keep pace with
        // the usage, and no policy could catch an overrun.
        if let Some(request) = job.old.attribute(&format!("Request{name}")).filter(|request| request.expr().is_some()) {
            let amount = EvalContext::for_policy(job.now).my(job.old).target(slot).attribute(request.name());
            if amount.as_real().is_some() {
                job.ad.set(&format!("{RUN_PREFIX}Request{name}"), amount);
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
    /// `None` if the job keeps them for its latest run alone, as most do.
    pub(super) fn with_history(job: &Ad, settings: &ScheddSettings) -> Option<Self> {
        (history_length(job, settings) > 1).then(|| Self::of(job, settings))
    }

    /// Makes the next match read the latest slot's as `<Name>1`. `<Name>0` stays too, as in HTCondor.
    pub(super) fn age_by_one_run(&self, job: &mut JobAdEdit) {
        for name in &self.names {
            for age in 1..self.history_length {
                let Some(younger) = job.old.attribute(&format!("MachineAttr{name}{}", age - 1)) else { break };
                job.ad.copy(&format!("MachineAttr{name}{age}"), younger);
            }
        }
    }

    fn of(job: &Ad, settings: &ScheddSettings) -> Self {
        let history_length = history_length(job, settings);
        if history_length <= 0 {
            return Self { names: Vec::new(), history_length };
        }
        let of_job = job.string(attr::JOB_MACHINE_ATTRS).unwrap_or_default();
        let names = settings.machine_attributes.iter().map(String::as_str).chain(names_in(&of_job));
        Self { names: names.take(MAX_MACHINE_ATTRS).map(String::from).collect(), history_length }
    }
}

fn history_length(job: &Ad, settings: &ScheddSettings) -> i64 {
    let of_job = job.int(attr::JOB_MACHINE_ATTRS_HISTORY_LENGTH).unwrap_or(1);
    of_job.max(settings.machine_history).min(MAX_MACHINE_ATTRS as i64)
}

fn names_in(list: &str) -> impl Iterator<Item = &str> {
    list.split([' ', ',']).filter(|name| is_identifier(name))
}
