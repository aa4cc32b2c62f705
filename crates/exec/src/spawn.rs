//! Making a supervisor and its program without copying this process.
//!
//! `fork` would cost more than all else that a short job needs, and `posix_spawn` cannot set ids or mounts. So each new
//! process borrows this one's memory until its `exec`, while its parent waits. The first starts the second, which sets
//! itself up and becomes the program; then the first becomes the supervisor. Until then neither may allocate or take a
//! lock, nor use those calls of libc that reach every thread, such as `setuid`.

#![expect(unsafe_code, reason = "std has no way to run code in a new process without fork")]

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use eyrie_os_user::as_root;
use nix::errno::Errno;
use nix::libc;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{self, Pid, Signal};

use crate::setup::{ChildSetup, StepFailure};
use crate::{LaunchStep, tree};

const STACK: usize = 96 << 10;
const SIGNALS: c_int = 64;
const NO_FILE: RawFd = -1;

pub(crate) struct SupervisorFiles<'a> {
    pub(crate) image: BorrowedFd<'a>,
    pub(crate) socket: BorrowedFd<'a>,
    pub(crate) exit_file: Option<BorrowedFd<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct SpawnedPids {
    pub(crate) supervisor: Pid,
    pub(crate) program: Pid,
}

/// `setting_up` has the program's pid for as long as that has yet to reach its `exec`.
pub(crate) fn spawn(
    setup: &ChildSetup,
    files: &SupervisorFiles,
    setting_up: &AtomicI32,
) -> Result<SpawnedPids, StepFailure> {
    let arguments = pointers(&setup.arguments);
    let environment = pointers(&setup.environment);
    let mut kept = setup.descriptors();
    kept.extend([files.image, files.socket].iter().chain(&files.exit_file).map(AsRawFd::as_raw_fd));
    kept.sort_unstable();
    let failure = Cell::new(None);
    let program = Cell::new(None);

    let mut become_program = || {
        setting_up.store(process::getpid().as_raw_pid(), SeqCst);
        let Err(why) = setup.run().and_then(|()| {
            SigSet::empty().thread_set_mask().map_err(|why| (LaunchStep::Start, why.into()))?;
            // SAFETY: both lists end with a null pointer, and their strings outlive the call.
            unsafe { libc::execve(setup.program.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
            Err::<Infallible, _>((LaunchStep::Execute, io::Error::last_os_error()))
        });
        failure.set(Some(why));
    };
    let mut program_stack = Box::new_uninit_slice(STACK);
    let mut become_supervisor = || {
        let started = detach(&kept).and_then(|()| vfork(setup.namespaces(), &mut program_stack, &mut become_program));
        setting_up.store(0, SeqCst);
        let why = match (started, failure.take()) {
            (Err(why), _) => (LaunchStep::Start, why),
            (Ok(pid), Some(why)) => {
                tree::reap(pid);
                why
            }
            (Ok(pid), None) => {
                program.set(Some(pid));
                let Err(why) = execute_supervisor(files, pid);
                let _ = process::kill_process(pid, Signal::KILL);
                (LaunchStep::Start, why)
            }
        };
        failure.set(Some(why));
    };
    let supervisor =
        start_child(CloneFlags::empty(), &mut become_supervisor).map_err(|why| (LaunchStep::Start, why))?;
    if let Some(orphan) = Pid::from_raw(setting_up.swap(0, SeqCst)) {
        // Somebody has killed the supervisor, and its child may still be using this thread's memory.
        tree::signal(&[orphan], Signal::KILL);
        tree::reap(supervisor);
        tree::reap(orphan);
        return Err((LaunchStep::Start, Errno::EINTR.into()));
    }
    match (program.get(), failure.take()) {
        (Some(program), None) => {
            tree::register_supervisor(supervisor);
            Ok(SpawnedPids { supervisor, program })
        }
        (_, why) => {
            tree::reap(supervisor);
            Err(why.unwrap_or((LaunchStep::Start, Errno::EINTR.into())))
        }
    }
}

/// Runs `attempt` in a new process that then exits, to learn what the machine allows.
pub(crate) fn try_in_child(namespaces: CloneFlags, attempt: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let outcome = Cell::new(Some(Err(Errno::EINTR.into())));
    tree::reap(start_child(namespaces, &mut || outcome.set(Some(attempt())))?);
    outcome.take().unwrap_or(Ok(()))
}

/// The child has root's rights if the daemon can have them, and every signal blocked, so that none of this process's
/// handlers runs in it.
fn start_child(namespaces: CloneFlags, work: &mut dyn FnMut()) -> io::Result<Pid> {
    let mut stack = Box::new_uninit_slice(STACK);
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = as_root(|| vfork(namespaces, &mut stack, work));
    before.thread_set_mask()?;
    started?
}

/// Returns when the child has called `exec` or has ended.
fn vfork(namespaces: CloneFlags, stack: &mut [MaybeUninit<u8>], mut work: &mut dyn FnMut()) -> io::Result<Pid> {
    extern "C" fn enter(work: *mut c_void) -> c_int {
        // SAFETY: it is the pointer that is passed below, and the parent does not run meanwhile.
        unsafe { (*work.cast::<&mut dyn FnMut()>())() };
        127
    }
    let top = stack.as_mut_ptr_range().end.map_addr(|address| address & !15);
    let flags = (namespaces | CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK).bits() | libc::SIGCHLD;
    // SAFETY: this thread sleeps until the child has left the shared memory, so the stack and all that the child borrows
    // outlast it. The child takes no lock and allocates nothing.
    let pid = Errno::result(unsafe { libc::clone(enter, top.cast(), flags, (&raw mut work).cast()) })?;
    Pid::from_raw(pid).ok_or(Errno::ESRCH.into())
}

/// Sheds what came from the daemon and from whoever started that: files, handlers, ignored signals, terminal and umask.
fn detach(kept: &[RawFd]) -> io::Result<()> {
    let mut first = 3;
    for file in kept.iter().copied().chain([RawFd::MAX]) {
        if file > first {
            // SAFETY: the table of descriptors is the new process's own, and it uses none of these again. Kernels before
            // 5.9 lack the call, and there the files are closed by the `exec`.
            unsafe { libc::syscall(libc::SYS_close_range, first, file - 1, 0) };
        }
        first = first.max(file.saturating_add(1));
    }
    // Zeros are the default action in the kernel's `struct sigaction`. libc's wrapper would refuse the two signals that it
    // keeps for itself, which `posix_spawn` leaves ignored.
    let default = [0_u64; 4];
    for signal in 1..=SIGNALS {
        // SAFETY: the table of handlers is the new process's own, and `default` is as large as the kernel reads.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default, null::<c_void>(), size_of::<u64>()) };
    }
    process::setsid()?;
    process::chdir(c"/")?;
    process::umask(Mode::from_raw_mode(0o022));
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Its command line does not have Eyrie's name, so that a `pkill -HUP eyrie` evicts no job.
fn execute_supervisor(files: &SupervisorFiles, program: Pid) -> io::Result<Infallible> {
    let null_device = open(c"/dev/null", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    dup2_stdin(files.socket)?;
    dup2_stderr(&null_device)?;
    files.exit_file.map_or_else(|| dup2_stdout(&null_device), dup2_stdout)?;
    let mut pid = [0; 12];
    write!(&mut pid[..], "{}", program.as_raw_pid())?;
    let arguments = [c"job-supervisor".as_ptr(), pid.as_ptr().cast(), null()];
    let environment = [null::<c_char>()];
    // SAFETY: both lists end with a null pointer, and a pid is shorter than its buffer of zeros.
    unsafe { libc::fexecve(files.image.as_raw_fd(), arguments.as_ptr(), environment.as_ptr()) };
    Err(io::Error::last_os_error())
}

/// Marks to be closed at an `exec` all descriptors but the standard streams, such as those of the daemon's own starter.
pub(crate) fn keep_inherited_files_from_programs() {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for file in entries.map(|entry| entry.file_name().to_str().and_then(|name| name.parse().ok()).unwrap_or(NO_FILE)) {
        if file > 2 {
            // SAFETY: it sets a flag that every descriptor of Eyrie's own has already.
            unsafe { libc::fcntl(file, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
}

/// Gives the calling process an empty session keyring.
pub(crate) fn leave_session_keyring() -> Result<(), Errno> {
    // SAFETY: a null name asks for a keyring without one.
    let joined = unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, null::<c_char>()) };
    match Errno::result(joined) {
        // The kernel or a container's filter has no keyrings, so the job cannot use the old one either.
        Ok(_) | Err(Errno::ENOSYS | Errno::EPERM) => Ok(()),
        Err(why) => Err(why),
    }
}

/// With the mounts below it. Kernels before 5.12 lack the call.
pub(crate) fn make_mounts_read_only(path: &std::ffi::CStr) -> Result<(), Errno> {
    const MOUNT_ATTR_RDONLY: u64 = 1;
    let change = [MOUNT_ATTR_RDONLY, 0, 0, 0];
    // SAFETY: `change` is laid out as `struct mount_attr`, and its size is passed with it.
    let done = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            libc::AT_RECURSIVE,
            &change,
            size_of_val(&change),
        )
    };
    Errno::result(done).map(drop)
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([null()]).collect()
}
