//! Holding a job that uses more memory, disk or CPU than its slot has.
//!
//! Each of these is a hold with the code `JobOutOfResources` (34). With a cgroup the kernel enforces the memory limit, and
//! the starter only finds out that it has. Without one, the starter compares its own measurements with the limit.

use eyrie_exec::{JobProcess, OomKill, ProgramExit};
use eyrie_host::Instant;
use eyrie_job::{HoldCode, StopReason};

use super::sandbox::JobSandbox;
use super::usage_meter::{DiskReading, UsageMeter, UsageReading};

/// With less than this many KiB free, a job that has more than its share of the disk is stopped.
const NEARLY_FULL_KIB: i64 = 64 << 10;
/// A job that has used this many KiB counts as large on a disk of any size.
const LARGE_JOB_KIB: i64 = 1 << 20;

/// Measures a running job, and returns the reason to kill it if it has gone over a limit.
pub(super) async fn check_running(
    sandbox: &JobSandbox<'_>,
    process: &JobProcess,
    meter: &mut UsageMeter,
) -> Option<StopReason> {
    let interval_start = meter.measured_at;
    let limit_kib = memory_limit_mib(sandbox).map(|limit| limit.saturating_mul(1024));
    let reading = meter.measure_running(sandbox, process.family()?, limit_kib).await?;
    let memory = if limit_kib.is_some_and(|limit| reading.own_memory_kib > limit) {
        Some(hold_for_memory(sandbox, &format!("has used {} MB", reading.own_memory_kib / 1024)))
    } else {
        check_oom_kill(sandbox, &reading, meter)
    };
    meter.publish(sandbox, &reading);
    memory.or(check_disk(sandbox, &reading)).or(check_cpus(sandbox, meter, interval_start))
}

/// Measures a job whose program has ended, and returns the limit that it went over.
pub(super) async fn check_at_exit(
    sandbox: &JobSandbox<'_>,
    exit: &ProgramExit,
    meter: &mut UsageMeter,
) -> Option<StopReason> {
    let reading = meter.measure_at_exit(sandbox, exit).await;
    let overrun = check_oom_kill(sandbox, &reading, meter).or(check_disk(sandbox, &reading));
    meter.publish(sandbox, &reading);
    overrun
}

/// The hold of a job that has used more memory than `request_memory` gave it.
fn hold_for_memory(sandbox: &JobSandbox<'_>, what_it_did: &str) -> StopReason {
    let limit = memory_limit_mib(sandbox).unwrap_or(sandbox.starter.resources.memory_mib());
    let message = format!("The job {what_it_did}, and its slot has {limit} MB of memory; raise request_memory");
    StopReason::new(HoldCode::JOB_OUT_OF_RESOURCES, message).with_subcode(HoldCode::OUT_OF_MEMORY_SUBCODE)
}

pub(super) fn hold_for_disk(message: String) -> StopReason {
    StopReason::new(HoldCode::JOB_OUT_OF_RESOURCES, message).with_subcode(HoldCode::OUT_OF_DISK_SUBCODE)
}

/// The hold of a job that has used more disk than `request_disk` gave it.
pub(super) fn hold_for_disk_usage(sandbox: &JobSandbox<'_>, used_kib: i64) -> StopReason {
    let slot_kib = sandbox.starter.resources.disk_kib();
    hold_for_disk(format!("The job has used {used_kib} KiB of disk, and its slot has {slot_kib}; raise request_disk"))
}

/// Whether a job that has used so much is the reason, if the disk is full.
pub(super) fn has_filled_disk(sandbox: &JobSandbox<'_>, used_kib: i64) -> bool {
    let starter = sandbox.starter;
    let share = DiskShare {
        slot_kib: starter.resources.disk_kib(),
        all_slots_kib: starter.slot_ad.int("TotalDisk").unwrap_or(0),
        file_system_kib: starter.services.scratch_disk.size_kib(),
    };
    share.is_filled_by(used_kib)
}

fn memory_limit_mib(sandbox: &JobSandbox<'_>) -> Option<i64> {
    let starter = sandbox.starter;
    starter.program_settings().memory_limit_mib(&starter.resources, &starter.slot_ad, sandbox.job)
}

/// Decides who is to blame if the kernel has killed one of the job's processes for want of memory.
fn check_oom_kill(sandbox: &JobSandbox<'_>, reading: &UsageReading, meter: &mut UsageMeter) -> Option<StopReason> {
    let used_mib = meter.peak.resident / 1024;
    Some(match reading.oom_kill? {
        OomKill::AtOwnLimit => {
            // The kernel kills a job between two measurements, and the job had all of its limit then.
            meter.raise_memory_peak(memory_limit_mib(sandbox).unwrap_or(0).saturating_mul(1024));
            hold_for_memory(sandbox, "has run out of memory")
        }
        OomKill::BelowOwnLimit if used_mib > sandbox.starter.resources.memory_mib() => {
            hold_for_memory(sandbox, &format!("has used {used_mib} MB"))
        }
        OomKill::BelowOwnLimit => {
            let message = "The worker has run out of memory, though the job kept within its slot";
            StopReason::new(HoldCode::STARTER_ERROR, message)
        }
    })
}

fn check_disk(sandbox: &JobSandbox<'_>, reading: &UsageReading) -> Option<StopReason> {
    let DiskReading { used, free_kib } = reading.disk?;
    let is_over = used.kibibytes > sandbox.starter.resources.disk_kib();
    let is_enforced = || {
        sandbox.starter.settings.starter.enforces_disk_limits
            || free_kib < NEARLY_FULL_KIB && has_filled_disk(sandbox, used.kibibytes)
    };
    (is_over && is_enforced()).then(|| hold_for_disk_usage(sandbox, used.kibibytes))
}

/// `interval_start` is when the time began over which the job's cores were last measured.
fn check_cpus(sandbox: &JobSandbox<'_>, meter: &mut UsageMeter, interval_start: Instant) -> Option<StopReason> {
    let settings = sandbox.starter.program_settings();
    let slot_cpus = sandbox.starter.resources.cpus();
    let cores = meter.cores?;
    let is_limited_by_kernel = sandbox.cgroup.as_ref().is_some_and(|cgroup| cgroup.has_cpu());
    if is_limited_by_kernel || cores <= slot_cpus as f64 * settings.cpu_overrun_factor {
        meter.over_cpus_since = None;
        return None;
    }
    if meter.over_cpus_since.get_or_insert(interval_start).elapsed() < settings.cpu_overrun_time? {
        return None;
    }
    let message = format!("The job keeps using {cores:.1} cores, and its slot has {slot_cpus}; raise request_cpus");
    Some(StopReason::new(HoldCode::JOB_OUT_OF_RESOURCES, message))
}

/// How much of the disk a job was given.
struct DiskShare {
    slot_kib: i64,
    /// What all slots had together when the job began.
    all_slots_kib: i64,
    file_system_kib: i64,
}

impl DiskShare {
    fn is_filled_by(&self, used_kib: i64) -> bool {
        // Most jobs ask for no more than their inputs, so a small excess says nothing of who filled the disk.
        let large = LARGE_JOB_KIB.min(self.file_system_kib / 10);
        let is_far_over = used_kib - self.slot_kib > large.max(self.all_slots_kib / 10);
        // A slot may have the whole disk, and its job then fills that before it quite reaches its share.
        is_far_over || used_kib > large.max(self.all_slots_kib - self.all_slots_kib / 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_blamed_only_if_it_took_a_real_part_of_the_disk() {
        for (used_kib, slot_kib, all_slots_kib, is_blamed) in [
            (50, 1, 1000, false),
            (250, 100, 1000, true),
            (500, 1000, 1000, false),
            (950, 1000, 1000, true),
            // Others had left next to nothing before the job began.
            (30, 1, 30, false),
            (30, 30, 30, false),
        ] {
            let share = DiskShare { slot_kib, all_slots_kib, file_system_kib: 1000 };
            assert_eq!(share.is_filled_by(used_kib), is_blamed, "{used_kib} of {slot_kib}");
        }
    }
}
