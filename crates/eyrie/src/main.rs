//! The `eyrie` command.

mod config;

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
}

fn main() -> anyhow::Result<ExitCode> {
    match Cli::parse().command {
        Command::Config(args) => config::run(args),
    }
}
