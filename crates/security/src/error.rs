//! Why a handshake failed or a command was refused. These messages are for the pool's own log; the peer learns only
//! that it was refused.

use eyrie_wire::{Command, WireError};

use crate::level::AccessLevel;

/// Why a command could not start, at either end.
#[derive(Debug, thiserror::Error)]
pub enum SecurityError {
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("{0} is not a command that this daemon answers")]
    UnknownCommand(Command),
    #[error("the security settings of the two ends do not fit together: {0}")]
    Policy(#[from] PolicyMismatch),
    /// No method succeeded. The text sums up why each one failed.
    #[error("authentication failed: {0}")]
    Authentication(String),
    #[error(
        "too many peers are joining at once for it to get a turn; if that lasts, add cores, or raise \
         SEC_DEFAULT_AUTHENTICATION_TIMEOUT here and on the peers"
    )]
    /// The daemon was too busy with other handshakes to begin this one in time.
    TooManyHandshakes,
    /// This is normal after either end restarts. The next attempt negotiates a new session.
    #[error("the session is unknown or has expired")]
    UnknownSession,
    #[error("this daemon holds {0} sessions of claims, which is the most that it can; lower MAX_JOBS_RUNNING")]
    TooManyClaims(usize),
    /// This end does not authorize the other.
    #[error("{command} refused: {why}")]
    Denied { command: Command, why: AccessDenied },
    #[error("the server hung up: it does not know {0}, or its SEC_* settings do not fit ours; its log says which")]
    HungUp(Command),
    /// The server does not authorize this client.
    #[error("the server does not let {user} send {command}; see ALLOW_* and the log on that host")]
    DeniedByServer { command: Command, user: String },
}

/// Why two ends cannot agree on a security session.
#[derive(Debug, thiserror::Error)]
pub enum PolicyMismatch {
    #[error("SEC_*_{feature} is {client} at the client and {server} at the server")]
    Feature { feature: &'static str, client: &'static str, server: &'static str },
    #[error("the peer's ECDH key is not a P-256 point")]
    BadEcdhKey,
    #[error("SEC_*_CRYPTO_METHODS have no cipher in common")]
    NoCommonCipher,
    #[error("SEC_*_CRYPTO_METHODS has none of the claim's ciphers")]
    NoCipherOfClaim,
    #[error("the server declined something that SEC_CLIENT_* requires")]
    ServerDeclined,
    #[error("the server chose a cipher that was not offered")]
    CipherNotOffered,
    #[error("the server agreed to use a key, and offered none")]
    ServerSentNoKey,
    #[error("the server predates ECDH; upgrade it to HTCondor 10")]
    ServerPredatesEcdh,
    #[error("the client predates ECDH; upgrade it to HTCondor 10")]
    ClientPredatesEcdh,
    #[error(transparent)]
    OwnPolicyUnusable(AccessDenied),
}

/// Why a peer does not hold an authorization level.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AccessDenied {
    #[error("{user} is not in {knob}, nor in the list of a level that implies {level}; add it there to let it in")]
    NotAllowed { user: String, level: AccessLevel, knob: String },
    #[error("{user} is excluded by {knob}")]
    Excluded { user: String, knob: String },
    #[error("{knob} names hosts, and looking up this peer's name took too long; check DNS")]
    Unresolved { knob: String },
    #[error("{knob} names hosts, and a broker relays {user}, whose host is thus unknown; name users there instead")]
    Relayed { user: String, knob: String },
    #[error("the token of {user} is limited to scopes that lack {level}; issue one with that scope")]
    Scope { user: String, level: AccessLevel },
    #[error("the token of {user} is revoked by SEC_TOKEN_REVOCATION_EXPR")]
    Revoked { user: String },
    #[error("{level} requires {what}, which this connection lacks; check SEC_CLIENT_* on the peer")]
    Weak { level: AccessLevel, what: &'static str },
    #[error("{0}")]
    Misconfigured(String),
}

impl From<openssl::error::ErrorStack> for SecurityError {
    fn from(error: openssl::error::ErrorStack) -> Self {
        Self::Wire(error.into())
    }
}
