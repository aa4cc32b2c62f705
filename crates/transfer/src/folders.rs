//! Finding the folder of each file that arrives, and making it if it is missing.
//!
//! Links are followed in the part of a path that the job's owner chose. In the part that the peer chose, only a link that
//! stays within the first part is.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, fchmod, mkdirat, openat, readlinkat};
use rustix::io::Errno;

use crate::destination::DestinationPath;
use crate::directory_access::AllowedFolders;
use crate::durable::UnsyncedFiles;
use crate::file_stamp::{FileId, file_id};
use crate::open::{open_as_user, real_path};
use crate::outcome::TransferError;

const PRIVATE_FOLDER: u32 = 0o700;
/// The most links that are followed one after another, as in the kernel.
const MAX_LINKS: usize = 40;

pub(crate) struct OpenFolder {
    handle: File,
    pub(crate) id: FileId,
}

/// A name in a folder that is held open, so that a later change to the path cannot lead a write elsewhere.
pub(crate) struct FolderEntry {
    pub(crate) folder: Arc<OpenFolder>,
    pub(crate) name: OsString,
}

/// Opens the folders of one transfer, within what `LIMIT_DIRECTORY_ACCESS` allows.
pub(crate) struct FolderOpener {
    allowed: AllowedFolders,
    /// Files come folder by folder, so the last one found is kept.
    last: Option<FoundFolder>,
    /// `None` if nothing need survive a crash.
    pub(crate) unsynced: Option<UnsyncedFiles>,
}

struct FoundFolder {
    owners_part: PathBuf,
    peers_part: PathBuf,
    folder: Arc<OpenFolder>,
}

impl FolderOpener {
    pub(crate) fn new(allowed: AllowedFolders, unsynced: Option<UnsyncedFiles>) -> Self {
        Self { allowed, last: None, unsynced }
    }

    /// The entry that a file with this destination is to have.
    pub(crate) fn entry(&mut self, destination: &DestinationPath) -> io::Result<FolderEntry> {
        let entry = match destination.peers_part.parent().zip(destination.peers_part.file_name()) {
            Some((between, name)) => FolderEntry {
                folder: self.find(&destination.owners_part, between, destination.makes_folders)?,
                name: name.into(),
            },
            None => {
                let (parent, name) = split(&destination.owners_part)?;
                FolderEntry { folder: self.find(parent, Path::new(""), destination.makes_folders)?, name: name.into() }
                    .follow_links()?
            }
        };
        // Anybody may throw a file away.
        if !entry.metadata()?.is_some_and(|found| is_null_device(&found)) {
            self.allowed.check(&*entry.folder, Some(&entry.name))?;
        }
        Ok(entry)
    }

    /// Makes a folder that has arrived, unless it is there.
    pub(crate) fn make(&mut self, destination: &DestinationPath, mode: u32) -> io::Result<()> {
        let top = self.open_owners_part(
            &destination.owners_part,
            destination.makes_folders,
            destination.peers_part.as_os_str().is_empty().then_some(mode),
        )?;
        self.open_peers_part(top, &destination.peers_part, Some(mode)).map(drop)
    }

    /// Has the next sync include a folder whose entries have changed.
    pub(crate) fn note_change(&mut self, folder: &OpenFolder, path: &Path) -> io::Result<()> {
        self.unsynced.as_mut().map_or(Ok(()), |unsynced| unsynced.add_folder(folder.id, folder, path))
    }

    pub(crate) fn sync(&mut self) -> Result<(), TransferError> {
        self.unsynced.as_mut().map_or(Ok(()), UnsyncedFiles::sync)
    }

    fn find(&mut self, owners_part: &Path, peers_part: &Path, makes_folders: bool) -> io::Result<Arc<OpenFolder>> {
        if let Some(last) = &self.last
            && last.owners_part == owners_part
            && last.peers_part == peers_part
        {
            return Ok(last.folder.clone());
        }
        let top = self.open_owners_part(owners_part, makes_folders, None)?;
        let folder = self.open_peers_part(top, peers_part, None)?;
        self.last = Some(FoundFolder {
            owners_part: owners_part.to_owned(),
            peers_part: peers_part.to_owned(),
            folder: folder.clone(),
        });
        Ok(folder)
    }

    /// Follows links. With a `mode`, the last folder of the path is one that has arrived, and is made with that mode.
    fn open_owners_part(&mut self, path: &Path, makes_folders: bool, mode: Option<u32>) -> io::Result<Arc<OpenFolder>> {
        let mut missing = Vec::new();
        let mut above = path;
        let mut folder = loop {
            match (OpenFolder::open(CWD, above), above.parent().zip(above.file_name())) {
                (Err(error), Some((parent, name))) if error.kind() == ErrorKind::NotFound => {
                    if !makes_folders && (mode.is_none() || !missing.is_empty()) {
                        return Err(error);
                    }
                    missing.push(name);
                    above = parent;
                }
                (opened, _) => break opened?,
            }
        };
        while let Some(name) = missing.pop() {
            self.make_in(&folder, name, mode.filter(|_| missing.is_empty()))?;
            folder = OpenFolder::open(&*folder, name.as_ref())?;
        }
        Ok(folder)
    }

    /// Follows only links that stay within `top`. `mode` is for the last folder of the path.
    fn open_peers_part(
        &mut self,
        top: Arc<OpenFolder>,
        peers_part: &Path,
        mode: Option<u32>,
    ) -> io::Result<Arc<OpenFolder>> {
        let mut folder = top.clone();
        let mut parts = peers_part.iter().peekable();
        while let Some(name) = parts.next() {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            folder = match openat(&*folder, name, flags, Mode::empty()) {
                Err(Errno::NOENT) => {
                    self.make_in(&folder, name, mode.filter(|_| parts.peek().is_none()))?;
                    OpenFolder::new(openat(&*folder, name, flags, Mode::empty())?)?
                }
                Err(Errno::NOTDIR | Errno::LOOP) => match OpenFolder::open(&*folder, name.as_ref()) {
                    Ok(target) if real_path(&*target)?.starts_with(real_path(&*top)?) => target,
                    _ => return Err(Errno::NOTDIR.into()),
                },
                opened => OpenFolder::new(opened?)?,
            };
        }
        Ok(folder)
    }

    fn make_in(&mut self, parent: &OpenFolder, name: &OsStr, mode: Option<u32>) -> io::Result<()> {
        self.allowed.check(parent, Some(name))?;
        // Without these bits, nothing could be put in it.
        let bits = Mode::from_raw_mode(mode.unwrap_or(0) | PRIVATE_FOLDER);
        match mkdirat(parent, name, bits) {
            // Jobs that end together may share the folder.
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
            Ok(()) if mode.is_some() => {
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                // The umask may have taken bits away. A disk without modes is no failure.
                let _ = fchmod(openat(parent, name, flags, Mode::empty())?, bits);
            }
            Ok(()) => {}
        }
        self.note_change(parent, name.as_ref())
    }
}

impl OpenFolder {
    pub(crate) fn open(from: impl AsFd, path: &Path) -> io::Result<Arc<Self>> {
        Self::new(open_as_user(from, path, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?)
    }

    fn new(handle: OwnedFd) -> io::Result<Arc<Self>> {
        let handle = File::from(handle);
        Ok(Arc::new(Self { id: file_id(&handle.metadata()?), handle }))
    }

    /// Opens a file in this folder. It follows no link, and does not wait for the other end of a pipe.
    pub(crate) fn open_file(&self, name: impl AsRef<OsStr>, flags: OFlags, mode: u32) -> rustix::io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        openat(self, name.as_ref(), flags, Mode::from_raw_mode(mode)).map(File::from)
    }
}

impl AsFd for OpenFolder {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.handle.as_fd()
    }
}

impl FolderEntry {
    /// The entry that a path names. No folder is made.
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        let (parent, name) = split(path)?;
        Ok(Self { folder: OpenFolder::open(CWD, parent)?, name: name.into() })
    }

    /// What has this name now. A link is not followed.
    pub(crate) fn metadata(&self) -> io::Result<Option<Metadata>> {
        match self.folder.open_file(&self.name, OFlags::PATH, 0) {
            Err(Errno::NOENT) => Ok(None),
            opened => opened?.metadata().map(Some),
        }
    }

    /// The entry at the end of the links that begin here. It need not exist.
    pub(crate) fn follow_links(mut self) -> io::Result<Self> {
        for _ in 0..MAX_LINKS {
            let target = match readlinkat(&*self.folder, &self.name, Vec::new()) {
                Ok(target) => PathBuf::from(OsString::from_vec(target.into_bytes())),
                Err(Errno::INVAL | Errno::NOENT) => return Ok(self),
                Err(error) => return Err(error.into()),
            };
            let (parent, name) = split(&target)?;
            self = Self { folder: OpenFolder::open(&*self.folder, &Path::new(".").join(parent))?, name: name.into() };
        }
        Err(Errno::LOOP.into())
    }
}

pub(crate) fn is_null_device(found: &Metadata) -> bool {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    found.file_type().is_char_device() && found.rdev() == rustix::fs::makedev(1, 3)
}

/// The folder and the name of a file. A path that ends in a slash or `..` names no file.
fn split(path: &Path) -> io::Result<(&Path, &OsStr)> {
    let parts = path.parent().zip(path.file_name());
    parts.filter(|_| !path.as_os_str().as_bytes().ends_with(b"/")).ok_or(Errno::ISDIR.into())
}
