//! What an access point's administrator allows of jobs' files.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::path_from_text;
use eyrie_job::attr;

use crate::job_files::JobFiles;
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
    /// It blocks, since the list may name a folder through a link.
    pub(crate) fn of(job: &JobFiles) -> Self {
        let own = job.list_attribute(attr::LIMIT_DIRECTORY_ACCESS).unwrap_or_default();
        let listed = if job.directory_access.allowed_folders.is_empty() {
            &own[..]
        } else {
            &job.directory_access.allowed_folders[..]
        };
        if listed.is_empty() {
            return Self::default();
        }
        let folders = listed.iter().map(|folder| path_from_text(folder)).chain([job.spool_folder.clone()]);
        Self(folders.map(real_prefix).collect())
    }

    /// For an open file or folder, or with `name` for what has that name in the folder.
    pub(crate) fn check(&self, open: impl AsFd, name: Option<&OsStr>) -> io::Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut path = real_path(open)?;
        path.extend(name);
        let path = [path.as_os_str().as_bytes(), b"/"].concat();
        if self.0.iter().any(|beginning| begins_with(&path, beginning)) {
            return Ok(());
        }
        let advice = "it is not in a folder that LIMIT_DIRECTORY_ACCESS lists; keep the job's files in one that is";
        Err(io::Error::new(io::ErrorKind::PermissionDenied, advice))
    }
}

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
