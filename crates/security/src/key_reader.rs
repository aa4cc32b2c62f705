//! Reading files that only the user who started Eyrie may read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use nix::unistd::Uid;

const MAX_FILE: u64 = 64 << 20;

/// Errors name the file and say what is wrong with it.
pub trait KeyReader: Send + Sync {
    /// With `is_secret`, the file must belong to that user, and be closed to all others.
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, String>;

    /// The names of the plain files in a folder, in no order; none if it cannot be read.
    fn list(&self, folder: &Path) -> Vec<String>;
}

/// Reads with this process's own rights.
pub struct OwnRightsReader;

static KEY_READER: OnceLock<Box<dyn KeyReader>> = OnceLock::new();

/// For a process that is about to give up root: from now on `vault` reads its keys for it.
pub fn use_vault(key_reader: Box<dyn KeyReader>) {
    let _ = KEY_READER.set(key_reader);
}

pub(crate) fn key_reader() -> &'static dyn KeyReader {
    KEY_READER.get().map_or(&OwnRightsReader, Box::as_ref)
}

/// For files that are seldom closed to this process, and may be large.
pub(crate) fn read_public(path: &Path) -> Result<Vec<u8>, String> {
    OwnRightsReader.read(path, false).or_else(|_| key_reader().read(path, false))
}

impl KeyReader for OwnRightsReader {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, String> {
        let problem = |what: &dyn std::fmt::Display| format!("{}: {what}", path.display());
        let file = fs::metadata(path).map_err(|error| problem(&error))?;
        if !file.is_file() || file.len() > MAX_FILE {
            return Err(problem(&"it must be a plain file of at most 64 MiB"));
        }
        if is_secret && (file.uid() != Uid::current().as_raw() || file.mode() & 0o077 != 0 || file.len() == 0) {
            return Err(problem(&"it must belong to the user who starts Eyrie, have mode 0600, and not be empty"));
        }
        fs::read(path).map_err(|error| problem(&error))
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        let files = fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| entry.path().is_file());
        files.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }
}
