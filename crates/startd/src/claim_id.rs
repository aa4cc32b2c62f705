//! Claim ids. Whoever presents the id that a slot advertises may claim that slot, so the ids are secrets.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use eyrie_daemon::{ClaimId, Daemon};

/// Makes the claim ids of one startd.
pub(crate) struct ClaimIdIssuer {
    /// `None` in a test of the machine alone, whose ids have no secret and no session.
    daemon: Option<Arc<Daemon>>,
    issued: u64,
}

/// A claim id that this startd has made. Its security session lasts until it is dropped.
pub(crate) struct IssuedClaimId {
    pub(crate) text: ClaimIdText,
    /// The session of `SEC_ENABLE_MATCH_PASSWORD_AUTHENTICATION`.
    pub(crate) session: Option<ClaimId>,
    daemon: Option<Arc<Daemon>>,
}

/// A claim id as it is compared. It cannot be printed, and the time that a comparison takes tells nothing of its secret.
#[derive(Clone)]
pub(crate) struct ClaimIdText {
    /// A hash of the public part, which tells most ids apart at once. It is `None` in an id that nobody can present.
    public_hash: Option<u64>,
    text: Arc<str>,
}

impl ClaimIdIssuer {
    pub(crate) fn new(daemon: Arc<Daemon>) -> Self {
        Self { daemon: Some(daemon), issued: 0 }
    }

    #[cfg(test)]
    pub(crate) fn without_daemon() -> Self {
        Self { daemon: None, issued: 0 }
    }

    /// Makes a new id, or a [void](IssuedClaimId::is_void) one if that fails.
    pub(crate) fn issue(&mut self, has_session: bool) -> IssuedClaimId {
        self.issued += 1;
        let Some(daemon) = &self.daemon else {
            return IssuedClaimId { text: ClaimIdText::new(&format!("{}#", self.issued)), session: None, daemon: None };
        };
        let name = format!("{}#{}#{}", daemon.address(), daemon.start_time(), self.issued);
        match daemon.security().issue_claim(&name, has_session) {
            Ok(text) => IssuedClaimId {
                text: ClaimIdText::new(&text),
                session: ClaimId::parse(&text),
                daemon: Some(daemon.clone()),
            },
            Err(why) => {
                tracing::error!("a slot cannot be claimed, for want of a claim id: {why}");
                IssuedClaimId::void(&name)
            }
        }
    }
}

impl IssuedClaimId {
    pub(crate) fn void(name: &str) -> Self {
        Self { text: ClaimIdText { public_hash: None, text: name.into() }, session: None, daemon: None }
    }

    /// Whether the id only stands in for one that could not be issued, so that nobody can claim with it.
    pub(crate) fn is_void(&self) -> bool {
        self.text.public_hash.is_none()
    }
}

impl Drop for IssuedClaimId {
    fn drop(&mut self) {
        if let (Some(daemon), Some(session)) = (&self.daemon, &self.session) {
            daemon.security().withdraw_claim(session);
        }
    }
}

impl ClaimIdText {
    pub(crate) fn new(text: &str) -> Self {
        let public_hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(public_part(text));
        Self { public_hash: Some(public_hash), text: text.into() }
    }

    /// The whole id, with its secret.
    pub(crate) fn expose(&self) -> &str {
        &self.text
    }

    /// The id without its secret, as `PublicClaimId` has it.
    pub(crate) fn public(&self) -> String {
        format!("{}#...", public_part(&self.text))
    }
}

impl PartialEq for ClaimIdText {
    fn eq(&self, other: &Self) -> bool {
        self.public_hash == other.public_hash
            && self.text.len() == other.text.len()
            && openssl::memcmp::eq(self.text.as_bytes(), other.text.as_bytes())
    }
}

fn public_part(claim_id: &str) -> &str {
    claim_id.rsplit_once('#').map_or("", |(public, _secret)| public)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_matches_only_with_its_whole_secret_and_a_void_one_never_does() {
        let issued = ClaimIdText::new("<host>#1#2#secret");
        assert!(issued == ClaimIdText::new("<host>#1#2#secret"));
        for guess in ["<host>#1#2#secreT", "<host>#1#2#secre", "<host>#1#2#", "<host>#1#3#secret", ""] {
            assert!(issued != ClaimIdText::new(guess), "{guess}");
        }
        assert!(IssuedClaimId::void("<host>#1#2").text != ClaimIdText::new("<host>#1#2"));
    }
}
