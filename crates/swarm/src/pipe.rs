//! A connection within this process.
//!
//! Tokio's own keeps the buffers that it has grown. An idle socket holds none, and neither does this.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// About what a socket takes before its writer must wait.
const CAPACITY: usize = 256 << 10;

/// One end of a connection. It writes to the direction with its number, and reads from the other.
pub(crate) struct MemoryPipe {
    directions: Arc<[Mutex<PipeDirection>; 2]>,
    end: usize,
}

/// The bytes on their way in one direction.
#[derive(Default)]
struct PipeDirection {
    bytes: VecDeque<u8>,
    /// The reader if it is empty, or the writer if it is full.
    waiter: Option<Waker>,
    is_closed: bool,
}

impl MemoryPipe {
    pub(crate) fn pair() -> (Self, Self) {
        let directions = Arc::default();
        (Self { directions: Arc::clone(&directions), end: 0 }, Self { directions, end: 1 })
    }
}

impl PipeDirection {
    fn wait<T>(&mut self, context: &Context) -> Poll<T> {
        self.waiter = Some(context.waker().clone());
        Poll::Pending
    }

    fn wake(&mut self) {
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
    }

    fn close(&mut self) {
        self.is_closed = true;
        self.wake();
    }
}

impl AsyncRead for MemoryPipe {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut direction = self.directions[1 - self.end].lock();
        if direction.bytes.is_empty() && !direction.is_closed {
            return direction.wait(context);
        }
        let count = direction.bytes.as_slices().0.len().min(buffer.remaining());
        buffer.put_slice(&direction.bytes.as_slices().0[..count]);
        direction.bytes.drain(..count);
        if direction.bytes.is_empty() {
            direction.bytes = VecDeque::new();
        }
        direction.wake();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MemoryPipe {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let mut direction = self.directions[self.end].lock();
        match CAPACITY - direction.bytes.len() {
            _ if direction.is_closed => Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
            0 => direction.wait(context),
            room => {
                let taken = &bytes[..room.min(bytes.len())];
                direction.bytes.extend(taken);
                direction.wake();
                Poll::Ready(Ok(taken.len()))
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.directions[self.end].lock().close();
        Poll::Ready(Ok(()))
    }
}

impl Drop for MemoryPipe {
    fn drop(&mut self) {
        for direction in self.directions.iter() {
            direction.lock().close();
        }
    }
}

#[tokio::test]
async fn more_than_it_holds_arrives_in_order_and_then_the_end() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let (mut near, mut far) = MemoryPipe::pair();
    let mut received = Vec::new();
    let sent = Vec::from_iter((0..3 * CAPACITY + 1).map(|at| (at % 251) as u8));
    let copy = sent.clone();
    tokio::spawn(async move { near.write_all(&copy).await });
    far.read_to_end(&mut received).await.unwrap();
    assert!(received == sent);
    assert_eq!(far.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}
