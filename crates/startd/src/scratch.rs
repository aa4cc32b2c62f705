//! Jobs' scratch folders: making, measuring and removing them. All of it blocks.

use std::ffi::{CString, OsString};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Component, Path, PathBuf};

use eyrie_os_user::{OsUser, as_root};
use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, unlinkat};
use rustix::io::Errno;

use crate::process::tree::kill_marked;

const PREFIX: &str = "eyrie_";
/// The most entries of a folder that are measured, and how deep.
const MAX_MEASURED: i64 = 1_000_000;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Default)]
pub(crate) struct Size {
    pub(crate) kibibytes: i64,
    pub(crate) files: i64,
}

/// Gives the real path of `EXECUTE`, from which it has cleared what a crash left, and a lock for the startd to hold.
///
/// Startds may share the folder, and none clears it while another holds its lock.
pub(crate) fn prepare(execute: &Path) -> io::Result<(PathBuf, Option<File>)> {
    let execute = execute.canonicalize()?;
    if eyrie_host::is_simulated() {
        remove_leftovers(&leftovers(&execute));
        return Ok((execute, None));
    }
    let lock = File::open(&execute)?;
    if lock.try_lock().is_ok() {
        clear_jobs(&execute);
    }
    // Some network file systems have no locks.
    let _ = lock.lock_shared();
    let probe = new_path(&execute, 0);
    let execute = (execute, Some(lock));
    match make(&probe, &OsUser::own()) {
        Ok(()) => as_root(|| fs::remove_dir(probe))?.map(|()| execute),
        // The startd waits for room, and takes no job meanwhile.
        Err(why) if matches!(why.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => Ok(execute),
        Err(why) => Err(why),
    }
}

/// Kills and removes what the jobs of a startd that has crashed left in its `EXECUTE`.
pub fn clear_jobs(execute: &Path) {
    let old = leftovers(execute);
    if old.is_empty() {
        return;
    }
    tracing::info!("{} jobs were running when a startd last ended here; they are cleared away", old.len());
    kill_marked(&Vec::from_iter(old.iter().map(|folder| format!("_CONDOR_SCRATCH_DIR={}", folder.display()))));
    remove_leftovers(&old);
}

fn leftovers(execute: &Path) -> Vec<PathBuf> {
    let is_scratch = |entry: &fs::DirEntry| {
        entry.file_name().to_string_lossy().starts_with(PREFIX) && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    fs::read_dir(execute).into_iter().flatten().flatten().filter(is_scratch).map(|entry| entry.path()).collect()
}

fn remove_leftovers(folders: &[PathBuf]) {
    for folder in folders {
        if let Ok(found) = fs::symlink_metadata(folder) {
            remove(folder, &OsUser::bare(found.uid(), found.gid()));
        }
    }
}

pub(crate) fn new_path(execute: &Path, serial: u64) -> PathBuf {
    execute.join(format!("{PREFIX}{serial}_{:06x}", fastrand::u32(..1 << 24)))
}

/// The entry of `EXECUTE` in which `path` lies, unless that belongs to a job.
pub(crate) fn foreign_entry(execute: &Path, path: &Path) -> Option<OsString> {
    match path.strip_prefix(execute).ok()?.components().next()? {
        Component::Normal(name) if !name.as_encoded_bytes().starts_with(PREFIX.as_bytes()) => Some(name.into()),
        _ => None,
    }
}

/// Only the account may enter it.
pub(crate) fn make(folder: &Path, account: &OsUser) -> io::Result<()> {
    eyrie_host::disk::before_write(folder)?;
    as_root(|| {
        DirBuilder::new().mode(0o700).create(folder)?;
        let given = lchown(folder, Some(account.uid.as_raw()), Some(account.gid.as_raw()));
        // The first error is the one to report.
        given.inspect_err(|_| _ = fs::remove_dir(folder))
    })?
}

/// With the account's rights. It follows no link.
pub(crate) fn measure(folder: &Path) -> Size {
    let mut size = Size::default();
    let mut open = Vec::from_iter(fs::read_dir(folder));
    while let Some(next) = open.last_mut().map(Iterator::next).filter(|_| size.files < MAX_MEASURED) {
        let Some(Ok(entry)) = next else {
            open.pop();
            continue;
        };
        let Ok(found) = entry.metadata() else { continue };
        size = Size { kibibytes: size.kibibytes + found.blocks() as i64 / 2, files: size.files + 1 };
        open.extend((found.is_dir() && open.len() < MAX_DEPTH).then(|| fs::read_dir(entry.path()).ok()).flatten());
    }
    size
}

/// Whether it holds any file but those that are named, which lie at its top. It needs the account's rights.
pub(crate) fn holds_files_besides(folder: &Path, names: &[&str]) -> bool {
    let mut waiting = vec![folder.to_owned()];
    // So many folders are the job's own work too.
    for _ in 0..MAX_DEPTH {
        let Some(next) = waiting.pop() else { return false };
        for entry in fs::read_dir(&next).into_iter().flatten().flatten().take(MAX_DEPTH) {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push(entry.path());
            } else if next != folder || !names.iter().any(|name| entry.file_name() == *name) {
                return true;
            }
        }
    }
    true
}

/// What is in it goes with the account's rights, so no link that a job has left can do harm.
pub(crate) fn remove(folder: &Path, account: &OsUser) {
    crate::process::remove_exit_record(folder);
    let attempt = || account.act(|| empty(folder))?.and_then(|()| as_root(|| fs::remove_dir(folder))?);
    // A transfer that was cut short may still be writing its last file.
    let pause = |_| {
        if !eyrie_host::is_simulated() {
            std::thread::sleep(std::time::Duration::from_millis(200))
        }
    };
    if let Err(why) = attempt().map_err(pause).or_else(|()| attempt())
        && folder.exists()
    {
        tracing::warn!("cannot remove {}: {why}; remove it by hand", folder.display());
    }
}

/// Each subfolder is first moved to the top, so that no depth costs stack or descriptors.
fn empty(folder: &Path) -> io::Result<()> {
    let top = enter(CWD, &CString::new(folder.as_os_str().as_encoded_bytes())?)?;
    let mark = fastrand::u64(..);
    let mut moved = 0_u64;
    let name = |number| CString::new(format!("{mark:x}.{number}"));
    let clear = |folder: &OwnedFd, moved: &mut u64| {
        for entry in Dir::read_from(folder)? {
            let entry = entry?;
            let own = entry.file_name();
            let text = entry.file_name().to_string_lossy();
            if [".", ".."].contains(&&*text) || text.starts_with(&format!("{mark:x}.")) {
                continue;
            }
            match unlinkat(folder, own, AtFlags::empty()) {
                Err(Errno::ISDIR) if unlinkat(folder, own, AtFlags::REMOVEDIR).is_err() => {
                    // Moving a folder needs the right to write it.
                    let _ = chmodat(folder, own, Mode::RWXU, AtFlags::empty());
                    renameat(folder, own, &top, name(*moved)?)?;
                    *moved += 1;
                }
                Ok(()) | Err(Errno::ISDIR | Errno::NOENT) => {}
                Err(why) => return Err(io::Error::from(why)),
            }
        }
        Ok(())
    };
    clear(&top, &mut moved)?;
    let mut next = 0;
    while next < moved {
        clear(&enter(&top, &name(next)?)?, &mut moved)?;
        unlinkat(&top, name(next)?, AtFlags::REMOVEDIR)?;
        next += 1;
    }
    Ok(())
}

fn enter(parent: impl std::os::fd::AsFd, name: &CString) -> io::Result<OwnedFd> {
    let _ = chmodat(&parent, name, Mode::RWXU, AtFlags::empty());
    Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn empty_folders_and_the_named_files_are_nothing_of_a_jobs_own() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("var/tmp")).unwrap();
        fs::write(folder.path().join("ad"), "").unwrap();
        assert!(!holds_files_besides(folder.path(), &["ad"]));
        fs::write(folder.path().join("var/tmp/ad"), "").unwrap();
        assert!(holds_files_besides(folder.path(), &["ad"]));
    }

    #[test]
    fn a_folder_goes_however_deep_or_closed_and_what_its_links_lead_to_stays() {
        let execute = tempfile::tempdir().unwrap();
        let elsewhere = tempfile::tempdir().unwrap();
        let account = OsUser::own();
        let folder = new_path(execute.path(), 1);
        make(&folder, &account).unwrap();
        fs::write(elsewhere.path().join("kept"), [1; 100_000]).unwrap();
        symlink(elsewhere.path(), folder.join("link")).unwrap();
        fs::create_dir(folder.join("closed")).unwrap();
        fs::write(folder.join("closed/file"), [1; 8192]).unwrap();
        assert!(matches!(measure(&folder), Size { files: 3, kibibytes: 8..50 }));
        fs::set_permissions(folder.join("closed"), PermissionsExt::from_mode(0o0)).unwrap();
        let mut deepest = enter(CWD, &CString::new(folder.to_str().unwrap()).unwrap()).unwrap();
        for _ in 0..5000 {
            rustix::fs::mkdirat(&deepest, "d", Mode::RWXU).unwrap();
            deepest = enter(&deepest, &c"d".to_owned()).unwrap();
        }
        remove(&folder, &account);
        assert!(!folder.exists() && elsewhere.path().join("kept").exists());
    }
}
