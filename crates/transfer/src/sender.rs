//! The sending end of a transfer.

use std::path::Path;

use eyrie_classad::Ad;
use eyrie_wire::Stream;
use rustix::io::Errno;

use crate::framing::{MISSING_FILE_MODE, TransferPiece, TransferStream, item};
use crate::go_ahead::GoAhead;
use crate::limits::PLUGIN_TIMEOUT;
use crate::outcome::{SEND_FAILED, SandboxKind, TransferError, TransferTotals};
use crate::{report, stats};

/// Where a sender's items come from. URLs must come last.
pub(crate) trait PieceSource {
    /// The bytes of all its files, as far as they are known.
    fn size(&self) -> u64;

    async fn next(&mut self) -> PieceBatch;

    /// More attributes for the sender's report.
    fn remarks(&self) -> Ad {
        Ad::default()
    }
}

pub(crate) struct PieceBatch {
    pub(crate) pieces: Vec<TransferPiece>,
    /// How the source ended. Only the last batch has this.
    pub(crate) end: Option<Result<(), TransferError>>,
}

/// `is_final` marks the outputs of a job that has ended.
pub(crate) async fn send(
    stream: &mut Stream,
    go_ahead: GoAhead<'_>,
    is_final: bool,
    source: &mut impl PieceSource,
    totals: &mut TransferTotals,
) -> Result<(), TransferError> {
    let mut sender =
        FileSender { stream: TransferStream::new(stream)?, go_ahead, totals, size: source.size(), unsent_bytes: 0 };
    let ad = Ad::builder().set("SandboxSize", sender.size.min(i64::MAX as u64) as i64).build();
    sender.stream.put(|message| message.int(is_final.into()).ad(&ad))?;
    let error = 'batches: loop {
        let PieceBatch { pieces, end } = sender.go_ahead.wait_for_disk(source.next()).await;
        for piece in pieces {
            if let Some(error) = sender.put(piece).await? {
                break 'batches Some(error);
            }
        }
        match end {
            Some(end) => break end.err(),
            None => sender.stream.flush().await?,
        }
    };
    sender.finish(error, &source.remarks()).await
}

struct FileSender<'a, 'g> {
    stream: TransferStream<'a>,
    go_ahead: GoAhead<'g>,
    totals: &'a mut TransferTotals,
    size: u64,
    /// The bytes still to come of the file that was announced.
    unsent_bytes: u64,
}

impl FileSender<'_, '_> {
    /// An error within `Ok` can still be reported to the peer. After an `Err` the stream is of no more use.
    async fn put(&mut self, piece: TransferPiece) -> Result<Option<TransferError>, TransferError> {
        match piece {
            TransferPiece::Folder { name, mode } => {
                self.announce(item::FOLDER, &name).await?;
                self.stream.put_int(mode.into())?;
                self.totals.folders += 1;
            }
            TransferPiece::Url { name, .. } if !self.stream.is_encrypted() => {
                let detail = format!("the URL of {} may hold a secret, and the connection is clear", name.display());
                return Ok(Some(
                    TransferError::errno(SEND_FAILED, Errno::PERM, detail).with_advice("let the worker use AES"),
                ));
            }
            TransferPiece::Url { name, url } => {
                self.announce(item::URL, &name).await?;
                self.stream.put(|message| message.string(&url))?;
                self.totals.urls += 1;
                // The peer reads no more, and does not report, while its plugins run.
                self.stream.set_timeout(PLUGIN_TIMEOUT);
                self.go_ahead.leave_queue();
            }
            TransferPiece::File { name, mode, size } => {
                self.announce(item::FILE, &name).await?;
                // The limit is not known until the first file is announced, so an empty one takes its place.
                let exceeded = self.go_ahead.peer_limit.filter(|&limit| self.totals.bytes.saturating_add(size) > limit);
                if let Some(limit) = exceeded {
                    self.stream.put_int(MISSING_FILE_MODE)?;
                    self.stream.put_size(0)?;
                    return Ok(Some(TransferError::too_large(SandboxKind::Output, limit)));
                }
                self.stream.put_int(mode.into())?;
                self.stream.put_size(size)?;
                self.totals.files += 1;
                self.unsent_bytes = size;
            }
            TransferPiece::Data(bytes) => {
                self.stream.put_chunk(&bytes)?;
                if let Some(link_use) = &mut self.go_ahead.link_use {
                    self.stream.flush().await?;
                    link_use.throttle(bytes.len()).await;
                }
                self.totals.bytes += bytes.len() as u64;
                self.unsent_bytes = self.unsent_bytes.saturating_sub(bytes.len() as u64);
            }
        }
        Ok(None)
    }

    async fn announce(&mut self, kind: i64, name: &Path) -> Result<(), TransferError> {
        self.stream.put_int(kind)?;
        self.stream.put_name(name)?;
        self.go_ahead.exchange_as_sender(&mut self.stream, self.size).await
    }

    async fn finish(mut self, error: Option<TransferError>, remarks: &Ad) -> Result<(), TransferError> {
        // The protocol cannot break off within a file. The peer will see only a lost connection, and try again.
        if let Some(error) = error.as_ref().filter(|_| self.unsent_bytes > 0) {
            return Err(TransferError { try_again: true, ..error.clone() });
        }
        self.go_ahead.start();
        self.stream.put_int(item::END)?;
        let remarks = match self.totals.folders {
            0 => remarks.clone(),
            folders => stats::with_counts(remarks, &[("CedarFilesCount", self.totals.files + folders)]),
        };
        report::send(&mut self.stream, error.as_ref(), &remarks)?;
        let answer = async {
            self.stream.flush().await?;
            self.go_ahead.leave_queue();
            report::receive(&mut self.stream, self.totals).await
        };
        match (answer.await, error) {
            (_, Some(error)) | (Ok(Some(error)), None) => Err(error),
            (Err(error), None) => Err(error.into()),
            (Ok(None), None) => Ok(()),
        }
    }
}
