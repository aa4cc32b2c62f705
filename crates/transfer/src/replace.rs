//! Final outputs, which must not harm the files that they replace until they are whole.
//!
//! Each is written beside its place, under a name that begins with [`PART_PREFIX`]. If the transfer ends in order they are
//! all renamed, and if it breaks they are all removed, so that the job's next run starts from the files that this one did.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use eyrie_host::hash::SipHashMap;
use rustix::fs::{
    Access, AtFlags, CWD, Mode, OFlags, RenameFlags, accessat, fchmod, fgetxattr, renameat, renameat_with, unlinkat,
};
use rustix::io::Errno;

use crate::command::SentFile;
use crate::destination::Place;
use crate::folders::{Entry, Folder, Folders};
use crate::job::Job;
use crate::limits::{CHUNK, MAX_LISTING};
use crate::line::PERMISSIONS;
use crate::open::open_as_user;
use crate::outcome::Fault;
use crate::stamp::{FileId, Stamp, file_id};
use eyrie_os_user::exclusively;

pub(crate) const PART_PREFIX: &str = ".eyrie-part.";
/// Of the files that cannot be written beside their places. Each holds a descriptor until the transfer ends.
const MAX_ELSEWHERE: usize = 32;
/// The bytes of a name that are kept when a job's id is put after it.
const MAX_STEM: usize = 200;
const MAX_VARIANTS: u32 = 1000;

/// The files of one transfer that are not yet in their places.
pub(crate) struct Parts {
    job: Job,
    prefix: String,
    waiting: Vec<Part>,
    /// How many each folder has. They are numbered from 0, by which those that a crash left are found without a search.
    counts: SipHashMap<FileId, u32>,
    elsewhere: usize,
    /// The bytes of all their paths.
    weight: usize,
    /// Whether any will take the place of a file that is not empty.
    replaces_data: bool,
}

struct Part {
    /// As the peer gave it.
    name: PathBuf,
    place: Place,
    id: FileId,
    size: u64,
    mode: u32,
    location: Location,
}

enum Location {
    Beside(String),
    /// A file without a name. The owner may write the old file, but not its folder.
    Elsewhere(File),
}

impl Parts {
    pub(crate) fn new(job: &Job) -> Self {
        Self {
            job: job.clone(),
            prefix: prefix(job),
            waiting: Vec::new(),
            counts: SipHashMap::default(),
            elsewhere: 0,
            weight: 0,
            replaces_data: false,
        }
    }

    /// The file to write instead of `entry`, where `old` is now.
    pub(crate) fn create(
        &mut self,
        name: &Path,
        place: &Place,
        entry: &Entry,
        old: Option<&Metadata>,
        size: u64,
        mode: u32,
    ) -> io::Result<File> {
        self.weight += name.as_os_str().len() + place.path().as_os_str().len();
        if self.weight > MAX_LISTING {
            return Err(Errno::TOOBIG.into());
        }
        let old = old.filter(|old| old.is_file());
        // A rename would pass over the mode by which the owner protects the file.
        if old.is_some() && !self.job.is_command() && !is_writable(entry) {
            return Err(Errno::ACCESS.into());
        }
        let (file, location) = match self.create_beside(&entry.folder, mode) {
            Err(Errno::ACCESS | Errno::ROFS)
                if old.is_some() && !self.job.is_command() && self.elsewhere < MAX_ELSEWHERE =>
            {
                self.elsewhere += 1;
                let flags = OFlags::RDWR | OFlags::TMPFILE;
                let file = File::from(open_as_user(CWD, std::env::temp_dir(), flags, Mode::empty())?);
                (file.try_clone()?, Location::Elsewhere(file))
            }
            created => created?,
        };
        let id = file_id(&file.metadata()?);
        self.waiting.push(Part { name: name.to_owned(), place: place.clone(), id, size, mode, location });
        if let Some(old) = old {
            self.replaces_data |= old.len() > 0;
            // The group stays if the owner is in it. If not, the file is still worth having.
            let _ = fchown(&file, None, Some(old.gid()));
        }
        Ok(file)
    }

    fn create_beside(&mut self, folder: &Folder, mode: u32) -> rustix::io::Result<(File, Location)> {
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
        Ok((file, Location::Beside(name)))
    }

    /// Removes the one that was created last.
    pub(crate) fn discard_last(&mut self, folders: &mut Folders) {
        if let Some(part) = self.waiting.pop() {
            part.discard(folders);
        }
    }

    pub(crate) fn discard_all(&mut self, folders: &mut Folders) {
        while !self.waiting.is_empty() {
            self.discard_last(folders);
        }
    }

    /// Puts each in its place. One that fails does not stop the others. `notes` gets what the owner should be told.
    ///
    /// A peer that cannot read a file sends an empty one, so if `peer_failed`, an empty file replaces nothing.
    pub(crate) fn commit(
        &mut self,
        folders: &mut Folders,
        peer_failed: bool,
        notes: &mut Vec<String>,
    ) -> Result<(), Fault> {
        // After a loss of power, a name must lead to the old contents or to the new.
        if self.replaces_data {
            folders.unsynced.iter_mut().try_for_each(|unsynced| unsynced.sync())?;
        }
        let mut outcome = Ok(());
        for part in std::mem::take(&mut self.waiting) {
            let path = part.place.path();
            let placed = folders.entry(&part.place).and_then(|entry| {
                let is_stored = match self.job.is_command() && !part.place.is_stream {
                    true => exclusively(&self.job.owner(), || part.merge(&entry, &self.job, folders, notes))?,
                    false => part.replace(&entry, peer_failed && !part.place.is_stream, folders).map(|()| true)?,
                };
                if !is_stored {
                    part.remove_spare_folders();
                    return Ok(());
                }
                if part.place.is_spare {
                    notes.push(format!("an output could not take its own place, and is kept as {}", path.display()));
                }
                folders.changed(&entry.folder, &path)
            });
            if let Err(error) = placed {
                // Whoever removed the file meanwhile has not made the job wrong.
                let try_again = error.kind() == io::ErrorKind::NotFound;
                let mut fault = Fault::writing(&path, error);
                // The old file may be half overwritten, and this the only whole copy.
                match folders.entry(&part.place).and_then(|entry| part.rename_to_free_name(&entry, &self.job, 1)) {
                    Ok(name) => fault = fault.advise(&format!("the job's version is {}", name.display())),
                    Err(_) => part.discard(folders),
                }
                outcome = outcome.and(Err(Fault { try_again: try_again || fault.try_again, ..fault }));
            }
        }
        outcome
    }
}

impl Part {
    fn replace(&self, entry: &Entry, spares_data: bool, folders: &mut Folders) -> io::Result<()> {
        let old = entry.found()?.filter(Metadata::is_file);
        if spares_data && self.size == 0 && old.is_some() {
            self.discard(folders);
            return Ok(());
        }
        if let Location::Beside(name) = &self.location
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
    fn merge(&self, entry: &Entry, job: &Job, folders: &mut Folders, notes: &mut Vec<String>) -> io::Result<bool> {
        let sent = job.sent.get(&self.name);
        let old = entry.found()?;
        let is_as_sent = sent.as_ref().zip(old.as_ref()).is_some_and(|(sent, old)| sent.stamp == Stamp::of(old));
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
        let path = self.place.path();
        if name != entry.name {
            let why = "the job was not sent it, or it has changed since";
            notes.push(format!(
                "{} was not replaced, as {why}; the job's version is {}",
                path.display(),
                name.display()
            ));
        } else if let Some(stored) = entry.found()? {
            // A worker that does not hear that its outputs arrived sends them again.
            job.sent.insert(&self.name, SentFile { source: path, stamp: Stamp::of(&stored) });
        }
        Ok(true)
    }

    /// Gives it the first [`other_name`] that no file has, from the variant `first` on.
    fn rename_to_free_name(&self, entry: &Entry, job: &Job, first: u32) -> io::Result<OsString> {
        let Location::Beside(part) = &self.location else { return Err(Errno::ACCESS.into()) };
        for name in (first..MAX_VARIANTS).map(|variant| other_name(entry, job, variant)) {
            match rename_to_new(&entry.folder, part, &name) {
                Err(Errno::EXIST) => {}
                renamed => return Ok(renamed.map(|()| name)?),
            }
        }
        Err(Errno::EXIST.into())
    }

    /// Those that were made only for this file.
    fn remove_spare_folders(&self) {
        let folders =
            self.place.rest.ancestors().skip(1).filter(|it| self.place.is_spare && !it.as_os_str().is_empty());
        // It stops at the first that has other files.
        let _ = folders.map(|folder| self.place.trusted.join(folder)).try_for_each(std::fs::remove_dir);
    }

    fn open(&self, entry: &Entry) -> io::Result<File> {
        match &self.location {
            Location::Beside(name) => Ok(entry.folder.open_file(name, OFlags::RDONLY, 0)?),
            Location::Elsewhere(file) => file.try_clone().and_then(|mut file| file.rewind().map(|()| file)),
        }
    }

    /// Whether it has the contents of that file. What cannot be read differs.
    fn equals(&self, entry: &Entry, other: rustix::io::Result<File>) -> bool {
        let compare = || {
            let other = other?;
            if !other.metadata().is_ok_and(|other| other.is_file() && other.len() == self.size) {
                return Ok(false);
            }
            let mut ours = BufReader::with_capacity(CHUNK, self.open(entry)?);
            let mut theirs = BufReader::with_capacity(CHUNK, other);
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
    fn discard(&self, folders: &mut Folders) {
        let (Location::Beside(name), Ok(entry)) = (&self.location, folders.entry(&self.place)) else { return };
        // A later transfer of this job may have the name by now.
        let part = Entry { folder: entry.folder, name: name.into() };
        if part.found().is_ok_and(|found| found.is_some_and(|found| file_id(&found) == self.id)) {
            let _ = unlinkat(&*part.folder, name, AtFlags::empty());
        }
    }
}

/// Removes what a crash of the schedd left of a job's outputs, for a job that will send no more. It blocks.
pub(crate) fn remove_parts(job: &Job, folders: impl IntoIterator<Item = PathBuf>) {
    for folder in folders.into_iter().filter_map(|path| Folder::open(CWD, &path).ok()) {
        remove_leftovers(&folder, &prefix(job), 0);
    }
}

fn remove_leftovers(folder: &Folder, prefix: &str, first: u32) {
    let mut number = first;
    while unlinkat(folder, format!("{prefix}{number}"), AtFlags::empty()).is_ok() {
        number += 1;
    }
}

/// The date tells apart the jobs of two schedds that share a folder.
fn prefix(job: &Job) -> String {
    let (cluster, process) = job.id();
    format!("{PART_PREFIX}{cluster}.{process}.{}.", job.ad.int("QDate").unwrap_or(0))
}

fn is_writable(entry: &Entry) -> bool {
    let allowed = accessat(&*entry.folder, &entry.name, Access::WRITE_OK, AtFlags::EACCESS);
    // Older kernels cannot tell for a thread's effective ids.
    !matches!(allowed, Err(Errno::ACCESS | Errno::PERM | Errno::ROFS))
}

/// Whether a new file would lose what the old one has: other names, another owner, or an access list.
fn must_keep_inode(entry: &Entry, old: &Metadata) -> bool {
    let has_access_list = || {
        let file = entry.folder.open_file(&entry.name, OFlags::RDONLY, 0);
        file.and_then(|file| fgetxattr(file, "system.posix_acl_access", &mut [0u8; 0][..])).is_ok()
    };
    old.nlink() > 1 || old.uid() != rustix::process::geteuid().as_raw() || has_access_list()
}

/// Its own name first, then `NAME.job.12.0`, then that with a number.
fn other_name(entry: &Entry, job: &Job, variant: u32) -> OsString {
    let (cluster, process) = job.id();
    let suffix = match variant {
        0 => return entry.name.clone(),
        1 => format!(".job.{cluster}.{process}"),
        _ => format!(".job.{cluster}.{process}.{variant}"),
    };
    let name = entry.name.as_bytes();
    OsString::from_vec([&name[..name.len().min(MAX_STEM)], suffix.as_bytes()].concat())
}

fn rename_to_new(folder: &Folder, from: &str, to: &OsString) -> rustix::io::Result<()> {
    match renameat_with(folder, from, folder, to, RenameFlags::NOREPLACE) {
        // NFS has no such rename.
        Err(Errno::INVAL | Errno::NOSYS) => match folder.open_file(to, OFlags::PATH, 0) {
            Err(Errno::NOENT) => renameat(folder, from, folder, to),
            found => found.and(Err(Errno::EXIST)),
        },
        renamed => renamed,
    }
}
