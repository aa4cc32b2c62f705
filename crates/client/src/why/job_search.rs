//! Finding a job's schedd, and getting the job's ad from its queue or its history.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, Expr, SyntaxError};
use eyrie_config::BadKnob;
use eyrie_daemon::{DaemonClient, DialError, contain_panics};
use eyrie_job::JobStatus;
use eyrie_why::JobOrCluster;
use eyrie_wire::{Address, BadAddress};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::locate::{LocateError, ScheddLocation, schedds_named};
use crate::pool::PoolClient;
use crate::query::{JobList, JobQuery, JobQueryFailure};
use crate::schedd::ScheddClient;
use crate::wording::{MAX_NAMES, list_of_names};

const SCHEDD_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_SCHEDDS: usize = 512;
const MAX_CONCURRENT_QUERIES: usize = 128;
/// How far back the history is read, in jobs. For a job that never existed, the schedd would read all of it.
const HISTORY_SCAN_LIMIT: i64 = 10_000;

/// Where a job may be looked for.
#[derive(Clone, Copy, PartialEq)]
pub enum JobSearchScope {
    Queue,
    QueueAndHistory,
}

/// What a search has found.
pub(super) struct JobSearch {
    /// The name of the schedd that has the job, or else of those that could not be asked.
    pub(super) schedds: Vec<String>,
    pub(super) job: Option<Ad>,
    /// What the user should know about the search, such as which schedds did not answer.
    pub(super) notes: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum JobSearchError {
    #[error(transparent)]
    Config(#[from] BadKnob),
    #[error("cannot find the job's schedd: {0}")]
    Collector(DialError),
    #[error("this host has no schedd, and the collector knows of none")]
    NoSchedd,
    #[error(transparent)]
    Locate(#[from] LocateError),
    #[error("the pool has {0} schedds; name one with --schedd")]
    TooManySchedds(usize),
    #[error("{schedds} each have a job {id}; choose one with --schedd")]
    Ambiguous { schedds: String, id: JobOrCluster },
    #[error("asking a schedd failed inside Eyrie; see the log")]
    Panicked,
}

/// Why one schedd could not say whether it has the job.
#[derive(Debug, thiserror::Error)]
enum ScheddSearchFailure {
    #[error("its address is {0}")]
    Address(BadAddress),
    #[error(transparent)]
    Constraint(#[from] SyntaxError),
    #[error(transparent)]
    Query(#[from] JobQueryFailure),
    #[error("no answer in {} s", SCHEDD_TIMEOUT.as_secs())]
    TimedOut,
}

type ScheddSearchResult = Result<Option<Ad>, ScheddSearchFailure>;

pub(super) async fn search(
    pool: &PoolClient,
    id: JobOrCluster,
    schedd_name: Option<String>,
    scope: JobSearchScope,
) -> Result<JobSearch, JobSearchError> {
    let mut found = Vec::new();
    let mut lacking = Vec::new();
    let mut silent = Vec::new();
    let mut notes = Vec::new();
    for (schedd, answer) in ask_all(pool, candidates(pool, schedd_name).await?, id, JobList::Queue).await? {
        match answer {
            Ok(Some(job)) => found.push((schedd.name, job)),
            Ok(None) => lacking.push(schedd),
            Err(failure) => {
                notes.push(format!("cannot ask the schedd {}: {failure}", schedd.name));
                silent.push(schedd.name);
            }
        }
    }
    notes.truncate(MAX_NAMES);
    if found.is_empty() && scope == JobSearchScope::Queue {
        notes.push("The history is private, and was not searched; the job's owner can run `eyrie why job`.".into());
    }
    // A job that waits at a silent schedd is likelier meant than one of the same number that has ended elsewhere.
    if found.is_empty() && silent.is_empty() && scope == JobSearchScope::QueueAndHistory {
        let asked = list_of_names(lacking.iter().map(|schedd| &*schedd.name));
        for (schedd, answer) in ask_all(pool, lacking, id, JobList::History).await? {
            match answer {
                Ok(Some(job)) => found.push((schedd.name, job)),
                Ok(None) => {}
                Err(failure) => notes.push(format!("cannot read the history of {}: {failure}", schedd.name)),
            }
        }
        if found.is_empty() {
            notes.push(format!(
                "The queue, and the last {HISTORY_SCAN_LIMIT} jobs that left it, were searched at {asked}."
            ));
        }
    }
    if found.len() > 1 {
        return Err(JobSearchError::Ambiguous { schedds: list_of_names(found.iter().map(|(name, _)| &**name)), id });
    }
    Ok(match found.pop() {
        Some((name, job)) => JobSearch { schedds: vec![name], job: Some(job), notes },
        None => JobSearch { schedds: silent, job: None, notes },
    })
}

/// The schedds to ask, of which there is at least one: those of that name, or else this host's, or else all.
async fn candidates(pool: &PoolClient, name: Option<String>) -> Result<Vec<ScheddLocation>, JobSearchError> {
    let name = name.or(pool.config.optional("SCHEDD_HOST")?);
    if name.is_none()
        && let Some(local) = pool.local_schedd().await?
    {
        return Ok(vec![local]);
    }
    let mut schedds = pool.advertised_schedds().await.map_err(JobSearchError::Collector)?;
    if schedds.is_empty() {
        return Err(JobSearchError::NoSchedd);
    }
    if let Some(wanted) = name {
        schedds = schedds_named(schedds, &wanted)?;
    }
    if schedds.len() > MAX_SCHEDDS {
        return Err(JobSearchError::TooManySchedds(schedds.len()));
    }
    Ok(schedds)
}

async fn ask_all(
    pool: &PoolClient,
    schedds: Vec<ScheddLocation>,
    id: JobOrCluster,
    list: JobList,
) -> Result<Vec<(ScheddLocation, ScheddSearchResult)>, JobSearchError> {
    let permits = Arc::new(Semaphore::new(MAX_CONCURRENT_QUERIES));
    let mut tasks = Vec::new();
    for schedd in schedds {
        let client = pool.client.clone();
        let permits = permits.clone();
        tasks.push(tokio::spawn(contain_panics(async move {
            let _permit = permits.acquire().await;
            let answer = timeout(SCHEDD_TIMEOUT, ask_one(client, &schedd, id, list)).await;
            (schedd, answer.unwrap_or(Err(ScheddSearchFailure::TimedOut)))
        })));
    }
    let mut answers = Vec::new();
    for task in tasks {
        answers.push(task.await.ok().flatten().ok_or(JobSearchError::Panicked)?);
    }
    Ok(answers)
}

/// If `id` is a cluster, this gives an idle job of it if there is one, and else any.
async fn ask_one(
    client: Arc<DaemonClient>,
    schedd: &ScheddLocation,
    id: JobOrCluster,
    list: JobList,
) -> ScheddSearchResult {
    let address = Address::parse(&schedd.address).map_err(ScheddSearchFailure::Address)?;
    let schedd = ScheddClient::new(client, &schedd.name, address);
    let in_cluster = format!("ClusterId == {}", id.cluster);
    if let Some(proc) = id.process {
        return first_match(&schedd, list, &format!("{in_cluster} && ProcId == {proc}")).await;
    }
    let is_idle = format!("{in_cluster} && JobStatus == {}", JobStatus::Idle.number());
    if list == JobList::Queue
        && let Some(job) = first_match(&schedd, list, &is_idle).await?
    {
        return Ok(Some(job));
    }
    first_match(&schedd, list, &in_cluster).await
}

async fn first_match(schedd: &ScheddClient, list: JobList, constraint: &str) -> ScheddSearchResult {
    let query = JobQuery { constraint: &Expr::parse(constraint)?, projection: &[], limit: Some(1) };
    let mut found = None;
    let keep = |job| found = Some(job);
    let failure = match list {
        JobList::Queue => schedd.queue(query, keep).await.err(),
        JobList::History => schedd.history(query, Some(HISTORY_SCAN_LIMIT), keep).await.err(),
    };
    match failure {
        Some(failure) => Err(failure.cause.into()),
        None => Ok(found),
    }
}
