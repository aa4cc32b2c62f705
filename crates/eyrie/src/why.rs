//! `eyrie why`: the manager's own account of a job that waits, of cores that are idle, and of a missing worker.

mod print;
mod workers;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use eyrie_classad::Expr;
use eyrie_client::why::{JobSearchScope, about_all_workers, about_idle, about_job, about_worker};
use eyrie_why::{JobOrCluster, WaitReason};
use serde::Serialize;

use crate::tool::{PoolOption, block_on};

/// It finds the pool, and its own credentials, through CONDOR_CONFIG.
#[derive(clap::Args)]
pub(crate) struct WhyArgs {
    #[command(subcommand)]
    subject: WhySubject,
}

#[derive(clap::Subcommand)]
enum WhySubject {
    /// Why a job is not running, which clauses remove which slots, and the smallest change that would match
    Job {
        /// A job such as 12.0, or a cluster such as 12 for its first idle job
        id: JobOrCluster,
        /// The job's schedd; by default the local one, or else the only one that has such a job
        #[arg(long, value_name = "NAME")]
        schedd: Option<String>,
        #[command(flatten)]
        negotiator: NegotiatorOption,
        #[command(flatten)]
        options: WhyOptions,
    },
    /// Idle cores by site and cause, and any attribute that multiplies the autoclusters
    Idle {
        /// What gives a slot's site; by default EYRIE_PARTITION_BY, or else GLIDEIN_Site and the like
        #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text).map(|by| by.to_string()))]
        by: Option<String>,
        #[command(flatten)]
        negotiator: NegotiatorOption,
        #[command(flatten)]
        options: WhyOptions,
    },
    /// Why a worker was refused or lost; without a name, the sums by cause and site
    Worker {
        /// Its host name, a slot's name, or the address that it connects from
        #[arg(value_name = "NAME|IP")]
        name: Option<String>,
        #[command(flatten)]
        options: WhyOptions,
    },
}

#[derive(clap::Args)]
struct NegotiatorOption {
    /// Ask this negotiator only
    #[arg(long = "negotiator", value_name = "NAME")]
    name: Option<String>,
}

#[derive(clap::Args)]
struct WhyOptions {
    #[command(flatten)]
    pool: PoolOption,

    /// Print one object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: WhyArgs) -> anyhow::Result<ExitCode> {
    block_on(explain(args.subject))
}

async fn explain(subject: WhySubject) -> anyhow::Result<ExitCode> {
    match subject {
        WhySubject::Job { id, schedd, negotiator, options } => {
            let pool = options.pool.client()?;
            let scope = JobSearchScope::QueueAndHistory;
            let reports = about_job(&pool, id, schedd, negotiator.name.as_deref(), scope).await?;
            options.print(&reports, print::job)?;
            if reports.first.reason == WaitReason::UnknownJob {
                return Ok(ExitCode::FAILURE);
            }
        }
        WhySubject::Idle { by, negotiator, options } => {
            let reports = about_idle(&options.pool.client()?, by, negotiator.name.as_deref()).await?;
            options.print(&reports, print::idle)?;
        }
        WhySubject::Worker { name: Some(name), options } => {
            let report = about_worker(&options.pool.client()?, &name).await?;
            options.print(&report, workers::print_one)?;
        }
        WhySubject::Worker { name: None, options } => {
            options.print(&about_all_workers(&options.pool.client()?).await?, workers::print_all)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl WhyOptions {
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
