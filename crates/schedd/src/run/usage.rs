//! What a worker may write into its job's ad.

use eyrie_classad::{Ad, AdBuilder, Attribute};
use eyrie_job::attr;

use crate::job::edit::{JobEdit, is_identifier};
use crate::job::rounding::Rounding;
use crate::job::{JobId, RUN_PREFIX};

/// They only grow, so that a job keeps its peak over all its runs.
const MEMORY_PEAKS: [&str; 3] = [attr::IMAGE_SIZE, "ResidentSetSize", "ProportionalSetSizeKb"];
/// The same, for one run.
const DISK_PEAKS: [&str; 2] = [attr::DISK_USAGE, "ScratchDirFileCount"];
const NAMES: [&str; 10] = [
    "NetworkIn",
    "NetworkOut",
    "IOWait",
    "CPUInstructions",
    "StdoutMtime",
    "StderrMtime",
    "ExecuteDirWasEncrypted",
    "CheckpointNumber",
    "JobLastCheckpointTime",
    "ToE",
];
const STARTS: [&str; 6] = ["Block", "RecentBlock", "Assigned", "Chirp", "PreExit", "PostExit"];
const ENDS: [&str; 3] = ["Usage", "Provisioned", "_HostPort"];
/// The job's ad has these with `Starter` after their names.
const STARTER_STATISTICS: [&str; 5] =
    ["StatsLastUpdateTime", "StatsLifetime", "RecentStatsLifetime", "RecentWindowMax", "RecentStatsTickTime"];

/// A job's ad gets no new names from its worker once it has this many.
const MAX_NAMES: usize = 1000;
const MAX_VALUE: usize = 1024;
const MAX_LIST_OF_FILES: usize = 256 << 10;

pub(super) fn absorb(report: &Ad, job: &mut JobEdit, rounding: &Rounding) {
    let old = job.old;
    let mut changes = Ad::builder();
    raise_peaks(report, old, &mut changes);
    for name in [attr::REMOTE_USER_CPU, "RemoteSysCpu"] {
        let before = old.real(name).unwrap_or(0.0);
        if let Some(seconds) = report.real(name).filter(|seconds| *seconds > before && *seconds < 1e12) {
            changes.set(name, seconds);
            job.add_real(&format!("Cumulative{name}"), seconds - before);
        }
    }
    if let Some(seconds) = report.int("NewlyCommittedTime").filter(|seconds| (1..1 << 32).contains(seconds)) {
        job.add("CommittedTime", seconds);
    }
    for name in STARTER_STATISTICS {
        if let Some(value) = report.int(name) {
            changes.set(&format!("{name}Starter"), value);
        }
    }
    if let Some(files) = report.string("SpooledOutputFiles").filter(|files| files.len() <= MAX_LIST_OF_FILES) {
        changes.set("SpooledOutputFiles", files.replace(char::is_control, " "));
    }
    let mut room = MAX_NAMES.saturating_sub(old.iter().count());
    for attribute in report.iter().filter(may_copy) {
        let is_known = old.get(attribute.name()).is_some();
        if is_known || room > 0 {
            room -= usize::from(!is_known);
            changes.copy(attribute.name().as_str(), attribute);
        }
    }
    // As a number it is a peak too. More often it is an expression of `ResidentSetSize`.
    if let Some(megabytes) = report.attribute("MemoryUsage").and_then(|usage| usage.text().parse::<i64>().ok()) {
        changes.set("MemoryUsage", megabytes.max(old.int("MemoryUsage").unwrap_or(0)));
    }
    let changes = changes.build();
    job.ad.merge(&changes).set("LastJobLeaseRenewal", job.now);
    for change in changes.iter() {
        let name = change.name().as_str();
        if let Some(rounded) = rounding.rounded(name, change.text()) {
            job.ad.copy(&format!("{name}_RAW"), change).set(name, rounded);
        }
    }
}

fn raise_peaks(report: &Ad, old: &Ad, changes: &mut AdBuilder) {
    for name in MEMORY_PEAKS.into_iter().chain(DISK_PEAKS) {
        let Some(size) = report.int(name).filter(|size| *size >= 0) else { continue };
        let raw = format!("{name}_RAW");
        let of_run = DISK_PEAKS.contains(&name).then(|| format!("{RUN_PREFIX}{name}"));
        let peak = match &of_run {
            // A worker that has not measured yet says 0, which must not replace the size of the inputs.
            Some(of_run) => old.int(of_run).or((name == attr::DISK_USAGE).then_some(0)),
            None => old.int(&raw).or(old.int(name)),
        };
        if Some(size) > peak {
            changes.set(name, size);
            for copy in of_run.into_iter().chain(old.attribute(&raw).and(Some(raw))) {
                changes.set(&copy, size);
            }
        }
    }
}

/// Records how the program ended. `status` is as `wait` gives it, for what the report does not say.
pub(crate) fn absorb_exit(id: JobId, status: i64, report: &Ad, job: &mut JobEdit) {
    let signal = Some(status & 0x7f).filter(|signal| *signal != 0);
    let is_by_signal = report.boolean("ExitBySignal").unwrap_or(signal.is_some());
    job.ad.set("ExitBySignal", is_by_signal);
    if is_by_signal {
        // Stock keeps an earlier run's code, by which `max_retries` would take this run for a success.
        job.clear_all(&["ExitCode"]).ad.set("ExitSignal", report.int("ExitSignal").or(signal).unwrap_or(0));
    } else {
        job.ad.set("ExitCode", report.int("ExitCode").unwrap_or(status >> 8 & 0xff));
    }
    if let Some(reason) = report.string("ExitReason").filter(|reason| reason.len() <= MAX_VALUE) {
        job.ad.set("ExitReason", reason.replace(char::is_control, " "));
    }
    let has_dumped = report.boolean("JobCoreDumped").or(job.old.boolean("JobCoreDumped").and(Some(false)));
    if let Some(has_dumped) = has_dumped {
        job.ad.set("JobCoreDumped", has_dumped);
    }
    if has_dumped == Some(true) {
        job.ad.set("JobCoreFileName", format!("{}/core.{id}", job.old.string(attr::IWD).unwrap_or_default()));
    }
}

/// The same, for a program whose outputs then failed to arrive. Stock spells out more of its end in that case.
pub(super) fn absorb_exit_without_outputs(id: JobId, report: &Ad, job: &mut JobEdit) {
    job.ad.set("JobCoreDumped", false);
    if report.boolean("ExitBySignal") != Some(true) {
        job.ad.set("ExitReason", "Exited normally");
    }
    absorb_exit(id, 0, report, job);
}

fn may_copy(attribute: &Attribute) -> bool {
    let name = attribute.name().as_str();
    let text = attribute.text();
    let is_listed = NAMES.contains(&name)
        || STARTS.iter().any(|start| name.starts_with(start))
        || ENDS.iter().any(|end| name.ends_with(end));
    // These would pass for a request, for what `$$()` came to, or for the schedd's own notes.
    let is_reserved = [attr::DISK_USAGE, "Request", "MATCH_", "MachineAttr", "Eyrie"]
        .iter()
        .any(|start| name.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start)));
    let is_plain = text.len() <= MAX_VALUE && !text.contains(char::is_control) && !text.contains("$$(");
    is_listed && !is_reserved && name.len() <= 256 && is_identifier(name) && is_plain
}

#[cfg(test)]
mod tests {
    use eyrie_config::{Config, ConfigSource};

    use super::*;
    use crate::queue::tests::ad;

    fn after(old: &Ad, report: &str) -> Ad {
        let rounding = Rounding::read(&Config::load(&ConfigSource::text(""), "SCHEDD", None).unwrap()).unwrap();
        let mut new = old.edit();
        absorb(&ad(report), &mut JobEdit { old, ad: &mut new, cluster: &Ad::default(), now: 0 }, &rounding);
        new.remove("LastJobLeaseRenewal").build()
    }

    #[test]
    fn a_worker_reports_usage_and_cannot_touch_what_says_whose_job_it_is_or_where_its_files_go() {
        let old = ad(r#"Owner = "alice"; Out = "out"; TransferInput = "a"; TransferIn = false; ImageSize = 50"#);
        let report = r#"Owner = "bob"; Out = "/x"; TransferInput = "/y"; TransferIn = true; ImageSize = 40;
            GPUsUsage = 0.5; JobStatus = 4; ExitCode = 0; RequestUsage = 9; EyrieRunDiskUsage = 9"#;
        assert_eq!(after(&old, report).to_string(), format!("{old}GPUsUsage = 0.5\n"));
    }

    #[test]
    fn cpu_time_adds_up_over_runs() {
        let job = after(&ad("RemoteUserCpu = 2.0; CumulativeRemoteUserCpu = 12.0"), "RemoteUserCpu = 5.0");
        assert_eq!(["RemoteUserCpu", "CumulativeRemoteUserCpu"].map(|name| job.real(name)), [Some(5.0), Some(15.0)]);
    }

    #[test]
    fn memory_peaks_over_all_runs_and_disk_over_one_and_both_are_rounded() {
        let sizes = |job: &Ad| ["ImageSize", "ImageSize_RAW", "DiskUsage", "DiskUsage_RAW"].map(|name| job.int(name));
        let job =
            after(&ad("ImageSize = 7500; ImageSize_RAW = 5092; DiskUsage = 900"), "ImageSize = 6000; DiskUsage = 51");
        assert_eq!(sizes(&job), [7500, 6000, 75, 51].map(Some));
        assert_eq!(sizes(&after(&job, "ImageSize = 5999; DiskUsage = 50")), sizes(&job));
    }
}
