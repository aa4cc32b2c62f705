//! An IDTOKEN that is shown whole, as over HTTP.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::crypto::constant_time_eq;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::token::decode_base64url;
use crate::{AccessDenied, AccessLevel, Peer, Security, TokenError};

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
    /// Otherwise the token itself is not good.
    pub fn is_about_rights(&self) -> bool {
        matches!(self, Self::Denied(_))
    }
}

impl Security {
    /// Its scopes and the lists for READ apply. `SEC_READ_*` do not, since they describe HTCondor's own protocol.
    pub async fn let_bearer_read(&self, token: &str, from: SocketAddr) -> Result<(), BearerError> {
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
        Ok(self.authorize_any(&peer, &[AccessLevel::Read], false).await?)
    }
}
