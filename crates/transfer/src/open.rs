//! Opening a path that a user chose, in a process that also works for other users.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, PROC_SUPER_MAGIC, ResolveFlags, fstatfs, openat, openat2};
use rustix::io::{Errno, Result};

/// Opens a path that a user chose. The kernel lets a thread at its own process's files in `/proc` whatever its ids, so
/// this opens none of them. Nor does it follow a link of `/proc/self/fd`, which would lead to whatever this process has
/// open for other users, past the folders that keep those files private.
pub fn open_as_user(folder: impl AsFd, path: impl AsRef<Path>, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let file = open(folder.as_fd(), path.as_ref(), flags, mode, ResolveFlags::NO_MAGICLINKS)?;
    if fstatfs(&file).is_ok_and(|disk| disk.f_type == PROC_SUPER_MAGIC) && !describes_the_machine(&file) {
        return Err(Errno::ACCESS);
    }
    Ok(file)
}

/// Opens an absolute path that had no links in it, unless one has appeared since.
pub(crate) fn open_resolved(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    open(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Where an open file is, with no link in the path.
pub(crate) fn real_path(file: impl AsFd) -> io::Result<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))
}

/// Such as `/proc/cpuinfo`, and unlike what is in a process's folder.
fn describes_the_machine(file: &OwnedFd) -> bool {
    let Ok(path) = real_path(file) else { return false };
    path.strip_prefix("/proc").is_ok_and(|name| !name.as_os_str().as_bytes().first().is_some_and(u8::is_ascii_digit))
}

fn open(folder: BorrowedFd, path: &Path, flags: OFlags, mode: Mode, links: ResolveFlags) -> Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { mode } else { Mode::empty() };
    let flags = flags | OFlags::CLOEXEC;
    match openat2(folder, path, flags, mode, links) {
        // Linux before 5.6 lacks the call, and older containers' filters answer that it is not permitted.
        Err(Errno::NOSYS | Errno::PERM) => open_by_steps(folder, path, flags, mode, links),
        opened => opened,
    }
}

/// What `openat2` does, without it. Links are read as text first, so that none leads past a closed folder.
fn open_by_steps(folder: BorrowedFd, path: &Path, flags: OFlags, mode: Mode, links: ResolveFlags) -> Result<OwnedFd> {
    let errno = |error: io::Error| Errno::from_io_error(&error).unwrap_or(Errno::INVAL);
    let mut path = if path.is_absolute() { path.to_owned() } else { real_path(folder).map_err(errno)?.join(path) };
    if links != ResolveFlags::NO_SYMLINKS {
        let keeps_last = flags.contains(OFlags::NOFOLLOW) || flags.contains(OFlags::CREATE) && !path.exists();
        path = match path.parent().zip(path.file_name()).filter(|_| keeps_last) {
            Some((parent, name)) => parent.canonicalize().map_err(errno)?.join(name),
            None => path.canonicalize().map_err(errno)?,
        };
    }
    let mut parts = path.iter();
    let last = parts.next_back().ok_or(Errno::NOENT)?;
    let mut reached: Option<OwnedFd> = None;
    for part in parts {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        reached = Some(openat(reached.as_ref().map_or(CWD, AsFd::as_fd), part, flags, Mode::empty())?);
    }
    openat(reached.as_ref().map_or(CWD, AsFd::as_fd), last, flags | OFlags::NOFOLLOW, mode)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_link_is_followed_unless_it_leads_to_this_processs_own_files() {
        let folder = tempfile::tempdir().unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let process = std::process::id();
        let cases = [
            (file.path().display().to_string(), true),
            ("/proc/version".into(), true),
            (format!("/proc/self/fd/{}", file.as_raw_fd()), false),
            ("/proc/self/maps".into(), false),
            ("/proc/thread-self/status".into(), false),
            (format!("/proc/{process}/task/{process}/environ"), false),
            ("/proc/net/../cmdline".into(), false),
            ("/proc/self".into(), false),
        ];
        for (number, (target, opens)) in cases.into_iter().enumerate() {
            let link = folder.path().join(number.to_string());
            symlink(&target, &link).unwrap();
            assert_eq!(open_as_user(CWD, &link, OFlags::RDONLY, Mode::empty()).is_ok(), opens, "{target}");
        }
    }

    #[test]
    fn without_openat2_links_are_followed_and_refused_alike() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::fs::create_dir(top.join("real")).unwrap();
        symlink("real", top.join("link")).unwrap();
        symlink("file", top.join("real/alias")).unwrap();
        let unnamed = tempfile::tempfile().unwrap();
        let by_steps = |name: &str, flags, links| open_by_steps(CWD, &top.join(name), flags, Mode::RUSR, links).is_ok();

        assert!(by_steps("link/file", OFlags::WRONLY | OFlags::CREATE, ResolveFlags::NO_MAGICLINKS));
        assert!(by_steps("link/alias", OFlags::RDONLY, ResolveFlags::NO_MAGICLINKS));
        assert!(by_steps("real/file", OFlags::RDONLY, ResolveFlags::NO_SYMLINKS));
        assert!(!by_steps("link/alias", OFlags::RDONLY | OFlags::NOFOLLOW, ResolveFlags::NO_MAGICLINKS));
        assert!(!by_steps("link/file", OFlags::RDONLY, ResolveFlags::NO_SYMLINKS));
        assert!(!by_steps("real/alias", OFlags::RDONLY, ResolveFlags::NO_SYMLINKS));
        let magic = format!("/proc/self/fd/{}", unnamed.as_raw_fd());
        assert!(!by_steps(&magic, OFlags::RDONLY, ResolveFlags::NO_MAGICLINKS));
    }
}
