//! Reading the files of a listing, a batch at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::Ad;
use rustix::fs::{CWD, Mode, OFlags};

use crate::command::{SentFile, SentFiles};
use crate::file_stamp::FileStamp;
use crate::folders::is_null_device;
use crate::framing::{PERMISSIONS, TransferPiece};
use crate::limits::{CHUNK_SIZE, MAX_BATCH_PIECES};
use crate::listing::{FileListing, ListedItem, ListingSide};
use crate::open::{open_as_user, open_resolved};
use crate::outcome::{SandboxKind, TransferError};
use crate::owner::{FileOwner, ParkedFiles};
use crate::sender::{PieceBatch, PieceSource};

/// A sandbox of up to this size is read as it is listed. Larger ones may have to queue, and hold no data meanwhile.
const READ_AHEAD_SIZE: u64 = 64 << 10;

/// The sender's handle on a [`FileReader`], which runs on the owner's threads.
pub(crate) struct DiskSource {
    owner: FileOwner,
    size: u64,
    ready: Option<PieceBatch>,
    reader: Option<ParkedFiles<FileReader>>,
    /// What the listing left out.
    pub(crate) notes: Vec<String>,
    pub(crate) remarks: Ad,
}

struct FileReader {
    items: std::vec::IntoIter<(PathBuf, ListedItem)>,
    open: Option<DepartingFile>,
    max_bytes: Option<u64>,
    announced: u64,
    deferred_error: Option<TransferError>,
    side: ListingSide,
    sent: Option<Arc<SentFiles>>,
}

struct DepartingFile {
    file: File,
    path: PathBuf,
    left: u64,
}

impl DiskSource {
    /// A listing that fails gives a source that fails at once, so that the peer hears why.
    pub(crate) async fn list(
        owner: &FileOwner,
        max_bytes: Option<u64>,
        list: impl FnOnce() -> Result<FileListing, TransferError> + Send + 'static,
    ) -> Self {
        let thread_owner = owner.clone();
        let start = move || {
            let mut listing = list()?;
            let size = listing.size();
            check_input_limit(size, max_bytes)?;
            let items = listing.take_items().into_iter();
            let FileListing { deferred_error: error, side, sent, notes, .. } = listing;
            let reader = FileReader { items, open: None, max_bytes, announced: 0, deferred_error: error, side, sent };
            let (batch, reader) = reader.read(if size <= READ_AHEAD_SIZE { MAX_BATCH_PIECES } else { 1 });
            let reader = reader.map(|reader| thread_owner.park(reader));
            Ok(Self { owner: thread_owner, size, ready: Some(batch), reader, notes, remarks: Ad::default() })
        };
        owner.act(start).await.flatten().unwrap_or_else(|error| Self {
            owner: owner.clone(),
            size: 0,
            ready: Some(failed_batch(error)),
            reader: None,
            notes: Vec::new(),
            remarks: Ad::default(),
        })
    }
}

impl PieceSource for DiskSource {
    fn size(&self) -> u64 {
        self.size
    }

    async fn next(&mut self) -> PieceBatch {
        if let Some(batch) = self.ready.take() {
            return batch;
        }
        let Some(parked) = self.reader.take() else { return PieceBatch { pieces: Vec::new(), end: Some(Ok(())) } };
        let owner = self.owner.clone();
        let read = move || {
            let (batch, reader) = parked.resume().read(MAX_BATCH_PIECES);
            (batch, reader.map(|reader| owner.park(reader)))
        };
        let (batch, reader) = self.owner.act(read).await.unwrap_or_else(|error| (failed_batch(error), None));
        self.reader = reader;
        batch
    }

    fn remarks(&self) -> Ad {
        self.remarks.clone()
    }
}

impl FileReader {
    /// The next batch, and the reader again unless that batch is the last.
    fn read(mut self, max_pieces: usize) -> (PieceBatch, Option<Self>) {
        let mut pieces = Vec::new();
        let mut batch_bytes = 0;
        while batch_bytes < CHUNK_SIZE && pieces.len() < max_pieces {
            match self.next_piece() {
                Ok(Some(piece)) => {
                    batch_bytes += if let TransferPiece::Data(bytes) = &piece { bytes.len() } else { 0 };
                    pieces.push(piece);
                }
                end => return (PieceBatch { pieces, end: Some(end.map(drop)) }, None),
            }
        }
        (PieceBatch { pieces, end: None }, Some(self))
    }

    fn next_piece(&mut self) -> Result<Option<TransferPiece>, TransferError> {
        if let Some(mut open) = self.open.take().filter(|open| open.left > 0) {
            let mut bytes = vec![0; open.left.min(CHUNK_SIZE as u64) as usize];
            open.file.read_exact(&mut bytes).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    TransferError::reading(&open.path, io::Error::other("it shrank as it was sent"))
                }
                _ => TransferError::reading(&open.path, error),
            })?;
            open.left -= bytes.len() as u64;
            self.open = Some(open);
            return Ok(Some(TransferPiece::Data(bytes)));
        }
        while let Some((name, item)) = self.items.next() {
            let piece = match item {
                ListedItem::Folder { mode } => Ok(TransferPiece::Folder { name, mode }),
                ListedItem::Url(url) => Ok(TransferPiece::Url { name, url }),
                ListedItem::File { path, .. } => self.begin_file(name, path),
            };
            match piece {
                // One output that cannot be read must not cost the others.
                Err(error) if matches!(self.side, ListingSide::Worker { .. }) => {
                    self.deferred_error.get_or_insert(error);
                }
                piece => return piece.map(Some),
            }
        }
        self.deferred_error.take().map_or(Ok(None), Err)
    }

    fn begin_file(&mut self, name: PathBuf, path: PathBuf) -> Result<TransferPiece, TransferError> {
        let (file, metadata) = self.open(&path).map_err(|error| TransferError::reading(&path, error))?;
        self.announced = self.announced.saturating_add(metadata.len());
        check_input_limit(self.announced, self.max_bytes)?;
        if let Some(sent) = &self.sent {
            sent.insert(&name, SentFile { source: path.clone(), stamp: FileStamp::of(&metadata) });
        }
        self.open = Some(DepartingFile { file, path, left: metadata.len() });
        Ok(TransferPiece::File { name, mode: metadata.mode() & PERMISSIONS, size: metadata.len() })
    }

    fn open(&self, path: &Path) -> io::Result<(File, std::fs::Metadata)> {
        // It may have become a pipe since it was listed, and opening that would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(match self.side {
            ListingSide::Worker { .. } => open_resolved(path, flags)?,
            ListingSide::AccessPoint(_) => open_as_user(CWD, path, flags, Mode::empty())?,
        });
        let metadata = file.metadata()?;
        if let ListingSide::AccessPoint(allowed) = &self.side
            && !is_null_device(&metadata)
        {
            allowed.check(&file, None)?;
        }
        Ok((file, metadata))
    }
}

fn check_input_limit(bytes: u64, max_bytes: Option<u64>) -> Result<(), TransferError> {
    max_bytes
        .filter(|&limit| bytes > limit)
        .map_or(Ok(()), |limit| Err(TransferError::too_large(SandboxKind::Input, limit)))
}

fn failed_batch(error: TransferError) -> PieceBatch {
    PieceBatch { pieces: Vec::new(), end: Some(Err(error)) }
}
