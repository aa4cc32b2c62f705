//! Telling whether a file has changed, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// A device and an inode.
pub(crate) type FileId = (u64, u64);

pub(crate) fn file_id(file: &Metadata) -> FileId {
    (file.dev(), file.ino())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp {
    id: FileId,
    pub(crate) size: u64,
    modified: (i64, i64),
    mode: u32,
}

impl FileStamp {
    pub(crate) fn of(file: &Metadata) -> Self {
        Self { id: file_id(file), size: file.len(), modified: (file.mtime(), file.mtime_nsec()), mode: file.mode() }
    }

    /// The same but for its mode.
    pub(crate) fn has_contents_of(&self, other: &Self) -> bool {
        Self { mode: other.mode, ..*self } == *other
    }
}
