//! `CA_CMD`: a shadow that has lost its connection finds its job again.
//!
//! It first asks where the job's starter is (`CA_LOCATE_STARTER`), which is always here. It then gives that starter a new
//! connection (`CA_RECONNECT_JOB`).

use std::sync::Arc;

use eyrie_classad::{Ad, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_wire::{Address, VERSION};

use super::starter_ad::describe_starter;
use crate::activation::ShadowReconnect;
use crate::claim_id::ClaimIdText;
use crate::machine::Machine;
use crate::slot_id::SlotId;
use crate::starter::StarterServices;

const CA_LOCATE_STARTER: &str = "CA_LOCATE_STARTER";
const CA_RECONNECT_JOB: &str = "CA_RECONNECT_JOB";

/// The request and the reply are each one ad.
pub(super) async fn reconnect(
    services: Arc<StarterServices>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let (ad, secrets) = request.receive().await?.ad_with_secrets()?;
    let peer = request.peer().clone();
    let command = ad.string("Command").unwrap_or_default();
    let mut stream = request.into_lasting_stream()?;

    let found = services.machine.update(|machine| {
        let id = match &*command {
            CA_LOCATE_STARTER => locate_starter(machine, &ad, &secrets),
            // This request has no claim id, so the session that it came in says which claim is meant.
            CA_RECONNECT_JOB => machine.find_slot(|slot| {
                let session = slot.claim.as_ref().and_then(|claim| claim.id.session.as_ref());
                session.is_some_and(|session| peer.holds(session))
            }),
            _ => None,
        }?;
        let claim = machine.claim_mut(id)?;
        if let Some(address) = ad.string("ScheddIpAddr").and_then(|text| Address::parse(&text).ok()) {
            claim.request.schedd = address;
        }
        let reconnects = claim.activation.as_ref()?.reconnects.clone();
        Some((reconnects, machine.slot_ad(id)))
    });

    let mut reply = found.as_ref().map_or_else(Ad::builder, |(_, slot_ad)| describe_starter(slot_ad, &services.daemon));
    reply.set("MyType", "Reply").set("TargetType", "Command").set("CondorVersion", VERSION);
    if found.is_some() {
        reply.set("Result", "Success").set("HasReconnect", true);
    } else {
        reply.set("Result", "Failure").set("ErrorString", "The startd has no such job, or no such command");
    }
    stream.send(stream.message().ad(&reply.build())).await?;
    if command == CA_RECONNECT_JOB
        && let Some((reconnects, _)) = found
    {
        // If the job has just ended, the connection is dropped, and the schedd asks again.
        let _ = reconnects.send(ShadowReconnect { stream, ad, secrets }).await;
    }
    Ok(AfterCommand::Close)
}

/// The slot that has the request's claim, if the claim's job is the one that the request names.
fn locate_starter(machine: &Machine, request: &Ad, secrets: &Secrets) -> Option<SlotId> {
    let id = machine.slot_claimed_by(&ClaimIdText::new(&secrets.expose("ClaimId")?))?;
    let job_id = machine.slots[&id].job().and_then(|job| job.string("GlobalJobId"));
    (job_id == request.string("GlobalJobId")).then_some(id)
}
