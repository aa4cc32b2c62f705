//! Listing a schedd's jobs: `QUERY_JOB_ADS` for its queue, and `QUERY_SCHEDD_HISTORY` for the jobs that have left it.
//!
//! Both take one query ad. Each job then comes in a message of its own, and an ad whose `Owner` is 0 ends the list.

use eyrie_classad::{Ad, AdBuilder, Expr};
use eyrie_daemon::DialError;
use eyrie_job::attr;
use eyrie_wire::{Command, Stream, WireError};
use tokio::time::timeout;

use crate::schedd::{ANSWER_TIMEOUT, ScheddClient};

/// The most jobs that are read in answer to a query that has no limit of its own.
const MAX_JOBS: usize = 2_000_000;

/// Which jobs to list, and which of their attributes.
#[derive(Clone, Copy)]
pub struct JobQuery<'a> {
    pub constraint: &'a Expr,
    /// An empty list asks for every attribute.
    pub projection: &'a [&'a str],
    /// The most jobs to list. Without a limit, a schedd reads the whole of its history.
    pub limit: Option<usize>,
}

/// The two lists of jobs that a schedd keeps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum JobList {
    Queue,
    History,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the {} of {schedd}: {cause}", if *.list == JobList::Queue { "queue" } else { "history" })]
pub struct JobQueryError {
    pub schedd: String,
    pub list: JobList,
    pub cause: JobQueryFailure,
}

/// The cause of a [`JobQueryError`].
#[derive(Debug, thiserror::Error)]
pub enum JobQueryFailure {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("{}", .reason.as_deref().unwrap_or("it reports an error"))]
    Refused { code: i64, reason: Option<String> },
    #[error("it lists more than {MAX_JOBS} jobs; ask for fewer")]
    TooManyJobs,
    #[error("it lists more than the {0} jobs that were asked for")]
    OverLimit(usize),
    #[error("it did not finish in {} s", ANSWER_TIMEOUT.as_secs())]
    TimedOut,
}

impl ScheddClient {
    /// Gives `visit` each matching job of the queue. Returns the ad that ends the list, which has the queue's totals.
    pub async fn queue(&self, query: JobQuery<'_>, visit: impl FnMut(Ad)) -> Result<Ad, JobQueryError> {
        let stream = self.connect(Command::QUERY_JOB_ADS).await;
        self.read_list(JobList::Queue, stream, &query.queue_request().build(), query.limit, visit).await
    }

    /// As [`ScheddClient::queue`], for the jobs of whoever the schedd authenticates.
    pub async fn own_queue(&self, user: &str, query: JobQuery<'_>, visit: impl FnMut(Ad)) -> Result<Ad, JobQueryError> {
        let stream = match self.connect(Command::QUERY_JOB_ADS_WITH_AUTH).await {
            // Where readers cannot authenticate, the schedd takes their word for who they are.
            Err(DialError::Failed { .. }) => self.connect(Command::QUERY_JOB_ADS).await,
            connected => connected,
        };
        let request = query.queue_request().set("Me", user).set("MyJobs", "(Owner == Me)").build();
        self.read_list(JobList::Queue, stream, &request, query.limit, visit).await
    }

    /// Gives `visit` each matching job of the history, the latest first. With a `scan_limit`, the schedd looks at only
    /// that many of the latest jobs.
    pub async fn history(
        &self,
        query: JobQuery<'_>,
        scan_limit: Option<i64>,
        visit: impl FnMut(Ad),
    ) -> Result<(), JobQueryError> {
        let mut request = query.request();
        request.set("NumJobMatches", query.limit.map_or(-1, |limit| limit as i64)).set("StreamResults", true);
        if let Some(scan_limit) = scan_limit {
            request.set("ScanLimit", scan_limit);
        }
        let stream = self.connect(Command::QUERY_SCHEDD_HISTORY).await;
        self.read_list(JobList::History, stream, &request.build(), query.limit, visit).await?;
        Ok(())
    }

    async fn read_list(
        &self,
        list: JobList,
        stream: Result<Stream, DialError>,
        request: &Ad,
        limit: Option<usize>,
        visit: impl FnMut(Ad),
    ) -> Result<Ad, JobQueryError> {
        let read = async { exchange(stream?, list, request, limit, visit).await };
        let outcome = timeout(ANSWER_TIMEOUT, read).await.unwrap_or(Err(JobQueryFailure::TimedOut));
        outcome.map_err(|cause| JobQueryError { schedd: self.name.clone(), list, cause })
    }
}

impl JobQuery<'_> {
    fn request(&self) -> AdBuilder {
        let mut request = Ad::builder();
        request.set_expr(attr::REQUIREMENTS, self.constraint);
        if !self.projection.is_empty() {
            request.set("Projection", self.projection.join(","));
        }
        request
    }

    fn queue_request(&self) -> AdBuilder {
        let mut request = self.request();
        if let Some(limit) = self.limit {
            request.set("LimitResults", limit as i64);
        }
        request
    }
}

async fn exchange(
    mut stream: Stream,
    list: JobList,
    request: &Ad,
    limit: Option<usize>,
    mut visit: impl FnMut(Ad),
) -> Result<Ad, JobQueryFailure> {
    stream.send(stream.message().ad(request)).await?;
    let mut listed = 0;
    loop {
        let ad = stream.receive().await?.ad()?;
        // No job has a number for its owner.
        match ad.int(attr::OWNER) {
            Some(0) => return check_final_ad(ad),
            // A history opens with an ad that agrees to stream the results.
            Some(_) if list == JobList::History => {}
            _ if listed == limit.unwrap_or(MAX_JOBS) => {
                return Err(limit.map_or(JobQueryFailure::TooManyJobs, JobQueryFailure::OverLimit));
            }
            _ => {
                listed += 1;
                visit(ad);
            }
        }
        // Ads that have arrived already are read without waiting, so no timeout would get its turn.
        tokio::task::coop::consume_budget().await;
    }
}

fn check_final_ad(ad: Ad) -> Result<Ad, JobQueryFailure> {
    match ad.int("ErrorCode").unwrap_or(0) {
        0 => Ok(ad),
        code => Err(JobQueryFailure::Refused { code, reason: ad.string("ErrorString").map(String::from) }),
    }
}
