//! System calls for a new process that has yet to reach its `exec`. Only [`c_path`], which prepares for them, allocates.

#![expect(unsafe_code, reason = "libc has no wrappers for keyctl and mount_setattr")]

use std::ffi::{CStr, CString, c_char};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null;

use nix::errno::Errno;
use nix::libc;
use nix::mount::{MsFlags, mount};
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2, statvfs};

/// An argument of `mount` that is left out.
pub(crate) const NONE: Option<&CStr> = None;
/// The standard streams are set last. Until then, their numbers are a way to give `mount` a descriptor in place of a path.
pub(crate) const STDIN_PATH: &CStr = c"/proc/self/fd/0";
pub(crate) const STDOUT_PATH: &CStr = c"/proc/self/fd/1";

pub(crate) fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// Writes to a file of the kernel's, which takes its text in one call.
pub(crate) fn write_file(path: &CStr, text: &str) -> io::Result<()> {
    rustix::io::write(open(path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?, text.as_bytes())?;
    Ok(())
}

/// Opens a path only in order to name it, and fails if any part of it is a symbolic link.
pub(crate) fn open_without_links(folder: impl AsFd, path: &CStr) -> io::Result<OwnedFd> {
    Ok(openat2(folder, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

pub(crate) fn mount_empty_folder(target: &CStr) -> io::Result<()> {
    Ok(mount(Some(c"tmpfs"), target, Some(c"tmpfs"), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, Some(c"mode=755"))?)
}

/// Makes a mount read-only, and from Linux 5.12 on the mounts below it too.
pub(crate) fn make_read_only(target: &CStr) -> io::Result<()> {
    const MOUNT_ATTR_RDONLY: u64 = 1;
    let change = [MOUNT_ATTR_RDONLY, 0, 0, 0];
    // SAFETY: `change` is laid out as `struct mount_attr`, and its size is passed with it.
    let done = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            target.as_ptr(),
            libc::AT_RECURSIVE,
            &change,
            size_of_val(&change),
        )
    };
    match Errno::result(done) {
        Ok(_) => Ok(()),
        Err(Errno::ENOSYS | Errno::EPERM) => remount_read_only(target),
        Err(why) => Err(why.into()),
    }
}

/// Makes one mount read-only, and not those below it.
pub(crate) fn remount_read_only(target: &CStr) -> io::Result<()> {
    // A user namespace may not drop these flags, and `statvfs` has the same numbers for them as `mount`.
    let restrictions = MsFlags::from_bits_truncate(statvfs(target)?.f_flag.bits() as _)
        & (MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC);
    Ok(mount(NONE, target, NONE, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | restrictions, NONE)?)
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
