//! Signing and checking IDTOKENS. These are JSON web tokens whose signature serves as a shared secret: the client holds
//! it, the server computes it from the signing key, and it never travels.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use eyrie_classad::{EvalContext, Expr};
use eyrie_config::{BadKnob, Config};
use serde_json::json;

use crate::crypto::{hmac_sha256, hmac_sha384, hmac_sha512, random_hex};
use crate::keyring::LoadedKeys;
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::token_claims::{TokenClaims, TokenError, decode_base64url};

/// The knobs that decide which IDTOKENS this host accepts.
pub(crate) struct TokenRules {
    /// The names in `TRUST_DOMAIN`. The first is the issuer of this host's tokens, and the one that peers are told.
    issuers: Vec<String>,
    max_age: Option<i64>,
    /// `SEC_TOKEN_REVOCATION_EXPR`.
    revoked: Option<Expr>,
}

/// What a new IDTOKEN is to say.
pub struct TokenSpec<'a> {
    pub user: &'a str,
    /// The name of the signing key.
    pub key: &'a str,
    /// The levels to which the token is limited. An empty list means no limit.
    pub scopes: &'a [AccessLevel],
    /// How long the token lasts. `None` means for ever.
    pub seconds: Option<i64>,
}

/// A token that a client can present.
pub(crate) struct ClientToken {
    pub(crate) user: String,
    /// The token without its signature, which is all that is sent.
    pub(crate) public: String,
    pub(crate) signature: Vec<u8>,
}

impl TokenRules {
    pub(crate) fn read(config: &Config) -> Result<Self, BadKnob> {
        Ok(Self {
            issuers: config.list("TRUST_DOMAIN")?,
            max_age: config.optional("SEC_TOKEN_MAX_AGE")?.filter(|age| *age > 0),
            revoked: config.optional("SEC_TOKEN_REVOCATION_EXPR")?,
        })
    }

    pub(crate) fn issuer(&self) -> &str {
        self.issuers.first().map_or("", String::as_str)
    }

    /// Checks what a token claims, and gives the signature that its holder must prove to know.
    pub(crate) fn verify(
        &self,
        public: &str,
        keys: &LoadedKeys,
        now: i64,
    ) -> Result<(TokenClaims, Vec<u8>), TokenError> {
        let claims =
            TokenClaims::parse(public).filter(|claims| !claims.text("jti").is_empty()).ok_or(TokenError::Malformed)?;
        claims.check_issuer_and_time(&self.issuers, now)?;
        let signature = sign(public, &claims.algorithm, &claims.key, keys)?;
        if claims.all.int("iat").zip(self.max_age).is_some_and(|(issued, age)| now.saturating_sub(issued) > age) {
            return Err(TokenError::TooOld);
        }
        if self.is_revoked(&claims, now) {
            return Err(TokenError::Revoked(claims.text("jti")));
        }
        Ok((claims, signature))
    }

    /// Whether the peer authenticated with an IDTOKEN that is now revoked.
    pub(crate) fn revokes(&self, identity: &PeerIdentity, now: i64) -> bool {
        let is_ours = identity.proof == IdentityProof::Method(AuthMethod::Token);
        is_ours && identity.token.as_ref().is_some_and(|claims| self.is_revoked(claims, now))
    }

    /// Whether the peer authenticated with an IDTOKEN whose issuer has left `TRUST_DOMAIN`.
    pub(crate) fn issuer_is_untrusted(&self, identity: &PeerIdentity) -> bool {
        let is_ours = identity.proof == IdentityProof::Method(AuthMethod::Token);
        is_ours && identity.token.as_ref().is_none_or(|claims| !self.issuers.contains(&claims.text("iss")))
    }

    /// An expression that is neither true nor false revokes the token, as in HTCondor.
    fn is_revoked(&self, claims: &TokenClaims, now: i64) -> bool {
        let context = EvalContext::new(now).my(&claims.all);
        self.revoked.as_ref().is_some_and(|expr| expr.eval(&context).as_bool() != Some(false))
    }

    /// Signs a new token, and gives its whole text.
    pub(crate) fn mint(&self, spec: &TokenSpec, keys: &LoadedKeys, now: i64) -> Result<String, TokenError> {
        let id = random_hex::<16>().map_err(|error| TokenError::BadKey(error.to_string()))?;
        let mut payload = json!({"iat": now, "iss": self.issuer(), "jti": id, "sub": spec.user});
        if let Some(seconds) = spec.seconds {
            payload["exp"] = now.saturating_add(seconds).into();
        }
        if !spec.scopes.is_empty() {
            let scopes: Vec<_> = spec.scopes.iter().map(|level| format!("condor:/{level}")).collect();
            payload["scope"] = scopes.join(" ").into();
        }
        let parts = [json!({"alg": "HS256", "kid": spec.key}), payload];
        let public = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let signature = sign(&public, "HS256", spec.key, keys)?;
        Ok(format!("{public}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature)))
    }
}

impl ClientToken {
    /// The token, if a server with this trust domain and these keys could accept it.
    pub(crate) fn fitting(token: &str, issuers: &[String], keys: &[String], now: i64) -> Result<Self, TokenError> {
        let (public, signature) = token.rsplit_once('.').ok_or(TokenError::Malformed)?;
        let (claims, signature) =
            TokenClaims::parse(public).zip(decode_base64url(signature)).ok_or(TokenError::Malformed)?;
        claims.check_issuer_and_time(issuers, now)?;
        if !keys.is_empty() && !keys.contains(&claims.key) {
            return Err(TokenError::UnknownKey(claims.key));
        }
        Ok(Self { user: claims.text("sub"), public: public.into(), signature })
    }
}

fn sign(public: &str, algorithm: &str, key: &str, keys: &LoadedKeys) -> Result<Vec<u8>, TokenError> {
    let key = keys.signing.get(key).ok_or_else(|| TokenError::UnknownKey(key.into()))?;
    let key = key.as_ref().map_err(|why| TokenError::BadKey(why.to_string()))?;
    match algorithm {
        "HS256" => Ok(hmac_sha256(key, &[public.as_bytes()]).into()),
        "HS384" => Ok(hmac_sha384(key, &[public.as_bytes()]).into()),
        "HS512" => Ok(hmac_sha512(key, &[public.as_bytes()]).into()),
        _ => Err(TokenError::Malformed),
    }
}
