//! The user's commands: submitting jobs, listing them, acting on them and waiting for them.

mod act;
mod annex;
mod batches;
mod history;
mod job_table;
mod queue;
mod selection;
mod submit;
mod submit_flags;
mod wait;

use std::process::ExitCode;

use eyrie_client::JobAction;

use crate::tool::block_on;

#[derive(clap::Subcommand)]
pub(crate) enum JobsCommand {
    /// Submit the jobs of a submit file, or a command
    Submit(Box<submit::SubmitArgs>),
    /// List the jobs in the queue
    #[command(alias = "queue")]
    Q(queue::QueueArgs),
    /// List jobs that have left the queue, the latest first
    History(history::HistoryArgs),
    /// Stop jobs, and keep them from running until they are released
    Hold(act::ActArgs),
    /// Let held jobs run again
    Release(act::ActArgs),
    /// Remove jobs from the queue
    Rm(act::ActArgs),
    /// Wait until jobs have ended or are held
    #[command(
        after_help = "The exit status is 0 if all succeeded, 3 if one failed, is held or was removed, and 4 on a timeout."
    )]
    Wait(wait::WaitArgs),
    /// Rent EC2 instances that join the pool
    Annex(Box<annex::AnnexArgs>),
}

pub(crate) fn run(command: JobsCommand) -> anyhow::Result<ExitCode> {
    match command {
        JobsCommand::Submit(args) => block_on(submit::run(*args)),
        JobsCommand::Q(args) => block_on(queue::run(args)),
        JobsCommand::History(args) => block_on(history::run(args)),
        JobsCommand::Hold(args) => block_on(act::run(JobAction::Hold, args)),
        JobsCommand::Release(args) => block_on(act::run(JobAction::Release, args)),
        JobsCommand::Rm(args) => block_on(act::run(JobAction::Remove, args)),
        JobsCommand::Wait(args) => block_on(wait::run(args)),
        JobsCommand::Annex(args) => block_on(annex::run(*args)),
    }
}
