//! A summary in Prometheus's text format. Its lists are bounded, and so the labels are.

use std::fmt::Display;

use crate::summary::PoolSummary;

#[derive(Default)]
struct MetricsPage(String);

pub(crate) fn render(summary: &PoolSummary) -> String {
    let mut page = MetricsPage::default();
    let PoolSummary { sites, groups, cycle, jobs, .. } = summary;
    page.labelled("version", "build_info", "Eyrie's version.", [(summary.version, 1)]);
    page.metric("start_time_seconds", "When the collector started, in Unix time.", [summary.start_time]);
    page.metric(
        "view_complete",
        "Whether every living daemon has had time to report.",
        [u8::from(summary.view_complete)],
    );
    page.metric("workers", "Workers with a slot in the pool.", [summary.workers]);
    page.labelled("state", "slots", "Slots by state.", &summary.states);
    page.metric("cpus", "Cores of all slots.", [summary.cpus]);
    page.labelled(
        "site",
        "site_slots",
        "Slots of the largest sites.",
        sites.iter().map(|site| (&site.site, site.slots)),
    );
    let claimed = sites.iter().map(|site| (&site.site, site.states["Claimed"]));
    page.labelled("site", "site_claimed_slots", "Claimed slots of the largest sites.", claimed);
    page.metric("worker_joins_total", "Workers that have joined.", [summary.joins]);
    page.metric("worker_departures_total", "Workers that have left.", [summary.departures]);
    let incidents = |is_refusal| summary.incidents.iter().filter(move |(cause, _)| cause.is_refusal() == is_refusal);
    page.labelled("cause", "refusals_total", "Peers and ads that were refused.", incidents(true));
    page.labelled("cause", "losses_total", "Expired slots, dead workers and ended CCB links.", incidents(false));
    page.metric("schedds", "Schedds in the pool.", [summary.schedds]);
    let by_status = [("running", jobs.running), ("idle", jobs.idle), ("held", jobs.held)];
    page.labelled("status", "jobs", "Jobs, as the submitter ads count them.", by_status);
    let held = groups.iter().map(|group| (&group.name, group.in_use));
    page.labelled("group", "group_in_use", "Slot weight that the largest groups hold.", held);
    let quotas = groups.iter().filter_map(|group| Some((&group.name, group.quota?)));
    page.labelled("group", "group_quota", "Their quotas.", quotas);
    page.metric("cycle_start_time_seconds", "When the last negotiation cycle began.", cycle.map(|cycle| cycle.time));
    page.metric("cycle_duration_seconds", "How long it took.", cycle.map(|cycle| cycle.seconds));
    page.metric("cycle_matches", "Its matches.", cycle.map(|cycle| cycle.matches));
    page.metric("cycle_rejections", "The requests that it rejected.", cycle.map(|cycle| cycle.rejections));
    page.metric("updates_total", "Ads that the collector has taken.", [summary.updates]);
    page.metric("connections", "Open connections from daemons and tools.", [summary.connections]);
    page.metric("ccb_targets", "Daemons registered with the main broker.", [summary.ccb_targets]);
    // `other` is a remainder, which can shrink, as no counter may.
    let counted = summary.cpu_seconds.iter().filter(|(activity, _)| *activity != "other");
    page.labelled("activity", "activity_cpu_seconds_total", "The manager's CPU time by activity.", counted);
    page.metric("cpu_seconds_total", "All of the manager's CPU time.", [summary.cpu_total_seconds]);
    page.metric("resident_memory_bytes", "The manager's memory.", [summary.memory_bytes]);
    page.0
}

impl MetricsPage {
    fn metric(&mut self, name: &str, help: &str, value: impl IntoIterator<Item = impl Display>) {
        self.heading(name, help);
        for value in value {
            self.0 += &format!("eyrie_{name} {value}\n");
        }
    }

    fn labelled(
        &mut self,
        label: &str,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        self.heading(name, help);
        for (text, value) in values {
            let text = text.to_string().replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
            self.0 += &format!("eyrie_{name}{{{label}=\"{text}\"}} {value}\n");
        }
    }

    fn heading(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# HELP eyrie_{name} {help}\n# TYPE eyrie_{name} {kind}\n");
    }
}
