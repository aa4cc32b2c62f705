//! What the log and `eyrie doctor` have to say about a plan.

use std::collections::BTreeMap;

use eyrie_config::ConfigFinding;

use super::{DaemonSpec, MasterPlan};
use crate::daemon_list::STARTD;

const KNOBS_PER_LINE: usize = 30;

impl MasterPlan {
    /// Finds the collectors that admit no worker, or everyone.
    pub fn review_access(&self) -> Vec<ConfigFinding> {
        let has_own_worker = self.children.iter().any(|child| child.name == STARTD);
        let mut findings = Vec::new();
        for collector in self.in_process.iter().filter(|spec| spec.is_collector()) {
            let mut found = collector.daemon.security.review_access(&collector.config, has_own_worker);
            if self.has_views(collector) {
                // Workers may come in by the sub-collectors alone.
                found.retain(|finding| finding.check != "admits_no_worker");
            }
            findings.extend(found);
        }
        findings.sort_by(|left, right| left.message.cmp(&right.message));
        findings.dedup();
        findings
    }

    /// The TCP ports that the config fixes for daemons, each with the knob that moves it.
    pub fn fixed_ports(&self) -> Vec<(String, u16)> {
        let shared = self.shared_port.iter().map(|shared| ("SHARED_PORT_PORT".to_owned(), shared.port));
        let specs = self.in_process.iter().chain(&self.eyrie_children);
        let own = specs.filter_map(|spec| Some((format!("{}_ARGS", spec.name), spec.endpoint.port?)));
        shared.chain(own).filter(|(_, port)| *port != 0).collect()
    }

    /// The warnings to log when this plan takes effect.
    pub(crate) fn log_warnings(&self) -> Vec<String> {
        let mut lines = self.warnings.clone();
        lines.extend(self.review_access().into_iter().map(|finding| format!("{} {}", finding.message, finding.fix)));
        let mut dropped_by_reason = BTreeMap::<_, Vec<_>>::new();
        for dropped in self.dropped.iter().filter(|dropped| dropped.reason.is_loss()) {
            dropped_by_reason.entry(dropped.reason.clause()).or_default().push(dropped.setting.name.as_str());
        }
        for (reason, knobs) in dropped_by_reason {
            let why = reason.map(|clause| format!(" ({clause})")).unwrap_or_default();
            for knobs in knobs.chunks(KNOBS_PER_LINE) {
                lines.push(format!("Eyrie does not act on these knobs{why}: {}", knobs.join(" ")));
            }
        }
        lines
    }

    fn has_views(&self, collector: &DaemonSpec) -> bool {
        self.in_process.iter().any(|spec| spec.is_collector() && spec.local_collector.as_ref() == Some(&collector.name))
    }
}
