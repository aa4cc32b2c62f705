//! Keeping track of the files that jobs must not see, such as the daemon's keys, wherever they are moved.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use eyrie_os_user::as_root;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, open};
use rustix::io::Errno;

/// All that has ever been hidden and still exists. Each is held open, so it stays hidden if a folder above it is renamed.
#[derive(Default)]
pub(crate) struct HiddenFiles(Mutex<Vec<File>>);

pub(crate) struct HiddenFile {
    /// Where the file is now.
    pub(crate) path: PathBuf,
    pub(crate) is_folder: bool,
    pub(crate) inode: InodeId,
}

/// What tells one file from all others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct InodeId {
    pub(crate) device: u64,
    pub(crate) number: u64,
}

impl HiddenFiles {
    /// Adds `paths` to what is hidden, and returns all of that.
    pub(crate) fn add_and_locate(&self, paths: &[PathBuf]) -> io::Result<Vec<HiddenFile>> {
        as_root(|| {
            let mut files = self.0.lock();
            for path in paths {
                match open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                    Ok(file) => files.push(file.into()),
                    // What the daemon cannot reach, a job cannot either.
                    Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP) => {}
                    Err(why) => return Err(why.into()),
                }
            }
            locate(&mut files)
        })?
    }
}

/// Finds where each file is, and closes those that have been removed or are there twice.
fn locate(files: &mut Vec<File>) -> io::Result<Vec<HiddenFile>> {
    let mut found = Vec::<HiddenFile>::new();
    files.retain(|file| {
        let Ok(metadata) = file.metadata() else { return false };
        let inode = InodeId { device: metadata.dev(), number: metadata.ino() };
        let can_be_covered = metadata.nlink() > 0 && (metadata.is_dir() || metadata.is_file());
        if !can_be_covered || found.iter().any(|known| known.inode == inode) {
            return false;
        }
        found.push(HiddenFile { path: PathBuf::new(), is_folder: metadata.is_dir(), inode });
        true
    });
    for (file, hidden) in files.iter().zip(&mut found) {
        hidden.path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    }
    Ok(found)
}
