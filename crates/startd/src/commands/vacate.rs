//! `condor_vacate`: an administrator ends every claim, or that of one slot.

use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_job::HoldCode;
use eyrie_wire::Command;

use crate::eviction::{Eviction, ShutdownMode};
use crate::shared_machine::SharedMachine;
use crate::slot::Slot;

pub(super) const COMMANDS: [Command; 4] =
    [Command::VACATE_CLAIM, Command::VACATE_CLAIM_FAST, Command::VACATE_ALL_CLAIMS, Command::VACATE_ALL_FAST];

/// The request is the slot's name, or is empty if the command is for all slots. There is no reply.
pub(super) async fn vacate(
    machine: Arc<SharedMachine>,
    mut request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    let name = match request.command() {
        Command::VACATE_CLAIM | Command::VACATE_CLAIM_FAST => Some(request.receive().await?.string()?),
        _ => None,
    };
    let mode = match request.command() {
        Command::VACATE_CLAIM_FAST | Command::VACATE_ALL_FAST => ShutdownMode::Fast,
        _ => ShutdownMode::Graceful,
    };
    let is_meant = |slot: &Slot| name.as_ref().is_none_or(|name| slot.name.eq_ignore_ascii_case(name));
    machine.update(|machine| {
        let ids = Vec::from_iter(machine.slots.iter().filter(|(_, slot)| is_meant(slot)).map(|(id, _)| *id));
        if ids.is_empty() {
            let name = name.as_deref().unwrap_or_default();
            return Err(CommandError::Refused(format!("there is no slot named {name:?}")));
        }
        for id in ids {
            let eviction = Eviction::new(mode, HoldCode::STARTD_VACATE_COMMAND, "Claim vacated by the administrator");
            machine.evict(id, eviction);
        }
        Ok(AfterCommand::Close)
    })
}
