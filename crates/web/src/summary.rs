//! The pool and its manager at one moment.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use eyrie_classad::Ad;
use eyrie_daemon::{CpuActivity, incident_log};
use eyrie_host::now;
use eyrie_incidents::IncidentCause;
use eyrie_store::{AdKind, AdStore, SLOT_STATES};
use serde::Serialize;

use crate::settings::WebSettings;
use crate::slot_counts::{OTHERS, SlotCountsBySite};
use crate::source::DashboardSource;

const MAX_SITES: usize = 100;
/// The most submitters, users and groups that are listed.
const MAX_NAMES: usize = 50;
const MAX_NAME_BYTES: usize = 200;

pub(crate) type SlotsByState = BTreeMap<&'static str, u64>;

#[derive(Default, Serialize)]
pub(crate) struct PoolSummary {
    pub(crate) time: i64,
    pub(crate) name: String,
    pub(crate) version: &'static str,
    pub(crate) notice: Option<String>,
    pub(crate) start_time: i64,
    /// Whether every living daemon has had time to report.
    pub(crate) view_complete: bool,
    pub(crate) workers: usize,
    pub(crate) slots: u64,
    pub(crate) cpus: f64,
    pub(crate) states: SlotsByState,
    /// The largest first.
    pub(crate) sites: Vec<SiteSummary>,
    pub(crate) joins: u64,
    pub(crate) departures: u64,
    pub(crate) schedds: usize,
    pub(crate) jobs: SummaryJobCounts,
    pub(crate) submitters: Vec<SubmitterSummary>,
    pub(crate) groups: Vec<ShareSummary>,
    pub(crate) users: Vec<ShareSummary>,
    pub(crate) cycle: Option<CycleSummary>,
    pub(crate) cpu_seconds: BTreeMap<String, f64>,
    pub(crate) cpu_total_seconds: f64,
    pub(crate) memory_bytes: i64,
    pub(crate) connections: i64,
    pub(crate) ccb_targets: i64,
    pub(crate) updates: i64,
    pub(crate) incidents: BTreeMap<IncidentCause, u64>,
}

#[derive(Serialize)]
pub(crate) struct SiteSummary {
    pub(crate) site: String,
    pub(crate) slots: u64,
    pub(crate) cpus: f64,
    pub(crate) states: SlotsByState,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct SummaryJobCounts {
    pub(crate) running: u64,
    pub(crate) idle: u64,
    pub(crate) held: u64,
}

#[derive(Serialize)]
pub(crate) struct SubmitterSummary {
    name: String,
    #[serde(flatten)]
    jobs: SummaryJobCounts,
}

#[derive(Serialize)]
pub(crate) struct ShareSummary {
    pub(crate) name: String,
    pub(crate) in_use: f64,
    pub(crate) quota: Option<f64>,
    pub(crate) requested: Option<f64>,
    pub(crate) priority: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub(crate) struct CycleSummary {
    pub(crate) time: i64,
    pub(crate) seconds: f64,
    pub(crate) matches: i64,
    pub(crate) matches_on_change: i64,
    pub(crate) rejections: i64,
}

impl PoolSummary {
    pub(crate) fn take(manager: &dyn DashboardSource, slot_counts: &SlotCountsBySite, settings: &WebSettings) -> Self {
        let store = manager.store();
        let own = manager.collector_ad();
        let sites = sites(slot_counts);
        let figure = |name| own.int(name).unwrap_or(0);
        let incidents = incident_log().totals();
        let activities = CpuActivity::ALL.iter().map(|activity| format!("{activity:?}")).chain(["Other".into()]);
        let cpu = |name: String| (name.to_lowercase(), own.real(&format!("EyrieCpu{name}")).unwrap_or(0.0));
        let elsewhere = || Some(store.snapshot(&AdKind::Negotiator).iter().next()?.ad.clone());
        let (jobs, submitters) = queues(store);
        let (groups, users) = shares(store);
        Self {
            time: now(),
            name: name(&own),
            version: env!("CARGO_PKG_VERSION"),
            notice: settings.notice.clone(),
            start_time: figure("DaemonStartTime"),
            view_complete: own.boolean("EyrieViewComplete") == Some(true),
            workers: slot_counts.workers(),
            slots: sites.iter().map(|site| site.slots).sum(),
            cpus: slot_counts.sites.values().map(|count| count.millicores).sum::<u64>() as f64 / 1000.0,
            states: SLOT_STATES.map(|state| (state, sites.iter().map(|site| site.states[state]).sum())).into(),
            sites,
            joins: slot_counts.joins,
            departures: slot_counts.departures,
            schedds: store.count(&AdKind::Schedd),
            jobs,
            submitters,
            groups,
            users,
            cycle: manager.negotiator_ad().or_else(elsewhere).as_ref().and_then(cycle),
            cpu_seconds: activities.map(cpu).collect(),
            cpu_total_seconds: own.real("EyrieCpuTotal").unwrap_or(0.0),
            memory_bytes: 1024 * figure("MonitorSelfResidentSetSize"),
            connections: figure("MonitorSelfRegisteredSocketCount"),
            ccb_targets: figure("CCBEndpointsConnected"),
            updates: figure("UpdatesTotal"),
            incidents,
        }
    }
}

/// The largest sites, and then the rest as one.
fn sites(slot_counts: &SlotCountsBySite) -> Vec<SiteSummary> {
    let mut all = Vec::from_iter(slot_counts.sites.iter().map(|(name, count)| (&**name, *count)));
    all.sort_by_key(|(name, count)| (*name == OTHERS, Reverse(count.slots.iter().sum::<u64>()), *name));
    while all.len() > MAX_SITES
        && let (Some((_, small)), Some((name, rest))) = (all.pop(), all.last_mut())
    {
        *name = OTHERS;
        rest.millicores += small.millicores;
        for (sum, more) in rest.slots.iter_mut().zip(small.slots) {
            *sum += more;
        }
    }
    let site = |(name, count): (&str, crate::slot_counts::SiteSlotCount)| SiteSummary {
        site: name.into(),
        slots: count.slots.iter().sum(),
        cpus: count.millicores as f64 / 1000.0,
        states: SLOT_STATES.into_iter().zip(count.slots).collect(),
    };
    all.into_iter().map(site).collect()
}

/// The sum, and the submitters with the most jobs.
fn queues(store: &AdStore) -> (SummaryJobCounts, Vec<SubmitterSummary>) {
    let mut total = SummaryJobCounts::default();
    let mut by_name = BTreeMap::<_, SummaryJobCounts>::new();
    for record in store.snapshot(&AdKind::Submitter).read() {
        let count = |name| record.ad.int(name).unwrap_or(0).clamp(0, u32::MAX.into()).unsigned_abs();
        let running = count("RunningJobs");
        let idle = count("IdleJobs");
        let held = count("HeldJobs");
        for jobs in [&mut total, by_name.entry(name(&record.ad)).or_default()] {
            jobs.running += running;
            jobs.idle += idle;
            jobs.held += held;
        }
    }
    let mut submitters = Vec::from_iter(by_name.into_iter().map(|(name, jobs)| SubmitterSummary { name, jobs }));
    submitters.sort_by_key(|SubmitterSummary { jobs, .. }| Reverse(jobs.running + jobs.idle + jobs.held));
    submitters.truncate(MAX_NAMES);
    (total, submitters)
}

/// The groups and the users that hold the most. Of several negotiators' accounts of one name, the largest counts.
fn shares(store: &AdStore) -> (Vec<ShareSummary>, Vec<ShareSummary>) {
    let mut groups = Vec::new();
    let mut users = Vec::new();
    for ad in store.snapshot(&AdKind::Accounting).read().map(|record| &record.ad) {
        let figure = |name| ad.real(name).filter(|figure| figure.is_finite());
        let share = ShareSummary {
            name: name(ad),
            in_use: figure("WeightedResourcesUsed").unwrap_or(0.0),
            quota: figure("EffectiveQuota"),
            requested: figure("Requested"),
            priority: figure("Priority"),
        };
        if ad.boolean("IsAccountingGroup") == Some(true) {
            groups.push(share);
        } else {
            users.push(share);
        }
    }
    (largest(groups), largest(users))
}

fn largest(mut shares: Vec<ShareSummary>) -> Vec<ShareSummary> {
    shares.sort_by(|a, b| b.in_use.total_cmp(&a.in_use).then_with(|| a.name.cmp(&b.name)));
    let mut seen = foldhash::HashSet::default();
    shares.into_iter().filter(|share| seen.insert(share.name.clone())).take(MAX_NAMES).collect()
}

fn cycle(negotiator: &Ad) -> Option<CycleSummary> {
    let figure = |name| negotiator.real(&format!("LastNegotiationCycle{name}0")).filter(|figure| figure.is_finite());
    let count = |name| figure(name).unwrap_or(0.0) as i64;
    Some(CycleSummary {
        time: figure("Time")? as i64,
        seconds: figure("WallTime").or_else(|| figure("Duration"))?,
        matches: count("Matches"),
        matches_on_change: count("MatchesOnChange"),
        rejections: count("Rejections"),
    })
}

fn name(ad: &Ad) -> String {
    let name = ad.string("Name").unwrap_or_default();
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()
}
