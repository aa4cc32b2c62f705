//! A temporary folder for a startd that has no lasting `EXECUTE`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::Uid;
use tempfile::TempDir;

const PREFIX: &str = "eyrie-work-";

/// A folder with an `execute` subfolder. Dropping it removes the folder.
pub struct TempWorkFolder {
    folder: TempDir,
    /// It tells others that the folder is in use.
    _lock: File,
}

impl TempWorkFolder {
    /// Makes a new folder. It first clears away those of this user whose process has crashed.
    pub fn new(within: &Path) -> io::Result<Self> {
        let within = within.canonicalize()?;
        for entry in fs::read_dir(&within).into_iter().flatten().flatten() {
            let is_ours = entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == Uid::current().as_raw());
            // It gets its subfolder only once it is locked.
            let execute = entry.path().join("execute");
            if is_ours && execute.exists() && File::open(entry.path()).is_ok_and(|lock| lock.try_lock().is_ok()) {
                eyrie_exec::scratch::clear_jobs(&execute);
                // What cannot be removed is tried again by the next one.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(within)?;
        let lock = File::open(&folder)?;
        // Some network file systems have no locks, and nothing is ever cleared there.
        let _ = lock.lock();
        let work_folder = Self { folder, _lock: lock };
        fs::create_dir(work_folder.execute())?;
        // Under root, the jobs' user must get through.
        for path in [work_folder.path(), &work_folder.execute()] {
            fs::set_permissions(path, PermissionsExt::from_mode(0o711))?;
        }
        Ok(work_folder)
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn execute(&self) -> PathBuf {
        self.path().join("execute")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_one_clears_what_a_crash_left_and_spares_what_is_in_use() {
        let within = tempfile::tempdir().unwrap();
        let crashed = within.path().join("eyrie-work-old");
        let live = TempWorkFolder::new(within.path()).unwrap();
        fs::create_dir_all(crashed.join("execute/eyrie_1_0/data")).unwrap();
        let _next = TempWorkFolder::new(within.path()).unwrap();
        assert!(live.execute().exists() && !crashed.exists());
    }
}
