//! A bounded record of the workers that were refused or lost.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eyrie_host::hash::SipHashMap;
use serde::{Deserialize, Serialize};

use crate::Cause;
use crate::excerpt;

/// The site of a slot that names none.
pub const NO_SITE: &str = "(none)";

/// For each cause, so that a flood of one cannot push out another.
const MOST_ENTRIES: usize = 5000;
const MOST_NETWORKS: usize = 20_000;
const MOST_REPORTED: usize = 200;

/// One thing that happened to a worker.
pub struct Incident<'a> {
    pub cause: Cause,
    pub address: Option<IpAddr>,
    /// By its own word.
    pub host: Option<&'a str>,
    pub site: Option<&'a str>,
    pub detail: &'a str,
}

/// Whom a question is about: whatever has this name, or one of these addresses.
#[derive(Deserialize, Serialize)]
pub struct WorkerQuery {
    /// A host's, with or without its domain, or a slot's.
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

/// Like incidents of one worker.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct IncidentGroup {
    pub cause: Cause,
    pub address: Option<IpAddr>,
    pub host: Option<String>,
    pub site: String,
    /// Of the latest, in Unix time.
    pub time: i64,
    pub first_time: i64,
    pub count: u64,
    /// Of the latest.
    pub detail: String,
    pub fix: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct WorkerReport {
    pub worker: String,
    /// How many of its slots the collector lists.
    pub slots: usize,
    /// The latest first, as in `losses`.
    pub refusals: Vec<IncidentGroup>,
    pub losses: Vec<IncidentGroup>,
    /// Events beyond those listed.
    pub left_out: usize,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct WorkersReport {
    /// The most hosts first, as in `losses`.
    pub refusals: Vec<CauseTally>,
    pub losses: Vec<CauseTally>,
    /// Since the start, including what the record has forgotten.
    pub totals: BTreeMap<Cause, u64>,
    /// Rows beyond those listed.
    pub left_out: usize,
}

/// The events of one cause at one site. The rest is from the latest of them.
#[derive(Debug, Deserialize, Serialize)]
pub struct CauseTally {
    pub hosts: usize,
    #[serde(flatten)]
    pub sum: IncidentGroup,
}

#[derive(Default)]
pub struct IncidentLog {
    by_cause: BTreeMap<Cause, CauseLog>,
    /// The site of the workers that joined from each network, if they all gave the same.
    sites: SipHashMap<IpAddr, Option<Box<str>>>,
}

#[derive(Default)]
struct CauseLog {
    /// By the value that `total` had at their latest incident.
    entries: BTreeMap<u64, IncidentEntry>,
    keys: SipHashMap<WorkerId, u64>,
    total: u64,
}

type WorkerId = (Option<IpAddr>, Option<Box<str>>);

struct IncidentEntry {
    worker_id: WorkerId,
    site: Option<Box<str>>,
    first_time: i64,
    time: i64,
    count: u64,
    detail: Box<str>,
}

/// Where no site is known, the network stands for it.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
enum WorkerLocation<'a> {
    Site(&'a str),
    Network(IpAddr),
}

impl IncidentLog {
    pub fn note(&mut self, Incident { cause, address, host, site, detail }: Incident, now: i64) {
        let log = self.by_cause.entry(cause).or_default();
        let worker_id = (address, host.map(|host| excerpt(host, 255).to_ascii_lowercase().into()));
        log.total += 1;
        let earlier = log.keys.insert(worker_id.clone(), log.total).and_then(|key| log.entries.remove(&key));
        let (first_time, count) = earlier.map_or((now, 1), |earlier| (earlier.first_time, earlier.count + 1));
        let site = site.filter(|site| *site != NO_SITE).map(Into::into);
        let detail = excerpt(detail, 600).into();
        log.entries.insert(log.total, IncidentEntry { worker_id, site, first_time, time: now, count, detail });
        if log.entries.len() > MOST_ENTRIES
            && let Some((_, oldest)) = log.entries.pop_first()
        {
            log.keys.remove(&oldest.worker_id);
        }
    }

    /// A worker that is refused has sent no ad, so its site is taken from its neighbours that got in.
    pub fn note_arrival(&mut self, from: IpAddr, site: &str) {
        if self.sites.len() >= MOST_NETWORKS {
            self.sites.clear();
        }
        if site != NO_SITE {
            self.sites.entry(network(from)).or_insert_with(|| Some(site.into())).take_if(|known| **known != *site);
        }
    }

    pub fn totals(&self) -> BTreeMap<Cause, u64> {
        Cause::ALL.iter().map(|cause| (*cause, self.by_cause.get(cause).map_or(0, |log| log.total))).collect()
    }

    pub fn about(&self, worker: &WorkerQuery, slots: usize) -> WorkerReport {
        let own = self
            .entries()
            .filter(|(_, IncidentEntry { worker_id, .. })| worker.is(worker_id.1.as_deref(), worker_id.0));
        let mut own = Vec::from_iter(own);
        own.sort_by_key(|(cause, entry)| (!cause.is_refusal(), Reverse(entry.time)));
        let events = own.iter().take(MOST_REPORTED).map(|(cause, entry)| self.event(*cause, entry));
        let (refusals, losses) = events.partition(|event| event.cause.is_refusal());
        let left_out = own.len().saturating_sub(MOST_REPORTED);
        WorkerReport { worker: excerpt(&worker.name, 300), slots, refusals, losses, left_out }
    }

    pub fn summary(&self) -> WorkersReport {
        let mut groups = SipHashMap::<_, Vec<_>>::default();
        self.entries().for_each(|(cause, entry)| groups.entry((cause, self.location(entry))).or_default().push(entry));
        let mut groups = Vec::from_iter(groups);
        groups.sort_by(|(a, of_a), (b, of_b)| {
            (!a.0.is_refusal(), Reverse(of_a.len()), a).cmp(&(!b.0.is_refusal(), Reverse(of_b.len()), b))
        });
        let tally = |((cause, _), entries): &((Cause, WorkerLocation), Vec<&IncidentEntry>)| {
            let first_time = entries.iter().map(|entry| entry.first_time).min()?;
            let count = entries.iter().map(|entry| entry.count).sum();
            Some(CauseTally {
                hosts: entries.len(),
                sum: IncidentGroup { first_time, count, ..self.event(*cause, entries.last()?) },
            })
        };
        let tallies = groups.iter().take(MOST_REPORTED).filter_map(tally);
        let (refusals, losses) = tallies.partition(|tally| tally.sum.cause.is_refusal());
        WorkersReport { refusals, losses, totals: self.totals(), left_out: groups.len().saturating_sub(MOST_REPORTED) }
    }

    /// For each cause, the oldest first.
    fn entries(&self) -> impl Iterator<Item = (Cause, &IncidentEntry)> {
        self.by_cause.iter().flat_map(|(cause, log)| log.entries.values().map(|entry| (*cause, entry)))
    }

    fn event(&self, cause: Cause, entry: &IncidentEntry) -> IncidentGroup {
        let IncidentEntry { worker_id: (address, host), first_time, time, count, detail, .. } = entry;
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
        let network = entry.worker_id.0.map(network);
        match (entry.site.as_ref().or_else(|| self.sites.get(&network?)?.as_ref()), network) {
            (Some(site), _) => WorkerLocation::Site(site),
            (None, Some(network)) => WorkerLocation::Network(network),
            (None, None) => WorkerLocation::Site(NO_SITE),
        }
    }
}

impl WorkerQuery {
    /// `name` may be an address.
    pub fn named(name: &str) -> Self {
        let address = name.trim_matches(['[', ']']).parse().map(|address: IpAddr| address.to_canonical());
        Self { name: excerpt(name, 1000), addresses: address.into_iter().collect() }
    }

    pub fn is(&self, host: Option<&str>, address: Option<IpAddr>) -> bool {
        let wanted = self.name.rsplit('@').next().unwrap_or_default();
        let is_named = |host: &str| {
            [host, host.split('.').next().unwrap_or(host)].iter().any(|name| name.eq_ignore_ascii_case(wanted))
        };
        host.is_some_and(is_named) || address.is_some_and(|address| self.addresses.contains(&address))
    }
}

fn network(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() >> 8 << 8).into(),
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(cause: Cause, address: impl Into<IpAddr>, host: &str) -> Incident<'_> {
        Incident { cause, address: Some(address.into()), host: Some(host), site: None, detail: "no token" }
    }

    #[test]
    fn like_incidents_are_counted_and_found_by_any_of_the_workers_names() {
        let mut log = IncidentLog::default();
        (5..8).for_each(|now| log.note(at(Cause::Authentication, [10, 0, 0, 1], "Node1.example"), now));
        log.note(at(Cause::Expired, [10, 0, 0, 1], "node1.example"), 9);
        log.note(at(Cause::Authentication, [10, 0, 0, 2], "node10.example"), 9);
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
            log.note(at(Cause::Authentication, address, "node"), 1);
        }
        let rows = log.summary().refusals.into_iter().map(|row| (row.sum.site, row.hosts, row.sum.count));
        assert_eq!(Vec::from_iter(rows), [("north".into(), 2, 3), ("10.0.1.0/24".into(), 1, 1)]);
    }

    #[test]
    fn a_flood_pushes_out_only_the_oldest_of_its_own_cause() {
        let mut log = IncidentLog::default();
        log.note(at(Cause::Authorization, [10, 0, 0, 1], "other"), 0);
        for number in 0..3 * MOST_ENTRIES as u32 {
            log.note(at(Cause::Authentication, Ipv4Addr::from_bits(number << 8), "flood"), 1);
            log.note(at(Cause::Authentication, [10, 0, 0, 2], "steady"), 1);
        }
        assert_eq!(log.entries().count(), MOST_ENTRIES + 1);
        assert_eq!(log.by_cause[&Cause::Authentication].keys.len(), MOST_ENTRIES);
        assert_eq!(log.about(&WorkerQuery::named("other"), 0).refusals.len(), 1);
        assert_eq!(log.about(&WorkerQuery::named("steady"), 0).refusals[0].count, 3 * MOST_ENTRIES as u64);
        let summary = log.summary();
        assert_eq!((summary.refusals.len(), summary.totals[&Cause::Authentication]), (MOST_REPORTED, 30_000));
    }
}
