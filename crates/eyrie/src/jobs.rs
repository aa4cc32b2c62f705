//! The user's commands: submitting jobs, listing them, acting on them and waiting for them.

mod act;
mod annex;
mod batches;
mod command_line;
mod history;
mod queue;
mod record;
mod schedd;
mod selection;
mod submit;
mod wait;

use std::io::{self, Write};
use std::process::ExitCode;

use act::Action;

use eyrie_terminal::{printable, printable_json};

pub(crate) use wait::duration;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Submit the jobs of a submit file, or a command
    Submit(Box<submit::Args>),
    /// List the jobs in the queue
    #[command(alias = "queue")]
    Q(queue::Args),
    /// List jobs that have left the queue, the latest first
    History(history::Args),
    /// Stop jobs, and keep them from running until they are released
    Hold(act::Args),
    /// Let held jobs run again
    Release(act::Args),
    /// Remove jobs from the queue
    Rm(act::Args),
    /// Wait until jobs have ended or are held
    #[command(
        after_help = "The exit status is 0 if all succeeded, 3 if one failed, is held or was removed, and 4 on a timeout."
    )]
    Wait(wait::Args),
    /// Rent EC2 instances that join the pool
    Annex(Box<annex::Args>),
}

pub(crate) fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Submit(args) => submit::run(*args),
        Command::Q(args) => queue::run(args),
        Command::History(args) => history::run(args),
        Command::Hold(args) => act::run(Action::Hold, args),
        Command::Release(args) => act::run(Action::Release, args),
        Command::Rm(args) => act::run(Action::Remove, args),
        Command::Wait(args) => wait::run(args),
        Command::Annex(args) => annex::run(*args),
    }
}

/// `1 job`, `2 jobs`
fn jobs(count: u64) -> String {
    format!("{count} job{}", if count == 1 { "" } else { "s" })
}

fn complain(kind: &str, message: &str) {
    let _ = writeln!(io::stderr(), "{kind}: {}", printable(message));
}

fn print_json(object: &serde_json::Value) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable_json(&format!("{object:#}")))
}
