//! Reading the files of keys, tokens and certificates, which often only the user who started Eyrie may read. A process
//! that gives up root installs a [`KeyReader`] that can still reach them.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::unistd::Uid;

const MAX_FILE: u64 = 64 << 20;

/// Reads credentials on behalf of this process.
pub trait KeyReader: Send + Sync {
    /// Reads a whole file. With `is_secret`, the file must belong to the user who started Eyrie, and be closed to all
    /// others.
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, KeyReadError>;

    /// The names of the plain files in a folder, in no order; none if it cannot be read.
    fn list(&self, folder: &Path) -> Vec<String>;
}

/// Why a file of keys, tokens or certificates cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum KeyReadError {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: Arc<io::Error> },
    #[error("{}: it must be a plain file of at most 64 MiB", .0.display())]
    NotPlainFile(PathBuf),
    #[error("{}: it must belong to the user who starts Eyrie, have mode 0600, and not be empty", .0.display())]
    NotPrivate(PathBuf),
    /// A reader other than [`OwnRightsReader`] failed, for a reason that it gives in its own words.
    #[error("{0}")]
    Other(String),
}

/// Reads with this process's own rights.
pub struct OwnRightsReader;

static KEY_READER: OnceLock<Box<dyn KeyReader>> = OnceLock::new();

/// Makes `reader` read this process's keys from now on. A process calls this before it gives up root.
pub fn install_key_reader(reader: Box<dyn KeyReader>) {
    // A process gives up root only once, so a second reader is ignored.
    let _ = KEY_READER.set(reader);
}

/// The reader that was installed, or else [`OwnRightsReader`].
pub(crate) fn key_reader() -> &'static dyn KeyReader {
    KEY_READER.get().map_or(&OwnRightsReader, Box::as_ref)
}

/// Reads a file that is seldom closed to this process and may be large, so it tries the process's own rights first.
pub(crate) fn read_public(path: &Path) -> Result<Vec<u8>, KeyReadError> {
    OwnRightsReader.read(path, false).or_else(|_| key_reader().read(path, false))
}

impl KeyReader for OwnRightsReader {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, KeyReadError> {
        let unreadable = |cause| KeyReadError::Io { path: path.into(), cause: Arc::new(cause) };
        let file = fs::metadata(path).map_err(unreadable)?;
        if !file.is_file() || file.len() > MAX_FILE {
            return Err(KeyReadError::NotPlainFile(path.into()));
        }
        if is_secret && (file.uid() != Uid::current().as_raw() || file.mode() & 0o077 != 0 || file.len() == 0) {
            return Err(KeyReadError::NotPrivate(path.into()));
        }
        fs::read(path).map_err(unreadable)
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        let files = fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| entry.path().is_file());
        files.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }
}
