//! Measuring a job's CPU time, memory and disk, for its slot and its shadow. `limits` acts on the figures.

use std::path::Path;

use eyrie_exec::scratch::{self, FolderSize};
use eyrie_exec::{Cgroup, OomKill, ProcessFamily, ProcessUsage, ProgramExit, free_disk_kib};
use eyrie_host::{Instant, spawn_blocking};
use eyrie_job::attr;

use super::sandbox::JobSandbox;

/// A slow kind of measurement is not repeated until this many times its own duration has passed.
const SLOW_MEASUREMENT_PAUSE_FACTOR: u32 = 50;

/// What has been measured of one job so far.
pub(super) struct UsageMeter {
    /// The greatest of each figure. Its `resident` counts a shared page once.
    pub(super) peak: ProcessUsage,
    /// The most space that the scratch folder has taken, and the latest count of its files.
    disk: FolderSize,
    /// When the CPU time was last read.
    pub(super) measured_at: Instant,
    /// How many cores the job used between the last two measurements.
    pub(super) cores: Option<f64>,
    /// Since when the job has used more cores than it may.
    pub(super) over_cpus_since: Option<Instant>,
    next_disk_walk: Instant,
    next_shared_pages_count: Instant,
}

/// What one measurement has found, besides what the meter keeps.
#[derive(Default)]
pub(super) struct UsageReading {
    /// The memory that counts against the job's limit. It is zero where the kernel enforces that, or the job is far below.
    pub(super) own_memory_kib: i64,
    pub(super) oom_kill: Option<OomKill>,
    /// `None` if the scratch folder was not measured this time.
    pub(super) disk: Option<DiskReading>,
    processes: i64,
}

#[derive(Clone, Copy)]
pub(super) struct DiskReading {
    pub(super) used: FolderSize,
    pub(super) free_kib: i64,
}

/// One reading of a job's processes.
struct ProcessSample {
    usage: ProcessUsage,
    own_memory_kib: i64,
    /// When shared pages may next be counted, if they were counted for this sample.
    next_shared_pages_count: Option<Instant>,
}

impl UsageMeter {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            peak: ProcessUsage::default(),
            disk: FolderSize::default(),
            measured_at: now,
            cores: None,
            over_cpus_since: None,
            next_disk_walk: now,
            next_shared_pages_count: now,
        }
    }

    pub(super) async fn measure_running(
        &mut self,
        sandbox: &JobSandbox<'_>,
        family: ProcessFamily,
        memory_limit_kib: Option<i64>,
    ) -> Option<UsageReading> {
        let cgroup = sandbox.cgroup.clone();
        // Shared pages are slow to count, and matter only for a new peak or for the limit.
        let threshold_kib = if Instant::now() < self.next_shared_pages_count { i64::MAX } else { self.peak.resident };
        let read = move || {
            let sample = sample_processes(&family, cgroup.as_deref(), threshold_kib, memory_limit_kib);
            (sample, cgroup.and_then(|cgroup| cgroup.oom_kill()))
        };
        let (sample, oom_kill) = spawn_blocking(read).await.ok()?;
        self.note_usage(sample.usage);
        if let Some(next) = sample.next_shared_pages_count {
            self.next_shared_pages_count = next;
        }

        let mut disk = None;
        let began = Instant::now();
        if began >= self.next_disk_walk {
            let folder = sandbox.scratch.to_owned();
            disk = sandbox.as_job_user(move || Ok(read_disk(&folder))).await.ok();
            self.next_disk_walk = began + began.elapsed() * SLOW_MEASUREMENT_PAUSE_FACTOR;
            self.note_disk(disk);
        }
        Some(UsageReading { own_memory_kib: sample.own_memory_kib, oom_kill, disk, processes: sample.usage.processes })
    }

    pub(super) async fn measure_at_exit(&mut self, sandbox: &JobSandbox<'_>, exit: &ProgramExit) -> UsageReading {
        let cgroup = sandbox.cgroup.clone();
        let account = sandbox.user.account.clone();
        let folder = sandbox.scratch.to_owned();
        let usage = exit.usage;
        let read = move || {
            let resident = cgroup.as_ref().and_then(|cgroup| cgroup.memory_peak_kib(&usage)).unwrap_or(0);
            let oom_kill = cgroup.and_then(|cgroup| cgroup.oom_kill());
            let disk = account.with_rights(|| read_disk(&folder)).ok();
            (resident, UsageReading { oom_kill, disk, ..UsageReading::default() })
        };
        let (resident, reading) = spawn_blocking(read).await.unwrap_or_default();
        // The last interval is too short to say much, so a job that was never measured gets its average.
        let cores = self.cores.unwrap_or((usage.user + usage.system) / exit.duration.as_secs_f64().max(1.0));
        self.note_usage(ProcessUsage { resident, image: resident, ..usage });
        self.cores = Some(cores);
        self.note_disk(reading.disk);
        reading
    }

    pub(super) fn raise_memory_peak(&mut self, kibibytes: i64) {
        self.peak.resident = self.peak.resident.max(kibibytes);
        self.peak.image = self.peak.image.max(self.peak.resident);
    }

    /// Puts the figures in the job's usage ad.
    pub(super) fn publish(&self, sandbox: &JobSandbox<'_>, reading: &UsageReading) {
        let Self { peak, disk, cores, .. } = self;
        sandbox.starter.update_usage(|ad| {
            ad.set(attr::REMOTE_USER_CPU, peak.user).set("RemoteSysCpu", peak.system);
            ad.set("NumPids", reading.processes).set("CpusUsage", cores.unwrap_or(0.0));
            ad.set(attr::IMAGE_SIZE, peak.image).set("ResidentSetSize", peak.resident);
            ad.set_expr("MemoryUsage", &sandbox.starter.program_settings().memory_usage_metric);
            ad.set("BlockReadKbytes", (peak.bytes_read / 1024) as i64);
            ad.set("BlockWriteKbytes", (peak.bytes_written / 1024) as i64);
            ad.set(attr::DISK_USAGE, disk.kibibytes).set("ScratchDirFileCount", disk.files);
        });
    }

    fn note_usage(&mut self, usage: ProcessUsage) {
        let peak = &mut self.peak;
        let cpu_seconds_before = peak.user + peak.system;
        peak.user = peak.user.max(usage.user);
        peak.system = peak.system.max(usage.system);
        peak.image = peak.image.max(usage.image);
        peak.resident = peak.resident.max(usage.resident);
        peak.bytes_read = peak.bytes_read.max(usage.bytes_read);
        peak.bytes_written = peak.bytes_written.max(usage.bytes_written);
        peak.traps_stop_signals |= usage.traps_stop_signals;
        let interval = std::mem::replace(&mut self.measured_at, Instant::now()).elapsed();
        self.cores = Some((peak.user + peak.system - cpu_seconds_before) / interval.as_secs_f64().max(0.001));
    }

    fn note_disk(&mut self, reading: Option<DiskReading>) {
        if let Some(DiskReading { used, .. }) = reading {
            self.disk = FolderSize { kibibytes: used.kibibytes.max(self.disk.kibibytes), files: used.files };
        }
    }
}

/// Reads a job's processes, and blocks meanwhile.
///
/// The sum of several processes' memory counts shared pages again for each. While that sum is within both the threshold and
/// the limit, the true figure cannot matter, and is left as zero.
fn sample_processes(
    family: &ProcessFamily,
    cgroup: Option<&Cgroup>,
    threshold_kib: i64,
    limit_kib: Option<i64>,
) -> ProcessSample {
    let usage = family.usage();
    let with_resident = |resident| ProcessSample {
        usage: ProcessUsage { resident, ..usage },
        own_memory_kib: 0,
        next_shared_pages_count: None,
    };
    if let Some(resident) = cgroup.and_then(|cgroup| cgroup.memory_peak_kib(&usage)) {
        return with_resident(resident);
    }
    if limit_kib.is_none_or(|limit| usage.resident <= limit) {
        if usage.processes <= 1 {
            return with_resident(usage.resident);
        }
        if usage.resident <= threshold_kib {
            return with_resident(0);
        }
    }
    let began = Instant::now();
    let memory = family.memory();
    let next_shared_pages_count = Some(began + began.elapsed() * SLOW_MEASUREMENT_PAUSE_FACTOR);
    ProcessSample { own_memory_kib: memory.own, next_shared_pages_count, ..with_resident(memory.resident) }
}

fn read_disk(folder: &Path) -> DiskReading {
    DiskReading { used: scratch::measure(folder), free_kib: free_disk_kib(folder) }
}
