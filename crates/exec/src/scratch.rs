//! Jobs' scratch folders in `EXECUTE`: making, measuring and removing them. All of it blocks.

mod remove;

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use eyrie_host::is_simulated;
use eyrie_os_user::{OsUser, as_root};
pub use remove::{exit_file, remove};

use crate::{disk, tree};

/// The start of each scratch folder's name.
const NAME_PREFIX: &str = "eyrie_";
/// The most entries of a scratch folder that are measured, and how deep they may lie.
const MAX_MEASURED_FILES: i64 = 1_000_000;
const MAX_MEASURED_DEPTH: usize = 64;
/// A job that has made more folders than this, or a folder with more entries, has surely done work of its own.
const MAX_SEARCHED_ENTRIES: usize = 64;

/// The folder that `EXECUTE` names, while a startd uses it.
pub struct ExecuteDir {
    /// The path has no link in it.
    path: PathBuf,
    next_serial: AtomicU64,
    /// Startds may share the folder, and none clears it while another holds this lock.
    _lock: Option<File>,
}

#[derive(Clone, Copy, Default)]
pub struct FolderSize {
    pub kibibytes: i64,
    pub files: i64,
}

impl ExecuteDir {
    /// Clears away what a crash has left in the folder, and makes sure that scratch folders can be made there.
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = path.canonicalize()?;
        if is_simulated() {
            // A simulated startd has its folder to itself, and a lock would outlast its simulated crash.
            clear_jobs(&path);
            return Ok(Self { path, next_serial: AtomicU64::new(0), _lock: None });
        }
        let lock = File::open(&path)?;
        if lock.try_lock().is_ok() {
            clear_jobs(&path);
        }
        // Some network file systems have no locks.
        let _ = lock.lock_shared();
        let execute = Self { path, next_serial: AtomicU64::new(0), _lock: Some(lock) };
        let probe = execute.new_scratch_path();
        match create(&probe, &OsUser::own()) {
            Ok(()) => as_root(|| fs::remove_dir(probe))??,
            // The startd waits for room, and takes no job meanwhile.
            Err(why) if matches!(why.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {}
            Err(why) => return Err(why),
        }
        Ok(execute)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A path for one more scratch folder, which no job can guess.
    pub fn new_scratch_path(&self) -> PathBuf {
        let serial = self.next_serial.fetch_add(1, Relaxed);
        self.path.join(format!("{NAME_PREFIX}{serial}_{:06x}", fastrand::u32(..1 << 24)))
    }

    /// Makes a scratch folder for the user, writes in it and removes it, to learn whether a job could.
    pub fn try_scratch_folder(&self, user: &OsUser) -> io::Result<()> {
        let folder = self.new_scratch_path();
        create(&folder, user)?;
        let written = user.with_rights(|| disk::write_and_discard(&folder));
        as_root(|| fs::remove_dir(&folder))??;
        written?
    }
}

/// Makes a scratch folder that only `user` may enter.
pub fn create(folder: &Path, user: &OsUser) -> io::Result<()> {
    eyrie_host::disk::before_write(folder)?;
    as_root(|| {
        DirBuilder::new().mode(0o700).create(folder)?;
        let given = lchown(folder, Some(user.uid.as_raw()), Some(user.gid.as_raw()));
        if given.is_err() {
            // The first error is the one to report.
            let _ = fs::remove_dir(folder);
        }
        given
    })?
}

/// Kills and removes what the jobs of a startd that has crashed left in its `EXECUTE`.
pub fn clear_jobs(execute: &Path) {
    let is_scratch = |entry: &fs::DirEntry| {
        entry.file_name().to_string_lossy().starts_with(NAME_PREFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
    };
    let entries = fs::read_dir(execute).into_iter().flatten().flatten();
    let folders = Vec::from_iter(entries.filter(is_scratch).map(|entry| entry.path()));
    if folders.is_empty() {
        return;
    }
    tracing::info!(
        log = "STARTD",
        "{} jobs were running when a startd last ended here; they are cleared away",
        folders.len()
    );
    if !is_simulated() {
        let marks = folders.iter().map(|folder| format!("_CONDOR_SCRATCH_DIR={}", folder.display()));
        tree::kill_marked(&Vec::from_iter(marks));
    }
    for folder in folders {
        if let Ok(found) = fs::symlink_metadata(&folder) {
            remove(&folder, &OsUser::from_ids(found.uid(), found.gid()));
        }
    }
}

/// The name of the entry of `execute` in which `path` lies, unless that entry belongs to a job.
pub fn foreign_entry(execute: &Path, path: &Path) -> Option<OsString> {
    match path.strip_prefix(execute).ok()?.components().next()? {
        Component::Normal(name) if !name.as_encoded_bytes().starts_with(NAME_PREFIX.as_bytes()) => Some(name.into()),
        _ => None,
    }
}

/// Adds up all that is in a scratch folder, following no link. The caller must have the rights of the job's user.
pub fn measure(folder: &Path) -> FolderSize {
    let mut size = FolderSize::default();
    let mut open_folders = Vec::from_iter(fs::read_dir(folder));
    while size.files < MAX_MEASURED_FILES
        && let Some(deepest) = open_folders.last_mut()
    {
        let Some(Ok(entry)) = deepest.next() else {
            open_folders.pop();
            continue;
        };
        let Ok(metadata) = entry.metadata() else { continue };
        size.kibibytes += metadata.blocks() as i64 / 2;
        size.files += 1;
        if metadata.is_dir() && open_folders.len() < MAX_MEASURED_DEPTH {
            open_folders.extend(fs::read_dir(entry.path()));
        }
    }
    size
}

/// Whether the folder holds any file but those that are named, which lie at its top. The caller must have the rights of
/// the job's user.
pub fn holds_files_besides(folder: &Path, names: &[&str]) -> bool {
    let mut waiting = vec![folder.to_owned()];
    for _ in 0..MAX_SEARCHED_ENTRIES {
        let Some(next) = waiting.pop() else { return false };
        for entry in fs::read_dir(&next).into_iter().flatten().flatten().take(MAX_SEARCHED_ENTRIES) {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push(entry.path());
            } else if next != folder || !names.iter().any(|name| entry.file_name() == *name) {
                return true;
            }
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use rustix::fs::{Mode, OFlags, mkdirat, openat};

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
    fn a_trial_folder_leaves_nothing_and_fails_where_execute_is_gone() {
        let folder = tempfile::tempdir().unwrap();
        let execute = ExecuteDir::open(folder.path()).unwrap();
        execute.try_scratch_folder(&OsUser::own()).unwrap();
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        folder.close().unwrap();
        assert!(execute.try_scratch_folder(&OsUser::own()).is_err());
    }

    #[test]
    fn a_folder_goes_however_deep_or_closed_and_what_its_links_lead_to_stays() {
        let execute = tempfile::tempdir().unwrap();
        let elsewhere = tempfile::tempdir().unwrap();
        let user = OsUser::own();
        let folder = execute.path().join("scratch");
        create(&folder, &user).unwrap();
        fs::write(elsewhere.path().join("kept"), [1; 100_000]).unwrap();
        symlink(elsewhere.path(), folder.join("link")).unwrap();
        fs::create_dir(folder.join("closed")).unwrap();
        fs::write(folder.join("closed/file"), [1; 8192]).unwrap();
        assert!(matches!(measure(&folder), FolderSize { files: 3, kibibytes: 8..50 }));
        fs::set_permissions(folder.join("closed"), PermissionsExt::from_mode(0o0)).unwrap();
        let mut deepest = File::open(&folder).unwrap();
        for _ in 0..5000 {
            mkdirat(&deepest, "d", Mode::RWXU).unwrap();
            deepest = openat(&deepest, "d", OFlags::CLOEXEC, Mode::empty()).unwrap().into();
        }
        remove(&folder, &user);
        assert!(!folder.exists() && elsewhere.path().join("kept").exists());
    }
}
