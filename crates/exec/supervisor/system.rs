//! The supervisor's calls of the C library. It is compiled without Cargo, so it cannot use the `libc` crate.
//!
//! SAFETY, for each call: every pointer is to a live local that is at least as large as Linux's type.

use core::ffi::{CStr, c_char, c_int, c_long, c_short, c_ulong};
use core::fmt;

use crate::report::ExitRecord;

#[cfg(any(target_arch = "mips", target_arch = "mips64", target_arch = "sparc", target_arch = "sparc64"))]
compile_error!("this processor has other numbers for signals and flags");

pub(crate) const NO_FILE: c_int = -1;
pub(crate) const SIGKILL: c_int = 9;
const SIGPIPE: c_int = 13;
const SIGCHLD: c_int = 17;
const SIGCONT: c_int = 18;
const O_NONBLOCK: c_int = 0o4000;
const POLLIN: c_short = 1;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_NAME: c_int = 15;
const P_ALL: c_int = 0;
const WNOHANG: c_int = 1;
const WEXITED: c_int = 4;
const WNOWAIT: c_int = 0x0100_0000;
/// `__WALL`: a child may have chosen another signal than SIGCHLD for its end.
const ALL_KINDS: c_int = 0x4000_0000;
const RUSAGE_CHILDREN: c_int = -1;

#[repr(C)]
struct PollFd {
    file: c_int,
    wanted: c_short,
    happened: c_short,
}

#[repr(C)]
#[derive(Default)]
struct SigInfo {
    head: [c_int; 3],
    alignment: [usize; 0],
    pid: c_int,
    rest: [c_int; 28],
}

#[repr(C)]
#[derive(Default)]
struct Rusage {
    user: [c_long; 2],
    system: [c_long; 2],
    memory: [c_long; 7],
    blocks_read: c_long,
    blocks_written: c_long,
    rest: [c_long; 21],
}

mod c {
    use super::*;

    #[link(name = "c")]
    unsafe extern "C" {
        pub(super) safe fn abort() -> !;
        pub(super) safe fn close(file: c_int) -> c_int;
        pub(super) safe fn getpgid(pid: c_int) -> c_int;
        pub(super) safe fn getpid() -> c_int;
        pub(super) safe fn kill(pid: c_int, signal: c_int) -> c_int;
        pub(super) fn getrusage(whose: c_int, usage: *mut Rusage) -> c_int;
        pub(super) fn open(path: *const c_char, flags: c_int, ...) -> c_int;
        pub(super) fn poll(files: *mut PollFd, count: c_ulong, milliseconds: c_int) -> c_int;
        pub(super) fn prctl(option: c_int, ...) -> c_int;
        pub(super) fn read(file: c_int, into: *mut u8, count: usize) -> isize;
        pub(super) fn signalfd(file: c_int, set: *const [u64; 16], flags: c_int) -> c_int;
        pub(super) fn waitid(kind: c_int, id: c_int, info: *mut SigInfo, options: c_int) -> c_int;
        pub(super) fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
        pub(super) fn write(file: c_int, from: *const u8, count: usize) -> isize;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ChildrenState {
    None,
    Running,
    /// This one waits to be reaped.
    Ended(c_int),
}

/// A text of up to `N` bytes, on the stack.
pub(crate) struct StackText<const N: usize> {
    buffer: [u8; N],
    length: usize,
}

impl<const N: usize> StackText<N> {
    pub(crate) fn new() -> Self {
        Self { buffer: [0; N], length: 0 }
    }

    /// Reads a file with one call, and is empty if that fails. The path ends with a NUL.
    pub(crate) fn of_file(path: &[u8]) -> Self {
        let mut text = Self::new();
        if let Ok(path) = CStr::from_bytes_with_nul(path) {
            let file = unsafe { c::open(path.as_ptr(), 0) };
            text.length = read(file, &mut text.buffer);
            c::close(file);
        }
        text
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[..self.length]
    }
}

impl<const N: usize> fmt::Write for StackText<N> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.length + text.len();
        self.buffer.get_mut(self.length..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.length = end;
        Ok(())
    }
}

pub(crate) fn number(digits: &[u8]) -> Option<u64> {
    core::str::from_utf8(digits).ok()?.parse().ok()
}

pub(crate) fn abort() -> ! {
    c::abort()
}

pub(crate) fn own_pid() -> c_int {
    c::getpid()
}

/// Without root the job has the supervisor's user, and could otherwise reach its descriptors.
pub(crate) fn take_name_and_forbid_tracing(name: &CStr) {
    unsafe { c::prctl(PR_SET_DUMPABLE, 0 as c_ulong) };
    unsafe { c::prctl(PR_SET_NAME, name.as_ptr()) };
}

pub(crate) fn open_signals() -> Option<c_int> {
    Some(unsafe { c::signalfd(NO_FILE, &[u64::MAX; 16], O_NONBLOCK) }).filter(|file| *file >= 0)
}

pub(crate) fn next_signal(signals: c_int) -> Option<c_int> {
    let mut info = [0; 128];
    (read(signals, &mut info) == info.len()).then(|| c_int::from_ne_bytes([info[0], info[1], info[2], info[3]]))
}

/// Whether the supervisor's own work causes this signal.
pub(crate) fn is_routine(signal: c_int) -> bool {
    [SIGCHLD, SIGCONT, SIGPIPE].contains(&signal)
}

pub(crate) fn signal(pid: c_int, signal: c_int) {
    c::kill(pid, signal);
}

/// The program has begun a session of its own, so no group of the job's has a process from outside the job.
pub(crate) fn kill_with_group(pid: c_int) {
    let group = c::getpgid(pid);
    if group > 1 && group != c::getpid() {
        c::kill(-group, SIGKILL);
    }
    c::kill(pid, SIGKILL);
}

pub(crate) fn look_at_children() -> ChildrenState {
    let mut info = SigInfo::default();
    match unsafe { c::waitid(P_ALL, 0, &mut info, WEXITED | WNOHANG | WNOWAIT | ALL_KINDS) } {
        0 if info.pid == 0 => ChildrenState::Running,
        0 => ChildrenState::Ended(info.pid),
        _ => ChildrenState::None,
    }
}

pub(crate) fn reap(pid: c_int) -> c_int {
    let mut status = 0;
    unsafe { c::waitpid(pid, &mut status, ALL_KINDS) };
    status
}

pub(crate) fn with_usage_of_children(exit: ExitRecord) -> ExitRecord {
    let mut usage = Rusage::default();
    unsafe { c::getrusage(RUSAGE_CHILDREN, &mut usage) };
    let microseconds = |[seconds, fraction]: [c_long; 2]| seconds as u64 * 1_000_000 + fraction as u64;
    ExitRecord {
        user_microseconds: microseconds(usage.user),
        system_microseconds: microseconds(usage.system),
        blocks_read: usage.blocks_read as u64,
        blocks_written: usage.blocks_written as u64,
        ..exit
    }
}

/// Which of the files can be read, or have been closed at the other end.
pub(crate) fn wait_to_read(files: [c_int; 2], milliseconds: c_int) -> [bool; 2] {
    let mut files = files.map(|file| PollFd { file, wanted: POLLIN, happened: 0 });
    unsafe { c::poll(files.as_mut_ptr(), 2, milliseconds) };
    files.map(|file| file.happened != 0)
}

pub(crate) fn read_byte(file: c_int) -> Option<u8> {
    let mut byte = [0];
    (read(file, &mut byte) == 1).then_some(byte[0])
}

/// A full disk or a dead daemon must not keep the supervisor from its work, so a failure is passed over.
pub(crate) fn write_once(file: c_int, bytes: &[u8]) {
    unsafe { c::write(file, bytes.as_ptr(), bytes.len()) };
}

fn read(file: c_int, into: &mut [u8]) -> usize {
    unsafe { c::read(file, into.as_mut_ptr(), into.len()) }.max(0) as usize
}
