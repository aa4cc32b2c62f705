//! Who is at the other end.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::{Address, Version};

use crate::level::{AccessLevel, Levels};
use crate::method::Method;
use crate::token::Claims;

/// The other end of a connection, as far as it has been proved.
#[derive(Clone, Debug)]
pub struct Peer {
    pub(crate) socket: SocketAddr,
    /// A broker carries the connection, so `socket` is the broker's.
    pub(crate) is_relayed: bool,
    pub(crate) identity: Arc<Identity>,
    pub(crate) version: Version,
    pub(crate) in_session: bool,
    pub(crate) encrypted: bool,
    pub(crate) signed: bool,
    /// A digest of where it said that it listens, which is all that a resumption tells of who calls.
    pub(crate) listens_at: Option<NonZeroU32>,
}

#[derive(Debug)]
pub(crate) struct Identity {
    pub(crate) user: String,
    pub(crate) proof: Proof,
    pub(crate) token: Option<Claims>,
    /// Held without any `ALLOW_*` entry.
    pub(crate) granted: Levels,
    /// By its own word.
    pub(crate) is_startd: bool,
    /// The id of its session, if that is a claim on a slot of this daemon.
    pub(crate) claim: Option<Box<str>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Proof {
    None,
    Method(Method),
    /// It knew the secret of a claim id or capability.
    Match,
    /// It runs in this process, or was started by the same master.
    Family,
}

impl Peer {
    /// A peer that sent a bare command, and so has proved nothing.
    pub(crate) fn stranger(socket: SocketAddr) -> Self {
        let identity = Arc::new(Identity::unknown());
        let version = Version::default();
        Self {
            socket,
            is_relayed: false,
            identity,
            version,
            in_session: false,
            encrypted: false,
            signed: false,
            listens_at: None,
        }
    }

    /// Another role of this process.
    pub fn family(socket: SocketAddr) -> Self {
        Self { identity: Arc::new(Identity::new("condor@family", Proof::Family)), ..Self::stranger(socket) }
    }

    /// The other end of the socket, for the log. It may be a broker's; decisions must use [`Peer::ip`].
    pub fn socket(&self) -> SocketAddr {
        self.socket
    }

    /// The peer's own address; `None` if a broker relays the connection, and so hides it.
    pub fn ip(&self) -> Option<IpAddr> {
        (!self.is_relayed).then(|| self.socket.ip())
    }

    /// The claims of its IDTOKEN or SciToken, as a job's `AuthToken*` attributes. Those that it lacks are left out.
    pub fn token_attributes(&self) -> Ad {
        self.identity.token.as_ref().map(Claims::job_attributes).unwrap_or_default()
    }

    /// False if its token is limited to scopes that lack the level.
    pub fn has_scope(&self, level: AccessLevel) -> bool {
        self.identity.token.as_ref().is_none_or(|token| token.covers(level))
    }

    /// Whether it runs in this process, or was started by the same master.
    pub fn is_family(&self) -> bool {
        self.identity.proof == Proof::Family
    }

    /// `name@domain`, or `unauthenticated@unmapped`.
    pub fn user(&self) -> &str {
        &self.identity.user
    }

    /// How it authenticated, in stock's spelling.
    pub fn method(&self) -> Option<&'static str> {
        match self.identity.proof {
            Proof::None => None,
            Proof::Method(method) => Some(method.name()),
            Proof::Match => Some("MATCH"),
            Proof::Family => Some("FAMILY"),
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether by its own word it is the startd with this address, and not a tool or a forwarder.
    pub fn is_startd_at(&self, address: &Address) -> bool {
        self.identity.is_startd || self.listens_at == Some(digest(address))
    }
}

/// Leaves out the brokers, which change while a daemon runs.
pub(crate) fn digest(address: &Address) -> NonZeroU32 {
    let mut hasher = DefaultHasher::new();
    (address.host(), address.port(), address.sock()).hash(&mut hasher);
    NonZeroU32::MIN | hasher.finish() as u32
}

impl Identity {
    pub(crate) fn new(user: impl Into<String>, proof: Proof) -> Self {
        Self { user: user.into(), proof, token: None, granted: Levels::default(), is_startd: false, claim: None }
    }

    /// Whether it has no name of its own in this pool.
    pub(crate) fn is_anonymous(&self) -> bool {
        matches!(self.proof, Proof::None | Proof::Method(Method::Anonymous)) || self.user.ends_with("@unmapped")
    }

    pub(crate) fn unknown() -> Self {
        Self::new("unauthenticated@unmapped", Proof::None)
    }
}
