//! The `eyrie` command.

mod config;
mod eval;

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
    /// Print the values of config knobs
    Config(config::Args),
    /// Evaluate ClassAd expressions
    Eval(eval::Args),
}

fn main() -> anyhow::Result<ExitCode> {
    match Cli::parse().command {
        Command::Config(args) => config::run(args),
        Command::Eval(args) => eval::run(args),
    }
}
