//! What a worker may write into its job's ad.

use eyrie_classad::{Ad, AdBuilder, Attribute, Value};

/// They only grow, so that a job keeps its peak.
const PEAKS: [&str; 5] = ["ImageSize", "ResidentSetSize", "ProportionalSetSizeKb", "DiskUsage", "ScratchDirFileCount"];
const NAMES: [&str; 9] = [
    "NetworkIn",
    "NetworkOut",
    "IOWait",
    "JobCpuInstructions",
    "ExitReason",
    "JobCoreDumped",
    "JobCheckpointNumber",
    "JobLastCheckpointTime",
    "ToE",
];
const STARTS: [&str; 6] = ["Block", "RecentBlock", "Assigned", "Chirp", "PreExit", "PostExit"];
const ENDS: [&str; 3] = ["Usage", "Provisioned", "_HostPort"];

/// A job's ad gets no new names from its worker once it has this many.
const MAX_NAMES: usize = 1000;
const MAX_VALUE: usize = 1024;
const MAX_LIST_OF_FILES: usize = 256 << 10;

pub(super) fn absorb(report: &Ad, old: &Ad, ad: &mut AdBuilder) {
    for name in PEAKS {
        report.int(name).filter(|size| Some(*size) > old.int(name)).map(|size| ad.set(name, size));
    }
    for name in ["RemoteUserCpu", "RemoteSysCpu"] {
        let (total, before) = (format!("Cumulative{name}"), old.real(name).unwrap_or(0.0));
        if let Some(seconds) = report.real(name).filter(|seconds| *seconds > before && *seconds < 1e12) {
            ad.set(name, seconds).set(&total, old.real(&total).unwrap_or(0.0) + seconds - before);
        }
    }
    if let Some(files) = report.string("SpooledOutputFiles").filter(|files| files.len() <= MAX_LIST_OF_FILES) {
        ad.set("SpooledOutputFiles", files.replace(char::is_control, " "));
    }
    let mut room = MAX_NAMES.saturating_sub(old.iter().count());
    for attribute in report.iter().filter(may_copy) {
        let is_known = old.get(attribute.name()).is_some();
        if is_known || room > 0 {
            room -= usize::from(!is_known);
            ad.copy(attribute.name().as_str(), attribute);
        }
    }
}

/// `status` is as `wait` gives it.
pub(crate) fn absorb_exit(status: i64, report: &Ad, old: &Ad, ad: &mut AdBuilder) {
    let signal = Some(status & 0x7f).filter(|signal| *signal != 0);
    let (name, stale, number) = match report.boolean("ExitBySignal").unwrap_or(signal.is_some()) {
        true => ("ExitSignal", "ExitCode", signal.unwrap_or(0)),
        false => ("ExitCode", "ExitSignal", status >> 8 & 0xff),
    };
    ad.set("ExitBySignal", name == "ExitSignal").set(name, report.int(name).unwrap_or(number));
    old.attribute(stale).map(|_| ad.set(stale, Value::Undefined));
}

fn may_copy(attribute: &Attribute) -> bool {
    let (name, text) = (attribute.name().as_str(), attribute.text());
    let is_listed = NAMES.contains(&name)
        || STARTS.iter().any(|start| name.starts_with(start))
        || ENDS.iter().any(|end| name.ends_with(end)) && !PEAKS.iter().any(|peak| attribute.name().is(peak));
    let is_name = name.len() <= 256 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_listed && is_name && text.len() <= MAX_VALUE && !text.contains(char::is_control) && !text.contains("$$(")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::queue::tests::ad;

    fn after(old: &str, report: &str) -> Ad {
        let (old, report) = (ad(old), ad(report));
        let mut new = old.edit();
        absorb(&report, &old, &mut new);
        new.build()
    }

    #[test]
    fn a_worker_reports_usage_and_cannot_touch_what_says_whose_job_it_is_or_where_its_files_go() {
        let old = r#"Owner = "alice"; Out = "out"; TransferInput = "a"; TransferIn = false; ImageSize = 50"#;
        let report =
            r#"Owner = "bob"; Out = "/x"; TransferInput = "/y"; TransferIn = true; ImageSize = 40; GPUsUsage = 0.5"#;
        assert_eq!(after(old, report).to_string(), format!("{}GPUsUsage = 0.5\n", ad(old)));
    }

    #[test]
    fn cpu_time_adds_up_over_runs() {
        let job = after("RemoteUserCpu = 2.0; CumulativeRemoteUserCpu = 12.0", "RemoteUserCpu = 5.0");
        assert_eq!(["RemoteUserCpu", "CumulativeRemoteUserCpu"].map(|name| job.real(name)), [Some(5.0), Some(15.0)]);
    }
}
