//! The receiving end of a transfer.

use std::path::PathBuf;

use eyrie_classad::Ad;
use eyrie_job::attr;
use eyrie_wire::{Stream, WireError};
use rustix::io::Errno;

use crate::framing::{MISSING_FILE_MODE, PERMISSIONS, TransferPiece, TransferStream, item};
use crate::go_ahead::GoAhead;
use crate::limits::{CHUNK_SIZE, MAX_BATCH_PIECES, MAX_ITEMS, MESSAGE_TIMEOUT, PLUGIN_TIMEOUT};
use crate::outcome::{RECEIVE_FAILED, SandboxKind, TransferError, TransferTotals};
use crate::{delegation, report, stats};

// The `SubCommand`s of an item that an ad describes.
const STORED_AT_URL: i64 = 7;
const REUSE: i64 = 8;
const SIGN_URLS: i64 = 9;

/// Where a receiver's items go. Their names are as the peer gave them.
pub(crate) trait PieceSink {
    /// Called before any piece. `is_final` marks the outputs of a job that has ended.
    fn begin(&mut self, is_final: bool);

    /// A piece that cannot be stored is remembered for [`PieceSink::finish`], since the peer will not listen before that.
    async fn take(&mut self, pieces: Vec<TransferPiece>);

    /// Takes the last pieces.
    async fn finish(&mut self, pieces: Vec<TransferPiece>, ending: TransferEnding) -> Result<(), TransferError>;
}

/// How a transfer ended, apart from what its [`PieceSink`] made of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TransferEnding {
    Whole,
    /// The transfer failed for good, so the files that did come are all that the owner will get.
    Failed,
    /// The transfer will be tried again, or the job will run again.
    Broken,
}

/// What the peer may send.
#[derive(Clone, Copy, Default)]
pub(crate) struct ReceiveLimits {
    pub(crate) max_bytes: Option<u64>,
    /// The peer may delegate a proxy, which costs us a new key.
    pub(crate) accepts_proxy: bool,
    /// The peer may fall silent while it runs plugins.
    pub(crate) peer_runs_plugins: bool,
}

pub(crate) async fn receive(
    stream: &mut Stream,
    go_ahead: GoAhead<'_>,
    limits: ReceiveLimits,
    sink: &mut impl PieceSink,
    totals: &mut TransferTotals,
) -> Result<(), TransferError> {
    let mut stream = TransferStream::new(stream)?;
    let mut opening = stream.message().await?;
    sink.begin(opening.int()? != 0);
    let size = opening.ad()?.int("SandboxSize").unwrap_or(0).max(0) as u64;
    let mut receiver = FileReceiver {
        stream,
        go_ahead,
        limits,
        sink,
        totals,
        size,
        batch: Vec::new(),
        batch_bytes: 0,
        failed_upload: None,
    };
    let ending = receiver.receive_items().await;

    let FileReceiver { mut stream, mut go_ahead, sink, totals, batch, failed_upload, .. } = receiver;
    let first_error = ending.as_ref().map_or_else(Some, |reported| reported.as_ref().or(failed_upload.as_ref()));
    let how = first_error.map_or(TransferEnding::Whole, |error| {
        if error.try_again { TransferEnding::Broken } else { TransferEnding::Failed }
    });
    let stored = go_ahead.wait_for_disk(sink.finish(batch, how)).await;
    go_ahead.leave_queue();
    let error = match (ending, stored) {
        (Err(error), _) if error.try_again => return Err(error),
        (Err(error), _) | (_, Err(error)) => Some(error),
        (Ok(reported), Ok(())) => reported.or(failed_upload),
    };
    let counts = [("CedarFilesCount", totals.files), ("CedarSizeBytes", totals.bytes)];
    let remarks = if totals.folders > 0 { stats::with_counts(&Ad::default(), &counts) } else { Ad::default() };
    report::send(&mut stream, error.as_ref(), &remarks)?;
    let told = stream.flush().await;
    error.map_or(told.map_err(TransferError::from), Err)
}

struct FileReceiver<'a, 'g, S> {
    stream: TransferStream<'a>,
    go_ahead: GoAhead<'g>,
    limits: ReceiveLimits,
    sink: &'a mut S,
    totals: &'a mut TransferTotals,
    size: u64,
    batch: Vec<TransferPiece>,
    batch_bytes: usize,
    /// The first file that the peer failed to store at a URL.
    failed_upload: Option<TransferError>,
}

impl<S: PieceSink> FileReceiver<'_, '_, S> {
    /// Reads to the end of the sender's report, and gives the failure in that.
    async fn receive_items(&mut self) -> Result<Option<TransferError>, TransferError> {
        let mut early = None;
        for _ in 0..=MAX_ITEMS {
            let kind = match early.take() {
                Some(kind) => kind,
                None => self.stream.int().await?,
            };
            if kind == item::END {
                self.go_ahead.start();
                return Ok(report::receive(&mut self.stream, self.totals).await?);
            }
            if matches!(kind, item::ENCRYPTED_FILE | item::URL) && !self.stream.is_encrypted() {
                let detail = "the peer wants to encrypt a file or a URL, and the connection is clear";
                return Err(TransferError::errno(RECEIVE_FAILED, Errno::PERM, detail.into())
                    .with_advice("let both ends use AES"));
            }
            let name = self.stream.name().await?;
            self.go_ahead.exchange_as_receiver(&mut self.stream, self.size, self.limits.max_bytes).await?;
            match kind {
                // AES cannot be switched off, so the three are framed alike.
                item::FILE | item::ENCRYPTED_FILE | item::CLEAR_FILE => self.receive_file(name).await?,
                item::FOLDER => {
                    let mode = self.stream.int().await? as u32 & PERMISSIONS;
                    self.totals.folders += 1;
                    self.add_to_batch(TransferPiece::Folder { name, mode }).await;
                }
                item::URL => {
                    let url = self.stream.message().await?.string()?;
                    self.totals.urls += 1;
                    self.add_to_batch(TransferPiece::Url { name, url }).await;
                }
                item::PROXY if std::mem::take(&mut self.limits.accepts_proxy) => self.receive_proxy(name).await?,
                item::DESCRIBED => early = self.receive_subcommand().await?,
                _ => return Err(WireError::Malformed("a kind of item that does not belong in this transfer").into()),
            }
        }
        let detail = format!("the peer sent more than {MAX_ITEMS} files and folders");
        Err(TransferError::errno(RECEIVE_FAILED, Errno::TOOBIG, detail).with_advice("put them in an archive"))
    }

    async fn receive_file(&mut self, name: PathBuf) -> Result<(), TransferError> {
        let mode = self.stream.int().await?;
        let (size, chunk) = self.stream.size().await?;
        if mode == MISSING_FILE_MODE {
            return if size == 0 { Ok(()) } else { Err(WireError::Malformed("a body for a missing file").into()) };
        }
        if let Some(limit) = self.limits.max_bytes.filter(|&limit| self.totals.bytes.saturating_add(size) > limit) {
            return Err(TransferError::too_large(SandboxKind::Output, limit));
        }
        self.add_to_batch(TransferPiece::File { name, mode: mode as u32 & PERMISSIONS, size }).await;
        let mut left = size;
        while left > 0 {
            let bytes = self.stream.chunk(left.min(chunk as u64) as usize).await?;
            left -= bytes.len() as u64;
            if let Some(link_use) = &mut self.go_ahead.link_use {
                link_use.throttle(bytes.len()).await;
            }
            self.totals.bytes += bytes.len() as u64;
            self.add_to_batch(TransferPiece::Data(bytes)).await;
        }
        self.totals.files += 1;
        Ok(())
    }

    async fn receive_proxy(&mut self, name: PathBuf) -> Result<(), TransferError> {
        let proxy = delegation::accept(&mut self.stream).await?;
        self.add_to_batch(TransferPiece::File { name, mode: 0o600, size: proxy.len() as u64 }).await;
        self.add_to_batch(TransferPiece::Data(proxy)).await;
        self.totals.files += 1;
        Ok(())
    }

    /// Handles an item that an ad describes. A stock peer whose plugin gave no result leaves out the ad. The next item's kind is then returned.
    async fn receive_subcommand(&mut self) -> Result<Option<i64>, TransferError> {
        self.stream.set_timeout(if self.limits.peer_runs_plugins { PLUGIN_TIMEOUT } else { MESSAGE_TIMEOUT });
        let lent = if self.limits.peer_runs_plugins { self.go_ahead.lend_turn() } else { None };
        let mut message = self.stream.message().await?;
        drop(lent);
        self.stream.set_timeout(MESSAGE_TIMEOUT);
        if message.remaining() == size_of::<i64>() {
            return Ok(Some(message.int()?));
        }
        let ad = message.ad()?;
        let mut answer = Ad::builder();
        match ad.int("SubCommand") {
            Some(STORED_AT_URL) => self.note_upload(&ad),
            // We keep no cache of files, so none can be reused.
            Some(REUSE) => self.stream.put(|message| message.ad(&answer.set("Result", 1).build()))?,
            Some(SIGN_URLS) => {
                let reason = "Eyrie does not sign s3:// or gs:// URLs; give the job an https:// URL that is signed";
                answer
                    .set(attr::HOLD_REASON, reason)
                    .set(attr::HOLD_REASON_CODE, RECEIVE_FAILED)
                    .set(attr::HOLD_REASON_SUB_CODE, 0);
                self.stream.put(|message| message.ad(&answer.build()))?;
            }
            _ => {}
        }
        Ok(None)
    }

    fn note_upload(&mut self, ad: &Ad) {
        match ad.int("Result") {
            Some(0) => self.totals.urls += 1,
            result => {
                let subcode = result.and_then(|result| i32::try_from(result).ok()).unwrap_or(-1).into();
                let detail =
                    format!("storing a file at a URL: {}", report::details(ad.string("ErrorString").as_deref()));
                let try_again = ad.boolean("CheckpointURL") == Some(true);
                self.failed_upload.get_or_insert(TransferError {
                    try_again,
                    is_at_peer: true,
                    ..TransferError::new(RECEIVE_FAILED, subcode, detail)
                });
            }
        }
    }

    async fn add_to_batch(&mut self, piece: TransferPiece) {
        self.batch_bytes += match &piece {
            TransferPiece::Data(bytes) => bytes.len(),
            TransferPiece::Url { url, .. } => url.len(),
            TransferPiece::File { name, .. } | TransferPiece::Folder { name, .. } => name.as_os_str().len(),
        };
        self.batch.push(piece);
        if self.batch_bytes >= CHUNK_SIZE || self.batch.len() >= MAX_BATCH_PIECES {
            self.batch_bytes = 0;
            self.go_ahead.wait_for_disk(self.sink.take(std::mem::take(&mut self.batch))).await;
        }
    }
}
