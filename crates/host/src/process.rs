//! What the kernel says about this process and its machine. A simulated process has one core and uses no CPU time.

use std::time::Duration;

use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage};
use nix::sys::time::{TimeVal, TimeValLike};
use nix::time::{ClockId, clock_gettime};

use crate::{is_simulated, simulated};

/// The limit on open descriptors of a simulated process, and of a real one whose limit cannot be read.
const USUAL_DESCRIPTOR_LIMIT: usize = 1024;

/// The CPU time that the whole process has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuTimes {
    pub user: Duration,
    pub system: Duration,
}

pub fn id() -> u32 {
    simulated::with(|host| host.process_id()).unwrap_or_else(std::process::id)
}

/// How many cores this process may use.
pub fn cores() -> usize {
    if is_simulated() { 1 } else { std::thread::available_parallelism().map_or(1, usize::from) }
}

pub fn cpu_times() -> CpuTimes {
    if is_simulated() {
        return CpuTimes::default();
    }
    let duration = |time: TimeVal| Duration::from_micros(time.num_microseconds().max(0) as u64);
    match getrusage(UsageWho::RUSAGE_SELF) {
        Ok(usage) => CpuTimes { user: duration(usage.user_time()), system: duration(usage.system_time()) },
        Err(_) => CpuTimes::default(),
    }
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    if is_simulated() {
        return Duration::ZERO;
    }
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or(Duration::ZERO, Duration::from)
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    if is_simulated() {
        return USUAL_DESCRIPTOR_LIMIT;
    }
    getrlimit(Resource::RLIMIT_NOFILE).map_or(USUAL_DESCRIPTOR_LIMIT, |(soft, _)| soft.try_into().unwrap_or(usize::MAX))
}

/// How many descriptors this process has open, if that can be known. It blocks.
pub fn open_descriptors() -> Option<usize> {
    if is_simulated() {
        return None;
    }
    // Since Linux 6.2 the folder's size is the count.
    let size = std::fs::metadata("/proc/self/fd").ok()?.len() as usize;
    if size > 0 { Some(size) } else { Some(std::fs::read_dir("/proc/self/fd").ok()?.count()) }
}

/// The text of a file such as `/proc/loadavg`. It is empty if the file cannot be read, as on a simulated host.
pub fn read_proc(path: &str) -> String {
    if is_simulated() { String::new() } else { std::fs::read_to_string(path).unwrap_or_default() }
}
