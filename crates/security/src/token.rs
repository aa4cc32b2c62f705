//! IDTOKENS: JSON web tokens whose signature is a shared secret, and never travels.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use eyrie_classad::{Ad, AdBuilder, ArchiveReader, ArchiveWriter, EvalContext, Expr, Value};
use eyrie_config::{BadKnob, Config};
use serde_json::{Value as Json, json};

use crate::AccessLevel;
use crate::crypto::{hmac_sha256, hmac_sha384, hmac_sha512, random_hex};
use crate::keyring::LoadedKeys;
use crate::level::AccessLevelSet;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};

/// How far ahead of ours an issuer's clock may be.
const CLOCK_SKEW: i64 = 300;
/// The name under which [`TokenClaims`] keep the list `wlcg.groups`, as one string.
const GROUPS: &str = "wlcg_groups";

pub(crate) struct TokenRules {
    /// `TRUST_DOMAIN`. Peers are told the first, and it signs our tokens.
    issuers: Vec<String>,
    max_age: Option<i64>,
    revoked: Option<Expr>,
}

/// What a token is to say.
pub struct TokenSpec<'a> {
    pub user: &'a str,
    pub key: &'a str,
    /// None means no limit.
    pub scopes: &'a [AccessLevel],
    pub seconds: Option<i64>,
}

/// The part of a token that is no secret: `header.payload`, read.
#[derive(Debug)]
pub(crate) struct TokenClaims {
    pub(crate) key: String,
    pub(crate) algorithm: String,
    /// `None` means no limit.
    pub(crate) scopes: Option<AccessLevelSet>,
    /// As `SEC_TOKEN_REVOCATION_EXPR` sees them.
    all: Ad,
}

/// A token that a client can present.
pub(crate) struct ClientToken {
    pub(crate) user: String,
    pub(crate) public: String,
    pub(crate) signature: Vec<u8>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is not a JSON web token with kid, iss, sub and jti, signed with HS256; issue a new one")]
    Malformed,
    #[error("there is no signing key named {0:?} in SEC_PASSWORD_DIRECTORY; copy the key there or issue a new token")]
    UnknownKey(String),
    #[error("the signing key cannot be used: {0}")]
    BadKey(String),
    #[error("the token was issued by {issuer:?} but TRUST_DOMAIN is {ours:?}; use a token from this pool")]
    WrongIssuer { issuer: String, ours: String },
    #[error("the token expired {0} s ago; issue a new one")]
    Expired(i64),
    #[error("the token is not valid for another {0} s; check the clocks")]
    Early(i64),
    #[error("the token is older than SEC_TOKEN_MAX_AGE; issue a new one")]
    TooOld,
    #[error("token {0:?} is revoked by SEC_TOKEN_REVOCATION_EXPR")]
    Revoked(String),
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
        claims.fits(&self.issuers, now)?;
        let signature = sign(public, &claims.algorithm, &claims.key, keys)?;
        if claims.all.int("iat").zip(self.max_age).is_some_and(|(issued, age)| now.saturating_sub(issued) > age) {
            return Err(TokenError::TooOld);
        }
        if self.is_revoked(&claims, now) {
            return Err(TokenError::Revoked(claims.text("jti")));
        }
        Ok((claims, signature))
    }

    pub(crate) fn revokes(&self, identity: &PeerIdentity, now: i64) -> bool {
        let is_ours = identity.proof == IdentityProof::Method(AuthMethod::Token);
        is_ours && identity.token.as_ref().is_some_and(|claims| self.is_revoked(claims, now))
    }

    /// Whether it came by a token whose issuer is no longer trusted.
    pub(crate) fn issuer_is_untrusted(&self, identity: &PeerIdentity) -> bool {
        let is_ours = identity.proof == IdentityProof::Method(AuthMethod::Token);
        is_ours && identity.token.as_ref().is_none_or(|claims| !self.issuers.contains(&claims.text("iss")))
    }

    /// An expression that is neither true nor false revokes, as in stock.
    fn is_revoked(&self, claims: &TokenClaims, now: i64) -> bool {
        let context = EvalContext::new(now).my(&claims.all);
        self.revoked.as_ref().is_some_and(|expr| expr.eval(&context).as_bool() != Some(false))
    }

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
        claims.fits(issuers, now)?;
        if !keys.is_empty() && !keys.contains(&claims.key) {
            return Err(TokenError::UnknownKey(claims.key));
        }
        Ok(Self { user: claims.text("sub"), public: public.into(), signature })
    }
}

impl TokenClaims {
    fn parse(public: &str) -> Option<Self> {
        Self::parse_with_payload(public).map(|(claims, _)| claims)
    }

    pub(crate) fn parse_with_payload(public: &str) -> Option<(Self, Json)> {
        let json = |part| serde_json::from_slice::<Json>(&decode_base64url(part)?).ok();
        let (header, payload) = public.split_once('.')?;
        let header = json(header)?;
        let payload = json(payload)?;
        let mut all = Ad::builder();
        for (name, claim) in payload.as_object()? {
            let number = || claim.as_i64().map(Value::from).or(claim.as_f64().map(Value::from));
            let value = claim.as_str().map(Value::from).or(claim.as_bool().map(Value::from)).or_else(number);
            value.into_iter().for_each(|value| _ = all.set(name, value));
        }
        match payload["wlcg.groups"].as_array() {
            Some(groups) => all.set(GROUPS, Vec::from_iter(groups.iter().filter_map(Json::as_str)).join(",")),
            None => all.remove(GROUPS),
        };
        let scope = payload.get("scope").map_or(Some(""), Json::as_str)?;
        let mut ours = crate::policy::list_items(scope).filter_map(|scope| scope.strip_prefix("condor:/")).peekable();
        let claims = Self {
            key: header["kid"].as_str()?.into(),
            algorithm: header["alg"].as_str()?.into(),
            scopes: ours.peek().is_some().then(|| AccessLevelSet::of(ours.filter_map(AccessLevel::parse))),
            all: all.build(),
        };
        // A capability token draws its rights from a database that Eyrie does not keep.
        let has_times = ["exp", "iat", "nbf"].iter().all(|name| payload.get(name).is_none_or(Json::is_number));
        (!claims.text("sub").is_empty() && payload["cap"] != true && has_times).then_some((claims, payload))
    }

    /// All that a whole token says but its signature.
    pub(crate) fn describe(token: &str) -> Option<AdBuilder> {
        let claims = Self::parse(token.rsplit_once('.')?.0)?;
        let mut all = claims.all.edit();
        all.set("kid", claims.key);
        Some(all)
    }

    pub(crate) fn write<'a>(&'a self, out: &mut ArchiveWriter<'a>) {
        out.text(&self.key).text(&self.algorithm).ad(&self.all).flag(self.scopes.is_some());
        if let Some(scopes) = self.scopes {
            let names: Vec<_> =
                AccessLevel::ALL.into_iter().filter(|level| scopes.contains(*level)).map(AccessLevel::name).collect();
            out.text(&names.join(","));
        }
    }

    pub(crate) fn read(input: &mut ArchiveReader) -> std::io::Result<Self> {
        let key = input.text()?.into();
        let algorithm = input.text()?.into();
        let all = input.ad()?;
        let names = if input.flag()? { Some(input.text()?) } else { None };
        let scopes = names.map(|names| AccessLevelSet::of(names.split(',').filter_map(AccessLevel::parse)));
        Ok(Self { key, algorithm, scopes, all })
    }

    pub(crate) fn text(&self, name: &str) -> String {
        self.all.string(name).unwrap_or_default().into()
    }

    /// A claim that is a list is otherwise not kept.
    pub(crate) fn set_audiences(&mut self, audiences: &[&str]) {
        self.all = self.all.edit().set("aud", audiences.join(",")).build();
    }

    pub(crate) fn job_attributes(&self) -> Ad {
        let scopes = Vec::from_iter(crate::policy::list_items(&self.text("scope"))).join(",");
        let attributes = [
            ("AuthTokenSubject", self.text("sub")),
            ("AuthTokenIssuer", self.text("iss")),
            ("AuthTokenId", self.text("jti")),
            ("AuthTokenScopes", scopes),
            ("AuthTokenGroups", self.text(GROUPS)),
            ("AuthTokenProject", self.text("project")),
        ];
        let mut ad = Ad::builder();
        for (name, text) in attributes.into_iter().filter(|(_, text)| !text.is_empty()) {
            ad.set(name, text);
        }
        ad.build()
    }

    pub(crate) fn covers(&self, level: AccessLevel) -> bool {
        self.scopes.is_none_or(|scopes| scopes.contains(level))
    }

    fn fits(&self, issuers: &[String], now: i64) -> Result<(), TokenError> {
        let issuer = self.text("iss");
        if !issuers.contains(&issuer) {
            return Err(TokenError::WrongIssuer { issuer, ours: issuers.join(", ") });
        }
        self.is_current(now)
    }

    pub(crate) fn expires(&self) -> Option<i64> {
        self.all.int("exp")
    }

    pub(crate) fn is_current(&self, now: i64) -> Result<(), TokenError> {
        match (self.expires(), self.all.int("nbf")) {
            (Some(expires), _) if expires < now => Err(TokenError::Expired(now.saturating_sub(expires))),
            (_, Some(starts)) if starts > now + CLOCK_SKEW => Err(TokenError::Early(starts - now)),
            _ => Ok(()),
        }
    }
}

fn sign(public: &str, algorithm: &str, key: &str, keys: &LoadedKeys) -> Result<Vec<u8>, TokenError> {
    let key = keys.signing.get(key).ok_or_else(|| TokenError::UnknownKey(key.into()))?;
    let key = key.as_ref().map_err(|why| TokenError::BadKey(why.clone()))?;
    match algorithm {
        "HS256" => Ok(hmac_sha256(key, &[public.as_bytes()]).into()),
        "HS384" => Ok(hmac_sha384(key, &[public.as_bytes()]).into()),
        "HS512" => Ok(hmac_sha512(key, &[public.as_bytes()]).into()),
        _ => Err(TokenError::Malformed),
    }
}

pub(crate) fn decode_base64url(part: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok()
}
