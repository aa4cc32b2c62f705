//! Whether a peer may use a level. Asked anew for every command.

use std::sync::Arc;

use crate::access_list::{AccessList, ListMatch};
use crate::peer::IdentityProof;
use crate::policy::SecRequirement;
use crate::{AccessDenied, AccessLevel, Peer, Security, SecuritySettings};

impl Security {
    /// Any one of `levels` will do. The refusal is that of the first.
    pub async fn authorize(&self, peer: &Peer, levels: &[AccessLevel]) -> Result<(), AccessDenied> {
        self.authorize_any(peer, levels, true).await
    }

    /// For a connection that lasts and carries no more commands.
    pub fn is_revoked(&self, peer: &Peer) -> bool {
        self.settings().tokens.revokes(&peer.identity, (self.clock)())
    }

    /// `by_policy`: the connection must also be as strong as the level's `SEC_*` demand.
    pub(crate) async fn authorize_any(
        &self,
        peer: &Peer,
        levels: &[AccessLevel],
        by_policy: bool,
    ) -> Result<(), AccessDenied> {
        let settings = self.settings();
        let mut names = None::<Arc<[String]>>;
        let mut refusal = None;
        if settings.tokens.revokes(&peer.identity, (self.clock)()) {
            return Err(AccessDenied::Revoked { user: peer.user().into() });
        }
        for &level in levels {
            let mut answer = settings.check(peer, level, by_policy, names.as_deref());
            if matches!(answer, Err(AccessDenied::Unresolved { .. })) {
                names = Box::pin(self.hosts.names(peer.socket.ip(), (self.clock)())).await;
                answer = settings.check(peer, level, by_policy, names.as_deref());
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
    fn check(
        &self,
        peer: &Peer,
        level: AccessLevel,
        by_policy: bool,
        names: Option<&[String]>,
    ) -> Result<(), AccessDenied> {
        let identity = &*peer.identity;
        if level == AccessLevel::Allow {
            return Ok(());
        }
        if identity.token.as_ref().is_some_and(|token| !token.covers(level)) {
            return Err(AccessDenied::Scope { user: peer.user().into(), level });
        }
        if by_policy && level != AccessLevel::Client {
            self.check_policy(peer, level)?;
        }
        if identity.granted.contains(level) {
            return Ok(());
        }
        self.check_lists(&identity.user.to_ascii_lowercase(), peer, level, names)
    }

    /// Whether the connection is as strong as this level's policy demands. It may have been made for another.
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
        let unresolved = |knob: &String| match peer.is_relayed {
            true => AccessDenied::Relayed { user: peer.user().into(), knob: knob.clone() },
            false => AccessDenied::Unresolved { knob: knob.clone() },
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
