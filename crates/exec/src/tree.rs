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
/// A process that waits for a dead file server cannot be killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(20);

/// The children that are no strays: supervisors, those that the process had before it started jobs, and those that will not die.
static KNOWN: Mutex<BTreeSet<i32>> = Mutex::new(BTreeSet::new());

pub(crate) fn adopt_orphans() -> io::Result<()> {
    let earlier = children_of_thread(getpid(), getpid())?;
    KNOWN.lock().extend(earlier.iter().map(|pid| pid.as_raw_pid()));
    Ok(set_child_subreaper(Some(getpid()))?)
}

pub(crate) fn register_supervisor(supervisor: Pid) {
    KNOWN.lock().insert(supervisor.as_raw_pid());
}

pub(crate) fn reap_supervisor(supervisor: Pid) {
    reap(supervisor);
    KNOWN.lock().remove(&supervisor.as_raw_pid());
}

/// It only makes a system call, which fails if the process is no child of the caller's.
pub(crate) fn reap(pid: Pid) {
    let _ = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
}

/// The process and all below it, parents first.
pub(crate) fn family(root: Pid) -> Vec<Pid> {
    let mut found = vec![root];
    let mut next = 0;
    while let Some(&pid) = found.get(next).filter(|_| found.len() < MAX_FAMILY) {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let threads = threads.filter_map(|entry| parse(entry.file_name().to_str()?));
        found.extend(threads.flat_map(|thread| children_of_thread(pid, thread).unwrap_or_default()));
        next += 1;
    }
    found
}

/// Those that have ended meanwhile are passed over.
pub(crate) fn signal(pids: &[Pid], signal: Signal) {
    let _ = as_root(|| pids.iter().for_each(|pid| _ = kill_process(*pid, signal)));
}

/// It blocks until they are gone.
pub fn kill_strays() {
    /// While it is held nobody else reaps, so a stray's number cannot become another's.
    static REAPING: Mutex<()> = Mutex::new(());
    let _turn = REAPING.lock();
    let deadline = Instant::now() + KILL_TIMEOUT;
    let mut killed = Vec::new();
    while let found @ [first, ..] = &strays()[..] {
        if Instant::now() > deadline && found == killed {
            KNOWN.lock().extend(found.iter().map(|pid| pid.as_raw_pid()));
            return tracing::warn!("{} processes that a job left behind will not die, such as {first}", found.len());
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

/// Kills the processes that have one of these entries in their environment, and theirs. It looks at every process. They
/// exist only if a daemon and a supervisor were both killed.
pub fn kill_marked(entries: &[String]) {
    let marks = Vec::from_iter(entries.iter().map(|entry| bytes_from_text(entry)));
    let pids =
        fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| parse(entry.file_name().to_str()?));
    for pid in pids {
        let environment = as_root(|| fs::read(format!("/proc/{pid}/environ"))).flatten().unwrap_or_default();
        if environment.split(|byte| *byte == 0).any(|entry| marks.iter().any(|mark| **mark == *entry)) {
            signal(&family(pid), Signal::KILL);
        }
    }
}

fn strays() -> Vec<Pid> {
    let known = KNOWN.lock();
    let children = children_of_thread(getpid(), getpid()).unwrap_or_default();
    children.into_iter().filter(|child| !known.contains(&child.as_raw_pid())).collect()
}

fn children_of_thread(pid: Pid, thread: Pid) -> io::Result<Vec<Pid>> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{thread}/children"))?;
    Ok(list.split_whitespace().filter_map(parse).collect())
}

fn parse(digits: &str) -> Option<Pid> {
    Pid::from_raw(digits.parse().ok().filter(|number| *number > 0)?)
}
