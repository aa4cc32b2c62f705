//! What a token that a peer asks for may say, and the signing of it.

use std::fmt;

use eyrie_classad::Ad;
use tracing::{info, warn};

use crate::access_list::matches_wildcard;
use crate::idtoken::TokenSpec;
use crate::level::AccessLevel;
use crate::peer::{IdentityProof, Peer, PeerIdentity};
use crate::security_ad::list_items;
use crate::settings::SecuritySettings;
use crate::settings::issuing::IssuingSettings;
use crate::token_claims::TokenClaims;

const MAX_FIELD: usize = 256;

/// What a token is to say, once the request has been cut down to the limits.
#[derive(Clone, Debug)]
pub(crate) struct TokenGrant {
    pub(crate) user: String,
    pub(crate) scopes: Vec<AccessLevel>,
    pub(crate) seconds: Option<i64>,
}

/// Why a token command is refused. The peer is told these messages.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum TokenCommandError {
    #[error("{0} is off on this daemon")]
    Disabled(&'static str),
    #[error("the request lacks a usable {0}")]
    Missing(&'static str),
    #[error("this needs {0}; check SEC_CLIENT_* and its credentials")]
    Needs(&'static str),
    #[error("{0} allows none of the scopes that were asked for")]
    NoScope(&'static str),
    #[error("the key is not in SEC_TOKEN_FETCH_ALLOWED_SIGNING_KEYS")]
    KeyForbidden,
    #[error("the token that opened this session has expired")]
    Expired,
    #[error("the daemon cannot use its signing key; its log says why")]
    NoKey,
    #[error("too many {0} are waiting; try again later")]
    Full(&'static str),
    #[error("there is no such request; it may have expired, or the daemon have restarted")]
    Unknown,
    #[error("only an administrator may approve a token for another user, or one that outdoes the approver's own")]
    NotYours,
}

impl IssuingSettings {
    /// What the request asks for, cut down to `limits` if there are any. `limited_by` names the source of those, for
    /// the refusal.
    pub(crate) fn grant_for(
        &self,
        request_ad: &Ad,
        user: String,
        limits: Option<&[AccessLevel]>,
        limited_by: &'static str,
    ) -> Result<TokenGrant, TokenCommandError> {
        let named = request_ad.string("LimitAuthorization").unwrap_or_default();
        let named: Option<Vec<_>> = list_items(&named).map(AccessLevel::parse).collect();
        let named = named.ok_or(TokenCommandError::Missing("list of scopes"))?;
        let is_wanted = |level: &AccessLevel| match limits {
            Some(limits) => limits.contains(level) && (named.is_empty() || named.contains(level)),
            None => named.contains(level),
        };
        let scopes: Vec<_> = AccessLevel::ALL.into_iter().filter(is_wanted).collect();
        // A token with no scopes has no limit.
        if scopes.is_empty() && limits.is_some() {
            return Err(TokenCommandError::NoScope(limited_by));
        }
        let seconds = request_ad.int("TokenLifetime").filter(|seconds| *seconds >= 0);
        Ok(TokenGrant { user, scopes, seconds: seconds.into_iter().chain(self.max_token_lifetime).min() })
    }
}

impl SecuritySettings {
    /// Signs a token that can do no more, and lasts no longer, than the login that asks for it.
    pub(crate) fn fetch(&self, request_ad: &Ad, peer: &Peer, now: i64) -> Result<String, TokenCommandError> {
        let issuing = &self.issuing;
        let identity = &*peer.identity;
        if !issuing.allows_fetch {
            return Err(TokenCommandError::Disabled("SEC_ENABLE_TOKEN_FETCH"));
        }
        if identity.is_anonymous() || !matches!(identity.proof, IdentityProof::Method(_)) || !peer.encrypted {
            return Err(TokenCommandError::Needs("encryption, and a login that maps to a user"));
        }
        let key = request_ad.string("RequestedKey");
        if key.as_ref().is_some_and(|key| !issuing.fetch_keys.iter().any(|allowed| matches_wildcard(allowed, key))) {
            return Err(TokenCommandError::KeyForbidden);
        }
        let left = seconds_left(identity, now);
        if left.is_some_and(|left| left <= 0) {
            return Err(TokenCommandError::Expired);
        }
        let mut grant =
            issuing.grant_for(request_ad, identity.user.clone(), scopes_of(identity).as_deref(), "your own token")?;
        grant.seconds = grant.seconds.into_iter().chain(left).min();
        let token = self.issue(&grant, key.as_deref().unwrap_or(&issuing.key), now)?;
        info!(peer = %peer.socket, "{} fetched a token for {grant}", peer.user());
        Ok(token)
    }

    pub(crate) fn issue(&self, grant: &TokenGrant, key: &str, now: i64) -> Result<String, TokenCommandError> {
        let spec = TokenSpec { user: &grant.user, key, scopes: &grant.scopes, seconds: grant.seconds };
        self.tokens.mint(&spec, &self.keyring.keys(now), now).map_err(|why| {
            warn!("cannot issue a token: {why}");
            TokenCommandError::NoKey
        })
    }
}

impl TokenGrant {
    pub(crate) fn scope_list(&self) -> String {
        self.scopes.iter().map(|level| level.name()).collect::<Vec<_>>().join(",")
    }

    /// Whether the grant asks for nothing that this login lacks.
    pub(crate) fn is_within(&self, identity: &PeerIdentity, now: i64) -> bool {
        let covers =
            |held: Vec<AccessLevel>| !self.scopes.is_empty() && self.scopes.iter().all(|scope| held.contains(scope));
        self.user == identity.user
            && scopes_of(identity).is_none_or(covers)
            && seconds_left(identity, now).is_none_or(|left| self.seconds.is_some_and(|seconds| seconds <= left))
    }
}

impl fmt::Display for TokenGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scopes = if self.scopes.is_empty() { "no limit".into() } else { self.scope_list() };
        write!(f, "{:?} ({scopes})", self.user)
    }
}

impl TokenCommandError {
    /// The value of `ErrorCode`. Clients only need it not to be 0, and print it.
    pub(crate) fn code(&self) -> i64 {
        match self {
            Self::NoKey => 1,
            Self::Missing(_) => 2,
            Self::NoScope(_) | Self::KeyForbidden | Self::Expired | Self::Full(_) => 3,
            Self::Unknown => 5,
            Self::NotYours => 6,
            Self::Needs(_) => 7,
            Self::Disabled(_) => 44,
        }
    }
}

/// The levels to which the peer's own token is limited. `None` means no limit.
fn scopes_of(identity: &PeerIdentity) -> Option<Vec<AccessLevel>> {
    let scopes = identity.token.as_ref()?.scopes?;
    Some(AccessLevel::ALL.into_iter().filter(|level| scopes.contains(*level)).collect())
}

fn seconds_left(identity: &PeerIdentity, now: i64) -> Option<i64> {
    identity.token.as_ref().and_then(TokenClaims::expires).map(|expires| expires.saturating_sub(now))
}

/// A string of the request that is short and has no control characters. Anyone may write these, and administrators'
/// terminals show them.
pub(crate) fn printable_field(request_ad: &Ad, name: &'static str) -> Result<String, TokenCommandError> {
    let is_plain = |text: &String| (1..=MAX_FIELD).contains(&text.len()) && !text.contains(char::is_control);
    request_ad.string(name).map(String::from).filter(is_plain).ok_or(TokenCommandError::Missing(name))
}
