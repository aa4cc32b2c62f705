//! The commands that a startd answers, and who may send each. Each handler decodes its request, acts, and replies.

mod activate_claim;
mod claim_commands;
mod drain;
mod kbdd;
mod query;
mod reconnect;
mod request_claim;
mod shutdown;
mod starter_ad;
mod vacate;

use std::sync::Arc;

use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_wire::Command;
use tracing::info;

use crate::host_monitor::HostMonitor;
use crate::shared_machine::SharedMachine;
use crate::starter::StarterServices;

const X_EVENT_NOTIFICATION: Command = Command(427);

pub(crate) fn route(
    daemon: &Daemon,
    machine: &Arc<SharedMachine>,
    services: &Arc<StarterServices>,
    host: &Arc<HostMonitor>,
) {
    let schedds = StartdRoutes { daemon, levels: &[AccessLevel::Daemon] };
    schedds.add(&[Command::REQUEST_CLAIM], machine, request_claim::request_claim);
    schedds.add(&[Command::ACTIVATE_CLAIM], services, activate_claim::activate_claim);
    let deactivate = [Command::DEACTIVATE_CLAIM, Command::DEACTIVATE_CLAIM_FORCIBLY];
    schedds.add(&deactivate, machine, claim_commands::deactivate_claim);
    schedds.add(&[Command::RELEASE_CLAIM], machine, claim_commands::release_claim);
    schedds.add(&[Command::ALIVE], machine, claim_commands::alive);
    schedds.add(&[Command::SUSPEND_CLAIM], machine, claim_commands::suspend_claim);
    schedds.add(&[Command::CONTINUE_CLAIM], machine, claim_commands::continue_claim);
    schedds.add(&[Command::CA_CMD], services, reconnect::reconnect);

    let negotiators = StartdRoutes { daemon, levels: &[AccessLevel::Negotiator] };
    negotiators.add(&[Command::MATCH_INFO], machine, claim_commands::match_info);

    let readers = StartdRoutes { daemon, levels: &[AccessLevel::Read] };
    readers.add(&[Command::QUERY_STARTD_ADS, Command::QUERY_MULTIPLE_ADS], machine, query::query_ads);

    let anybody = StartdRoutes { daemon, levels: &[AccessLevel::Allow] };
    anybody.add(&[X_EVENT_NOTIFICATION], host, kbdd::x_event_notification);

    let administrators = StartdRoutes { daemon, levels: &[AccessLevel::Administrator] };
    administrators.add(&vacate::COMMANDS, machine, vacate::vacate);
    administrators.add(&[Command::DRAIN_JOBS], machine, drain::drain_jobs);
    administrators.add(&[Command::CANCEL_DRAIN_JOBS], machine, drain::cancel_drain_jobs);
    administrators.add(&shutdown::COMMANDS, machine, shutdown::shut_down);
}

/// Adds commands that need the same access.
struct StartdRoutes<'a> {
    daemon: &'a Daemon,
    levels: &'static [AccessLevel],
}

impl StartdRoutes<'_> {
    /// `part` is the part of the startd that the handler needs. An administrator's commands are logged.
    fn add<P, F>(&self, commands: &[Command], part: &Arc<P>, handler: fn(Arc<P>, CommandRequest) -> F)
    where
        P: Send + Sync + 'static,
        F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
    {
        let part = part.clone();
        let is_logged = self.levels == [AccessLevel::Administrator];
        self.daemon.route(commands, self.levels, move |request: CommandRequest| {
            if is_logged {
                let peer = request.peer();
                info!(peer = %peer.socket(), user = peer.user(), "the startd got {}", request.command());
            }
            handler(part.clone(), request)
        });
    }
}
