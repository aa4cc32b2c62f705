//! What `eyrie why` asks about workers, and what it is told. These travel as JSON.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{IncidentCause, excerpt};

/// The worker that a question is about: whatever has this name, or one of these addresses.
#[derive(Deserialize, Serialize)]
pub struct WorkerQuery {
    /// A host's name, with or without its domain, or a slot's.
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

impl WorkerQuery {
    /// A question about the worker with this name, or with this IP address.
    pub fn named(name: &str) -> Self {
        let address = name.trim_matches(['[', ']']).parse().map(|address: IpAddr| address.to_canonical());
        Self { name: excerpt(name, 1000), addresses: address.into_iter().collect() }
    }

    /// Whether the question is about the worker with this host name and address.
    pub fn is(&self, host: Option<&str>, address: Option<IpAddr>) -> bool {
        let wanted = self.name.rsplit('@').next().unwrap_or_default();
        let is_named = |host: &str| {
            [host, host.split('.').next().unwrap_or(host)].iter().any(|name| name.eq_ignore_ascii_case(wanted))
        };
        host.is_some_and(is_named) || address.is_some_and(|address| self.addresses.contains(&address))
    }
}

/// What has happened to one worker.
#[derive(Debug, Deserialize, Serialize)]
pub struct WorkerReport {
    pub worker: String,
    /// How many of its slots the collector lists.
    pub slots: usize,
    /// The latest first, as in `losses`.
    pub refusals: Vec<IncidentGroup>,
    pub losses: Vec<IncidentGroup>,
    /// How many more groups of incidents there are than are listed.
    pub left_out: usize,
}

/// What has happened to all workers, summed by cause and site.
#[derive(Debug, Deserialize, Serialize)]
pub struct WorkersReport {
    /// The row with the most hosts comes first, as in `losses`.
    pub refusals: Vec<CauseTally>,
    pub losses: Vec<CauseTally>,
    /// The incidents of each cause since the start, including those that the log has forgotten.
    pub totals: BTreeMap<IncidentCause, u64>,
    /// How many more rows there are than are listed.
    pub left_out: usize,
}

/// The incidents of one cause at one site.
#[derive(Debug, Deserialize, Serialize)]
pub struct CauseTally {
    pub hosts: usize,
    /// Their count and their first time. Its other fields are those of the latest.
    #[serde(flatten)]
    pub sum: IncidentGroup,
}

/// The incidents of one worker that have the same cause.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct IncidentGroup {
    pub cause: IncidentCause,
    pub address: Option<IpAddr>,
    pub host: Option<String>,
    pub site: String,
    /// When the latest happened, in Unix time.
    pub time: i64,
    pub first_time: i64,
    pub count: u64,
    /// What was said of the latest.
    pub detail: String,
    /// What an administrator can do about it.
    pub fix: String,
}
