//! Asking a schedd for job ads.

use std::fmt::Display;
use std::time::Duration;

use eyrie_classad::{Ad, Expr};
use eyrie_daemon::DaemonClient;
use eyrie_store::AdKind;
use eyrie_wire::{Address, Command};
use hyper::StatusCode;
use tokio::runtime::Handle;
use tokio::time::{Instant, timeout_at};

use crate::DashboardSource;
use crate::reply::Problem;

/// For all the queries of one request together.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Schedd<'a> {
    name: &'a str,
    address: Address,
    client: &'a DaemonClient,
    deadline: Instant,
    /// By id, as Eyrie's does.
    pub(super) lists_in_order: bool,
}

impl<'a> Schedd<'a> {
    /// A visitor gives only a name, so the manager dials nothing that the collector was not told of.
    pub(super) fn find(manager: &'a dyn DashboardSource, name: &'a str) -> Result<Self, Problem> {
        let schedds = manager.store().snapshot(&AdKind::Schedd);
        let is_named = |ad: &&Ad| ad.string("Name").is_some_and(|own| own.eq_ignore_ascii_case(name));
        let Some(ad) = schedds.iter().map(|record| &record.ad).find(is_named) else {
            let why = format!("the collector knows no schedd named {name}; /api/v1/schedds lists those it does");
            return Err(Problem(StatusCode::NOT_FOUND, why));
        };
        let address = Address::parse(&ad.string("MyAddress").unwrap_or_default())
            .map_err(|why| failure(name, format!("its address is {why}")))?;
        let client = manager.daemon().client();
        let lists_in_order = ad.attribute("EyrieVersion").is_some();
        Ok(Self { name, address, client, deadline: Instant::now() + PATIENCE, lists_in_order })
    }

    /// Gives `visit` at most `most` jobs, and returns the ad that ends the list. An empty `projection` asks for every
    /// attribute. It blocks, so that ads are parsed and evaluated off the I/O threads.
    pub(super) fn list(
        &self,
        constraint: &str,
        projection: &[&str],
        most: usize,
        mut visit: impl FnMut(Ad),
    ) -> Result<Ad, Problem> {
        let constraint = Expr::parse(constraint).map_err(|why| Problem::bad_request(format!("constraint: {why}")))?;
        let mut query = Ad::builder();
        query.set_expr("Requirements", &constraint).set("LimitResults", most as i64);
        if !projection.is_empty() {
            query.set("Projection", projection.join(","));
        }
        let exchange = async {
            let dialled = self.client.dial(&self.address, Command::QUERY_JOB_ADS, None).await;
            let mut stream = dialled.map_err(|why| self.failure(why))?;
            stream.set_timeout(PATIENCE);
            stream.send(stream.message().ad(&query.build())).await.map_err(|why| self.failure(why))?;
            for listed in 0..=most {
                let ad = stream.receive().await.and_then(|mut message| message.ad());
                let ad = ad.map_err(|why| self.failure(why))?;
                // No job has a number for its owner.
                match (ad.int("Owner"), ad.int("ErrorCode").unwrap_or(0)) {
                    (Some(0), 0) => return Ok(ad),
                    (Some(0), code) => {
                        return Err(self.failure(ad.string("ErrorString").unwrap_or(format!("error {code}").into())));
                    }
                    _ if listed < most => visit(ad),
                    _ => {}
                }
                // Ads that have arrived already would never let the deadline be looked at.
                tokio::task::coop::consume_budget().await;
            }
            Err(self.failure(format!("it lists more than the {most} jobs that were asked for")))
        };
        Handle::current().block_on(timeout_at(self.deadline, exchange)).unwrap_or_else(|_| {
            let why = format!("the schedd {} did not finish in {} s; try again", self.name, PATIENCE.as_secs());
            Err(Problem(StatusCode::GATEWAY_TIMEOUT, why))
        })
    }

    pub(super) fn failure(&self, why: impl Display) -> Problem {
        failure(self.name, why)
    }
}

fn failure(schedd: &str, why: impl Display) -> Problem {
    Problem(StatusCode::BAD_GATEWAY, format!("cannot read the queue of {schedd}: {why}"))
}
