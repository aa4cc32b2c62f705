//! The sessions that a master hands to the daemons that it starts, so that they trust each other without any config.

use eyrie_host::hash::SipHashSet;
use eyrie_wire::Address;

use crate::crypto::random_hex;
use crate::level::AccessLevelSet;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::{AccessLevel, ClaimId, DialTarget, Security, SecurityError};

/// Addresses change with each restart, so the list of strangers is cleared at this length.
const MAX_OUTSIDERS: usize = 10_000;

pub(crate) struct FamilySession {
    claim: ClaimId,
    /// Daemons on this host that turned out to have another master.
    outsiders: SipHashSet<Address>,
}

/// The text of a new family's claim id, which is a secret.
pub fn found_family() -> Result<String, SecurityError> {
    let info = r#"Encryption="YES";Integrity="YES";CryptoMethodsList="AES.BLOWFISH.3DES";ShortVersion="24.0.0";"#;
    Ok(format!("family:{}#[{info}]{}", random_hex::<16>()?, random_hex::<32>()?))
}

/// The secret part of the names under which a master's daemons wait for connections from the shared port.
pub fn shared_port_cookie() -> Result<String, SecurityError> {
    Ok(random_hex::<16>()?)
}

impl Security {
    /// Lets in whoever knows the claim id, and offers it to the daemons of this host.
    pub fn join_family(&self, claim: &ClaimId) -> Result<(), SecurityError> {
        use AccessLevel::{Administrator, AdvertiseMaster, AdvertiseSchedd, AdvertiseStartd, Daemon, Negotiator};
        let levels = [Administrator, Daemon, Negotiator, AdvertiseMaster, AdvertiseSchedd, AdvertiseStartd];
        self.add_inherited_session(claim, "condor@family", AccessLevelSet::of(levels))?;
        *self.family.lock() = Some(FamilySession { claim: claim.clone(), outsiders: SipHashSet::default() });
        Ok(())
    }

    /// Lets in the master that started this daemon.
    pub fn obey_parent(&self, claim: &ClaimId) -> Result<(), SecurityError> {
        self.add_inherited_session(
            claim,
            "condor@parent",
            AccessLevelSet::of([AccessLevel::Administrator, AccessLevel::Daemon]),
        )
    }

    /// The family's claim id, if the daemon may be one of the family.
    pub(crate) fn family_claim(&self, to: &DialTarget) -> Option<ClaimId> {
        let ip = (!to.is_relayed).then(|| to.socket.ip())?;
        let is_local = ip.is_loopback() || to.reply_to?.sockets().iter().any(|own| own.ip() == ip);
        let family = self.family.lock();
        family.as_ref().filter(|family| is_local && !family.outsiders.contains(to.address)).map(|f| f.claim.clone())
    }

    pub(crate) fn note_outside_family(&self, address: &Address) {
        if let Some(FamilySession { outsiders, .. }) = &mut *self.family.lock() {
            if outsiders.len() >= MAX_OUTSIDERS {
                outsiders.clear();
            }
            outsiders.insert(address.clone());
        }
    }

    fn add_inherited_session(&self, claim: &ClaimId, user: &str, granted: AccessLevelSet) -> Result<(), SecurityError> {
        let identity = PeerIdentity { granted, ..PeerIdentity::new(user, IdentityProof::Family) };
        let session = claim.session(identity, AccessLevel::Daemon, &self.settings())?;
        self.incoming.insert_claim(session)
    }
}
