//! Claim ids and capabilities: `session id#[settings]secret`. Both ends derive a session from one, with no handshake.

use std::fmt;
use std::sync::Arc;

use eyrie_classad::{Ad, Secrets};
use eyrie_wire::{Address, Cipher, SessionKey, Version};
use openssl::hash::{MessageDigest, hash};

use crate::crypto::{random_hex, session_key};
use crate::level::AccessLevelSet;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::policy::{SecRequirement, ciphers_in, is_yes};
use crate::server::CommandTable;
use crate::session::SecuritySession;
use crate::{AccessLevel, Peer, Security, SecurityError, SecuritySettings};

/// The name of a worker that calls in a claim's session.
pub const WORKER: &str = "execute-side@matchsession";
const NEGOTIATOR: &str = "negotiator-side@matchsession";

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

    /// A second session under the same secret, for a job's files.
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

    /// The session, in which the other end counts as `identity`.
    pub(crate) fn session(
        &self,
        identity: PeerIdentity,
        level: AccessLevel,
        settings: &SecuritySettings,
    ) -> Result<SecuritySession, SecurityError> {
        let lines: Vec<_> = self.info.split(';').filter(|line| !line.is_empty()).collect();
        let (info, _) = Ad::from_lines(&lines, &[]).map_err(eyrie_wire::WireError::from)?;
        let policy = settings.policy(level).map_err(|why| SecurityError::Policy(why.to_string()))?;
        let listed = ["CryptoMethodsList", "CryptoMethods"].map(|name| ciphers_in(&info, name));
        let ciphers = listed.iter().find(|ciphers| !ciphers.is_empty()).unwrap_or(&policy.ciphers);
        let derived = session_key(self.secret.as_bytes());
        let fips = settings.udp_cipher == Cipher::TripleDes;
        let key = |&cipher: &Cipher| match cipher == Cipher::Aes || fips {
            true => Ok(SessionKey::new(cipher, &derived)),
            false => hash(MessageDigest::md5(), self.secret.as_bytes()).map(|legacy| SessionKey::new(cipher, &legacy)),
        };
        let keys = ciphers.iter().filter(|cipher| policy.ciphers.contains(cipher)).map(key);
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        if keys.is_empty() {
            return Err(SecurityError::Policy("SEC_*_CRYPTO_METHODS has none of the claim's ciphers".into()));
        }
        let on = |name, need| {
            if info.attribute(name).is_some() { is_yes(&info, name) } else { need > SecRequirement::Optional }
        };
        Ok(SecuritySession {
            id: self.session.clone(),
            identity: Arc::new(identity),
            version: info.string("ShortVersion").and_then(|text| Version::parse(&text)).unwrap_or_default(),
            keys,
            encrypt: on("Encryption", policy.encryption),
            sign: on("Integrity", policy.integrity),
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

impl Security {
    /// The private attribute with which the collector's administrators may administer this daemon for `seconds`.
    pub fn admin_capability(
        &self,
        address: &Address,
        commands: &impl CommandTable,
        seconds: i64,
    ) -> Result<Secrets, SecurityError> {
        if !self.settings().remote_administration {
            return Ok(Secrets::default());
        }
        let holder = ("collector-side@matchsession", AccessLevel::Administrator);
        let text = self.capability(&format!("admin_{address}"), holder, commands, seconds)?;
        Ok(Secrets::of("_condor_PrivRemoteAdminCapability", &text))
    }

    /// The private attribute of a submitter ad, with which the collector's negotiators may negotiate for `seconds`.
    /// [`negotiators_pool`] then gives `pool`.
    pub fn negotiator_capability(
        &self,
        address: &Address,
        pool: &str,
        commands: &impl CommandTable,
        seconds: i64,
    ) -> Result<Secrets, SecurityError> {
        let holder = (&*format!("{pool}{NEGOTIATOR}"), AccessLevel::Negotiator);
        Ok(Secrets::of("Capability", &self.capability(&address.to_string(), holder, commands, seconds)?))
    }

    /// Lets the worker that made the claim id call in its session, as [`WORKER`], which holds no level.
    ///
    /// False if a session of that id exists: a worker chooses the id, and must not take over another's.
    /// After an error the worker cannot call, so the claim should be given up.
    pub fn expect_worker(&self, claim: &ClaimId) -> Result<bool, SecurityError> {
        if self.incoming.find(&claim.session, (self.clock)()).is_some() {
            return Ok(false);
        }
        let session =
            claim.session(PeerIdentity::new(WORKER, IdentityProof::Match), AccessLevel::Daemon, &self.settings())?;
        self.incoming.insert_claim(session)?;
        Ok(true)
    }

    /// Undoes [`Security::expect_worker`].
    pub fn dismiss_worker(&self, claim: &ClaimId) {
        self.incoming.remove(&claim.session);
    }

    /// A new claim id for a slot. With `has_session`, whoever knows it may call as a schedd.
    pub fn issue_claim(&self, name: &str, has_session: bool) -> Result<String, SecurityError> {
        const INFO: &str = r#"Encryption="YES";Integrity="YES";CryptoMethods="AES";ShortVersion="24.0.0";"#;
        let claim = ClaimId { session: name.into(), info: INFO.into(), secret: random_hex::<32>()? };
        if !has_session {
            return Ok(format!("{name}#{}", claim.secret));
        }
        self.expect_schedd(&claim, i64::MAX)?;
        Ok(format!("{name}#[{INFO}]{}", claim.secret))
    }

    /// Ends the session of [`Security::issue_claim`] shortly, so that a call which is on its way still gets its answer.
    pub fn withdraw_claim(&self, claim: &ClaimId) {
        if self.expect_schedd(claim, (self.clock)() + 20).is_err() {
            self.incoming.remove(&claim.session);
        }
    }

    fn expect_schedd(&self, claim: &ClaimId, expires: i64) -> Result<(), SecurityError> {
        let granted = AccessLevelSet::of([AccessLevel::Daemon]);
        let own = Some(claim.session.as_str().into());
        let identity =
            PeerIdentity { granted, claim: own, ..PeerIdentity::new("submit-side@matchsession", IdentityProof::Match) };
        let session = SecuritySession { expires, ..claim.session(identity, AccessLevel::Daemon, &self.settings())? };
        self.incoming.insert_claim(session)?;
        Ok(())
    }

    fn capability(
        &self,
        name: &str,
        (user, level): (&str, AccessLevel),
        commands: &impl CommandTable,
        seconds: i64,
    ) -> Result<String, SecurityError> {
        let granted = AccessLevelSet::of([level]);
        let now = (self.clock)();
        let valid =
            crate::server::valid_commands(commands, |_, levels| levels.iter().any(|level| granted.contains(*level)));
        let claim = ClaimId {
            session: format!("{name}#{now}#{}", random_hex::<8>()?),
            info: format!(r#"Encryption="YES";Integrity="YES";ValidCommands="{valid}""#),
            secret: random_hex::<32>()?,
        };
        let identity = PeerIdentity { granted, ..PeerIdentity::new(user, IdentityProof::Match) };
        let session = SecuritySession { expires: now + seconds, ..claim.session(identity, level, &self.settings())? };
        self.incoming.insert_claim(session)?;
        Ok(format!("{}#[{}]{}", claim.session, claim.info, claim.secret))
    }
}

impl Peer {
    /// Whether it calls in the session of this claim, which [`Security::issue_claim`] made.
    pub fn holds(&self, claim: &ClaimId) -> bool {
        self.identity.claim.as_deref() == Some(&claim.session)
    }
}

/// The pool whose capability a negotiator came with, if it came with one.
pub fn negotiators_pool(peer: &Peer) -> Option<&str> {
    peer.user().strip_suffix(NEGOTIATOR).filter(|_| peer.identity.proof == IdentityProof::Match)
}

/// A secret that nobody can guess, such as a job's transfer key.
pub fn new_secret() -> Result<String, SecurityError> {
    Ok(random_hex::<24>()?)
}
