//! Messages over a byte stream.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::packet::Packets;
use crate::{Message, OutgoingMessage, Protection, WireError};

/// The longest message that a peer may send, unless [`Stream::set_limit`] says otherwise. A slot ad has 26 kB.
pub const MAX_MESSAGE: usize = 16 << 20;
const READ_SIZE: usize = 64 << 10;
const PACKET_SIZE: usize = 64 << 10;

thread_local! {
    /// An empty inbox. Most reads find nothing yet, and freeing so large a block makes malloc tidy its whole arena.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A socket, or anything else that carries bytes in order.
pub trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// One connection. While it is idle it holds no buffer.
pub struct Stream {
    io: Box<dyn Transport>,
    packets: Packets,
    protection: Option<Protection>,
    /// Bytes read; those before `used` are dealt with.
    inbox: Vec<u8>,
    used: usize,
    /// The packets so far of an unfinished message, decrypted.
    partial: Vec<u8>,
    /// Packets that wait for the next write.
    outbox: Vec<u8>,
    limit: usize,
    timeout: Duration,
}

impl Stream {
    /// `timeout` bounds each [`Stream::receive`] and each [`Stream::send`].
    pub fn new(io: impl Transport + 'static, timeout: Duration) -> Self {
        let (inbox, partial, outbox) = Default::default();
        let packets = Packets::new();
        let limit = MAX_MESSAGE;
        Self { io: Box::new(io), packets, protection: None, inbox, used: 0, partial, outbox, limit, timeout }
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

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
        self.packets.protect(&protection)?;
        self.protection = Some(protection);
        Ok(())
    }

    /// Forgets what has passed, which was meant for a shared port or a broker rather than for the peer.
    pub fn start_afresh(&mut self) {
        (self.packets, self.protection) = (Packets::new(), None);
    }

    /// The connection beneath the framing and the cipher, and the bytes that were read from it ahead of time.
    pub fn into_transport(self) -> (Box<dyn Transport>, Vec<u8>) {
        (self.io, self.inbox[self.used..].into())
    }

    /// Roughly how many bytes of the next message have come.
    pub fn received(&self) -> usize {
        self.partial.len() + self.inbox.len() - self.used
    }

    /// Waits, for any length of time, until the peer starts a message. Safe to cancel.
    pub async fn readable(&mut self) -> Result<(), WireError> {
        if self.is_between_messages() { self.fill().await } else { Ok(()) }
    }

    /// Safe to cancel.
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
        let mut out = self.take_outbox(message.pending());
        self.frame(message, true, &mut out)?;
        self.outbox = out;
        Ok(())
    }

    /// Sends several messages in one write.
    pub async fn send_all(&mut self, messages: &mut [OutgoingMessage]) -> Result<(), WireError> {
        let mut out = self.take_outbox(messages.iter().map(|message| message.pending() + 128).sum());
        for message in messages {
            self.frame(message, true, &mut out)?;
            *message = self.message();
        }
        self.write(&out).await
    }

    /// Sends what is written so far of a long message. More must follow.
    pub async fn send_part(&mut self, message: &mut OutgoingMessage) -> Result<(), WireError> {
        let mut out = self.take_outbox(message.pending() + 256);
        self.frame(message, false, &mut out)?;
        self.write(&out).await
    }

    /// Writes whatever waits for the next message, without one.
    pub async fn flush(&mut self) -> Result<(), WireError> {
        let out = std::mem::take(&mut self.outbox);
        if out.is_empty() { Ok(()) } else { self.write(&out).await }
    }

    /// As [`Stream::send_with_next`], for bytes with no framing and no protection: a file's body when there is no AES.
    pub fn send_raw_with_next(&mut self, bytes: &[u8]) {
        self.outbox.extend_from_slice(bytes);
    }

    /// Exactly `count` bytes that were sent between two messages with no framing. Safe to cancel.
    pub async fn receive_raw(&mut self, count: usize) -> Result<Vec<u8>, WireError> {
        if count > self.limit {
            return Err(WireError::TooLong(self.limit));
        }
        let timeout = self.timeout;
        let rest = async {
            while self.inbox.len() - self.used < count {
                self.fill().await?;
            }
            Ok(())
        };
        within(timeout, rest).await?;
        self.used += count;
        Ok(self.inbox[self.used - count..self.used].into())
    }

    fn take_outbox(&mut self, room: usize) -> Vec<u8> {
        self.outbox.reserve_exact(room);
        std::mem::take(&mut self.outbox)
    }

    fn frame(&mut self, message: &mut OutgoingMessage, ends: bool, out: &mut Vec<u8>) -> Result<(), WireError> {
        message.drain(|bytes| {
            let count = bytes.len().div_ceil(PACKET_SIZE);
            (1..)
                .zip(bytes.chunks(PACKET_SIZE))
                .try_for_each(|(n, body)| self.packets.write(body, ends && n == count, out))
        })
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), WireError> {
        within(self.timeout, async { Ok(self.io.write_all(bytes).await?) }).await
    }

    /// Moves whole packets from the inbox to the message; true once that is complete.
    fn take_packets(&mut self) -> Result<bool, WireError> {
        loop {
            let unread = &self.inbox[self.used..];
            let Some(length) = self.packets.length(unread)? else { return Ok(false) };
            if self.partial.len() + length > self.limit {
                return Err(WireError::TooLong(self.limit));
            }
            let Some(packet) = unread.get(..length) else { return Ok(false) };
            if self.partial.is_empty() {
                self.partial.reserve(if packet[0] == 0 { unread.len().max(READ_SIZE / 2) } else { length });
            }
            self.used += length;
            if self.packets.read(packet, &mut self.partial)? {
                return Ok(true);
            }
        }
    }

    async fn fill(&mut self) -> Result<(), WireError> {
        self.inbox.drain(..std::mem::take(&mut self.used));
        let count = poll_fn(|context| {
            if self.inbox.capacity() == 0 {
                self.inbox = SPARE.take();
            }
            if self.inbox.capacity() - self.inbox.len() < READ_SIZE / 2 {
                self.inbox.reserve(READ_SIZE);
            }
            let read = pin!(self.io.read_buf(&mut self.inbox)).poll(context);
            if read.is_pending() && self.inbox.len() < READ_SIZE / 4 {
                let unread = self.inbox.clone();
                set_aside(std::mem::replace(&mut self.inbox, unread));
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
        self.used == self.inbox.len() && self.partial.is_empty()
    }
}

fn set_aside(mut inbox: Vec<u8>) {
    if inbox.capacity() == READ_SIZE {
        inbox.clear();
        SPARE.set(inbox);
    }
}

async fn within(timeout: Duration, work: impl Future<Output = Result<(), WireError>>) -> Result<(), WireError> {
    tokio::time::timeout(timeout, work).await.unwrap_or(Err(WireError::TimedOut(timeout.as_secs())))
}
