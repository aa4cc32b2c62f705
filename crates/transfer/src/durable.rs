//! Getting what a transfer has written onto the disk.
//!
//! Nothing is synced while files arrive. A transfer syncs once, at its end and on its owner's threads, so the file system
//! commits the outputs of all the jobs that end together in one step.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use eyrie_host::hash::SipHashMap;
use rustix::fs::{Mode, OFlags, fsync, openat, syncfs};
use rustix::io::Errno;

use crate::file_stamp::FileId;
use crate::outcome::TransferError;

/// Up to this many files and folders are synced one by one, which waits for nobody else's data. More are synced with their disk.
const MAX_SINGLE_SYNCS: usize = 32;

/// What must still be synced, each with its path for a message.
#[derive(Default)]
pub(crate) struct UnsyncedFiles {
    each: SipHashMap<FileId, (File, PathBuf)>,
    /// By device, any file of each disk that is to be synced whole.
    disks: SipHashMap<u64, (File, PathBuf)>,
}

impl UnsyncedFiles {
    pub(crate) fn add_file(&mut self, id: FileId, file: File, path: &Path) -> io::Result<()> {
        if self.each.len() < MAX_SINGLE_SYNCS {
            self.each.insert(id, (file, path.to_owned()));
            return Ok(());
        }
        if let Entry::Vacant(disk) = self.disks.entry(id.0) {
            disk.insert((file.try_clone()?, path.to_owned()));
        }
        close(file)
    }

    /// Adds a folder whose entries have changed, or will have by the next sync.
    pub(crate) fn add_folder(&mut self, id: FileId, folder: impl AsFd, path: &Path) -> io::Result<()> {
        if self.each.contains_key(&id) || self.disks.contains_key(&id.0) {
            return Ok(());
        }
        match openat(folder, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) {
            // Only one who may list a folder can sync it.
            Err(Errno::ACCESS) => Ok(()),
            opened => self.add_file(id, opened?.into(), path),
        }
    }

    pub(crate) fn sync(&mut self) -> Result<(), TransferError> {
        let Self { each, disks } = std::mem::take(self);
        for (file, path) in disks.values() {
            syncfs(file).map_err(|error| TransferError::writing(path, error))?;
        }
        for (id, (file, path)) in each {
            let synced = match disks.contains_key(&id.0) {
                true => close(file),
                // Some file systems cannot sync a folder.
                false => fsync(file).or_else(|error| if error == Errno::INVAL { Ok(()) } else { Err(error.into()) }),
            };
            synced.map_err(|error| TransferError::writing(&path, error))?;
        }
        Ok(())
    }
}

/// NFS tells of a full disk or quota only when a file is closed, which `File` does in silence.
pub(crate) fn close(file: File) -> io::Result<()> {
    Ok(nix::unistd::close(file)?)
}
