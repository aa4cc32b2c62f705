//! `eyrie history`: the jobs that have left the queue.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use eyrie_client::{JobList, JobSummary};
use eyrie_terminal::printable;
use serde_json::json;

use super::job_table;
use super::selection::SelectionArgs;
use crate::output::print_json;
use crate::tool::ScheddOptions;

#[derive(clap::Args)]
pub(crate) struct HistoryArgs {
    #[command(flatten)]
    selection: SelectionArgs,

    /// Every user's jobs, and not only your own
    #[arg(long, conflicts_with = "user")]
    all: bool,

    /// At most this many jobs
    #[arg(long, value_name = "N", default_value = "20", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,

    /// Print one object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    schedd: ScheddOptions,
}

pub(super) async fn run(HistoryArgs { selection, all, limit, json, schedd }: HistoryArgs) -> anyhow::Result<ExitCode> {
    let pool = schedd.pool_client()?;
    let limit = limit as usize;
    let mut selection = selection.to_selection();
    if !all && selection.ids.is_empty() && selection.user.is_none() {
        selection.user = Some(pool.user_name()?);
    }
    // Once it has found every named job, the schedd need read no further.
    let names_jobs = !selection.ids.is_empty() && selection.ids.iter().all(|id| id.process.is_some());
    let wanted = if names_jobs { selection.ids.len().min(limit) } else { limit };
    let schedd = schedd.find(&pool).await?;
    let constraint = selection.to_constraint()?;
    let mut jobs = Vec::new();
    schedd.history(JobSummary::query(&constraint, Some(wanted)), None, |ad| jobs.extend(JobSummary::of(&ad))).await?;

    let mut out = BufWriter::new(io::stdout());
    if json {
        print_json(&json!({"schedd": schedd.name, "jobs": jobs}))?;
    } else if jobs.is_empty() {
        writeln!(out, "The history of {} has no such jobs.", printable(&schedd.name))?;
    } else {
        job_table::write(&mut out, &jobs, JobList::History)?;
        if jobs.len() == limit {
            writeln!(out, "\nThese are the latest {limit}; --limit lists more.")?;
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
