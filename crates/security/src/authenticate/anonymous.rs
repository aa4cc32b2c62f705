//! ANONYMOUS: the server only says yes. It proves nothing about either end.

use eyrie_wire::Stream;

use crate::authenticate::context::{Authenticator, MethodOutcome};
use crate::error::SecurityError;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};

const ACCEPTED: i64 = 1;
/// The name under which the map file and the access lists know every such client.
const ANONYMOUS_USER: &str = "CONDOR_ANONYMOUS_USER";

#[derive(Debug, thiserror::Error)]
#[error("the server refused it; its log says why")]
pub(super) struct AnonymousRefused;

pub(super) async fn serve(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
) -> Result<PeerIdentity, SecurityError> {
    let settings = authenticator.settings;
    stream.send(stream.message().int(ACCEPTED)).await?;
    let mapped = settings.map.user(AuthMethod::Anonymous, ANONYMOUS_USER, &settings.uid_domain);
    Ok(PeerIdentity::new(mapped.unwrap_or_else(|| ANONYMOUS_USER.into()), IdentityProof::Method(AuthMethod::Anonymous)))
}

pub(super) async fn request(stream: &mut Stream) -> Result<MethodOutcome<AnonymousRefused>, SecurityError> {
    let is_accepted = stream.receive().await?.int()? == ACCEPTED;
    Ok(is_accepted.then(PeerIdentity::unauthenticated).ok_or(AnonymousRefused))
}
