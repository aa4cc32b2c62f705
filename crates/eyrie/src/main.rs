//! The `eyrie` command.

mod config;
mod eval;
mod log;
mod serve;
mod status;
mod terminal;
mod up;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// An HTCondor pool in one program.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a central manager on this machine, with no config
    Up(up::Args),
    /// Run the daemons of an HTCondor config, in place of condor_master
    Serve(serve::Args),
    /// List the pool
    Status(status::Args),
    /// Print the values of config knobs
    Config(config::Args),
    /// Evaluate ClassAd expressions
    Eval(eval::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Up(args) => up::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Status(args) => status::run(args),
        Command::Config(args) => config::run(args),
        Command::Eval(args) => eval::run(args),
    };
    outcome.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let message = format!("{error:#}").lines().map(terminal::printable).collect::<Vec<_>>().join("\n");
        let _ = writeln!(io::stderr(), "error: {message}");
        ExitCode::FAILURE
    })
}
