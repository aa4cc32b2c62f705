//! Measuring a job, and holding it to its slot's limits.

use std::sync::Arc;

use eyrie_exec::{Cgroup, JobProcess, ProcessFamily, ProcessUsage, ProgramExit};
use eyrie_host::{Instant, spawn_blocking};

use crate::order::{Cause, code};
use crate::scratch::{self, Size};
use crate::starter::JobSandbox;
use crate::{acting_as, host};

/// The subcodes of a hold for using too much.
const OVER_MEMORY: i64 = 102;
const OVER_DISK: i64 = 104;
/// With less than this many KiB free, a job that has more than its share of the disk is stopped.
const NEARLY_FULL: i64 = 64 << 10;
/// A slow measurement is followed by a pause this many times as long.
const REST: u32 = 50;

/// What has been measured so far.
pub(super) struct UsageMeter {
    /// The greatest of each figure. Its `resident` counts a shared page once.
    peak: ProcessUsage,
    disk: Size,
    next_walk: Instant,
    next_sharing: Instant,
    /// When the CPU time was last read.
    latest: Instant,
    /// How many it has used since the look before that.
    cores: Option<f64>,
    greedy_since: Option<Instant>,
}

/// One look at a job's processes.
struct Sample {
    usage: ProcessUsage,
    /// In KiB: the memory that counts against its limit, if the kernel does not see to that.
    own_memory: i64,
    next_sharing: Option<Instant>,
}

impl JobSandbox<'_> {
    /// Gives the limit that the job has gone over.
    pub(super) async fn measure(&self, process: &JobProcess, meter: &mut UsageMeter) -> Option<Cause> {
        let family = process.family()?;
        let cgroup = self.cgroup.clone();
        let limit = self.memory_limit().map(|megabytes| megabytes.saturating_mul(1024));
        // Shared pages are slow to sort out, and matter only for a new peak or for the limit.
        let threshold = if Instant::now() < meter.next_sharing { i64::MAX } else { meter.peak.resident };
        let sample = spawn_blocking(move || sample(family, cgroup, threshold, limit)).await.ok()?;
        let before = meter.latest;
        meter.note(sample.usage);
        meter.next_sharing = sample.next_sharing.unwrap_or(meter.next_sharing);
        let memory = match limit.is_some_and(|limit| sample.own_memory > limit) {
            true => Some(self.memory_overrun(&format!("has used {} MB", sample.own_memory / 1024))),
            false => self.out_of_memory(meter),
        };
        let disk = if Instant::now() < meter.next_walk { None } else { self.measure_disk(meter).await };
        self.publish(meter, sample.usage.processes);
        memory.or(disk).or(self.cpu_overrun(meter, before))
    }

    pub(super) async fn measure_at_exit(&self, ended: &ProgramExit, meter: &mut UsageMeter) -> Option<Cause> {
        let resident = self.cgroup.as_deref().and_then(|cgroup| peak_of_cgroup(cgroup, &ended.usage)).unwrap_or(0);
        let cores =
            meter.cores.unwrap_or((ended.usage.user + ended.usage.system) / ended.duration.as_secs_f64().max(1.0));
        meter.note(ProcessUsage { resident, image: resident, ..ended.usage });
        meter.cores = Some(cores);
        let overrun = self.out_of_memory(meter).or(self.measure_disk(meter).await);
        self.publish(meter, 0);
        overrun
    }

    /// In MiB.
    fn memory_limit(&self) -> Option<i64> {
        self.run.settings.jobs.program.memory_limit(&self.run.resources, &self.run.slot, self.job)
    }

    /// The kernel kills a job between two looks, and it had all of its limit then.
    fn out_of_memory(&self, meter: &mut UsageMeter) -> Option<Cause> {
        if !self.cgroup.as_ref().filter(|cgroup| cgroup.has_run_out())?.has_reached_limit() {
            let used = meter.peak.resident / 1024;
            return Some(match used > self.run.resources.memory() {
                true => self.memory_overrun(&format!("has used {used} MB")),
                false => Cause::new(
                    code::STARTER_ERROR,
                    "The worker has run out of memory, though the job kept within its slot",
                ),
            });
        }
        meter.peak.resident = meter.peak.resident.max(self.memory_limit().unwrap_or(0).saturating_mul(1024));
        meter.peak.image = meter.peak.image.max(meter.peak.resident);
        Some(self.memory_overrun("has run out of memory"))
    }

    fn memory_overrun(&self, what: &str) -> Cause {
        let limit = self.memory_limit().unwrap_or(self.run.resources.memory());
        let text = format!("The job {what}, and its slot has {limit} MB of memory; raise request_memory");
        Cause::new(code::OVERRUN, text).with(OVER_MEMORY)
    }

    /// `before` is when the interval of the latest look began.
    fn cpu_overrun(&self, meter: &mut UsageMeter, before: Instant) -> Option<Cause> {
        let settings = &self.run.settings.jobs.program;
        let own = self.run.resources.cpus();
        let cores = meter.cores?;
        let is_greedy =
            !self.cgroup.as_ref().is_some_and(|it| it.has_cpu()) && cores > own as f64 * settings.cpu_factor;
        meter.greedy_since = is_greedy.then(|| meter.greedy_since.unwrap_or(before));
        let text = format!("The job keeps using {cores:.1} cores, and its slot has {own}; raise request_cpus");
        (meter.greedy_since?.elapsed() >= settings.cpu_overrun?).then(|| Cause::new(code::OVERRUN, text))
    }

    async fn measure_disk(&self, meter: &mut UsageMeter) -> Option<Cause> {
        let folder = self.folder.clone();
        let began = Instant::now();
        let walk = move || Ok((scratch::measure(&folder), host::free_disk(&folder)));
        let (size, free) = acting_as(&self.account, walk).await.ok()?;
        meter.next_walk = began + began.elapsed() * REST;
        meter.disk = Size { kibibytes: size.kibibytes.max(meter.disk.kibibytes), ..size };
        let used = size.kibibytes;
        let own = self.run.resources.disk();
        let text = format!("The job has used {used} KiB of disk, and its slot has {own}; raise request_disk");
        (used > own && (free < NEARLY_FULL && self.has_filled_disk(used) || self.run.settings.jobs.limits_disk))
            .then(|| Cause::new(code::OVERRUN, text).with(OVER_DISK))
    }

    fn publish(&self, meter: &UsageMeter, processes: i64) {
        let UsageMeter { peak, disk, cores, .. } = meter;
        self.run.usage.send_modify(|old| {
            let mut ad = old.edit();
            ad.set("RemoteUserCpu", peak.user).set("RemoteSysCpu", peak.system).set("NumPids", processes);
            ad.set("CpusUsage", cores.unwrap_or(0.0));
            ad.set("ImageSize", peak.image).set("ResidentSetSize", peak.resident);
            ad.set_expr("MemoryUsage", &self.run.settings.jobs.program.memory_metric);
            ad.set("BlockReadKbytes", (peak.bytes_read / 1024) as i64);
            ad.set("BlockWriteKbytes", (peak.bytes_written / 1024) as i64);
            *old = ad.set("DiskUsage", disk.kibibytes).set("ScratchDirFileCount", disk.files).build();
        });
    }
}

/// It blocks. Below `threshold` and `limit`, both in KiB, the memory of several processes is left unknown, as zero.
fn sample(family: ProcessFamily, cgroup: Option<Arc<Cgroup>>, threshold: i64, limit: Option<i64>) -> Sample {
    let usage = family.usage();
    let with = |resident| Sample { usage: ProcessUsage { resident, ..usage }, own_memory: 0, next_sharing: None };
    if let Some(resident) = cgroup.and_then(|cgroup| peak_of_cgroup(&cgroup, &usage)) {
        return with(resident);
    }
    if limit.is_none_or(|limit| usage.resident <= limit) {
        if usage.processes <= 1 {
            return with(usage.resident);
        }
        if usage.resident <= threshold {
            return with(0);
        }
    }
    let began = Instant::now();
    let memory = family.memory();
    Sample { own_memory: memory.own, next_sharing: Some(began + began.elapsed() * REST), ..with(memory.resident) }
}

fn peak_of_cgroup(cgroup: &Cgroup, usage: &ProcessUsage) -> Option<i64> {
    Some(cgroup.memory()?.own_peak(usage.bytes_read.saturating_add(usage.bytes_written)))
}

impl UsageMeter {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            peak: ProcessUsage::default(),
            disk: Size::default(),
            next_walk: now,
            next_sharing: now,
            latest: now,
            cores: None,
            greedy_since: None,
        }
    }

    pub(super) fn peak(&self) -> &ProcessUsage {
        &self.peak
    }

    fn note(&mut self, usage: ProcessUsage) {
        let peak = &mut self.peak;
        let seconds_before = peak.user + peak.system;
        peak.user = peak.user.max(usage.user);
        peak.system = peak.system.max(usage.system);
        peak.image = peak.image.max(usage.image);
        peak.resident = peak.resident.max(usage.resident);
        peak.bytes_read = peak.bytes_read.max(usage.bytes_read);
        peak.bytes_written = peak.bytes_written.max(usage.bytes_written);
        peak.traps_stop_signals |= usage.traps_stop_signals;
        let interval = std::mem::replace(&mut self.latest, Instant::now()).elapsed();
        self.cores = Some((peak.user + peak.system - seconds_before) / interval.as_secs_f64().max(0.001));
    }
}
