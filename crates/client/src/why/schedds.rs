//! Finding a job's schedd, and getting the job's ad from its queue or its history.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use eyrie_classad::{Ad, Expr};
use eyrie_daemon::DaemonClient;
use eyrie_why::JobOrCluster;
use eyrie_wire::{Address, Command};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::JobSearchScope;
use crate::schedds::{MOST_NAMED, ScheddLocation, advertised, listed, local, named};
use crate::tool::PoolClient;

const SCHEDD_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_SCHEDDS: usize = 512;
const MOST_AT_ONCE: usize = 128;
/// How far back the history is read, in jobs. For a job that never was, the schedd would read all of it.
const HISTORY_DEPTH: i64 = 10_000;

pub(super) struct Search {
    /// The one that has the job, or else those that could not be asked.
    pub(super) schedds: Vec<String>,
    pub(super) job: Option<Ad>,
    pub(super) notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Shelf {
    Queue,
    History,
}

pub(super) fn search(
    tool: &PoolClient,
    id: JobOrCluster,
    name: Option<String>,
    reach: JobSearchScope,
) -> anyhow::Result<Search> {
    let candidates = candidates(tool, name)?;
    let mut found = Vec::new();
    let mut lacking = Vec::new();
    let mut silent = Vec::new();
    let mut notes = Vec::new();
    for (schedd, answer) in ask_all(tool, candidates, id, Shelf::Queue)? {
        match answer {
            Ok(Some(job)) => found.push((schedd.name, job)),
            Ok(None) => lacking.push(schedd),
            Err(error) => {
                notes.push(format!("cannot ask the schedd {}: {error:#}", schedd.name));
                silent.push(schedd.name);
            }
        }
    }
    notes.truncate(MOST_NAMED);
    if found.is_empty() && reach == JobSearchScope::Queue {
        notes.push("The history is private, and was not searched; the job's owner can run `eyrie why job`.".into());
    }
    // A job that waits at a silent schedd is likelier meant than one of the same number that has ended elsewhere.
    if found.is_empty() && silent.is_empty() && reach == JobSearchScope::QueueAndHistory {
        let asked = listed(lacking.iter().map(|schedd| &*schedd.name));
        for (schedd, answer) in ask_all(tool, lacking, id, Shelf::History)? {
            match answer {
                Ok(job) => found.extend(job.map(|job| (schedd.name, job))),
                Err(error) => notes.push(format!("cannot read the history of {}: {error:#}", schedd.name)),
            }
        }
        if found.is_empty() {
            notes.push(format!("The queue, and the last {HISTORY_DEPTH} jobs that left it, were searched at {asked}."));
        }
    }
    let owners = listed(found.iter().map(|(name, _)| &**name));
    ensure!(found.len() <= 1, "{owners} each have a job {id}; choose one with --schedd");
    Ok(match found.pop() {
        Some((name, job)) => Search { schedds: vec![name], job: Some(job), notes },
        None => Search { schedds: silent, job: None, notes },
    })
}

/// Never empty.
fn candidates(tool: &PoolClient, name: Option<String>) -> anyhow::Result<Vec<ScheddLocation>> {
    let name = name.or(tool.config.optional("SCHEDD_HOST")?);
    if name.is_none()
        && let Some(local) = local(tool)?
    {
        return Ok(vec![local]);
    }
    let mut schedds = advertised(tool).context("cannot find the job's schedd")?;
    ensure!(!schedds.is_empty(), "this host has no schedd, and the collector knows of none");
    if let Some(wanted) = name {
        schedds = named(schedds, &wanted)?;
    }
    ensure!(schedds.len() <= MOST_SCHEDDS, "the pool has {} schedds; name one with --schedd", schedds.len());
    Ok(schedds)
}

type Answers = Vec<(ScheddLocation, anyhow::Result<Option<Ad>>)>;

fn ask_all(tool: &PoolClient, schedds: Vec<ScheddLocation>, id: JobOrCluster, shelf: Shelf) -> anyhow::Result<Answers> {
    let turns = Arc::new(Semaphore::new(MOST_AT_ONCE));
    let start = |schedd: ScheddLocation| {
        let client = tool.client.clone();
        let turns = turns.clone();
        tool.runtime.spawn(eyrie_daemon::contain_panics(async move {
            let _turn = turns.acquire().await;
            let answer = timeout(SCHEDD_TIMEOUT, fetch(&client, &schedd.address, id, shelf)).await;
            (schedd, answer.unwrap_or_else(|_| Err(anyhow!("no answer in {} s", SCHEDD_TIMEOUT.as_secs()))))
        }))
    };
    let asking: Vec<_> = schedds.into_iter().map(start).collect();
    asking
        .into_iter()
        .map(|task| {
            tool.runtime.block_on(task)?.ok_or_else(|| anyhow!("asking a schedd failed inside Eyrie; see the log"))
        })
        .collect()
}

/// Of a cluster, an idle job if it has one.
async fn fetch(client: &DaemonClient, address: &str, id: JobOrCluster, shelf: Shelf) -> anyhow::Result<Option<Ad>> {
    let address = Address::parse(address).map_err(|why| anyhow!("its address is {why}"))?;
    let mut constraint = format!("ClusterId == {}", id.cluster);
    match id.process {
        Some(process) => constraint += &format!(" && ProcId == {process}"),
        None if shelf == Shelf::Queue => {
            if let Some(idle) = first(client, &address, shelf, &format!("{constraint} && JobStatus == 1")).await? {
                return Ok(Some(idle));
            }
        }
        None => {}
    }
    first(client, &address, shelf, &constraint).await
}

/// Each job comes in a message of its own, and the list ends with an ad whose `Owner` is a number.
async fn first(client: &DaemonClient, address: &Address, shelf: Shelf, constraint: &str) -> anyhow::Result<Option<Ad>> {
    let mut query = Ad::builder();
    query.set_expr("Requirements", &Expr::parse(constraint)?);
    let command = match shelf {
        Shelf::Queue => {
            query.set("LimitResults", 1);
            Command::QUERY_JOB_ADS
        }
        Shelf::History => {
            query.set("NumJobMatches", 1).set("ScanLimit", HISTORY_DEPTH).set("StreamResults", true);
            Command::QUERY_SCHEDD_HISTORY
        }
    };
    let mut stream = client.dial(address, command, None).await?;
    stream.send(stream.message().ad(&query.build())).await?;
    // It is read to its end, or the schedd would log a failure to send.
    let mut job = None;
    loop {
        let ad = stream.receive().await?.ad()?;
        match (ad.int("Owner"), ad.int("ErrorCode").unwrap_or(0)) {
            (None, _) => job = job.or(Some(ad)),
            (Some(0), 0) => return Ok(job),
            (Some(0), _) => bail!("{}", ad.string("ErrorString").unwrap_or("it reports an error".into())),
            // A history opens with one.
            (Some(_), _) => {}
        }
    }
}
