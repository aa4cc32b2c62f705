//! Final outputs, which must not harm the files that they replace until they are whole.
//!
//! Each is written beside its destination, under a name that begins with [`PART_PREFIX`]. If the transfer ends in order they are
//! all renamed, and if it breaks they are all removed, so that the job's next run starts from the files that this one did.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use eyrie_host::hash::SipHashMap;
use eyrie_job::attr;
use eyrie_os_user::exclusively;
use rustix::fs::{
    Access, AtFlags, CWD, Mode, OFlags, RenameFlags, accessat, fchmod, fgetxattr, renameat, renameat_with, unlinkat,
};
use rustix::io::Errno;

use crate::command::SentFile;
use crate::destination::DestinationPath;
use crate::file_name::PART_PREFIX;
use crate::file_stamp::{FileId, FileStamp, file_id};
use crate::folders::{FolderEntry, FolderOpener, OpenFolder};
use crate::framing::PERMISSIONS;
use crate::job_files::JobFiles;
use crate::limits::{CHUNK_SIZE, MAX_LISTING};
use crate::open::open_as_user;
use crate::outcome::TransferError;
use crate::receiver::TransferEnding;

/// The most outputs that cannot be written beside their destinations. Each holds a descriptor until the transfer ends.
const MAX_UNNAMED_FILES: usize = 32;
/// The bytes of a name that are kept when a job's id is put after it.
const MAX_STEM: usize = 200;
const MAX_VARIANTS: u32 = 1000;

/// The files of one transfer that are not yet at their destinations.
pub(crate) struct PartialFiles {
    job: JobFiles,
    prefix: String,
    waiting: Vec<PartialFile>,
    /// How many partial files each folder has. They are numbered from 0, by which those that a crash left are found without a search.
    counts: SipHashMap<FileId, u32>,
    unnamed_count: usize,
    /// The bytes of all their paths.
    path_bytes: usize,
    /// Whether any will take the place of a file that is not empty.
    replaces_data: bool,
}

struct PartialFile {
    /// The name that the peer gave.
    name: PathBuf,
    destination: DestinationPath,
    id: FileId,
    size: u64,
    mode: u32,
    location: PartialLocation,
}

enum PartialLocation {
    /// Under this name, in the folder of its destination.
    Beside(String),
    /// A file without a name. The owner may write the old file, but not its folder.
    Unnamed(File),
}

impl PartialFiles {
    pub(crate) fn new(job: &JobFiles) -> Self {
        Self {
            job: job.clone(),
            prefix: prefix(job),
            waiting: Vec::new(),
            counts: SipHashMap::default(),
            unnamed_count: 0,
            path_bytes: 0,
            replaces_data: false,
        }
    }

    /// Creates the file that will replace `entry`. `old` describes what is there now.
    pub(crate) fn create(
        &mut self,
        name: &Path,
        destination: &DestinationPath,
        entry: &FolderEntry,
        old: Option<&Metadata>,
        size: u64,
        mode: u32,
    ) -> io::Result<File> {
        self.path_bytes += name.as_os_str().len() + destination.path().as_os_str().len();
        if self.path_bytes > MAX_LISTING {
            return Err(Errno::TOOBIG.into());
        }
        let old = old.filter(|old| old.is_file());
        // A rename would pass over the mode by which the owner protects the file.
        if old.is_some() && !self.job.is_command() && !is_writable(entry) {
            return Err(Errno::ACCESS.into());
        }
        let (file, location) = match self.create_beside(&entry.folder, mode) {
            Err(Errno::ACCESS | Errno::ROFS)
                if old.is_some() && !self.job.is_command() && self.unnamed_count < MAX_UNNAMED_FILES =>
            {
                self.unnamed_count += 1;
                let flags = OFlags::RDWR | OFlags::TMPFILE;
                let file = File::from(open_as_user(CWD, std::env::temp_dir(), flags, Mode::empty())?);
                (file.try_clone()?, PartialLocation::Unnamed(file))
            }
            created => created?,
        };
        let id = file_id(&file.metadata()?);
        self.waiting.push(PartialFile {
            name: name.to_owned(),
            destination: destination.clone(),
            id,
            size,
            mode,
            location,
        });
        if let Some(old) = old {
            self.replaces_data |= old.len() > 0;
            // The group stays if the owner is in it. If not, the file is still worth having.
            let _ = fchown(&file, None, Some(old.gid()));
        }
        Ok(file)
    }

    fn create_beside(&mut self, folder: &OpenFolder, mode: u32) -> rustix::io::Result<(File, PartialLocation)> {
        let count = self.counts.entry(folder.id).or_default();
        let name = format!("{}{count}", self.prefix);
        let create = || folder.open_file(&name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode);
        let file = match create() {
            Err(Errno::EXIST) => {
                remove_leftovers(folder, &self.prefix, *count);
                create()?
            }
            created => created?,
        };
        *count += 1;
        Ok((file, PartialLocation::Beside(name)))
    }

    /// Removes the file that was created last.
    pub(crate) fn discard_last(&mut self, folders: &mut FolderOpener) {
        if let Some(part) = self.waiting.pop() {
            part.discard(folders);
        }
    }

    pub(crate) fn discard_all(&mut self, folders: &mut FolderOpener) {
        while !self.waiting.is_empty() {
            self.discard_last(folders);
        }
    }

    /// Moves each file to its destination. One that fails does not stop the others. `notes` gets what the owner should be told.
    ///
    /// A peer that cannot read a file sends an empty one, so after a failure an empty file replaces nothing.
    pub(crate) fn commit(
        &mut self,
        folders: &mut FolderOpener,
        ending: TransferEnding,
        notes: &mut Vec<String>,
    ) -> Result<(), TransferError> {
        // After a loss of power, a name must lead to the old contents or to the new.
        if self.replaces_data {
            folders.sync()?;
        }
        let peer_failed = ending == TransferEnding::Failed;
        let mut outcome = Ok(());
        for part in std::mem::take(&mut self.waiting) {
            let path = part.destination.path();
            let placed = folders.entry(&part.destination).and_then(|entry| {
                let is_stored = match self.job.is_command() && !part.destination.is_stream {
                    true => exclusively(&self.job.owner(), || part.merge(&entry, &self.job, folders, notes))?,
                    false => {
                        part.replace(&entry, peer_failed && !part.destination.is_stream, folders).map(|()| true)?
                    }
                };
                if !is_stored {
                    part.remove_fallback_folders();
                    return Ok(());
                }
                if part.destination.is_fallback {
                    notes.push(format!("an output could not take its own place, and is kept as {}", path.display()));
                }
                folders.note_change(&entry.folder, &path)
            });
            if let Err(error) = placed {
                // Whoever removed the file meanwhile has not made the job wrong.
                let try_again = error.kind() == io::ErrorKind::NotFound;
                let mut error = TransferError::writing(&path, error);
                // The old file may be half overwritten, and this the only whole copy.
                match folders.entry(&part.destination).and_then(|entry| part.rename_to_free_name(&entry, &self.job, 1))
                {
                    Ok(name) => error = error.with_advice(&format!("the job's version is {}", name.display())),
                    Err(_) => part.discard(folders),
                }
                outcome = outcome.and(Err(TransferError { try_again: try_again || error.try_again, ..error }));
            }
        }
        outcome
    }
}

impl PartialFile {
    /// With `spares_data`, an empty file does not replace one that is there.
    fn replace(&self, entry: &FolderEntry, spares_data: bool, folders: &mut FolderOpener) -> io::Result<()> {
        let old = entry.metadata()?.filter(Metadata::is_file);
        if spares_data && self.size == 0 && old.is_some() {
            self.discard(folders);
            return Ok(());
        }
        if let PartialLocation::Beside(name) = &self.location
            && !old.as_ref().is_some_and(|old| must_keep_inode(entry, old))
        {
            match renameat(&*entry.folder, name, &*entry.folder, &entry.name) {
                // The old file is a mount point.
                Err(Errno::BUSY) if old.is_some() => {}
                renamed => return Ok(renamed?),
            }
        }
        let mut new = self.open(entry)?;
        let mut old = entry.folder.open_file(&entry.name, OFlags::WRONLY, 0)?;
        // What can fail for lack of room comes before anything is overwritten.
        match rustix::fs::fallocate(&old, rustix::fs::FallocateFlags::KEEP_SIZE, 0, self.size) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT)) => return Err(error.into()),
            _ => io::copy(&mut new, &mut old).and_then(|size| old.set_len(size))?,
        }
        // A file that is another user's keeps its mode.
        let _ = fchmod(&old, Mode::from_raw_mode(self.mode));
        old.sync_all()?;
        self.discard(folders);
        Ok(())
    }

    /// For a command: it replaces only a file that this run was sent, and that has not changed since. False if nothing is new in it.
    fn merge(
        &self,
        entry: &FolderEntry,
        job: &JobFiles,
        folders: &mut FolderOpener,
        notes: &mut Vec<String>,
    ) -> io::Result<bool> {
        let sent = job.sent_files.get(&self.name);
        let old = entry.metadata()?;
        let is_as_sent = sent.as_ref().zip(old.as_ref()).is_some_and(|(sent, old)| sent.stamp == FileStamp::of(old));
        // HTCondor's workers send back the inputs too. To equal a file that has changed since proves nothing: two jobs may
        // each have added the same row.
        let is_unchanged = match &sent {
            Some(_) if is_as_sent => self.equals(entry, entry.folder.open_file(&entry.name, OFlags::RDONLY, 0)),
            Some(sent) if !old.as_ref().is_some_and(Metadata::is_file) => {
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
                self.equals(entry, open_as_user(CWD, &sent.source, flags, Mode::empty()).map(File::from))
            }
            _ => false,
        };
        if is_unchanged {
            let has_new_mode = old.is_some_and(|old| old.mode() & PERMISSIONS != self.mode);
            if is_as_sent
                && has_new_mode
                && let Ok(old) = entry.folder.open_file(&entry.name, OFlags::RDONLY, 0)
            {
                // The command may have changed only its mode. Another user's file keeps its own.
                let _ = fchmod(old, Mode::from_raw_mode(self.mode));
            }
            self.discard(folders);
            return Ok(false);
        }
        let name = match is_as_sent && is_writable(entry) {
            true => self.replace(entry, false, folders).map(|()| entry.name.clone())?,
            false => self.rename_to_free_name(entry, job, 0)?,
        };
        let path = self.destination.path();
        if name != entry.name {
            let why = "the job was not sent it, or it has changed since";
            notes.push(format!(
                "{} was not replaced, as {why}; the job's version is {}",
                path.display(),
                name.display()
            ));
        } else if let Some(stored) = entry.metadata()? {
            // A worker that does not hear that its outputs arrived sends them again.
            job.sent_files.insert(&self.name, SentFile { source: path, stamp: FileStamp::of(&stored) });
        }
        Ok(true)
    }

    /// Gives the file the first [`name_variant`] that no file has, from the variant `first` on.
    fn rename_to_free_name(&self, entry: &FolderEntry, job: &JobFiles, first: u32) -> io::Result<OsString> {
        let PartialLocation::Beside(part) = &self.location else { return Err(Errno::ACCESS.into()) };
        for name in (first..MAX_VARIANTS).map(|variant| name_variant(entry, job, variant)) {
            match rename_to_new(&entry.folder, part, &name) {
                Err(Errno::EXIST) => {}
                renamed => return Ok(renamed.map(|()| name)?),
            }
        }
        Err(Errno::EXIST.into())
    }

    /// Removes the folders that were made only for this file.
    fn remove_fallback_folders(&self) {
        let folders = self
            .destination
            .peers_part
            .ancestors()
            .skip(1)
            .filter(|folder| self.destination.is_fallback && !folder.as_os_str().is_empty());
        // It stops at the first that has other files.
        let _ = folders.map(|folder| self.destination.owners_part.join(folder)).try_for_each(std::fs::remove_dir);
    }

    fn open(&self, entry: &FolderEntry) -> io::Result<File> {
        match &self.location {
            PartialLocation::Beside(name) => Ok(entry.folder.open_file(name, OFlags::RDONLY, 0)?),
            PartialLocation::Unnamed(file) => file.try_clone().and_then(|mut file| file.rewind().map(|()| file)),
        }
    }

    /// Whether this file has the contents of `other`. What cannot be read differs.
    fn equals(&self, entry: &FolderEntry, other: rustix::io::Result<File>) -> bool {
        let compare = || {
            let other = other?;
            if !other.metadata().is_ok_and(|other| other.is_file() && other.len() == self.size) {
                return Ok(false);
            }
            let mut ours = BufReader::with_capacity(CHUNK_SIZE, self.open(entry)?);
            let mut theirs = BufReader::with_capacity(CHUNK_SIZE, other);
            loop {
                let left = ours.fill_buf()?;
                let right = theirs.fill_buf()?;
                let length = left.len().min(right.len());
                if length == 0 || left[..length] != right[..length] {
                    return io::Result::Ok(left.is_empty() && right.is_empty());
                }
                ours.consume(length);
                theirs.consume(length);
            }
        };
        compare().unwrap_or(false)
    }

    /// What cannot be removed is left for the job's next transfer.
    fn discard(&self, folders: &mut FolderOpener) {
        let (PartialLocation::Beside(name), Ok(entry)) = (&self.location, folders.entry(&self.destination)) else {
            return;
        };
        // A later transfer of this job may have the name by now.
        let part = FolderEntry { folder: entry.folder, name: name.into() };
        if part.metadata().is_ok_and(|found| found.is_some_and(|found| file_id(&found) == self.id)) {
            let _ = unlinkat(&*part.folder, name, AtFlags::empty());
        }
    }
}

/// Removes what a crash of the schedd left of a job's outputs, for a job that will send no more. It blocks.
pub(crate) fn remove_partial_files(job: &JobFiles, folders: impl IntoIterator<Item = PathBuf>) {
    for folder in folders.into_iter().filter_map(|path| OpenFolder::open(CWD, &path).ok()) {
        remove_leftovers(&folder, &prefix(job), 0);
    }
}

fn remove_leftovers(folder: &OpenFolder, prefix: &str, first: u32) {
    let mut number = first;
    while unlinkat(folder, format!("{prefix}{number}"), AtFlags::empty()).is_ok() {
        number += 1;
    }
}

/// How the names of a job's partial files begin. The date tells apart the jobs of two schedds that share a folder.
fn prefix(job: &JobFiles) -> String {
    format!("{PART_PREFIX}{}.{}.", job.id(), job.ad.int(attr::Q_DATE).unwrap_or(0))
}

fn is_writable(entry: &FolderEntry) -> bool {
    let allowed = accessat(&*entry.folder, &entry.name, Access::WRITE_OK, AtFlags::EACCESS);
    // Older kernels cannot tell for a thread's effective ids.
    !matches!(allowed, Err(Errno::ACCESS | Errno::PERM | Errno::ROFS))
}

/// Whether a new file would lose what the old one has: other names, another owner, or an access list.
fn must_keep_inode(entry: &FolderEntry, old: &Metadata) -> bool {
    let has_access_list = || {
        let file = entry.folder.open_file(&entry.name, OFlags::RDONLY, 0);
        file.and_then(|file| fgetxattr(file, "system.posix_acl_access", &mut [0u8; 0][..])).is_ok()
    };
    old.nlink() > 1 || old.uid() != rustix::process::geteuid().as_raw() || has_access_list()
}

/// The entry's own name first, then `NAME.job.12.0`, then that with a number.
fn name_variant(entry: &FolderEntry, job: &JobFiles, variant: u32) -> OsString {
    let id = job.id();
    let suffix = match variant {
        0 => return entry.name.clone(),
        1 => format!(".job.{id}"),
        _ => format!(".job.{id}.{variant}"),
    };
    let name = entry.name.as_bytes();
    OsString::from_vec([&name[..name.len().min(MAX_STEM)], suffix.as_bytes()].concat())
}

fn rename_to_new(folder: &OpenFolder, from: &str, to: &OsString) -> rustix::io::Result<()> {
    match renameat_with(folder, from, folder, to, RenameFlags::NOREPLACE) {
        // NFS has no such rename.
        Err(Errno::INVAL | Errno::NOSYS) => match folder.open_file(to, OFlags::PATH, 0) {
            Err(Errno::NOENT) => renameat(folder, from, folder, to),
            found => found.and(Err(Errno::EXIST)),
        },
        renamed => renamed,
    }
}
