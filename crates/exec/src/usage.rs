//! Measuring a job's processes through `/proc`. All of it blocks.

use std::fs;

use eyrie_os_user::as_root;
use rustix::process::{Pid, Signal};

use crate::tree;

/// What a job's processes have used.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessUsage {
    /// The seconds of CPU time in user mode.
    pub user: f64,
    /// The seconds of CPU time in the kernel.
    pub system: f64,
    /// The KiB of virtual memory.
    pub image: i64,
    /// The KiB of resident memory. A page that processes share counts again for each, unlike in [`ProportionalMemory`].
    pub resident: i64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub processes: i64,
    /// Whether one of the processes has chosen to handle SIGTERM or SIGHUP.
    pub traps_stop_signals: bool,
}

/// A job's memory in KiB, with each shared page counted once.
#[derive(Clone, Copy, Default)]
pub struct ProportionalMemory {
    pub resident: i64,
    /// The part that is not a file's cache, which the kernel can take back.
    pub own: i64,
}

/// The processes below one supervisor.
#[derive(Clone, Copy)]
pub(crate) struct ProcessTree(Pid);

impl ProcessTree {
    pub(crate) fn below(supervisor: Pid) -> Self {
        Self(supervisor)
    }

    /// The job's processes, without the supervisor.
    pub(crate) fn members(self) -> Vec<Pid> {
        tree::family(self.0).split_off(1)
    }

    /// The supervisor counts too, for the CPU time and the disk traffic of the processes that it has reaped.
    pub(crate) fn usage(self) -> ProcessUsage {
        // Parents come first, so that a child which is reaped meanwhile is missed for now rather than counted twice.
        let measure = || {
            let mut sum = ProcessUsage { image: 0, resident: 0, processes: 0, ..of_process(self.0) };
            for one in self.members().into_iter().map(of_process) {
                sum.user += one.user;
                sum.system += one.system;
                sum.image += one.image;
                sum.resident += one.resident;
                sum.bytes_read += one.bytes_read;
                sum.bytes_written += one.bytes_written;
                sum.processes += one.processes;
                sum.traps_stop_signals |= one.traps_stop_signals;
            }
            sum
        };
        as_root(measure).unwrap_or_default()
    }

    pub(crate) fn memory(self) -> ProportionalMemory {
        let measure = || {
            let mut sum = ProportionalMemory::default();
            for pid in self.members() {
                let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
                let resident =
                    number_after(&rollup, "Pss:").map_or_else(|| of_process(pid).resident, |size| size as i64);
                sum.resident += resident;
                sum.own += resident - number_after(&rollup, "Pss_File:").unwrap_or(0) as i64;
            }
            sum
        };
        // If a process ends during one pass, its share of each page counts again for the others.
        let passes = as_root(|| [measure(), measure()]).unwrap_or_default();
        passes.into_iter().min_by_key(|pass| pass.resident).unwrap_or_default()
    }
}

/// Whether a process that catches these signals, of which signal 1 is the lowest bit, has chosen to handle a stop.
///
/// A shell with a trap on `EXIT`, and the runtimes of Go and Java, catch nearly every signal, SIGSEGV too. They then die
/// by the signal or exit with its number, so they do not count.
pub(crate) fn traps_stop_signals(caught: u64) -> bool {
    let catches = |signal: Signal| caught >> (signal.as_raw() - 1) & 1 == 1;
    (catches(Signal::TERM) || catches(Signal::HUP)) && !catches(Signal::SEGV)
}

/// One process's usage, with the CPU time and the disk traffic of the children that it has reaped.
fn of_process(pid: Pid) -> ProcessUsage {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    // The fields are numbered as in proc_pid_stat(5). The second is the process's name, which may hold anything.
    let stat = String::from_utf8_lossy(stat.rsplit(|byte| *byte == b')').next().unwrap_or_default());
    let fields = Vec::from_iter(stat.split(' '));
    let number = |position: usize| fields.get(position - 2).and_then(|digits| digits.parse::<i64>().ok()).unwrap_or(0);
    let seconds = |own, reaped| (number(own) + number(reaped)) as f64 / rustix::param::clock_ticks_per_second() as f64;
    let traffic = fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    ProcessUsage {
        user: seconds(14, 16),
        system: seconds(15, 17),
        image: number(23) / 1024,
        resident: number(24) * rustix::param::page_size() as i64 / 1024,
        bytes_read: number_after(&traffic, "read_bytes:").unwrap_or(0),
        bytes_written: number_after(&traffic, "write_bytes:").unwrap_or(0),
        processes: (number(23) > 0).into(),
        traps_stop_signals: traps_stop_signals(number(34) as u64),
    }
}

/// The number that follows `name` at the start of a line.
pub(crate) fn number_after(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}
