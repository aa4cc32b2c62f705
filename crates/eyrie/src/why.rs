//! `eyrie why`: the manager's own account of a job that waits, of cores that are idle, and of a missing worker.

mod negotiators;
mod print;
mod schedds;
mod workers;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use eyrie_classad::Expr;
use eyrie_web::Reach;
use eyrie_why::{IdleReport, JobId, JobReport, Question, Reason, explain_status};
use schedds::Search;
use serde::Serialize;

use crate::tool::{Pool, Tool};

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
        id: JobId,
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
    pool: Pool,

    /// Print one object
    #[arg(long)]
    json: bool,
}

/// One report for each negotiator that answered.
#[derive(Serialize)]
pub(crate) struct Reports<Report> {
    #[serde(flatten)]
    first: Report,
    others: Vec<Report>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.subject {
        Subject::Job { id, schedd, negotiator, options } => {
            let reports =
                about_job(&Tool::new(&options.pool)?, id, schedd, negotiator.name.as_deref(), Reach::QueueAndHistory)?;
            options.print(&reports, print::job)?;
            if reports.first.reason == Reason::UnknownJob {
                return Ok(ExitCode::FAILURE);
            }
        }
        Subject::Idle { by, negotiator, options } => {
            options.print(&about_idle(&Tool::new(&options.pool)?, by, negotiator.name.as_deref())?, print::idle)?;
        }
        Subject::Worker { name: Some(name), options } => {
            let report = workers::ask(&Tool::new(&options.pool)?, Some(&workers::look_up(&name)))?;
            options.print(&report, workers::print_one)?;
        }
        Subject::Worker { name: None, options } => {
            options.print(&workers::ask(&Tool::new(&options.pool)?, None)?, workers::print_all)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn about_idle(
    tool: &Tool,
    by: Option<String>,
    negotiator: Option<&str>,
) -> anyhow::Result<Reports<IdleReport>> {
    let (mut reports, notes) = negotiators::ask::<IdleReport>(tool, negotiator, Question::Idle { by }, None)?;
    reports.first.notes.extend(notes);
    Ok(reports)
}

pub(crate) fn about_job(
    tool: &Tool,
    id: JobId,
    schedd: Option<String>,
    negotiator: Option<&str>,
    reach: Reach,
) -> anyhow::Result<Reports<JobReport>> {
    let Search { schedds, job, mut notes } = schedds::search(tool, id, schedd, reach)?;
    let id = job.as_ref().and_then(JobId::of).unwrap_or(id);
    let settled = match &job {
        Some(job) => explain_status(id, job, eyrie_host::now()),
        None if schedds.is_empty() => {
            Some(JobReport::new(id, Reason::UnknownJob, "There is no such job; --schedd names another schedd.".into()))
        }
        None => None,
    };
    let home = schedds.first().filter(|_| job.is_some()).cloned();
    let mut reports = match settled {
        Some(first) => Reports { first, others: Vec::new() },
        None => {
            let question = Question::Job { id, schedds };
            let asked = negotiators::ask::<JobReport>(tool, negotiator, question, job.as_ref());
            let (reports, failures) =
                asked.map_err(|error| notes.iter().cloned().fold(error, anyhow::Error::context))?;
            notes.extend(failures);
            reports.furthest_first()
        }
    };
    reports.first.schedd = reports.first.schedd.or(home);
    reports.first.notes.extend(notes);
    Ok(reports)
}

impl Reports<JobReport> {
    /// A negotiator that serves other jobs or other slots has the least to say.
    fn furthest_first(mut self) -> Self {
        let has_free_slot = |report: &JobReport| report.slots.as_ref().is_some_and(|slots| slots.free > 0);
        for other in &mut self.others {
            if (has_free_slot(other), other.reason) > (has_free_slot(&self.first), self.first.reason) {
                std::mem::swap(other, &mut self.first);
            }
        }
        self
    }
}

impl Options {
    fn print<R: Serialize>(&self, report: &R, readable: fn(&mut dyn Write, &R) -> io::Result<()>) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if self.json {
            writeln!(out, "{}", crate::terminal::printable_json(&serde_json::to_string_pretty(report)?))?;
        } else {
            readable(&mut out, report)?;
        }
        out.flush()
    }
}
