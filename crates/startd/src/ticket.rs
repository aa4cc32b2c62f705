//! Claim ids.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use eyrie_daemon::{ClaimId, Daemon};

/// A claim id. Its session lasts as long as it does. It cannot be printed.
pub(crate) struct Ticket {
    pub(crate) id: Id,
    pub(crate) session: Option<ClaimId>,
    /// It could not be issued, so nobody can claim with it.
    pub(crate) is_void: bool,
    daemon: Option<Arc<Daemon>>,
}

/// The digest is compared first, so that the time which a comparison takes tells nothing of the secret.
#[derive(Clone, PartialEq)]
pub(crate) struct Id {
    digest: u64,
    text: Arc<str>,
}

impl Id {
    pub(crate) fn new(text: &str) -> Self {
        static SEED: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self { digest: SEED.hash_one(text), text: text.into() }
    }

    pub(crate) fn expose(&self) -> &str {
        &self.text
    }

    /// Without its secret, as `PublicClaimId` has it.
    pub(crate) fn public(&self) -> String {
        format!("{}#...", self.text.rsplit_once('#').unwrap_or_default().0)
    }
}

impl Ticket {
    pub(crate) fn issue(daemon: &Arc<Daemon>, has_session: bool) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let name = format!("{}#{}#{}", daemon.address(), daemon.start_time(), SERIAL.fetch_add(1, Relaxed));
        let issued = daemon.security().issue_claim(&name, has_session);
        match issued.inspect_err(|why| tracing::error!("a slot cannot be claimed, for want of a claim id: {why}")) {
            Ok(text) => Self {
                id: Id::new(&text),
                session: ClaimId::parse(&text),
                is_void: false,
                daemon: Some(daemon.clone()),
            },
            // No text has this digest but by chance.
            Err(_) => Self {
                id: Id { digest: fastrand::u64(..), text: name.into() },
                session: None,
                is_void: true,
                daemon: None,
            },
        }
    }

    #[cfg(test)]
    pub(crate) fn plain(id: Id) -> Self {
        Self { id, session: None, is_void: false, daemon: None }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some((daemon, session)) = self.daemon.as_ref().zip(self.session.as_ref()) {
            daemon.security().withdraw_claim(session);
        }
    }
}
