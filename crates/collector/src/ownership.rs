//! Who may replace or remove an ad. It belongs to the identity that sent it, so that one worker cannot take another's
//! jobs or remove it from the pool.

use eyrie_classad::Ad;
use eyrie_daemon::AccessLevel;
use eyrie_security::Peer;
use eyrie_store::{AdKind, AdRecord};

use crate::Collector;

/// Whoever holds one of these speaks for others, as a forwarding collector or an administrator does.
const TRUSTED_LEVELS: &[AccessLevel] = &[AccessLevel::Daemon, AccessLevel::Administrator, AccessLevel::Negotiator];

/// Which ads a sender may replace or invalidate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SenderAuthority {
    OwnAds,
    AllAds,
}

impl Collector {
    pub(crate) async fn authority_of(&self, peer: &Peer) -> SenderAuthority {
        match self.daemon.security().authorize(peer, TRUSTED_LEVELS).await {
            Ok(()) => SenderAuthority::AllAds,
            Err(_) => SenderAuthority::OwnAds,
        }
    }
}

impl SenderAuthority {
    /// The identity whose ad this is, if that keeps `user` from removing it. An ad that came without authentication is
    /// nobody's.
    pub(crate) fn barred_by(self, record: &AdRecord, user: &str) -> Option<String> {
        if self == Self::AllAds {
            return None;
        }
        let owner = record.ad.string("AuthenticatedIdentity")?;
        (owner != user && record.ad.attribute("AuthenticationMethod").is_some()).then(|| owner.into())
    }

    /// As [`SenderAuthority::barred_by`], for an update. A machine that has been away may come back under any identity.
    pub(crate) fn update_barred_by(self, record: &AdRecord, user: &str, now: i64) -> Option<String> {
        let owner = self.barred_by(record, user)?;
        (record.expires >= now && !crate::offline::is_away(record)).then_some(owner)
    }

    /// Whether the sender may give an ad of this kind its `MyType`.
    ///
    /// Readers of a query for any type tell ads apart by `MyType`, so a slot must not pass for a submitter. They
    /// evaluate it, so it must be a plain string: an expression could give them another type than it gives here.
    pub(crate) fn allows_type(self, kind: &AdKind, ad: &Ad) -> bool {
        if self == Self::AllAds {
            return true;
        }
        let Some(my_type) = ad.attribute("MyType") else { return true };
        let unquoted = my_type.text().trim().strip_prefix('"').and_then(|text| text.strip_suffix('"'));
        let Some(my_type) = unquoted.filter(|text| !text.contains(['"', '\\'])) else { return false };
        // Nearly every update is a slot's, and needs no lookup.
        if *kind == AdKind::Slot && my_type == "Machine" {
            return true;
        }
        let named = AdKind::named(my_type);
        named == *kind || matches!(named, AdKind::Generic(_))
    }
}

/// A user may advertise their own submitter, but not with a token that was issued for something else.
pub(crate) fn may_send_own_submitter(peer: &Peer) -> bool {
    let is_named = peer.method().is_some() && !peer.user().ends_with("@unmapped");
    is_named && (peer.has_scope(AccessLevel::AdvertiseSchedd) || peer.has_scope(AccessLevel::Write))
}

#[cfg(test)]
mod tests {
    use eyrie_classad::Secrets;
    use eyrie_store::CollectorOrigin;

    use super::*;

    fn record(lines: &[&str]) -> AdRecord {
        let ad = Ad::from_lines(lines, &[]).unwrap().0;
        AdRecord {
            key: "a".into(),
            ad,
            secrets: Secrets::default(),
            private: None,
            expires: 100,
            origin: CollectorOrigin::default(),
        }
    }

    #[test]
    fn an_ad_is_its_senders_until_it_expires_or_its_machine_is_away() {
        let by_ann = [r#"AuthenticatedIdentity = "ann@pool""#, r#"AuthenticationMethod = "IDTOKENS""#];
        let live = record(&by_ann);
        assert_eq!(SenderAuthority::OwnAds.update_barred_by(&live, "bob@pool", 100).as_deref(), Some("ann@pool"));
        assert_eq!(SenderAuthority::OwnAds.update_barred_by(&live, "ann@pool", 100), None);
        assert_eq!(SenderAuthority::AllAds.update_barred_by(&live, "bob@pool", 100), None);
        assert_eq!(SenderAuthority::OwnAds.update_barred_by(&live, "bob@pool", 101), None);

        let absent = record(&[by_ann[0], by_ann[1], "Absent = true"]);
        assert_eq!(SenderAuthority::OwnAds.update_barred_by(&absent, "bob@pool", 100), None);
        assert!(SenderAuthority::OwnAds.barred_by(&absent, "bob@pool").is_some());

        let anonymous = record(&[r#"AuthenticatedIdentity = "unauthenticated@unmapped""#]);
        assert_eq!(SenderAuthority::OwnAds.barred_by(&anonymous, "bob@pool"), None);
    }

    #[test]
    fn an_ad_may_have_an_invented_type_but_not_that_of_another_daemon() {
        for (kind, line, is_allowed) in [
            (AdKind::Master, r#"MyType = "glidefactory""#, true),
            (AdKind::Slot, r#"MyType = "Slot""#, true),
            (AdKind::Slot, r#"Name = "untyped""#, true),
            (AdKind::Slot, r#"MyType = "submitter""#, false),
            (AdKind::Master, r#"MyType = "Machine""#, false),
            (AdKind::Slot, r#"MyType = time() > 4000000000 ? "Submitter" : "Machine""#, false),
            (AdKind::Slot, r#"MyType = "" != Later ? "Submitter" : "Machine""#, false),
        ] {
            let ad = record(&[line]).ad;
            assert_eq!(SenderAuthority::OwnAds.allows_type(&kind, &ad), is_allowed, "{line}");
            assert!(SenderAuthority::AllAds.allows_type(&kind, &ad));
        }
    }
}
