//! `QUERY_SCHEDD_HISTORY`, which `condor_history -name` sends: a query ad in; the matching records and a summary out.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Expr, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_job::attr;

use super::job_listing::{final_ad, refuse};
use crate::access::ReadRights;
use crate::blocking::{off_thread, while_connected};
use crate::history::{HistoryFile, HistoryRecords};
use crate::query_ad::{expression, flag, limit, projection};
use crate::settings::SharedSettings;
use crate::time_slices::{CpuShare, TimeSlice, TimeSlices};

/// The most records that are read in one time slice.
const RECORDS_PER_PAGE: usize = 64;

pub(crate) struct QueryHistoryHandler {
    pub(crate) settings: SharedSettings,
    pub(crate) time_slices: TimeSlices,
}

/// One pass over the history.
struct HistoryScan {
    /// `None` at the end.
    records: Option<std::iter::Take<HistoryRecords>>,
    rights: ReadRights,
    constraint: Option<Expr>,
    /// The scan ends before the first record for which this is true.
    since: Option<Expr>,
    records_read: usize,
}

impl QueryHistoryHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let settings = self.settings.get();
        let caller = settings.access.caller(request.peer());
        let stream = request.stream()?;
        if query.string("HistoryRecordSource").is_some_and(|source| !source.is_empty()) {
            return refuse(stream, "Eyrie's schedd keeps only the history of finished jobs, and no epochs").await;
        }
        let Some(history) = settings.history.clone() else {
            return refuse(stream, "this schedd keeps no history, since HISTORY is empty").await;
        };
        let projection = projection(&query);
        let limit = limit(&query, "NumJobMatches");
        // Streamed, each record is a message of its own. Otherwise all are one message.
        let is_streamed = flag(&query, "StreamResults");
        let mut scan = HistoryScan::start(history, &query, settings.access.read_rights(&caller)).await;

        if is_streamed {
            let agreed = Ad::builder().set(attr::OWNER, 1).set("StreamResults", true).build();
            stream.send(stream.message().ad(&agreed)).await?;
        }
        let mut share = CpuShare::of(&caller.user);
        let mut message = stream.message();
        let mut sent = 0;
        while sent < limit && scan.records.is_some() {
            let page = self.time_slices.run(&mut share, move |slice| (scan.next_page(slice), scan));
            let (matches, rest) = while_connected(stream, page).await?;
            scan = rest;
            for job in matches.iter().take(limit - sent) {
                message.attributes(projection.of(job), &Secrets::default());
                sent += 1;
                if is_streamed {
                    stream.send_with_next(&mut std::mem::replace(&mut message, stream.message()))?;
                } else {
                    stream.send_part(&mut message).await?;
                }
            }
            stream.flush().await?;
        }
        let mut summary = final_ad();
        summary.set("NumJobMatches", sent as i64).set("MalformedAds", 0).set("AdCount", scan.records_read as i64);
        stream.send(message.ad(&summary.build())).await?;
        Ok(AfterCommand::Close)
    }
}

impl HistoryScan {
    async fn start(history: HistoryFile, query: &Ad, rights: ReadRights) -> Self {
        let is_forwards = flag(query, "HistoryReadForwards");
        let records =
            off_thread(move || if is_forwards { history.oldest_first() } else { history.newest_first() }).await;
        Self {
            records: Some(records.take(limit(query, "ScanLimit"))),
            rights,
            constraint: expression(query, attr::REQUIREMENTS),
            since: expression(query, "Since"),
            records_read: 0,
        }
    }

    /// Reads at least one record, and gives those that match. No expression sees a record that the caller may not read.
    fn next_page(&mut self, slice: &TimeSlice) -> Vec<Ad> {
        let is_true = |expr: &Expr, job: &Ad| expr.eval(&EvalContext::new(now()).my(job)).is_true();
        let mut matches = Vec::new();
        for _ in 0..RECORDS_PER_PAGE {
            let Some(job) = self.records.as_mut().and_then(Iterator::next) else {
                self.records = None;
                break;
            };
            if self.rights.cover(&job) {
                if self.since.as_ref().is_some_and(|since| is_true(since, &job)) {
                    self.records = None;
                    break;
                }
                if self.constraint.as_ref().is_none_or(|constraint| is_true(constraint, &job)) {
                    matches.push(job);
                }
            }
            self.records_read += 1;
            if slice.is_over() {
                break;
            }
        }
        matches
    }
}
