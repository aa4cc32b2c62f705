//! `eyrie q`

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use serde_json::json;

use super::batches::{self, Clusters, Counts};
use super::record::{self, State};
use super::schedd::Choice;
use super::selection::Selection;
use eyrie_client::tool::PoolClient;
use eyrie_terminal::{printable, printable_json};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    selection: Selection,

    /// Every user's jobs, and not only your own
    #[arg(long, conflicts_with = "user")]
    all: bool,

    /// A line for each job instead of each batch, as when a job is named
    #[arg(long)]
    jobs: bool,

    /// Ask again and again, and show each batch's progress, until Ctrl-C
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true, default_missing_value = "2", value_parser = clap::value_parser!(u32).range(1..))]
    watch: Option<u32>,

    /// Print one object; with --watch, one on each line
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    schedd: Choice,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let tool = PoolClient::new(&args.schedd.pool)?;
    let mut out = io::stdout().lock();
    let mut seen = Clusters::default();
    let mut page = args.render(&tool, &mut seen)?;
    let Some(seconds) = args.watch else {
        out.write_all(&page)?;
        return Ok(ExitCode::SUCCESS);
    };
    loop {
        if !args.json {
            let clear = if out.is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
            writeln!(out, "{clear}{}, every {seconds} s\n", jiff::Zoned::now().strftime("%H:%M:%S"))?;
        }
        out.write_all(&page).and_then(|()| out.flush())?;
        std::thread::sleep(Duration::from_secs(seconds.into()));
        // A schedd that is restarting is worth watching for.
        page = args.render(&tool, &mut seen).unwrap_or_else(|why| {
            let why = printable(&format!("{why:#}"));
            if args.json { format!("{}\n", json!({"error": why})) } else { format!("error: {why}\n") }.into()
        });
    }
}

impl Args {
    fn render(&self, tool: &PoolClient, seen: &mut Clusters) -> anyhow::Result<Vec<u8>> {
        let Selection { ids, constraint, user } = &self.selection;
        let names_jobs = ids.iter().any(|id| id.process.is_some());
        let by_job = self.jobs || names_jobs;
        let is_whole = !names_jobs && constraint.is_none();
        let only_own = !self.all && ids.is_empty() && user.is_none();
        let mut clusters = Clusters::default();
        let mut jobs = Vec::new();
        let mut hold = None;
        let schedd = self.schedd.find(tool)?;
        tool.runtime.block_on(schedd.queue(&self.selection.expr()?, only_own, |job| {
            clusters.note(&job, is_whole);
            if by_job {
                jobs.push(job);
            } else if job.state == State::Held && hold.is_none() {
                hold = Some(job);
            }
        }))?;
        jobs.sort_unstable_by_key(|job| (job.cluster, job.process));
        if is_whole {
            clusters.remember(seen);
        }
        let (batches, totals) = clusters.batches();
        let mut page = Vec::new();
        *seen = clusters;

        if self.json {
            let mut object = json!({"schedd": schedd.name, "batches": batches, "totals": totals});
            if by_job {
                object["jobs"] = json!(jobs);
            }
            let text = if self.watch.is_some() { object.to_string() } else { format!("{object:#}") };
            writeln!(page, "{}", printable_json(&text))?;
            return Ok(page);
        }
        let Counts { done, running, idle, held, total } = totals;
        let name = printable(&schedd.name);
        if total == 0 {
            let hint = if only_own { " of yours; --all lists everyone's" } else { "" };
            writeln!(
                page,
                "The queue of {name} has no {}jobs{hint}.",
                if ids.is_empty() && is_whole { "" } else { "such " }
            )?;
            return Ok(page);
        }
        match by_job {
            true => record::write_table(&mut page, &jobs, false)?,
            false => batches::write_table(&mut page, &batches, self.watch.is_some())?,
        }
        writeln!(page, "\n{} at {name}: {done} done, {running} running, {idle} idle, {held} held", super::jobs(total))?;
        if let Some(job) = hold {
            let others = if held > 1 { " (--jobs gives every reason)" } else { "" };
            writeln!(page, "{} is held: {}{others}", job.id, printable(&job.detail()))?;
        }
        Ok(page)
    }
}
