//! `REQUEST_CLAIM`: a schedd asks for the slot that a negotiator has matched it with.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_wire::{Address, Message, OutgoingMessage, Stream, WireError};
use tracing::info;

use crate::claim::ClaimRequest;
use crate::claim_id::ClaimIdText;
use crate::machine::{ClaimGrant, ClaimRefusal, Machine};
use crate::shared_machine::SharedMachine;
use crate::slot_id::SlotId;

/// The codes of the reply.
const NOT_OK: i64 = 0;
const OK: i64 = 1;
const REQUEST_CLAIM_LEFTOVERS_2: i64 = 5;
const REQUEST_CLAIM_SLOT_AD: i64 = 7;

/// How long a request waits for the dynamic slots that it preempts to be given back.
const VICTIMS_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_VICTIMS: i64 = 10_000;

/// The request has a claim id, a job, the schedd's address and the claims to preempt. The reply has the slot's ad, and
/// what is left of the partitionable slot that it was carved from.
pub(super) async fn request_claim(
    machine: Arc<SharedMachine>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let mut message = request.receive().await?;
    let peer_ip = request.peer().socket().ip();
    let claim_id = ClaimIdText::new(&message.secret()?);
    let job = message.ad()?;
    let claim_request = ClaimRequest {
        job: job.clone(),
        schedd: Address::parse(&message.string()?).map_err(|_| WireError::Missing("the schedd's address"))?,
        schedd_ip: request.peer().ip(),
        alive_interval: message.int()?,
    };
    let victims = read_victims(&mut message)?;

    let mut stream = request.into_lasting_stream()?;
    let granted = claim_slot(&machine, &claim_id, claim_request, &victims, &mut stream).await;

    let mut reply = stream.message();
    match &granted {
        Ok(id) => write_grant(&machine.lock(), *id, &claim_id, &job, &mut reply),
        Err(why) => {
            info!(peer = %peer_ip, "a claim is refused: {why}");
            reply.int(NOT_OK);
        }
    }
    let sent = stream.send(&mut reply).await;
    if sent.is_err() && granted.is_ok() {
        machine.update(|machine| machine.release_claim(&claim_id));
    }
    sent?;
    Ok(AfterCommand::Close)
}

/// The claim ids of the dynamic slots that are to make room. An old schedd's request ends before them.
fn read_victims(message: &mut Message) -> Result<Vec<ClaimIdText>, WireError> {
    let count = if message.is_finished() { 0 } else { message.int()?.min(MAX_VICTIMS) };
    (0..count).map(|_| Ok(ClaimIdText::new(&message.secret()?))).collect()
}

/// Returns once the claim has its slot, which takes as long as the job that it preempts may stay.
async fn claim_slot(
    machine: &SharedMachine,
    claim_id: &ClaimIdText,
    request: ClaimRequest,
    victims: &[ClaimIdText],
    schedd: &mut Stream,
) -> Result<SlotId, ClaimRefusal> {
    if !victims.is_empty() {
        machine.update(|machine| machine.preempt_dynamic_slots(claim_id, victims))?;
        let are_gone = |machine: &Machine| victims.iter().all(|victim| machine.slot_claimed_by(victim).is_none());
        machine.wait_until(VICTIMS_TIMEOUT, are_gone).await;
    }
    let granted = match machine.update(|machine| machine.request_claim(claim_id, request))? {
        ClaimGrant::Now(id) => return Ok(id),
        ClaimGrant::AfterPreemption(granted) => granted,
    };
    let is_granted = tokio::select! {
        granted = granted => granted.is_ok(),
        // The schedd sends nothing more, so it has hung up.
        _ = schedd.readable() => false,
    };
    if is_granted && let Some(id) = machine.lock().slot_claimed_by(claim_id) {
        return Ok(id);
    }
    machine.update(|machine| machine.release_claim(claim_id));
    Err(ClaimRefusal::PreemptionCalledOff)
}

fn write_grant(machine: &Machine, id: SlotId, claim_id: &ClaimIdText, job: &Ad, reply: &mut OutgoingMessage) {
    let schedd_wants = |name| job.boolean(name) == Some(true);
    if schedd_wants("_condor_SEND_CLAIMED_AD") {
        reply.int(REQUEST_CLAIM_SLOT_AD).secret(claim_id.expose()).ad(&machine.slot_ad(id));
    }
    let gives_leftovers = id.is_dynamic()
        && machine.settings.gives_leftovers
        && schedd_wants("_condor_SEND_LEFTOVERS")
        && schedd_wants("_condor_SECURE_CLAIM_ID");
    if gives_leftovers
        && let Some(parent) = machine.slots.get(&id.parent())
        && let Some(carved) = machine.slots.get(&id)
    {
        let leftovers = machine.slot_ad(id.parent()).edit().set("LastSlotName", &*carved.name).build();
        reply.int(REQUEST_CLAIM_LEFTOVERS_2).secret(parent.advertised_id.text.expose()).ad(&leftovers);
    } else {
        reply.int(OK);
    }
}
