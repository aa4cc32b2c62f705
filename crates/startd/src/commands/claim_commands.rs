//! The commands whose whole request is a claim id. Only `DEACTIVATE_CLAIM` has a reply.

use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_job::{HoldCode, StopReason};
use eyrie_wire::Command;

use crate::activation::StarterOrder;
use crate::claim_id::ClaimIdText;
use crate::machine::Machine;
use crate::shared_machine::SharedMachine;

/// `DEACTIVATE_CLAIM` and its forcible form: the claim's job must leave. The reply says whether the claim will take another.
pub(super) async fn deactivate_claim(
    machine: Arc<SharedMachine>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let claim_id = ClaimIdText::new(&request.receive().await?.secret()?);
    let reason = StopReason::new(HoldCode::CLAIM_DEACTIVATED, "Claim deactivated");
    let is_forcible = request.command() == Command::DEACTIVATE_CLAIM_FORCIBLY;
    let order = if is_forcible { StarterOrder::Kill(reason) } else { StarterOrder::Vacate(reason) };
    let takes_another_job = machine.update(|machine| {
        machine.deactivate_claim(&claim_id, order);
        machine.slot_claimed_by(&claim_id).is_some_and(|id| !machine.is_claim_closing(id))
    });
    let stream = request.stream()?;
    stream.send(stream.message().ad(&Ad::builder().set("Start", takes_another_job).build())).await?;
    Ok(AfterCommand::Close)
}

pub(super) async fn release_claim(
    machine: Arc<SharedMachine>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    apply(&machine, request, Machine::release_claim).await
}

pub(super) async fn alive(machine: Arc<SharedMachine>, request: CommandRequest) -> Result<AfterCommand, CommandError> {
    apply(&machine, request, |machine, claim_id| machine.renew_lease(claim_id, machine.now)).await
}

pub(super) async fn suspend_claim(
    machine: Arc<SharedMachine>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    apply(&machine, request, Machine::suspend_claim).await
}

pub(super) async fn continue_claim(
    machine: Arc<SharedMachine>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    apply(&machine, request, Machine::continue_claim).await
}

pub(super) async fn match_info(
    machine: Arc<SharedMachine>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    apply(&machine, request, Machine::note_match).await
}

async fn apply(
    machine: &SharedMachine,
    mut request: CommandRequest,
    change: fn(&mut Machine, &ClaimIdText),
) -> Result<AfterCommand, CommandError> {
    let claim_id = ClaimIdText::new(&request.receive().await?.secret()?);
    machine.update(|machine| change(machine, &claim_id));
    Ok(AfterCommand::Close)
}
