//! The stage that decides whom a job runs as: `UID_DOMAIN`, `TRUST_UID_DOMAIN` and `run_as_owner`.

use eyrie_classad::Ad;
use eyrie_job::{HoldCode, StopReason, attr};
use eyrie_os_user::can_switch_ids;
use tracing::debug;

use crate::starter::context::Starter;
use crate::starter::sandbox::JobUser;

/// A job runs as its owner if the schedd's word for that can be taken, and else as its slot's user. It never runs as root.
pub(in crate::starter) async fn choose_user(starter: &Starter, job: &Ad) -> Result<JobUser, StopReason> {
    let services = &starter.services;
    if !can_switch_ids() {
        return Ok(JobUser { account: services.own_user.clone(), is_shared: false });
    }
    let slot_id = starter.slot_id;
    let slot_users = &starter.settings.starter.slot_users;
    if wants_to_run_as_owner(starter, job) {
        if is_schedd_in_uid_domain(starter).await {
            // Older schedds let a job name any `OsUser`, so that is ignored. A schedd whose `OsUser` differs from the
            // owner puts it in `Owner` for a worker that does not say `HasOsUser`.
            match services.users.look_up(&job.string(attr::OWNER).unwrap_or_default()).await {
                Ok(account) => return Ok(JobUser { account, is_shared: false }),
                Err(why) if starter.transfers_files(job) => {
                    debug!("the job in {slot_id} runs as {}: {why}", slot_users.name_for(slot_id));
                }
                // As another user the job could not use its files, and would be held for the worker's fault.
                Err(why) => {
                    let message = format!("The worker cannot run the job as its owner: {why}");
                    return Err(StopReason::new(HoldCode::STARTER_ERROR, message));
                }
            }
        } else {
            let name = slot_users.name_for(slot_id);
            debug!("the job in {slot_id} runs as {name}: its schedd is not known to be in UID_DOMAIN");
        }
    }
    match slot_users.look_up(slot_id, &services.users).await {
        Ok(account) => Ok(JobUser { account, is_shared: slot_users.is_shared(slot_id) }),
        Err(why) => {
            let message = format!("The worker has no user for the job: {why}; set NOBODY_SLOT_USER");
            Err(StopReason::new(HoldCode::STARTER_ERROR, message))
        }
    }
}

fn wants_to_run_as_owner(starter: &Starter, job: &Ad) -> bool {
    let settings = &starter.settings.starter;
    settings.allows_run_as_owner
        && job.boolean(attr::RUN_AS_OWNER) != Some(false)
        && job.string("UidDomain").is_some_and(|domain| domain.eq_ignore_ascii_case(&settings.uid_domain))
}

async fn is_schedd_in_uid_domain(starter: &Starter) -> bool {
    let settings = &starter.settings.starter;
    if settings.trusts_uid_domain || settings.trusts_local_uid_domain && starter.is_schedd_local() {
        return true;
    }
    let Some(ip) = starter.schedd_ip else { return false };
    let Some(host) = starter.services.daemon.security().host_name(ip).await else { return false };
    let is_ours = |domain: &str| domain.eq_ignore_ascii_case(&settings.uid_domain);
    is_ours(&host) || host.match_indices('.').any(|(dot, _)| is_ours(&host[dot + 1..]))
}
