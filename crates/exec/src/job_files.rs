//! Using files in a folder that a job controls, where any name may be a link or a pipe. All of it blocks.
//!
//! The caller must have the rights of the job's user.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

/// Opens a file for reading. It follows no link, and does not wait for the other end of a pipe.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)
}

/// Writes a new file in place of whatever has that name.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let mut file = File::create_new(path).or_else(|_| {
        fs::remove_file(path)?;
        File::create_new(path)
    })?;
    file.write_all(contents)
}

/// Writes a new file that only its owner may read.
pub fn create_private(path: &Path, contents: &[u8]) -> io::Result<()> {
    File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(contents)
}

/// Lets everybody execute a regular file, and leaves anything else as it is.
pub fn make_executable(path: &Path) -> io::Result<()> {
    let file = open(path)?;
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// The core file that the kernel has dumped in `folder` for this process, which started at about the Unix time `since`.
pub fn find_core_file(folder: &Path, pid: i32, since: i64) -> Option<PathBuf> {
    [folder.join(format!("core.{pid}")), folder.join("core")].into_iter().find(|path| is_core_file(path, since))
}

/// A user's own file or folder may be called `core` too, so the name proves nothing.
fn is_core_file(path: &Path, since: i64) -> bool {
    /// The ELF header's `e_type` of a core file, which follows 16 bytes of identity.
    const ET_CORE: [u8; 2] = 4_u16.to_ne_bytes();
    let Ok(mut file) = open(path) else { return false };
    let mut header = [0; 18];
    file.metadata().is_ok_and(|found| found.is_file() && found.mtime() >= since - 2)
        && file.read_exact(&mut header).is_ok()
        && header.starts_with(b"\x7fELF")
        && header.ends_with(&ET_CORE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fresh_dump_is_taken_for_a_core_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("core");
        for (kind, since, expected) in [(4_u16, 0, true), (4, eyrie_host::now() + 1000, false), (2, 0, false)] {
            fs::write(&path, [&b"\x7fELF"[..], &[0; 12], &kind.to_ne_bytes()].concat()).unwrap();
            assert_eq!(is_core_file(&path, since), expected);
        }
        assert!(!is_core_file(folder.path(), 0));
    }
}
