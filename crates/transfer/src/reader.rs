//! Reading the files of a listing, a batch at a time.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use crate::limits::{BATCH, CHUNK};
use crate::line::{PERMISSIONS, Piece};
use crate::listing::{Item, Listing};
use crate::outcome::{Fault, INPUT_TOO_LARGE};
use crate::rights::{self, Parked, Rights};
use crate::sender::{Batch, Source};

/// A sandbox of up to this size is read as it is listed. Larger ones may have to queue, and hold no data meanwhile.
const SMALL: u64 = 64 << 10;

pub(crate) struct Files {
    rights: Arc<dyn Rights>,
    size: u64,
    ready: Option<Batch>,
    reader: Parked<Reader>,
}

struct Reader {
    items: std::vec::IntoIter<(PathBuf, Item)>,
    open: Option<Open>,
    max_bytes: Option<u64>,
    announced: u64,
    last_fault: Option<Fault>,
    links: ResolveFlags,
}

struct Open {
    file: File,
    path: PathBuf,
    left: u64,
}

impl Files {
    /// A listing that fails gives a source that fails at once, so that the peer hears why.
    pub(crate) async fn list(
        rights: &Arc<dyn Rights>,
        max_bytes: Option<u64>,
        list: impl FnOnce() -> Result<Listing, Fault> + Send + 'static,
    ) -> Self {
        let start = move || {
            let mut listing = list()?;
            let size = listing.size();
            check(size, max_bytes)?;
            let links = if listing.is_resolved { ResolveFlags::NO_SYMLINKS } else { ResolveFlags::NO_MAGICLINKS };
            let (last_fault, items) = (listing.fault.take(), listing.into_items().into_iter());
            let reader = Reader { items, open: None, max_bytes, announced: 0, last_fault, links };
            Ok((size, reader.read(size <= SMALL)))
        };
        let (size, (batch, reader)) =
            rights::act(rights, start).await.flatten().unwrap_or_else(|fault| (0, failed(fault)));
        Self { rights: rights.clone(), size, ready: Some(batch), reader: Parked(reader) }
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
        let Some(reader) = self.reader.0.take() else { return Batch { pieces: Vec::new(), end: Some(Ok(())) } };
        let (batch, reader) = rights::act(&self.rights, move || reader.read(true)).await.unwrap_or_else(failed);
        self.reader.0 = reader;
        batch
    }
}

impl Reader {
    /// A batch, and the reader unless that was the last. Without `bodies` it stops at the first name.
    fn read(mut self, bodies: bool) -> (Batch, Option<Self>) {
        let (mut pieces, mut held) = (Vec::new(), 0);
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
        let Some((name, item)) = self.items.next() else { return self.last_fault.take().map_or(Ok(None), Err) };
        Ok(Some(match item {
            Item::Folder { mode } => Piece::Folder { name, mode },
            Item::Url(url) => Piece::Url { name, url },
            Item::File { path, .. } => {
                // It may have become a pipe since it was listed, and opening that would wait for a writer.
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = openat2(CWD, &path, flags, Mode::empty(), self.links)
                    .map_err(|error| Fault::reading(&path, error))?;
                let file = File::from(file);
                let metadata = file.metadata().map_err(|error| Fault::reading(&path, error))?;
                self.announced = self.announced.saturating_add(metadata.len());
                check(self.announced, self.max_bytes)?;
                self.open = Some(Open { file, path, left: metadata.len() });
                Piece::File { name, mode: metadata.mode() & PERMISSIONS, size: metadata.len() }
            }
        }))
    }
}

fn check(bytes: u64, max_bytes: Option<u64>) -> Result<(), Fault> {
    max_bytes.filter(|&limit| bytes > limit).map_or(Ok(()), |limit| Err(Fault::too_large(INPUT_TOO_LARGE, limit)))
}

fn failed(fault: Fault) -> (Batch, Option<Reader>) {
    (Batch { pieces: Vec::new(), end: Some(Err(fault)) }, None)
}
