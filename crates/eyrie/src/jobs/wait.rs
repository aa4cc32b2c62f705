//! `eyrie wait`: it asks the queue until no job is left to run. It looks each job up in the history as soon as that
//! has left the queue, since other users' jobs push old records out.

mod event_log;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::bail;
use eyrie_why::JobOrCluster;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::record::{Record, State};
use super::schedd::{Choice, Schedd};
use super::selection::Selection;
use super::{complain, print_json};
use eyrie_client::tool::PoolClient;
use eyrie_terminal::printable;

const UNSUCCESSFUL: u8 = 3;
const TIMED_OUT: u8 = 4;

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How long a schedd that has answered before may be away, as for a restart.
const ABSENCE: Duration = Duration::from_secs(600);
/// For a look that must be taken even if no time is left.
const GRACE: Duration = Duration::from_secs(5);
/// The most jobs that one search of the history names, so that its constraint stays short.
const MOST_NAMED: usize = 1000;
const MOST_LISTED: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Jobs such as 12.0, or clusters such as 12
    #[arg(value_name = "JOB", required = true)]
    ids: Vec<JobOrCluster>,

    /// Give up after this long, such as 90 (seconds), 10m or 2h
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,

    /// Print one object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    schedd: Choice,
}

pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let with_unit = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    seconds.or_else(with_unit).ok_or("expected a time such as 90, 10m or 2h")
}

/// By cluster and process.
type Jobs = BTreeMap<(u32, u32), Record>;

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let jobs = follow(&args, &PoolClient::new(&args.schedd.pool)?)?;
    // The status is the answer, even if nobody reads the rest.
    let _ = report(jobs.as_ref(), args.json);
    Ok(match jobs {
        None => TIMED_OUT.into(),
        Some(jobs) if jobs.values().all(|job| job.state == State::Completed) => ExitCode::SUCCESS,
        Some(_) => UNSUCCESSFUL.into(),
    })
}

/// For `eyrie submit --wait`, whose standard output is the jobs' own. `show` comes before any complaint.
pub(super) fn for_cluster(
    cluster: u32,
    schedd: Choice,
    show: impl FnOnce() -> io::Result<()>,
) -> anyhow::Result<ExitCode> {
    let args = Args { ids: vec![JobOrCluster { cluster, process: None }], timeout: None, json: false, schedd };
    let jobs = follow(&args, &PoolClient::new(&args.schedd.pool)?)?.unwrap_or_default();
    show()?;
    if jobs.values().all(|job| job.state == State::Completed) {
        return Ok(ExitCode::SUCCESS);
    }
    summarize(&jobs, &mut io::stderr())?;
    Ok(UNSUCCESSFUL.into())
}

/// Every job as it ended; `None` if time runs out.
fn follow(args: &Args, tool: &PoolClient) -> anyhow::Result<Option<Jobs>> {
    let began = Instant::now();
    let ids = &args.ids;
    let mut schedd = args.schedd.find(tool)?;
    let left = || args.timeout.map_or(Duration::MAX, |allowed| allowed.saturating_sub(began.elapsed()));
    let Some(mut jobs) = within(tool, left().max(GRACE), queued(&schedd, ids))? else { return Ok(None) };
    // A history that cannot be read matters only if no other source tells how a job ended.
    let mut known = jobs.clone();
    let mut searched = within(tool, left().max(GRACE), recall(&schedd, ids, &mut known));
    // A mistyped number is found now, rather than when the other jobs have ended.
    if let Some(id) = ids.iter().find(|&&id| known.range(span(id)).next().is_none()) {
        let Some(()) = searched? else { return Ok(None) };
        bail!("{id} is in neither the queue nor the history of {}", schedd.name);
    }
    let mut ended: Jobs = known.into_iter().filter(|(key, _)| !jobs.contains_key(key)).collect();
    // The last that was seen of each job which has left the queue, and which the history did not have.
    let mut departed = Jobs::new();

    let mut answered = Instant::now();
    let mut cost = Duration::ZERO;
    let has_waited = jobs.values().any(is_unfinished);
    while jobs.values().any(is_unfinished) {
        // Short jobs are noticed soon, and a long wait or a long queue costs the schedd little.
        let pause = (began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).max(cost * 10);
        let look = async {
            sleep(pause).await;
            let asked = Instant::now();
            let still_queued = queued(&schedd, ids).await?;
            let mut gone = std::mem::replace(&mut jobs, still_queued);
            gone.retain(|key, _| !jobs.contains_key(key));
            // After a failure they are looked for again at the end.
            let _ = recall_latest(&schedd, &gone, &mut ended).await;
            departed.extend(gone.into_iter().filter(|(key, _)| !ended.contains_key(key)));
            Ok(asked.elapsed())
        };
        match within(tool, left(), look) {
            Ok(None) => return Ok(None),
            Ok(Some(elapsed)) => (cost, answered) = (elapsed, Instant::now()),
            Err(why) if answered.elapsed() > ABSENCE => return Err(why),
            Err(_) => schedd = args.schedd.find(tool).unwrap_or(schedd),
        }
    }
    jobs.extend(ended);
    if has_waited {
        searched = within(tool, left().max(GRACE), recall(&schedd, ids, &mut jobs));
    }
    for (key, job) in
        departed.iter().filter(|(_, job)| matches!(job.state, State::Completed | State::Failed | State::Removed))
    {
        jobs.entry(*key).or_insert_with(|| job.clone());
    }
    if args.schedd.is_local(tool) {
        add_from_event_logs(ids, &departed, &mut jobs);
    }
    let is_unknown = |id: JobOrCluster| {
        let was_seen = departed.range(span(id)).any(|(key, _)| !jobs.contains_key(key));
        was_seen || lack(&jobs, id).is_some_and(|count| count > 0)
    };
    if let Some(id) = ids.iter().copied().find(|&id| is_unknown(id)) {
        let Some(()) = searched? else { return Ok(None) };
        let count = lack(&jobs, id).unwrap_or(departed.range(span(id)).count() as u32).max(1);
        bail!(
            "the history of {} lacks {} of {}, so how they ended is not known; a `log` in the submit file would tell",
            schedd.name,
            super::jobs(count.into()),
            if id.process.is_some() { id.to_string() } else { format!("cluster {id}") }
        );
    }
    Ok(Some(jobs))
}

fn within<T>(
    tool: &PoolClient,
    time: Duration,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<Option<T>> {
    tool.runtime.block_on(async { timeout(time, work).await.ok().transpose() })
}

fn is_unfinished(job: &Record) -> bool {
    match job.state {
        State::Idle | State::Running | State::Suspended => true,
        State::Held | State::Removed => job.has_slot,
        State::Completed | State::Failed => false,
    }
}

fn span(id: JobOrCluster) -> std::ops::RangeInclusive<(u32, u32)> {
    (id.cluster, id.process.unwrap_or(0))..=(id.cluster, id.process.unwrap_or(u32::MAX))
}

async fn queued(schedd: &Schedd<'_>, ids: &[JobOrCluster]) -> anyhow::Result<Jobs> {
    let mut jobs = Jobs::new();
    schedd.queue(&Selection::of(ids).expr()?, false, |job| _ = jobs.insert((job.cluster, job.process), job)).await?;
    Ok(jobs)
}

/// How many of the jobs that `id` stands for are not in `jobs`, if that is known.
fn lack(jobs: &Jobs, id: JobOrCluster) -> Option<u32> {
    let size = if id.process.is_some() { 1 } else { jobs.range(span(id)).next()?.1.cluster_size? };
    Some(size.saturating_sub(jobs.range(span(id)).count() as u32))
}

/// Finds jobs that have just left the queue. They are at the end of the history, where the search begins.
async fn recall_latest(schedd: &Schedd<'_>, gone: &Jobs, ended: &mut Jobs) -> anyhow::Result<()> {
    let ids = Vec::from_iter(gone.keys().map(|&(cluster, process)| JobOrCluster { cluster, process: Some(process) }));
    for ids in ids.chunks(MOST_NAMED) {
        let note = |job: Record| _ = ended.entry((job.cluster, job.process)).or_insert(job);
        schedd.history(&Selection::of(ids).expr()?, Some(ids.len() as u32), note).await?;
    }
    Ok(())
}

/// Adds the jobs of `ids` that are not known yet, and whose ends are in the event logs of their cluster.
fn add_from_event_logs(ids: &[JobOrCluster], departed: &Jobs, jobs: &mut Jobs) {
    let open = Vec::from_iter(ids.iter().copied().filter(|&id| lack(jobs, id) != Some(0)));
    for cluster in BTreeSet::from_iter(open.iter().map(|id| id.cluster)) {
        let whole = span(JobOrCluster { cluster, process: None });
        let seen = departed.range(whole.clone()).chain(jobs.range(whole));
        let logs = BTreeMap::from_iter(seen.filter_map(|(_, job)| Some((job.event_log.clone()?, job.clone()))));
        for (log, sibling) in logs {
            for (process, ending) in event_log::endings(&log, cluster) {
                let key = (cluster, process);
                if open.iter().any(|&id| span(id).contains(&key)) {
                    jobs.entry(key).or_insert_with(|| departed.get(&key).unwrap_or(&sibling).ended(process, ending));
                }
            }
        }
    }
}

/// Adds the jobs of `ids` that are in the history.
async fn recall(schedd: &Schedd<'_>, ids: &[JobOrCluster], jobs: &mut Jobs) -> anyhow::Result<()> {
    // A limit spares the schedd the older part of its history. The first search may only find a cluster's size.
    for is_limited in [true, true, false] {
        let open: Vec<_> = ids.iter().copied().filter(|&id| lack(jobs, id) != Some(0)).collect();
        if open.is_empty() {
            break;
        }
        let known = |id: JobOrCluster| jobs.range(span(id)).count() as u32;
        let most =
            open.iter().map(|&id| lack(jobs, id).unwrap_or(1).saturating_add(known(id))).fold(0, u32::saturating_add);
        let note = |job: Record| _ = jobs.entry((job.cluster, job.process)).or_insert(job);
        schedd.history(&Selection::of(&open).expr()?, is_limited.then_some(most), note).await?;
    }
    Ok(())
}

/// Without `jobs`, time has run out.
fn report(jobs: Option<&Jobs>, as_json: bool) -> io::Result<()> {
    let Some(jobs) = jobs else {
        complain("error", "time ran out before the jobs were seen to end; they were left as they are");
        return if as_json { print_json(&json!({"outcome": "timeout"})) } else { Ok(()) };
    };
    if as_json {
        let outcome = if jobs.values().all(|job| job.state == State::Completed) { "success" } else { "failure" };
        return print_json(&json!({"outcome": outcome, "jobs": Vec::from_iter(jobs.values())}));
    }
    summarize(jobs, &mut io::stdout().lock())
}

fn summarize(jobs: &Jobs, out: &mut impl Write) -> io::Result<()> {
    for job in jobs.values().filter(|job| job.state != State::Completed).take(MOST_LISTED) {
        writeln!(out, "{} {}: {}", job.id, job.state.word(), printable(&job.detail()))?;
    }
    let count = |state: State| match jobs.values().filter(|job| job.state == state).count() {
        0 => None,
        count => Some(format!("{count} {}", state.word())),
    };
    let counts = [State::Completed, State::Failed, State::Held, State::Removed].into_iter().filter_map(count);
    writeln!(out, "{}: {}.", super::jobs(jobs.len() as u64), Vec::from_iter(counts).join(", "))
}
