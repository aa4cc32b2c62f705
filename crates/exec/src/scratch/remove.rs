//! Removing a scratch folder, whatever its job has done to it.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use eyrie_os_user::{OsUser, as_root};
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, unlinkat};
use rustix::io::Errno;
use rustix::path::Arg;

/// A transfer that was cut short may still be writing its last file, so a removal that fails is repeated after this long.
const REMOVAL_RETRY_PAUSE: Duration = Duration::from_millis(200);

/// Where the supervisor of the job in this scratch folder records its exit. It lies beside the folder, out of the job's reach.
pub fn exit_file(scratch: &Path) -> PathBuf {
    scratch.with_extension("exit")
}

/// Removes a scratch folder and its exit file, and logs a failure.
///
/// What is in the folder is removed with the rights of the job's user, so no link that the job has left can do harm.
pub fn remove(folder: &Path, user: &OsUser) {
    // There is no exit file if the job never started.
    let _ = as_root(|| fs::remove_file(exit_file(folder)));
    let attempt = || {
        user.with_rights(|| FolderEmptier::empty(folder))??;
        as_root(|| fs::remove_dir(folder))?
    };
    if attempt().is_ok() {
        return;
    }
    if !eyrie_host::is_simulated() {
        std::thread::sleep(REMOVAL_RETRY_PAUSE);
    }
    if let Err(why) = attempt()
        && folder.exists()
    {
        tracing::warn!(log = "STARTD", "cannot remove {}: {why}; remove it by hand", folder.display());
    }
}

/// Empties a folder of any depth. Each subfolder is first moved to the top, so that depth costs no stack or descriptors.
struct FolderEmptier {
    top: OwnedFd,
    /// A moved folder's name is this and a number. It is random, so that it is none of the job's names.
    name_prefix: String,
    moved: u64,
}

impl FolderEmptier {
    fn empty(folder: &Path) -> io::Result<()> {
        let top = open_folder(CWD, folder)?;
        let entries = Dir::read_from(&top)?;
        let mut emptier = Self { top, name_prefix: format!("{:x}.", fastrand::u64(..)), moved: 0 };
        emptier.clear(entries)?;
        let mut next = 0;
        while next < emptier.moved {
            let name = emptier.moved_name(next);
            emptier.clear(Dir::new(open_folder(&emptier.top, &name)?)?)?;
            unlinkat(&emptier.top, &name, AtFlags::REMOVEDIR)?;
            next += 1;
        }
        Ok(())
    }

    /// Removes the files and the empty folders among `entries`, and moves the other folders to the top.
    fn clear(&mut self, mut entries: Dir) -> io::Result<()> {
        while let Some(entry) = entries.read() {
            let entry = entry?;
            let name = entry.file_name();
            if ![c".", c".."].contains(&name) && !name.to_bytes().starts_with(self.name_prefix.as_bytes()) {
                self.remove_entry(entries.fd()?, name)?;
            }
        }
        Ok(())
    }

    fn remove_entry(&mut self, folder: impl AsFd + Copy, name: &CStr) -> io::Result<()> {
        match unlinkat(folder, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => return Ok(()),
            Err(Errno::ISDIR) => {}
            Err(why) => return Err(why.into()),
        }
        if unlinkat(folder, name, AtFlags::REMOVEDIR).is_err() {
            // Moving a folder needs the right to write it. If that cannot be had, the move says so.
            let _ = chmodat(folder, name, Mode::RWXU, AtFlags::empty());
            renameat(folder, name, &self.top, self.moved_name(self.moved))?;
            self.moved += 1;
        }
        Ok(())
    }

    fn moved_name(&self, number: u64) -> String {
        format!("{}{number}", self.name_prefix)
    }
}

/// Opens a folder that the job may have closed to itself.
fn open_folder(parent: impl AsFd, name: impl Arg + Copy) -> io::Result<OwnedFd> {
    // If the mode cannot be changed and has to be, opening fails.
    let _ = chmodat(&parent, name, Mode::RWXU, AtFlags::empty());
    Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}
