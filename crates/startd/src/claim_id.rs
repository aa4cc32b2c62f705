//! Claim ids.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use eyrie_daemon::{ClaimId, Daemon};

/// A claim id. Its session lasts as long as it does. It cannot be printed.
pub(crate) struct IssuedClaimId {
    pub(crate) id: ClaimIdText,
    pub(crate) session: Option<ClaimId>,
    /// It could not be issued, so nobody can claim with it.
    pub(crate) is_void: bool,
    daemon: Option<Arc<Daemon>>,
}

/// The time that a comparison takes tells nothing of the secret.
#[derive(Clone)]
pub(crate) struct ClaimIdText {
    /// A hash of the public part, which tells most ids apart at once. It is `None` in an id that nobody can present.
    public_hash: Option<u64>,
    text: Arc<str>,
}

impl PartialEq for ClaimIdText {
    fn eq(&self, other: &Self) -> bool {
        self.public_hash == other.public_hash
            && self.text.len() == other.text.len()
            && openssl::memcmp::eq(self.text.as_bytes(), other.text.as_bytes())
    }
}

impl ClaimIdText {
    pub(crate) fn new(text: &str) -> Self {
        let (public, _secret) = text.rsplit_once('#').unwrap_or_default();
        let public_hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(public);
        Self { public_hash: Some(public_hash), text: text.into() }
    }

    pub(crate) fn expose(&self) -> &str {
        &self.text
    }

    /// Without its secret, as `PublicClaimId` has it.
    pub(crate) fn public(&self) -> String {
        format!("{}#...", self.text.rsplit_once('#').unwrap_or_default().0)
    }
}

impl IssuedClaimId {
    pub(crate) fn issue(daemon: &Arc<Daemon>, serial: u64, has_session: bool) -> Self {
        let name = format!("{}#{}#{serial}", daemon.address(), daemon.start_time());
        let issued = daemon.security().issue_claim(&name, has_session);
        match issued.inspect_err(|why| tracing::error!("a slot cannot be claimed, for want of a claim id: {why}")) {
            Ok(text) => Self {
                id: ClaimIdText::new(&text),
                session: ClaimId::parse(&text),
                is_void: false,
                daemon: Some(daemon.clone()),
            },
            Err(_) => Self {
                id: ClaimIdText { public_hash: None, text: name.into() },
                session: None,
                is_void: true,
                daemon: None,
            },
        }
    }

    #[cfg(test)]
    pub(crate) fn plain(id: ClaimIdText) -> Self {
        Self { id, session: None, is_void: false, daemon: None }
    }
}

impl Drop for IssuedClaimId {
    fn drop(&mut self) {
        if let Some((daemon, session)) = self.daemon.as_ref().zip(self.session.as_ref()) {
            daemon.security().withdraw_claim(session);
        }
    }
}
