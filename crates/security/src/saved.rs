//! Saving incoming security sessions across a restart, and what each must still satisfy in order to be restored.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use eyrie_classad::{ArchiveReader, ArchiveWriter};
use eyrie_wire::{Cipher, SessionKey, Version};
use openssl::sha::Sha256;

use crate::error::SecurityError;
use crate::keyring::LoadedKeys;
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::scitoken::is_key_published;
use crate::security::Security;
use crate::session::{SecuritySession, SessionOrigin};
use crate::settings::SecuritySettings;
use crate::token_claims::TokenClaims;

/// A daemon's negotiated sessions. Those of the family and of capabilities end with their process.
#[derive(Clone, Default)]
pub struct SavedSessions(Vec<Arc<SecuritySession>>);

/// Why a saved session is not restored.
enum NotRestored {
    Expired,
    TooWeak,
    Revoked,
    UntrustedIssuer,
    OtherAudience,
    OtherCredentials,
}

impl Security {
    /// The incoming sessions that are worth keeping across a restart.
    pub fn save_sessions(&self) -> SavedSessions {
        let now = (self.clock)();
        SavedSessions(self.incoming.list(|session| session.origin.is_some() && session.is_live(now)))
    }

    /// Restores the sessions that the present settings would grant. It gives their number, and the number of the others
    /// for each reason.
    ///
    /// A session that is too weak must be dropped, and not merely denied, or its client would keep trying it.
    pub fn restore_sessions(&self, saved: SavedSessions) -> (usize, BTreeMap<&'static str, usize>) {
        let mut restored = 0;
        let mut refused = BTreeMap::new();
        if saved.0.is_empty() {
            return (restored, refused);
        }
        let settings = self.settings();
        let now = (self.clock)();
        let keys = settings.keyring.keys(now);
        if saved.0.iter().any(|session| session.identity.proof == IdentityProof::Method(AuthMethod::Ssl)) {
            settings.tls.server.read_authorities();
        }
        for session in saved.0 {
            match settings.revalidate(&session, &keys, now) {
                Ok(session) => {
                    self.incoming.remember(session.id.clone(), Arc::new(session));
                    restored += 1;
                }
                Err(why) => *refused.entry(why.reason()).or_default() += 1,
            }
        }
        (restored, refused)
    }

    /// The live incoming session with this id. If it came from a SciToken and was restored, its first use waits for the
    /// issuer's keys.
    pub(crate) async fn find_session(&self, id: &str) -> Result<Option<Arc<SecuritySession>>, SecurityError> {
        let now = (self.clock)();
        let Some(session) = self.incoming.find(id, now) else { return Ok(None) };
        let unchecked = session.origin.filter(|origin| origin.awaits_issuer);
        let Some((origin, token)) = unchecked.zip(session.identity.token.as_ref()) else { return Ok(Some(session)) };
        // An issuer that is away ends only this connection, so the client keeps its session for another try.
        if !Box::pin(is_key_published(token, now))
            .await
            .map_err(|why| SecurityError::Authentication(why.to_string()))?
        {
            self.incoming.remove(id);
            return Ok(None);
        }
        let checked = Arc::new(SecuritySession {
            id: session.id.clone(),
            identity: session.identity.clone(),
            keys: session.keys.clone(),
            last_used: now.into(),
            origin: Some(SessionOrigin { awaits_issuer: false, ..origin }),
            ..*session
        });
        self.incoming.remember(checked.id.clone(), checked.clone());
        Ok(Some(checked))
    }
}

impl SecuritySettings {
    /// Records how a new session is granted. `None` if its secret is already gone, so that it is never saved.
    pub(crate) fn origin_of(&self, session: &SecuritySession, level: AccessLevel, now: i64) -> Option<SessionOrigin> {
        Some(SessionOrigin {
            level,
            made: now,
            credentials_digest: self.credentials_digest(session, &self.keyring.keys(now))?,
            awaits_issuer: false,
        })
    }

    /// A digest of whatever identified the session's user. `None` if that secret is gone.
    fn credentials_digest(&self, session: &SecuritySession, keys: &LoadedKeys) -> Option<u64> {
        let PeerIdentity { proof, token, .. } = &*session.identity;
        let mut digest = Sha256::new();
        digest.update(session.id.as_bytes());
        match proof {
            IdentityProof::None | IdentityProof::Match | IdentityProof::Family => {}
            IdentityProof::Method(AuthMethod::Password) => digest.update(keys.password.as_ref().ok()?),
            IdentityProof::Method(AuthMethod::Token) => {
                digest.update(keys.signing.get(&token.as_ref()?.key)?.as_ref().ok()?)
            }
            // The token's holder may have no new token, so only a change to its own mapping counts.
            IdentityProof::Method(AuthMethod::SciToken) => {
                let name = token.as_ref().map(|token| format!("{},{}", token.text("iss"), token.text("sub")))?;
                digest.update(self.map.user(AuthMethod::SciToken, &name, &self.uid_domain)?.as_bytes());
            }
            IdentityProof::Method(_) => {
                digest.update(&self.map.digest);
                digest.update(self.uid_domain.as_bytes());
            }
        }
        // The certificate is not kept, so any change to the CAs counts.
        if *proof == IdentityProof::Method(AuthMethod::Ssl) {
            digest.update(&self.tls.server.authorities()?);
        }
        digest.finish().first_chunk().copied().map(u64::from_le_bytes)
    }

    /// The saved session, cut down to what the present settings allow.
    fn revalidate(&self, old: &SecuritySession, keys: &LoadedKeys, now: i64) -> Result<SecuritySession, NotRestored> {
        let origin = old.origin.ok_or(NotRestored::TooWeak)?;
        let policy = self.policy(origin.level).map_err(|_| NotRestored::TooWeak)?;
        let is_allowed = |key: &&SessionKey| policy.ciphers.contains(&key.cipher());
        let leases = [old.lease, if policy.lease == 0 { 0 } else { policy.lease.saturating_add(self.duration_slop) }];
        let session = SecuritySession {
            id: old.id.clone(),
            identity: old.identity.clone(),
            keys: old.keys.iter().filter(is_allowed).cloned().collect(),
            expires: old.expires.min(origin.made.saturating_add(policy.duration).saturating_add(self.duration_slop)),
            lease: leases.into_iter().filter(|lease| *lease != 0).min().unwrap_or(0),
            last_used: old.last_used.load(Relaxed).clamp(0, now.max(0)).into(),
            ..*old
        };
        let peer = session.peer(([0; 4], 0).into(), session.protection(session.keys.first()).as_ref());
        if !session.is_live(now) {
            Err(NotRestored::Expired)
        } else if !old.keys.iter().take(1).all(|key| is_allowed(&key))
            || origin.level != AccessLevel::Allow && self.check_policy(&peer, origin.level).is_err()
        {
            Err(NotRestored::TooWeak)
        } else if self.tokens.revokes(&session.identity, now) {
            Err(NotRestored::Revoked)
        } else if self.tokens.issuer_is_untrusted(&session.identity) {
            Err(NotRestored::UntrustedIssuer)
        } else if self.is_for_another_audience(&session.identity) {
            Err(NotRestored::OtherAudience)
        } else if self.credentials_digest(&session, keys) != Some(origin.credentials_digest) {
            Err(NotRestored::OtherCredentials)
        } else {
            Ok(session)
        }
    }
}

impl NotRestored {
    /// The words under which the log counts such sessions.
    fn reason(&self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::TooWeak => "weaker than SEC_* now requires",
            Self::Revoked => "revoked by SEC_TOKEN_REVOCATION_EXPR",
            Self::UntrustedIssuer => "from an issuer that has left TRUST_DOMAIN",
            Self::OtherAudience => "for an audience that has left SCITOKENS_SERVER_AUDIENCE",
            Self::OtherCredentials => "made with another signing key, pool password, map file or set of CAs",
        }
    }
}

impl SavedSessions {
    /// Writes the sessions, with their keys, so the archive must be kept secret.
    pub fn write<'a>(&'a self, out: &mut ArchiveWriter<'a>) {
        for (session, origin) in self.0.iter().filter_map(|session| Some((session, session.origin?))) {
            let PeerIdentity { user, proof, token, .. } = &*session.identity;
            let method = if let IdentityProof::Method(method) = proof { method.name() } else { "" };
            out.flag(true).text(&session.id).text(user).text(method).flag(token.is_some());
            if let Some(claims) = token {
                claims.write(out);
            }
            let Version(major, minor, patch) = session.version;
            out.number(major.into()).number(minor.into()).number(patch.into()).number(session.keys.len() as u64);
            for key in &session.keys {
                out.text(key.cipher().name()).bytes(key.expose());
            }
            out.flag(session.encrypt).flag(session.sign);
            out.int(session.expires).int(session.lease).int(session.last_used.load(Relaxed));
            out.text(origin.level.name()).int(origin.made).number(origin.credentials_digest);
        }
        out.flag(false);
    }

    /// Reads what [`SavedSessions::write`] wrote.
    pub fn read(input: &mut ArchiveReader) -> io::Result<Self> {
        let mut sessions = Vec::new();
        while input.flag()? {
            sessions.push(Arc::new(read_session(input)?));
        }
        Ok(Self(sessions))
    }
}

/// The hash changes when a session comes, goes or is used.
impl Hash for SavedSessions {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for session in &self.0 {
            (&session.id, session.last_used.load(Relaxed)).hash(state);
        }
    }
}

fn read_session(input: &mut ArchiveReader) -> io::Result<SecuritySession> {
    let unknown = || ArchiveReader::damaged("a session with an unknown method, cipher or level");
    let id = input.text()?.into();
    let user = input.text()?.to_owned();
    let proof = match input.text()? {
        "" => IdentityProof::None,
        method => IdentityProof::Method(AuthMethod::parse(method).ok_or_else(unknown)?),
    };
    let token = input.flag()?.then(|| TokenClaims::read(input)).transpose()?;
    let mut part = || input.number_up_to(u16::MAX.into()).map(|part| part as u16);
    let version = Version(part()?, part()?, part()?);
    let mut keys = Vec::new();
    for _ in 0..input.number_up_to(3)? {
        keys.push(SessionKey::new(Cipher::parse(input.text()?).ok_or_else(unknown)?, input.bytes()?));
    }
    Ok(SecuritySession {
        id,
        identity: Arc::new(PeerIdentity { token, ..PeerIdentity::new(user, proof) }),
        version,
        keys,
        encrypt: input.flag()?,
        sign: input.flag()?,
        expires: input.int()?,
        lease: input.int()?,
        last_used: input.int()?.into(),
        origin: Some(SessionOrigin {
            level: AccessLevel::parse(input.text()?).ok_or_else(unknown)?,
            made: input.int()?,
            credentials_digest: input.number()?,
            awaits_issuer: proof == IdentityProof::Method(AuthMethod::SciToken),
        }),
    })
}
