//! A seccomp filter that keeps a job from making Unix sockets; see seccomp(2).
//!
//! Landlock does not guard `connect`, so without this a job could have its user's own systemd, tmux or ssh-agent act for it.

#![expect(unsafe_code, reason = "libc has no wrapper for seccomp, and the new process may not allocate")]

use std::io;

use nix::errno::Errno;
use nix::libc::{self, sock_filter};

/// `AUDIT_ARCH_*` of the processors for which the filter is right. They are little-endian, and have no `socketcall`.
pub(crate) const ARCHITECTURE: Option<u32> = if cfg!(target_arch = "x86_64") {
    Some(0xc000_003e)
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some(0xc000_00b7)
} else {
    None
};

/// Offsets in `struct seccomp_data`.
const CALL: u32 = 0;
const CALLERS_ARCHITECTURE: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;
const SECOND_ARGUMENT: u32 = 24;
/// The calls of the x32 interface have other numbers, from here on.
const FOREIGN_CALLS: u32 = 0x4000_0000;
const SOCKET_TYPE: u32 = 0xf;

/// The new process calls this, and must have set `no_new_privs`.
pub(crate) fn enforce() -> io::Result<()> {
    let step = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset| step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset);
    // The two counts are of the steps that are passed over if the test holds, and if it does not.
    let jump = |test, value, jt, jf| sock_filter { jt, jf, ..step(libc::BPF_JMP | test | libc::BPF_K, value) };
    let allow = step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW);
    let refuse = step(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | libc::EACCES as u32);
    let mut steps = [
        load(CALLERS_ARCHITECTURE),
        jump(libc::BPF_JEQ, ARCHITECTURE.ok_or(Errno::ENOSYS)?, 1, 0),
        refuse,
        load(CALL),
        jump(libc::BPF_JGE, FOREIGN_CALLS, 1, 0),
        // An io_uring makes sockets without a system call.
        jump(libc::BPF_JEQ, libc::SYS_io_uring_setup as u32, 0, 1),
        refuse,
        jump(libc::BPF_JEQ, libc::SYS_socket as u32, 0, 4),
        load(FIRST_ARGUMENT),
        jump(libc::BPF_JEQ, libc::AF_UNIX as u32, 0, 1),
        refuse,
        allow,
        // A pair of datagram sockets can be connected anew, and the other kinds cannot.
        jump(libc::BPF_JEQ, libc::SYS_socketpair as u32, 0, 5),
        load(SECOND_ARGUMENT),
        step(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, SOCKET_TYPE),
        jump(libc::BPF_JEQ, libc::SOCK_STREAM as u32, 2, 0),
        jump(libc::BPF_JEQ, libc::SOCK_SEQPACKET as u32, 1, 0),
        refuse,
        allow,
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: `filter` points to as many steps as it says, and the kernel copies them.
    let done = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER), &filter) };
    Errno::result(done)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use nix::sched::CloneFlags;
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket, socketpair};

    use super::*;

    #[test]
    fn only_unix_sockets_that_could_reach_others_are_refused() {
        let outcomes = std::cell::Cell::new([false; 4]);
        let filtered = crate::vfork::try_in_child(CloneFlags::empty(), || {
            rustix::thread::set_no_new_privs(true)?;
            enforce()?;
            let one = |family| socket(family, SockType::Stream, SockFlag::empty(), None).is_ok();
            let pair = |kind| socketpair(AddressFamily::Unix, kind, None, SockFlag::SOCK_CLOEXEC).is_ok();
            outcomes.set([
                one(AddressFamily::Inet),
                one(AddressFamily::Unix),
                pair(SockType::Stream),
                pair(SockType::Datagram),
            ]);
            Ok(())
        });
        assert_eq!(filtered.ok().map(|()| outcomes.get()), ARCHITECTURE.map(|_| [true, false, true, false]));
    }
}
