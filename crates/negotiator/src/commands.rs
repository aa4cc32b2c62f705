//! The commands that the negotiator answers: `condor_reschedule`'s, and `condor_userprio`'s.

mod edits;
mod listings;

use std::sync::Arc;

use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest};
use eyrie_wire::Command;

use crate::Negotiator;

const LEASES: [Command; 3] = [Command::MANAGE_CEILING, Command::MANAGE_FLOOR, Command::MANAGE_PRIORITY_FACTOR];
const EDITS: [Command; 8] = [
    Command::SET_FLOOR,
    Command::SET_CEILING,
    Command::SET_PRIORITY,
    Command::SET_ACCUMUSAGE,
    Command::SET_BEGINTIME,
    Command::SET_LASTTIME,
    Command::RESET_USAGE,
    Command::DELETE_USER,
];

/// Registers each command with its handler, and with the access levels that may send it.
pub(crate) fn route(negotiator: &Arc<Negotiator>) {
    let schedds = &[AccessLevel::Daemon, AccessLevel::AdvertiseSchedd, AccessLevel::Administrator];
    add(negotiator, &[Command::RESCHEDULE], schedds, reschedule);
    add(
        negotiator,
        &[Command::QUERY_ACCOUNTING_ADS, Command::QUERY_NEGOTIATOR_ADS],
        &[AccessLevel::Read],
        listings::query,
    );
    add(negotiator, &[Command::GET_PRIORITY, Command::GET_PRIORITY_ROLLUP], &[AccessLevel::Read], listings::numbered);
    add(negotiator, &[Command::GET_RESLIST], &[AccessLevel::Read], listings::slots);
    add(negotiator, &[Command::SET_PRIORITYFACTOR], &[AccessLevel::Write], edits::set_factor);
    add(negotiator, &LEASES, &[AccessLevel::Administrator], edits::lease);
    add(negotiator, &EDITS, &[AccessLevel::Administrator], edits::edit_without_reply);
    add(negotiator, &[Command::RESET_ALL_USAGE], &[AccessLevel::Administrator], edits::reset_all_usage);
}

fn add<F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static>(
    negotiator: &Arc<Negotiator>,
    commands: &[Command],
    levels: &'static [AccessLevel],
    handler: fn(Arc<Negotiator>, CommandRequest) -> F,
) {
    let own = negotiator.clone();
    negotiator.daemon.route(commands, levels, move |request| handler(own.clone(), request));
}

/// `RESCHEDULE`: nothing in, nothing out. It only asks for a cycle, so the schedd never waits for one.
async fn reschedule(negotiator: Arc<Negotiator>, _: CommandRequest) -> Result<AfterCommand, CommandError> {
    negotiator.want_cycle();
    Ok(AfterCommand::Close)
}
