//! An accepted socket that reports what it holds: the bytes of a message that has not ended, and a reply that waits.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use eyrie_host::HostLocal;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::fd_budget::FdPermit;

/// While descriptors are short: how long a command may go without sending anything, and a reader without taking any.
pub(crate) const FOR_COMMAND: Duration = Duration::from_secs(10);
const FOR_READER: Duration = Duration::from_secs(1);

/// Apart, so that those who have proved nothing cannot use up what the pool's daemons need.
pub(crate) static STRANGERS: HostLocal<MessageBudget> =
    HostLocal::new(|| MessageBudget { free: 32 << 10, shared: 64 << 20, used: AtomicUsize::new(0) });
pub(crate) static WRITERS: HostLocal<MessageBudget> =
    HostLocal::new(|| MessageBudget { free: 64 << 10, shared: 512 << 20, used: AtomicUsize::new(0) });

pub(crate) struct MessageBudget {
    /// What each connection may hold without asking. A usual message fits, and so is never refused.
    free: usize,
    shared: usize,
    used: AtomicUsize,
}

/// What one connection has sent since its last command ended.
#[derive(Default)]
pub(crate) struct UnfinishedMessage(Mutex<Count>);

#[derive(Default)]
struct Count {
    budget: Option<&'static MessageBudget>,
    bytes: usize,
    charged: usize,
}

pub(crate) struct BudgetedSocket<T> {
    io: T,
    seat: Arc<FdPermit>,
    is_stalled: bool,
}

impl UnfinishedMessage {
    /// Starts afresh. `None` is for a connection whose new owner bounds what it holds.
    pub(crate) fn charge_to(&self, budget: Option<&'static MessageBudget>) {
        *self.0.lock() = Count { budget, bytes: 0, charged: 0 };
    }

    pub(crate) fn clear(&self) {
        let mut count = self.0.lock();
        *count = Count { budget: count.budget, bytes: 0, charged: 0 };
    }

    fn add(&self, bytes: usize) {
        let mut count = self.0.lock();
        count.bytes = count.bytes.saturating_add(bytes);
    }

    /// Only bytes that are kept while more are awaited cost anything.
    fn hold(&self) -> io::Result<()> {
        let mut count = self.0.lock();
        let Some(budget) = count.budget.filter(|budget| count.bytes > budget.free + count.charged) else {
            return Ok(());
        };
        let more = count.bytes - budget.free - count.charged;
        count.charged += more;
        if budget.used.fetch_add(more, Relaxed) + more > budget.shared {
            let limit = budget.shared >> 20;
            return Err(io::Error::other(format!(
                "unfinished messages hold {limit} MiB already; look for stuck senders"
            )));
        }
        Ok(())
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        if let Some(budget) = self.budget.filter(|_| self.charged > 0) {
            budget.used.fetch_sub(self.charged, Relaxed);
        }
    }
}

impl<T> BudgetedSocket<T> {
    pub(crate) fn new(io: T, seat: Arc<FdPermit>) -> Self {
        seat.unfinished.charge_to(Some(&STRANGERS));
        Self { io, seat, is_stalled: false }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for BudgetedSocket<T> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.io).poll_read(context, buffer);
        match read {
            Poll::Ready(_) => self.seat.unfinished.add(buffer.filled().len() - before),
            Poll::Pending => self.seat.unfinished.hold()?,
        }
        read
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for BudgetedSocket<T> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.io).poll_write(context, bytes);
        let was_stalled = std::mem::replace(&mut self.is_stalled, written.is_pending());
        match (was_stalled, self.is_stalled) {
            (false, true) => self.seat.allow(FOR_READER),
            (true, false) => self.seat.allow(FOR_COMMAND),
            // A handshake's small messages earn no more time.
            (false, false) if bytes.len() > STRANGERS.free => self.seat.allow(FOR_COMMAND),
            _ => {}
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spent_budget_refuses_long_messages_until_one_ends_and_short_ones_never() {
        static BUDGET: MessageBudget = MessageBudget { free: 10, shared: 100, used: AtomicUsize::new(0) };
        let holding = |bytes| {
            let tally = UnfinishedMessage::default();
            tally.charge_to(Some(&BUDGET));
            tally.add(bytes);
            tally.hold().map(|()| tally)
        };
        let first = holding(110).unwrap();
        assert!(first.hold().is_ok() && holding(11).is_err() && holding(10).is_ok());
        first.clear();
        assert!(holding(110).is_ok());
        assert_eq!(BUDGET.used.load(Relaxed), 0);
    }
}
