//! What an access point's administrator allows of jobs' files.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::path_from_text;

use crate::open::real_path;

/// The knobs that limit where a job's files may be.
#[derive(Clone, Debug, PartialEq)]
pub struct DirectoryAccess {
    /// `LIMIT_DIRECTORY_ACCESS`. If it is empty, a job may set its own `LimitDirectoryAccess`.
    pub allowed_folders: Arc<[String]>,
    /// `ALLOW_TRANSFER_REMAP_TO_MKDIR`
    pub remaps_make_folders: bool,
}

impl Default for DirectoryAccess {
    fn default() -> Self {
        Self { allowed_folders: Arc::default(), remaps_make_folders: true }
    }
}

/// How the real path of each of a job's files must begin, where `*` stands for any text. With none, any path will do.
#[derive(Default)]
pub(crate) struct AllowedFolders(Vec<Vec<u8>>);

impl AllowedFolders {
    /// The administrator's list, or else the job's own. This blocks, since a list may name a folder through a link.
    pub(crate) fn new(access: &DirectoryAccess, jobs_list: &[String], spool_folder: &Path) -> Self {
        let listed = if access.allowed_folders.is_empty() { jobs_list } else { &access.allowed_folders };
        if listed.is_empty() {
            return Self::default();
        }
        let folders = listed.iter().map(|folder| path_from_text(folder)).chain([spool_folder.to_owned()]);
        Self(folders.map(real_prefix).collect())
    }

    /// Fails unless the open file or folder is allowed. With `name`, it judges the entry of that name in the open folder.
    pub(crate) fn check(&self, open: impl AsFd, name: Option<&OsStr>) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut path = real_path(open)?;
        path.extend(name);
        let path = [path.as_os_str().as_bytes(), b"/"].concat();
        if self.0.iter().any(|prefix| begins_with(&path, prefix)) {
            return Ok(());
        }
        let advice = "it is not in a folder that LIMIT_DIRECTORY_ACCESS lists; keep the job's files in one that is";
        Err(io::Error::new(io::ErrorKind::PermissionDenied, advice))
    }
}

/// How the real paths of the files in `folder` begin.
fn real_prefix(folder: PathBuf) -> Vec<u8> {
    // A folder with a `*` does not exist, but one above it does.
    let real =
        folder.ancestors().find_map(|above| Some((above.canonicalize().ok()?, folder.strip_prefix(above).ok()?)));
    let real = real.map_or(folder.clone(), |(above, rest)| above.join(rest));
    let mut bytes = real.into_os_string().into_vec();
    if !matches!(bytes.last(), Some(b'/' | b'*')) {
        bytes.push(b'/');
    }
    bytes
}

fn begins_with(path: &[u8], pattern: &[u8]) -> bool {
    let mut pieces = pattern.split(|byte| *byte == b'*');
    let Some(rest) = path.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let rest = pieces.filter(|piece| !piece.is_empty()).try_fold(rest, |rest, piece| {
        let at = rest.windows(piece.len()).position(|window| window == piece)?;
        Some(&rest[at + piece.len()..])
    });
    rest.is_some()
}
