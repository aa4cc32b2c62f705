//! An accepted socket that reports to the budgets: the bytes of a message that has not ended, and a reply that waits.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::fd_budget::{FdPermit, grace};
use crate::message_budget::{UNTRUSTED_BUDGET, UNTRUSTED_FREE_BYTES};

pub(crate) struct BudgetedSocket<T> {
    socket: T,
    permit: Arc<FdPermit>,
    /// Whether the last write had to wait for the peer to read.
    is_stalled: bool,
}

impl<T> BudgetedSocket<T> {
    pub(crate) fn new(socket: T, permit: Arc<FdPermit>) -> Self {
        permit.unfinished.charge_to(Some(&UNTRUSTED_BUDGET));
        Self { socket, permit, is_stalled: false }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BudgetedSocket<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        match read {
            Poll::Ready(_) => self.permit.unfinished.note_received(buffer.filled().len() - before),
            Poll::Pending => self.permit.unfinished.charge()?,
        }
        read
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for BudgetedSocket<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(context, bytes);
        let was_stalled = std::mem::replace(&mut self.is_stalled, written.is_pending());
        if self.is_stalled {
            if !was_stalled {
                self.permit.grant(grace::STALLED_READER);
            }
        } else if was_stalled || bytes.len() > UNTRUSTED_FREE_BYTES {
            // A handshake's small messages earn no more time.
            self.permit.grant(grace::COMMAND);
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
