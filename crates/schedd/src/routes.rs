//! The schedd's commands: the access level that each needs, and the handler that answers it.

use std::sync::Arc;

use eyrie_daemon::AccessLevel::{Administrator, Allow, Negotiator, Read, Write};
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, Daemon};
use eyrie_wire::Command;

use crate::advertise::ScheddAdvertiser;
use crate::claim::ClaimTable;
use crate::commands::{
    ActOnJobsHandler, EnableUsersHandler, JobAdmitter, OffHandler, QmgmtHandler, QmgmtParts, QueryHistoryHandler,
    QueryJobsHandler, QueryUsersHandler, SpoolJobFilesHandler, SpoolTransfer, TransactionBudget, TransferDataHandler,
    UserRecordSearch,
};
use crate::job_transfers::TransferServer;
use crate::negotiate::Negotiations;
use crate::schedd_ad::ScheddAds;
use crate::shutdown::ExitControl;
use crate::wiring::{QueueParts, RunParts};

pub(crate) fn route_commands(parts: &QueueParts, run_parts: &RunParts) {
    route_qmgmt(parts, &run_parts.ads);
    route_job_commands(parts, run_parts);
    route_user_commands(parts);
    route_spool_commands(parts);
    route_pool_commands(&parts.daemon, run_parts);
}

pub(crate) fn route_off_commands(daemon: &Daemon, exit: &Arc<ExitControl>) {
    route(daemon, &OffHandler::COMMANDS, &[Administrator], OffHandler { exit: exit.clone() }, OffHandler::answer);
}

fn route_qmgmt(parts: &QueueParts, ads: &Arc<ScheddAds>) {
    let QueueParts { daemon, settings, queue, .. } = parts;
    let admitter = JobAdmitter {
        daemon: daemon.clone(),
        settings: settings.clone(),
        queue: queue.clone(),
        ads: ads.clone(),
        spool: parts.spool.clone(),
        time_slices: parts.time_slices.clone(),
    };
    let qmgmt = Arc::new(QmgmtHandler(QmgmtParts {
        settings: settings.clone(),
        queue: queue.clone(),
        scanner: parts.scanner.clone(),
        os_users: parts.os_users.clone(),
        admitter,
        committer: parts.committer.clone(),
        user_log: parts.user_log.clone(),
        budget: TransactionBudget::default(),
    }));
    route(daemon, &[Command::QMGMT_READ_CMD], &[Read], qmgmt.clone(), QmgmtHandler::answer);
    route(daemon, &[Command::QMGMT_WRITE_CMD], &[Write], qmgmt, QmgmtHandler::answer);
}

fn route_job_commands(parts: &QueueParts, run_parts: &RunParts) {
    let QueueParts { daemon, settings, queue, scanner, committer, user_log, time_slices, .. } = parts;
    let query_jobs = QueryJobsHandler {
        settings: settings.clone(),
        queue: queue.clone(),
        scanner: scanner.clone(),
        committer: committer.clone(),
        user_log: user_log.clone(),
        flocking: run_parts.flocking.clone(),
    };
    let commands = [Command::QUERY_JOB_ADS, Command::QUERY_JOB_ADS_WITH_AUTH];
    route(daemon, &commands, &[Read], query_jobs, QueryJobsHandler::answer);

    let query_history = QueryHistoryHandler { settings: settings.clone(), time_slices: time_slices.clone() };
    route(daemon, &[Command::QUERY_SCHEDD_HISTORY], &[Read], query_history, QueryHistoryHandler::answer);

    let act_on_jobs = ActOnJobsHandler {
        settings: settings.clone(),
        queue: queue.clone(),
        scanner: scanner.clone(),
        committer: committer.clone(),
        user_log: user_log.clone(),
    };
    route(daemon, &[Command::ACT_ON_JOBS], &[Write], act_on_jobs, ActOnJobsHandler::answer);
}

fn route_user_commands(parts: &QueueParts) {
    let QueueParts { daemon, settings, queue, committer, time_slices, .. } = parts;
    let search = UserRecordSearch { queue: queue.clone(), time_slices: time_slices.clone() };
    let query_users = QueryUsersHandler { search: search.clone() };
    route(daemon, &[Command::QUERY_USERREC_ADS], &[Read], query_users, QueryUsersHandler::answer);

    let enable_users = EnableUsersHandler {
        settings: settings.clone(),
        queue: queue.clone(),
        committer: committer.clone(),
        search,
        editing: tokio::sync::Mutex::default(),
    };
    let commands = [Command::ENABLE_USERREC, Command::DISABLE_USERREC];
    route(daemon, &commands, &[Administrator], enable_users, EnableUsersHandler::answer);
}

fn route_spool_commands(parts: &QueueParts) {
    let QueueParts { daemon, settings, queue, scanner, committer, spool, transfer_queue, .. } = parts;
    let transfer =
        SpoolTransfer { daemon: daemon.clone(), spool: spool.clone(), transfer_queue: transfer_queue.clone() };
    let spool_files = SpoolJobFilesHandler {
        settings: settings.clone(),
        queue: queue.clone(),
        committer: committer.clone(),
        transfer: transfer.clone(),
    };
    route(daemon, &[Command::SPOOL_JOB_FILES_WITH_PERMS], &[Write], spool_files, SpoolJobFilesHandler::answer);

    let transfer_data =
        TransferDataHandler { settings: settings.clone(), queue: queue.clone(), scanner: scanner.clone(), transfer };
    route(daemon, &[Command::TRANSFER_DATA_WITH_PERMS], &[Write], transfer_data, TransferDataHandler::answer);
}

/// The commands that concern the schedd's ads, matches, claims and running jobs.
fn route_pool_commands(daemon: &Daemon, parts: &RunParts) {
    let commands = [Command::QUERY_SCHEDD_ADS, Command::QUERY_SUBMITTOR_ADS];
    route(daemon, &commands, &[Read], parts.ads.clone(), ScheddAds::answer_query);
    route(daemon, &[Command::RESCHEDULE], &[Write], parts.advertiser.clone(), ScheddAdvertiser::answer_reschedule);
    route(daemon, &[Command::NEGOTIATE], &[Negotiator], parts.negotiations.clone(), Negotiations::answer_negotiate);

    // A worker in a claim's session holds no level, so these handlers ask for the first themselves, of any other peer.
    let commands = [Command::ALIVE, Command::RELEASE_CLAIM];
    route(daemon, &commands, &[Read, Allow], parts.claims.clone(), ClaimTable::answer_startd);
    let commands = [Command::FILETRANS_UPLOAD, Command::FILETRANS_DOWNLOAD];
    route(daemon, &commands, &[Write, Allow], parts.transfers.clone(), TransferServer::answer_transfer);
}

fn route<H: Send + Sync + 'static, F>(
    daemon: &Daemon,
    commands: &[Command],
    levels: &'static [AccessLevel],
    handler: impl Into<Arc<H>>,
    answer: fn(Arc<H>, CommandRequest) -> F,
) where
    F: Future<Output = Result<AfterCommand, CommandError>> + Send + 'static,
{
    let handler = handler.into();
    daemon.route(commands, levels, move |request| answer(handler.clone(), request));
}
