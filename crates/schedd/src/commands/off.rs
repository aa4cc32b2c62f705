//! `DC_OFF_*` and `DC_SET_*_SHUTDOWN`, which `condor_off` sends. They have no payload and no reply.

use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_wire::Command;
use tracing::info;

use crate::shutdown::{ExitControl, ScheddShutdown};

pub(crate) struct OffHandler {
    pub(crate) exit: Arc<ExitControl>,
}

impl OffHandler {
    pub(crate) const COMMANDS: [Command; 6] = [
        Command::DC_OFF_PEACEFUL,
        Command::DC_OFF_GRACEFUL,
        Command::DC_OFF_FAST,
        Command::DC_OFF_FORCE,
        Command::DC_SET_PEACEFUL_SHUTDOWN,
        Command::DC_SET_FORCE_SHUTDOWN,
    ];

    pub(crate) async fn answer(self: Arc<Self>, request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let command = request.command();
        info!(peer = %request.peer().socket(), user = request.peer().user(), "the schedd got {command}");
        match command {
            Command::DC_SET_PEACEFUL_SHUTDOWN => self.exit.set_mode(ScheddShutdown::Peaceful),
            Command::DC_SET_FORCE_SHUTDOWN => self.exit.set_mode(ScheddShutdown::Fast),
            Command::DC_OFF_PEACEFUL => self.stop(ScheddShutdown::Peaceful),
            Command::DC_OFF_GRACEFUL => self.stop(ScheddShutdown::Graceful),
            _ => self.stop(ScheddShutdown::Fast),
        }
        Ok(AfterCommand::Close)
    }

    fn stop(&self, mode: ScheddShutdown) {
        if !self.exit.begin_stop(mode) {
            info!("the schedd starts no more jobs, and stops when those that run have ended");
        }
        self.exit.request_exit();
    }
}
