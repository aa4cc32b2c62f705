//! Making a supervisor and its program.
//!
//! Two new processes borrow this one's memory, under the rules in `vfork`. The first starts the second, which sets itself
//! up and becomes the program. The first then becomes the supervisor.

#![expect(unsafe_code, reason = "the new processes may not allocate, as the safe wrappers of these calls do")]

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use nix::errno::Errno;
use nix::libc;
use nix::sched::CloneFlags;
use nix::sys::signal::SigSet;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::fs::{Mode, OFlags, open};
use rustix::process::{self, Pid, Signal};

use crate::child_setup::ChildSetup;
use crate::launch::{LaunchStep, StepFailure};
use crate::tree;
use crate::vfork::{new_stack, start_child, vfork};

const LAST_SIGNAL: c_int = 64;

/// The supervisor's own program, its socket to the daemon, and the file in which it records the exit.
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

/// Starts both processes, and blocks until each has reached its `exec`.
///
/// `setting_up` has the program's pid for as long as that has yet to reach its `exec`.
pub(crate) fn spawn(
    setup: &ChildSetup,
    files: &SupervisorFiles,
    setting_up: &AtomicI32,
) -> Result<SpawnedPids, StepFailure> {
    let arguments = null_terminated(&setup.arguments);
    let environment = null_terminated(&setup.environment);
    let mut kept = setup.descriptors();
    kept.extend([files.image, files.socket].iter().chain(&files.exit_file).map(AsRawFd::as_raw_fd));
    kept.sort_unstable();
    // The new processes share this thread's memory, so they report through these cells.
    let failure = Cell::new(None);
    let program = Cell::new(None);

    let execute_program = || -> Result<Infallible, StepFailure> {
        setup.run()?;
        SigSet::empty().thread_set_mask().map_err(|why| LaunchStep::Start.failed(why))?;
        // SAFETY: both lists end with a null pointer, and their strings outlive the call.
        unsafe { libc::execve(setup.program.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
        Err(LaunchStep::Execute.failed(io::Error::last_os_error()))
    };
    let mut become_program = || {
        setting_up.store(process::getpid().as_raw_pid(), SeqCst);
        let Err(why) = execute_program();
        failure.set(Some(why));
    };
    let mut program_stack = new_stack();
    let mut become_supervisor = || {
        let started = detach(&kept).and_then(|()| vfork(setup.namespaces(), &mut program_stack, &mut become_program));
        setting_up.store(0, SeqCst);
        let why = match (started, failure.take()) {
            (Err(why), _) => LaunchStep::Start.failed(why),
            (Ok(pid), Some(why)) => {
                tree::reap(pid);
                why
            }
            (Ok(pid), None) => {
                program.set(Some(pid));
                let Err(why) = execute_supervisor(files, pid);
                // The program may have ended already.
                let _ = process::kill_process(pid, Signal::KILL);
                LaunchStep::Start.failed(why)
            }
        };
        failure.set(Some(why));
    };
    let supervisor =
        start_child(CloneFlags::empty(), &mut become_supervisor).map_err(|why| LaunchStep::Start.failed(why))?;
    if let Some(orphan) = Pid::from_raw(setting_up.swap(0, SeqCst)) {
        // Somebody has killed the supervisor, and its child may still be using this thread's memory.
        tree::signal(&[orphan], Signal::KILL);
        tree::reap(supervisor);
        tree::reap(orphan);
        return Err(LaunchStep::Start.failed(Errno::EINTR));
    }
    match (program.get(), failure.take()) {
        (Some(program), None) => {
            tree::register_supervisor(supervisor);
            Ok(SpawnedPids { supervisor, program })
        }
        (_, why) => {
            tree::reap(supervisor);
            Err(why.unwrap_or(LaunchStep::Start.failed(Errno::EINTR)))
        }
    }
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
    for signal in 1..=LAST_SIGNAL {
        // SAFETY: the table of handlers is the new process's own, and `default` is as large as the kernel reads.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default, null::<c_void>(), size_of::<u64>()) };
    }
    process::setsid()?;
    process::chdir(c"/")?;
    process::umask(Mode::from_raw_mode(0o022));
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// The supervisor's command line does not have Eyrie's name, so that a `pkill -HUP eyrie` evicts no job.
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

/// Marks to be closed at an `exec` all descriptors but the standard streams, such as those of whoever started the daemon.
pub(crate) fn keep_inherited_files_from_programs() {
    for entry in std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten() {
        if let Some(file @ 3..) = entry.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()) {
            // SAFETY: it sets a flag that every descriptor of Eyrie's own has already.
            unsafe { libc::fcntl(file, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
}

fn null_terminated(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([null()]).collect()
}
