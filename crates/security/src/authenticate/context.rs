//! What every authentication method is given, and what it gives back.

use std::net::SocketAddr;

use eyrie_wire::{Address, Version};

use crate::peer::PeerIdentity;
use crate::settings::SecuritySettings;

/// One end of one authentication.
pub(crate) struct Authenticator<'a> {
    pub(crate) settings: &'a SecuritySettings,
    pub(crate) peer_version: Version,
    pub(crate) now: i64,
}

/// What a client knows of its server.
pub(crate) struct ServerToAuthenticate<'a> {
    pub(crate) address: &'a Address,
    pub(crate) socket: SocketAddr,
    pub(crate) is_relayed: bool,
    /// The server's `TRUST_DOMAIN`.
    pub(crate) issuers: Vec<String>,
    /// The names of the server's signing keys.
    pub(crate) keys: Vec<String>,
}

/// Who the other end is, or why one method failed. After such a failure both ends are still in step, so the next
/// method can follow. A failure that ends the connection is a `SecurityError` instead.
pub(super) type MethodOutcome<E> = Result<PeerIdentity, E>;
