//! `eyrie why`: the negotiator's own account of a job that waits, and of cores that are idle.

mod negotiators;
mod print;
mod schedds;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use eyrie_classad::Expr;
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
        options: Options,
    },
    /// Idle cores by site and cause, and any attribute that multiplies the autoclusters
    Idle {
        /// What gives a slot's site; by default EYRIE_PARTITION_BY, or else GLIDEIN_Site and the like
        #[arg(long, value_name = "EXPR", value_parser = |text: &str| Expr::parse(text).map(|by| by.to_string()))]
        by: Option<String>,
        #[command(flatten)]
        options: Options,
    },
}

#[derive(clap::Args)]
struct Options {
    #[command(flatten)]
    pool: Pool,

    /// Ask this negotiator only
    #[arg(long, value_name = "NAME")]
    negotiator: Option<String>,

    /// Print one object
    #[arg(long)]
    json: bool,
}

/// One report for each negotiator that answered.
#[derive(Serialize)]
struct Reports<Report> {
    #[serde(flatten)]
    first: Report,
    others: Vec<Report>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args.subject {
        Subject::Job { id, schedd, options } => {
            let reports = about_job(id, schedd, &options)?;
            reports.print(&options, print::job)?;
            Ok(if reports.first.reason == Reason::UnknownJob { ExitCode::FAILURE } else { ExitCode::SUCCESS })
        }
        Subject::Idle { by, options } => {
            let (tool, question) = (Tool::new(&options.pool)?, Question::Idle { by });
            let (mut reports, notes) =
                negotiators::ask::<IdleReport>(&tool, options.negotiator.as_deref(), question, None)?;
            reports.first.notes.extend(notes);
            reports.print(&options, print::idle)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn about_job(id: JobId, schedd: Option<String>, options: &Options) -> anyhow::Result<Reports<JobReport>> {
    let tool = Tool::new(&options.pool)?;
    let Search { schedds, job, mut notes } = schedds::search(&tool, id, schedd)?;
    let id = job.as_ref().and_then(JobId::of).unwrap_or(id);
    let settled = match &job {
        Some(job) => explain_status(id, job, eyrie_daemon::now()),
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
            let asked = negotiators::ask::<JobReport>(&tool, options.negotiator.as_deref(), question, job.as_ref());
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

impl<Report: Serialize> Reports<Report> {
    fn print(&self, options: &Options, readable: fn(&mut dyn Write, &Self) -> io::Result<()>) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        if options.json {
            writeln!(out, "{}", crate::terminal::printable_json(&serde_json::to_string_pretty(self)?))?;
        } else {
            readable(&mut out, self)?;
        }
        out.flush()
    }
}
