//! Reading the files of a listing, a batch at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::Ad;
use rustix::fs::{CWD, Mode, OFlags};

use crate::command::{SentFile, SentFiles};
use crate::folders::is_null_device;
use crate::limits::{BATCH, CHUNK};
use crate::line::{PERMISSIONS, Piece};
use crate::listing::{Item, Listing, Side};
use crate::open::{open_as_user, open_resolved};
use crate::outcome::{Fault, INPUT_TOO_LARGE};
use crate::rights::{Owner, Parked};
use crate::sender::{Batch, Source};
use crate::stamp::Stamp;

/// A sandbox of up to this size is read as it is listed. Larger ones may have to queue, and hold no data meanwhile.
const SMALL: u64 = 64 << 10;

pub(crate) struct Files {
    owner: Owner,
    size: u64,
    ready: Option<Batch>,
    reader: Option<Parked<Reader>>,
    /// What the listing left out.
    pub(crate) notes: Vec<String>,
    pub(crate) remarks: Ad,
}

struct Reader {
    items: std::vec::IntoIter<(PathBuf, Item)>,
    open: Option<Open>,
    max_bytes: Option<u64>,
    announced: u64,
    last_fault: Option<Fault>,
    side: Side,
    sent: Option<Arc<SentFiles>>,
}

struct Open {
    file: File,
    path: PathBuf,
    left: u64,
}

impl Files {
    /// A listing that fails gives a source that fails at once, so that the peer hears why.
    pub(crate) async fn list(
        owner: &Owner,
        max_bytes: Option<u64>,
        list: impl FnOnce() -> Result<Listing, Fault> + Send + 'static,
    ) -> Self {
        let own = owner.clone();
        let start = move || {
            let mut listing = list()?;
            let size = listing.size();
            check(size, max_bytes)?;
            let items = listing.take_items().into_iter();
            let Listing { fault, side, sent, notes, .. } = listing;
            let reader = Reader { items, open: None, max_bytes, announced: 0, last_fault: fault, side, sent };
            let (batch, reader) = reader.read(size <= SMALL);
            let reader = reader.map(|reader| own.park(reader));
            Ok(Self { owner: own, size, ready: Some(batch), reader, notes, remarks: Ad::default() })
        };
        owner.act(start).await.flatten().unwrap_or_else(|fault| Self {
            owner: owner.clone(),
            size: 0,
            ready: Some(failed(fault)),
            reader: None,
            notes: Vec::new(),
            remarks: Ad::default(),
        })
    }
}

impl Source for Files {
    fn size(&self) -> u64 {
        self.size
    }

    async fn next(&mut self) -> Batch {
        if let Some(batch) = self.ready.take() {
            return batch;
        }
        let Some(parked) = self.reader.take() else { return Batch { pieces: Vec::new(), end: Some(Ok(())) } };
        let owner = self.owner.clone();
        let read = move || {
            let (batch, reader) = parked.resume().read(true);
            (batch, reader.map(|reader| owner.park(reader)))
        };
        let (batch, reader) = self.owner.act(read).await.unwrap_or_else(|fault| (failed(fault), None));
        self.reader = reader;
        batch
    }

    fn remarks(&self) -> Ad {
        self.remarks.clone()
    }
}

impl Reader {
    /// A batch, and the reader unless that was the last. Without `bodies` it stops at the first name.
    fn read(mut self, bodies: bool) -> (Batch, Option<Self>) {
        let mut pieces = Vec::new();
        let mut held = 0;
        while held < CHUNK && pieces.len() < if bodies { BATCH } else { 1 } {
            match self.piece() {
                Ok(Some(piece)) => {
                    held += if let Piece::Data(bytes) = &piece { bytes.len() } else { 0 };
                    pieces.push(piece);
                }
                end => return (Batch { pieces, end: Some(end.map(drop)) }, None),
            }
        }
        (Batch { pieces, end: None }, Some(self))
    }

    fn piece(&mut self) -> Result<Option<Piece>, Fault> {
        if let Some(mut open) = self.open.take().filter(|open| open.left > 0) {
            let mut bytes = vec![0; open.left.min(CHUNK as u64) as usize];
            open.file.read_exact(&mut bytes).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => {
                    Fault::reading(&open.path, io::Error::other("it shrank as it was sent"))
                }
                _ => Fault::reading(&open.path, error),
            })?;
            open.left -= bytes.len() as u64;
            self.open = Some(open);
            return Ok(Some(Piece::Data(bytes)));
        }
        while let Some((name, item)) = self.items.next() {
            let piece = match item {
                Item::Folder { mode } => Ok(Piece::Folder { name, mode }),
                Item::Url(url) => Ok(Piece::Url { name, url }),
                Item::File { path, .. } => self.file(name, path),
            };
            match piece {
                // One output that cannot be read must not cost the others.
                Err(fault) if matches!(self.side, Side::Worker { .. }) => _ = self.last_fault.get_or_insert(fault),
                piece => return piece.map(Some),
            }
        }
        self.last_fault.take().map_or(Ok(None), Err)
    }

    fn file(&mut self, name: PathBuf, path: PathBuf) -> Result<Piece, Fault> {
        let (file, metadata) = self.open(&path).map_err(|error| Fault::reading(&path, error))?;
        self.announced = self.announced.saturating_add(metadata.len());
        check(self.announced, self.max_bytes)?;
        if let Some(sent) = &self.sent {
            sent.insert(&name, SentFile { source: path.clone(), stamp: Stamp::of(&metadata) });
        }
        self.open = Some(Open { file, path, left: metadata.len() });
        Ok(Piece::File { name, mode: metadata.mode() & PERMISSIONS, size: metadata.len() })
    }

    fn open(&self, path: &Path) -> io::Result<(File, std::fs::Metadata)> {
        // It may have become a pipe since it was listed, and opening that would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(match self.side {
            Side::Worker { .. } => open_resolved(path, flags)?,
            Side::AccessPoint(_) => open_as_user(CWD, path, flags, Mode::empty())?,
        });
        let metadata = file.metadata()?;
        if let Side::AccessPoint(allowed) = &self.side
            && !is_null_device(&metadata)
        {
            allowed.check(&file, None)?;
        }
        Ok((file, metadata))
    }
}

fn check(bytes: u64, max_bytes: Option<u64>) -> Result<(), Fault> {
    max_bytes.filter(|&limit| bytes > limit).map_or(Ok(()), |limit| Err(Fault::too_large(INPUT_TOO_LARGE, limit)))
}

fn failed(fault: Fault) -> Batch {
    Batch { pieces: Vec::new(), end: Some(Err(fault)) }
}
