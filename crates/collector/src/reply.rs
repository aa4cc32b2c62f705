//! Answering a query, a slice at a time, so that neither a costly query nor a slow reader delays another.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use eyrie_classad::{Ad, Context, Name, Secrets};
use eyrie_daemon::{Activity, CommandError, Level, Request, Then, now};
use eyrie_store::{Kind, Projection, Record};
use eyrie_wire::{Command, Message, Outgoing, Stream, WireError};
use tokio::sync::Semaphore;

use crate::Collector;
use crate::query::{self, Columns, Part};
use crate::update::INHERITED;

/// Each query in progress holds about two slices.
const MAX_QUERIES: usize = 1000;
/// Parsing one this long would keep other connections waiting.
const LARGE_QUERY: usize = 8 << 10;
const SLICE_BYTES: usize = 128 << 10;
const SLICE_TIME: Duration = Duration::from_millis(5);
/// Reading all of a million slots takes under a minute.
const MAX_WORK: Duration = Duration::from_secs(300);

/// Queries take turns at the cores, in the order in which they ask.
static CORES: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)));

struct Scan {
    query: Ad,
    parts: VecDeque<Part>,
    /// Where in the first part to go on, and how many of its ads have been sent.
    place: usize,
    sent: usize,
    /// How many more may be sent in all.
    allowance: usize,
    with_secrets: bool,
    now: i64,
    worked: Duration,
    out: Outgoing,
}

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
        if !self.stats.lock().begin_query(
            if is_negotiator { 2 * MAX_QUERIES } else { MAX_QUERIES },
            now(),
            settings.window,
        ) {
            return Err(CommandError::Refused(format!("{MAX_QUERIES} queries are already being answered")));
        }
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
            let (parts, allowance, worked) = (parts.into(), query::limit(&query, "LimitResults"), Duration::ZERO);
            Ok(Scan { query, parts, place: 0, sent: 0, allowance, with_secrets, now: now(), worked, out })
        };
        let scan = self.in_turn(move |collector| plan(collector).map(Scan::advance)).await?;
        let scan = scan.map_err(|why: &str| CommandError::Refused(why.into()))?;
        let late = |_| WireError::TimedOut(settings.query_deadline.as_secs());
        tokio::time::timeout(settings.query_deadline, self.send(scan, stream)).await.map_err(late)??;
        Ok(Then::Close)
    }

    pub(crate) async fn read_query(self: &Arc<Self>, mut message: Message) -> Result<Ad, CommandError> {
        Ok(if message.remaining() > LARGE_QUERY { self.in_turn(move |_| message.ad()).await? } else { message.ad() }?)
    }

    async fn send(self: &Arc<Self>, mut scan: Scan, stream: &mut Stream) -> Result<(), CommandError> {
        while !scan.parts.is_empty() {
            if scan.worked > MAX_WORK {
                return Err(CommandError::Refused(format!("it has used {} s of CPU; simplify it", MAX_WORK.as_secs())));
            }
            if scan.out.pending() >= SLICE_BYTES {
                stream.send_part(&mut scan.out).await?;
            }
            scan = tokio::select! {
                scan = self.in_turn(|_| scan.advance()) => scan?,
                // The reader has nothing more to say, so this is its hanging up.
                _ = stream.readable() => return Ok(()),
            };
        }
        Ok(stream.send(scan.out.int(0)).await?)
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

impl Scan {
    /// Writes ads until the slice is full or its time is up.
    fn advance(mut self) -> Self {
        let (start, absent) = (Instant::now(), Name::new("Absent"));
        while let Some(part) = self.parts.pop_front() {
            let wish = &part.wish;
            let mut records = part.ads.iter_from(self.place);
            let is_finished = loop {
                let Some((next, record)) = records.next().filter(|_| self.allowance > 0 && self.sent < wish.limit)
                else {
                    break true;
                };
                self.place = next;
                let private = if part.private { private_ad(record) } else { None };
                let shown = if part.private {
                    private.as_ref().map(|(ad, secrets)| (ad, *secrets))
                } else {
                    Some((&record.ad, &record.secrets))
                };
                if let Some((ad, secrets)) = shown {
                    let context = Context::new(self.now).my(ad);
                    if wish.constraint.as_ref().is_none_or(|constraint| constraint.eval(&context).is_true())
                        && !(wish.skip_absent && context.attribute(&absent).is_true())
                    {
                        self.write(ad, Some(secrets).filter(|_| part.private || self.with_secrets), &wish.columns);
                    }
                }
                if self.out.pending() >= SLICE_BYTES || start.elapsed() > SLICE_TIME {
                    break false;
                }
            };
            drop(records);
            if !is_finished {
                self.parts.push_front(part);
                break;
            }
            (self.place, self.sent) = (0, 0);
        }
        self.worked += start.elapsed();
        self
    }

    fn write(&mut self, ad: &Ad, secrets: Option<&Secrets>, columns: &Columns) {
        let computed;
        let projection = match columns {
            Columns::Fixed(projection) => projection,
            Columns::Computed(name) => {
                let list = Context::new(self.now).my(&self.query).target(ad).attribute(name);
                computed = Projection::parse(list.as_str().unwrap_or_default());
                &computed
            }
        };
        let secrets = secrets.map(|secrets| projection.of_secrets(secrets)).unwrap_or_default();
        self.out.int(1).attributes(projection.of(ad), &secrets);
        (self.sent, self.allowance) = (self.sent + 1, self.allowance - 1);
    }
}

/// A negotiator joins private ads to slots by name and address.
pub(crate) fn private_ad(record: &Record) -> Option<(Ad, &Secrets)> {
    let private = record.private.as_ref()?;
    let mut ad = private.rest.as_ref().map_or_else(Ad::builder, Ad::edit);
    for attribute in INHERITED.iter().filter_map(|name| record.ad.attribute(name)) {
        ad.copy(attribute.name().as_str(), attribute);
    }
    Some((ad.build(), &private.secrets))
}

impl Drop for Active<'_> {
    fn drop(&mut self) {
        self.0.stats.lock().end_query();
    }
}
