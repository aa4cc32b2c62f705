//! An IDTOKEN as a bearer token: shown whole, with its signature, as it is over HTTP.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::authorize::PolicyCheck;
use crate::crypto::constant_time_eq;
use crate::error::AccessDenied;
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, Peer, PeerIdentity};
use crate::security::Security;
use crate::token_claims::{TokenError, decode_base64url};

/// Why a bearer token does not let its holder read.
#[derive(Debug, thiserror::Error)]
pub enum BearerError {
    #[error(transparent)]
    Token(#[from] TokenError),
    #[error("the token's signature is wrong; issue one with this pool's key")]
    Forged,
    #[error(transparent)]
    Denied(#[from] AccessDenied),
}

impl BearerError {
    /// True if the token is good but its holder lacks READ. False if the token itself is bad.
    pub fn is_about_rights(&self) -> bool {
        matches!(self, Self::Denied(_))
    }
}

impl Security {
    /// Authorizes the holder of a token for READ. The token's scopes and the access lists apply. `SEC_READ_*` do not,
    /// since they describe HTCondor's own protocol.
    pub async fn authorize_bearer_read(&self, token: &str, from: SocketAddr) -> Result<(), BearerError> {
        let settings = self.settings();
        let now = (self.clock)();
        let (public, shown) = token.rsplit_once('.').ok_or(TokenError::Malformed)?;
        let (claims, signature) = settings.tokens.verify(public, &*settings.keyring.fresh_keys(now).await, now)?;
        if !decode_base64url(shown).is_some_and(|shown| constant_time_eq(&shown, &signature)) {
            return Err(BearerError::Forged);
        }
        let identity = PeerIdentity::new(claims.text("sub"), IdentityProof::Method(AuthMethod::Token));
        let peer = Peer {
            identity: Arc::new(PeerIdentity { token: Some(claims), ..identity }),
            ..Peer::unauthenticated(from)
        };
        Ok(self.authorize_any(&peer, &[AccessLevel::Read], PolicyCheck::Skip).await?)
    }
}
