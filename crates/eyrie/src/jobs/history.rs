//! `eyrie history`

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use serde_json::json;

use super::record;
use super::schedd::{Choice, user};
use super::selection::Selection;
use eyrie_client::tool::PoolClient;
use eyrie_terminal::printable;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    selection: Selection,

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
    schedd: Choice,
}

pub(super) fn run(Args { mut selection, all, limit, json, schedd }: Args) -> anyhow::Result<ExitCode> {
    let tool = PoolClient::new(&schedd.pool)?;
    if !all && selection.ids.is_empty() && selection.user.is_none() {
        selection.user = Some(user(&tool)?);
    }
    // Once it has found every named job, the schedd need read no further.
    let names_jobs = !selection.ids.is_empty() && selection.ids.iter().all(|id| id.process.is_some());
    let most = if names_jobs { selection.ids.len().min(limit as usize) as u32 } else { limit };
    let schedd = schedd.find(&tool)?;
    let mut jobs = Vec::new();
    tool.runtime.block_on(schedd.history(&selection.expr()?, Some(most), |job| jobs.push(job)))?;

    let mut out = BufWriter::new(io::stdout());
    if json {
        super::print_json(&json!({"schedd": schedd.name, "jobs": jobs}))?;
    } else if jobs.is_empty() {
        writeln!(out, "The history of {} has no such jobs.", printable(&schedd.name))?;
    } else {
        record::write_table(&mut out, &jobs, true)?;
        if jobs.len() == limit as usize {
            writeln!(out, "\nThese are the latest {limit}; --limit lists more.")?;
        }
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}
