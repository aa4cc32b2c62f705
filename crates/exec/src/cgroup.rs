//! A cgroup for each job, always within the daemon's own, so that no job escapes the limits that the daemon was given.

use std::path::{Path, PathBuf};
use std::{fs, io};

use eyrie_os_user::as_root;
use tracing::info;

use crate::usage::{ProcessUsage, number_after};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// In version 2 a cgroup cannot have both processes and limited children, so the daemon's own move to this child.
const DAEMONS_CGROUP: &str = "eyrie-daemons";
/// How often that move is tried, since processes may be born while the others are moved.
const MOVE_ATTEMPTS: usize = 10;

/// The cgroup that `BASE_CGROUP` names, which holds those of the jobs.
#[derive(Clone)]
pub struct CgroupParent(CgroupFolders);

/// One job's cgroup. Dropping it removes it, which works only once it has no processes. Its methods block.
pub struct Cgroup(CgroupFolders);

pub struct CgroupLimits {
    pub cpus: i64,
    pub memory_bytes: Option<i64>,
    pub allows_swap: bool,
}

/// Why the kernel has killed one of a cgroup's processes for want of memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OomKill {
    AtOwnLimit,
    /// What has run out is the machine, or a cgroup above.
    BelowOwnLimit,
}

/// What a cgroup says of its memory, in KiB.
struct CgroupMemory {
    /// What the job has now, without the caches of files and of the kernel.
    own: i64,
    /// The most that the job has had at once, with those caches.
    peak: i64,
    file_cache: i64,
    kernel: i64,
}

/// A cgroup's folders: one in version 2, and one for each controller in version 1.
///
/// The memory controller is needed. The cpu controller is used where there is one.
#[derive(Clone)]
enum CgroupFolders {
    Unified { folder: PathBuf, has_cpu: bool },
    Split { memory: PathBuf, cpu: Option<PathBuf> },
}

impl CgroupParent {
    /// Makes the cgroup within the daemon's own. If the daemon may not, this says so in the log and returns `None`.
    pub fn find(name: &str) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let found = as_root(|| Self::make(CGROUP_ROOT.as_ref(), &own, name)).flatten();
        if found.as_ref().is_ok_and(|parent| !parent.0.has_cpu()) {
            info!("jobs' cgroups have no cpu controller, so their use of cores is measured instead");
        }
        found
            .inspect_err(|why| info!("jobs get no cgroups ({why}), so they are measured and held at their limits"))
            .ok()
    }

    /// `own` is the text of `/proc/self/cgroup`.
    fn make(root: &Path, own: &str, name: &str) -> io::Result<Self> {
        let within = |controller: &str| {
            let mut lines = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            let (_, path) = lines.find(|(names, _)| names.split(',').any(|name| name == controller))?;
            Some(root.join(controller).join(path.strip_suffix(DAEMONS_CGROUP).unwrap_or(path)))
        };
        let no_memory = || io::Error::other("the startd's own cgroup has no memory controller");
        if !root.join("cgroup.controllers").exists() {
            let memory = usable_child(&within("memory").ok_or_else(no_memory)?, name)?;
            let cpu = within("cpu").and_then(|own| usable_child(&own, name).ok());
            return Ok(Self(CgroupFolders::Split { memory, cpu }));
        }
        let own = within("").ok_or_else(no_memory)?;
        let offered = fs::read_to_string(own.join("cgroup.controllers"))?;
        let is_offered = |controller| offered.split_whitespace().any(|name| name == controller);
        if !is_offered("memory") {
            return Err(no_memory());
        }
        let mut attempts = 0;
        while let Err(why) = delegate(&own, "memory") {
            attempts += 1;
            if why.kind() != io::ErrorKind::ResourceBusy || attempts > MOVE_ATTEMPTS {
                return Err(why);
            }
            move_processes_down(&own)?;
        }
        let folder = usable_child(&own, name)?;
        delegate(&folder, "memory")?;
        // The kernel refuses this controller while there are real-time processes, for one.
        let has_cpu = is_offered("cpu") && delegate(&own, "cpu").and_then(|()| delegate(&folder, "cpu")).is_ok();
        Ok(Self(CgroupFolders::Unified { folder, has_cpu }))
    }

    /// Makes a job's cgroup. It blocks.
    pub fn add(&self, name: &str, limits: &CgroupLimits) -> io::Result<Cgroup> {
        as_root(|| {
            // Another startd of this machine removes the parent as it stops, if it is empty.
            self.0.all().try_for_each(make_folder)?;
            let cgroup = Cgroup(match &self.0 {
                CgroupFolders::Unified { folder, has_cpu } => {
                    delegate(folder, if *has_cpu { "memory +cpu" } else { "memory" })?;
                    CgroupFolders::Unified { folder: folder.join(name), has_cpu: *has_cpu }
                }
                CgroupFolders::Split { memory, cpu } => {
                    CgroupFolders::Split { memory: memory.join(name), cpu: cpu.as_ref().map(|cpu| cpu.join(name)) }
                }
            });
            cgroup.0.all().try_for_each(make_folder)?;
            cgroup.set_limits(limits)?;
            Ok(cgroup)
        })?
    }

    /// Removes the cgroup, unless another startd still has jobs in it.
    pub fn remove(&self) {
        self.0.remove();
    }
}

impl Cgroup {
    fn set_limits(&self, limits: &CgroupLimits) -> io::Result<()> {
        let weight = |each: i64, most| limits.cpus.saturating_mul(each).clamp(each, most).to_string();
        match &self.0 {
            CgroupFolders::Unified { folder, has_cpu: true } => {
                fs::write(folder.join("cpu.weight"), weight(100, 10_000))?
            }
            CgroupFolders::Split { cpu: Some(cpu), .. } => fs::write(cpu.join("cpu.shares"), weight(1024, 262_144))?,
            _ => {}
        }
        let Some(bytes) = limits.memory_bytes else { return Ok(()) };
        let (limit, swap) = match &self.0 {
            CgroupFolders::Unified { folder, .. } => {
                // Without it the kernel kills one process, and the startd the others at its next measurement.
                let _ = fs::write(folder.join("memory.oom.group"), "1");
                (folder.join("memory.max"), folder.join("memory.swap.max"))
            }
            CgroupFolders::Split { memory, .. } => {
                (memory.join("memory.limit_in_bytes"), memory.join("memory.swappiness"))
            }
        };
        if !limits.allows_swap {
            // A kernel without swap has no such file.
            let _ = fs::write(swap, "0");
        }
        fs::write(limit, bytes.to_string())
    }

    /// The files that a process writes to in order to join the cgroup.
    pub fn member_files(&self) -> Vec<PathBuf> {
        self.0.all().map(|folder| folder.join("cgroup.procs")).collect()
    }

    /// Whether the kernel shares busy cores by the slots' sizes.
    pub fn has_cpu(&self) -> bool {
        self.0.has_cpu()
    }

    /// Returns `None` unless the kernel has killed one of the job's processes for want of memory.
    pub fn oom_kill(&self) -> Option<OomKill> {
        if !self.has_oom_kill() {
            return None;
        }
        Some(if self.has_reached_limit() { OomKill::AtOwnLimit } else { OomKill::BelowOwnLimit })
    }

    /// The most memory that the job is known to have had of its own, even between two measurements.
    pub fn memory_peak_kib(&self, usage: &ProcessUsage) -> Option<i64> {
        Some(self.memory()?.own_peak(usage.bytes_read.saturating_add(usage.bytes_written)))
    }

    fn has_oom_kill(&self) -> bool {
        let events = match &self.0 {
            CgroupFolders::Unified { folder, .. } => fs::read_to_string(folder.join("memory.events")),
            CgroupFolders::Split { memory, .. } => fs::read_to_string(memory.join("memory.oom_control")),
        };
        number_after(&events.unwrap_or_default(), "oom_kill ").is_some_and(|count| count > 0)
    }

    fn has_reached_limit(&self) -> bool {
        let read = |file: PathBuf, name| number_after(&fs::read_to_string(file).unwrap_or_default(), name).unwrap_or(0);
        match &self.0 {
            CgroupFolders::Unified { folder, .. } => read(folder.join("memory.events"), "oom ") > 0,
            CgroupFolders::Split { memory, .. } => {
                read(memory.join("memory.max_usage_in_bytes"), "")
                    >= read(memory.join("memory.limit_in_bytes"), "") / 10 * 9
            }
        }
    }

    fn memory(&self) -> Option<CgroupMemory> {
        let folder = self.0.all().next()?;
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let size = |name| (number_after(&stat, name).unwrap_or(0) / 1024) as i64;
        // Kernels before 5.19 have no `memory.peak`.
        let file = |name| {
            (number_after(&fs::read_to_string(folder.join(name)).unwrap_or_default(), "").unwrap_or(0) / 1024) as i64
        };
        Some(match self.0 {
            CgroupFolders::Unified { .. } => CgroupMemory {
                own: size("anon ") + size("shmem "),
                peak: file("memory.peak"),
                file_cache: size("file ") - size("shmem "),
                kernel: size("kernel "),
            },
            CgroupFolders::Split { .. } => CgroupMemory {
                own: size("total_rss ") + size("total_shmem "),
                peak: file("memory.max_usage_in_bytes"),
                file_cache: size("total_cache ") - size("total_shmem "),
                kernel: file("memory.kmem.max_usage_in_bytes"),
            },
        })
    }
}

impl CgroupMemory {
    /// The kernel's peak includes a cache of files that may be gone by now. That cache was no larger than `disk_traffic`,
    /// the bytes that the job has read and written.
    fn own_peak(&self, disk_traffic: u64) -> i64 {
        self.own.max(self.peak - self.kernel - self.file_cache.max((disk_traffic / 1024) as i64))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.0.remove();
    }
}

impl CgroupFolders {
    /// The memory controller's folder comes first.
    fn all(&self) -> impl Iterator<Item = &Path> {
        let (memory, cpu) = match self {
            Self::Unified { folder, .. } => (folder, None),
            Self::Split { memory, cpu } => (memory, cpu.as_deref()),
        };
        [memory.as_path()].into_iter().chain(cpu)
    }

    fn has_cpu(&self) -> bool {
        matches!(self, Self::Unified { has_cpu: true, .. } | Self::Split { cpu: Some(_), .. })
    }

    fn remove(&self) {
        for folder in self.all() {
            // The kernel refuses while the cgroup has processes or children, and then it is meant to stay.
            let _ = as_root(|| fs::remove_dir(folder));
        }
    }
}

/// Makes a cgroup, and proves that more can be made in it. It may be there from another user's startd.
fn usable_child(parent: &Path, name: &str) -> io::Result<PathBuf> {
    let child = parent.join(name);
    let probe = child.join(format!("probe_{}", fastrand::u64(..)));
    make_folder(&child)?;
    fs::create_dir(&probe)?;
    fs::remove_dir(probe)?;
    Ok(child)
}

fn make_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir(folder).or_else(|why| if why.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(why) })
}

/// Lets the cgroup's children use a controller.
fn delegate(folder: &Path, controller: &str) -> io::Result<()> {
    fs::write(folder.join("cgroup.subtree_control"), format!("+{controller}"))
}

/// Moves the cgroup's processes one level down. Those of other programs move too, and stay under the same limits.
fn move_processes_down(folder: &Path) -> io::Result<()> {
    make_folder(&folder.join(DAEMONS_CGROUP))?;
    for pid in fs::read_to_string(folder.join("cgroup.procs"))?.lines() {
        // One may have ended. If one cannot be moved, the delegation fails.
        let _ = fs::write(folder.join(DAEMONS_CGROUP).join("cgroup.procs"), pid);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: CgroupLimits = CgroupLimits { cpus: 2, memory_bytes: Some(3 << 20), allows_swap: false };

    /// A job's cgroup in a folder that imitates the unified tree.
    fn unified(controllers: &str) -> (tempfile::TempDir, io::Result<Cgroup>) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("service")).unwrap();
        fs::write(root.path().join("cgroup.controllers"), "cpu memory").unwrap();
        fs::write(root.path().join("service/cgroup.controllers"), controllers).unwrap();
        let parent = CgroupParent::make(root.path(), "0::/service/eyrie-daemons\n", "jobs");
        (root, parent.and_then(|parent| parent.add("one", &LIMITS)))
    }

    #[test]
    fn a_job_gets_its_memory_limit_with_or_without_the_cpu_controller() {
        for (controllers, weight) in [("cpu memory\n", Some("200")), ("cpuset memory\n", None)] {
            let (root, cgroup) = unified(controllers);
            let read = |name| fs::read_to_string(root.path().join("service/jobs/one").join(name)).ok();
            assert_eq!(read("memory.max").unwrap(), "3145728");
            assert_eq!(read("cpu.weight").as_deref(), weight);
            assert_eq!(cgroup.unwrap().has_cpu(), weight.is_some());
        }
        assert!(unified("cpu\n").1.is_err());

        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("memory/service")).unwrap();
        let parent = CgroupParent::make(root.path(), "4:memory:/service\n1:cpu,cpuacct:/absent\n", "jobs").unwrap();
        let cgroup = parent.add("one", &LIMITS).unwrap();
        assert_eq!(cgroup.member_files(), [root.path().join("memory/service/jobs/one/cgroup.procs")]);
    }

    #[test]
    fn the_peak_counts_without_the_cache_of_files() {
        let (root, cgroup) = unified("memory");
        let cgroup = cgroup.unwrap();
        let write = |name, text| fs::write(root.path().join("service/jobs/one").join(name), text).unwrap();
        write("memory.stat", "anon 10240\nfile 51200\nkernel 2048\nkernel_stack 1024\nshmem 20480\nanon_thp 0\n");
        assert_eq!(cgroup.memory().unwrap().own_peak(0), 30);
        write("memory.peak", "1024000\n");
        assert_eq!([0, 500 << 10, 1 << 30].map(|traffic| cgroup.memory().unwrap().own_peak(traffic)), [968, 498, 30]);
        for (events, expected) in [
            ("oom 1\noom_kill 0\n", None),
            ("oom_kill 2\n", Some(OomKill::BelowOwnLimit)),
            ("oom 1\noom_kill 1\n", Some(OomKill::AtOwnLimit)),
        ] {
            write("memory.events", events);
            assert_eq!(cgroup.oom_kill(), expected);
        }
    }
}
