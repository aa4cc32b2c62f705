//! The framing of a transfer's fields. Each is a message, and what is put waits until something must be read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_wire::{Cipher, Message, OutgoingMessage, Stream, WireError};

use crate::limits::{CHUNK_SIZE, MAX_CHUNK, MAX_MESSAGE, MAX_NAME, MESSAGE_TIMEOUT};

/// The numbers that say what kind of item follows.
pub(crate) mod item {
    pub(crate) const END: i64 = 0;
    pub(crate) const FILE: i64 = 1;
    pub(crate) const ENCRYPTED_FILE: i64 = 2;
    pub(crate) const CLEAR_FILE: i64 = 3;
    pub(crate) const PROXY: i64 = 4;
    pub(crate) const URL: i64 = 5;
    pub(crate) const FOLDER: i64 = 6;
    pub(crate) const DESCRIBED: i64 = 999;
}

/// The mode of a file that the sender could not send after all. An empty body follows, and is not stored.
pub(crate) const MISSING_FILE_MODE: i64 = 1 << 24;
/// The bits of a mode that travel, so never setuid, setgid or sticky.
pub(crate) const PERMISSIONS: u32 = 0o777;
/// Stands where the body of an empty file would be.
const EMPTY_BODY: i64 = 666;

/// What passes between the protocol and the disk.
#[derive(Debug)]
pub(crate) enum TransferPiece {
    Folder {
        name: PathBuf,
        mode: u32,
    },
    Url {
        name: PathBuf,
        url: String,
    },
    /// `Data` follows until there are `size` bytes.
    File {
        name: PathBuf,
        mode: u32,
        size: u64,
    },
    /// To be sent, all but a file's last must hold exactly [`CHUNK_SIZE`] bytes.
    Data(Vec<u8>),
}

/// A stream, with a transfer's limits for as long as it is borrowed.
pub(crate) struct TransferStream<'a> {
    stream: &'a mut Stream,
    is_encrypted: bool,
    former_timeout: Duration,
    former_limit: usize,
}

impl<'a> TransferStream<'a> {
    pub(crate) fn new(stream: &'a mut Stream) -> Result<Self, WireError> {
        let is_encrypted = stream.protection().is_some_and(|protection| protection.key.cipher() == Cipher::Aes);
        if !is_encrypted && stream.protection().is_some_and(|protection| protection.encrypt) {
            return Err(WireError::Malformed("files under Blowfish or 3DES; put AES in SEC_DEFAULT_CRYPTO_METHODS"));
        }
        let former_timeout = stream.timeout();
        let former_limit = stream.limit();
        stream.set_timeout(MESSAGE_TIMEOUT);
        stream.set_limit(MAX_MESSAGE);
        Ok(Self { stream, is_encrypted, former_timeout, former_limit })
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.is_encrypted
    }

    pub(crate) fn set_timeout(&mut self, timeout: Duration) {
        self.stream.set_timeout(timeout);
    }

    pub(crate) fn put(
        &mut self,
        fill: impl FnOnce(&mut OutgoingMessage) -> &mut OutgoingMessage,
    ) -> Result<(), WireError> {
        self.stream.send_with_next(fill(&mut self.stream.message()))
    }

    pub(crate) fn put_int(&mut self, value: i64) -> Result<(), WireError> {
        self.put(|message| message.int(value))
    }

    /// Sends a file's name, which is framed as a string and may hold any bytes.
    pub(crate) fn put_name(&mut self, name: &Path) -> Result<(), WireError> {
        let bytes = [name.as_os_str().as_bytes(), &[0]].concat();
        let is_encrypted = self.is_encrypted;
        self.put(|message| if is_encrypted { message.blob(&bytes) } else { message.bytes(&bytes) })
    }

    pub(crate) fn put_size(&mut self, size: u64) -> Result<(), WireError> {
        let is_encrypted = self.is_encrypted;
        self.put(|message| {
            if is_encrypted { message.int(size as i64).int(CHUNK_SIZE as i64) } else { message.int(size as i64) }
        })?;
        if size == 0 { self.put_int(EMPTY_BODY) } else { Ok(()) }
    }

    pub(crate) fn put_chunk(&mut self, bytes: &[u8]) -> Result<(), WireError> {
        if self.is_encrypted {
            return self.put(|message| message.bytes(bytes));
        }
        self.stream.send_raw_with_next(bytes);
        Ok(())
    }

    pub(crate) async fn flush(&mut self) -> Result<(), WireError> {
        self.stream.flush().await
    }

    pub(crate) async fn message(&mut self) -> Result<Message, WireError> {
        self.flush().await?;
        self.stream.receive().await
    }

    pub(crate) async fn int(&mut self) -> Result<i64, WireError> {
        self.message().await?.int()
    }

    pub(crate) async fn ad(&mut self) -> Result<Ad, WireError> {
        self.message().await?.ad()
    }

    pub(crate) async fn name(&mut self) -> Result<PathBuf, WireError> {
        let mut message = self.message().await?;
        let bytes = if self.is_encrypted { message.blob()? } else { message.bytes(message.remaining())? };
        match bytes {
            [name @ .., 0] if name.len() > MAX_NAME => Err(WireError::Malformed("a name of over 4,096 bytes")),
            [name @ .., 0] if !name.contains(&0) => Ok(OsStr::from_bytes(name).into()),
            _ => Err(WireError::Missing("a file's name")),
        }
    }

    /// The size of a file, and that of its chunks.
    pub(crate) async fn size(&mut self) -> Result<(u64, usize), WireError> {
        let mut message = self.message().await?;
        let size = u64::try_from(message.int()?).map_err(|_| WireError::Malformed("a negative size"))?;
        let chunk = if self.is_encrypted { usize::try_from(message.int()?).unwrap_or(0) } else { CHUNK_SIZE };
        if size == 0 {
            if self.int().await? != EMPTY_BODY {
                return Err(WireError::Missing("the mark of an empty file"));
            }
        } else if !(1..=MAX_CHUNK).contains(&chunk) {
            return Err(WireError::Malformed("a size of chunk that is not between 1 byte and 1 MiB"));
        }
        Ok((size, chunk))
    }

    pub(crate) async fn chunk(&mut self, count: usize) -> Result<Vec<u8>, WireError> {
        if !self.is_encrypted {
            return self.stream.receive_raw(count).await;
        }
        let mut message = self.stream.receive().await?;
        if message.remaining() != count {
            return Err(WireError::Malformed("a chunk of another size than was announced"));
        }
        Ok(message.bytes(count)?.into())
    }

    /// Ends only if the peer goes away while it has nothing to say. Safe to cancel.
    pub(crate) async fn hung_up(&mut self) -> WireError {
        match self.stream.readable().await {
            Ok(()) => std::future::pending().await,
            Err(error) => error,
        }
    }
}

impl Drop for TransferStream<'_> {
    fn drop(&mut self) {
        self.stream.set_timeout(self.former_timeout);
        self.stream.set_limit(self.former_limit);
    }
}
