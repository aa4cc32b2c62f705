//! The claims of a JSON web token, which IDTOKENS and SciTokens share, and why a token is refused.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use eyrie_classad::{Ad, AdBuilder, ArchiveReader, ArchiveWriter, Value};
use serde_json::Value as Json;

use crate::level::{AccessLevel, AccessLevelSet};
use crate::security_ad::list_items;

/// How far ahead of ours an issuer's clock may be.
const CLOCK_SKEW: i64 = 300;

/// The name under which [`TokenClaims`] keep the list `wlcg.groups`, as one string.
const GROUPS: &str = "wlcg_groups";

/// The part of a token that is no secret: its header and its payload.
#[derive(Debug)]
pub(crate) struct TokenClaims {
    /// The name of the key that signed the token, from `kid`.
    pub(crate) key: String,
    pub(crate) algorithm: String,
    /// The levels to which the token is limited. `None` means no limit.
    pub(crate) scopes: Option<AccessLevelSet>,
    /// Every claim, as `SEC_TOKEN_REVOCATION_EXPR` sees it.
    pub(crate) all: Ad,
}

/// Why a token cannot be signed or accepted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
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

impl TokenClaims {
    pub(crate) fn parse(public: &str) -> Option<Self> {
        Self::parse_with_payload(public).map(|(claims, _)| claims)
    }

    /// Reads `header.payload`. The payload's JSON comes too, for the claims that are lists.
    pub(crate) fn parse_with_payload(public: &str) -> Option<(Self, Json)> {
        let json = |part| serde_json::from_slice::<Json>(&decode_base64url(part)?).ok();
        let (header, payload) = public.split_once('.')?;
        let header = json(header)?;
        let payload = json(payload)?;
        let mut all = Ad::builder();
        for (name, claim) in payload.as_object()? {
            let number = || claim.as_i64().map(Value::from).or(claim.as_f64().map(Value::from));
            let value = claim.as_str().map(Value::from).or(claim.as_bool().map(Value::from)).or_else(number);
            if let Some(value) = value {
                all.set(name, value);
            }
        }
        match payload["wlcg.groups"].as_array() {
            Some(groups) => all.set(GROUPS, Vec::from_iter(groups.iter().filter_map(Json::as_str)).join(",")),
            None => all.remove(GROUPS),
        };
        let scope = payload.get("scope").map_or(Some(""), Json::as_str)?;
        let mut ours = list_items(scope).filter_map(|scope| scope.strip_prefix("condor:/")).peekable();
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

    /// Writes the claims as part of a saved session.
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

    /// A claim that is a string, or the empty string.
    pub(crate) fn text(&self, name: &str) -> String {
        self.all.string(name).unwrap_or_default().into()
    }

    /// Keeps the audiences as one string, since a claim that is a list is otherwise dropped.
    pub(crate) fn set_audiences(&mut self, audiences: &[&str]) {
        self.all = self.all.edit().set("aud", audiences.join(",")).build();
    }

    /// The `AuthToken*` attributes of a job that the token's holder submits.
    pub(crate) fn job_attributes(&self) -> Ad {
        let scopes = Vec::from_iter(list_items(&self.text("scope"))).join(",");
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

    /// Whether the token's scopes allow the level.
    pub(crate) fn covers(&self, level: AccessLevel) -> bool {
        self.scopes.is_none_or(|scopes| scopes.contains(level))
    }

    pub(crate) fn check_issuer_and_time(&self, issuers: &[String], now: i64) -> Result<(), TokenError> {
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

pub(crate) fn decode_base64url(part: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('=')).ok()
}
