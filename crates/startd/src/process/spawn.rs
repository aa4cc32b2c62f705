//! Making a process without copying this one.
//!
//! `fork` would cost more than all else that a short job needs, and `posix_spawn` cannot set ids or mounts. So the new process
//! borrows this one's memory until its `exec`, while the calling thread waits.

#![expect(unsafe_code, reason = "std has no way to run code in a new process without fork")]

use std::convert::Infallible;
use std::ffi::{CStr, CString, c_char};
use std::io;
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use nix::libc;
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::{Pid, WaitOptions, waitpid};

const STACK: usize = 128 << 10;
const SIGNALS: i32 = 64;

/// `setup` runs in the new process, which is in the `namespaces`. It may only make system calls, and not those of libc that
/// reach every thread, such as `setuid`. Its error's number is the one that comes back.
pub(super) fn spawn(
    namespaces: CloneFlags,
    setup: &dyn Fn() -> io::Result<()>,
    program: &CStr,
    arguments: &[CString],
    environment: &[CString],
) -> io::Result<Pid> {
    let pointers =
        |all: &[CString]| Vec::<*const c_char>::from_iter(all.iter().map(|one| one.as_ptr()).chain([null()]));
    let (arguments, environment, failure) = (pointers(arguments), pointers(environment), AtomicI32::new(0));
    let start = || -> io::Result<Infallible> {
        setup()?;
        // SAFETY: the table of handlers is the new process's own.
        (1..=SIGNALS).for_each(|signal| _ = unsafe { libc::signal(signal, libc::SIG_DFL) });
        SigSet::empty().thread_set_mask()?;
        // SAFETY: both lists end with a null pointer, and their strings outlive the call.
        unsafe { libc::execve(program.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
        Err(io::Error::last_os_error())
    };
    let child = Box::new(|| {
        let Err(why) = start();
        failure.store(why.raw_os_error().unwrap_or(libc::EINVAL), SeqCst);
        127
    });
    // None of this process's handlers may run in the new one.
    let (mut stack, before) = (vec![0; STACK], SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?);
    let flags = namespaces | CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    // SAFETY: this thread sleeps until the child has left the shared memory, so the stack and all that the child borrows
    // outlast it. The child takes no lock, allocates nothing, and writes only `failure` and this thread's `errno`.
    let cloned = unsafe { clone(child, &mut stack, flags, Some(libc::SIGCHLD)) };
    before.thread_set_mask()?;
    let pid = Pid::from_raw(cloned?.as_raw()).ok_or(io::ErrorKind::InvalidData)?;
    match failure.load(SeqCst) {
        0 => Ok(pid),
        number => {
            let _ = waitpid(Some(pid), WaitOptions::empty());
            Err(io::Error::from_raw_os_error(number))
        }
    }
}

/// For `setup` alone: closes all but the standard streams. Kernels before 5.9 lack the call.
pub(super) fn close_others() {
    // SAFETY: the table of descriptors is the new process's own, and it uses none of them again.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}
