//! A socket that lets a steady trickle pile up for a moment before it is read.
//!
//! Stock daemons write an ad in 4 kB packets, and being woken for each costs more than storing the ad does.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use eyrie_host::Instant;
use eyrie_host::net::TcpStream;
use nix::libc::c_int;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

/// The most that this delays a message.
const PAUSE: Duration = Duration::from_millis(25);
/// This much ends a pause early, so that batching never limits throughput.
const BATCH_BYTES: c_int = 1 << 20;
/// Reads in quick succession, with no reply between them, that make a trickle.
const TRICKLE_READS: u8 = 4;

pub(crate) struct BatchedReads {
    socket: TcpStream,
    /// How many reads have come in quick succession.
    reads: u8,
    last_read: Instant,
    pause: Option<Pin<Box<Sleep>>>,
}

impl BatchedReads {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, reads: 0, last_read: Instant::now(), pause: None }
    }

    /// The kernel reports the socket as readable only once so many bytes have come.
    fn set_low_water_mark(&self, bytes: c_int) -> io::Result<()> {
        match &self.socket {
            TcpStream::Real(socket) => Ok(nix::sys::socket::setsockopt(socket, option::LowWater, &bytes)?),
            TcpStream::Simulated(_) => Ok(()),
        }
    }

    fn end_pause(&mut self) -> io::Result<()> {
        if self.pause.take().is_some() { self.set_low_water_mark(1) } else { Ok(()) }
    }
}

impl AsyncRead for BatchedReads {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if let Poll::Ready(read) = Pin::new(&mut self.socket).poll_read(context, buffer) {
            let now = Instant::now();
            self.reads = if now - self.last_read < 2 * PAUSE { self.reads.saturating_add(1) } else { 1 };
            self.last_read = now;
            return Poll::Ready(read.and_then(|()| self.end_pause()));
        }
        if self.pause.is_none() && self.reads >= TRICKLE_READS && self.last_read.elapsed() < PAUSE {
            self.set_low_water_mark(BATCH_BYTES)?;
            self.pause = Some(Box::pin(tokio::time::sleep(PAUSE)));
        }
        if let Some(pause) = &mut self.pause {
            ready!(pause.as_mut().poll(context));
            // The kernel now reports whatever has come meanwhile.
            self.end_pause()?;
        }
        Poll::Pending
    }
}

impl AsyncWrite for BatchedReads {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.reads = 0;
        self.end_pause()?;
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

/// No crate wraps `SO_RCVLOWAT`, so nix's macro writes the unsafe system call for it.
mod option {
    use nix::{libc, setsockopt_impl, sockopt_impl};

    sockopt_impl!(LowWater, SetOnly, libc::SOL_SOCKET, libc::SO_RCVLOWAT, libc::c_int);
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn every_byte_of_a_trickle_arrives_while_the_sender_stays_connected() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut sender = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        sender.set_nodelay(true).unwrap();
        let mut batched = BatchedReads::new(TcpStream::Real(listener.accept().await.unwrap().0));
        for byte in 0..20 {
            let (read, sent) = tokio::join!(biased; batched.read_u8(), sender.write_u8(byte));
            sent.unwrap();
            assert_eq!(read.unwrap(), byte);
        }
    }
}
