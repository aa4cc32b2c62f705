//! The supervisor's program, which is carried inside Eyrie's so that a glidein stays one file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{Access, AtFlags, CWD, MemfdFlags, SealFlags, accessat, fcntl_add_seals, memfd_create};

const IMAGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/supervisor"));

/// Puts the program in a file that has no name, and opens that for execution.
pub(crate) fn open() -> io::Result<OwnedFd> {
    in_memory().or_else(|_| on_disk())
}

fn in_memory() -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 do not know the flag, and need none.
    let made = memfd_create(c"job-supervisor", flags | MemfdFlags::EXEC);
    let mut file = File::from(made.or_else(|_| memfd_create(c"job-supervisor", flags))?);
    file.write_all(IMAGE)?;
    fcntl_add_seals(&file, SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    for_execution(&file)
}

/// This is for a machine that forbids programs in memory, with `vm.memfd_noexec`.
fn on_disk() -> io::Result<OwnedFd> {
    let mut file = tempfile::tempfile()?;
    file.write_all(IMAGE)?;
    file.set_permissions(fs::Permissions::from_mode(0o500))?;
    for_execution(&file)
}

/// The kernel executes no file that is open for writing.
fn for_execution(file: &File) -> io::Result<OwnedFd> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    accessat(CWD, &path, Access::EXEC_OK, AtFlags::EACCESS)?;
    Ok(File::open(path)?.into())
}
