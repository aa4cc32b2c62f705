//! `eyrie why`: the manager's own account of a job that waits, of cores that are idle, and of a missing worker.

mod print;
mod workers;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use eyrie_classad::Expr;
use eyrie_client::why::{JobSearchScope, NegotiatorReports, about_idle, about_job};
use eyrie_why::{JobOrCluster, Reason};
use serde::Serialize;

use eyrie_client::tool::{PoolClient, PoolOption};

/// It finds the pool, and its own credentials, through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    subject: Subject,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Why a job is not running, which clauses remove which slots, and the smallest change that would match
    Job {
        /// A job such as 12.0, or a cluster such as 12 for its first idle job
        id: JobOrCluster,
        /// The job's schedd; by default the local one, or else the only one that has such a job
        #[arg(long, value_name = "NAME")]
        schedd: Option<String>,
        #[command(flatten)]
        negotiator: Negotiator,
        #[command(flatten)]
        options: Options,
    },
    /// Idle cores by site and cause, and any attribute that multiplies the autoclusters
    Idle {
        /// What gives a slot's site; by default EYRIE_PARTITION_BY, or else GLIDEIN_Site and the like
        #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text).map(|by| by.to_string()))]
        by: Option<String>,
        #[command(flatten)]
        negotiator: Negotiator,
        #[command(flatten)]
        options: Options,
    },
    /// Why a worker was refused or lost; without a name, the sums by cause and site
    Worker {
        /// Its host name, a slot's name, or the address that it connects from
        #[arg(value_name = "NAME|IP")]
        name: Option<String>,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(clap::Args)]
struct Negotiator {
    /// Ask this negotiator only
    #[arg(long = "negotiator", value_name = "NAME")]
    name: Option<String>,
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    pool: PoolOption,

    /// Print one object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.subject {
        Subject::Job { id, schedd, negotiator, options } => {
            let reports = about_job(
                &PoolClient::new(&options.pool)?,
                id,
                schedd,
                negotiator.name.as_deref(),
                JobSearchScope::QueueAndHistory,
            )?;
            options.print(&reports, print::job)?;
            if reports.first.reason == Reason::UnknownJob {
                return Ok(ExitCode::FAILURE);
            }
        }
        Subject::Idle { by, negotiator, options } => {
            options
                .print(&about_idle(&PoolClient::new(&options.pool)?, by, negotiator.name.as_deref())?, print::idle)?;
        }
        Subject::Worker { name: Some(name), options } => {
            let report = workers::ask(&PoolClient::new(&options.pool)?, Some(&workers::look_up(&name)))?;
            options.print(&report, workers::print_one)?;
        }
        Subject::Worker { name: None, options } => {
            options.print(&workers::ask(&PoolClient::new(&options.pool)?, None)?, workers::print_all)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Options {
    fn print<R: Serialize>(&self, report: &R, readable: fn(&mut dyn Write, &R) -> io::Result<()>) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if self.json {
            writeln!(out, "{}", eyrie_terminal::printable_json(&serde_json::to_string_pretty(report)?))?;
        } else {
            readable(&mut out, report)?;
        }
        out.flush()
    }
}
