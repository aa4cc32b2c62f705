//! Confining a job with Landlock; see landlock(7). A ruleset is built here, and enforced in the new process.

#![expect(unsafe_code, reason = "libc has no wrappers for Landlock, and the new process may not allocate")]

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::ptr::null;

use eyrie_os_user::as_root;
use nix::errno::Errno;
use nix::libc;
use rustix::fs::{Mode, OFlags, open};

use crate::socket_filter;
use crate::view::{FilesystemView, Isolation, PathAccess};

/// Before this version a job could empty its user's other files with `truncate`.
pub(crate) const FIRST_USABLE_VERSION: u32 = 3;
pub(crate) const FIRST_VERSION_WITH_SCOPES: u32 = 6;

const EXECUTE: u64 = 1 << 0;
const WRITE_FILE: u64 = 1 << 1;
const READ_FILE: u64 = 1 << 2;
const READ_DIR: u64 = 1 << 3;
const TRUNCATE: u64 = 1 << 14;
const READ: u64 = EXECUTE | READ_FILE | READ_DIR;
/// The rights that apply to anything but a folder.
const FILE_RIGHTS: u64 = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE;
/// All rights of the first usable version: those above, and making, removing and moving.
const ALL_RIGHTS: u64 = 2 * TRUNCATE - 1;
/// The scopes that forbid signals and abstract sockets to processes outside the job.
const SCOPES: u64 = 0b11;
const SIGNAL_SCOPE: u64 = 0b10;
/// The starts of the names in `/dev` that a job may use. Terminals and `/dev/shm` would be shared with the user's other programs.
const USABLE_DEVICES: [&str; 11] =
    ["accel", "dri", "full", "fuse", "infiniband", "kfd", "null", "nvidia", "random", "urandom", "zero"];

pub(crate) struct LandlockRuleset {
    file: OwnedFd,
    /// The rights on files that are refused unless a rule allows them.
    handled: u64,
}

#[repr(C, packed)]
struct PathBeneath {
    allowed: u64,
    parent: RawFd,
}

/// The version of the kernel's Landlock, or zero if it has none or has it turned off.
pub(crate) fn version() -> u32 {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, null::<u64>(), 0_usize, ASK_FOR_VERSION) }
        .try_into()
        .unwrap_or(0)
}

impl LandlockRuleset {
    /// Keeps a job from tracing or signalling other processes. It has no rule on files, which would forbid the job's own
    /// mounts, and so its containers.
    pub(crate) fn for_processes(version: u32) -> io::Result<Option<Self>> {
        (version >= FIRST_VERSION_WITH_SCOPES).then(|| Self::new(0, SCOPES)).transpose()
    }

    /// As [`Self::for_processes`], but the job may still use the machine's abstract sockets, as HTCondor's tools do. Any
    /// ruleset also closes those entries of other processes in `/proc` that need the right to trace them.
    pub(crate) fn for_shared_user(version: u32) -> io::Result<Option<Self>> {
        (version >= FIRST_VERSION_WITH_SCOPES).then(|| Self::new(0, SIGNAL_SCOPE)).transpose()
    }

    /// Isolates a job on a machine that cannot give it a root folder of its own.
    pub(crate) fn for_files(
        version: u32,
        view: &FilesystemView,
        isolation: &Isolation,
        secrets: &[PathBuf],
    ) -> io::Result<Self> {
        let handled = ALL_RIGHTS;
        let ruleset = Self::new(handled, if version >= FIRST_VERSION_WITH_SCOPES { SCOPES } else { 0 })?;
        as_root(|| {
            ruleset.allow(&view.scratch, handled)?;
            ruleset.allow("/proc".as_ref(), READ)?;
            for (path, access) in isolation.shared_paths() {
                let rights = if access == PathAccess::ReadOnly { READ } else { handled };
                // The daemon's program may have been replaced, and then only its link in /proc leads to it.
                let real = path.canonicalize().unwrap_or_else(|_| path.into());
                let withheld = isolation.withheld_from(view).filter(|folder| *folder != real);
                let denied = Vec::from_iter(withheld.chain(secrets.iter().map(PathBuf::as_path)));
                if !secrets.iter().any(|secret| real.starts_with(secret)) {
                    ruleset.allow_except(&real, rights, &denied)?;
                }
            }
            for entry in fs::read_dir("/dev")?.flatten() {
                let is_usable =
                    USABLE_DEVICES.iter().any(|start| entry.file_name().to_string_lossy().starts_with(start));
                if is_usable && !view.hidden_devices.contains(&entry.path()) {
                    ruleset.allow(&entry.path(), READ_DIR | READ_FILE | WRITE_FILE | TRUNCATE)?;
                }
            }
            io::Result::Ok(())
        })??;
        Ok(ruleset)
    }

    fn new(handled: u64, scopes: u64) -> io::Result<Self> {
        let attributes = [handled, 0, scopes];
        // SAFETY: `attributes` is laid out as `struct landlock_ruleset_attr`, whose newer fields an older kernel takes if
        // they are zero. The result is a new descriptor that nothing else owns.
        let file = unsafe {
            let made = libc::syscall(libc::SYS_landlock_create_ruleset, &attributes, size_of_val(&attributes), 0_u32);
            OwnedFd::from_raw_fd(Errno::result(made)? as RawFd)
        };
        Ok(Self { file, handled })
    }

    /// A rule covers all that is below its folder, so a folder with something denied in it is allowed entry by entry.
    fn allow_except(&self, path: &Path, rights: u64, denied: &[&Path]) -> io::Result<()> {
        if denied.contains(&path) {
            return Ok(());
        }
        if !denied.iter().any(|inner| inner.starts_with(path)) {
            return self.allow(path, rights);
        }
        self.allow(path, READ_DIR)?;
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let mut entries = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()));
        entries.try_for_each(|entry| self.allow_except(&entry.path(), rights, denied))
    }

    /// A path that cannot be opened is passed over, and so stays forbidden.
    fn allow(&self, path: &Path, rights: u64) -> io::Result<()> {
        const PATH_BENEATH: u32 = 1;
        let Ok(file) = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(File::from) else { return Ok(()) };
        let possible = if file.metadata()?.is_dir() { self.handled } else { self.handled & FILE_RIGHTS };
        let rule = PathBeneath { allowed: rights & possible, parent: file.as_raw_fd() };
        // SAFETY: `rule` is laid out as `struct landlock_path_beneath_attr`.
        let added = unsafe { libc::syscall(libc::SYS_landlock_add_rule, self.as_raw_fd(), PATH_BENEATH, &rule, 0_u32) };
        Errno::result(added)?;
        Ok(())
    }

    /// The new process calls this, and must have set `no_new_privs` or still have `CAP_SYS_ADMIN`.
    pub(crate) fn enforce(&self) -> io::Result<()> {
        // SAFETY: the call reads no memory.
        let done = unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.as_raw_fd(), 0_u32) };
        Errno::result(done)?;
        // Under rules on files, and no root folder of its own, the job still sees the machine's sockets.
        if self.handled == 0 { Ok(()) } else { socket_filter::enforce() }
    }
}

impl AsRawFd for LandlockRuleset {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
