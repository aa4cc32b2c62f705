//! Finding, measuring and killing processes through `/proc`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, io};

use eyrie_account::as_root;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

const MAX_FAMILY: usize = 1 << 20;
/// A process that waits for a dead file server cannot be killed.
const PATIENCE: Duration = Duration::from_secs(20);

/// The children that are no strays, by their numbers.
#[derive(Default)]
struct Household {
    /// Those that are running, those that the process had before it was a startd, and those that will not die.
    known: BTreeSet<i32>,
    /// The threads that start programs, and whether each is doing so, in which case it has a child that is not known yet.
    launchers: BTreeMap<i32, bool>,
}

static HOUSEHOLD: LazyLock<Mutex<Household>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// In seconds.
    pub(crate) user: f64,
    pub(crate) system: f64,
    /// In KiB.
    pub(crate) image: i64,
    pub(crate) resident: i64,
    pub(crate) processes: i64,
}

pub(super) fn adopt_orphans() -> io::Result<()> {
    let earlier = children_of_thread(getpid(), getpid())?;
    HOUSEHOLD.lock().known.extend(earlier.iter().map(|pid| pid.as_raw_pid()));
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Takes note of the child that `start` gives the calling thread.
pub(super) fn enlist<E>(start: impl FnOnce() -> Result<Pid, E>) -> Result<Pid, E> {
    let thread = rustix::thread::gettid().as_raw_pid();
    HOUSEHOLD.lock().launchers.insert(thread, true);
    let (started, mut household) = (start(), HOUSEHOLD.lock());
    household.launchers.insert(thread, false);
    started.inspect(|pid| _ = household.known.insert(pid.as_raw_pid()))
}

/// For one that has been reaped.
pub(super) fn discharge(pid: Pid) {
    HOUSEHOLD.lock().known.remove(&pid.as_raw_pid());
}

/// The process and all below it.
pub(crate) fn family(root: Pid) -> Vec<Pid> {
    let (mut found, mut next) = (vec![root], 0);
    while let Some(&pid) = found.get(next).filter(|_| found.len() < MAX_FAMILY) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let threads = threads.filter_map(|entry| parse(entry.file_name().to_str()?));
        found.extend(threads.flat_map(|thread| children_of_thread(pid, thread).unwrap_or_default()));
        next += 1;
    }
    found
}

pub(crate) fn signal(pids: &[Pid], signal: Signal) {
    let _ = as_root(|| pids.iter().for_each(|pid| _ = kill_process(*pid, signal)));
}

/// That of one process, with the CPU time of the children that it has reaped.
pub(crate) fn usage(pid: Pid) -> Usage {
    let text = fs::read_to_string(format!("/proc/{pid}/stat"))
        .or_else(|_| as_root(|| fs::read_to_string(format!("/proc/{pid}/stat")))?);
    let text = text.unwrap_or_default();
    // The name comes before, and may hold anything.
    let fields = Vec::from_iter(text.rsplit(')').next().unwrap_or_default().split(' '));
    let field = |number: usize| fields.get(number - 2).and_then(|digits| digits.parse::<i64>().ok()).unwrap_or(0);
    let seconds = |own, reaped| (field(own) + field(reaped)) as f64 / rustix::param::clock_ticks_per_second() as f64;
    let (image, resident) = (field(23) / 1024, field(24) * rustix::param::page_size() as i64 / 1024);
    Usage { user: seconds(14, 16), system: seconds(15, 17), image, resident, processes: (image > 0).into() }
}

/// In KiB: memory that is no file's cache, with each shared page counted once. It is far slower to learn than [`usage`].
pub(crate) fn own_memory(pids: &[Pid]) -> i64 {
    let of = |pid: &Pid| {
        let text = as_root(|| fs::read_to_string(format!("/proc/{pid}/smaps_rollup"))).ok().and_then(Result::ok);
        let field = |name| {
            text.as_ref()?
                .lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<i64>().ok())
        };
        field("Pss:").map_or_else(|| usage(*pid).resident, |all| all - field("Pss_File:").unwrap_or(0))
    };
    pids.iter().map(of).sum()
}

/// A quick look, which misses those that a job has made its own siblings with `CLONE_PARENT`.
pub(super) fn has_strays() -> bool {
    !strays(false).is_empty()
}

/// It blocks until they are gone.
pub(crate) fn kill_strays() {
    /// While it is held nobody else reaps, so a stray's number cannot become another's.
    static REAPING: Mutex<()> = Mutex::new(());
    let (_turn, deadline) = (REAPING.lock(), Instant::now() + PATIENCE);
    let mut killed = Vec::new();
    while let found @ [_, ..] = &strays(true)[..] {
        if Instant::now() > deadline && found == killed {
            HOUSEHOLD.lock().known.extend(found.iter().map(|pid| pid.as_raw_pid()));
            return tracing::warn!(
                "{} processes that a job left behind will not die, such as {}",
                found.len(),
                found[0]
            );
        }
        signal(found, Signal::STOP);
        found.iter().for_each(|stray| signal(&family(*stray), Signal::KILL));
        std::thread::sleep(Duration::from_millis(2));
        // A child may have chosen another signal than SIGCHLD for its end.
        let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(nix::libc::__WALL as u32);
        found.iter().for_each(|stray| _ = waitpid(Some(*stray), options));
        killed = found.to_vec();
    }
}

/// Kills the processes that have this entry in their environment, and theirs. It looks at every process.
pub(crate) fn kill_marked(entries: &[String]) {
    let pids =
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| parse(entry.file_name().to_str()?));
    for pid in pids {
        let environment =
            as_root(|| fs::read(format!("/proc/{pid}/environ"))).ok().and_then(Result::ok).unwrap_or_default();
        if environment.split(|byte| *byte == 0).any(|entry| entries.iter().any(|mark| mark.as_bytes() == entry)) {
            signal(&family(pid), Signal::KILL);
        }
    }
}

fn strays(of_launchers: bool) -> Vec<Pid> {
    let household = HOUSEHOLD.lock();
    let resting = household.launchers.iter().filter(|(_, is_busy)| of_launchers && !**is_busy);
    let threads = resting.filter_map(|(thread, _)| Pid::from_raw(*thread)).chain([getpid()]);
    let children = threads.flat_map(|thread| children_of_thread(getpid(), thread).unwrap_or_default());
    children.filter(|child| !household.known.contains(&child.as_raw_pid())).collect()
}

fn children_of_thread(pid: Pid, thread: Pid) -> io::Result<Vec<Pid>> {
    Ok(fs::read_to_string(format!("/proc/{pid}/task/{thread}/children"))?
        .split_whitespace()
        .filter_map(parse)
        .collect())
}

fn parse(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok().filter(|number| *number > 0)?)
}
