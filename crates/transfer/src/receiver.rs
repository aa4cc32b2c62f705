//! The receiving end of a transfer.

use std::path::PathBuf;

use eyrie_classad::Ad;
use eyrie_job::attr;
use eyrie_wire::{Stream, WireError};
use rustix::io::Errno;

use crate::go_ahead::Gate;
use crate::limits::{BATCH, CHUNK, LONG_PATIENCE, MAX_ITEMS, PATIENCE};
use crate::line::{Line, MISSING, PERMISSIONS, Piece, item};
use crate::outcome::{Fault, OUTPUT_TOO_LARGE, RECEIVING, TransferTotals};
use crate::{delegation, report, stats};

// The `SubCommand`s of an item that an ad describes.
const STORED_AT_URL: i64 = 7;
const REUSE: i64 = 8;
const SIGN_URLS: i64 = 9;

/// Where a receiver's items go. Their names are as the peer gave them.
pub(crate) trait Sink {
    /// Comes first. `is_final` marks the outputs of a job that has ended.
    fn begin(&mut self, is_final: bool);

    /// A piece that cannot be stored is remembered for [`Sink::finish`], since the peer will not listen before that.
    async fn take(&mut self, pieces: Vec<Piece>);

    /// Takes the last pieces.
    async fn finish(&mut self, pieces: Vec<Piece>, ending: Ending) -> Result<(), Fault>;
}

/// How a transfer ended, apart from what its [`Sink`] made of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Whole,
    /// For good, so the files that did come are all that the owner will get.
    Failed,
    /// It will be tried again, or the job will run again.
    Broken,
}

/// What the peer may send.
#[derive(Clone, Copy, Default)]
pub(crate) struct Expected {
    pub(crate) max_bytes: Option<u64>,
    /// It may delegate a proxy, which costs us a new key.
    pub(crate) proxy: bool,
    /// It may fall silent while it runs plugins.
    pub(crate) plugins: bool,
}

pub(crate) async fn receive(
    stream: &mut Stream,
    gate: Gate<'_>,
    expected: Expected,
    sink: &mut impl Sink,
    moved: &mut TransferTotals,
) -> Result<(), Fault> {
    let mut line = Line::new(stream)?;
    let mut opening = line.message().await?;
    sink.begin(opening.int()? != 0);
    let size = opening.ad()?.int("SandboxSize").unwrap_or(0).max(0) as u64;
    let mut receiver = Receiver { line, gate, expected, sink, moved, size, batch: Vec::new(), held: 0, lost_url: None };
    let ending = receiver.items().await;

    let Receiver { mut line, mut gate, sink, moved, batch, lost_url, .. } = receiver;
    let first_fault = ending.as_ref().map_or_else(Some, |reported| reported.as_ref().or(lost_url.as_ref()));
    let how = first_fault.map_or(Ending::Whole, |fault| if fault.try_again { Ending::Broken } else { Ending::Failed });
    let stored = gate.wait_for_disk(sink.finish(batch, how)).await;
    gate.leave();
    let fault = match (ending, stored) {
        (Err(fault), _) if fault.try_again => return Err(fault),
        (Err(fault), _) | (_, Err(fault)) => Some(fault),
        (Ok(reported), Ok(())) => reported.or(lost_url),
    };
    let counts = [("CedarFilesCount", moved.files), ("CedarSizeBytes", moved.bytes)];
    let remarks = if moved.folders > 0 { stats::with_counts(&Ad::default(), &counts) } else { Ad::default() };
    report::put(&mut line, fault.as_ref(), &remarks)?;
    let told = line.flush().await;
    fault.map_or(told.map_err(Fault::from), Err)
}

struct Receiver<'a, 'g, S> {
    line: Line<'a>,
    gate: Gate<'g>,
    expected: Expected,
    sink: &'a mut S,
    moved: &'a mut TransferTotals,
    size: u64,
    batch: Vec<Piece>,
    /// The bytes in the batch.
    held: usize,
    /// The first file that the peer failed to store at a URL.
    lost_url: Option<Fault>,
}

impl<S: Sink> Receiver<'_, '_, S> {
    /// Reads to the end of the sender's report, and gives the failure in that.
    async fn items(&mut self) -> Result<Option<Fault>, Fault> {
        let mut early = None;
        for _ in 0..=MAX_ITEMS {
            let kind = match early.take() {
                Some(kind) => kind,
                None => self.line.int().await?,
            };
            if kind == item::END {
                self.gate.start();
                return Ok(report::get(&mut self.line, self.moved).await?);
            }
            if matches!(kind, item::ENCRYPTED_FILE | item::URL) && !self.line.is_sealed() {
                let detail = "the peer wants to encrypt a file or a URL, and the connection is clear";
                return Err(Fault::errno(RECEIVING, Errno::PERM, detail.into()).advise("let both ends use AES"));
            }
            let name = self.line.name().await?;
            self.gate.pass_as_receiver(&mut self.line, self.size, self.expected.max_bytes).await?;
            match kind {
                // AES cannot be switched off, so the three are framed alike.
                item::FILE | item::ENCRYPTED_FILE | item::CLEAR_FILE => self.file(name).await?,
                item::FOLDER => {
                    let mode = self.line.int().await? as u32 & PERMISSIONS;
                    self.moved.folders += 1;
                    self.pass_on(Piece::Folder { name, mode }).await;
                }
                item::URL => {
                    let url = self.line.message().await?.string()?;
                    self.moved.urls += 1;
                    self.pass_on(Piece::Url { name, url }).await;
                }
                item::PROXY if std::mem::take(&mut self.expected.proxy) => self.proxy(name).await?,
                item::DESCRIBED => early = self.described().await?,
                _ => return Err(WireError::Malformed("a kind of item that does not belong in this transfer").into()),
            }
        }
        let detail = format!("the peer sent more than {MAX_ITEMS} files and folders");
        Err(Fault::errno(RECEIVING, Errno::TOOBIG, detail).advise("put them in an archive"))
    }

    async fn file(&mut self, name: PathBuf) -> Result<(), Fault> {
        let mode = self.line.int().await?;
        let (size, chunk) = self.line.size().await?;
        if mode == MISSING {
            return if size == 0 { Ok(()) } else { Err(WireError::Malformed("a body for a missing file").into()) };
        }
        if let Some(limit) = self.expected.max_bytes.filter(|&limit| self.moved.bytes.saturating_add(size) > limit) {
            return Err(Fault::too_large(OUTPUT_TOO_LARGE, limit));
        }
        self.pass_on(Piece::File { name, mode: mode as u32 & PERMISSIONS, size }).await;
        let mut left = size;
        while left > 0 {
            let bytes = self.line.chunk(left.min(chunk as u64) as usize).await?;
            left -= bytes.len() as u64;
            if let Some(crossing) = &mut self.gate.crossing {
                crossing.pass(bytes.len()).await;
            }
            self.moved.bytes += bytes.len() as u64;
            self.pass_on(Piece::Data(bytes)).await;
        }
        self.moved.files += 1;
        Ok(())
    }

    async fn proxy(&mut self, name: PathBuf) -> Result<(), Fault> {
        let proxy = delegation::accept(&mut self.line).await?;
        self.pass_on(Piece::File { name, mode: 0o600, size: proxy.len() as u64 }).await;
        self.pass_on(Piece::Data(proxy)).await;
        self.moved.files += 1;
        Ok(())
    }

    /// A stock peer whose plugin gave no result leaves out the ad. The next item's kind is then returned.
    async fn described(&mut self) -> Result<Option<i64>, Fault> {
        self.line.set_patience(if self.expected.plugins { LONG_PATIENCE } else { PATIENCE });
        let lent = if self.expected.plugins { self.gate.step_aside() } else { None };
        let mut message = self.line.message().await?;
        drop(lent);
        self.line.set_patience(PATIENCE);
        if message.remaining() == size_of::<i64>() {
            return Ok(Some(message.int()?));
        }
        let ad = message.ad()?;
        let mut answer = Ad::builder();
        match ad.int("SubCommand") {
            Some(STORED_AT_URL) => self.note_stored(&ad),
            // We keep no cache of files, so none can be reused.
            Some(REUSE) => self.line.put(|message| message.ad(&answer.set("Result", 1).build()))?,
            Some(SIGN_URLS) => {
                let reason = "Eyrie does not sign s3:// or gs:// URLs; give the job an https:// URL that is signed";
                answer.set("HoldReason", reason).set(attr::HOLD_REASON_CODE, RECEIVING).set("HoldReasonSubCode", 0);
                self.line.put(|message| message.ad(&answer.build()))?;
            }
            _ => {}
        }
        Ok(None)
    }

    fn note_stored(&mut self, ad: &Ad) {
        match ad.int("Result") {
            Some(0) => self.moved.urls += 1,
            result => {
                let subcode = result.and_then(|result| i32::try_from(result).ok()).unwrap_or(-1).into();
                let detail =
                    format!("storing a file at a URL: {}", report::details(ad.string("ErrorString").as_deref()));
                let try_again = ad.boolean("CheckpointURL") == Some(true);
                self.lost_url.get_or_insert(Fault {
                    try_again,
                    at_peer: true,
                    ..Fault::new(RECEIVING, subcode, detail)
                });
            }
        }
    }

    async fn pass_on(&mut self, piece: Piece) {
        self.held += match &piece {
            Piece::Data(bytes) => bytes.len(),
            Piece::Url { url, .. } => url.len(),
            Piece::File { name, .. } | Piece::Folder { name, .. } => name.as_os_str().len(),
        };
        self.batch.push(piece);
        if self.held >= CHUNK || self.batch.len() >= BATCH {
            self.held = 0;
            self.gate.wait_for_disk(self.sink.take(std::mem::take(&mut self.batch))).await;
        }
    }
}
