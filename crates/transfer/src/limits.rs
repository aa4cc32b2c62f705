//! What one transfer may cost.

use std::time::Duration;

/// Files, folders and URLs in one transfer.
pub(crate) const MAX_ITEMS: u64 = 500_000;
/// The bytes of all the paths in a list of things to send.
pub(crate) const MAX_LISTING: usize = 64 << 20;
/// The bytes of one name, its folders included.
pub(crate) const MAX_NAME: usize = 4096;
/// The parts of one name.
pub(crate) const MAX_DEPTH: usize = 64;
/// Remaps that apply one after another to one name.
pub(crate) const MAX_REMAPS: usize = 128;
/// The characters of a peer's reason that are kept.
pub(crate) const MAX_REASON: usize = 2000;

/// The notes on one transfer that its owner is given.
pub(crate) const MAX_NOTES: usize = 20;
/// The bytes of `SPOOL`'s disk that jobs' files may not take, or a twentieth of the disk if that is less.
pub(crate) const SPOOL_RESERVE: u64 = 256 << 20;

/// The bytes of a file that are read, sent or written at once.
pub(crate) const CHUNK_SIZE: usize = 256 << 10;
/// The largest chunk that a peer may choose. Stock's is [`CHUNK_SIZE`].
pub(crate) const MAX_CHUNK: usize = 1 << 20;
pub(crate) const MAX_MESSAGE: usize = 2 << 20;
/// The pieces that go to or from the disk at once, however small they are.
pub(crate) const MAX_BATCH_PIECES: usize = 256;

/// How long a transfer keeps its turn in the queue while one call on its disk does not return.
pub(crate) const DISK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a message or a chunk may take.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a message may take while the peer may be running a plugin, which stock stops after this long.
/// It also bounds a peer's queue.
pub(crate) const PLUGIN_TIMEOUT: Duration = Duration::from_secs(20 * 3600);
