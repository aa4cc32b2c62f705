//! A cgroup for each job, always within the startd's own, so that no job escapes the limits that the startd was given.

use std::path::{Path, PathBuf};
use std::{fs, io};

use eyrie_account::as_root;
use tracing::info;

const ROOT: &str = "/sys/fs/cgroup";
/// In the second version a cgroup cannot have both processes and limited children, so Eyrie's own move to this one.
const DAEMONS: &str = "eyrie-daemons";

/// Where the jobs' cgroups go.
#[derive(Clone)]
pub(crate) enum Parent {
    Unified(PathBuf),
    Split { memory: PathBuf, cpu: PathBuf },
}

pub(crate) struct CgroupLimits {
    pub(crate) cpus: i64,
    /// In bytes.
    pub(crate) memory: Option<i64>,
}

/// Drop it when it has no processes.
pub(crate) struct Cgroup(Parent);

impl Parent {
    /// `None`, and a line in the log, if the startd may not make cgroups.
    pub(crate) fn find(name: &str) -> Option<Self> {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let found = as_root(|| Self::make(ROOT.as_ref(), &own, name)).flatten();
        found.inspect_err(|why| info!("jobs get no cgroups ({why}), so their usage is measured instead")).ok()
    }

    fn make(root: &Path, own: &str, name: &str) -> io::Result<Self> {
        let within = |controller: &str| {
            let mut lines = own.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
            let (_, path) = lines
                .find(|(names, _)| names.split(',').any(|name| name == controller))
                .ok_or(io::ErrorKind::NotFound)?;
            io::Result::Ok(root.join(controller).join(path.strip_suffix(DAEMONS).unwrap_or(path)))
        };
        let parent = if root.join("cgroup.controllers").exists() {
            let own = within("")?;
            delegate(&own).or_else(|_| vacate(&own).and_then(|()| delegate(&own)))?;
            Self::Unified(own)
        } else {
            Self::Split { memory: within("memory")?, cpu: within("cpu")? }
        };
        let jobs = parent.child(name)?;
        if let Self::Unified(folder) = &jobs {
            delegate(folder)?;
        }
        // It may be there from another user's startd.
        jobs.child(&format!("probe_{}", fastrand::u64(..)))?.remove();
        Ok(jobs)
    }

    /// It blocks.
    pub(crate) fn add(&self, name: &str, limits: &CgroupLimits) -> io::Result<Cgroup> {
        as_root(|| {
            // Another startd of this machine removes it as it stops, if it is empty.
            self.folders().try_for_each(make_folder)?;
            let (cgroup, cpus) = (Cgroup(self.child(name)?), limits.cpus);
            let bytes = limits.memory.map(|bytes| bytes.to_string());
            let (weight, limit, extras) = match &cgroup.0 {
                Self::Unified(folder) => {
                    delegate(folder.parent().unwrap_or(folder))?;
                    let extras = vec![(folder.join("memory.swap.max"), "0"), (folder.join("memory.oom.group"), "1")];
                    ((folder.join("cpu.weight"), (cpus * 100).min(10_000)), folder.join("memory.max"), extras)
                }
                Self::Split { memory, cpu } => {
                    let extras = vec![(memory.join("memory.swappiness"), "0")];
                    ((cpu.join("cpu.shares"), (cpus * 1024).min(262_144)), memory.join("memory.limit_in_bytes"), extras)
                }
            };
            fs::write(weight.0, weight.1.to_string())?;
            if let Some(bytes) = bytes {
                fs::write(limit, bytes)?;
                // A kernel without swap has no such files.
                extras.into_iter().for_each(|(file, value)| _ = fs::write(file, value));
            }
            Ok(cgroup)
        })?
    }

    /// Only if it is empty.
    pub(crate) fn remove(&self) {
        let _ = as_root(|| self.folders().for_each(|folder| _ = fs::remove_dir(folder)));
    }

    fn child(&self, name: &str) -> io::Result<Self> {
        let child = match self {
            Self::Unified(folder) => Self::Unified(folder.join(name)),
            Self::Split { memory, cpu } => Self::Split { memory: memory.join(name), cpu: cpu.join(name) },
        };
        child.folders().try_for_each(make_folder)?;
        Ok(child)
    }

    fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        match self {
            Self::Unified(folder) => [Some(folder), None],
            Self::Split { memory, cpu } => [Some(memory), Some(cpu)],
        }
        .into_iter()
        .flatten()
    }
}

impl Cgroup {
    pub(crate) fn member_files(&self) -> Vec<PathBuf> {
        self.0.folders().map(|folder| folder.join("cgroup.procs")).collect()
    }

    /// Whether the kernel has killed one of its processes for want of memory.
    pub(crate) fn has_run_out(&self) -> bool {
        let events = match &self.0 {
            Parent::Unified(folder) => fs::read_to_string(folder.join("memory.events")),
            Parent::Split { memory, .. } => fs::read_to_string(memory.join("memory.oom_control")),
        };
        events.unwrap_or_default().lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.0.remove();
    }
}

fn make_folder(folder: &PathBuf) -> io::Result<()> {
    fs::create_dir(folder).or_else(|why| if why.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(why) })
}

fn delegate(folder: &Path) -> io::Result<()> {
    fs::write(folder.join("cgroup.subtree_control"), "+memory +cpu")
}

/// Moves the cgroup's processes one level down, if all of them are Eyrie's.
fn vacate(folder: &Path) -> io::Result<()> {
    let (members, us) = (fs::read_to_string(folder.join("cgroup.procs"))?, fs::read_link("/proc/self/exe")?);
    if !members.lines().all(|pid| fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program == us)) {
        return Err(io::Error::other("the startd shares its cgroup with other programs"));
    }
    make_folder(&folder.join(DAEMONS))?;
    members.lines().try_for_each(|pid| fs::write(folder.join(DAEMONS).join("cgroup.procs"), pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_the_unified_tree_a_job_gets_its_limits_below_the_startds_own_cgroup() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("service")).unwrap();
        fs::write(root.path().join("cgroup.controllers"), "cpu memory").unwrap();
        let parent = Parent::make(root.path(), "0::/service/eyrie-daemons\n", "jobs").unwrap();
        let (cgroup, folder) = (
            parent.add("one", &CgroupLimits { cpus: 2, memory: Some(3 << 20) }).unwrap(),
            root.path().join("service/jobs/one"),
        );
        assert_eq!(
            ["cpu.weight", "memory.max"].map(|name| fs::read_to_string(folder.join(name)).unwrap()),
            ["200", "3145728"]
        );
        for (events, expected) in [("oom 1\noom_kill 0\n", false), ("oom_kill 2\n", true)] {
            fs::write(folder.join("memory.events"), events).unwrap();
            assert_eq!(cgroup.has_run_out(), expected);
        }
    }
}
