//! Answering a query, a slice at a time, so that neither a costly query nor a slow reader delays another.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::{AccessLevel, AfterCommand, CommandError, CommandRequest, CpuActivity};
use eyrie_host::{HostLocal, TaskThreads, now, process};
use eyrie_store::{AdGroups, AdKind, GROUP_BY};
use eyrie_wire::{Command, Message, Stream, WireError};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::query_permits::{MAX_QUERIES, NEGOTIATORS, PUBLIC, QueryPermit};
use crate::scan::{QueryScan, SLICE_BYTES, SecretDisclosure};
use crate::{Collector, query};

/// A query longer than this is parsed away from the I/O threads.
const LARGE_QUERY: usize = 8 << 10;
/// The most CPU time for one query. Reading all of a million slots takes under a minute.
const MAX_WORK: Duration = Duration::from_secs(300);
/// Bounds the queries for sums, each of which may hold tens of megabytes.
static GROUPINGS: HostLocal<Semaphore> = HostLocal::new(|| Semaphore::new(8));

/// The threads on which queries take turns. One that has just come goes before those under way.
static THREADS: HostLocal<io::Result<TaskThreads>> =
    HostLocal::new(|| TaskThreads::start("queries", process::cores().div_ceil(2)));

/// Counts a query as active for as long as it lives.
struct ActiveQuery {
    collector: Arc<Collector>,
    permit: QueryPermit<'static>,
}

impl Collector {
    /// `QUERY_*_ADS`: a query ad in; one long message out, with each matching ad and then an end mark.
    pub(crate) async fn serve_query(
        self: Arc<Self>,
        mut request: CommandRequest,
        kind: Option<AdKind>,
    ) -> Result<AfterCommand, CommandError> {
        let message = request.receive().await?;
        let command = request.command();
        let settings = self.settings();
        let is_negotiator = [Command::QUERY_STARTD_PVT_ADS, Command::QUERY_MULTIPLE_PVT_ADS].contains(&command);
        let permits = if is_negotiator { &NEGOTIATORS } else { &PUBLIC };
        let Some(permit) = permits.admit().await else {
            self.stats.lock().drop_query(now(), settings.window);
            let why =
                format!("{MAX_QUERIES} queries are already being answered; narrow ALLOW_READ, or add a collector");
            return Err(CommandError::Refused(why));
        };
        self.stats.lock().begin_query();
        let mut active = ActiveQuery { collector: self.clone(), permit };
        let query = read_query(message).await?;
        let trusted = [AccessLevel::Negotiator, AccessLevel::Administrator];
        let may_see_secrets = query.boolean("SendPrivateAttributes") == Some(true)
            && self.daemon.security().authorize(request.peer(), &trusted).await.is_ok();
        let disclosure = if may_see_secrets { SecretDisclosure::Send } else { SecretDisclosure::Withhold };
        on_query_threads(async move {
            let ActiveQuery { collector, permit } = &mut active;
            let groups = query.string(GROUP_BY).map(|list| AdGroups::by(&list)).transpose();
            let groups = groups.map_err(|why| CommandError::Refused(format!("{GROUP_BY}: {why}")))?;
            let _permit = if groups.is_some() { Some(GROUPINGS.acquire().await) } else { None };
            let mut parts =
                query::plan(command, kind, &query, collector).map_err(|why| CommandError::Refused(why.to_string()))?;
            if let Some(part) = parts.iter_mut().find(|part| part.kind == AdKind::Collector) {
                part.ads = collector.with_fresh_statistics();
            }
            let stream = request.stream()?;
            stream.set_timeout(settings.query_timeout);
            let sending = send(QueryScan::new(query, parts, disclosure, groups, stream.message()), stream, permit);
            let late = |_| WireError::TimedOut(settings.query_deadline.as_secs());
            tokio::time::timeout(settings.query_deadline, sending).await.map_err(late)?
        })
        .await?;
        Ok(AfterCommand::Close)
    }
}

pub(crate) async fn read_query(mut message: Message) -> Result<Ad, CommandError> {
    if message.remaining() > LARGE_QUERY {
        on_query_threads(async move { Ok(message.ad()?) }).await
    } else {
        Ok(message.ad()?)
    }
}

/// Sends the answer slice by slice, and lets other queries run in between.
async fn send(mut scan: QueryScan, stream: &mut Stream, permit: &mut QueryPermit<'_>) -> Result<(), CommandError> {
    loop {
        scan.advance();
        if scan.is_finished() {
            return permit.wait_for(scan.out.pending(), stream.send(scan.out.int(0))).await;
        }
        if scan.worked > MAX_WORK {
            return Err(CommandError::Refused(format!("it has used {} s of CPU; simplify it", MAX_WORK.as_secs())));
        }
        if scan.out.pending() >= SLICE_BYTES {
            permit.wait_for(scan.out.pending(), stream.send_part(&mut scan.out)).await?;
        }
        tokio::select! {
            biased;
            // The reader has nothing more to say, so this is its hanging up.
            _ = stream.readable() => return Ok(()),
            () = tokio::task::yield_now() => {}
        }
    }
}

/// Runs `work` on the queries' threads, for as long as it is awaited.
async fn on_query_threads<T: Send + 'static>(
    work: impl Future<Output = Result<T, CommandError>> + Send + 'static,
) -> Result<T, CommandError> {
    let threads = THREADS.as_ref().map_err(|why| CommandError::Refused(format!("queries have no threads: {why}")))?;
    let mut task = JoinSet::new();
    task.spawn_on(CpuActivity::Queries.watch(Box::pin(work)), &threads.handle());
    task.join_next().await.and_then(Result::ok).ok_or_else(|| CommandError::Refused("it was cut short".into()))?
}

impl Drop for ActiveQuery {
    fn drop(&mut self) {
        self.collector.stats.lock().end_query();
    }
}
