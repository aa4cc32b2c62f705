//! Authentication: the two ends try their common methods, in the server's order, until one works.
//!
//! Each method has a file, with `serve` for the server's side and `request` for the client's.

mod anonymous;
mod claim_to_be;
pub(crate) mod context;
mod fs;
mod password;
mod ssl;
mod ssl_error;
mod tls_channel;

use eyrie_wire::Stream;

use crate::authenticate::anonymous::AnonymousRefused;
use crate::authenticate::claim_to_be::ClaimToBeError;
use crate::authenticate::context::{Authenticator, ServerToAuthenticate};
use crate::authenticate::fs::FsError;
use crate::authenticate::password::SharedKeyError;
use crate::authenticate::ssl_error::SslMethodError;
use crate::endpoint::LocalEndpoint;
use crate::error::{PolicyMismatch, SecurityError};
use crate::method::AuthMethod;
use crate::peer::PeerIdentity;
use crate::policy::NegotiatedPolicy;

/// Why one authentication method failed.
#[derive(Debug, thiserror::Error)]
enum MethodError {
    #[error(transparent)]
    Fs(#[from] FsError),
    #[error(transparent)]
    SharedKey(#[from] SharedKeyError),
    #[error(transparent)]
    Ssl(#[from] SslMethodError),
    #[error(transparent)]
    ClaimToBe(#[from] ClaimToBeError),
    #[error(transparent)]
    Anonymous(#[from] AnonymousRefused),
}

impl Authenticator<'_> {
    /// The server's side. In each round the client offers a mask of methods, and the server picks one.
    pub(crate) async fn serve(
        &self,
        stream: &mut Stream,
        negotiated: &NegotiatedPolicy,
        local: &LocalEndpoint<'_>,
    ) -> Result<PeerIdentity, SecurityError> {
        let mut left = negotiated.methods.clone();
        let mut failures = Vec::new();
        loop {
            // A client that finds our proof wrong may just hang up; the cause is in the failures so far.
            let offered = match stream.receive().await {
                Err(_) if !failures.is_empty() => return Err(failed(&failures)),
                message => message?.int()?,
            };
            let chosen = left.iter().position(|method| offered & method.bit() != 0).map(|at| left.remove(at));
            let mut choice = stream.message();
            choice.int(chosen.map_or(0, AuthMethod::bit));
            if chosen.is_some_and(AuthMethod::uses_tls) {
                stream.send_with_next(&mut choice)?;
            } else {
                stream.send(&mut choice).await?;
            }
            let Some(method) = chosen else { return give_up(negotiated, &failures) };
            let outcome = match method {
                AuthMethod::Fs => fs::serve(self, stream, local).await?.map_err(MethodError::from),
                AuthMethod::Password | AuthMethod::Token => {
                    password::serve(self, stream, method).await?.map_err(MethodError::from)
                }
                AuthMethod::Ssl | AuthMethod::SciToken => {
                    Box::pin(ssl::serve(self, stream, method)).await?.map_err(MethodError::from)
                }
                AuthMethod::Anonymous => Ok(anonymous::serve(self, stream).await?),
                AuthMethod::ClaimToBe => claim_to_be::serve(self, stream).await?.map_err(MethodError::from),
            };
            match outcome {
                Ok(identity) => {
                    // No wrapped key follows: it comes from the ECDH exchange.
                    stream.send_with_next(stream.message().int(0))?;
                    return Ok(identity);
                }
                Err(why) => failures.push(format!("{}: {why}", method.name())),
            }
        }
    }

    /// The client's side. It gives what the method proved about the server, which may be nothing.
    pub(crate) async fn request(
        &self,
        stream: &mut Stream,
        negotiated: &NegotiatedPolicy,
        server: &ServerToAuthenticate<'_>,
    ) -> Result<PeerIdentity, SecurityError> {
        let mut left = negotiated.methods.clone();
        let mut failures = Vec::new();
        loop {
            stream.send(stream.message().int(left.iter().fold(0, |bits, method| bits | method.bit()))).await?;
            let chosen = stream.receive().await?.int()?;
            let Some(method) = left.iter().position(|method| method.bit() == chosen).map(|at| left.remove(at)) else {
                return give_up(negotiated, &failures);
            };
            let outcome = match method {
                AuthMethod::Fs => fs::request(self, stream, server).await?.map_err(MethodError::from),
                AuthMethod::Password | AuthMethod::Token => {
                    password::request(self, stream, method, server).await?.map_err(MethodError::from)
                }
                AuthMethod::Ssl => Box::pin(ssl::request(self, stream, server)).await?.map_err(MethodError::from),
                AuthMethod::Anonymous => anonymous::request(stream).await?.map_err(MethodError::from),
                AuthMethod::ClaimToBe => claim_to_be::request(self, stream).await?.map_err(MethodError::from),
                AuthMethod::SciToken => return Err(failed(&["Eyrie cannot present a SciToken".into()])),
            };
            match outcome {
                Ok(identity) if stream.receive().await?.int()? == 0 => return Ok(identity),
                Ok(_) => {
                    return Err(PolicyMismatch::ServerPredatesEcdh.into());
                }
                Err(why) => failures.push(format!("{}: {why}", method.name())),
            }
        }
    }
}

/// No method is left. The connection goes on unauthenticated, unless either end requires authentication.
fn give_up(negotiated: &NegotiatedPolicy, failures: &[String]) -> Result<PeerIdentity, SecurityError> {
    if negotiated.must_authenticate { Err(failed(failures)) } else { Ok(PeerIdentity::unauthenticated()) }
}

fn failed(failures: &[String]) -> SecurityError {
    SecurityError::Authentication(match failures {
        [] => "the two ends have no method in common; compare their SEC_*_AUTHENTICATION_METHODS".into(),
        _ => failures.join(". "),
    })
}
