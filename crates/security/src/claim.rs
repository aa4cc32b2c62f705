//! Claim ids and capabilities: `session id#[settings]secret`. Both ends derive a session from one, with no handshake.

use std::fmt;
use std::sync::Arc;

use eyrie_classad::{Ad, Secrets};
use eyrie_wire::{Address, Cipher, Key, Version};
use openssl::hash::{MessageDigest, hash};

use crate::crypto::{random_hex, session_key};
use crate::level::Levels;
use crate::peer::{Identity, Proof};
use crate::policy::{Need, ciphers_in, is_yes};
use crate::server::Commands;
use crate::session::Session;
use crate::{Level, Security, SecurityError, Settings};

/// It cannot be printed.
#[derive(Clone, PartialEq)]
pub struct ClaimId {
    session: String,
    info: String,
    secret: String,
}

impl ClaimId {
    /// `None` unless it carries a session.
    pub fn parse(text: &str) -> Option<Self> {
        let (session, rest) = text.rsplit_once('#')?;
        let (info, secret) = rest.strip_prefix('[')?.rsplit_once(']')?;
        (!secret.is_empty()).then(|| Self { session: session.into(), info: info.into(), secret: secret.into() })
    }

    /// The session, in which the other end counts as `identity`.
    pub(crate) fn session(
        &self,
        identity: Identity,
        level: Level,
        settings: &Settings,
    ) -> Result<Session, SecurityError> {
        let lines: Vec<_> = self.info.split(';').filter(|line| !line.is_empty()).collect();
        let (info, _) = Ad::from_lines(&lines, &[]).map_err(eyrie_wire::WireError::from)?;
        let policy = settings.policy(level).map_err(|why| SecurityError::Policy(why.to_string()))?;
        let listed = ["CryptoMethodsList", "CryptoMethods"].map(|name| ciphers_in(&info, name));
        let ciphers = listed.iter().find(|ciphers| !ciphers.is_empty()).unwrap_or(&policy.ciphers);
        let (derived, legacy) =
            (session_key(self.secret.as_bytes()), hash(MessageDigest::md5(), self.secret.as_bytes())?);
        let fips = settings.udp_cipher == Cipher::TripleDes;
        let key = |&cipher: &Cipher| Key::new(cipher, if cipher == Cipher::Aes || fips { &derived } else { &legacy });
        let keys: Vec<_> = ciphers.iter().filter(|cipher| policy.ciphers.contains(cipher)).map(key).collect();
        if keys.is_empty() {
            return Err(SecurityError::Policy("SEC_*_CRYPTO_METHODS has none of the claim's ciphers".into()));
        }
        let on = |name, need| if info.attribute(name).is_some() { is_yes(&info, name) } else { need > Need::Optional };
        Ok(Session {
            id: self.session.clone(),
            identity: Arc::new(identity),
            version: info.string("ShortVersion").and_then(|text| Version::parse(&text)).unwrap_or_default(),
            keys,
            encrypt: on("Encryption", policy.encryption),
            sign: on("Integrity", policy.integrity),
            expires: info.int("SessionExpires").filter(|time| *time > 0).unwrap_or(i64::MAX),
            lease: 0,
            last_used: 0.into(),
            grounds: None,
        })
    }
}

impl fmt::Debug for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#...", self.session)
    }
}

impl Security {
    /// The private attribute with which the collector's administrators may administer this daemon for `seconds`.
    pub fn admin_capability(
        &self,
        address: &Address,
        commands: &impl Commands,
        seconds: i64,
    ) -> Result<Secrets, SecurityError> {
        let settings = self.settings();
        if !settings.remote_administration {
            return Ok(Secrets::default());
        }
        let (granted, now) = (Levels::of([Level::Administrator]), (self.clock)());
        let valid =
            crate::server::valid_commands(commands, |levels| levels.iter().any(|level| granted.contains(*level)));
        let claim = ClaimId {
            session: format!("admin_{address}#{now}#{}", random_hex::<8>()?),
            info: format!(r#"Encryption="YES";Integrity="YES";ValidCommands="{valid}""#),
            secret: random_hex::<32>()?,
        };
        let identity = Identity { granted, ..Identity::new("collector-side@matchsession", Proof::Match) };
        let session = Session { expires: now + seconds, ..claim.session(identity, Level::Administrator, &settings)? };
        self.incoming.insert(claim.session.clone(), Arc::new(session));
        let text = format!("{}#[{}]{}", claim.session, claim.info, claim.secret);
        Ok(Secrets::of("_condor_PrivRemoteAdminCapability", &text))
    }
}
