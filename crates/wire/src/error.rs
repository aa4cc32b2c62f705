//! The errors of reading and writing messages.

use eyrie_classad::AdError;

/// Why bytes could not be read or written. No variant quotes what the peer sent.
#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer closed the connection in the middle of a message")]
    Truncated,
    #[error("the peer took more than {0} s to send or take a message")]
    TimedOut(u64),
    #[error("these bytes are not HTCondor's protocol; check what is connecting to this port")]
    NotCedar,
    #[error("the message is longer than the limit of {0} bytes")]
    TooLong(usize),
    #[error("a packet failed its integrity check: it was altered, or the two ends hold different keys")]
    Forged,
    #[error("the message ended where {0} should be")]
    Missing(&'static str),
    #[error("the message holds {0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Ad(#[from] AdError),
    #[error("OpenSSL failed: {0}")]
    Crypto(#[from] openssl::error::ErrorStack),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
