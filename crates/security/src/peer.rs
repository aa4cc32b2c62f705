//! Who is at the other end of a connection, and how that was proved.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::{Address, Version};

use crate::level::{AccessLevel, AccessLevelSet};
use crate::method::AuthMethod;
use crate::token_claims::TokenClaims;

/// The other end of a connection, as far as it has been proved.
#[derive(Clone, Debug)]
pub struct Peer {
    pub(crate) socket: SocketAddr,
    /// A broker carries the connection, so `socket` is the broker's.
    pub(crate) is_relayed: bool,
    pub(crate) identity: Arc<PeerIdentity>,
    pub(crate) version: Version,
    pub(crate) in_session: bool,
    pub(crate) encrypted: bool,
    pub(crate) signed: bool,
    /// A digest of the address at which the peer says that it listens. A resumed session tells nothing else about which
    /// daemon calls.
    pub(crate) listens_at: Option<NonZeroU32>,
}

/// What authentication established. All connections of one security session share it.
#[derive(Debug)]
pub(crate) struct PeerIdentity {
    pub(crate) user: String,
    pub(crate) proof: IdentityProof,
    /// The claims of the IDTOKEN or SciToken with which the peer authenticated.
    pub(crate) token: Option<TokenClaims>,
    /// The levels that the peer holds without any `ALLOW_*` entry.
    pub(crate) granted: AccessLevelSet,
    /// Whether the peer says that it is a startd. Nothing proves that.
    pub(crate) is_startd: bool,
    /// The id of the peer's session, if that belongs to a claim on a slot of this daemon.
    pub(crate) claim: Option<Box<str>>,
}

/// How a peer proved its identity.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum IdentityProof {
    None,
    Method(AuthMethod),
    /// The peer knew the secret of a claim id or capability.
    Match,
    /// The peer runs in this process, or was started by the same master.
    Family,
}

impl Peer {
    /// A peer that sent a bare command, and so has proved nothing.
    pub(crate) fn unauthenticated(socket: SocketAddr) -> Self {
        let identity = Arc::new(PeerIdentity::unauthenticated());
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

    /// The peer that stands for another daemon of this process.
    pub fn family(socket: SocketAddr) -> Self {
        Self {
            identity: Arc::new(PeerIdentity::new("condor@family", IdentityProof::Family)),
            ..Self::unauthenticated(socket)
        }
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
        self.identity.token.as_ref().map(TokenClaims::job_attributes).unwrap_or_default()
    }

    /// False if its token is limited to scopes that lack the level.
    pub fn has_scope(&self, level: AccessLevel) -> bool {
        self.identity.token.as_ref().is_none_or(|token| token.covers(level))
    }

    /// Whether it runs in this process, or was started by the same master.
    pub fn is_family(&self) -> bool {
        self.identity.proof == IdentityProof::Family
    }

    /// `name@domain`, or `unauthenticated@unmapped`.
    pub fn user(&self) -> &str {
        &self.identity.user
    }

    /// The peer's authentication method, as HTCondor spells it.
    pub fn method(&self) -> Option<&'static str> {
        match self.identity.proof {
            IdentityProof::None => None,
            IdentityProof::Method(method) => Some(method.name()),
            IdentityProof::Match => Some("MATCH"),
            IdentityProof::Family => Some("FAMILY"),
        }
    }

    /// The version of HTCondor that the peer says it runs.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether the peer says that it is the startd with this address, and not a tool or a forwarder.
    pub fn is_startd_at(&self, address: &Address) -> bool {
        self.identity.is_startd || self.listens_at == Some(address_digest(address))
    }
}

/// A digest of a daemon's address. It leaves out the brokers, which change while a daemon runs.
pub(crate) fn address_digest(address: &Address) -> NonZeroU32 {
    let mut hasher = DefaultHasher::new();
    (address.host(), address.port(), address.sock()).hash(&mut hasher);
    NonZeroU32::MIN | hasher.finish() as u32
}

impl PeerIdentity {
    pub(crate) fn new(user: impl Into<String>, proof: IdentityProof) -> Self {
        Self {
            user: user.into(),
            proof,
            token: None,
            granted: AccessLevelSet::default(),
            is_startd: false,
            claim: None,
        }
    }

    /// Whether the peer has no name of its own in this pool.
    pub(crate) fn is_anonymous(&self) -> bool {
        matches!(self.proof, IdentityProof::None | IdentityProof::Method(AuthMethod::Anonymous))
            || self.user.ends_with("@unmapped")
    }

    pub(crate) fn unauthenticated() -> Self {
        Self::new("unauthenticated@unmapped", IdentityProof::None)
    }
}
