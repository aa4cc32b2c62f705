//! CLAIMTOBE and ANONYMOUS, which prove nothing about either end.

use eyrie_wire::Stream;
use nix::unistd::{Uid, User};

use super::{AuthMethod, Authenticator, MethodOutcome};
use crate::SecurityError;
use crate::peer::{IdentityProof, PeerIdentity};

const YES: i64 = 1;
const ANONYMOUS: &str = "CONDOR_ANONYMOUS_USER";
const MAX_NAME: usize = 256;

pub(crate) struct ClaimToBeSettings {
    /// Whom to claim to be, in place of this process's user.
    pub(crate) user: Option<String>,
    pub(crate) with_domain: bool,
}

pub(super) async fn serve(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    method: AuthMethod,
) -> Result<MethodOutcome, SecurityError> {
    let settings = authenticator.settings;
    let domain = &authenticator.settings.uid_domain;
    let identity = |name: &str, unmapped: String| {
        PeerIdentity::new(settings.map.user(method, name, domain).unwrap_or(unmapped), IdentityProof::Method(method))
    };
    if method == AuthMethod::Anonymous {
        stream.send(stream.message().int(YES)).await?;
        return Ok(Ok(identity(ANONYMOUS, ANONYMOUS.into())));
    }
    let mut claim = stream.receive().await?;
    if claim.int()? != YES {
        return Ok(Err("the client does not know its own name".into()));
    }
    let name = claim.string()?;
    let is_name = !name.is_empty() && name.len() <= MAX_NAME && !name.contains(char::is_control);
    stream.send(stream.message().int(is_name.into())).await?;
    if !is_name {
        return Ok(Err("the client's name is empty, too long or not printable".into()));
    }
    let user = match name.rsplit_once('@').filter(|_| settings.claim_to_be.with_domain) {
        Some((user, "")) => format!("{user}@{domain}"),
        Some(_) => name.clone(),
        None => format!("{name}@{domain}"),
    };
    Ok(Ok(identity(if settings.claim_to_be.with_domain { &user } else { &name }, user.clone())))
}

pub(super) async fn request(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    method: AuthMethod,
) -> Result<MethodOutcome, SecurityError> {
    let settings = authenticator.settings;
    if method == AuthMethod::ClaimToBe {
        let own = || match &settings.fs.root_is {
            Some(condor) if Uid::current().is_root() => Some(condor.clone()),
            _ => User::from_uid(Uid::current()).ok().flatten().map(|user| user.name),
        };
        let Some(user) = settings.claim_to_be.user.clone().or_else(own) else {
            stream.send(stream.message().int(0)).await?;
            return Ok(Err("this process's user has no name; set SEC_CLAIMTOBE_USER".into()));
        };
        let name = if settings.claim_to_be.with_domain { format!("{user}@{}", settings.uid_domain) } else { user };
        stream.send(stream.message().int(YES).string(&name)).await?;
    }
    let is_accepted = stream.receive().await?.int()? == YES;
    Ok(is_accepted.then(PeerIdentity::unauthenticated).ok_or("the server refused it; its log says why".into()))
}
