//! Asking a schedd for job ads.

use std::fmt::Display;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_client::{JobQuery, JobQueryFailure, ScheddClient};
use eyrie_store::AdKind;
use eyrie_wire::Address;
use hyper::StatusCode;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};

use crate::reply::ErrorReply;
use crate::source::DashboardSource;

/// The time for all the queries of one request together.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// A schedd that one HTTP request reads from.
pub(super) struct QueueReader {
    schedd: ScheddClient,
    deadline: Instant,
    /// Whether it lists jobs in the order of their ids, as Eyrie's does.
    pub(super) lists_in_order: bool,
}

impl QueueReader {
    /// A client gives only a name, so the manager dials nothing that the collector was not told of.
    pub(super) fn find(manager: &dyn DashboardSource, name: &str) -> Result<Self, ErrorReply> {
        let schedds = manager.store().snapshot(&AdKind::Schedd);
        let is_named = |ad: &&Ad| ad.string("Name").is_some_and(|own| own.eq_ignore_ascii_case(name));
        let Some(ad) = schedds.iter().map(|record| &record.ad).find(is_named) else {
            let why = format!("the collector knows no schedd named {name}; /api/v1/schedds lists those it does");
            return Err(ErrorReply(StatusCode::NOT_FOUND, why));
        };
        let address = Address::parse(&ad.string("MyAddress").unwrap_or_default())
            .map_err(|why| failure(name, format!("its address is {why}")))?;
        let schedd = ScheddClient::new(manager.daemon().client().clone(), name, address);
        let lists_in_order = ad.attribute("EyrieVersion").is_some();
        Ok(Self { schedd, deadline: Instant::now() + REQUEST_TIMEOUT, lists_in_order })
    }

    /// Gives `visit` at most `limit` jobs, and returns the ad that ends the list. An empty `projection` asks for every
    /// attribute. It blocks, so that ads are parsed and evaluated off the I/O threads.
    pub(super) fn list(
        &self,
        constraint: &str,
        projection: &[&str],
        limit: usize,
        visit: impl FnMut(Ad),
    ) -> Result<Ad, ErrorReply> {
        let constraint =
            Expr::parse(constraint).map_err(|why| ErrorReply::bad_request(format!("constraint: {why}")))?;
        let query = JobQuery { constraint: &constraint, projection, limit: Some(limit) };
        let Ok(listed) = Handle::current().block_on(timeout_at(self.deadline, self.schedd.queue(query, visit))) else {
            let why =
                format!("the schedd {} did not finish in {} s; try again", self.schedd.name, REQUEST_TIMEOUT.as_secs());
            return Err(ErrorReply(StatusCode::GATEWAY_TIMEOUT, why));
        };
        listed.map_err(|error| match error.cause {
            JobQueryFailure::Refused { code, reason: None } => self.failure(format!("error {code}")),
            cause => self.failure(cause),
        })
    }

    pub(super) fn failure(&self, why: impl Display) -> ErrorReply {
        failure(&self.schedd.name, why)
    }
}

fn failure(schedd: &str, why: impl Display) -> ErrorReply {
    ErrorReply(StatusCode::BAD_GATEWAY, format!("cannot read the queue of {schedd}: {why}"))
}
