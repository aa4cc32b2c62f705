//! CLAIMTOBE: the client says who it is, and the server believes it. It proves nothing about either end.

use eyrie_wire::Stream;
use nix::unistd::{Uid, User};

use crate::authenticate::context::{Authenticator, MethodOutcome};
use crate::error::SecurityError;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};

const YES: i64 = 1;
const MAX_NAME: usize = 256;

/// Why CLAIMTOBE failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum ClaimToBeError {
    #[error("the client does not know its own name")]
    ClientHasNoName,
    #[error("the client's name is empty, too long or not printable")]
    BadName,
    #[error("this process's user has no name; set SEC_CLAIMTOBE_USER")]
    NoOwnName,
    #[error("the server refused it; its log says why")]
    Refused,
}

pub(super) async fn serve(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
) -> Result<MethodOutcome<ClaimToBeError>, SecurityError> {
    let settings = authenticator.settings;
    let domain = &authenticator.settings.uid_domain;
    let mut claim = stream.receive().await?;
    if claim.int()? != YES {
        return Ok(Err(ClaimToBeError::ClientHasNoName));
    }
    let name = claim.string()?;
    let is_name = !name.is_empty() && name.len() <= MAX_NAME && !name.contains(char::is_control);
    stream.send(stream.message().int(is_name.into())).await?;
    if !is_name {
        return Ok(Err(ClaimToBeError::BadName));
    }
    let user = match name.rsplit_once('@').filter(|_| settings.claim_to_be.with_domain) {
        Some((user, "")) => format!("{user}@{domain}"),
        Some(_) => name.clone(),
        None => format!("{name}@{domain}"),
    };
    let claimed = if settings.claim_to_be.with_domain { &user } else { &name };
    let mapped = settings.map.user(AuthMethod::ClaimToBe, claimed, domain);
    Ok(Ok(PeerIdentity::new(mapped.unwrap_or(user), IdentityProof::Method(AuthMethod::ClaimToBe))))
}

pub(super) async fn request(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
) -> Result<MethodOutcome<ClaimToBeError>, SecurityError> {
    let settings = authenticator.settings;
    let own = || match &settings.fs.root_is {
        Some(condor) if Uid::current().is_root() => Some(condor.clone()),
        _ => User::from_uid(Uid::current()).ok().flatten().map(|user| user.name),
    };
    let Some(user) = settings.claim_to_be.user.clone().or_else(own) else {
        stream.send(stream.message().int(0)).await?;
        return Ok(Err(ClaimToBeError::NoOwnName));
    };
    let name = if settings.claim_to_be.with_domain { format!("{user}@{}", settings.uid_domain) } else { user };
    stream.send(stream.message().int(YES).string(&name)).await?;
    let is_accepted = stream.receive().await?.int()? == YES;
    Ok(is_accepted.then(PeerIdentity::unauthenticated).ok_or(ClaimToBeError::Refused))
}
