//! Asking the collector which workers it refused or lost.

use std::net::ToSocketAddrs;

use eyrie_daemon::DialError;
use eyrie_incidents::{WorkerQuery, WorkerReport, WorkersReport};
use eyrie_wire::{Address, Command, WireError};
use serde::de::DeserializeOwned;

use crate::pool::PoolClient;

const MAX_ADDRESSES: usize = 16;

/// It has the failure of the last collector that was tried.
#[derive(Debug, thiserror::Error)]
#[error("cannot ask the collector, which must be Eyrie's: {0}")]
pub struct AskCollectorError(pub CollectorFailure);

/// The cause of an [`AskCollectorError`].
#[derive(Debug, thiserror::Error)]
pub enum CollectorFailure {
    #[error("COLLECTOR_HOST names none")]
    NoCollector,
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("use the collector's version of Eyrie: {0}")]
    Json(serde_json::Error),
}

/// Asks about the worker that has this host name, slot name or address. The name is first looked up in DNS, which
/// blocks, since a worker that was refused is often known only by its address.
pub async fn about_worker(pool: &PoolClient, name: &str) -> Result<WorkerReport, AskCollectorError> {
    let mut worker = WorkerQuery::named(name);
    let host = name.rsplit('@').next().unwrap_or_default();
    if let Ok(sockets) = (host, 0).to_socket_addrs() {
        worker.addresses.extend(sockets.map(|socket| socket.ip()).take(MAX_ADDRESSES));
    }
    ask_in_turn(pool, Some(&worker)).await
}

/// Asks for the sums by cause and site.
pub async fn about_all_workers(pool: &PoolClient) -> Result<WorkersReport, AskCollectorError> {
    ask_in_turn(pool, None).await
}

async fn ask_in_turn<Report: DeserializeOwned>(
    pool: &PoolClient,
    worker: Option<&WorkerQuery>,
) -> Result<Report, AskCollectorError> {
    let mut last_failure = CollectorFailure::NoCollector;
    for collector in &pool.collectors {
        match ask(pool, collector, worker).await {
            Ok(report) => return Ok(report),
            Err(failure) => last_failure = failure,
        }
    }
    Err(AskCollectorError(last_failure))
}

async fn ask<Report: DeserializeOwned>(
    pool: &PoolClient,
    collector: &Address,
    worker: Option<&WorkerQuery>,
) -> Result<Report, CollectorFailure> {
    let question = serde_json::to_string(&worker).map_err(CollectorFailure::Json)?;
    let mut stream = pool.client.dial(collector, Command::EYRIE_WHY_WORKER, None).await?;
    stream.send(stream.message().string(&question)).await?;
    serde_json::from_slice(stream.receive().await?.blob()?).map_err(CollectorFailure::Json)
}
