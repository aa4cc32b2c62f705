//! How much of the machine a glidein has been given, by the batch job that it runs in or by its cgroup.

use std::fs;
use std::path::Path;

use eyrie_classad::Ad;

const CORES: [&str; 6] =
    ["SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NCPUS", "PBS_NUM_PPN", "LSB_DJOB_NUMPROC", "NSLOTS"];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Size {
    pub(super) cpus: Option<u64>,
    /// In MiB.
    pub(super) memory: Option<u64>,
    /// In KiB.
    pub(super) disk: Option<u64>,
    pub(super) seconds: Option<u64>,
}

impl Size {
    pub(super) fn of_this_process() -> Self {
        let slot =
            std::env::var_os("_CONDOR_MACHINE_AD").and_then(|path| fs::read_to_string(path).ok()).unwrap_or_default();
        let batch = Self::of_batch_job(|name| std::env::var(name).ok(), &slot, eyrie_daemon::now());
        // This heeds the affinity and a cgroup's quota.
        let cpus = batch.cpus.or(std::thread::available_parallelism().ok().map(|cores| cores.get() as u64));
        Self { cpus, memory: batch.memory.or_else(memory_of_cgroup), ..batch }
    }

    /// `slot` is the ad of the HTCondor slot that it runs in, if any.
    fn of_batch_job(variable: impl Fn(&str) -> Option<String>, slot: &str, now: i64) -> Self {
        let number = |name: &str| variable(name)?.trim().parse::<u64>().ok().filter(|number| *number > 0);
        let slot = Ad::from_lines(&Vec::from_iter(slot.lines().filter(|line| !line.trim().is_empty())), &[])
            .unwrap_or_default()
            .0;
        let own = |name| slot.int(name).and_then(|number| u64::try_from(number).ok()).filter(|number| *number > 0);
        let cpus = own("Cpus").or_else(|| CORES.into_iter().find_map(number));
        let by_core = || Some(number("SLURM_MEM_PER_CPU")?.saturating_mul(cpus?));
        let end = own("GLIDEIN_ToDie").or(number("SLURM_JOB_END_TIME"));
        Self {
            cpus,
            memory: own("Memory").or(number("SLURM_MEM_PER_NODE")).or_else(by_core),
            disk: own("Disk"),
            seconds: end.map(|end| end.saturating_sub(now as u64).clamp(1, u32::MAX.into())).or(number("PBS_WALLTIME")),
        }
    }
}

/// The least limit of its cgroup and those above, in either version, if that is less than the machine has.
fn memory_of_cgroup() -> Option<u64> {
    let (own, mut least) =
        (fs::read_to_string("/proc/self/cgroup").ok()?, nix::sys::sysinfo::sysinfo().ok()?.ram_total());
    for (controller, path) in own.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let file = if controller.is_empty() { "memory.max" } else { "memory.limit_in_bytes" };
        for path in Path::new(path).ancestors() {
            let limit = fs::read_to_string(Path::new("/sys/fs/cgroup").join(controller).join(path).join(file));
            least = limit.ok().and_then(|text| text.trim().parse().ok()).map_or(least, |limit: u64| limit.min(least));
        }
    }
    Some(least >> 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(variables: &str, slot: &str) -> Size {
        let variable =
            |name: &str| variables.split(' ').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()));
        Size::of_batch_job(variable, slot, 1000)
    }

    #[test]
    fn the_innermost_batch_system_gives_the_size() {
        let slurm = "SLURM_CPUS_ON_NODE=4 SLURM_MEM_PER_CPU=500 SLURM_MEM_PER_NODE=0 SLURM_JOB_END_TIME=4600";
        assert_eq!(size(slurm, ""), Size { cpus: Some(4), memory: Some(2000), disk: None, seconds: Some(3600) });
        let slot = "Cpus = 2\r\n\r\nMemory = 700\r\nDisk = 9\r\n";
        assert_eq!(size(slurm, slot), Size { cpus: Some(2), memory: Some(700), disk: Some(9), seconds: Some(3600) });
        assert_eq!(size("NSLOTS=many", "not an ad"), Size::default());
    }
}
