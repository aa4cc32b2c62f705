//! A bounded record of the workers that were refused or lost.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eyrie_host::hash::SipHashMap;

use crate::IncidentCause;
use crate::excerpt;
use crate::report::{CauseTally, IncidentGroup, WorkerQuery, WorkerReport, WorkersReport};

/// The site of a slot that names none.
pub const NO_SITE: &str = "(none)";

/// The most workers that are remembered for each cause, so that a flood of one cause cannot push out another.
const MAX_ENTRIES: usize = 5000;
const MAX_NETWORKS: usize = 20_000;
const MAX_REPORTED: usize = 200;

/// One thing that happened to a worker.
pub struct Incident<'a> {
    pub cause: IncidentCause,
    pub address: Option<IpAddr>,
    /// Its host name, as it gave it.
    pub host: Option<&'a str>,
    pub site: Option<&'a str>,
    pub detail: &'a str,
}

/// The latest incidents, by cause and worker.
#[derive(Default)]
pub struct IncidentLog {
    by_cause: BTreeMap<IncidentCause, CauseLog>,
    /// The site of the workers that joined from each network, if they all gave the same.
    sites: SipHashMap<IpAddr, Option<Box<str>>>,
}

/// The incidents of one cause.
#[derive(Default)]
struct CauseLog {
    /// One for each worker, by the value that `total` had at its latest incident. The oldest is thus the first.
    entries: BTreeMap<u64, IncidentEntry>,
    /// The key of each worker's entry.
    keys: SipHashMap<WorkerId, u64>,
    total: u64,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct WorkerId {
    address: Option<IpAddr>,
    host: Option<Box<str>>,
}

struct IncidentEntry {
    worker_id: WorkerId,
    site: Option<Box<str>>,
    first_time: i64,
    time: i64,
    count: u64,
    detail: Box<str>,
}

/// Where a worker is. Where no site is known, its network stands for one.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
enum WorkerLocation<'a> {
    Site(&'a str),
    Network(IpAddr),
}

impl IncidentLog {
    /// Records an incident, or counts it with the worker's earlier ones of the same cause.
    pub fn note(&mut self, Incident { cause, address, host, site, detail }: Incident, now: i64) {
        let log = self.by_cause.entry(cause).or_default();
        let worker_id = WorkerId { address, host: host.map(|host| excerpt(host, 255).to_ascii_lowercase().into()) };
        log.total += 1;
        let earlier = log.keys.insert(worker_id.clone(), log.total).and_then(|key| log.entries.remove(&key));
        let (first_time, count) = earlier.map_or((now, 1), |earlier| (earlier.first_time, earlier.count + 1));
        let site = site.filter(|site| *site != NO_SITE).map(Into::into);
        let detail = excerpt(detail, 600).into();
        log.entries.insert(log.total, IncidentEntry { worker_id, site, first_time, time: now, count, detail });
        if log.entries.len() > MAX_ENTRIES
            && let Some((_, oldest)) = log.entries.pop_first()
        {
            log.keys.remove(&oldest.worker_id);
        }
    }

    /// Records the site of a worker that got in. A worker that is refused has sent no ad, so its site is taken from its
    /// neighbours.
    pub fn note_arrival(&mut self, from: IpAddr, site: &str) {
        if self.sites.len() >= MAX_NETWORKS {
            self.sites.clear();
        }
        if site != NO_SITE {
            self.sites.entry(network(from)).or_insert_with(|| Some(site.into())).take_if(|known| **known != *site);
        }
    }

    /// How many incidents of each cause there have been.
    pub fn totals(&self) -> BTreeMap<IncidentCause, u64> {
        IncidentCause::ALL.iter().map(|cause| (*cause, self.by_cause.get(cause).map_or(0, |log| log.total))).collect()
    }

    /// The report on one worker, of which the collector lists so many `slots`.
    pub fn about(&self, worker: &WorkerQuery, slots: usize) -> WorkerReport {
        let own = self
            .entries()
            .filter(|(_, IncidentEntry { worker_id, .. })| worker.is(worker_id.host.as_deref(), worker_id.address));
        let mut own = Vec::from_iter(own);
        own.sort_by_key(|(cause, entry)| (!cause.is_refusal(), Reverse(entry.time)));
        let events = own.iter().take(MAX_REPORTED).map(|(cause, entry)| self.event(*cause, entry));
        let (refusals, losses) = events.partition(|event| event.cause.is_refusal());
        let left_out = own.len().saturating_sub(MAX_REPORTED);
        WorkerReport { worker: excerpt(&worker.name, 300), slots, refusals, losses, left_out }
    }

    /// The report on all workers.
    pub fn summary(&self) -> WorkersReport {
        let mut groups = SipHashMap::<_, Vec<_>>::default();
        for (cause, entry) in self.entries() {
            groups.entry((cause, self.location(entry))).or_default().push(entry);
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by(|(a, of_a), (b, of_b)| {
            (!a.0.is_refusal(), Reverse(of_a.len()), a).cmp(&(!b.0.is_refusal(), Reverse(of_b.len()), b))
        });
        let tally = |((cause, _), entries): &((IncidentCause, WorkerLocation), Vec<&IncidentEntry>)| {
            let first_time = entries.iter().map(|entry| entry.first_time).min()?;
            let count = entries.iter().map(|entry| entry.count).sum();
            Some(CauseTally {
                hosts: entries.len(),
                sum: IncidentGroup { first_time, count, ..self.event(*cause, entries.last()?) },
            })
        };
        let tallies = groups.iter().take(MAX_REPORTED).filter_map(tally);
        let (refusals, losses) = tallies.partition(|tally| tally.sum.cause.is_refusal());
        WorkersReport { refusals, losses, totals: self.totals(), left_out: groups.len().saturating_sub(MAX_REPORTED) }
    }

    /// Every entry, cause by cause, and within each the oldest first.
    fn entries(&self) -> impl Iterator<Item = (IncidentCause, &IncidentEntry)> {
        self.by_cause.iter().flat_map(|(cause, log)| log.entries.values().map(|entry| (*cause, entry)))
    }

    fn event(&self, cause: IncidentCause, entry: &IncidentEntry) -> IncidentGroup {
        let IncidentEntry { worker_id: WorkerId { address, host }, first_time, time, count, detail, .. } = entry;
        IncidentGroup {
            cause,
            address: *address,
            host: host.as_deref().map(String::from),
            site: match self.location(entry) {
                WorkerLocation::Site(site) => site.into(),
                WorkerLocation::Network(network) => format!("{network}/{}", if network.is_ipv4() { 24 } else { 64 }),
            },
            time: *time,
            first_time: *first_time,
            count: *count,
            detail: detail.to_string(),
            fix: cause.fix().into(),
        }
    }

    fn location<'a>(&'a self, entry: &'a IncidentEntry) -> WorkerLocation<'a> {
        let network = entry.worker_id.address.map(network);
        match (entry.site.as_ref().or_else(|| self.sites.get(&network?)?.as_ref()), network) {
            (Some(site), _) => WorkerLocation::Site(site),
            (None, Some(network)) => WorkerLocation::Network(network),
            (None, None) => WorkerLocation::Site(NO_SITE),
        }
    }
}

/// The /24 or /64 network of an address.
fn network(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() >> 8 << 8).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(cause: IncidentCause, address: impl Into<IpAddr>, host: &str) -> Incident<'_> {
        Incident { cause, address: Some(address.into()), host: Some(host), site: None, detail: "no token" }
    }

    #[test]
    fn like_incidents_are_counted_and_found_by_any_of_the_workers_names() {
        let mut log = IncidentLog::default();
        for now in 5..8 {
            log.note(at(IncidentCause::Authentication, [10, 0, 0, 1], "Node1.example"), now);
        }
        log.note(at(IncidentCause::Expired, [10, 0, 0, 1], "node1.example"), 9);
        log.note(at(IncidentCause::Authentication, [10, 0, 0, 2], "node10.example"), 9);
        for name in ["10.0.0.1", "node1", "NODE1.example", "slot1_2@glidein_7@node1.example"] {
            let WorkerReport { refusals, losses, .. } = log.about(&WorkerQuery::named(name), 0);
            let seen = Vec::from_iter(refusals.iter().map(|event| (event.count, event.first_time, event.time)));
            assert_eq!((seen, losses.len()), (vec![(3, 5, 7)], 1), "{name}");
        }
    }

    #[test]
    fn a_refused_worker_takes_its_site_from_its_neighbours_if_they_agree() {
        let mut log = IncidentLog::default();
        for (address, site) in [([10, 0, 0, 9], "north"), ([10, 0, 1, 8], "east"), ([10, 0, 1, 9], "west")] {
            log.note_arrival(address.into(), site);
        }
        for address in [[10, 0, 0, 1], [10, 0, 0, 1], [10, 0, 0, 2], [10, 0, 1, 1]] {
            log.note(at(IncidentCause::Authentication, address, "node"), 1);
        }
        let rows = log.summary().refusals.into_iter().map(|row| (row.sum.site, row.hosts, row.sum.count));
        assert_eq!(Vec::from_iter(rows), [("north".into(), 2, 3), ("10.0.1.0/24".into(), 1, 1)]);
    }

    #[test]
    fn a_flood_pushes_out_only_the_oldest_of_its_own_cause() {
        let mut log = IncidentLog::default();
        log.note(at(IncidentCause::Authorization, [10, 0, 0, 1], "other"), 0);
        for number in 0..3 * MAX_ENTRIES as u32 {
            log.note(at(IncidentCause::Authentication, Ipv4Addr::from_bits(number << 8), "flood"), 1);
            log.note(at(IncidentCause::Authentication, [10, 0, 0, 2], "steady"), 1);
        }
        assert_eq!(log.entries().count(), MAX_ENTRIES + 1);
        assert_eq!(log.by_cause[&IncidentCause::Authentication].keys.len(), MAX_ENTRIES);
        assert_eq!(log.about(&WorkerQuery::named("other"), 0).refusals.len(), 1);
        assert_eq!(log.about(&WorkerQuery::named("steady"), 0).refusals[0].count, 3 * MAX_ENTRIES as u64);
        let summary = log.summary();
        assert_eq!((summary.refusals.len(), summary.totals[&IncidentCause::Authentication]), (MAX_REPORTED, 30_000));
    }
}
