//! Finding and killing processes through `/proc`.
//!
//! The daemon is a subreaper, so the processes of a job whose supervisor is killed fall to the daemon's first thread.
//! Nothing else does but supervisors, so its other children are strays, and are killed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, io};

use eyrie_classad::bytes_from_text;
use eyrie_os_user::as_root;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, waitpid};

const MAX_FAMILY: usize = 1 << 20;
/// Strays are given up after this long, since a process that waits for a dead file server cannot be killed.
const STRAY_KILL_TIMEOUT: Duration = Duration::from_secs(20);

/// The children that are no strays: supervisors, those that the process had before it started jobs, and those that will not die.
/// Children belong to the whole process, so all of its launchers share this.
static KNOWN_CHILDREN: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

/// Makes this process the subreaper of its descendants.
pub(crate) fn adopt_orphans() -> io::Result<()> {
    let earlier = children_of_thread(getpid(), getpid())?;
    KNOWN_CHILDREN.lock().extend(earlier.iter().map(|pid| pid.as_raw_pid()));
    Ok(set_child_subreaper(Some(getpid()))?)
}

pub(crate) fn register_supervisor(supervisor: Pid) {
    KNOWN_CHILDREN.lock().insert(supervisor.as_raw_pid());
}

pub(crate) fn reap_supervisor(supervisor: Pid) {
    reap(supervisor);
    KNOWN_CHILDREN.lock().remove(&supervisor.as_raw_pid());
}

/// Waits for a child to end. It only makes a system call, so a new process may use it.
pub(crate) fn reap(pid: Pid) {
    // The call fails only if the process is no child of the caller's, and then there is nothing to reap.
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
}

/// The process and all below it, parents first.
pub(crate) fn family(root: Pid) -> Vec<Pid> {
    let mut found = vec![root];
    let mut next = 0;
    while found.len() < MAX_FAMILY
        && let Some(&pid) = found.get(next)
    {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let threads = threads.filter_map(|entry| parse_pid(entry.file_name().to_str()?));
        found.extend(threads.flat_map(|thread| children_of_thread(pid, thread).unwrap_or_default()));
        next += 1;
    }
    found
}

/// Signals each process that is still there and may be signalled.
pub(crate) fn signal(pids: &[Pid], signal: Signal) {
    let send = || {
        for pid in pids {
            // The process may have ended meanwhile.
            let _ = kill_process(*pid, signal);
        }
    };
    // Taking root's rights fails only for want of memory, and no caller could do better than go on.
    let _ = as_root(send);
}

/// Kills the strays and all below them, and blocks until they are gone.
pub(crate) fn kill_strays() {
    /// While this is held nobody else reaps, so a stray's number cannot become another's.
    static REAPING: Mutex<()> = Mutex::new(());
    let _turn = REAPING.lock();
    let deadline = Instant::now() + STRAY_KILL_TIMEOUT;
    let mut killed = Vec::new();
    while let found @ [first, ..] = &strays()[..] {
        if Instant::now() > deadline && found == killed {
            KNOWN_CHILDREN.lock().extend(found.iter().map(|pid| pid.as_raw_pid()));
            return tracing::warn!("{} processes that a job left behind will not die, such as {first}", found.len());
        }
        signal(found, Signal::STOP);
        for stray in found {
            signal(&family(*stray), Signal::KILL);
        }
        std::thread::sleep(Duration::from_millis(2));
        // A child may have chosen another signal than SIGCHLD for its end.
        let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(nix::libc::__WALL as u32);
        for stray in found {
            // A stray that cannot be reaped yet is found again in the next round.
            let _ = waitpid(Some(*stray), options);
        }
        killed = found.to_vec();
    }
}

/// Kills the processes that have one of these entries in their environment, and their descendants.
///
/// It reads every process of the machine. Such processes are left only if a daemon and a supervisor were both killed.
pub fn kill_marked(entries: &[String]) {
    let marks = Vec::from_iter(entries.iter().map(|entry| bytes_from_text(entry)));
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| parse_pid(entry.file_name().to_str()?));
    for pid in pids {
        let environment = as_root(|| fs::read(format!("/proc/{pid}/environ"))).flatten().unwrap_or_default();
        if environment.split(|byte| *byte == 0).any(|entry| marks.iter().any(|mark| **mark == *entry)) {
            signal(&family(pid), Signal::KILL);
        }
    }
}

fn strays() -> Vec<Pid> {
    let known = KNOWN_CHILDREN.lock();
    let children = children_of_thread(getpid(), getpid()).unwrap_or_default();
    children.into_iter().filter(|child| !known.contains(&child.as_raw_pid())).collect()
}

fn children_of_thread(pid: Pid, thread: Pid) -> io::Result<Vec<Pid>> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{thread}/children"))?;
    Ok(list.split_whitespace().filter_map(parse_pid).collect())
}

fn parse_pid(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok().filter(|number| *number > 0)?)
}
