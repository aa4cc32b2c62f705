//! The collector's counters, under the names that monitoring reads from HTCondor.

use std::collections::VecDeque;

use eyrie_classad::AdBuilder;
use eyrie_host::hash::SipHashMap;
use eyrie_store::AdKind;

/// The recent window moves in this many steps.
const STEPS: i64 = 5;
/// Peers invent types, so only this many get counters of their own.
const MAX_LABELS: usize = 100;

pub(crate) struct CollectorStats {
    /// Everything since the start.
    total: StatsPeriod,
    /// The steps of the recent window, the oldest first.
    recent: VecDeque<StatsPeriod>,
    active_queries: usize,
    peak_queries: usize,
    peaks: SipHashMap<&'static str, i64>,
}

#[derive(Default)]
struct StatsPeriod {
    start: i64,
    all: UpdateCounts,
    by_kind: SipHashMap<AdKind, UpdateCounts>,
    dropped_queries: i64,
    departed_startds: i64,
    departed_slots: i64,
}

#[derive(Clone, Copy, Default)]
struct UpdateCounts {
    total: i64,
    initial: i64,
    lost: i64,
    most_lost: i64,
}

impl CollectorStats {
    pub(crate) fn new(now: i64) -> Self {
        let total = StatsPeriod { start: now, ..StatsPeriod::default() };
        let recent = VecDeque::new();
        let peaks = SipHashMap::default();
        Self { total, recent, active_queries: 0, peak_queries: 0, peaks }
    }

    /// Counts an update, and the ones that were `lost` just before it. That is `None` for a daemon's first.
    pub(crate) fn count_update(&mut self, kind: &AdKind, lost: Option<i64>, now: i64, window: i64) {
        let initial = lost.is_none().into();
        let lost = lost.unwrap_or(0);
        let one = UpdateCounts { total: 1, initial, lost, most_lost: lost };
        let has_label = self.total.by_kind.len() < MAX_LABELS || self.total.by_kind.contains_key(kind);
        self.in_periods(now, window, |period| {
            period.all = period.all.plus(one);
            if has_label {
                let counts = period.by_kind.entry(kind.clone()).or_default();
                *counts = counts.plus(one);
            }
        });
    }

    pub(crate) fn count_departure(&mut self, slots: i64, now: i64, window: i64) {
        self.in_periods(now, window, |period| {
            period.departed_startds += 1;
            period.departed_slots += slots;
        });
    }

    pub(crate) fn drop_query(&mut self, now: i64, window: i64) {
        self.in_periods(now, window, |period| period.dropped_queries += 1);
    }

    pub(crate) fn begin_query(&mut self) {
        self.active_queries += 1;
        self.peak_queries = self.peak_queries.max(self.active_queries);
    }

    pub(crate) fn end_query(&mut self) {
        self.active_queries -= 1;
    }

    /// Writes a figure that goes up and down, and the highest that it was when written.
    pub(crate) fn gauge(&mut self, ad: &mut AdBuilder, name: &'static str, value: usize) {
        let peak = self.peaks.entry(name).or_default();
        *peak = (value as i64).max(*peak);
        ad.set(name, value as i64).set(&format!("{name}Peak"), *peak);
    }

    pub(crate) fn write(&mut self, ad: &mut AdBuilder, now: i64, window: i64) {
        self.in_periods(now, window, |_| {});
        let lifetime = now - self.total.start;
        ad.set("StatsLifetime", lifetime)
            .set("RecentStatsLifetime", lifetime.min(window))
            .set("StatsLastUpdateTime", now);
        ad.set("ActiveQueryWorkers", self.active_queries as i64)
            .set("ActiveQueryWorkersPeak", self.peak_queries as i64);
        // HTCondor's figure is of queries that wait for a worker process.
        self.gauge(ad, "PendingQueries", 0);
        for (prefix, periods) in [("", vec![&self.total]), ("Recent", self.recent.iter().collect())] {
            let sum = |of: &dyn Fn(&StatsPeriod) -> Option<UpdateCounts>| {
                periods.iter().filter_map(|period| of(period)).fold(UpdateCounts::default(), UpdateCounts::plus)
            };
            let all = sum(&|period| Some(period.all));
            all.write(ad, prefix, "");
            ad.set(&format!("{prefix}UpdatesLostMax"), all.most_lost);
            ad.set(&format!("{prefix}UpdatesLostRatio"), all.lost as f64 / all.total.max(1) as f64);
            let mut count = |name, of: fn(&StatsPeriod) -> i64| {
                ad.set(&format!("{prefix}{name}"), periods.iter().map(|period| of(period)).sum::<i64>());
            };
            count("DroppedQueries", |period| period.dropped_queries);
            count("EyrieDepartedStartds", |period| period.departed_startds);
            count("EyrieDepartedSlots", |period| period.departed_slots);
            for (kind, label) in self.total.by_kind.keys().filter_map(|kind| Some((kind, label(kind)?))) {
                sum(&|period| period.by_kind.get(kind).copied()).write(ad, prefix, &format!("_{label}"));
            }
        }
    }

    /// Moves the recent window on, and applies `count` to its latest step and to the total.
    fn in_periods(&mut self, now: i64, window: i64, count: impl Fn(&mut StatsPeriod)) {
        while self.recent.pop_front_if(|period| period.start + window <= now).is_some() {}
        if self.recent.back().is_none_or(|period| period.start + (window / STEPS).max(1) <= now) {
            self.recent.push_back(StatsPeriod { start: now, ..StatsPeriod::default() });
        }
        if let Some(latest) = self.recent.back_mut() {
            count(latest);
        }
        count(&mut self.total);
    }
}

impl UpdateCounts {
    fn plus(self, other: Self) -> Self {
        let total = self.total + other.total;
        let initial = self.initial + other.initial;
        Self {
            total,
            initial,
            lost: self.lost.saturating_add(other.lost),
            most_lost: self.most_lost.max(other.most_lost),
        }
    }

    fn write(self, ad: &mut AdBuilder, prefix: &str, suffix: &str) {
        for (name, count) in [("Total", self.total), ("Initial", self.initial), ("Lost", self.lost)] {
            ad.set(&format!("{prefix}Updates{name}{suffix}"), count);
        }
    }
}

/// The suffix of a kind's counters. `None` for an invented type that would not make an attribute name.
fn label(kind: &AdKind) -> Option<&str> {
    let is_word =
        |name: &&str| name.len() < 100 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    Some(match kind {
        AdKind::Slot => "Slot",
        AdKind::StartDaemon => "StartD",
        AdKind::Schedd => "Schedd",
        AdKind::Submitter => "Submittor",
        AdKind::Master => "Master",
        AdKind::Collector => "Collector",
        AdKind::Negotiator => "Negotiator",
        AdKind::Accounting => "Accounting",
        AdKind::Grid => "Grid",
        AdKind::License => "License",
        AdKind::Storage => "Storage",
        AdKind::Had => "HAD",
        AdKind::CheckpointServer => "CkptSrvr",
        AdKind::Generic(name) => Some(name.as_str()).filter(is_word)?,
    })
}

/// The name of each `JobUniverse` by its number, including those that HTCondor has retired, and last their sum.
pub(crate) const UNIVERSES: [&str; 15] = [
    "Unknown",
    "Standard",
    "Pipe",
    "Linda",
    "PVM",
    "Vanilla",
    "PVMD",
    "Scheduler",
    "MPI",
    "Grid",
    "Java",
    "Parallel",
    "Local",
    "VM",
    "All",
];

pub(crate) type ByUniverse = [i64; UNIVERSES.len()];

#[cfg(test)]
mod tests {
    use eyrie_classad::Ad;

    use super::*;

    #[test]
    fn recent_figures_forget_what_totals_keep() {
        let mut stats = CollectorStats::new(0);
        let mut ad = Ad::builder();
        stats.count_update(&AdKind::Slot, None, 0, 100);
        stats.count_update(&AdKind::Slot, Some(3), 90, 100);
        stats.count_update(&AdKind::named("not = a name"), Some(0), 90, 100);
        stats.write(&mut ad, 120, 100);
        let ad = ad.build();
        let names = ["UpdatesTotal", "RecentUpdatesTotal_Slot", "RecentUpdatesInitial", "UpdatesLost_Slot"];
        assert_eq!(names.map(|name| ad.int(name).unwrap()), [3, 1, 0, 3]);
        assert!(!ad.to_string().contains("not = a name"));
    }
}
