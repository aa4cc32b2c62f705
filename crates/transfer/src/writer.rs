//! Writing the files and folders that arrive to the disk.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{AtFlags, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, fchmod, fstatvfs, unlinkat, utimensat};
use rustix::io::Errno;
use rustix::process::{Uid, geteuid};

use crate::destination::{DestinationPath, DestinationRules, IS_THE_LOG, ReceivePurpose};
use crate::directory_access::AllowedFolders;
use crate::durable::{UnsyncedFiles, close};
use crate::file_stamp::{FileId, file_id};
use crate::folders::{FolderEntry, FolderOpener, is_null_device};
use crate::framing::TransferPiece;
use crate::job_files::JobFiles;
use crate::limits::SPOOL_RESERVE;
use crate::outcome::{RECEIVE_FAILED, TransferError};
use crate::owner::{FileOwner, ParkedFiles};
use crate::partial_files::PartialFiles;
use crate::receiver::{PieceSink, TransferEnding};
use crate::spool;

/// A worker dates its inputs back by this, so that a change shows even if it comes within one tick of the disk's clock.
const BACKDATING: Duration = Duration::from_secs(1);

/// The receiver's handle on a [`FileWriter`], which runs on the owner's threads.
pub(crate) struct DiskSink {
    owner: FileOwner,
    job: JobFiles,
    pub(crate) purpose: ReceivePurpose,
    writer: Option<ParkedFiles<FileWriter>>,
    /// Why no more can be stored.
    fatal_error: Option<TransferError>,
    /// Where files went that could not take their own destinations.
    pub(crate) notes: Vec<String>,
}

struct FileWriter {
    rules: DestinationRules,
    folders: FolderOpener,
    /// Only final outputs have these. Other files are written in place, where nothing is yet.
    partial_files: Option<PartialFiles>,
    event_logs: ProtectedLogs,
    open: Option<ArrivingFile>,
    /// Later files are still stored: a job's `Err` may say why another output is wrong.
    first_error: Option<TransferError>,
    notes: Vec<String>,
    /// The user as whom the files are written.
    user: Uid,
}

struct ArrivingFile {
    file: File,
    id: FileId,
    entry: FolderEntry,
    path: PathBuf,
    left: u64,
}

/// The job's logs, which no output may replace: their files, and their names in their folders.
#[derive(Default)]
struct ProtectedLogs {
    files: Vec<FileId>,
    entries: Vec<(FileId, OsString)>,
}

impl DiskSink {
    /// Outputs count as final until the peer says otherwise.
    pub(crate) fn new(job: &JobFiles, owner: &FileOwner, purpose: ReceivePurpose) -> Self {
        Self { owner: owner.clone(), job: job.clone(), purpose, writer: None, fatal_error: None, notes: Vec::new() }
    }

    async fn write<T: Send + 'static>(
        &mut self,
        pieces: Vec<TransferPiece>,
        then: impl FnOnce(FileWriter) -> T + Send + 'static,
    ) -> Result<T, TransferError> {
        if let Some(error) = &self.fatal_error {
            return Err(error.clone());
        }
        let parked = self.writer.take();
        let job = self.job.clone();
        let purpose = self.purpose;
        let work = move || {
            let mut writer = parked.map_or_else(|| FileWriter::new(&job, purpose), |parked| Ok(parked.resume()))?;
            for piece in pieces {
                writer.write(piece);
            }
            Ok(then(writer))
        };
        self.owner.act(work).await.flatten().map_err(|error| TransferError { code: RECEIVE_FAILED, ..error })
    }
}

impl PieceSink for DiskSink {
    fn begin(&mut self, is_final: bool) {
        if self.purpose == ReceivePurpose::FinalOutputs && !is_final {
            self.purpose =
                if self.job.is_command() { ReceivePurpose::Streams } else { ReceivePurpose::IntermediateOutputs };
        }
    }

    async fn take(&mut self, pieces: Vec<TransferPiece>) {
        let owner = self.owner.clone();
        match self.write(pieces, move |writer| owner.park(writer)).await {
            Ok(writer) => self.writer = Some(writer),
            Err(error) => self.fatal_error = Some(error),
        }
    }

    async fn finish(&mut self, pieces: Vec<TransferPiece>, ending: TransferEnding) -> Result<(), TransferError> {
        if pieces.is_empty() && self.writer.is_none() && self.fatal_error.is_none() {
            return Ok(());
        }
        let finish = move |mut writer: FileWriter| (writer.finish(ending), std::mem::take(&mut writer.notes));
        let (stored, notes) = self.write(pieces, finish).await?;
        self.notes = notes;
        stored
    }
}

impl FileWriter {
    fn new(job: &JobFiles, purpose: ReceivePurpose) -> Result<Self, TransferError> {
        let destination = DestinationRules::new(job, purpose)?;
        if purpose.is_staged() {
            spool::begin(&job.spool_folder).map_err(|error| TransferError::writing(&job.spool_folder, error))?;
        }
        let goes_to_iwd = matches!(purpose, ReceivePurpose::FinalOutputs | ReceivePurpose::Streams);
        let allowed = if goes_to_iwd { job.allowed_folders() } else { AllowedFolders::default() };
        // The schedd syncs spooled inputs itself, once for all the jobs of a submission.
        let must_sync = goes_to_iwd || purpose == ReceivePurpose::IntermediateOutputs;
        Ok(Self {
            folders: FolderOpener::new(allowed, must_sync.then(UnsyncedFiles::default)),
            partial_files: goes_to_iwd.then(|| PartialFiles::new(job)),
            event_logs: if goes_to_iwd {
                ProtectedLogs::find(&destination.event_logs)
            } else {
                ProtectedLogs::default()
            },
            rules: destination,
            open: None,
            first_error: None,
            notes: Vec::new(),
            user: geteuid(),
        })
    }

    fn write(&mut self, piece: TransferPiece) {
        let done = match piece {
            TransferPiece::File { name, mode, size } => self.begin_file(&name, mode, size),
            TransferPiece::Data(bytes) => self.write_data(&bytes),
            TransferPiece::Folder { name, mode } => self.make_folder(&name, mode),
            TransferPiece::Url { name, .. } => {
                let detail = format!("refused to fetch {name:?} from a URL: only workers do that");
                Err(TransferError::errno(RECEIVE_FAILED, Errno::PERM, detail))
            }
        };
        if let Err(error) = done {
            self.discard_open();
            self.first_error.get_or_insert(error);
        }
    }

    fn finish(&mut self, ending: TransferEnding) -> Result<(), TransferError> {
        self.discard_open();
        let stored = self.first_error.take().map_or(Ok(()), Err);
        let will_run_again = ending == TransferEnding::Broken || stored.as_ref().is_err_and(|error| error.try_again);
        let kept = match &mut self.partial_files {
            Some(_) if will_run_again => Ok(()),
            Some(partial_files) => {
                let placed = partial_files.commit(&mut self.folders, ending, &mut self.notes);
                placed.and(self.folders.sync())
            }
            None if self.rules.purpose.is_staged() => {
                self.finish_staged(ending == TransferEnding::Whole && stored.is_ok())
            }
            None => Ok(()),
        };
        stored.and(kept)
    }

    fn finish_staged(&mut self, is_whole: bool) -> Result<(), TransferError> {
        let synced = if is_whole { self.folders.sync() } else { Ok(()) };
        let folder = &self.rules.spool;
        let done = match is_whole && synced.is_ok() {
            true => spool::commit(folder, self.rules.purpose == ReceivePurpose::SpooledInputs),
            false => spool::abandon(folder),
        };
        synced.and(done.map_err(|error| TransferError::writing(folder, error)))
    }

    fn begin_file(&mut self, name: &Path, mode: u32, size: u64) -> Result<(), TransferError> {
        let Some(destination) = self.rules.destination_of(name, false)? else { return Ok(()) };
        // Mode 0 is what Windows sends.
        let mode = if mode == 0 { 0o600 } else { mode };
        let created = self.create(name, &destination, mode, size);
        let fallback = created.as_ref().err().and_then(|error| self.rules.fallback_for(name, &destination, error));
        self.open = match &fallback {
            Some(fallback) => self.create(name, fallback, mode, size).or(created)?,
            None => created?,
        };
        if size == 0 { self.write_data(&[]) } else { Ok(()) }
    }

    /// Opens the file to write to. `None` for a file that is to be thrown away.
    fn create(
        &mut self,
        name: &Path,
        destination: &DestinationPath,
        mode: u32,
        size: u64,
    ) -> Result<Option<ArrivingFile>, TransferError> {
        let path = destination.path();
        let failed = |error: io::Error| TransferError::writing(&path, error);
        eyrie_host::disk::before_write(&path).map_err(failed)?;
        let entry = self.folders.entry(destination).map_err(failed)?;
        if self.rules.is_in_spool {
            check_spool_reserve(&entry, size, &path)?;
        }
        let file = match &mut self.partial_files {
            None => {
                self.folders.note_change(&entry.folder, &path).map_err(failed)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
                entry.folder.open_file(&entry.name, flags, mode).map_err(io::Error::from)
            }
            Some(partial_files) => {
                let old = entry.metadata().map_err(failed)?;
                if self.event_logs.include(&entry, old.as_ref()) {
                    return Err(TransferError::errno(
                        RECEIVE_FAILED,
                        Errno::PERM,
                        format!("refused to write {path:?}: {IS_THE_LOG}"),
                    ));
                }
                match &old {
                    Some(old) if is_null_device(old) => return Ok(None),
                    // `condor_submit` makes the streams' files, and most short jobs leave one empty.
                    Some(old) if destination.is_stream && size == 0 && touch_if_alike(&entry, old, mode) => {
                        return Ok(None);
                    }
                    Some(old) if old.is_dir() => return Err(TransferError::writing(&path, Errno::ISDIR)),
                    Some(old) if !old.is_file() && !old.is_symlink() => {
                        let advice = "it is a pipe or a device; send the output to a file";
                        return Err(TransferError::writing(&path, Errno::INVAL).with_advice(advice));
                    }
                    _ => partial_files.create(name, destination, &entry, old.as_ref(), size, mode),
                }
            }
        };
        let file = file.map_err(failed)?;
        let made = file.metadata().map_err(failed)?;
        if made.mode() & 0o7777 != mode {
            // A file on a disk without modes is still worth writing.
            let _ = fchmod(&file, Mode::from_raw_mode(mode));
        }
        Ok(Some(ArrivingFile { file, id: file_id(&made), entry, path, left: size }))
    }

    fn write_data(&mut self, bytes: &[u8]) -> Result<(), TransferError> {
        let Some(open) = &mut self.open else { return Ok(()) };
        if self.rules.is_in_spool {
            // Other transfers may have taken the room since the file was announced.
            check_spool_reserve(&open.entry, bytes.len() as u64, &open.path)?;
        }
        let failed = |error| TransferError::writing(&open.path, error);
        eyrie_host::disk::before_write(&open.path).map_err(failed)?;
        open.file.write_all(bytes).map_err(failed)?;
        open.left = open.left.saturating_sub(bytes.len() as u64);
        if open.left > 0 {
            return Ok(());
        }
        if self.rules.purpose == ReceivePurpose::Inputs {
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

    fn make_folder(&mut self, name: &Path, mode: u32) -> Result<(), TransferError> {
        let Some(destination) = self.rules.destination_of(name, true)? else { return Ok(()) };
        match self.folders.make(&destination, mode).map_err(|error| TransferError::writing(&destination.path(), error))
        {
            // The files in it will fail alike, and bring their folders to the fallback folder.
            Err(error) if self.rules.fallback_for(name, &destination, &error).is_some() => Ok(()),
            made => made,
        }
    }

    /// Removes the file that was arriving, since part of a file must not pass for the whole.
    fn discard_open(&mut self) {
        match (self.open.take(), &mut self.partial_files) {
            (None, _) => {}
            (Some(_), Some(partial_files)) => partial_files.discard_last(&mut self.folders),
            // The transfer has failed already, for a better reason than this could give.
            (Some(ArrivingFile { entry, .. }), None) => {
                let _ = unlinkat(&*entry.folder, &entry.name, AtFlags::empty());
            }
        }
    }
}

impl Drop for FileWriter {
    fn drop(&mut self) {
        // While the daemon exits, this may be dropped without the owner's rights. The partial files then stay, as after a crash.
        if let Some(partial_files) = self.partial_files.as_mut().filter(|_| geteuid() == self.user) {
            partial_files.discard_all(&mut self.folders);
        }
    }
}

impl ProtectedLogs {
    fn find(paths: &[PathBuf]) -> Self {
        let mut logs = Self::default();
        for entry in paths.iter().filter_map(|path| FolderEntry::at(path).ok()) {
            logs.entries.push((entry.folder.id, entry.name.clone()));
            let Ok(target) = entry.follow_links() else { continue };
            logs.files.extend(target.metadata().ok().flatten().as_ref().map(file_id));
            logs.entries.push((target.folder.id, target.name));
        }
        logs
    }

    fn include(&self, entry: &FolderEntry, found: Option<&Metadata>) -> bool {
        found.is_some_and(|found| self.files.contains(&file_id(found)))
            || self.entries.iter().any(|(folder, name)| *folder == entry.folder.id && *name == entry.name)
    }
}

/// Whether `old` is an empty file with this mode, and is now dated as a new one would be. There is then nothing to sync.
fn touch_if_alike(entry: &FolderEntry, old: &Metadata, mode: u32) -> bool {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    let times = Timestamps { last_access: now, last_modification: now };
    old.is_file()
        && old.len() == 0
        && old.mode() & 0o7777 == mode
        && utimensat(&*entry.folder, &entry.name, &times, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

/// Fails if `size` more bytes would reach into the reserve of `SPOOL`: one user's files must not
/// take the room that the queue needs for everybody's jobs.
fn check_spool_reserve(entry: &FolderEntry, size: u64, path: &Path) -> Result<(), TransferError> {
    let disk = fstatvfs(&*entry.folder).map_err(|error| TransferError::writing(path, error))?;
    let reserve = (disk.f_blocks.saturating_mul(disk.f_frsize) / 20).min(SPOOL_RESERVE);
    // A file system that does not tell its size has no reserve.
    if size == 0 || reserve == 0 || disk.f_bavail.saturating_mul(disk.f_frsize) >= size.saturating_add(reserve) {
        return Ok(());
    }
    Err(TransferError::writing(path, Errno::NOSPC)
        .with_advice("the last of SPOOL's disk is kept for the queue; spool less"))
}
