//! `eyrie wait`: waiting for jobs, and telling how they ended.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use eyrie_client::{JobSummaries, ReportedState, WaitError, count_of_jobs, wait_for_jobs};
use eyrie_terminal::printable;
use eyrie_why::JobOrCluster;
use serde_json::json;

use crate::duration::parse_duration;
use crate::output::{print_json, print_message};
use crate::tool::ScheddOptions;

/// The exit status if a job failed, is held or was removed.
pub(super) const UNSUCCESSFUL: u8 = 3;
const TIMED_OUT: u8 = 4;
const MAX_LISTED_JOBS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct WaitArgs {
    /// Jobs such as 12.0, or clusters such as 12
    #[arg(value_name = "JOB", required = true)]
    ids: Vec<JobOrCluster>,

    /// Give up after this long, such as 90 (seconds), 10m or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,

    /// Print one object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    schedd: ScheddOptions,
}

pub(super) async fn run(args: WaitArgs) -> anyhow::Result<ExitCode> {
    let pool = args.schedd.pool_client()?;
    // The exit status is the answer even if nobody reads the output, so a failure to print is dropped.
    match wait_for_jobs(&pool, args.schedd.name.as_deref(), &args.ids, args.timeout).await {
        Ok(jobs) => {
            let _ = if args.json {
                let outcome = if all_succeeded(&jobs) { "success" } else { "failure" };
                print_json(&json!({"outcome": outcome, "jobs": Vec::from_iter(jobs.values())}))
            } else {
                write_summary(&mut io::stdout().lock(), &jobs)
            };
            Ok(if all_succeeded(&jobs) { ExitCode::SUCCESS } else { UNSUCCESSFUL.into() })
        }
        Err(error @ WaitError::TimedOut) => {
            print_message("error", &error.to_string());
            if args.json {
                let _ = print_json(&json!({"outcome": "timeout"}));
            }
            Ok(TIMED_OUT.into())
        }
        Err(error) => Err(error.into()),
    }
}

pub(super) fn all_succeeded(jobs: &JobSummaries) -> bool {
    jobs.values().all(|job| job.state == ReportedState::Completed)
}

/// Writes a line for each job that did not succeed, and then the counts.
pub(super) fn write_summary(out: &mut impl Write, jobs: &JobSummaries) -> io::Result<()> {
    for job in jobs.values().filter(|job| job.state != ReportedState::Completed).take(MAX_LISTED_JOBS) {
        writeln!(out, "{} {}: {}", job.id, job.state.word(), printable(&job.detail()))?;
    }
    let mut counts = Vec::new();
    for state in [ReportedState::Completed, ReportedState::Failed, ReportedState::Held, ReportedState::Removed] {
        let count = jobs.values().filter(|job| job.state == state).count();
        if count > 0 {
            counts.push(format!("{count} {}", state.word()));
        }
    }
    writeln!(out, "{}: {}.", count_of_jobs(jobs.len() as u64), counts.join(", "))
}
