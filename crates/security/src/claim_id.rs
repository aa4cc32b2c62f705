//! Claim ids and capabilities, whose text is `session id#[settings]secret`. Both ends derive a security session from
//! one, with no negotiation. HTCondor calls these match sessions.

use std::fmt;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_wire::{Cipher, SessionKey, Version, WireError};
use openssl::hash::{MessageDigest, hash};

use crate::crypto::session_key;
use crate::error::{PolicyMismatch, SecurityError};
use crate::level::AccessLevel;
use crate::peer::PeerIdentity;
use crate::policy::SecRequirement;
use crate::security_ad::{ciphers_in, is_yes};
use crate::session::SecuritySession;
use crate::settings::SecuritySettings;

/// A claim id that carries a security session. It has no `Display`, and `Debug` leaves out the secret.
#[derive(Clone, PartialEq)]
pub struct ClaimId {
    /// The id of the session, which is public.
    pub(crate) session: String,
    /// The session's settings, as `Name="value";` pairs.
    pub(crate) info: String,
    pub(crate) secret: String,
}

impl ClaimId {
    /// `None` unless the text carries a session's settings and a secret.
    pub fn parse(text: &str) -> Option<Self> {
        let (session, rest) = text.rsplit_once('#')?;
        let (info, secret) = rest.strip_prefix('[')?.rsplit_once(']')?;
        (!secret.is_empty()).then(|| Self { session: session.into(), info: info.into(), secret: secret.into() })
    }

    /// The claim id of a second session under the same secret, which transfers a job's files.
    pub fn for_files(&self) -> Self {
        let info = r#"Encryption="YES";Integrity="YES";"#.to_owned();
        let ciphers = self.info.split_inclusive(';').filter(|line| line.starts_with("CryptoMethods"));
        Self {
            session: format!("filetrans.{}", self.session),
            info: info + &String::from_iter(ciphers),
            ..self.clone()
        }
    }

    /// The session's id, settings and secret, as a starter takes them.
    pub fn expose(&self) -> [String; 3] {
        [self.session.clone(), format!("[{}]", self.info), self.secret.clone()]
    }

    /// Derives the security session, in which the other end counts as `identity`.
    pub(crate) fn session(
        &self,
        identity: PeerIdentity,
        level: AccessLevel,
        settings: &SecuritySettings,
    ) -> Result<SecuritySession, SecurityError> {
        let lines: Vec<_> = self.info.split(';').filter(|line| !line.is_empty()).collect();
        let (info, _) = Ad::from_lines(&lines, &[]).map_err(WireError::from)?;
        let policy =
            settings.policy(level).map_err(|why| SecurityError::Policy(PolicyMismatch::OwnPolicyUnusable(why)))?;
        let listed = ["CryptoMethodsList", "CryptoMethods"].map(|name| ciphers_in(&info, name));
        let ciphers = listed.iter().find(|ciphers| !ciphers.is_empty()).unwrap_or(&policy.ciphers);
        let derived = session_key(self.secret.as_bytes());
        let fips = settings.udp_cipher == Cipher::TripleDes;
        let key = |&cipher: &Cipher| {
            if cipher == Cipher::Aes || fips {
                Ok(SessionKey::new(cipher, &derived))
            } else {
                hash(MessageDigest::md5(), self.secret.as_bytes()).map(|legacy| SessionKey::new(cipher, &legacy))
            }
        };
        let keys = ciphers.iter().filter(|cipher| policy.ciphers.contains(cipher)).map(key);
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        if keys.is_empty() {
            return Err(PolicyMismatch::NoCipherOfClaim.into());
        }
        let is_on = |name, need| {
            if info.attribute(name).is_some() { is_yes(&info, name) } else { need > SecRequirement::Optional }
        };
        Ok(SecuritySession {
            id: self.session.clone(),
            identity: Arc::new(identity),
            version: info.string("ShortVersion").and_then(|text| Version::parse(&text)).unwrap_or_default(),
            keys,
            encrypt: is_on("Encryption", policy.encryption),
            sign: is_on("Integrity", policy.integrity),
            expires: info.int("SessionExpires").filter(|time| *time > 0).unwrap_or(i64::MAX),
            lease: 0,
            last_used: 0.into(),
            origin: None,
        })
    }
}

impl fmt::Debug for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#...", self.session)
    }
}
