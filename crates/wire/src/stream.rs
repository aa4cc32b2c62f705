//! Messages over a byte stream.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::packet::PacketCodec;
use crate::{Message, OutgoingMessage, Protection, WireError};

/// The longest message that a peer may send, unless [`Stream::set_limit`] says otherwise. A slot ad has 26 kB.
pub const MAX_MESSAGE: usize = 16 << 20;
const READ_SIZE: usize = 64 << 10;
const PACKET_SIZE: usize = 64 << 10;

thread_local! {
    /// An empty read buffer. Most reads find nothing yet, and freeing so large a block makes malloc tidy its whole arena.
    static SPARE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A socket, or anything else that carries bytes in order.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// One connection. While it is idle it holds no buffer.
pub struct Stream {
    io: Box<dyn Transport>,
    codec: PacketCodec,
    protection: Option<Protection>,
    /// Bytes read; those before `consumed` are dealt with.
    read_buffer: Vec<u8>,
    consumed: usize,
    /// The packets so far of an unfinished message, decrypted.
    partial: Vec<u8>,
    /// Packets that wait for the next write.
    unsent: Vec<u8>,
    limit: usize,
    timeout: Duration,
}

impl Stream {
    /// `timeout` bounds each [`Stream::receive`] and each [`Stream::send`].
    pub fn new(io: impl Transport + 'static, timeout: Duration) -> Self {
        Self {
            io: Box::new(io),
            codec: PacketCodec::new(),
            protection: None,
            read_buffer: Vec::new(),
            consumed: 0,
            partial: Vec::new(),
            unsent: Vec::new(),
            limit: MAX_MESSAGE,
            timeout,
        }
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Sets the length of the longest message that the peer may send.
    pub fn set_limit(&mut self, bytes: usize) {
        self.limit = bytes;
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn protection(&self) -> Option<&Protection> {
        self.protection.as_ref()
    }

    /// Protects all later messages, in both directions.
    pub fn protect(&mut self, protection: Protection) -> Result<(), WireError> {
        self.codec.protect(&protection)?;
        self.protection = Some(protection);
        Ok(())
    }

    /// Forgets what has passed, which was meant for a shared port or a broker rather than for the peer.
    pub fn reset_protection(&mut self) {
        self.codec = PacketCodec::new();
        self.protection = None;
    }

    /// The connection beneath the framing and the cipher, and the bytes that were read from it ahead of time.
    pub fn into_transport(self) -> (Box<dyn Transport>, Vec<u8>) {
        (self.io, self.read_buffer[self.consumed..].into())
    }

    /// Roughly how many bytes of the next message have come.
    pub fn received(&self) -> usize {
        self.partial.len() + self.read_buffer.len() - self.consumed
    }

    /// Waits, for any length of time, until the peer starts a message. Safe to cancel.
    pub async fn readable(&mut self) -> Result<(), WireError> {
        if self.is_between_messages() { self.fill().await } else { Ok(()) }
    }

    /// The next whole message. Safe to cancel.
    pub async fn receive(&mut self) -> Result<Message, WireError> {
        if !self.take_packets()? {
            let timeout = self.timeout;
            let rest = async {
                loop {
                    self.fill().await?;
                    if self.take_packets()? {
                        return Ok(());
                    }
                }
            };
            within(timeout, rest).await?;
        }
        Message::new(std::mem::take(&mut self.partial), self.protection.as_ref())
    }

    /// A message to fill in and [`Stream::send`].
    pub fn message(&self) -> OutgoingMessage {
        OutgoingMessage::new(self.protection.as_ref())
    }

    /// Sends the message, which must not be empty, and leaves it ready to be filled in again.
    pub async fn send(&mut self, message: &mut OutgoingMessage) -> Result<(), WireError> {
        self.send_all(std::slice::from_mut(message)).await
    }

    /// Sends the message along with the next, which saves waking the peer twice. That must follow without a wait.
    pub fn send_with_next(&mut self, message: &mut OutgoingMessage) -> Result<(), WireError> {
        let mut out = self.take_unsent(message.pending());
        self.frame(message, true, &mut out)?;
        self.unsent = out;
        Ok(())
    }

    /// Sends several messages in one write.
    pub async fn send_all(&mut self, messages: &mut [OutgoingMessage]) -> Result<(), WireError> {
        let mut out = self.take_unsent(messages.iter().map(|message| message.pending() + 128).sum());
        for message in messages {
            self.frame(message, true, &mut out)?;
            *message = self.message();
        }
        self.write(&out).await
    }

    /// Sends what is written so far of a long message. More must follow.
    pub async fn send_part(&mut self, message: &mut OutgoingMessage) -> Result<(), WireError> {
        let mut out = self.take_unsent(message.pending() + 256);
        self.frame(message, false, &mut out)?;
        self.write(&out).await
    }

    /// Writes whatever waits for the next message, without one.
    pub async fn flush(&mut self) -> Result<(), WireError> {
        let out = std::mem::take(&mut self.unsent);
        if out.is_empty() { Ok(()) } else { self.write(&out).await }
    }

    /// As [`Stream::send_with_next`], for bytes with no framing and no protection: a file's body when there is no AES.
    pub fn send_raw_with_next(&mut self, bytes: &[u8]) {
        self.unsent.extend_from_slice(bytes);
    }

    /// Exactly `count` bytes that were sent between two messages with no framing. Safe to cancel.
    pub async fn receive_raw(&mut self, count: usize) -> Result<Vec<u8>, WireError> {
        if count > self.limit {
            return Err(WireError::TooLong(self.limit));
        }
        let timeout = self.timeout;
        let rest = async {
            while self.read_buffer.len() - self.consumed < count {
                self.fill().await?;
            }
            Ok(())
        };
        within(timeout, rest).await?;
        self.consumed += count;
        Ok(self.read_buffer[self.consumed - count..self.consumed].into())
    }

    fn take_unsent(&mut self, room: usize) -> Vec<u8> {
        self.unsent.reserve_exact(room);
        std::mem::take(&mut self.unsent)
    }

    fn frame(&mut self, message: &mut OutgoingMessage, is_last_part: bool, out: &mut Vec<u8>) -> Result<(), WireError> {
        message.drain(|bytes| {
            let count = bytes.len().div_ceil(PACKET_SIZE);
            (1..)
                .zip(bytes.chunks(PACKET_SIZE))
                .try_for_each(|(n, body)| self.codec.write(body, is_last_part && n == count, out))
        })
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), WireError> {
        within(self.timeout, async { Ok(self.io.write_all(bytes).await?) }).await
    }

    /// Moves whole packets from the read buffer to the message, and says whether that is complete.
    fn take_packets(&mut self) -> Result<bool, WireError> {
        loop {
            let unread = &self.read_buffer[self.consumed..];
            let Some(length) = self.codec.length(unread)? else { return Ok(false) };
            if self.partial.len() + length > self.limit {
                return Err(WireError::TooLong(self.limit));
            }
            let Some(packet) = unread.get(..length) else { return Ok(false) };
            if self.partial.is_empty() {
                self.partial.reserve(if packet[0] == 0 { unread.len().max(READ_SIZE / 2) } else { length });
            }
            self.consumed += length;
            if self.codec.read(packet, &mut self.partial)? {
                return Ok(true);
            }
        }
    }

    async fn fill(&mut self) -> Result<(), WireError> {
        self.read_buffer.drain(..std::mem::take(&mut self.consumed));
        let count = poll_fn(|context| {
            if self.read_buffer.capacity() == 0 {
                self.read_buffer = SPARE_BUFFER.take();
            }
            if self.read_buffer.capacity() - self.read_buffer.len() < READ_SIZE / 2 {
                self.read_buffer.reserve(READ_SIZE);
            }
            let read = pin!(self.io.read_buf(&mut self.read_buffer)).poll(context);
            if read.is_pending() && self.read_buffer.len() < READ_SIZE / 4 {
                let unread = self.read_buffer.clone();
                keep_for_reuse(std::mem::replace(&mut self.read_buffer, unread));
            }
            read
        });
        match count.await? {
            0 if self.is_between_messages() => Err(WireError::Closed),
            0 => Err(WireError::Truncated),
            _ => Ok(()),
        }
    }

    fn is_between_messages(&self) -> bool {
        self.consumed == self.read_buffer.len() && self.partial.is_empty()
    }
}

fn keep_for_reuse(mut buffer: Vec<u8>) {
    if buffer.capacity() == READ_SIZE {
        buffer.clear();
        SPARE_BUFFER.set(buffer);
    }
}

async fn within(timeout: Duration, work: impl Future<Output = Result<(), WireError>>) -> Result<(), WireError> {
    tokio::time::timeout(timeout, work).await.unwrap_or(Err(WireError::TimedOut(timeout.as_secs())))
}
