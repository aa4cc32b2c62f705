//! SCITOKENS: JSON web tokens that are checked with their issuer's published keys.

mod https;
mod issuers;
mod key;

use serde_json::Value as Json;

use crate::level::{AccessLevel, AccessLevelSet};
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::scitoken::issuers::IssuerError;
use crate::settings::SecuritySettings;
use crate::token_claims::{TokenClaims, TokenError, decode_base64url};

const MAX_TOKEN: usize = 32 << 10;
const ANY_AUDIENCE: [&str; 2] = ["ANY", "https://wlcg.cern.ch/jwt/v1/any"];

/// A token whose claims are acceptable, and whose signature is still to be checked.
struct UnverifiedSciToken<'a> {
    claims: TokenClaims,
    user: String,
    signed: &'a str,
    signature: Vec<u8>,
}

/// Why a SciToken is refused.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SciTokenError {
    #[error("the token is not a JSON web token with kid, iss, sub and exp")]
    Malformed,
    #[error(transparent)]
    NotCurrent(#[from] TokenError),
    #[error("the token's issuer, {0:?}, is not a plain https URL")]
    BadIssuer(String),
    #[error("no SCITOKENS line in CERTIFICATE_MAPFILE matches {0:?}")]
    Unmapped(String),
    #[error("CERTIFICATE_MAPFILE leaves {0:?} to a plugin, which Eyrie cannot run")]
    NeedsPlugin(String),
    #[error("the token is for {0}, which is not in SCITOKENS_SERVER_AUDIENCE")]
    WrongAudience(String),
    #[error(transparent)]
    Issuer(#[from] IssuerError),
    #[error("{issuer:?} publishes no RSA or P-256 key named {key:?}")]
    UnknownKey { issuer: String, key: String },
    #[error("the token is not signed, by RS256 or ES256, with its issuer's key {0:?}")]
    BadSignature(String),
}

impl SecuritySettings {
    /// Checks a token, and gives the user to whom the map file maps its issuer and subject.
    pub(crate) async fn verify_scitoken(&self, token: &str, now: i64) -> Result<PeerIdentity, SciTokenError> {
        // The claims are checked first, so that nobody can make this host call an issuer that the map file does not
        // name.
        let token = self.read_scitoken(token, now)?;
        let issuer = token.claims.text("iss");
        let keys = issuers::keys(&issuer, &token.claims.key, now).await?;
        let keys = keys.ok_or_else(|| SciTokenError::UnknownKey { issuer, key: token.claims.key.clone() })?;
        token.verify(&keys)
    }

    /// Whether the peer authenticated with a SciToken that these settings would refuse for its audience.
    pub(crate) fn is_for_another_audience(&self, identity: &PeerIdentity) -> bool {
        let is_ours = |claims: &TokenClaims| claims.text("aud").split(',').any(|name| self.is_our_audience(name));
        identity.proof == IdentityProof::Method(AuthMethod::SciToken) && !identity.token.as_ref().is_some_and(is_ours)
    }

    fn is_our_audience(&self, name: &str) -> bool {
        ANY_AUDIENCE.contains(&name) || self.audiences.iter().any(|ours| ours == name)
    }

    fn read_scitoken<'a>(&self, token: &'a str, now: i64) -> Result<UnverifiedSciToken<'a>, SciTokenError> {
        if token.len() > MAX_TOKEN {
            return Err(SciTokenError::Malformed);
        }
        let (signed, signature) = token.rsplit_once('.').ok_or(SciTokenError::Malformed)?;
        let (mut claims, payload) = TokenClaims::parse_with_payload(signed).ok_or(SciTokenError::Malformed)?;
        let signature = decode_base64url(signature).ok_or(SciTokenError::Malformed)?;
        if claims.expires().is_none() {
            return Err(SciTokenError::Malformed);
        }
        claims.is_current(now)?;

        let issuer = claims.text("iss");
        // A comma in the issuer could make the map file see another one.
        if !issuer.starts_with("https://") || issuer.contains([',', '?', '#', '@']) {
            return Err(SciTokenError::BadIssuer(issuer));
        }
        let name = format!("{issuer},{}", claims.text("sub"));
        let user = self.map.user(AuthMethod::SciToken, &name, &self.uid_domain);
        let user = user.ok_or_else(|| SciTokenError::Unmapped(name.clone()))?;
        if user.starts_with("PLUGIN:") {
            return Err(SciTokenError::NeedsPlugin(name));
        }
        let named = payload["aud"].as_array().map_or(std::slice::from_ref(&payload["aud"]), Vec::as_slice);
        let ours = Vec::from_iter(named.iter().filter_map(Json::as_str).filter(|name| self.is_our_audience(name)));
        if ours.is_empty() {
            return Err(SciTokenError::WrongAudience(payload["aud"].to_string()));
        }
        claims.set_audiences(&ours);
        claims.scopes = Some(scopes(&claims.text("scope")));
        Ok(UnverifiedSciToken { claims, user, signed, signature })
    }
}

/// Whether the issuer still lists the key that signed the token. An error if it cannot be asked.
pub(crate) async fn is_key_published(token: &TokenClaims, now: i64) -> Result<bool, IssuerError> {
    Ok(issuers::keys(&token.text("iss"), &token.key, now).await?.is_some())
}

impl UnverifiedSciToken<'_> {
    fn verify(self, keys: &[key::PublishedKey]) -> Result<PeerIdentity, SciTokenError> {
        let Self { claims, user, signed, signature } = self;
        let mut named = keys.iter().filter(|key| key.id == claims.key);
        if !named.any(|key| key.verifies(&claims.algorithm, signed.as_bytes(), &signature)) {
            return Err(SciTokenError::BadSignature(claims.key));
        }
        Ok(PeerIdentity { token: Some(claims), ..PeerIdentity::new(user, IdentityProof::Method(AuthMethod::SciToken)) })
    }
}

/// The levels that a token's scopes allow. Unlike an IDTOKEN, a SciToken without scopes may do nothing.
fn scopes(list: &str) -> AccessLevelSet {
    let has = |wanted: &str| list.split(' ').any(|scope| scope == wanted);
    let read = has("compute.read").then_some(AccessLevel::Read);
    let write =
        ["compute.create", "compute.modify", "compute.cancel"].into_iter().all(has).then_some(AccessLevel::Write);
    let named = list.split(' ').filter_map(|scope| AccessLevel::parse(scope.strip_prefix("condor:/")?));
    AccessLevelSet::of(named.chain(read).chain(write))
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
    use eyrie_config::{Config, ConfigSource};
    use openssl::hash::MessageDigest;
    use openssl::pkey::PKey;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_needs_its_mapping_audience_time_and_signature() {
        let map = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&map, "SCITOKENS ^https://issuer\\.test,(.*) \\1@vo\n").unwrap();
        let config = format!("CERTIFICATE_MAPFILE = {}\nSCITOKENS_SERVER_AUDIENCE = cm", map.path().display());
        let settings =
            SecuritySettings::read(&Config::load(&ConfigSource::text(&config), "COLLECTOR", None).unwrap()).unwrap();
        let rsa = openssl::rsa::Rsa::generate(2048).unwrap();
        let n = BASE64.encode(rsa.n().to_vec());
        let e = BASE64.encode(rsa.e().to_vec());
        let keys = [key::PublishedKey::parse(&json!({"kty": "RSA", "kid": "one", "n": n, "e": e})).unwrap()];
        let private = PKey::from_rsa(rsa).unwrap();

        let present = |name: &str, value: Json| {
            let mut header = json!({"alg": "RS256", "kid": "one"});
            let mut payload = json!({"iss": "https://issuer.test", "sub": "ann", "aud": ["x", "cm"], "exp": 2000});
            *(if header.get(name).is_some() { &mut header[name] } else { &mut payload[name] }) = value;
            let signed = [header, payload].map(|part| BASE64.encode(part.to_string())).join(".");
            let mut signer = openssl::sign::Signer::new(MessageDigest::sha256(), &private).unwrap();
            let signature = BASE64.encode(signer.sign_oneshot_to_vec(signed.as_bytes()).unwrap());
            settings.read_scitoken(&format!("{signed}.{signature}"), 1000)?.verify(&keys)
        };
        let reader = present("scope", "compute.read compute.create".into()).unwrap();
        let moved = format!("{config}.new");
        let moved =
            SecuritySettings::read(&Config::load(&ConfigSource::text(&moved), "COLLECTOR", None).unwrap()).unwrap();
        assert!(!settings.is_for_another_audience(&reader) && moved.is_for_another_audience(&reader));
        let token = reader.token.unwrap();
        assert!(reader.user == "ann@vo" && token.covers(AccessLevel::Read) && !token.covers(AccessLevel::Write));
        assert!(!present("scope", "storage.read:/".into()).unwrap().token.unwrap().covers(AccessLevel::Read));
        assert_eq!(token.job_attributes().string("AuthTokenScopes").unwrap(), "compute.read,compute.create");
        let member = present("wlcg.groups", json!(["/cms", "/cms/local"])).unwrap().token.unwrap().job_attributes();
        assert_eq!(member.string("AuthTokenGroups").unwrap(), "/cms,/cms/local");
        assert_eq!(member.string("AuthTokenSubject").unwrap(), "ann");
        for (name, value, why) in [
            ("iss", json!("https://other.test"), "no SCITOKENS line"),
            ("iss", json!("https://issuer.test,.other.test"), "plain https URL"),
            ("aud", json!("elsewhere"), "SCITOKENS_SERVER_AUDIENCE"),
            ("exp", json!(999), "expired"),
            ("exp", Json::Null, "not a JSON web token"),
            ("alg", json!("none"), "not signed"),
            ("kid", json!("two"), "not signed"),
        ] {
            let refusal = present(name, value).unwrap_err().to_string();
            assert!(refusal.contains(why), "{name}: {refusal}");
        }
    }
}
