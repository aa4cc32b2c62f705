//! Answering `condor_q` and `condor_history`: a query ad in; a message for each job out, and a last one that sums up.

use std::sync::Arc;

use eyrie_classad::{Ad, AdBuilder, EvalContext, Expr, Secrets, Value};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_job::attr;
use eyrie_store::Projection;
use eyrie_wire::{OutgoingMessage, Stream};

use crate::job::Status;
use crate::queue::Tally;
use crate::scan::{Found, while_wanted};
use crate::turns::Share;
use crate::{Schedd, off_thread};

/// So many records of the history are read in one turn.
const PAGE: usize = 64;
/// So many bytes of jobs are written before other connections get a turn.
const PER_WRITE: usize = 128 << 10;
const WAITS_UNTIL: &str = "EyrieWaitsUntil";
/// How long an answer waits for the events of the jobs that it has shown.
const EVENT_TIMEOUT: std::time::Duration = std::time::Duration::from_millis(500);

impl Schedd {
    pub(crate) async fn show_jobs(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let settings = self.settings();
        let caller = settings.access.caller(request.peer());
        let stream = request.stream()?;
        let wants = |name| query.boolean(name) == Some(true);
        if wants("ProjectionIsGroupBy") || wants("QueryDefaultAutocluster") {
            return refuse(stream, "Eyrie's schedd does not list autoclusters; try `eyrie why idle`").await;
        }
        let wants_own = query.attribute("MyJobs").is_some_and(|wish| !["false", "0"].contains(&wish.text()));
        let me = match (settings.only_my_jobs && wants_own && !caller.is_super, caller.is_known) {
            (true, true) => Some(("User", caller.user.clone())),
            (true, false) => query.string("Me").map(|name| ("Owner", name.into())),
            (false, _) => None,
        };
        let projection = projection(&query);
        let me = Arc::new(me);
        let mut scan = self.scan(expression(&query, "Requirements")).on_behalf_of(&caller);
        let mut matched = Tally::default();
        let limit = if wants("NoProcAds") { 0 } else { limit(&query, "LimitResults") };
        let shows_waits = !settings.flock_to.is_empty()
            && (projection.keeps_everything()
                || query.attribute("Projection").is_some_and(|it| it.text().contains(WAITS_UNTIL)));
        let mut with_fresh_events = eyrie_host::hash::HashSet::default();
        while (matched.total() as usize) < limit {
            let me = me.clone();
            let schedd = self.clone();
            let choose = move |mut jobs: Vec<Found>| {
                jobs.retain(|job| me.iter().all(|(name, me)| job.ad.string(name).as_deref() == Some(me)));
                jobs.truncate(limit - matched.total() as usize);
                jobs.iter().for_each(|job| matched.count(&job.ad, Status::of(&job.ad), 1));
                for job in jobs.iter_mut().filter(|job| shows_waits && job.autocluster.is_some()) {
                    if let Some(time) = schedd.waits_until(job.id, &job.ad) {
                        job.ad = job.ad.edit().set(WAITS_UNTIL, time).build();
                    }
                }
                (jobs, matched)
            };
            let Some((jobs, so_far)) = while_wanted(stream, scan.page(choose)).await? else { break };
            matched = so_far;
            let stopped = jobs.iter().filter(|job| has_just_stopped(&job.ad));
            with_fresh_events.extend(stopped.filter_map(|job| job.ad.string(attr::OWNER).map(String::from)));
            let mut unsent = 0;
            for job in jobs.iter().filter(|_| !wants("SummaryOnly")) {
                let mut message = stream.message();
                put_job(&mut message, job, &projection);
                unsent += message.pending();
                stream.send_with_next(&mut message)?;
                if unsent > PER_WRITE {
                    unsent = 0;
                    stream.flush().await?;
                    tokio::task::yield_now().await;
                }
            }
            stream.flush().await?;
        }
        if !with_fresh_events.is_empty() {
            // A script that sees a job held or evicted will expect its log to say so.
            let written = async {
                if self.saved().await.is_ok() {
                    self.letters_written(with_fresh_events).await;
                }
            };
            let _ = tokio::time::timeout(EVENT_TIMEOUT, written).await;
        }
        let mut summary = last_ad();
        summary.set("MyType", "Summary").set("ErrorCode", 0).set("ServerTime", now());
        sum_up(&mut summary, "", matched);
        let (all, mine) = {
            let tallies = &self.queue.lock().tallies;
            (tallies.all, tallies.of_user(&caller.user))
        };
        sum_up(&mut summary, "Allusers", all);
        if let Some((_, name)) = &*me {
            sum_up(summary.set("MyName", name.as_str()), "My", if caller.is_known { mine } else { matched });
        }
        stream.send(stream.message().ad(&summary.build())).await?;
        Ok(AfterCommand::Close)
    }

    pub(crate) async fn show_history(
        self: Arc<Self>,
        mut request: CommandRequest,
    ) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let mut share = Share::of(request.peer().user());
        let settings = self.settings();
        let rights = settings.access.read_rights(&settings.access.caller(request.peer()));
        let stream = request.stream()?;
        if query.string("HistoryRecordSource").is_some_and(|source| !source.is_empty()) {
            return refuse(stream, "Eyrie's schedd keeps only the history of finished jobs, and no epochs").await;
        }
        let Some(history) = settings.history.clone() else {
            return refuse(stream, "this schedd keeps no history, since HISTORY is empty").await;
        };
        let is_forwards = query.boolean("HistoryReadForwards") == Some(true);
        let most_read = limit(&query, "ScanLimit");
        let [wanted, since] = ["Requirements", "Since"].map(|name| expression(&query, name));
        let holds = |expr: &Expr, job: &Ad| expr.eval(&EvalContext::new(now()).my(job)).is_true();
        let records =
            off_thread(move || if is_forwards { history.oldest_first() } else { history.newest_first() }).await;
        // A record that is passed over stays as `None`, so that a turn can end among them.
        let records = records.take(most_read).map(move |job| Some(job).filter(|job| rights.cover(job)));
        let records = records
            .take_while(move |job| !since.as_ref().zip(job.as_ref()).is_some_and(|(since, job)| holds(since, job)));
        let mut records =
            records.fuse().map(move |job| job.filter(|job| wanted.as_ref().is_none_or(|it| holds(it, job))));

        let projection = projection(&query);
        let limit = limit(&query, "NumJobMatches");
        let mut read = 0;
        let mut sent = 0;
        let mut message = stream.message();
        let is_streamed = query.boolean("StreamResults") == Some(true);
        if is_streamed {
            let agreed = Ad::builder().set(attr::OWNER, 1).set("StreamResults", true).build();
            stream.send(stream.message().ad(&agreed)).await?;
        }
        while sent < limit {
            let turn = self.turns.take(&mut share, move |slice| {
                let mut page = Vec::new();
                while page.is_empty() || page.len() < PAGE && !slice.is_over() {
                    let Some(record) = records.next() else { break };
                    page.push(record);
                }
                (records, page)
            });
            let page;
            (records, page) = while_wanted(stream, turn).await?;
            read += page.len();
            for job in page.iter().flatten().take(limit - sent) {
                message.attributes(projection.of(job), &Secrets::default());
                sent += 1;
                match is_streamed {
                    true => stream.send_with_next(&mut std::mem::replace(&mut message, stream.message()))?,
                    false => stream.send_part(&mut message).await?,
                }
            }
            stream.flush().await?;
            if page.is_empty() {
                break;
            }
        }
        let mut summary = last_ad();
        summary.set("NumJobMatches", sent as i64).set("MalformedAds", 0).set("AdCount", read as i64);
        stream.send(message.ad(&summary.build())).await?;
        Ok(AfterCommand::Close)
    }
}

/// With the attributes that are worked out when they are asked for.
pub(crate) fn put_job(message: &mut OutgoingMessage, job: &Found, projection: &Projection) {
    let mut passing = Ad::builder();
    job.autocluster.map(|number| passing.set("AutoClusterId", number));
    let passing = passing.set("ServerTime", now()).build();
    let is_stale = |attribute: &eyrie_classad::Attribute| passing.get(attribute.name()).is_some();
    let stored = projection.of(&job.ad).into_iter().filter(|attribute| !is_stale(attribute));
    message.attributes(stored.chain(passing.iter()), &Secrets::default());
}

pub(crate) fn expression(ad: &Ad, name: &str) -> Option<Expr> {
    Expr::parse(ad.attribute(name)?.text()).ok()
}

pub(crate) fn projection(query: &Ad) -> Projection {
    match query.value("Projection") {
        Value::Str(names) => Projection::parse(&names),
        list => Projection::parse(&list.strings().unwrap_or_default().join(",")),
    }
}

pub(crate) fn limit(query: &Ad, name: &str) -> usize {
    query.int(name).and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Whether the event for the job's present status may still be on its way to the log.
fn has_just_stopped(job: &Ad) -> bool {
    Status::of(job) != Status::Running
        && job.attribute(attr::LAST_JOB_STATUS).is_some()
        && job.int("EnteredCurrentStatus").is_some_and(|time| time >= now() - 1)
}

/// No job has a number for its owner.
fn last_ad() -> AdBuilder {
    let mut ad = Ad::builder();
    ad.set(attr::OWNER, 0);
    ad
}

async fn refuse(stream: &mut Stream, why: &str) -> Result<AfterCommand, CommandError> {
    stream.send(stream.message().ad(&last_ad().set("ErrorCode", 1).set("ErrorString", why).build())).await?;
    Ok(AfterCommand::Close)
}

fn sum_up(summary: &mut AdBuilder, prefix: &str, tally: Tally) {
    let statuses = [Status::Idle, Status::Running, Status::Removed, Status::Completed, Status::Held];
    for (kind, count) in [("", Tally::away_from_here as fn(&Tally, Status) -> i64), ("Scheduler", Tally::here)] {
        statuses
            .iter()
            .for_each(|status| _ = summary.set(&format!("{prefix}{kind}{status:?}"), count(&tally, *status)));
        summary.set(&format!("{prefix}{kind}Jobs"), statuses.iter().map(|status| count(&tally, *status)).sum::<i64>());
    }
    summary.set(&format!("{prefix}Running"), tally.away_from_here(Status::Running) - tally.suspended());
    summary.set(&format!("{prefix}Suspended"), tally.suspended());
}
