//! The other end of a job's transfers, for a simulated worker. It touches no file.

use eyrie_wire::Stream;

use crate::go_ahead::Gate;
use crate::limits::CHUNK;
use crate::line::Piece;
use crate::outcome::{Fault, INPUT, OUTPUT, TransferFailure, TransferTotals};
use crate::receiver::{self, Ending, Expected, Sink};
use crate::scratch::failure;
use crate::sender::{self, Batch, Source};

/// Follows command 61000 and the transfer key.
pub async fn discard_inputs(stream: &mut Stream) -> Result<TransferTotals, TransferFailure> {
    let mut moved = TransferTotals::default();
    let received = receiver::receive(stream, Gate::open(), Expected::default(), &mut Nowhere, &mut moved).await;
    received.map(|()| moved.clone()).map_err(|fault| failure(fault, INPUT, moved))
}

/// Follows command 61001 and the transfer key: the final outputs, as names and contents.
///
/// A job's `Out` and `Err` are named `_condor_stdout` and `_condor_stderr`.
pub async fn send_outputs(stream: &mut Stream, files: &[(&str, &[u8])]) -> Result<TransferTotals, TransferFailure> {
    let mut moved = TransferTotals::default();
    let sent = sender::send(stream, Gate::open(), true, &mut Memory(files), &mut moved).await;
    sent.map(|()| moved.clone()).map_err(|fault| failure(fault, OUTPUT, moved))
}

struct Nowhere;

impl Sink for Nowhere {
    fn begin(&mut self, _: bool) {}

    async fn take(&mut self, _: Vec<Piece>) {}

    async fn finish(&mut self, _: Vec<Piece>, _: Ending) -> Result<(), Fault> {
        Ok(())
    }
}

struct Memory<'a>(&'a [(&'a str, &'a [u8])]);

impl Source for Memory<'_> {
    fn size(&self) -> u64 {
        self.0.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    async fn next(&mut self) -> Batch {
        let mut pieces = Vec::new();
        for (name, bytes) in self.0 {
            pieces.push(Piece::File { name: name.into(), mode: 0o644, size: bytes.len() as u64 });
            pieces.extend(bytes.chunks(CHUNK).map(|chunk| Piece::Data(chunk.into())));
        }
        Batch { pieces, end: Some(Ok(())) }
    }
}
