//! `QUERY_USERREC_ADS`, which `condor_qusers` sends: a query ad in; the records and a summary out, in one message.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Secrets};
use eyrie_daemon::{AfterCommand, CommandError, CommandRequest};
use eyrie_host::now;
use eyrie_job::attr;

use crate::query_ad::{expression, limit, projection};
use crate::queue::QueueHandle;
use crate::time_slices::{CpuShare, TimeSlices};

pub(crate) struct QueryUsersHandler {
    pub(crate) search: UserRecordSearch,
}

/// Finds records of users and projects by a constraint.
#[derive(Clone)]
pub(crate) struct UserRecordSearch {
    pub(crate) queue: QueueHandle,
    pub(crate) time_slices: TimeSlices,
}

impl QueryUsersHandler {
    pub(crate) async fn answer(self: Arc<Self>, mut request: CommandRequest) -> Result<AfterCommand, CommandError> {
        let query = request.receive().await?.ad()?;
        let types = query.string("TargetType").unwrap_or("Owner".into()).to_ascii_lowercase();
        let is_wanted = |record: &Ad| types.contains(&record.string("MyType").unwrap_or_default().to_ascii_lowercase());
        let records = self.search.find(&query, request.peer().user(), is_wanted).await;

        let projection = projection(&query);
        let stream = request.stream()?;
        let mut message = stream.message();
        for record in records.iter().take(limit(&query, "LimitResults")) {
            message.attributes(projection.of(record), &Secrets::default());
            stream.send_part(&mut message).await?;
        }
        stream.send(message.ad(&Ad::builder().set("MyType", "Summary").build())).await?;
        Ok(AfterCommand::Close)
    }
}

impl UserRecordSearch {
    /// The records, with their counts of jobs, that are candidates and meet the query's `Requirements`. Every user who
    /// has jobs has a record here, stored or not.
    pub(super) async fn find(&self, query: &Ad, caller: &str, is_candidate: impl Fn(&Ad) -> bool) -> Vec<Ad> {
        let (users, counts) = self.queue.read(|queue| (queue.users().clone(), queue.counts().users.clone()));
        let mut records = users.with_counts(&counts);
        records.retain(is_candidate);
        let Some(constraint) = expression(query, attr::REQUIREMENTS).map(Arc::new) else { return records };
        let mut share = CpuShare::of(caller);
        let mut found = Vec::new();
        for record in records {
            let constraint = constraint.clone();
            let evaluate =
                move |_: &_| constraint.eval(&EvalContext::new(now()).my(&record)).is_true().then_some(record);
            found.extend(self.time_slices.run(&mut share, evaluate).await);
        }
        found
    }
}
