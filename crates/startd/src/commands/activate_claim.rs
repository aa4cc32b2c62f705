//! `ACTIVATE_CLAIM`: a schedd starts a job under its claim.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, text_from_os};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_job::attr;
use tokio::sync::{mpsc, watch};
use tracing::info;

use super::starter_ad::describe_starter;
use crate::activation::{Activation, StarterOrder};
use crate::claim_id::ClaimIdText;
use crate::machine::{ActivationRefusal, Machine};
use crate::starter::{self, Starter, StarterServices};

/// The codes of the reply.
const NOT_OK: i64 = 0;
const OK: i64 = 1;
const CONDOR_TRY_AGAIN: i64 = 2;

/// How long a request waits for the claim's last job, if that has been told to leave.
const LAST_JOB_TIMEOUT: Duration = Duration::from_secs(10);

/// The request has a claim id and a job, and the reply is yes or no. The connection then carries the starter's calls.
pub(super) async fn activate_claim(
    services: Arc<StarterServices>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let mut message = request.receive().await?;
    let claim_id = ClaimIdText::new(&message.secret()?);
    let _starter_number = message.int()?;
    let job = message.ad()?;
    let peer = request.peer().clone();
    let mut stream = request.into_lasting_stream()?;

    let is_ready =
        |machine: &Machine| machine.slot_claimed_by(&claim_id).is_none_or(|id| !machine.slots[&id].is_job_leaving());
    services.machine.wait_until(LAST_JOB_TIMEOUT, is_ready).await;

    let orders = watch::Sender::new(StarterOrder::Run);
    let usage = watch::Sender::new(Ad::default());
    let (reconnects_tx, reconnects) = mpsc::channel(1);
    let scratch = services.scratch_disk.execute.new_scratch_path();
    let activated = services.machine.update(|machine| {
        let activation = Activation::new(orders.clone(), usage.subscribe(), reconnects_tx, machine.now);
        let slot_id = machine.activate_claim(&claim_id, &job, activation)?;
        let slot_ad = machine.slot_ad(slot_id);
        let slot = &machine.slots[&slot_id];
        let claim = slot.claim.as_ref().ok_or(ActivationRefusal::ClaimNotFound)?;
        // The claim's session is all that tells which job a returning schedd means.
        let can_reconnect = claim.id.session.as_ref().is_some_and(|session| peer.holds(session));
        let lease = if can_reconnect { claim.lease_duration(machine.settings.max_alives_missed) } else { 0 };
        usage.send_replace(starter::initial_usage(&slot.resources));

        let mut starter_ad = describe_starter(&slot_ad, &services.daemon);
        // A job names in `ulog_execute_attrs` the slot's attributes that it wants in its execute event.
        for name in job.string(attr::USER_LOG_EXECUTE_EVENT_ATTRS).unwrap_or_default().split([',', ' ']) {
            if let Some(attribute) = slot_ad.attribute(name) {
                starter_ad.copy(attribute.name().as_str(), attribute);
            }
        }
        starter_ad.set("HasReconnect", can_reconnect).set("CondorScratchDir", &*text_from_os(&scratch));
        Ok(Starter {
            services: services.clone(),
            settings: machine.settings.clone(),
            claim_id,
            slot_id,
            slot_ad: slot_ad.edit().merge(&slot.config.policy.unpublished).build(),
            starter_ad: starter_ad.build(),
            resources: slot.resources.clone(),
            scratch,
            schedd_ip: claim.request.schedd_ip,
            lease: Duration::from_secs(lease as u64),
            orders,
            usage,
        })
    });

    let code = match &activated {
        Ok(_) => OK,
        Err(ActivationRefusal::StillCleaning) => CONDOR_TRY_AGAIN,
        Err(why) => {
            info!(peer = %peer.socket(), "a job is refused: {why}");
            NOT_OK
        }
    };
    // If this fails, so does the starter's first call, and the starter then ends the activation.
    let _ = stream.send_with_next(stream.message().int(code));
    match activated {
        Ok(starter) => services.daemon.spawn(starter::run(starter, stream, reconnects)),
        Err(_) => stream.flush().await?,
    }
    Ok(AfterCommand::Close)
}
