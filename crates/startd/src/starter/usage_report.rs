//! The attributes in which a shadow learns of its job, besides the measurements, so that they read as HTCondor's do.

use std::collections::VecDeque;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use eyrie_classad::{Ad, AdBuilder};
use eyrie_exec::signal_description;
use eyrie_job::attr;

use crate::resources::Resources;

/// The seconds that `Recent…` attributes cover.
const RECENT_WINDOW: i64 = 1200;

/// Adds the statistics to each report of a job's usage on its way to the shadow.
pub(super) struct UsageReporter {
    began_at: i64,
    /// A job on a shared file system keeps its data elsewhere, so its scratch folder says nothing of the disk that it needs.
    reports_disk: bool,
    /// The disk traffic at the time of each report. The first is the latest from before the window.
    history: VecDeque<DiskTraffic>,
}

#[derive(Clone, Copy, Default)]
struct DiskTraffic {
    time: i64,
    read_kib: i64,
    written_kib: i64,
}

impl UsageReporter {
    pub(super) fn new(reports_disk: bool, now: i64) -> Self {
        let history = VecDeque::from([DiskTraffic { time: now, ..DiskTraffic::default() }]);
        Self { began_at: now, reports_disk, history }
    }

    pub(super) fn complete(&mut self, usage: &Ad, now: i64) -> Ad {
        let mut ad = usage.edit();
        if !self.reports_disk {
            ad.remove(attr::DISK_USAGE).remove("ScratchDirFileCount");
        }
        let has_started = usage.attribute("JobPid").is_some();
        if !has_started {
            return ad.build();
        }
        let read_kib = usage.int("BlockReadKbytes").unwrap_or(0);
        let written_kib = usage.int("BlockWriteKbytes").unwrap_or(0);
        self.history.push_back(DiskTraffic { time: now, read_kib, written_kib });
        while self.history.get(1).is_some_and(|traffic| traffic.time <= now - RECENT_WINDOW) {
            self.history.pop_front();
        }
        let before = self.history.front().copied().unwrap_or_default();
        ad.set("BlockReadKbytes", read_kib).set("RecentBlockReadKbytes", read_kib - before.read_kib);
        ad.set("BlockWriteKbytes", written_kib).set("RecentBlockWriteKbytes", written_kib - before.written_kib);
        // HTCondor does not count operations on a current Linux either, and reports them as none.
        for name in ["BlockReads", "BlockWrites", "RecentBlockReads", "RecentBlockWrites"] {
            ad.set(name, 0);
        }
        let lifetime = now - self.began_at;
        ad.set("StatsLifetime", lifetime).set("RecentStatsLifetime", lifetime.min(RECENT_WINDOW)).build()
    }
}

/// What every report says from the first on: the resources that the job was given.
pub(crate) fn initial_usage(resources: &Resources) -> Ad {
    let mut ad = Ad::builder();
    for resource in &resources.all {
        ad.set(&format!("{}Provisioned", resource.name), resource.amount);
        if let Some(ids) = resource.assigned_ids() {
            ad.set(&format!("Assigned{}", resource.name), ids);
        }
    }
    ad.set("ExecuteDirWasEncrypted", false).build()
}

/// Adds the attributes that say how the program ended.
pub(super) fn describe_exit(status: ExitStatus, ad: &mut AdBuilder) {
    ad.set("JobState", "Exited").set("NumPids", 0).set("ExitBySignal", status.signal().is_some());
    if let Some(signal) = status.signal() {
        ad.set("ExitSignal", i64::from(signal));
        ad.set("ExitReason", format!("died on signal {signal} ({})", signal_description(signal)));
    } else {
        ad.set("ExitCode", i64::from(status.code().unwrap_or(0)));
    }
    if status.core_dumped() {
        ad.set("JobCoreDumped", true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_traffic_is_that_of_the_last_twenty_minutes() {
        let mut reporter = UsageReporter::new(true, 0);
        let recent = [(600, 10), (1200, 30), (1800, 35), (3000, 35)].map(|(now, written)| {
            let usage = Ad::builder().set("JobPid", 2).set("BlockWriteKbytes", written).build();
            reporter.complete(&usage, now).int("RecentBlockWriteKbytes")
        });
        assert_eq!(recent, [10, 30, 25, 0].map(Some));
    }

    #[test]
    fn a_death_is_told_with_its_signals_name_and_its_core() {
        let mut ad = Ad::builder();
        describe_exit(ExitStatus::from_raw(0x80 | 11), &mut ad);
        let ad = ad.build();
        assert_eq!(ad.string("ExitReason").as_deref(), Some("died on signal 11 (Segmentation fault)"));
        assert_eq!(ad.boolean("JobCoreDumped"), Some(true));
    }
}
