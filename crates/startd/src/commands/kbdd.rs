//! `X_EVENT_NOTIFICATION`: `condor_kbdd` has seen the machine's owner at work. It has no arguments and no reply.

use std::sync::Arc;

use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;

use crate::host_facts::is_own_host;
use crate::host_monitor::HostMonitor;

pub(super) async fn x_event_notification(
    host: Arc<HostMonitor>,
    request: CommandRequest,
) -> Result<AfterCommand, CommandError> {
    if !request.peer().ip().is_some_and(|ip| is_own_host(&host.daemon, ip)) {
        return Err(CommandError::Refused("only this machine's condor_kbdd may report its keyboard".into()));
    }
    host.console.lock().note_event(now());
    Ok(AfterCommand::Close)
}
