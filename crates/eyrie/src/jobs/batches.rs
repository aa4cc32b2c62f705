//! Jobs summed by batch: a user's clusters of one `batch_name`, or else a cluster by itself.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use eyrie_client::{JobSummary, ReportedState};
use eyrie_terminal::table;
use serde::Serialize;

use super::job_table::time_cell;
use crate::output::PageStyle;

const BAR_WIDTH: u64 = 20;
/// A watch goes on showing this many clusters that have left the queue.
const MAX_FINISHED_CLUSTERS: usize = 50;

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct BatchCounts {
    /// This includes the jobs that have left the queue, in whatever way.
    pub(super) done: u64,
    pub(super) running: u64,
    pub(super) idle: u64,
    pub(super) held: u64,
    pub(super) total: u64,
}

/// The clusters that were seen, by number.
#[derive(Default)]
pub(super) struct ClusterTally(BTreeMap<u32, JobBatch>);

#[derive(Clone, Serialize)]
pub(super) struct JobBatch {
    owner: String,
    name: Option<String>,
    program: String,
    clusters: Vec<u32>,
    submitted: i64,
    #[serde(flatten)]
    counts: BatchCounts,
}

/// Whether a query lists every queued job of a cluster, so that its other jobs must have left the queue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ClusterCoverage {
    Whole,
    Part,
}

impl BatchCounts {
    fn add(&mut self, other: Self) {
        self.done += other.done;
        self.running += other.running;
        self.idle += other.idle;
        self.held += other.held;
        self.total += other.total;
    }
}

impl ClusterTally {
    pub(super) fn add(&mut self, job: &JobSummary, coverage: ClusterCoverage) {
        let JobBatch { counts, .. } = self.0.entry(job.cluster).or_insert_with(|| {
            let total = match coverage {
                ClusterCoverage::Whole => job.cluster_size.map_or(0, u64::from),
                ClusterCoverage::Part => 0,
            };
            JobBatch {
                owner: job.owner.clone(),
                name: job.batch.clone(),
                program: job.program().to_owned(),
                clusters: vec![job.cluster],
                submitted: job.submitted,
                counts: BatchCounts { total, ..BatchCounts::default() },
            }
        });
        match job.state {
            ReportedState::Idle => counts.idle += 1,
            ReportedState::Running | ReportedState::Suspended => counts.running += 1,
            ReportedState::Held => counts.held += 1,
            ReportedState::Removed | ReportedState::Completed | ReportedState::Failed => counts.done += 1,
        }
    }

    /// Keeps the clusters of an earlier query that have left the queue since.
    pub(super) fn keep_finished(&mut self, earlier: &Self) {
        let gone = earlier.0.iter().filter(|(cluster, _)| !self.0.contains_key(cluster));
        let finished = |batch: &JobBatch| JobBatch {
            counts: BatchCounts { total: batch.counts_with_departed().total, ..BatchCounts::default() },
            ..batch.clone()
        };
        let latest: Vec<_> =
            gone.rev().take(MAX_FINISHED_CLUSTERS).map(|(&cluster, batch)| (cluster, finished(batch))).collect();
        self.0.extend(latest);
    }

    /// Gives the batches in the order of their first clusters, and their sum.
    pub(super) fn batches(&self) -> (Vec<JobBatch>, BatchCounts) {
        let mut batches = Vec::<JobBatch>::new();
        let mut positions = HashMap::new();
        let mut sum = BatchCounts::default();
        for (&number, cluster) in &self.0 {
            let counts = cluster.counts_with_departed();
            sum.add(counts);
            let position =
                cluster.name.as_ref().map(|name| *positions.entry((&cluster.owner, name)).or_insert(batches.len()));
            match position.and_then(|position| batches.get_mut(position)) {
                Some(batch) => {
                    batch.clusters.push(number);
                    batch.counts.add(counts);
                }
                None => batches.push(JobBatch { counts, ..cluster.clone() }),
            }
        }
        (batches, sum)
    }
}

impl JobBatch {
    fn counts_with_departed(&self) -> BatchCounts {
        let BatchCounts { done, running, idle, held, total } = self.counts;
        let total = total.max(done + running + idle + held);
        BatchCounts { done: total - running - idle - held, total, ..self.counts }
    }
}

pub(super) fn write_table(out: &mut impl Write, batches: &[JobBatch], style: PageStyle) -> io::Result<()> {
    let with_progress = style.watch.is_some();
    let mut headings = vec!["CLUSTER", "OWNER", "BATCH", "SUBMITTED", "DONE", "RUNNING", "IDLE", "HELD", "TOTAL"];
    if with_progress {
        headings.push("PROGRESS");
    }
    let row = |batch: &JobBatch| {
        let BatchCounts { done, running, idle, held, total } = batch.counts;
        let clusters = match &batch.clusters[..] {
            [first, .., last] if batch.clusters.len() > 3 => format!("{first},...,{last}"),
            few => few.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        };
        let name = batch.name.as_ref().unwrap_or(&batch.program);
        let mut row = vec![clusters, batch.owner.clone(), name.clone(), time_cell(batch.submitted)];
        row.extend(
            [done, running, idle, held, total].map(|count| if count == 0 { "-".into() } else { count.to_string() }),
        );
        if with_progress {
            row.push(progress_bar(batch.counts));
        }
        row
    };
    table(out, &headings, batches.iter().map(row))
}

fn progress_bar(BatchCounts { done, running, total, .. }: BatchCounts) -> String {
    let cells = |count: u64| (count * BAR_WIDTH / total.max(1)) as usize;
    let filled = "#".repeat(cells(done)) + &">".repeat(cells(done + running) - cells(done));
    format!("[{filled:.<width$}] {}%", 100 * done / total.max(1), width = BAR_WIDTH as usize)
}
