//! Incoming security sessions that come from a shared secret and not from negotiation: those of claims, of
//! capabilities, of the daemon family and of the parent master.

use eyrie_classad::Secrets;
use eyrie_wire::Address;

use crate::claim_id::ClaimId;
use crate::command_table::{CommandTable, valid_commands};
use crate::crypto::random_hex;
use crate::error::SecurityError;
use crate::family::FamilySession;
use crate::level::{AccessLevel, AccessLevelSet};
use crate::peer::{IdentityProof, Peer, PeerIdentity};
use crate::security::Security;
use crate::session::SecuritySession;

/// The name of a worker that calls in a claim's session.
pub const EXECUTE_SIDE_USER: &str = "execute-side@matchsession";

const NEGOTIATOR: &str = "negotiator-side@matchsession";
/// How long the session of a withdrawn claim still lasts.
const WITHDRAWAL_GRACE_SECONDS: i64 = 20;

impl Security {
    /// Makes the private attribute with which the collector's administrators may administer this daemon for `seconds`.
    pub fn admin_capability(
        &self,
        address: &Address,
        commands: &impl CommandTable,
        seconds: i64,
    ) -> Result<Secrets, SecurityError> {
        if !self.settings().remote_administration {
            return Ok(Secrets::default());
        }
        let holder = ("collector-side@matchsession", AccessLevel::Administrator);
        let text = self.capability(&format!("admin_{address}"), holder, commands, seconds)?;
        Ok(Secrets::of("_condor_PrivRemoteAdminCapability", &text))
    }

    /// The private attribute of a submitter ad, with which the collector's negotiators may negotiate for `seconds`.
    /// [`negotiators_pool`] then gives `pool`.
    pub fn negotiator_capability(
        &self,
        address: &Address,
        pool: &str,
        commands: &impl CommandTable,
        seconds: i64,
    ) -> Result<Secrets, SecurityError> {
        let holder = (&*format!("{pool}{NEGOTIATOR}"), AccessLevel::Negotiator);
        Ok(Secrets::of("Capability", &self.capability(&address.to_string(), holder, commands, seconds)?))
    }

    /// Lets the worker that made the claim id call in its session, as [`EXECUTE_SIDE_USER`], which holds no level.
    ///
    /// False if a session of that id exists: a worker chooses the id, and must not take over another's.
    /// After an error the worker cannot call, so the claim should be given up.
    pub fn accept_claim_session(&self, claim: &ClaimId) -> Result<bool, SecurityError> {
        if self.incoming.find(&claim.session, (self.clock)()).is_some() {
            return Ok(false);
        }
        let session = claim.session(
            PeerIdentity::new(EXECUTE_SIDE_USER, IdentityProof::Match),
            AccessLevel::Daemon,
            &self.settings(),
        )?;
        self.incoming.insert_claim(session)?;
        Ok(true)
    }

    /// Undoes [`Security::expect_worker`].
    pub fn remove_claim_session(&self, claim: &ClaimId) {
        self.incoming.remove(&claim.session);
    }

    /// A new claim id for a slot. With `has_session`, whoever knows it may call as a schedd.
    pub fn issue_claim(&self, name: &str, has_session: bool) -> Result<String, SecurityError> {
        const INFO: &str = r#"Encryption="YES";Integrity="YES";CryptoMethods="AES";ShortVersion="24.0.0";"#;
        let claim = ClaimId { session: name.into(), info: INFO.into(), secret: random_hex::<32>()? };
        if !has_session {
            return Ok(format!("{name}#{}", claim.secret));
        }
        self.expect_schedd(&claim, i64::MAX)?;
        Ok(format!("{name}#[{INFO}]{}", claim.secret))
    }

    /// Ends the session of [`Security::issue_claim`] shortly, so that a call which is on its way still gets its answer.
    pub fn withdraw_claim(&self, claim: &ClaimId) {
        if self.expect_schedd(claim, (self.clock)() + WITHDRAWAL_GRACE_SECONDS).is_err() {
            self.incoming.remove(&claim.session);
        }
    }

    /// Accepts the family session from whoever knows its claim id, and offers it to the daemons of this host.
    pub fn join_family(&self, claim: &ClaimId) -> Result<(), SecurityError> {
        use AccessLevel::{Administrator, AdvertiseMaster, AdvertiseSchedd, AdvertiseStartd, Daemon, Negotiator};
        let levels = [Administrator, Daemon, Negotiator, AdvertiseMaster, AdvertiseSchedd, AdvertiseStartd];
        self.add_inherited_session(claim, "condor@family", AccessLevelSet::of(levels))?;
        *self.family.lock() = Some(FamilySession::new(claim.clone()));
        Ok(())
    }

    /// Accepts the session of the master that started this daemon.
    pub fn accept_parent_session(&self, claim: &ClaimId) -> Result<(), SecurityError> {
        self.add_inherited_session(
            claim,
            "condor@parent",
            AccessLevelSet::of([AccessLevel::Administrator, AccessLevel::Daemon]),
        )
    }

    fn add_inherited_session(&self, claim: &ClaimId, user: &str, granted: AccessLevelSet) -> Result<(), SecurityError> {
        let identity = PeerIdentity { granted, ..PeerIdentity::new(user, IdentityProof::Family) };
        let session = claim.session(identity, AccessLevel::Daemon, &self.settings())?;
        self.incoming.insert_claim(session)
    }

    /// Accepts the claim's session from the schedd that holds the claim, until `expires`.
    fn expect_schedd(&self, claim: &ClaimId, expires: i64) -> Result<(), SecurityError> {
        let granted = AccessLevelSet::of([AccessLevel::Daemon]);
        let own = Some(claim.session.as_str().into());
        let identity =
            PeerIdentity { granted, claim: own, ..PeerIdentity::new("submit-side@matchsession", IdentityProof::Match) };
        let session = SecuritySession { expires, ..claim.session(identity, AccessLevel::Daemon, &self.settings())? };
        self.incoming.insert_claim(session)?;
        Ok(())
    }

    /// Opens a session in which `user` holds `level` for `seconds`, and gives the text of its claim id.
    fn capability(
        &self,
        name: &str,
        (user, level): (&str, AccessLevel),
        commands: &impl CommandTable,
        seconds: i64,
    ) -> Result<String, SecurityError> {
        let granted = AccessLevelSet::of([level]);
        let now = (self.clock)();
        let valid = valid_commands(commands, |_, levels| levels.iter().any(|level| granted.contains(*level)));
        let claim = ClaimId {
            session: format!("{name}#{now}#{}", random_hex::<8>()?),
            info: format!(r#"Encryption="YES";Integrity="YES";ValidCommands="{valid}""#),
            secret: random_hex::<32>()?,
        };
        let identity = PeerIdentity { granted, ..PeerIdentity::new(user, IdentityProof::Match) };
        let session = SecuritySession { expires: now + seconds, ..claim.session(identity, level, &self.settings())? };
        self.incoming.insert_claim(session)?;
        Ok(format!("{}#[{}]{}", claim.session, claim.info, claim.secret))
    }
}

impl Peer {
    /// Whether the peer calls in the session of this claim, which [`Security::issue_claim`] made.
    pub fn holds(&self, claim: &ClaimId) -> bool {
        self.identity.claim.as_deref() == Some(&claim.session)
    }
}

/// The pool whose capability a negotiator came with, if it came with one.
pub fn negotiators_pool(peer: &Peer) -> Option<&str> {
    peer.user().strip_suffix(NEGOTIATOR).filter(|_| peer.identity.proof == IdentityProof::Match)
}
