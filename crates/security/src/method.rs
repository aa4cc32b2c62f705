//! Authentication: the two ends try their common methods, in the server's order, until one works.

mod claim_to_be;
mod fs;
mod password;
mod ssl;
mod tls_channel;

use std::net::SocketAddr;

pub(crate) use claim_to_be::ClaimToBeSettings;
use eyrie_wire::{Address, Stream, Version};
pub(crate) use fs::FsSettings;

use crate::peer::PeerIdentity;
use crate::policy::NegotiatedPolicy;
use crate::{LocalEndpoint, SecurityError, SecuritySettings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AuthMethod {
    Fs,
    Password,
    Token,
    Ssl,
    SciToken,
    ClaimToBe,
    Anonymous,
}

/// Who the other end is, or why this method failed while the connection is still fit for the next.
type MethodOutcome = Result<PeerIdentity, String>;

/// What the methods need to know on either side.
pub(crate) struct Authenticator<'a> {
    pub(crate) settings: &'a SecuritySettings,
    pub(crate) peer_version: Version,
    pub(crate) now: i64,
}

/// What a client knows of its server.
pub(crate) struct ServerToAuthenticate<'a> {
    pub(crate) address: &'a Address,
    pub(crate) socket: SocketAddr,
    pub(crate) is_relayed: bool,
    pub(crate) issuers: Vec<String>,
    pub(crate) keys: Vec<String>,
}

impl AuthMethod {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        match name.to_ascii_uppercase().as_str() {
            "FS" => Some(Self::Fs),
            "PASSWORD" => Some(Self::Password),
            "TOKEN" | "TOKENS" | "IDTOKEN" | "IDTOKENS" => Some(Self::Token),
            "SSL" => Some(Self::Ssl),
            "SCITOKEN" | "SCITOKENS" => Some(Self::SciToken),
            "CLAIMTOBE" => Some(Self::ClaimToBe),
            "ANONYMOUS" => Some(Self::Anonymous),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Fs => "FS",
            Self::Password => "PASSWORD",
            Self::Token => "IDTOKENS",
            Self::Ssl => "SSL",
            Self::SciToken => "SCITOKENS",
            Self::ClaimToBe => "CLAIMTOBE",
            Self::Anonymous => "ANONYMOUS",
        }
    }

    pub(crate) fn wire_name(self) -> &'static str {
        if self == Self::Token { "TOKEN" } else { self.name() }
    }

    pub(crate) fn uses_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SciToken)
    }

    fn bit(self) -> i64 {
        match self {
            Self::ClaimToBe => 2,
            Self::Fs => 4,
            Self::Anonymous => 128,
            Self::Ssl => 256,
            Self::Password => 512,
            Self::Token => 2048,
            Self::SciToken => 4096,
        }
    }
}

impl Authenticator<'_> {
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
            match chosen.is_some_and(AuthMethod::uses_tls) {
                true => stream.send_with_next(&mut choice)?,
                false => stream.send(&mut choice).await?,
            }
            let Some(method) = chosen else { return give_up(negotiated, &failures) };
            let outcome = match method {
                AuthMethod::Fs => fs::serve(self, stream, local).await?,
                AuthMethod::Password | AuthMethod::Token => password::serve(self, stream, method).await?,
                AuthMethod::Ssl | AuthMethod::SciToken => Box::pin(ssl::serve(self, stream, method)).await?,
                AuthMethod::ClaimToBe | AuthMethod::Anonymous => claim_to_be::serve(self, stream, method).await?,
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
                AuthMethod::Fs => fs::request(self, stream, server).await?,
                AuthMethod::Password | AuthMethod::Token => password::request(self, stream, method, server).await?,
                AuthMethod::Ssl => Box::pin(ssl::request(self, stream, server)).await?,
                AuthMethod::ClaimToBe | AuthMethod::Anonymous => claim_to_be::request(self, stream, method).await?,
                AuthMethod::SciToken => return Err(failed(&["Eyrie cannot present a SciToken".into()])),
            };
            match outcome {
                Ok(identity) if stream.receive().await?.int()? == 0 => return Ok(identity),
                Ok(_) => {
                    return Err(SecurityError::Policy("the server predates ECDH; upgrade it to HTCondor 10".into()));
                }
                Err(why) => failures.push(format!("{}: {why}", method.name())),
            }
        }
    }
}

fn give_up(negotiated: &NegotiatedPolicy, failures: &[String]) -> Result<PeerIdentity, SecurityError> {
    if negotiated.must_authenticate { Err(failed(failures)) } else { Ok(PeerIdentity::unauthenticated()) }
}

fn failed(failures: &[String]) -> SecurityError {
    SecurityError::Authentication(match failures {
        [] => "the two ends have no method in common; compare their SEC_*_AUTHENTICATION_METHODS".into(),
        _ => failures.join(". "),
    })
}
