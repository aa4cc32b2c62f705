//! `QUERY_JOB_ADS`, which `condor_q` sends: a query ad in; a message for each job out, and a last one that sums up.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::hash::HashSet;
use eyrie_host::now;
use eyrie_job::{JobStatus, attr};
use eyrie_queue::{JobCounts, status_of};
use eyrie_store::Projection;
use eyrie_wire::{Stream, WireError};

use super::job_listing::{final_ad, put_job, refuse};
use crate::access::Caller;
use crate::blocking::while_connected;
use crate::commit::Committer;
use crate::flock::Flocking;
use crate::query_ad::{expression, flag, limit, projection};
use crate::queue::QueueHandle;
use crate::scan::{QueueScanner, ScannedJob};
use crate::settings::{ScheddSettings, SharedSettings};
use crate::user_log::UserLogWriter;

/// So many bytes of jobs are written before other connections get a turn.
const BYTES_PER_WRITE: usize = 128 << 10;
/// Until when an idle job waits for a nearer pool. It is worked out only for a query that asks for it.
const WAITS_UNTIL: &str = "EyrieWaitsUntil";
/// How long an answer waits for the events of the jobs that it has shown.
const EVENT_TIMEOUT: Duration = Duration::from_millis(500);
/// The statuses that the summary counts, with their names in its attributes.
const SUMMARY_STATUSES: [(JobStatus, &str); 5] = [
    (JobStatus::Idle, "Idle"),
    (JobStatus::Running, "Running"),
    (JobStatus::Removed, "Removed"),
    (JobStatus::Completed, "Completed"),
    (JobStatus::Held, "Held"),
];

pub(crate) struct QueryJobsHandler {
    pub(crate) settings: SharedSettings,
    pub(crate) queue: QueueHandle,
    pub(crate) scanner: QueueScanner,
    pub(crate) committer: Committer,
    pub(crate) user_log: UserLogWriter,
    pub(crate) flocking: Arc<Flocking>,
}

struct JobAdsQuery {
    constraint: Option<Expr>,
    projection: Projection,
    limit: usize,
    /// Set if the caller gets only its own jobs, as `condor_q` does without `-allusers`.
    only_mine: Option<OwnJobsFilter>,
    is_summary_only: bool,
    shows_waits: bool,
}

/// A job is the caller's if this attribute has this value.
struct OwnJobsFilter {
    attribute: &'static str,
    name: String,
}

/// What a query has found so far.
#[derive(Default)]
struct ListedJobs {
    counts: JobCounts,
    /// The owners of the jobs whose latest event may not be in their log yet.
    owners_with_fresh_events: HashSet<String>,
}

impl QueryJobsHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let ad = request.receive().await?.ad()?;
        let settings = self.settings.get();
        let caller = settings.access.caller(request.peer());
        let stream = request.stream()?;
        if flag(&ad, "ProjectionIsGroupBy") || flag(&ad, "QueryDefaultAutocluster") {
            return refuse(stream, "Eyrie's schedd does not list autoclusters; try `eyrie why idle`").await;
        }
        let query = Arc::new(JobAdsQuery::decode(&ad, &caller, &settings));

        let listed = self.send_jobs(stream, &query, &caller).await?;
        self.wait_for_events(listed.owners_with_fresh_events).await;
        stream.send(stream.message().ad(&self.summary(&query, &caller, listed.counts))).await?;
        Ok(AfterCommand::Close)
    }

    async fn send_jobs(
        &self,
        stream: &mut Stream,
        query: &Arc<JobAdsQuery>,
        caller: &Caller,
    ) -> Result<ListedJobs, WireError> {
        let mut scan = self.scanner.scan_for(caller, query.constraint.clone());
        let mut listed = ListedJobs::default();
        while (listed.counts.total() as usize) < query.limit {
            let select = {
                let query = query.clone();
                let flocking = self.flocking.clone();
                let mut counts = listed.counts;
                move |page| (query.select(page, &mut counts, &flocking), counts)
            };
            let Some((jobs, counts)) = while_connected(stream, scan.page(select)).await? else { break };
            listed.counts = counts;
            for job in jobs.iter().filter(|job| has_just_stopped(&job.ad)) {
                listed.owners_with_fresh_events.extend(job.ad.string(attr::OWNER).map(String::from));
            }
            if !query.is_summary_only {
                send_page(stream, &jobs, &query.projection).await?;
            }
        }
        Ok(listed)
    }

    /// A script that sees a job held or evicted will expect its log to say so.
    async fn wait_for_events(&self, owners: HashSet<String>) {
        if owners.is_empty() {
            return;
        }
        let written = async {
            if self.committer.saved().await.is_ok() {
                self.user_log.wait_until_written(owners).await;
            }
        };
        // A slow disk must not hold up the answer for long.
        let _ = tokio::time::timeout(EVENT_TIMEOUT, written).await;
    }

    fn summary(&self, query: &JobAdsQuery, caller: &Caller, matched: JobCounts) -> Ad {
        let mut summary = final_ad();
        summary.set("MyType", "Summary").set("ErrorCode", 0).set("ServerTime", now());
        add_counts(&mut summary, "", matched);
        let (all, own) = self.queue.read(|queue| (queue.counts().all, queue.counts().of_user(&caller.user)));
        add_counts(&mut summary, "Allusers", all);
        if let Some(filter) = &query.only_mine {
            summary.set("MyName", filter.name.as_str());
            add_counts(&mut summary, "My", if caller.is_known { own } else { matched });
        }
        summary.build()
    }
}

impl JobAdsQuery {
    fn decode(ad: &Ad, caller: &Caller, settings: &ScheddSettings) -> Self {
        let wants_own = ad.attribute("MyJobs").is_some_and(|wish| !["false", "0"].contains(&wish.text()));
        let only_mine = if !wants_own || !settings.only_my_jobs || caller.is_superuser {
            None
        } else if caller.is_known {
            Some(OwnJobsFilter { attribute: attr::USER, name: caller.user.clone() })
        } else {
            ad.string("Me").map(|name| OwnJobsFilter { attribute: attr::OWNER, name: name.into() })
        };
        let projection = projection(ad);
        let asks_for_waits = projection.keeps_everything()
            || ad.attribute("Projection").is_some_and(|names| names.text().contains(WAITS_UNTIL));
        Self {
            constraint: expression(ad, attr::REQUIREMENTS),
            projection,
            limit: if flag(ad, "NoProcAds") { 0 } else { limit(ad, "LimitResults") },
            only_mine,
            is_summary_only: flag(ad, "SummaryOnly"),
            shows_waits: asks_for_waits && !settings.flock.pools.is_empty(),
        }
    }

    /// Those of a page's matches that are to be shown. They are added to `counts`.
    fn select(&self, mut jobs: Vec<ScannedJob>, counts: &mut JobCounts, flocking: &Flocking) -> Vec<ScannedJob> {
        if let Some(OwnJobsFilter { attribute, name }) = &self.only_mine {
            jobs.retain(|job| job.ad.string(attribute).as_deref() == Some(name));
        }
        jobs.truncate(self.limit - counts.total() as usize);
        for job in &mut jobs {
            counts.add(&job.ad);
            if self.shows_waits
                && job.autocluster.is_some()
                && let Some(time) = flocking.waits_until(job.id, &job.ad)
            {
                job.ad = job.ad.edit().set(WAITS_UNTIL, time).build();
            }
        }
        jobs
    }
}

async fn send_page(stream: &mut Stream, jobs: &[ScannedJob], projection: &Projection) -> Result<(), WireError> {
    let mut unsent_bytes = 0;
    for job in jobs {
        let mut message = stream.message();
        put_job(&mut message, job, projection);
        unsent_bytes += message.pending();
        stream.send_with_next(&mut message)?;
        if unsent_bytes > BYTES_PER_WRITE {
            unsent_bytes = 0;
            stream.flush().await?;
            tokio::task::yield_now().await;
        }
    }
    stream.flush().await
}

/// Whether the event for the job's present status may still be on its way to the log.
fn has_just_stopped(job: &Ad) -> bool {
    !status_of(job).is_running()
        && job.attribute(attr::LAST_JOB_STATUS).is_some()
        && job.int(attr::ENTERED_CURRENT_STATUS).is_some_and(|time| time >= now() - 1)
}

/// Sets `Idle`, `SchedulerIdle`, `Jobs` and their kin, each with `prefix` before its name.
fn add_counts(summary: &mut AdBuilder, prefix: &str, counts: JobCounts) {
    add_universe_counts(summary, prefix, |status| counts.remote(status));
    add_universe_counts(summary, &format!("{prefix}Scheduler"), |status| counts.local(status));
    summary.set(&format!("{prefix}Running"), counts.remote(JobStatus::Running) - counts.suspended());
    summary.set(&format!("{prefix}Suspended"), counts.suspended());
}

fn add_universe_counts(summary: &mut AdBuilder, prefix: &str, count: impl Fn(JobStatus) -> i64) {
    let mut total = 0;
    for (status, name) in SUMMARY_STATUSES {
        summary.set(&format!("{prefix}{name}"), count(status));
        total += count(status);
    }
    summary.set(&format!("{prefix}Jobs"), total);
}
