//! The other end of a job's transfers, for a simulated worker. It touches no file.

use eyrie_wire::Stream;

use crate::execute_sandbox::failure_on_worker;
use crate::framing::TransferPiece;
use crate::go_ahead::GoAhead;
use crate::limits::CHUNK_SIZE;
use crate::outcome::{SandboxKind, TransferError, TransferFailure, TransferTotals};
use crate::receiver::{self, PieceSink, ReceiveLimits, TransferEnding};
use crate::sender::{self, PieceBatch, PieceSource};

/// Follows `FILETRANS_UPLOAD` and the transfer key.
pub async fn discard_inputs(stream: &mut Stream) -> Result<TransferTotals, TransferFailure> {
    let mut totals = TransferTotals::default();
    let received =
        receiver::receive(stream, GoAhead::without_queue(), ReceiveLimits::default(), &mut DiscardingSink, &mut totals)
            .await;
    received.map(|()| totals.clone()).map_err(|error| failure_on_worker(error, SandboxKind::Input, totals))
}

/// Follows `FILETRANS_DOWNLOAD` and the transfer key: the final outputs, as names and contents.
///
/// A job's `Out` and `Err` are named `_condor_stdout` and `_condor_stderr`.
pub async fn send_outputs(stream: &mut Stream, files: &[(&str, &[u8])]) -> Result<TransferTotals, TransferFailure> {
    let mut totals = TransferTotals::default();
    let sent = sender::send(stream, GoAhead::without_queue(), true, &mut InMemoryFiles(files), &mut totals).await;
    sent.map(|()| totals.clone()).map_err(|error| failure_on_worker(error, SandboxKind::Output, totals))
}

struct DiscardingSink;

impl PieceSink for DiscardingSink {
    fn begin(&mut self, _: bool) {}

    async fn take(&mut self, _: Vec<TransferPiece>) {}

    async fn finish(&mut self, _: Vec<TransferPiece>, _: TransferEnding) -> Result<(), TransferError> {
        Ok(())
    }
}

struct InMemoryFiles<'a>(&'a [(&'a str, &'a [u8])]);

impl PieceSource for InMemoryFiles<'_> {
    fn size(&self) -> u64 {
        self.0.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    async fn next(&mut self) -> PieceBatch {
        let mut pieces = Vec::new();
        for (name, bytes) in self.0 {
            pieces.push(TransferPiece::File { name: name.into(), mode: 0o644, size: bytes.len() as u64 });
            pieces.extend(bytes.chunks(CHUNK_SIZE).map(|chunk| TransferPiece::Data(chunk.into())));
        }
        PieceBatch { pieces, end: Some(Ok(())) }
    }
}
