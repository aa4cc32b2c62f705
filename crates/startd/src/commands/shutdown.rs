//! `condor_off`, and the commands that say how a later shutdown is to treat jobs. None has arguments or a reply.

use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_wire::Command;

use crate::eviction::ShutdownMode;
use crate::shared_machine::SharedMachine;

pub(super) const COMMANDS: [Command; 6] = [
    Command::DC_OFF_GRACEFUL,
    Command::DC_OFF_FAST,
    Command::DC_OFF_PEACEFUL,
    Command::DC_OFF_FORCE,
    Command::DC_SET_PEACEFUL_SHUTDOWN,
    Command::DC_SET_FORCE_SHUTDOWN,
];

pub(super) async fn shut_down(
    machine: Arc<SharedMachine>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    machine.update(|machine| {
        match request.command() {
            Command::DC_OFF_PEACEFUL | Command::DC_SET_PEACEFUL_SHUTDOWN => machine.prefers_peaceful_shutdown = true,
            Command::DC_OFF_FORCE | Command::DC_SET_FORCE_SHUTDOWN => machine.prefers_peaceful_shutdown = false,
            _ => {}
        }
        match request.command() {
            Command::DC_SET_PEACEFUL_SHUTDOWN | Command::DC_SET_FORCE_SHUTDOWN => {}
            Command::DC_OFF_FAST => machine.begin_shutdown(ShutdownMode::Fast),
            _ => machine.begin_shutdown(ShutdownMode::Graceful),
        }
    });
    Ok(AfterCommand::Close)
}
