//! The last touches to a job's usage on its way to the schedd, so that it reads as a starter's does.

use std::collections::VecDeque;

use eyrie_classad::Ad;

/// The seconds that `Recent…` attributes cover.
const WINDOW: i64 = 1200;
const TRAFFIC: [&str; 2] = ["BlockReadKbytes", "BlockWriteKbytes"];

pub(super) struct UsageReports {
    began: i64,
    /// A job on a shared file system keeps its data elsewhere, so its scratch folder says nothing of the disk that it needs.
    reports_disk: bool,
    /// The disk traffic at the time of each report. The first is the latest from before the window.
    traffic: VecDeque<(i64, [i64; 2])>,
}

impl UsageReports {
    pub(super) fn new(reports_disk: bool, now: i64) -> Self {
        Self { began: now, reports_disk, traffic: VecDeque::from([(now, [0; 2])]) }
    }

    pub(super) fn complete(&mut self, usage: &Ad, now: i64) -> Ad {
        let mut ad = usage.edit();
        if !self.reports_disk {
            ad.remove("DiskUsage").remove("ScratchDirFileCount");
        }
        if usage.attribute("JobPid").is_none() {
            return ad.build();
        }
        let totals = TRAFFIC.map(|name| usage.int(name).unwrap_or(0));
        self.traffic.push_back((now, totals));
        while self.traffic.get(1).is_some_and(|(time, _)| *time <= now - WINDOW) {
            self.traffic.pop_front();
        }
        let before = self.traffic.front().map_or([0; 2], |(_, totals)| *totals);
        for (at, name) in TRAFFIC.into_iter().enumerate() {
            ad.set(name, totals[at]).set(&format!("Recent{name}"), totals[at] - before[at]);
        }
        // HTCondor does not count operations on a current Linux either, and reports them as none.
        for name in ["BlockReads", "BlockWrites", "RecentBlockReads", "RecentBlockWrites"] {
            ad.set(name, 0);
        }
        let lifetime = now - self.began;
        ad.set("StatsLifetime", lifetime).set("RecentStatsLifetime", lifetime.min(WINDOW)).build()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_traffic_is_that_of_the_last_twenty_minutes() {
        let mut reports = UsageReports::new(true, 0);
        let recent = [(600, 10), (1200, 30), (1800, 35), (3000, 35)].map(|(now, written)| {
            let usage = Ad::builder().set("JobPid", 2).set("BlockWriteKbytes", written).build();
            reports.complete(&usage, now).int("RecentBlockWriteKbytes")
        });
        assert_eq!(recent, [10, 30, 25, 0].map(Some));
    }
}
