//! Security sessions, which let a later connection skip authentication, and the cache that holds them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use eyrie_host::hash::SipHashMap;
use eyrie_wire::{Cipher, Protection, SessionKey, Version};
use parking_lot::Mutex;
use tracing::warn;

use crate::error::SecurityError;
use crate::level::AccessLevel;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, Peer, PeerIdentity};
use crate::policy::NegotiatedPolicy;

const LIMITS: SessionLimits = SessionLimits { negotiated: 2_000_000, anonymous: 200_000, claims: 2_000_000 };

/// How many sessions of each class a table holds. No class takes room from another.
#[derive(Clone, Copy)]
struct SessionLimits {
    /// The limit for named users. Each user gets at most half of the room that the others leave.
    negotiated: usize,
    /// The limit for sessions that anyone can make, under any number of names.
    anonymous: usize,
    /// The limit for the sessions of claims, capabilities and the family.
    claims: usize,
}

/// What two ends have agreed on: who the other is, the keys, and how long both last.
pub(crate) struct SecuritySession {
    pub(crate) id: String,
    pub(crate) identity: Arc<PeerIdentity>,
    pub(crate) version: Version,
    /// A key for each cipher that the session may use. The first is for TCP.
    pub(crate) keys: Vec<SessionKey>,
    pub(crate) encrypt: bool,
    pub(crate) sign: bool,
    /// The Unix time after which the session ends.
    pub(crate) expires: i64,
    /// How many seconds the session may go unused; 0 for no limit.
    pub(crate) lease: i64,
    pub(crate) last_used: AtomicI64,
    /// `None` for a session that must not outlive its daemon.
    pub(crate) origin: Option<SessionOrigin>,
}

/// How a session was granted, which is checked again when it is restored after a restart.
#[derive(Clone, Copy)]
pub(crate) struct SessionOrigin {
    pub(crate) level: AccessLevel,
    pub(crate) made: i64,
    /// A digest of the signing key, password, map file or CAs by which the session's user was known.
    pub(crate) credentials_digest: u64,
    /// The session came from a SciToken and was restored, and the issuer has not been asked since.
    pub(crate) awaits_issuer: bool,
}

impl SecuritySession {
    /// A negotiated session, which as yet has no id and lasts no time.
    pub(crate) fn negotiated(
        negotiated: &NegotiatedPolicy,
        key: Option<SessionKey>,
        udp: Cipher,
        identity: PeerIdentity,
        version: Version,
    ) -> Self {
        let for_udp = key.as_ref().filter(|key| key.cipher() == Cipher::Aes && negotiated.ciphers.contains(&udp));
        let for_udp = for_udp.map(|key| key.for_cipher(udp));
        Self {
            id: String::new(),
            identity: Arc::new(identity),
            version,
            keys: key.into_iter().chain(for_udp).collect(),
            encrypt: negotiated.encrypt,
            sign: negotiated.sign,
            expires: 0,
            lease: 0,
            last_used: AtomicI64::new(0),
            origin: None,
        }
    }

    /// Completes a negotiated session. A server adds `duration_slop`, so that the client's copy expires first.
    pub(crate) fn with_id_and_lifetime(
        self,
        id: String,
        negotiated: &NegotiatedPolicy,
        now: i64,
        duration_slop: i64,
    ) -> Self {
        let lease = if negotiated.lease == 0 { 0 } else { negotiated.lease.saturating_add(duration_slop) };
        Self {
            id,
            expires: (now + negotiated.duration).saturating_add(duration_slop),
            lease,
            last_used: now.into(),
            ..self
        }
    }

    pub(crate) fn is_live(&self, now: i64) -> bool {
        now <= self.expires && (self.lease == 0 || now - self.last_used.load(Relaxed) <= self.lease)
    }

    pub(crate) fn protection(&self, key: Option<&SessionKey>) -> Option<Protection> {
        key.map(|key| Protection { key: key.clone(), encrypt: self.encrypt, sign: self.sign })
    }

    /// The key for datagrams. UDP cannot use AES, whose packets must come in order.
    pub(crate) fn udp_key(&self, preferred: Cipher) -> Option<&SessionKey> {
        let first = self.keys.first().filter(|key| key.cipher() != Cipher::Aes);
        first.or_else(|| self.keys.iter().find(|key| key.cipher() == preferred))
    }

    /// The other end of a connection that uses this session.
    pub(crate) fn peer(&self, socket: SocketAddr, protection: Option<&Protection>) -> Peer {
        let encrypted = protection.is_some_and(Protection::encrypts);
        let signed = protection.is_some_and(Protection::signs);
        let identity = self.identity.clone();
        let version = self.version;
        Peer { socket, is_relayed: false, identity, version, in_session: true, encrypted, signed, listens_at: None }
    }

    fn class(&self) -> SessionClass<'_> {
        match self.identity.proof {
            IdentityProof::Match | IdentityProof::Family => SessionClass::Claim,
            IdentityProof::Method(AuthMethod::ClaimToBe) => SessionClass::Anonymous,
            _ if self.identity.is_anonymous() => SessionClass::Anonymous,
            _ => SessionClass::User(&self.identity.user),
        }
    }
}

/// The limit against which a session counts.
enum SessionClass<'a> {
    Claim,
    Anonymous,
    User(&'a str),
}

/// The sessions of one direction, within [`LIMITS`].
#[derive(Default)]
pub(crate) struct SessionCache(Mutex<SessionTable>);

#[derive(Default)]
struct SessionTable {
    sessions: SipHashMap<String, Arc<SecuritySession>>,
    counts: SessionCounts,
}

#[derive(Default)]
struct SessionCounts {
    claims: usize,
    anonymous: usize,
    negotiated: usize,
    by_user: SipHashMap<String, usize>,
}

impl SessionCache {
    /// Finds a live session, and renews its lease.
    pub(crate) fn find(&self, key: &str, now: i64) -> Option<Arc<SecuritySession>> {
        let session = self.0.lock().sessions.get(key).filter(|session| session.is_live(now)).cloned();
        session.inspect(|session| session.last_used.store(now, Relaxed))
    }

    /// Keeps a negotiated session if there is room. Without it, its client authenticates again next time.
    pub(crate) fn remember(&self, key: String, session: Arc<SecuritySession>) {
        let is_kept = self.0.lock().insert(key, &session, LIMITS);
        if !is_kept {
            warn!(
                "{} has too many security sessions, and must authenticate for each connection until some expire; \
                 lower SEC_DEFAULT_SESSION_DURATION",
                session.identity.user
            );
        }
    }

    /// Keeps a session that is derived from a secret. Its peer has no other way to call, so a failure is an error.
    pub(crate) fn insert_claim(&self, session: SecuritySession) -> Result<(), SecurityError> {
        let is_kept = self.0.lock().insert(session.id.clone(), &Arc::new(session), LIMITS);
        if is_kept { Ok(()) } else { Err(SecurityError::TooManyClaims(LIMITS.claims)) }
    }

    pub(crate) fn remove(&self, key: &str) {
        self.0.lock().remove(key);
    }

    pub(crate) fn retain(&self, keep: impl Fn(&SecuritySession) -> bool) {
        let SessionTable { sessions, counts } = &mut *self.0.lock();
        for (_, session) in sessions.extract_if(|_, session| !keep(session)) {
            counts.subtract(&session);
        }
    }

    pub(crate) fn list(&self, is_wanted: impl Fn(&SecuritySession) -> bool) -> Vec<Arc<SecuritySession>> {
        self.0.lock().sessions.values().filter(|session| is_wanted(session)).cloned().collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().sessions.len()
    }
}

impl SessionTable {
    /// False if the session's class has no room.
    fn insert(&mut self, key: String, session: &Arc<SecuritySession>, limits: SessionLimits) -> bool {
        self.remove(&key);
        let has_room = self.counts.has_room(session, limits);
        if has_room {
            self.counts.add(session);
            self.sessions.insert(key, session.clone());
        }
        has_room
    }

    fn remove(&mut self, key: &str) {
        if let Some(session) = self.sessions.remove(key) {
            self.counts.subtract(&session);
        }
    }
}

impl SessionCounts {
    fn has_room(&self, session: &SecuritySession, limits: SessionLimits) -> bool {
        match session.class() {
            SessionClass::Claim => self.claims < limits.claims,
            SessionClass::Anonymous => self.anonymous < limits.anonymous,
            SessionClass::User(user) => self.by_user.get(user).unwrap_or(&0) + self.negotiated < limits.negotiated,
        }
    }

    fn add(&mut self, session: &SecuritySession) {
        match session.class() {
            SessionClass::Claim => self.claims += 1,
            SessionClass::Anonymous => self.anonymous += 1,
            SessionClass::User(user) => {
                self.negotiated += 1;
                *self.by_user.entry(user.into()).or_default() += 1;
            }
        }
    }

    fn subtract(&mut self, session: &SecuritySession) {
        match session.class() {
            SessionClass::Claim => self.claims -= 1,
            SessionClass::Anonymous => self.anonymous -= 1,
            SessionClass::User(user) => {
                self.negotiated -= 1;
                match self.by_user.get_mut(user) {
                    Some(count) if *count > 1 => *count -= 1,
                    _ => drop(self.by_user.remove(user)),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers a hundred sessions of one user, and gives the number that were kept.
    fn flood(table: &mut SessionTable, user: &str, proof: IdentityProof) -> usize {
        let session = Arc::new(SecuritySession {
            id: String::new(),
            identity: Arc::new(PeerIdentity::new(user, proof)),
            version: Version::default(),
            keys: Vec::new(),
            encrypt: false,
            sign: false,
            expires: 0,
            lease: 0,
            last_used: AtomicI64::new(0),
            origin: None,
        });
        let limits = SessionLimits { negotiated: 40, anonymous: 5, claims: 30 };
        (0..100).filter(|number| table.insert(format!("{user}{number}"), &session, limits)).count()
    }

    #[test]
    fn no_user_takes_the_room_of_other_users_or_of_claims() {
        let mut table = SessionTable::default();
        let by_token = IdentityProof::Method(AuthMethod::Token);
        assert_eq!(flood(&mut table, "ann@pool", by_token), 20);
        assert_eq!(flood(&mut table, "unauthenticated@unmapped", IdentityProof::None), 5);
        assert_eq!(flood(&mut table, "bob@pool", by_token), 10);
        assert_eq!(flood(&mut table, "execute-side@matchsession", IdentityProof::Match), 30);

        let sessions = SessionCache(Mutex::new(table));
        sessions.retain(|session| session.identity.user != "ann@pool");
        assert_eq!(flood(&mut sessions.0.lock(), "cy@pool", by_token), 15);
    }
}
