//! The family session, which a master hands to the daemons that it starts, so that they trust each other without any
//! config.

use eyrie_host::hash::SipHashSet;
use eyrie_wire::Address;

use crate::claim_id::ClaimId;
use crate::crypto::random_hex;
use crate::endpoint::DialTarget;
use crate::error::SecurityError;

/// Addresses change with each restart, so the set of outsiders is cleared when it has this many.
const MAX_OUTSIDERS: usize = 10_000;

/// What a client needs in order to offer the family session.
pub(crate) struct FamilySession {
    claim: ClaimId,
    /// Daemons on this host that turned out to have another master.
    outsiders: SipHashSet<Address>,
}

impl FamilySession {
    pub(crate) fn new(claim: ClaimId) -> Self {
        Self { claim, outsiders: SipHashSet::default() }
    }

    /// The family's claim id, if the dialled daemon may belong to the family.
    pub(crate) fn claim_for(&self, to: &DialTarget) -> Option<ClaimId> {
        if to.is_relayed {
            return None;
        }
        let ip = to.socket.ip();
        let is_local = ip.is_loopback() || to.reply_to?.sockets().iter().any(|own| own.ip() == ip);
        (is_local && !self.outsiders.contains(to.address)).then(|| self.claim.clone())
    }

    /// Notes that the daemon at this address did not know the family session, so that it is not offered again.
    pub(crate) fn add_outsider(&mut self, address: &Address) {
        if self.outsiders.len() >= MAX_OUTSIDERS {
            self.outsiders.clear();
        }
        self.outsiders.insert(address.clone());
    }
}

/// Makes the text of a new family session's claim id, which is a secret.
pub fn new_family_session() -> Result<String, SecurityError> {
    let info = r#"Encryption="YES";Integrity="YES";CryptoMethodsList="AES.BLOWFISH.3DES";ShortVersion="24.0.0";"#;
    Ok(format!("family:{}#[{info}]{}", random_hex::<16>()?, random_hex::<32>()?))
}

/// The secret part of the names under which a master's daemons wait for connections from the shared port.
pub fn shared_port_cookie() -> Result<String, SecurityError> {
    Ok(random_hex::<16>()?)
}
