//! Storing what arrives. No link is followed in the part of a path that the peer chose.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, fchmod, mkdirat, unlinkat};
use rustix::io::Errno;

use crate::destination::{Destination, IS_THE_LOG, Place, Purpose};
use crate::job::Job;
use crate::line::Piece;
use crate::outcome::{Fault, RECEIVING};
use crate::receiver::Sink;
use crate::rights::{self, Parked, Rights, open_as_user};
use crate::spool;

const PRIVATE_FOLDER: u32 = 0o700;

pub(crate) struct Store {
    rights: Arc<dyn Rights>,
    job: Job,
    pub(crate) purpose: Purpose,
    writer: Parked<Writer>,
    /// Why no more can be stored.
    broken: Option<Fault>,
}

struct Writer {
    destination: Destination,
    open: Option<Open>,
    /// The first. Later files are still stored: a job's `Err` may say why another output is wrong.
    fault: Option<Fault>,
}

struct Open {
    file: File,
    spot: Spot,
    path: PathBuf,
    left: u64,
}

/// A name to open, with all before its last part already found.
struct Spot {
    folder: Option<OwnedFd>,
    name: PathBuf,
    links: OFlags,
}

impl Store {
    /// Outputs count as final until the peer says otherwise.
    pub(crate) fn new(job: &Job, rights: &Arc<dyn Rights>, purpose: Purpose) -> Self {
        Self { rights: rights.clone(), job: job.clone(), purpose, writer: Parked(None), broken: None }
    }

    async fn write<T: Send + 'static>(
        &mut self,
        pieces: Vec<Piece>,
        then: impl FnOnce(Writer) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        if let Some(fault) = &self.broken {
            return Err(fault.clone());
        }
        let (writer, job, purpose) = (self.writer.0.take(), self.job.clone(), self.purpose);
        let work = move || {
            let mut writer = writer.map_or_else(|| Writer::new(&job, purpose), Ok)?;
            pieces.into_iter().for_each(|piece| writer.write(piece));
            then(writer)
        };
        rights::act(&self.rights, work).await.flatten().map_err(|fault| Fault { code: RECEIVING, ..fault })
    }
}

impl Sink for Store {
    fn begin(&mut self, is_final: bool) {
        if self.purpose == Purpose::FinalOutputs && !is_final {
            self.purpose = Purpose::IntermediateOutputs;
        }
    }

    async fn take(&mut self, pieces: Vec<Piece>) {
        match self.write(pieces, Ok).await {
            Ok(writer) => self.writer.0 = Some(writer),
            Err(fault) => self.broken = Some(fault),
        }
    }

    async fn finish(&mut self, pieces: Vec<Piece>, whole: bool) -> Result<(), Fault> {
        if pieces.is_empty() && self.writer.0.is_none() && self.broken.is_none() {
            return Ok(());
        }
        let are_inputs = self.purpose == Purpose::SpooledInputs;
        self.write(pieces, move |writer| writer.finish(whole, are_inputs)).await
    }
}

impl Writer {
    fn new(job: &Job, purpose: Purpose) -> Result<Self, Fault> {
        let destination = Destination::new(job, purpose)?;
        if destination.is_staged() {
            spool::begin(&job.spool).map_err(|error| Fault::writing(&job.spool, error))?;
        }
        Ok(Self { destination, open: None, fault: None })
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

    fn finish(mut self, whole: bool, are_inputs: bool) -> Result<(), Fault> {
        self.discard_open();
        let folder = &self.destination.spool;
        if self.destination.is_staged() {
            let keep = whole && self.fault.is_none();
            let done = if keep { spool::commit(folder, are_inputs) } else { spool::abandon(folder) };
            self.fault = self.fault.or(done.err().map(|error| Fault::writing(folder, error)));
        }
        self.fault.map_or(Ok(()), Err)
    }

    fn file(&mut self, name: &Path, mode: u32, size: u64) -> Result<(), Fault> {
        let Some(place) = self.destination.place(name, false)? else { return Ok(()) };
        let path = place.path();
        let failed = |error: io::Error| unwritable(&place, error);
        // Mode 0 is what Windows sends. The file is not emptied yet, as it may be the log. A pipe must not block.
        let mode = if mode == 0 { 0o600 } else { mode };
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open =
            |spot: &Spot| Ok(open_as_user(spot.folder(), &spot.name, flags | spot.links, Mode::from_raw_mode(mode))?);
        let (spot, file) = Spot::reach(&place, open).map_err(failed)?;
        let file = File::from(file);
        let found = file.metadata().map_err(failed)?;
        if !found.is_file() {
            return Err(
                Fault::writing(&path, Errno::INVAL).advise("it is a pipe or a device; send the output to a file")
            );
        }
        let is_found =
            |log: &PathBuf| fs::metadata(log).is_ok_and(|log| (log.dev(), log.ino()) == (found.dev(), found.ino()));
        if self.destination.event_logs.iter().any(is_found) {
            return Err(Fault::errno(RECEIVING, Errno::PERM, format!("refused to write {path:?}: {IS_THE_LOG}")));
        }
        if found.len() > 0 {
            file.set_len(0).map_err(failed)?;
        }
        if found.mode() & 0o7777 != mode {
            // A file that is another user's, or on a disk without modes, is still worth writing.
            let _ = fchmod(&file, Mode::from_raw_mode(mode));
        }
        self.open = (size > 0).then_some(Open { file, spot, path, left: size });
        Ok(())
    }

    fn data(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let Some(open) = &mut self.open else { return Ok(()) };
        open.file.write_all(bytes).map_err(|error| Fault::writing(&open.path, error))?;
        open.left = open.left.saturating_sub(bytes.len() as u64);
        if open.left == 0 {
            // NFS tells of a full disk or quota only when a descriptor is closed, which `File` does in silence.
            let copy = open.file.try_clone().map_err(|error| Fault::writing(&open.path, error))?;
            nix::unistd::close(copy).map_err(|error| Fault::writing(&open.path, error))?;
            self.open = None;
        }
        Ok(())
    }

    fn folder(&mut self, name: &Path, mode: u32) -> Result<(), Fault> {
        let Some(place) = self.destination.place(name, true)? else { return Ok(()) };
        // Without these bits, nothing could be put in it.
        let mode = Mode::from_raw_mode(mode | PRIVATE_FOLDER);
        let make = |spot: &Spot| {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC | spot.links;
            match mkdirat(spot.folder(), &spot.name, mode) {
                Err(Errno::EXIST) => {
                    drop(open_as_user(spot.folder(), &spot.name, flags | OFlags::PATH, Mode::empty())?)
                }
                Err(error) => return Err(error.into()),
                // The umask may have taken bits away. As for a file, a disk without modes is no failure.
                Ok(()) => _ = fchmod(open_as_user(spot.folder(), &spot.name, flags, Mode::empty())?, mode),
            }
            Ok(())
        };
        Spot::reach(&place, make).map(drop).map_err(|error| unwritable(&place, error))
    }

    /// Part of a file must not pass for the whole.
    fn discard_open(&mut self) {
        if let Some(Open { spot, .. }) = self.open.take() {
            // The transfer has failed already, for a better reason than this could give.
            let _ = unlinkat(spot.folder(), &spot.name, AtFlags::empty());
        }
    }
}

impl Spot {
    /// Makes the folders on the way if they are missing.
    fn reach<T>(place: &Place, act: impl Fn(&Self) -> io::Result<T>) -> io::Result<(Self, T)> {
        let attempt = || Self::find(place).and_then(|spot| act(&spot).map(|done| (spot, done)));
        match attempt() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let trusted =
                    if place.rest.as_os_str().is_empty() { place.trusted.parent() } else { Some(&*place.trusted) };
                DirBuilder::new().recursive(true).mode(PRIVATE_FOLDER).create(trusted.ok_or(error)?)?;
                attempt()
            }
            done => done,
        }
    }

    fn find(place: &Place) -> io::Result<Self> {
        let mut parts = place.rest.iter();
        let Some(last) = parts.next_back() else {
            return Ok(Self { folder: None, name: place.trusted.clone(), links: OFlags::empty() });
        };
        if place.rest == last {
            return Ok(Self { folder: None, name: place.path(), links: OFlags::NOFOLLOW });
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut folder = open_as_user(CWD, &place.trusted, flags, Mode::empty())?;
        for part in parts {
            let enter = || open_as_user(&folder, part, flags | OFlags::NOFOLLOW, Mode::empty());
            folder = match enter() {
                Err(Errno::NOENT) => match mkdirat(&folder, part, Mode::from_raw_mode(PRIVATE_FOLDER)) {
                    // Jobs that end together may share the folder.
                    Ok(()) | Err(Errno::EXIST) => enter()?,
                    Err(error) => return Err(error.into()),
                },
                entered => entered?,
            };
        }
        Ok(Self { folder: Some(folder), name: last.into(), links: OFlags::NOFOLLOW })
    }

    fn folder(&self) -> BorrowedFd<'_> {
        self.folder.as_ref().map_or(CWD, AsFd::as_fd)
    }
}

fn unwritable(place: &Place, error: io::Error) -> Fault {
    let at_link = matches!(Errno::from_io_error(&error), Some(Errno::LOOP | Errno::NOTDIR));
    let fault = Fault::writing(&place.path(), error);
    if at_link && !place.rest.as_os_str().is_empty() {
        return fault.advise("if a symbolic link is in the way, name its target in transfer_output_remaps");
    }
    fault
}
