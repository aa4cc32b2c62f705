//! Reading keys as root, in a daemon that root started.

use std::path::Path;

use eyrie_os_user::as_root;
use eyrie_security::{KeyReader, OwnRightsReader};

pub(crate) struct RootKeyReader;

impl KeyReader for RootKeyReader {
    fn read(&self, path: &Path, is_secret: bool) -> Result<Vec<u8>, String> {
        as_root(|| OwnRightsReader.read(path, is_secret)).map_err(|why| format!("{}: {why}", path.display()))?
    }

    fn list(&self, folder: &Path) -> Vec<String> {
        as_root(|| OwnRightsReader.list(folder)).unwrap_or_default()
    }
}
