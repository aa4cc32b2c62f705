//! The `eyrie` command.

mod condor_master;
mod config;
mod demo;
mod doctor;
mod duration;
mod eval;
mod glidein;
mod help;
mod http_plugin;
mod jobs;
mod output;
mod status;
mod token;
mod tool;
mod up;
mod why;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// An HTCondor pool in one program.
///
/// Eyrie is an HTCondor central manager, schedd and startd. It speaks HTCondor's protocol and reads its config, from the file
/// that CONDOR_CONFIG names or else from /etc/condor. `eyrie up` starts a pool with no config at all.
///
/// Eyrie is independent of the HTCondor project.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: EyrieCommand,
}

#[derive(Subcommand)]
enum EyrieCommand {
    /// Run a pool on this machine, with no config
    Up(up::UpArgs),
    /// Lend this machine to a pool, with no config and no root
    Glidein(glidein::GlideinArgs),
    /// Run the daemons of an HTCondor config, in place of condor_master
    ///
    /// It reads CONDOR_CONFIG and stays in the foreground. SIGHUP applies a new config; SIGTERM stops it. Through a link named
    /// condor_master, Eyrie takes that program's flags instead.
    Serve,
    /// Check a config without starting it
    Doctor(doctor::DoctorArgs),
    /// List the pool
    Status(status::StatusArgs),
    #[command(flatten)]
    Jobs(jobs::JobsCommand),
    /// Explain why a job waits, why cores are idle, or why a worker is missing
    Why(why::WhyArgs),
    /// Make, list and approve tokens
    Token(token::TokenArgs),
    /// Print the values of config knobs
    Config(config::ConfigArgs),
    /// Evaluate ClassAd expressions
    Eval(eval::EvalArgs),
    /// Measure a manager under a simulated pool, beside HTCondor's if that is installed
    Bench(eyrie_bench::BenchArgs),
    /// Print a shell's completions for this command
    Completions(help::CompletionsArgs),
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man(help::ManArgs),
    /// The simulated pool of `up --demo`
    #[command(hide = true)]
    Demo,
    /// The root helper: the part of `serve` that stays root
    #[command(name = "keeper", hide = true)]
    RootHelper {
        /// The -local-name of its master
        #[arg(long)]
        local_name: Option<String>,
    },
    /// The startd's file transfer plugin for http:// and https://
    #[command(hide = true)]
    HttpPlugin(http_plugin::HttpPluginArgs),
}

fn run() -> anyhow::Result<ExitCode> {
    if condor_master::is_program_name() {
        return condor_master::run();
    }
    // A master starts its daemons with arguments of its own, and no command.
    let first = std::env::args_os().nth(1).unwrap_or_default();
    if (first == "serve" || Cli::command().find_subcommand(first).is_none())
        && let Some(code) = eyrie_master::run_as_child()?
    {
        return Ok(code);
    }
    match Cli::parse().command {
        EyrieCommand::Up(args) => up::run(args),
        EyrieCommand::Glidein(args) => glidein::run(args),
        EyrieCommand::HttpPlugin(args) => {
            eyrie_master::set_process_name("eyrie-http");
            http_plugin::run(args)
        }
        EyrieCommand::Serve => eyrie_master::run_master(),
        EyrieCommand::Doctor(args) => doctor::run(args),
        EyrieCommand::Status(args) => status::run(args),
        EyrieCommand::Jobs(command) => jobs::run(command),
        EyrieCommand::Why(args) => why::run(args),
        EyrieCommand::Token(args) => token::run(args),
        EyrieCommand::Config(args) => config::run(args),
        EyrieCommand::Eval(args) => eval::run(args),
        EyrieCommand::Bench(args) => eyrie_bench::run(args),
        EyrieCommand::Completions(args) => help::completions(args, Cli::command()),
        EyrieCommand::Man(args) => help::man(args, Cli::command()),
        EyrieCommand::Demo => demo::run(),
        EyrieCommand::RootHelper { local_name } => eyrie_master::run_root_helper(local_name),
    }
}

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        let message = format!("{error:#}").lines().map(eyrie_terminal::printable).collect::<Vec<_>>().join("\n");
        let _ = writeln!(io::stderr(), "error: {message}");
        ExitCode::FAILURE
    })
}
