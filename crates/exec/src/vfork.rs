//! Running code in a new process without copying this one.
//!
//! `fork` would cost more than all else that a short job needs, and `posix_spawn` cannot set ids or mounts. So a new
//! process borrows this one's memory until its `exec`, while its parent waits. Until then it may neither allocate nor take
//! a lock, nor use those calls of libc that reach every thread, such as `setuid`.

#![expect(unsafe_code, reason = "std has no way to run code in a new process without fork")]

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;

use eyrie_os_user::as_root;
use nix::errno::Errno;
use nix::libc;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::process::Pid;

use crate::tree;

const STACK_BYTES: usize = 96 << 10;

/// Runs `work` in a new process, and returns when that has called `exec` or has ended.
///
/// The child has root's rights if the daemon can have them. It has every signal blocked, so that none of this process's
/// handlers runs in it.
pub(crate) fn start_child(namespaces: CloneFlags, work: &mut dyn FnMut()) -> io::Result<Pid> {
    let mut stack = new_stack();
    let mask_before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let started = as_root(|| vfork(namespaces, &mut stack, work));
    mask_before.thread_set_mask()?;
    started?
}

/// Runs `attempt` in a new process that then exits, to learn what the machine allows.
pub(crate) fn try_in_child(namespaces: CloneFlags, attempt: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let outcome = Cell::new(None);
    tree::reap(start_child(namespaces, &mut || outcome.set(Some(attempt())))?);
    // A child that was killed has left no outcome.
    outcome.take().unwrap_or(Err(Errno::EINTR.into()))
}

pub(crate) fn new_stack() -> Box<[MaybeUninit<u8>]> {
    Box::new_uninit_slice(STACK_BYTES)
}

/// The bare call behind [`start_child`]. It does not allocate, so a child can use it to start another.
pub(crate) fn vfork(
    namespaces: CloneFlags,
    stack: &mut [MaybeUninit<u8>],
    mut work: &mut dyn FnMut(),
) -> io::Result<Pid> {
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
