//! What a process and all below it use, as Linux tells it.

use std::fs;
use std::time::Duration;

use nix::unistd::Pid;

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

/// The process and its descendants, each parent before its children.
pub(super) fn tree(top: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{top}/task")).into_iter().flatten().flatten();
    let lists: Vec<_> = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    let children = lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|pid| pid.parse().ok());
    [top].into_iter().chain(children.map(Pid::from_raw).flat_map(tree)).collect()
}

/// The CPU time of the process and its descendants, with that of those that have ended.
pub(super) fn cpu(top: Pid) -> Duration {
    let of = |pid| {
        let own = Duration::from(nix::time::clock_getcpuclockid(pid).ok()?.now().ok()?);
        let reaped: u32 = status(pid)?.split(' ').skip(13).take(2).filter_map(|ticks| ticks.parse::<u32>().ok()).sum();
        Some(own + TICK * reaped)
    };
    tree(top).into_iter().filter_map(of).sum()
}

/// The proportional set size, in MB of a million bytes.
pub(super) fn memory(top: Pid) -> f64 {
    let of = |pid| {
        let sums = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        sums.lines().find_map(|line| line.strip_prefix("Pss:"))?.trim_end_matches("kB").trim().parse::<f64>().ok()
    };
    tree(top).into_iter().filter_map(of).sum::<f64>() * 1024.0 / 1e6
}

/// The most that the process has had resident, in MB.
pub(super) fn peak_memory(pid: Pid) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(peak.trim_end_matches("kB").trim().parse::<f64>().ok()? * 1024.0 / 1e6)
}

/// The CPU time of this process's living threads with this name.
pub(super) fn cpu_of_threads(name: &str) -> Duration {
    let of = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat")).ok()?;
        let fields = stat.split_once(&format!(" ({name}) "))?.1.split(' ');
        Some(TICK * fields.skip(11).take(2).filter_map(|ticks| ticks.parse::<u32>().ok()).sum())
    };
    fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter_map(of).sum()
}

pub(super) fn descriptors(top: Pid) -> usize {
    tree(top).into_iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok()).map(Iterator::count).sum()
}

pub(super) fn is_running(pid: Pid) -> bool {
    status(pid).is_some_and(|fields| !fields.starts_with(['Z', 'X']))
}

/// The fields after the program's name.
fn status(pid: Pid) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.into())
}
