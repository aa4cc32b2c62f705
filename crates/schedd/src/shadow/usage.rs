//! Copies a starter's reports into its job's ad. A worker may write only usage, and how the program ended.

use eyrie_classad::{Ad, AdBuilder, Attribute};
use eyrie_job::view::RUN_PREFIX;
use eyrie_job::{JobId, attr, is_identifier};
use eyrie_queue::{AttrRounding, JobAdEdit};

/// These only grow, so that a job keeps its peak over all its runs.
const MEMORY_PEAKS: [&str; 3] = [attr::IMAGE_SIZE, attr::RESIDENT_SET_SIZE, attr::PROPORTIONAL_SET_SIZE_KB];
/// These only grow within one run.
const DISK_PEAKS: [&str; 2] = [attr::DISK_USAGE, "ScratchDirFileCount"];
/// A worker may set these attributes, and those with one of the prefixes or suffixes below.
const COPIED_NAMES: [&str; 10] = [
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
const COPIED_PREFIXES: [&str; 6] = ["Block", "RecentBlock", "Assigned", "Chirp", "PreExit", "PostExit"];
const COPIED_SUFFIXES: [&str; 3] = ["Usage", "Provisioned", "_HostPort"];
/// The job's ad has these with `Starter` after their names.
const STARTER_STATISTICS: [&str; 5] =
    ["StatsLastUpdateTime", "StatsLifetime", "RecentStatsLifetime", "RecentWindowMax", "RecentStatsTickTime"];

/// A job's ad gets no new names from its worker once it has this many.
const MAX_ATTRIBUTES: usize = 1000;
const MAX_VALUE_BYTES: usize = 1024;
const MAX_FILE_LIST_BYTES: usize = 256 << 10;

/// Records the usage in one of the starter's reports.
pub(super) fn record_usage(report: &Ad, job: &mut JobAdEdit, rounding: &AttrRounding) {
    let old = job.old;
    let mut changes = Ad::builder();
    raise_peaks(report, old, &mut changes);
    for name in [attr::REMOTE_USER_CPU, attr::REMOTE_SYS_CPU] {
        let before = old.real(name).unwrap_or(0.0);
        if let Some(seconds) = report.real(name).filter(|seconds| *seconds > before && *seconds < 1e12) {
            changes.set(name, seconds);
            job.add_real(&format!("Cumulative{name}"), seconds - before);
        }
    }
    if let Some(seconds) = report.int("NewlyCommittedTime").filter(|seconds| (1..1 << 32).contains(seconds)) {
        job.add(attr::COMMITTED_TIME, seconds);
    }
    for name in STARTER_STATISTICS {
        if let Some(value) = report.int(name) {
            changes.set(&format!("{name}Starter"), value);
        }
    }
    if let Some(files) = report.string(attr::SPOOLED_OUTPUT_FILES).filter(|files| files.len() <= MAX_FILE_LIST_BYTES) {
        changes.set(attr::SPOOLED_OUTPUT_FILES, files.replace(char::is_control, " "));
    }
    let mut room = MAX_ATTRIBUTES.saturating_sub(old.iter().count());
    for attribute in report.iter().filter(may_copy) {
        let is_known = old.get(attribute.name()).is_some();
        if is_known || room > 0 {
            room -= usize::from(!is_known);
            changes.copy(attribute.name().as_str(), attribute);
        }
    }
    // As a number, `MemoryUsage` is a peak too. More often it is an expression of `ResidentSetSize`.
    if let Some(megabytes) = report.attribute(attr::MEMORY_USAGE).and_then(|usage| usage.text().parse::<i64>().ok()) {
        changes.set(attr::MEMORY_USAGE, megabytes.max(old.int(attr::MEMORY_USAGE).unwrap_or(0)));
    }
    let changes = changes.build();
    job.ad.merge(&changes).set(attr::LAST_JOB_LEASE_RENEWAL, job.now);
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
            if let Some(of_run) = of_run {
                changes.set(&of_run, size);
            }
            if old.attribute(&raw).is_some() {
                changes.set(&raw, size);
            }
        }
    }
}

/// Records how the program ended. `status` is as `wait` gives it, for what the report does not say.
pub(crate) fn record_exit(id: JobId, status: i64, report: &Ad, job: &mut JobAdEdit) {
    let signal = match status & 0x7f {
        0 => None,
        signal => Some(signal),
    };
    let is_by_signal = report.boolean(attr::EXIT_BY_SIGNAL).unwrap_or(signal.is_some());
    job.ad.set(attr::EXIT_BY_SIGNAL, is_by_signal);
    if is_by_signal {
        // HTCondor keeps an earlier run's code, by which `max_retries` would take this run for a success.
        job.clear_all(&[attr::EXIT_CODE])
            .ad
            .set(attr::EXIT_SIGNAL, report.int(attr::EXIT_SIGNAL).or(signal).unwrap_or(0));
    } else {
        job.ad.set(attr::EXIT_CODE, report.int(attr::EXIT_CODE).unwrap_or(status >> 8 & 0xff));
    }
    if let Some(reason) = report.string(attr::EXIT_REASON).filter(|reason| reason.len() <= MAX_VALUE_BYTES) {
        job.ad.set(attr::EXIT_REASON, reason.replace(char::is_control, " "));
    }
    // An earlier run's core dump is not this run's.
    let has_dumped = report.boolean(attr::JOB_CORE_DUMPED).or(job.old.boolean(attr::JOB_CORE_DUMPED).and(Some(false)));
    if let Some(has_dumped) = has_dumped {
        job.ad.set(attr::JOB_CORE_DUMPED, has_dumped);
    }
    if has_dumped == Some(true) {
        job.ad.set(attr::JOB_CORE_FILE_NAME, format!("{}/core.{id}", job.old.string(attr::IWD).unwrap_or_default()));
    }
}

/// Records how a program ended whose outputs then failed to arrive. HTCondor spells out more of its end in that case.
pub(super) fn record_exit_without_outputs(id: JobId, report: &Ad, job: &mut JobAdEdit) {
    job.ad.set(attr::JOB_CORE_DUMPED, false);
    if report.boolean(attr::EXIT_BY_SIGNAL) != Some(true) {
        job.ad.set(attr::EXIT_REASON, "Exited normally");
    }
    record_exit(id, 0, report, job);
}

fn may_copy(attribute: &Attribute) -> bool {
    let name = attribute.name().as_str();
    let text = attribute.text();
    let is_listed = COPIED_NAMES.contains(&name)
        || COPIED_PREFIXES.iter().any(|start| name.starts_with(start))
        || COPIED_SUFFIXES.iter().any(|end| name.ends_with(end));
    // These would pass for a request, for what `$$()` came to, or for the schedd's own notes.
    let is_reserved = [attr::DISK_USAGE, "Request", "MATCH_", "MachineAttr", "Eyrie"]
        .iter()
        .any(|start| name.get(..start.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(start)));
    let is_plain = text.len() <= MAX_VALUE_BYTES && !text.contains(char::is_control) && !text.contains("$$(");
    is_listed && !is_reserved && name.len() <= 256 && is_identifier(name) && is_plain
}

#[cfg(test)]
mod tests {
    use eyrie_config::{Config, ConfigSource};
    use eyrie_queue::QueueSettings;

    use super::*;
    use crate::queue::tests::ad;

    fn after(old: &Ad, report: &str) -> Ad {
        let rounding =
            QueueSettings::read(&Config::load(&ConfigSource::text(""), "SCHEDD", None).unwrap()).unwrap().rounding;
        let mut new = old.edit();
        record_usage(&ad(report), &mut JobAdEdit { old, ad: &mut new, cluster: &Ad::default(), now: 0 }, &rounding);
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
