//! The sending end of a transfer.

use std::path::Path;

use eyrie_classad::Ad;
use eyrie_wire::Stream;
use rustix::io::Errno;

use crate::go_ahead::Gate;
use crate::limits::LONG_PATIENCE;
use crate::line::{Line, MISSING, Piece, item};
use crate::outcome::{Fault, OUTPUT_TOO_LARGE, SENDING, TransferTotals};
use crate::{report, stats};

/// Where a sender's items come from. URLs must come last.
pub(crate) trait Source {
    /// The bytes of all its files, as far as they are known.
    fn size(&self) -> u64;

    async fn next(&mut self) -> Batch;

    /// More attributes for the sender's report.
    fn remarks(&self) -> Ad {
        Ad::default()
    }
}

pub(crate) struct Batch {
    pub(crate) pieces: Vec<Piece>,
    /// Set in the last batch.
    pub(crate) end: Option<Result<(), Fault>>,
}

/// `is_final` marks the outputs of a job that has ended.
pub(crate) async fn send(
    stream: &mut Stream,
    gate: Gate<'_>,
    is_final: bool,
    source: &mut impl Source,
    moved: &mut TransferTotals,
) -> Result<(), Fault> {
    let mut sender = Sender { line: Line::new(stream)?, gate, moved, size: source.size(), owed: 0 };
    let ad = Ad::builder().set("SandboxSize", sender.size.min(i64::MAX as u64) as i64).build();
    sender.line.put(|message| message.int(is_final.into()).ad(&ad))?;
    let fault = 'batches: loop {
        let Batch { pieces, end } = sender.gate.wait_for_disk(source.next()).await;
        for piece in pieces {
            if let Some(fault) = sender.put(piece).await? {
                break 'batches Some(fault);
            }
        }
        match end {
            Some(end) => break end.err(),
            None => sender.line.flush().await?,
        }
    };
    sender.finish(fault, &source.remarks()).await
}

struct Sender<'a, 'g> {
    line: Line<'a>,
    gate: Gate<'g>,
    moved: &'a mut TransferTotals,
    size: u64,
    /// The bytes still to come of the file that was announced.
    owed: u64,
}

impl Sender<'_, '_> {
    /// A fault that is returned as a value can still be reported to the peer.
    async fn put(&mut self, piece: Piece) -> Result<Option<Fault>, Fault> {
        match piece {
            Piece::Folder { name, mode } => {
                self.announce(item::FOLDER, &name).await?;
                self.line.put_int(mode.into())?;
                self.moved.folders += 1;
            }
            Piece::Url { name, .. } if !self.line.is_sealed() => {
                let detail = format!("the URL of {} may hold a secret, and the connection is clear", name.display());
                return Ok(Some(Fault::errno(SENDING, Errno::PERM, detail).advise("let the worker use AES")));
            }
            Piece::Url { name, url } => {
                self.announce(item::URL, &name).await?;
                self.line.put(|message| message.string(&url))?;
                self.moved.urls += 1;
                // The peer reads no more, and does not report, while its plugins run.
                self.line.set_patience(LONG_PATIENCE);
                self.gate.leave();
            }
            Piece::File { name, mode, size } => {
                self.announce(item::FILE, &name).await?;
                // The limit is not known until the first file is announced, so an empty one takes its place.
                let exceeded = self.gate.peer_limit.filter(|&limit| self.moved.bytes.saturating_add(size) > limit);
                if let Some(limit) = exceeded {
                    self.line.put_int(MISSING)?;
                    self.line.put_size(0)?;
                    return Ok(Some(Fault::too_large(OUTPUT_TOO_LARGE, limit)));
                }
                self.line.put_int(mode.into())?;
                self.line.put_size(size)?;
                self.moved.files += 1;
                self.owed = size;
            }
            Piece::Data(bytes) => {
                self.line.put_chunk(&bytes)?;
                if let Some(crossing) = &mut self.gate.crossing {
                    self.line.flush().await?;
                    crossing.pass(bytes.len()).await;
                }
                self.moved.bytes += bytes.len() as u64;
                self.owed = self.owed.saturating_sub(bytes.len() as u64);
            }
        }
        Ok(None)
    }

    async fn announce(&mut self, kind: i64, name: &Path) -> Result<(), Fault> {
        self.line.put_int(kind)?;
        self.line.put_name(name)?;
        self.gate.pass_as_sender(&mut self.line, self.size).await
    }

    async fn finish(mut self, fault: Option<Fault>, remarks: &Ad) -> Result<(), Fault> {
        // The protocol cannot break off within a file. The peer will see only a lost connection, and try again.
        if let Some(fault) = fault.as_ref().filter(|_| self.owed > 0) {
            return Err(Fault { try_again: true, ..fault.clone() });
        }
        self.gate.start();
        self.line.put_int(item::END)?;
        let remarks = match self.moved.folders {
            0 => remarks.clone(),
            folders => stats::with_counts(remarks, &[("CedarFilesCount", self.moved.files + folders)]),
        };
        report::put(&mut self.line, fault.as_ref(), &remarks)?;
        let answer = async {
            self.line.flush().await?;
            self.gate.leave();
            report::get(&mut self.line, self.moved).await
        };
        match (answer.await, fault) {
            (_, Some(fault)) | (Ok(Some(fault)), None) => Err(fault),
            (Err(error), None) => Err(error.into()),
            (Ok(None), None) => Ok(()),
        }
    }
}
