//! Answering a query, a slice at a time, so that neither a costly query nor a slow reader delays another.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_daemon::{Activity, CommandError, Level, Request, Then, now};
use eyrie_store::Kind;
use eyrie_wire::{Command, Message, Stream, WireError};
use tokio::sync::Semaphore;

use crate::readers::{MAX_QUERIES, NEGOTIATORS, PUBLIC, Reader};
use crate::scan::{SLICE_BYTES, Scan};
use crate::{Collector, query};

/// Parsing one this long would keep other connections waiting.
const LARGE_QUERY: usize = 8 << 10;
/// Reading all of a million slots takes under a minute.
const MAX_WORK: Duration = Duration::from_secs(300);

/// Queries take turns at the cores, in the order in which they ask.
static CORES: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)));

/// Counts a query as active for as long as it lives.
struct Active<'a>(&'a Collector);

impl Collector {
    /// A query ad in; one long message out, with each matching ad and then an end mark.
    pub(crate) async fn serve_query(
        self: Arc<Self>,
        mut request: Request,
        kind: Option<Kind>,
    ) -> Result<Then, CommandError> {
        let (message, command, settings) = (request.receive().await?, request.command(), self.settings());
        let is_negotiator = [Command::QUERY_STARTD_PVT_ADS, Command::QUERY_MULTIPLE_PVT_ADS].contains(&command);
        let Some(reader) = if is_negotiator { &NEGOTIATORS } else { &PUBLIC }.admit().await else {
            self.stats.lock().drop_query(now(), settings.window);
            let why =
                format!("{MAX_QUERIES} queries are already being answered; narrow ALLOW_READ, or add a collector");
            return Err(CommandError::Refused(why));
        };
        self.stats.lock().begin_query();
        let _active = Active(&self);
        let query = self.read_query(message).await?;
        let trusted = [Level::Negotiator, Level::Administrator];
        let with_secrets = query.boolean("SendPrivateAttributes") == Some(true)
            && self.daemon.security().authorize(request.peer(), &trusted).await.is_ok();
        let stream = request.stream()?;
        stream.set_timeout(settings.query_timeout);

        let (out, hide_absent) = (stream.message(), self.top().settings().absent.is_some());
        let plan = move |collector: &Self| {
            let mut parts = query::plan(command, kind, &query, collector, hide_absent)?;
            if let Some(part) = parts.iter_mut().find(|part| part.kind == Kind::Collector) {
                part.ads = collector.with_fresh_statistics();
            }
            Ok(Scan::new(query, parts, with_secrets, out))
        };
        let scan = self.in_turn(move |collector| plan(collector).map(Scan::advance)).await?;
        let scan = scan.map_err(|why: &str| CommandError::Refused(why.into()))?;
        let late = |_| WireError::TimedOut(settings.query_deadline.as_secs());
        tokio::time::timeout(settings.query_deadline, self.send(scan, stream, reader)).await.map_err(late)??;
        Ok(Then::Close)
    }

    pub(crate) async fn read_query(self: &Arc<Self>, mut message: Message) -> Result<Ad, CommandError> {
        Ok(if message.remaining() > LARGE_QUERY { self.in_turn(move |_| message.ad()).await? } else { message.ad() }?)
    }

    async fn send(
        self: &Arc<Self>,
        mut scan: Scan,
        stream: &mut Stream,
        mut reader: Reader<'_>,
    ) -> Result<(), CommandError> {
        while !scan.is_finished() {
            if scan.worked > MAX_WORK {
                return Err(CommandError::Refused(format!("it has used {} s of CPU; simplify it", MAX_WORK.as_secs())));
            }
            if scan.out.pending() >= SLICE_BYTES {
                reader.wait_for(scan.out.pending(), stream.send_part(&mut scan.out)).await?;
            }
            scan = tokio::select! {
                scan = self.in_turn(|_| scan.advance()) => scan?,
                // The reader has nothing more to say, so this is its hanging up.
                _ = stream.readable() => return Ok(()),
            };
        }
        reader.wait_for(scan.out.pending(), stream.send(scan.out.int(0))).await
    }

    async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T, CommandError> {
        let turn = CORES.acquire().await;
        let done = self.off_thread(Activity::Queries, move |collector| (work(collector), turn).0).await;
        done.ok_or_else(|| CommandError::Refused("it was cut short".into()))
    }
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        self.0.stats.lock().end_query();
    }
}
