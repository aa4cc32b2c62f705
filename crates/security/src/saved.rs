//! Incoming sessions that outlive their daemon, and what they must still satisfy when it starts again.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use eyrie_classad::{ArchiveReader, ArchiveWriter};
use eyrie_wire::{Cipher, SessionKey, Version};
use openssl::sha::Sha256;

use crate::keyring::Keys;
use crate::method::Method;
use crate::peer::{Identity, Proof};
use crate::scitoken::is_key_published;
use crate::session::Session;
use crate::token::Claims;
use crate::{AccessLevel, Security, SecurityError, SecuritySettings};

/// Only negotiated sessions: those of the family and of capabilities end with their process.
#[derive(Clone, Default)]
pub struct SavedSessions(Vec<Arc<Session>>);

/// How a session was granted.
#[derive(Clone, Copy)]
pub(crate) struct Grounds {
    level: AccessLevel,
    made: i64,
    /// A digest of the key, password, map file or CAs by which its user was known.
    seal: u64,
    /// It came by a SciToken and was restored, and the issuer has not been asked since.
    awaits_issuer: bool,
}

impl Security {
    pub fn save_sessions(&self) -> SavedSessions {
        let now = (self.clock)();
        SavedSessions(self.incoming.list(|session| session.grounds.is_some() && session.is_live(now)))
    }

    /// Takes those that the present settings would grant. Gives their number, and the others' for each reason.
    ///
    /// One that is too weak must go, and not merely be denied: its client would keep trying it.
    pub fn restore_sessions(&self, saved: SavedSessions) -> (usize, BTreeMap<&'static str, usize>) {
        let mut restored = 0;
        let mut refused = BTreeMap::new();
        if saved.0.is_empty() {
            return (restored, refused);
        }
        let settings = self.settings();
        let now = (self.clock)();
        let keys = settings.keyring.keys(now);
        if saved.0.iter().any(|session| session.identity.proof == Proof::Method(Method::Ssl)) {
            settings.tls.server.read_authorities();
        }
        for session in saved.0 {
            match settings.review(&session, &keys, now) {
                Ok(session) => {
                    self.incoming.remember(session.id.clone(), Arc::new(session));
                    restored += 1;
                }
                Err(why) => *refused.entry(why).or_default() += 1,
            }
        }
        (restored, refused)
    }

    /// The live session with this id. The first use of a restored one that came by a SciToken waits for the issuer's keys.
    pub(crate) async fn find_session(&self, id: &str) -> Result<Option<Arc<Session>>, SecurityError> {
        let now = (self.clock)();
        let Some(session) = self.incoming.find(id, now) else { return Ok(None) };
        let unchecked = session.grounds.filter(|grounds| grounds.awaits_issuer);
        let Some((grounds, token)) = unchecked.zip(session.identity.token.as_ref()) else { return Ok(Some(session)) };
        // An issuer that is away ends only this connection, so the client keeps its session for another try.
        if !Box::pin(is_key_published(token, now)).await.map_err(SecurityError::Authentication)? {
            self.incoming.remove(id);
            return Ok(None);
        }
        let checked = Arc::new(Session {
            id: session.id.clone(),
            identity: session.identity.clone(),
            keys: session.keys.clone(),
            last_used: now.into(),
            grounds: Some(Grounds { awaits_issuer: false, ..grounds }),
            ..*session
        });
        self.incoming.remember(checked.id.clone(), checked.clone());
        Ok(Some(checked))
    }
}

impl SecuritySettings {
    pub(crate) fn grounds(&self, session: &Session, level: AccessLevel, now: i64) -> Option<Grounds> {
        Some(Grounds { level, made: now, seal: self.seal(session, &self.keyring.keys(now))?, awaits_issuer: false })
    }

    /// `None` if the secret is gone.
    fn seal(&self, session: &Session, keys: &Keys) -> Option<u64> {
        let Identity { proof, token, .. } = &*session.identity;
        let mut digest = Sha256::new();
        digest.update(session.id.as_bytes());
        match proof {
            Proof::None | Proof::Match | Proof::Family => {}
            Proof::Method(Method::Password) => digest.update(keys.password.as_ref().ok()?),
            Proof::Method(Method::Token) => digest.update(keys.signing.get(&token.as_ref()?.key)?.as_ref().ok()?),
            // Its holder may have no new token, so only a change to its own line counts.
            Proof::Method(Method::SciToken) => {
                let name = token.as_ref().map(|token| format!("{},{}", token.text("iss"), token.text("sub")))?;
                digest.update(self.map.user(Method::SciToken, &name, &self.uid_domain)?.as_bytes());
            }
            Proof::Method(_) => {
                digest.update(&self.map.digest);
                digest.update(self.uid_domain.as_bytes());
            }
        }
        // The certificate is not kept, so any change to the CAs counts.
        if *proof == Proof::Method(Method::Ssl) {
            digest.update(&self.tls.server.authorities()?);
        }
        digest.finish().first_chunk().copied().map(u64::from_le_bytes)
    }

    fn review(&self, old: &Session, keys: &Keys, now: i64) -> Result<Session, &'static str> {
        const WEAK: &str = "weaker than SEC_* now requires";
        let grounds = old.grounds.ok_or(WEAK)?;
        let policy = self.policy(grounds.level).map_err(|_| WEAK)?;
        let is_allowed = |key: &&SessionKey| policy.ciphers.contains(&key.cipher());
        let leases = [old.lease, if policy.lease == 0 { 0 } else { policy.lease.saturating_add(self.slop) }];
        let session = Session {
            id: old.id.clone(),
            identity: old.identity.clone(),
            keys: old.keys.iter().filter(is_allowed).cloned().collect(),
            expires: old.expires.min(grounds.made.saturating_add(policy.duration).saturating_add(self.slop)),
            lease: leases.into_iter().filter(|lease| *lease != 0).min().unwrap_or(0),
            last_used: old.last_used.load(Relaxed).clamp(0, now.max(0)).into(),
            ..*old
        };
        let peer = session.peer(([0; 4], 0).into(), session.protection(session.keys.first()).as_ref());
        if !session.is_live(now) {
            Err("expired")
        } else if !old.keys.iter().take(1).all(|key| is_allowed(&key))
            || grounds.level != AccessLevel::Allow && self.suffices(&peer, grounds.level).is_err()
        {
            Err(WEAK)
        } else if self.tokens.revokes(&session.identity, now) {
            Err("revoked by SEC_TOKEN_REVOCATION_EXPR")
        } else if self.tokens.disowns(&session.identity) {
            Err("from an issuer that has left TRUST_DOMAIN")
        } else if self.is_for_another_audience(&session.identity) {
            Err("for an audience that has left SCITOKENS_SERVER_AUDIENCE")
        } else if self.seal(&session, keys) != Some(grounds.seal) {
            Err("made with another signing key, pool password, map file or set of CAs")
        } else {
            Ok(session)
        }
    }
}

impl SavedSessions {
    pub fn write<'a>(&'a self, out: &mut ArchiveWriter<'a>) {
        for (session, grounds) in self.0.iter().filter_map(|session| Some((session, session.grounds?))) {
            let Identity { user, proof, token, .. } = &*session.identity;
            let method = if let Proof::Method(method) = proof { method.name() } else { "" };
            out.flag(true).text(&session.id).text(user).text(method).flag(token.is_some());
            token.iter().for_each(|claims| claims.write(out));
            let Version(major, minor, patch) = session.version;
            out.number(major.into()).number(minor.into()).number(patch.into()).number(session.keys.len() as u64);
            session.keys.iter().for_each(|key| _ = out.text(key.cipher().name()).bytes(key.expose()));
            out.flag(session.encrypt).flag(session.sign);
            out.int(session.expires).int(session.lease).int(session.last_used.load(Relaxed));
            out.text(grounds.level.name()).int(grounds.made).number(grounds.seal);
        }
        out.flag(false);
    }

    pub fn read(input: &mut ArchiveReader) -> io::Result<Self> {
        let mut sessions = Vec::new();
        while input.flag()? {
            sessions.push(Arc::new(read_session(input)?));
        }
        Ok(Self(sessions))
    }
}

/// Changes when a session comes, goes or is used.
impl Hash for SavedSessions {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.iter().for_each(|session| (&session.id, session.last_used.load(Relaxed)).hash(state));
    }
}

fn read_session(input: &mut ArchiveReader) -> io::Result<Session> {
    let unknown = || ArchiveReader::damaged("a session with an unknown method, cipher or level");
    let id = input.text()?.into();
    let user = input.text()?.to_owned();
    let proof = match input.text()? {
        "" => Proof::None,
        method => Proof::Method(Method::parse(method).ok_or_else(unknown)?),
    };
    let token = input.flag()?.then(|| Claims::read(input)).transpose()?;
    let mut part = || input.at_most(u16::MAX.into()).map(|part| part as u16);
    let version = Version(part()?, part()?, part()?);
    let mut keys = Vec::new();
    for _ in 0..input.at_most(3)? {
        keys.push(SessionKey::new(Cipher::parse(input.text()?).ok_or_else(unknown)?, input.bytes()?));
    }
    Ok(Session {
        id,
        identity: Arc::new(Identity { token, ..Identity::new(user, proof) }),
        version,
        keys,
        encrypt: input.flag()?,
        sign: input.flag()?,
        expires: input.int()?,
        lease: input.int()?,
        last_used: input.int()?.into(),
        grounds: Some(Grounds {
            level: AccessLevel::parse(input.text()?).ok_or_else(unknown)?,
            made: input.int()?,
            seal: input.number()?,
            awaits_issuer: proof == Proof::Method(Method::SciToken),
        }),
    })
}
