//! Storing what arrives.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, fchmod, fstatvfs, unlinkat, utimensat};
use rustix::io::Errno;
use rustix::process::{Uid, geteuid};

use crate::destination::{Destination, IS_THE_LOG, Place, Purpose};
use crate::durable::close;
use crate::folders::{Entry, Folders, is_null_device};
use crate::job::Job;
use crate::limits::SPOOL_RESERVE;
use crate::line::Piece;
use crate::outcome::{Fault, RECEIVING};
use crate::policy::AllowedFolders;
use crate::receiver::{Ending, Sink};
use crate::replace::Parts;
use crate::rights::{Owner, Parked};
use crate::spool;
use crate::stamp::{FileId, file_id};

/// A worker dates its inputs back by this, so that a change shows even if it comes within one tick of the disk's clock.
const BACKDATING: Duration = Duration::from_secs(1);

pub(crate) struct Store {
    owner: Owner,
    job: Job,
    pub(crate) purpose: Purpose,
    writer: Option<Parked<Writer>>,
    /// Why no more can be stored.
    broken: Option<Fault>,
    /// Where files went that could not take their own places.
    pub(crate) notes: Vec<String>,
}

struct Writer {
    destination: Destination,
    folders: Folders,
    /// Only final outputs have these. Other files are written in place, where nothing is yet.
    parts: Option<Parts>,
    event_logs: EventLogs,
    open: Option<Open>,
    /// The first. Later files are still stored: a job's `Err` may say why another output is wrong.
    fault: Option<Fault>,
    notes: Vec<String>,
    /// As whom it writes.
    user: Uid,
}

struct Open {
    file: File,
    id: FileId,
    entry: Entry,
    path: PathBuf,
    left: u64,
}

/// The job's logs, which no output may replace: their files, and their names in their folders.
#[derive(Default)]
struct EventLogs {
    files: Vec<FileId>,
    entries: Vec<(FileId, OsString)>,
}

impl Store {
    /// Outputs count as final until the peer says otherwise.
    pub(crate) fn new(job: &Job, owner: &Owner, purpose: Purpose) -> Self {
        Self { owner: owner.clone(), job: job.clone(), purpose, writer: None, broken: None, notes: Vec::new() }
    }

    async fn write<T: Send + 'static>(
        &mut self,
        pieces: Vec<Piece>,
        then: impl FnOnce(Writer) -> T + Send + 'static,
    ) -> Result<T, Fault> {
        if let Some(fault) = &self.broken {
            return Err(fault.clone());
        }
        let parked = self.writer.take();
        let job = self.job.clone();
        let purpose = self.purpose;
        let work = move || {
            let mut writer = parked.map_or_else(|| Writer::new(&job, purpose), |parked| Ok(parked.resume()))?;
            for piece in pieces {
                writer.write(piece);
            }
            Ok(then(writer))
        };
        self.owner.act(work).await.flatten().map_err(|fault| Fault { code: RECEIVING, ..fault })
    }
}

impl Sink for Store {
    fn begin(&mut self, is_final: bool) {
        if self.purpose == Purpose::FinalOutputs && !is_final {
            self.purpose = if self.job.is_command() { Purpose::Streams } else { Purpose::IntermediateOutputs };
        }
    }

    async fn take(&mut self, pieces: Vec<Piece>) {
        let owner = self.owner.clone();
        match self.write(pieces, move |writer| owner.park(writer)).await {
            Ok(writer) => self.writer = Some(writer),
            Err(fault) => self.broken = Some(fault),
        }
    }

    async fn finish(&mut self, pieces: Vec<Piece>, ending: Ending) -> Result<(), Fault> {
        if pieces.is_empty() && self.writer.is_none() && self.broken.is_none() {
            return Ok(());
        }
        let finish = move |mut writer: Writer| (writer.finish(ending), std::mem::take(&mut writer.notes));
        let (stored, notes) = self.write(pieces, finish).await?;
        self.notes = notes;
        stored
    }
}

impl Writer {
    fn new(job: &Job, purpose: Purpose) -> Result<Self, Fault> {
        let destination = Destination::new(job, purpose)?;
        if purpose.is_staged() {
            spool::begin(&job.spool).map_err(|error| Fault::writing(&job.spool, error))?;
        }
        let goes_home = matches!(purpose, Purpose::FinalOutputs | Purpose::Streams);
        let allowed = if goes_home { AllowedFolders::of(job) } else { AllowedFolders::default() };
        Ok(Self {
            // The schedd syncs spooled inputs itself, once for all the jobs of a submission.
            folders: Folders::new(allowed, goes_home || purpose == Purpose::IntermediateOutputs),
            parts: goes_home.then(|| Parts::new(job)),
            event_logs: if goes_home { EventLogs::find(&destination.event_logs) } else { EventLogs::default() },
            destination,
            open: None,
            fault: None,
            notes: Vec::new(),
            user: geteuid(),
        })
    }

    fn write(&mut self, piece: Piece) {
        let done = match piece {
            Piece::File { name, mode, size } => self.file(&name, mode, size),
            Piece::Data(bytes) => self.data(&bytes),
            Piece::Folder { name, mode } => self.folder(&name, mode),
            Piece::Url { name, .. } => {
                let detail = format!("refused to fetch {name:?} from a URL: only workers do that");
                Err(Fault::errno(RECEIVING, Errno::PERM, detail))
            }
        };
        if let Err(fault) = done {
            self.discard_open();
            self.fault.get_or_insert(fault);
        }
    }

    fn finish(&mut self, ending: Ending) -> Result<(), Fault> {
        self.discard_open();
        let stored = self.fault.take().map_or(Ok(()), Err);
        let will_run_again = ending == Ending::Broken || stored.as_ref().is_err_and(|fault| fault.try_again);
        let kept = match &mut self.parts {
            Some(_) if will_run_again => Ok(()),
            Some(parts) => {
                let placed = parts.commit(&mut self.folders, ending == Ending::Failed, &mut self.notes);
                placed.and(self.sync())
            }
            None if self.destination.purpose.is_staged() => {
                self.finish_staged(ending == Ending::Whole && stored.is_ok())
            }
            None => Ok(()),
        };
        stored.and(kept)
    }

    fn finish_staged(&mut self, is_whole: bool) -> Result<(), Fault> {
        let synced = if is_whole { self.sync() } else { Ok(()) };
        let folder = &self.destination.spool;
        let done = match is_whole && synced.is_ok() {
            true => spool::commit(folder, self.destination.purpose == Purpose::SpooledInputs),
            false => spool::abandon(folder),
        };
        synced.and(done.map_err(|error| Fault::writing(folder, error)))
    }

    fn sync(&mut self) -> Result<(), Fault> {
        self.folders.unsynced.as_mut().map_or(Ok(()), |unsynced| unsynced.sync())
    }

    fn file(&mut self, name: &Path, mode: u32, size: u64) -> Result<(), Fault> {
        let Some(place) = self.destination.place(name, false)? else { return Ok(()) };
        // Mode 0 is what Windows sends.
        let mode = if mode == 0 { 0o600 } else { mode };
        let created = self.create(name, &place, mode, size);
        let spare = created.as_ref().err().and_then(|fault| self.destination.spare_place(name, &place, fault));
        self.open = match &spare {
            Some(spare) => self.create(name, spare, mode, size).or(created)?,
            None => created?,
        };
        if size == 0 { self.data(&[]) } else { Ok(()) }
    }

    /// `None` is for what is to be thrown away.
    fn create(&mut self, name: &Path, place: &Place, mode: u32, size: u64) -> Result<Option<Open>, Fault> {
        let path = place.path();
        let failed = |error: io::Error| Fault::writing(&path, error);
        eyrie_host::disk::before_write(&path).map_err(failed)?;
        let entry = self.folders.entry(place).map_err(failed)?;
        if self.destination.is_in_spool {
            leave_room(&entry, size, &path)?;
        }
        let file = match &mut self.parts {
            None => {
                self.folders.changed(&entry.folder, &path).map_err(failed)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
                entry.folder.open_file(&entry.name, flags, mode).map_err(io::Error::from)
            }
            Some(parts) => {
                let old = entry.found().map_err(failed)?;
                if self.event_logs.include(&entry, old.as_ref()) {
                    return Err(Fault::errno(
                        RECEIVING,
                        Errno::PERM,
                        format!("refused to write {path:?}: {IS_THE_LOG}"),
                    ));
                }
                match &old {
                    Some(old) if is_null_device(old) => return Ok(None),
                    // `condor_submit` makes the streams' files, and most short jobs leave one empty.
                    Some(old) if place.is_stream && size == 0 && touch_if_alike(&entry, old, mode) => return Ok(None),
                    Some(old) if old.is_dir() => return Err(Fault::writing(&path, Errno::ISDIR)),
                    Some(old) if !old.is_file() && !old.is_symlink() => {
                        let advice = "it is a pipe or a device; send the output to a file";
                        return Err(Fault::writing(&path, Errno::INVAL).advise(advice));
                    }
                    _ => parts.create(name, place, &entry, old.as_ref(), size, mode),
                }
            }
        };
        let file = file.map_err(failed)?;
        let made = file.metadata().map_err(failed)?;
        if made.mode() & 0o7777 != mode {
            // A file on a disk without modes is still worth writing.
            let _ = fchmod(&file, Mode::from_raw_mode(mode));
        }
        Ok(Some(Open { file, id: file_id(&made), entry, path, left: size }))
    }

    fn data(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let Some(open) = &mut self.open else { return Ok(()) };
        if self.destination.is_in_spool {
            // Other transfers may have taken the room since the file was announced.
            leave_room(&open.entry, bytes.len() as u64, &open.path)?;
        }
        let failed = |error| Fault::writing(&open.path, error);
        eyrie_host::disk::before_write(&open.path).map_err(failed)?;
        open.file.write_all(bytes).map_err(failed)?;
        open.left = open.left.saturating_sub(bytes.len() as u64);
        if open.left > 0 {
            return Ok(());
        }
        if self.destination.purpose == Purpose::Inputs {
            // A disk that keeps no times can still hold a job's files.
            let _ = open.file.set_modified(eyrie_host::system_time() - BACKDATING);
        }
        let copy = open.file.try_clone().map_err(failed)?;
        match &mut self.folders.unsynced {
            // An empty file is nothing but an entry of its folder.
            Some(unsynced) if !bytes.is_empty() => unsynced.add_file(open.id, copy, &open.path).map_err(failed)?,
            _ => close(copy).map_err(failed)?,
        }
        self.open = None;
        Ok(())
    }

    fn folder(&mut self, name: &Path, mode: u32) -> Result<(), Fault> {
        let Some(place) = self.destination.place(name, true)? else { return Ok(()) };
        match self.folders.make(&place, mode).map_err(|error| Fault::writing(&place.path(), error)) {
            // The files in it will fail alike, and bring their folders to the spare place.
            Err(fault) if self.destination.spare_place(name, &place, &fault).is_some() => Ok(()),
            made => made,
        }
    }

    /// Part of a file must not pass for the whole.
    fn discard_open(&mut self) {
        match (self.open.take(), &mut self.parts) {
            (None, _) => {}
            (Some(_), Some(parts)) => parts.discard_last(&mut self.folders),
            // The transfer has failed already, for a better reason than this could give.
            (Some(Open { entry, .. }), None) => _ = unlinkat(&*entry.folder, &entry.name, AtFlags::empty()),
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // While the daemon exits, this may be dropped without the owner's rights. The parts then stay, as after a crash.
        if let Some(parts) = self.parts.as_mut().filter(|_| geteuid() == self.user) {
            parts.discard_all(&mut self.folders);
        }
    }
}

impl EventLogs {
    fn find(paths: &[PathBuf]) -> Self {
        let mut logs = Self::default();
        for entry in paths.iter().filter_map(|path| Entry::at(path).ok()) {
            logs.entries.push((entry.folder.id, entry.name.clone()));
            let Ok(target) = entry.followed() else { continue };
            logs.files.extend(target.found().ok().flatten().as_ref().map(file_id));
            logs.entries.push((target.folder.id, target.name));
        }
        logs
    }

    fn include(&self, entry: &Entry, found: Option<&Metadata>) -> bool {
        found.is_some_and(|found| self.files.contains(&file_id(found)))
            || self.entries.iter().any(|(folder, name)| *folder == entry.folder.id && *name == entry.name)
    }
}

/// Whether `old` is an empty file with this mode, and is now dated as a new one would be. There is then nothing to sync.
fn touch_if_alike(entry: &Entry, old: &Metadata, mode: u32) -> bool {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    old.is_file()
        && old.len() == 0
        && old.mode() & 0o7777 == mode
        && utimensat(&*entry.folder, &entry.name, &times, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// One user's files must not take the room that the queue needs for everybody's jobs.
fn leave_room(entry: &Entry, size: u64, path: &Path) -> Result<(), Fault> {
    let disk = fstatvfs(&*entry.folder).map_err(|error| Fault::writing(path, error))?;
    let reserve = (disk.f_blocks.saturating_mul(disk.f_frsize) / 20).min(SPOOL_RESERVE);
    // A file system that does not tell its size has no reserve.
    if size == 0 || reserve == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= size.saturating_add(reserve) {
        return Ok(());
    }
    Err(Fault::writing(path, Errno::NOSPC).advise("the last of SPOOL's disk is kept for the queue; spool less"))
}
