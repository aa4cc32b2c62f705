//! `eyrie q`: the jobs in the queue, by batch or one by one.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use eyrie_client::{JobList, JobSummary, PoolClient, ReportedState, count_of_jobs};
use eyrie_terminal::printable;
use serde_json::json;

use super::batches::{self, BatchCounts, ClusterCoverage, ClusterTally};
use super::job_table;
use super::selection::SelectionArgs;
use crate::output::PageStyle;
use crate::tool::ScheddOptions;

#[derive(clap::Args)]
pub(crate) struct QueueArgs {
    #[command(flatten)]
    selection: SelectionArgs,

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
    schedd: ScheddOptions,
}

pub(super) async fn run(args: QueueArgs) -> anyhow::Result<ExitCode> {
    let pool = args.schedd.pool_client()?;
    let style = PageStyle { json: args.json, watch: args.watch };
    let mut listing = QueueListing::fetch(&args, &pool, &ClusterTally::default()).await?;
    style.show(&listing.render(style)?).await?;
    while style.watch.is_some() {
        match QueueListing::fetch(&args, &pool, &listing.clusters).await {
            Ok(next) => {
                listing = next;
                style.show(&listing.render(style)?).await?;
            }
            Err(error) => style.show(&style.error_page(&error)).await?,
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// What one query of the queue has found.
struct QueueListing {
    schedd: String,
    clusters: ClusterTally,
    /// `None` unless each job is to have a line.
    jobs: Option<Vec<JobSummary>>,
    /// A table of batches shows the reason of one held job.
    first_held: Option<JobSummary>,
    is_only_own: bool,
    /// Whether ids or a constraint left jobs out.
    is_filtered: bool,
}

impl QueueListing {
    /// `earlier` has the clusters that a watch has shown before.
    async fn fetch(args: &QueueArgs, pool: &PoolClient, earlier: &ClusterTally) -> anyhow::Result<Self> {
        let selection = args.selection.to_selection();
        let names_jobs = selection.ids.iter().any(|id| id.process.is_some());
        let coverage =
            if names_jobs || selection.constraint.is_some() { ClusterCoverage::Part } else { ClusterCoverage::Whole };
        let is_only_own = !args.all && selection.ids.is_empty() && selection.user.is_none();
        let schedd = args.schedd.find(pool).await?;
        let mut listing = Self {
            schedd: schedd.name.clone(),
            clusters: ClusterTally::default(),
            jobs: (args.jobs || names_jobs).then(Vec::new),
            first_held: None,
            is_only_own,
            is_filtered: !selection.ids.is_empty() || selection.constraint.is_some(),
        };
        let constraint = selection.to_constraint()?;
        let query = JobSummary::query(&constraint, None);
        let add = |ad| {
            if let Some(job) = JobSummary::of(&ad) {
                listing.add(job, coverage);
            }
        };
        if is_only_own {
            let user = pool.user_name().with_context(|| format!("cannot read the queue of {}", schedd.name))?;
            schedd.own_queue(&user, query, add).await?;
        } else {
            schedd.queue(query, add).await?;
        }
        if let Some(jobs) = &mut listing.jobs {
            jobs.sort_unstable_by_key(JobSummary::job_id);
        }
        if coverage == ClusterCoverage::Whole {
            listing.clusters.keep_finished(earlier);
        }
        Ok(listing)
    }

    fn add(&mut self, job: JobSummary, coverage: ClusterCoverage) {
        self.clusters.add(&job, coverage);
        if let Some(jobs) = &mut self.jobs {
            jobs.push(job);
        } else if job.state == ReportedState::Held && self.first_held.is_none() {
            self.first_held = Some(job);
        }
    }

    fn render(&self, style: PageStyle) -> io::Result<Vec<u8>> {
        let (batches, totals) = self.clusters.batches();
        if style.json {
            let mut object = json!({"schedd": self.schedd, "batches": batches, "totals": totals});
            if let Some(jobs) = &self.jobs {
                object["jobs"] = json!(jobs);
            }
            return Ok(style.json_page(&object));
        }
        let BatchCounts { done, running, idle, held, total } = totals;
        let name = printable(&self.schedd);
        let mut page = Vec::new();
        if total == 0 {
            let such = if self.is_filtered { "such " } else { "" };
            let hint = if self.is_only_own { " of yours; --all lists everyone's" } else { "" };
            writeln!(page, "The queue of {name} has no {such}jobs{hint}.")?;
            return Ok(page);
        }
        match &self.jobs {
            Some(jobs) => job_table::write(&mut page, jobs, JobList::Queue)?,
            None => batches::write_table(&mut page, &batches, style)?,
        }
        let total = count_of_jobs(total);
        writeln!(page, "\n{total} at {name}: {done} done, {running} running, {idle} idle, {held} held")?;
        if let Some(job) = &self.first_held {
            let others = if held > 1 { " (--jobs gives every reason)" } else { "" };
            writeln!(page, "{} is held: {}{others}", job.id, printable(&job.detail()))?;
        }
        Ok(page)
    }
}
