//! Authorization: whether a peer holds an authorization level. The question is asked anew for every command, so a
//! reconfig reaches open connections too.

use std::sync::Arc;

use crate::access_list::{AccessList, ListMatch};
use crate::error::AccessDenied;
use crate::level::AccessLevel;
use crate::peer::{IdentityProof, Peer};
use crate::policy::SecRequirement;
use crate::security::Security;
use crate::settings::SecuritySettings;

/// Whether the connection must also be as strong as the level's `SEC_*` knobs demand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PolicyCheck {
    Enforce,
    /// The connection does not speak HTCondor's protocol, which is what those knobs describe.
    Skip,
}

impl Security {
    /// Succeeds if the peer holds any one of `levels`. Otherwise it gives the reason for the first of them.
    pub async fn authorize(&self, peer: &Peer, levels: &[AccessLevel]) -> Result<(), AccessDenied> {
        self.authorize_any(peer, levels, PolicyCheck::Enforce).await
    }

    /// Whether the peer's IDTOKEN has been revoked. This is for a lasting connection that carries no more commands, and
    /// so is never authorized again.
    pub fn is_revoked(&self, peer: &Peer) -> bool {
        self.settings().tokens.revokes(&peer.identity, (self.clock)())
    }

    /// The peer's host names are looked up only if an access list cannot decide without them.
    pub(crate) async fn authorize_any(
        &self,
        peer: &Peer,
        levels: &[AccessLevel],
        policy_check: PolicyCheck,
    ) -> Result<(), AccessDenied> {
        let settings = self.settings();
        let mut names = None::<Arc<[String]>>;
        let mut refusal = None;
        if settings.tokens.revokes(&peer.identity, (self.clock)()) {
            return Err(AccessDenied::Revoked { user: peer.user().into() });
        }
        for &level in levels {
            let mut answer = settings.check(peer, level, policy_check, names.as_deref());
            if matches!(answer, Err(AccessDenied::Unresolved { .. })) {
                names = Box::pin(self.hosts.names(peer.socket.ip(), (self.clock)())).await;
                answer = settings.check(peer, level, policy_check, names.as_deref());
            }
            match answer {
                Ok(()) => return Ok(()),
                Err(why) => refusal = refusal.or(Some(why)),
            }
        }
        Err(refusal.unwrap_or_else(|| AccessDenied::Misconfigured("no level grants this command".into())))
    }
}

impl SecuritySettings {
    /// Checks one level: the token's scopes, then the level's policy, and then the access lists.
    fn check(
        &self,
        peer: &Peer,
        level: AccessLevel,
        policy_check: PolicyCheck,
        names: Option<&[String]>,
    ) -> Result<(), AccessDenied> {
        let identity = &*peer.identity;
        if level == AccessLevel::Allow {
            return Ok(());
        }
        if identity.token.as_ref().is_some_and(|token| !token.covers(level)) {
            return Err(AccessDenied::Scope { user: peer.user().into(), level });
        }
        if policy_check == PolicyCheck::Enforce && level != AccessLevel::Client {
            self.check_policy(peer, level)?;
        }
        if identity.granted.contains(level) {
            return Ok(());
        }
        self.check_lists(&identity.user.to_ascii_lowercase(), peer, level, names)
    }

    /// Checks that the connection is as strong as this level's policy demands. It may have been negotiated for another
    /// level.
    pub(crate) fn check_policy(&self, peer: &Peer, level: AccessLevel) -> Result<(), AccessDenied> {
        let policy = self.policy(level)?;
        let proof = peer.identity.proof;
        let required = |need| need == SecRequirement::Required;
        let what = match proof {
            IdentityProof::None if required(policy.authentication) => "authentication",
            IdentityProof::Method(method) if !policy.methods.contains(&method) => "another authentication method",
            _ if required(policy.encryption) && !peer.encrypted => "encryption",
            _ if required(policy.integrity) && !peer.signed => "integrity",
            _ if required(policy.negotiation) && !peer.in_session => "a security session",
            _ => return Ok(()),
        };
        Err(AccessDenied::Weak { level, what })
    }

    /// `DENY_<level>` wins over `ALLOW_<level>`. A user in neither may still hold a level that implies this one.
    fn check_lists(
        &self,
        user: &str,
        peer: &Peer,
        level: AccessLevel,
        names: Option<&[String]>,
    ) -> Result<(), AccessDenied> {
        let rules = self.rules(level);
        let check = |list: &AccessList| match peer.ip() {
            Some(ip) => list.check(user, ip, names),
            None => list.check_without_host(user),
        };
        let unresolved = |knob: &String| {
            if peer.is_relayed {
                AccessDenied::Relayed { user: peer.user().into(), knob: knob.clone() }
            } else {
                AccessDenied::Unresolved { knob: knob.clone() }
            }
        };
        match check(&rules.deny) {
            ListMatch::Listed => {
                return Err(AccessDenied::Excluded { user: peer.user().into(), knob: rules.deny.knob.clone() });
            }
            ListMatch::NeedsHostNames => return Err(unresolved(&rules.deny.knob)),
            ListMatch::Unlisted => {}
        }
        let mut refusal = match check(&rules.allow) {
            ListMatch::Listed => return Ok(()),
            ListMatch::NeedsHostNames => unresolved(&rules.allow.knob),
            ListMatch::Unlisted => {
                AccessDenied::NotAllowed { user: peer.user().into(), level, knob: rules.allow.knob.clone() }
            }
        };
        for higher in AccessLevel::ALL.into_iter().filter(|higher| higher.implies() == Some(level)) {
            match self.check_lists(user, peer, higher, names) {
                Ok(()) => return Ok(()),
                Err(why @ AccessDenied::Unresolved { .. }) => refusal = why,
                Err(_) => {}
            }
        }
        Err(refusal)
    }
}
