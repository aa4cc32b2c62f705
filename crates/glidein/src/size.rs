//! How much of the machine a glidein has been given, by the batch job that it runs in or by its cgroup.

use std::fs;
use std::path::Path;

use eyrie_classad::Ad;
use nix::unistd::{SysconfVar, gethostname, sysconf};

/// What the glidein may use. What is `None` is left to the startd's own defaults.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct GlideinSize {
    pub(crate) cpus: Option<u64>,
    /// In MiB.
    pub(crate) memory: Option<u64>,
    /// In KiB.
    pub(crate) disk: Option<u64>,
    /// How long it may still run.
    pub(crate) seconds: Option<u64>,
}

/// What a glidein can learn of where it runs.
struct BatchEnvironment<'a> {
    variable: &'a dyn Fn(&str) -> Option<String>,
    read_file: &'a dyn Fn(&str) -> Option<String>,
    host: String,
    /// The whole machine's cores and MiB.
    cores: u64,
    memory: u64,
    /// What its affinity and its cgroups leave it of those.
    allowed_cores: u64,
    allowed_memory: u64,
    now: i64,
}

impl GlideinSize {
    pub(crate) fn of_this_process() -> Self {
        let allowed_cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
        let memory = nix::sys::sysinfo::sysinfo().map_or(0, |machine| machine.ram_total());
        let environment = BatchEnvironment {
            variable: &|name| std::env::var(name).ok(),
            read_file: &|path| fs::read_to_string(path).ok(),
            host: gethostname().unwrap_or_default().to_string_lossy().into(),
            cores: sysconf(SysconfVar::_NPROCESSORS_ONLN)
                .ok()
                .flatten()
                .map_or(allowed_cores, |cores| cores.max(1) as u64),
            memory: memory >> 20,
            allowed_cores,
            allowed_memory: memory_of_cgroup().unwrap_or(memory).min(memory) >> 20,
            now: eyrie_host::now(),
        };
        environment.size()
    }
}

impl BatchEnvironment<'_> {
    fn size(&self) -> GlideinSize {
        let slot = self.file_named_by("_CONDOR_MACHINE_AD").unwrap_or_default();
        let lines = Vec::from_iter(slot.lines().filter(|line| !line.trim().is_empty()));
        let (slot, _) = Ad::from_lines(&lines, &[]).unwrap_or_default();
        let of_slot = |name| slot.int(name).and_then(|number| u64::try_from(number).ok()).filter(|number| *number > 0);
        let tasks = self.slurm_tasks().unwrap_or(1);
        let cpus = of_slot("Cpus").or_else(|| self.batch_cores(tasks));
        let of_slurm = || {
            let by_core = || Some(self.number("SLURM_MEM_PER_CPU")?.saturating_mul(cpus?));
            self.number("SLURM_MEM_PER_NODE").map(|all| all / tasks).or_else(by_core)
        };
        // A batch job with no limit of its own shares the machine's memory as it shares the cores.
        let share = match cpus.filter(|_| self.allowed_memory >= self.memory) {
            Some(cpus) => self.memory * cpus.min(self.cores) / self.cores,
            None => self.allowed_memory / tasks,
        };
        let end = of_slot("GLIDEIN_ToDie").or(self.number("SLURM_JOB_END_TIME"));
        let left = end.map(|end| end.saturating_sub(self.now as u64).clamp(1, u32::MAX.into()));
        GlideinSize {
            cpus: cpus.or(Some(self.allowed_cores)),
            memory: of_slot("Memory").or_else(of_slurm).or(Some(share)).filter(|memory| *memory > 0),
            disk: of_slot("Disk"),
            seconds: left.or(self.number("PBS_WALLTIME")),
        }
    }

    /// The batch job's cores on this host. `LSB_DJOB_NUMPROC` and `NSLOTS` count all hosts of the job, so the lists of hosts come first.
    fn batch_cores(&self, tasks: u64) -> Option<u64> {
        let of_slurm = || Some((self.number("SLURM_CPUS_ON_NODE")? / tasks).max(1));
        let of_lsf = || {
            let list = (self.variable)("LSB_MCPU_HOSTS")?;
            self.own_cores(Vec::from_iter(list.split_whitespace()).chunks(2).map(<[_]>::to_vec))
        };
        let of_grid_engine =
            || self.own_cores(self.file_named_by("PE_HOSTFILE")?.lines().map(|line| line.split_whitespace().collect()));
        let of_all_hosts = || {
            let each = self.number("LSB_DJOB_NUMPROC").or(self.number("NSLOTS"))? / self.number("NHOSTS").unwrap_or(1);
            Some(each.clamp(1, self.allowed_cores))
        };
        self.number("SLURM_CPUS_PER_TASK")
            .or_else(of_slurm)
            .or_else(|| self.number("NCPUS").or(self.number("PBS_NUM_PPN")))
            .or_else(of_lsf)
            .or_else(of_grid_engine)
            .or_else(of_all_hosts)
    }

    /// Each entry is a host and its cores. If this host goes by another name there, it is the first, where a job starts.
    fn own_cores<'a>(&self, entries: impl Iterator<Item = Vec<&'a str>>) -> Option<u64> {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
        let entries = Vec::from_iter(
            entries.filter_map(|words| Some((short(words.first()?), words.get(1)?.parse::<u32>().ok()?))),
        );
        let (own, _) = entries.iter().find(|(host, _)| *host == short(&self.host)).or(entries.first())?;
        Some(entries.iter().filter(|(host, _)| host == own).map(|(_, cores)| u64::from(*cores)).sum())
            .filter(|sum| *sum > 0)
    }

    /// How many copies `srun` has started on this node. In a batch script itself `SLURM_GTIDS` names one.
    fn slurm_tasks(&self) -> Option<u64> {
        let node = self.number("SLURM_NODEID").unwrap_or(0);
        let listed = |name| tasks_of_node(&(self.variable)(name)?, node);
        listed("SLURM_STEP_TASKS_PER_NODE")
            .or_else(|| Some((self.variable)("SLURM_GTIDS")?.split(',').count() as u64))
            .or_else(|| listed("SLURM_TASKS_PER_NODE"))
            .or_else(|| self.number("SLURM_NTASKS_PER_NODE"))
    }

    fn number(&self, name: &str) -> Option<u64> {
        (self.variable)(name)?.trim().parse().ok().filter(|number| *number > 0)
    }

    fn file_named_by(&self, variable: &str) -> Option<String> {
        (self.read_file)(&(self.variable)(variable)?)
    }
}

/// The list is like `2(x3),1`: three nodes with two tasks, and one with one.
fn tasks_of_node(list: &str, mut node: u64) -> Option<u64> {
    for entry in list.trim().split(',') {
        let (tasks, nodes) = entry.strip_suffix(')').and_then(|entry| entry.split_once("(x")).unwrap_or((entry, "1"));
        match node.checked_sub(nodes.parse().ok()?) {
            Some(further) => node = further,
            None => return tasks.parse().ok().filter(|tasks| *tasks > 0),
        }
    }
    None
}

/// The lowest memory limit, in bytes, of this process's cgroup and those above it, in either version of cgroups.
fn memory_of_cgroup() -> Option<u64> {
    let own = fs::read_to_string("/proc/self/cgroup").ok()?;
    let mut limits = Vec::new();
    for (controller, path) in own.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let file = if controller.is_empty() { "memory.max" } else { "memory.limit_in_bytes" };
        for path in Path::new(path).ancestors() {
            let limit = fs::read_to_string(Path::new("/sys/fs/cgroup").join(controller).join(path).join(file));
            limits.extend(limit.ok().and_then(|text| text.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On a machine of 16 cores and 16,000 MiB. Every file holds `file`.
    fn size(variables: &str, file: &str, allowed_memory: u64) -> GlideinSize {
        let environment = BatchEnvironment {
            variable: &|name| {
                variables.split(';').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
            },
            read_file: &|_| Some(file.into()),
            host: "b.example".into(),
            cores: 16,
            memory: 16_000,
            allowed_cores: 16,
            allowed_memory,
            now: 1000,
        };
        environment.size()
    }

    #[test]
    fn the_innermost_batch_system_gives_the_size() {
        let slurm = "SLURM_CPUS_ON_NODE=4;SLURM_MEM_PER_CPU=500;SLURM_MEM_PER_NODE=0;SLURM_JOB_END_TIME=4600;_CONDOR_MACHINE_AD=f";
        let expected = GlideinSize { cpus: Some(4), memory: Some(2000), disk: None, seconds: Some(3600) };
        assert_eq!(size(slurm, "not an ad", 16_000), expected);
        let slot = "Cpus = 2\r\n\r\nMemory = 700\r\nDisk = 9\r\n";
        assert_eq!(
            size(slurm, slot, 16_000),
            GlideinSize { cpus: Some(2), memory: Some(700), disk: Some(9), ..expected }
        );
    }

    #[test]
    fn a_glidein_takes_only_its_part_of_this_host() {
        let hosts = "a.example 9 all.q@a <NULL>\nb 2 all.q@b <NULL>\nb 1 long.q@b <NULL>\n";
        for (variables, allowed_memory, cpus, memory) in [
            ("NSLOTS=many", 16_000, 16, 16_000),
            ("NSLOTS=12;PE_HOSTFILE=f", 16_000, 3, 3000),
            ("NSLOTS=12;NHOSTS=3", 16_000, 4, 4000),
            ("NSLOTS=4", 9000, 4, 9000),
            ("LSB_DJOB_NUMPROC=64", 16_000, 16, 16_000),
            ("LSB_DJOB_NUMPROC=10;LSB_MCPU_HOSTS=a 8 b 2", 16_000, 2, 2000),
            ("LSB_DJOB_NUMPROC=10;LSB_MCPU_HOSTS=x 6 y 4", 16_000, 6, 6000),
            (
                "SLURM_CPUS_ON_NODE=8;SLURM_MEM_PER_NODE=800;SLURM_STEP_TASKS_PER_NODE=2(x3),4;SLURM_NODEID=3",
                16_000,
                2,
                200,
            ),
            ("SLURM_CPUS_ON_NODE=8;SLURM_CPUS_PER_TASK=4;SLURM_GTIDS=0,1", 6000, 4, 3000),
            ("SLURM_CPUS_ON_NODE=8;SLURM_TASKS_PER_NODE=8;SLURM_GTIDS=0", 16_000, 8, 8000),
        ] {
            let size = size(variables, hosts, allowed_memory);
            assert_eq!((size.cpus, size.memory), (Some(cpus), Some(memory)), "{variables}");
        }
    }
}
