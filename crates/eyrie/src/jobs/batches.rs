//! Jobs summed by batch: a user's clusters of one `batch_name`, or else a cluster by itself.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use serde::Serialize;

use super::record::{Record, State, moment};
use eyrie_terminal::table;

const BAR_WIDTH: u64 = 20;
/// Clusters that have left the queue, which a watch goes on showing.
const MOST_REMEMBERED: usize = 50;

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Counts {
    /// With those that have left the queue, in whatever way.
    pub(super) done: u64,
    pub(super) running: u64,
    pub(super) idle: u64,
    pub(super) held: u64,
    pub(super) total: u64,
}

/// The clusters that were seen, by number.
#[derive(Default)]
pub(super) struct Clusters(BTreeMap<u32, Batch>);

#[derive(Clone, Serialize)]
pub(super) struct Batch {
    owner: String,
    name: Option<String>,
    program: String,
    clusters: Vec<u32>,
    submitted: i64,
    #[serde(flatten)]
    counts: Counts,
}

impl Counts {
    fn add(&mut self, other: Self) {
        let Self { done, running, idle, held, total } = other;
        *self = Self {
            done: self.done + done,
            running: self.running + running,
            idle: self.idle + idle,
            held: self.held + held,
            total: self.total + total,
        };
    }
}

impl Clusters {
    /// `is_whole` says that every queued job of the cluster will be noted, so that the others must have left.
    pub(super) fn note(&mut self, job: &Record, is_whole: bool) {
        let Batch { counts, .. } = self.0.entry(job.cluster).or_insert_with(|| {
            let total = job.cluster_size.filter(|_| is_whole).map_or(0, u64::from);
            Batch {
                owner: job.owner.clone(),
                name: job.batch.clone(),
                program: job.program().to_owned(),
                clusters: vec![job.cluster],
                submitted: job.submitted,
                counts: Counts { total, ..Counts::default() },
            }
        });
        match job.state {
            State::Idle => counts.idle += 1,
            State::Running | State::Suspended => counts.running += 1,
            State::Held => counts.held += 1,
            State::Removed | State::Completed | State::Failed => counts.done += 1,
        }
    }

    /// Keeps the clusters of an earlier look that have left the queue since.
    pub(super) fn remember(&mut self, earlier: &Self) {
        let gone = earlier.0.iter().filter(|(cluster, _)| !self.0.contains_key(cluster));
        let finished = |batch: &Batch| Batch {
            counts: Counts { total: batch.settled().total, ..Counts::default() },
            ..batch.clone()
        };
        let latest: Vec<_> =
            gone.rev().take(MOST_REMEMBERED).map(|(&cluster, batch)| (cluster, finished(batch))).collect();
        self.0.extend(latest);
    }

    /// In the order of their first clusters, and their sum.
    pub(super) fn batches(&self) -> (Vec<Batch>, Counts) {
        let mut batches = Vec::<Batch>::new();
        let mut places = HashMap::new();
        let mut sum = Counts::default();
        for (&number, cluster) in &self.0 {
            let counts = cluster.settled();
            sum.add(counts);
            let place =
                cluster.name.as_ref().map(|name| *places.entry((&cluster.owner, name)).or_insert(batches.len()));
            match place.and_then(|place| batches.get_mut(place)) {
                Some(batch) => {
                    batch.clusters.push(number);
                    batch.counts.add(counts);
                }
                None => batches.push(Batch { counts, ..cluster.clone() }),
            }
        }
        (batches, sum)
    }
}

impl Batch {
    fn settled(&self) -> Counts {
        let Counts { done, running, idle, held, total } = self.counts;
        let total = total.max(done + running + idle + held);
        Counts { done: total - running - idle - held, total, ..self.counts }
    }
}

pub(super) fn write_table(out: &mut impl Write, batches: &[Batch], with_progress: bool) -> io::Result<()> {
    let headings = ["CLUSTER", "OWNER", "BATCH", "SUBMITTED", "DONE", "RUNNING", "IDLE", "HELD", "TOTAL", "PROGRESS"];
    let row = |batch: &Batch| {
        let Counts { done, running, idle, held, total } = batch.counts;
        let clusters = match &batch.clusters[..] {
            [first, .., last] if batch.clusters.len() > 3 => format!("{first},...,{last}"),
            few => few.iter().map(u32::to_string).collect::<Vec<_>>().join(","),
        };
        let name = batch.name.as_ref().unwrap_or(&batch.program);
        let mut row = vec![clusters, batch.owner.clone(), name.clone(), moment(batch.submitted)];
        row.extend(
            [done, running, idle, held, total].map(|count| if count == 0 { "-".into() } else { count.to_string() }),
        );
        row.extend(with_progress.then(|| bar(batch.counts)));
        row
    };
    table(out, &headings[..headings.len() - usize::from(!with_progress)], batches.iter().map(row))
}

fn bar(Counts { done, running, total, .. }: Counts) -> String {
    let cells = |count: u64| (count * BAR_WIDTH / total.max(1)) as usize;
    let filled = "#".repeat(cells(done)) + &">".repeat(cells(done + running) - cells(done));
    format!("[{filled:.<width$}] {}%", 100 * done / total.max(1), width = BAR_WIDTH as usize)
}
