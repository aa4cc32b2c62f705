//! Reading keys as root, in a daemon that root started.

use std::path::Path;

use eyrie_os_user::as_root;
use eyrie_security::{OwnFiles, Vault};

pub(crate) struct RootFiles;

impl Vault for RootFiles {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, String> {
        as_root(|| OwnFiles.read(path, is_secret)).map_err(|why| format!("{}: {why}", path.display()))?
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        as_root(|| OwnFiles.list(folder)).unwrap_or_default()
    }
}
