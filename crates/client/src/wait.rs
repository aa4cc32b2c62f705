//! Waiting for jobs to end, and learning how they did.
//!
//! The queue is polled until no job is left to run. Each job is looked up in the history as soon as it has left the
//! queue, since other users' jobs push old records out. For a job that the history lacks, its event log is read.

mod event_log;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_host::Instant;
use eyrie_job::JobId;
use eyrie_why::JobOrCluster;
use tokio::time::{sleep, timeout};

use crate::locate::LocateError;
use crate::pool::PoolClient;
use crate::query::JobQueryError;
use crate::schedd::ScheddClient;
use crate::selection::{JobSelection, SelectionTooLarge};
use crate::summary::{JobSummary, ReportedState};
use crate::wording::count_of_jobs;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// How long a schedd that has answered before may be away, as for a restart.
const MAX_SCHEDD_ABSENCE: Duration = Duration::from_secs(600);
/// The time allowed for a query that must be made even if the wait has none left.
const MIN_QUERY_TIME: Duration = Duration::from_secs(5);
/// The most jobs that one search of the history names, so that its constraint stays short.
const MAX_IDS_IN_SEARCH: usize = 1000;

pub type JobSummaries = BTreeMap<JobId, JobSummary>;

#[derive(Debug, thiserror::Error)]
pub enum WaitError {
    #[error("time ran out before the jobs were seen to end; they were left as they are")]
    TimedOut,
    #[error(transparent)]
    Locate(#[from] LocateError),
    #[error(transparent)]
    Selection(#[from] SelectionTooLarge),
    #[error(transparent)]
    Query(#[from] JobQueryError),
    #[error("{id} is in neither the queue nor the history of {schedd}")]
    NoSuchJob { id: JobOrCluster, schedd: String },
    #[error(
        "the history of {schedd} lacks {} of {}{id}, so how they ended is not known; a `log` in the submit file would tell",
        count_of_jobs(u64::from(*.count)),
        if .id.process.is_some() { "" } else { "cluster " }
    )]
    UnknownEnding { id: JobOrCluster, schedd: String, count: u32 },
}

/// Waits until each job of `ids` has ended or is held, and gives them all as they then are. The schedd is found as by
/// [`PoolClient::find_schedd`].
pub async fn wait_for_jobs(
    pool: &PoolClient,
    schedd_name: Option<&str>,
    ids: &[JobOrCluster],
    time_limit: Option<Duration>,
) -> Result<JobSummaries, WaitError> {
    let clock = WaitClock { began: Instant::now(), time_limit };
    let mut watch = JobWatch::new(pool.find_schedd(schedd_name).await?, ids);
    watch.queued = within(clock.query_time(), watch.read_queue()).await?;

    // A history that cannot be read matters only if no other source tells how a job ended.
    let mut jobs = watch.queued.clone();
    let mut history_search = within(clock.query_time(), watch.add_from_history(&mut jobs)).await;
    // A mistyped number is reported now, rather than when the other jobs have ended.
    if let Some(&id) = ids.iter().find(|&&id| count_known(&jobs, id) == 0) {
        history_search?;
        return Err(WaitError::NoSuchJob { id, schedd: watch.schedd.name });
    }

    if watch.has_unfinished_jobs() {
        watch.ended = jobs.into_iter().filter(|(id, _)| !watch.queued.contains_key(id)).collect();
        poll_until_finished(&mut watch, &clock, pool, schedd_name).await?;
        jobs = std::mem::take(&mut watch.queued);
        jobs.append(&mut watch.ended);
        history_search = within(clock.query_time(), watch.add_from_history(&mut jobs)).await;
    }
    watch.add_those_seen_to_end(&mut jobs);
    // Only a local schedd's paths mean anything on this host.
    if schedd_name.is_none() && !pool.config.is_set("SCHEDD_HOST") {
        watch.add_from_event_logs(&mut jobs);
    }
    if let Some(error) = watch.find_unknown_ending(&jobs) {
        history_search?;
        return Err(error);
    }
    Ok(jobs)
}

async fn poll_until_finished(
    watch: &mut JobWatch<'_>,
    clock: &WaitClock,
    pool: &PoolClient,
    schedd_name: Option<&str>,
) -> Result<(), WaitError> {
    let mut last_answer = Instant::now();
    let mut last_poll_time = Duration::ZERO;
    while watch.has_unfinished_jobs() {
        // Short jobs are noticed soon, and a long wait or a long queue costs the schedd little.
        let interval =
            (clock.began.elapsed() / 10).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL).max(last_poll_time * 10);
        let poll = async {
            sleep(interval).await;
            let asked = Instant::now();
            watch.poll().await?;
            Ok(asked.elapsed())
        };
        match within(clock.time_left(), poll).await {
            Ok(poll_time) => {
                last_poll_time = poll_time;
                last_answer = Instant::now();
            }
            Err(WaitError::TimedOut) => return Err(WaitError::TimedOut),
            Err(error) if last_answer.elapsed() > MAX_SCHEDD_ABSENCE => return Err(error),
            // A schedd that restarts may come back at another address.
            Err(_) => {
                if let Ok(schedd) = pool.find_schedd(schedd_name).await {
                    watch.schedd = schedd;
                }
            }
        }
    }
    Ok(())
}

struct WaitClock {
    began: Instant,
    time_limit: Option<Duration>,
}

impl WaitClock {
    fn time_left(&self) -> Duration {
        self.time_limit.map_or(Duration::MAX, |limit| limit.saturating_sub(self.began.elapsed()))
    }

    fn query_time(&self) -> Duration {
        self.time_left().max(MIN_QUERY_TIME)
    }
}

async fn within<T>(time: Duration, work: impl Future<Output = Result<T, WaitError>>) -> Result<T, WaitError> {
    timeout(time, work).await.unwrap_or(Err(WaitError::TimedOut))
}

/// What has been seen so far of the jobs that are waited for.
struct JobWatch<'a> {
    schedd: ScheddClient,
    ids: &'a [JobOrCluster],
    /// The jobs that were in the queue at the last poll.
    queued: JobSummaries,
    /// The jobs that were found in the history.
    ended: JobSummaries,
    /// The last that was seen of each job which has left the queue, and which the history did not have.
    departed: JobSummaries,
}

impl<'a> JobWatch<'a> {
    fn new(schedd: ScheddClient, ids: &'a [JobOrCluster]) -> Self {
        Self { schedd, ids, queued: BTreeMap::new(), ended: BTreeMap::new(), departed: BTreeMap::new() }
    }

    fn has_unfinished_jobs(&self) -> bool {
        self.queued.values().any(|job| match job.state {
            ReportedState::Idle | ReportedState::Running | ReportedState::Suspended => true,
            ReportedState::Held | ReportedState::Removed => job.has_slot,
            ReportedState::Completed | ReportedState::Failed => false,
        })
    }

    async fn poll(&mut self) -> Result<(), WaitError> {
        let still_queued = self.read_queue().await?;
        let mut gone = std::mem::replace(&mut self.queued, still_queued);
        gone.retain(|id, _| !self.queued.contains_key(id));
        // The jobs that have just left are at the end of the history, where a search begins.
        let ids = Vec::from_iter(gone.keys().map(|id| JobOrCluster { cluster: id.cluster, process: Some(id.proc) }));
        for ids in ids.chunks(MAX_IDS_IN_SEARCH) {
            // After a failure, the jobs are looked for again at the end of the wait.
            if search_history(&self.schedd, ids, Some(ids.len()), &mut self.ended).await.is_err() {
                break;
            }
        }
        self.departed.extend(gone.into_iter().filter(|(id, _)| !self.ended.contains_key(id)));
        Ok(())
    }

    async fn read_queue(&self) -> Result<JobSummaries, WaitError> {
        let constraint = JobSelection::of(self.ids).to_constraint()?;
        let mut jobs = JobSummaries::new();
        self.schedd.queue(JobSummary::query(&constraint, None), |ad| add_if_new(&mut jobs, &ad)).await?;
        Ok(jobs)
    }

    /// Adds the jobs that are not known yet and are in the history.
    async fn add_from_history(&self, jobs: &mut JobSummaries) -> Result<(), WaitError> {
        // A limit spares the schedd the older part of its history. The first search may only find a cluster's size.
        for is_limited in [true, true, false] {
            let incomplete = self.incomplete_ids(jobs);
            if incomplete.is_empty() {
                break;
            }
            let size = |&id| count_missing(jobs, id).unwrap_or(1).saturating_add(count_known(jobs, id));
            let limit = incomplete.iter().map(size).fold(0, u32::saturating_add) as usize;
            search_history(&self.schedd, &incomplete, is_limited.then_some(limit), jobs).await?;
        }
        Ok(())
    }

    /// Adds the jobs that had already ended when they were last seen in the queue.
    fn add_those_seen_to_end(&self, jobs: &mut JobSummaries) {
        for (id, job) in &self.departed {
            if matches!(job.state, ReportedState::Completed | ReportedState::Failed | ReportedState::Removed) {
                jobs.entry(*id).or_insert_with(|| job.clone());
            }
        }
    }

    /// Adds the jobs that are not known yet, and whose ends are in the event logs of their cluster.
    fn add_from_event_logs(&self, jobs: &mut JobSummaries) {
        let incomplete = self.incomplete_ids(jobs);
        for cluster in BTreeSet::from_iter(incomplete.iter().map(|id| id.cluster)) {
            let whole = range_of(JobOrCluster { cluster, process: None });
            let seen = self.departed.range(whole.clone()).chain(jobs.range(whole));
            let logs = BTreeMap::from_iter(seen.filter_map(|(_, job)| Some((job.event_log.clone()?, job.clone()))));
            for (log, sibling) in logs {
                for (proc, ending) in event_log::endings(&log, cluster) {
                    let id = JobId { cluster, proc };
                    if incomplete.iter().any(|&wanted| range_of(wanted).contains(&id)) {
                        jobs.entry(id)
                            .or_insert_with(|| self.departed.get(&id).unwrap_or(&sibling).ended(proc, ending));
                    }
                }
            }
        }
    }

    fn find_unknown_ending(&self, jobs: &JobSummaries) -> Option<WaitError> {
        let &id = self.ids.iter().find(|&&id| {
            let has_lost_job = self.departed.range(range_of(id)).any(|(seen, _)| !jobs.contains_key(seen));
            has_lost_job || count_missing(jobs, id).is_some_and(|count| count > 0)
        })?;
        let count = count_missing(jobs, id).unwrap_or(count_known(&self.departed, id)).max(1);
        Some(WaitError::UnknownEnding { id, schedd: self.schedd.name.clone(), count })
    }

    /// The ids that may stand for a job which is not among `jobs`.
    fn incomplete_ids(&self, jobs: &JobSummaries) -> Vec<JobOrCluster> {
        self.ids.iter().copied().filter(|&id| count_missing(jobs, id) != Some(0)).collect()
    }
}

async fn search_history(
    schedd: &ScheddClient,
    ids: &[JobOrCluster],
    limit: Option<usize>,
    found: &mut JobSummaries,
) -> Result<(), WaitError> {
    let constraint = JobSelection::of(ids).to_constraint()?;
    Ok(schedd.history(JobSummary::query(&constraint, limit), None, |ad| add_if_new(found, &ad)).await?)
}

fn add_if_new(jobs: &mut JobSummaries, ad: &Ad) {
    if let Some(job) = JobSummary::of(ad) {
        jobs.entry(job.job_id()).or_insert(job);
    }
}

fn range_of(JobOrCluster { cluster, process }: JobOrCluster) -> RangeInclusive<JobId> {
    JobId { cluster, proc: process.unwrap_or(0) }..=JobId { cluster, proc: process.unwrap_or(u32::MAX) }
}

fn count_known(jobs: &JobSummaries, id: JobOrCluster) -> u32 {
    jobs.range(range_of(id)).count() as u32
}

/// How many of the jobs that `id` stands for are not among `jobs`. `None` if the size of its cluster is not known.
fn count_missing(jobs: &JobSummaries, id: JobOrCluster) -> Option<u32> {
    let size = match id.process {
        Some(_) => 1,
        None => jobs.range(range_of(id)).next().and_then(|(_, job)| job.cluster_size)?,
    };
    Some(size.saturating_sub(count_known(jobs, id)))
}
