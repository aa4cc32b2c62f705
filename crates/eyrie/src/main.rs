//! The `eyrie` command.

use clap::Parser;

/// An HTCondor pool in one program.
#[derive(Parser)]
#[command(version)]
struct Cli {}

fn main() {
    Cli::parse();
}
