//! Sessions: what lets a later connection skip authentication.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use eyrie_wire::{Cipher, Key, Protection, Version};
use parking_lot::Mutex;

use crate::Peer;
use crate::method::Method;
use crate::peer::{Identity, Proof};
use crate::policy::Terms;
use crate::saved::Grounds;

/// Past these a new session is not remembered, and its client authenticates again next time.
const MAX_SESSIONS: usize = 2_000_000;
/// Anyone can make an anonymous session, so those must not be able to crowd out the rest.
const MAX_ANONYMOUS: usize = 200_000;

pub(crate) struct Session {
    pub(crate) id: String,
    pub(crate) identity: Arc<Identity>,
    pub(crate) version: Version,
    /// One for each cipher that the session may use; the first is for TCP.
    pub(crate) keys: Vec<Key>,
    pub(crate) encrypt: bool,
    pub(crate) sign: bool,
    pub(crate) expires: i64,
    /// How long it may go unused; 0 for no limit.
    pub(crate) lease: i64,
    pub(crate) last_used: AtomicI64,
    /// `None` for one that must not outlive its daemon.
    pub(crate) grounds: Option<Grounds>,
}

impl Session {
    /// A negotiated session, which as yet has no id and lasts no time.
    pub(crate) fn agreed(terms: &Terms, key: Option<Key>, udp: Cipher, identity: Identity, version: Version) -> Self {
        let for_udp = key.as_ref().filter(|key| key.cipher() == Cipher::Aes && terms.ciphers.contains(&udp));
        let for_udp = for_udp.map(|key| key.for_cipher(udp));
        Self {
            id: String::new(),
            identity: Arc::new(identity),
            version,
            keys: key.into_iter().chain(for_udp).collect(),
            encrypt: terms.encrypt,
            sign: terms.sign,
            expires: 0,
            lease: 0,
            last_used: AtomicI64::new(0),
            grounds: None,
        }
    }

    pub(crate) fn lasting(self, id: String, terms: &Terms, now: i64, slop: i64) -> Self {
        let lease = if terms.lease == 0 { 0 } else { terms.lease.saturating_add(slop) };
        Self { id, expires: (now + terms.duration).saturating_add(slop), lease, last_used: now.into(), ..self }
    }

    pub(crate) fn is_live(&self, now: i64) -> bool {
        now <= self.expires && (self.lease == 0 || now - self.last_used.load(Relaxed) <= self.lease)
    }

    pub(crate) fn protection(&self, key: Option<&Key>) -> Option<Protection> {
        key.map(|key| Protection { key: key.clone(), encrypt: self.encrypt, sign: self.sign })
    }

    /// UDP cannot use AES, whose packets must come in order.
    pub(crate) fn udp_key(&self, preferred: Cipher) -> Option<&Key> {
        let first = self.keys.first().filter(|key| key.cipher() != Cipher::Aes);
        first.or_else(|| self.keys.iter().find(|key| key.cipher() == preferred))
    }

    pub(crate) fn peer(&self, socket: SocketAddr, protection: Option<&Protection>) -> Peer {
        let (encrypted, signed) = protection.map_or((false, false), |p| (p.encrypts(), p.signs()));
        let (identity, version) = (self.identity.clone(), self.version);
        Peer { socket, identity, version, in_session: true, encrypted, signed, listens_at: None }
    }

    fn is_anonymous(&self) -> bool {
        self.identity.is_anonymous() || self.identity.proof == Proof::Method(Method::ClaimToBe)
    }
}

#[derive(Default)]
pub(crate) struct Sessions(Mutex<Table>);

#[derive(Default)]
struct Table {
    sessions: HashMap<String, Arc<Session>>,
    /// Exact after each `retain`, and never too low.
    anonymous: usize,
}

impl Sessions {
    /// Renews the session's lease.
    pub(crate) fn find(&self, key: &str, now: i64) -> Option<Arc<Session>> {
        let session = self.0.lock().sessions.get(key).filter(|session| session.is_live(now)).cloned();
        session.inspect(|session| session.last_used.store(now, Relaxed))
    }

    pub(crate) fn insert(&self, key: String, session: Arc<Session>) {
        let mut table = self.0.lock();
        if table.sessions.len() < MAX_SESSIONS && (!session.is_anonymous() || table.anonymous < MAX_ANONYMOUS) {
            table.anonymous += usize::from(session.is_anonymous());
            table.sessions.insert(key, session);
        }
    }

    pub(crate) fn remove(&self, key: &str) {
        self.0.lock().sessions.remove(key);
    }

    pub(crate) fn retain(&self, keep: impl Fn(&Session) -> bool) {
        let mut table = self.0.lock();
        table.sessions.retain(|_, session| keep(session));
        table.anonymous = table.sessions.values().filter(|session| session.is_anonymous()).count();
    }

    pub(crate) fn list(&self, is_wanted: impl Fn(&Session) -> bool) -> Vec<Arc<Session>> {
        self.0.lock().sessions.values().filter(|session| is_wanted(session)).cloned().collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.0.lock().sessions.len()
    }
}
