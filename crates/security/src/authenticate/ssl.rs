//! SSL and SCITOKENS. TLS proves who the server is. The client proves who it is with a certificate, or with a SciToken
//! that it sends through TLS.

use std::sync::{Arc, OnceLock};

use eyrie_wire::Stream;
use openssl::ssl::{Ssl, SslContext, SslRef, SslVerifyMode};

use crate::authenticate::context::{Authenticator, MethodOutcome, ServerToAuthenticate};
use crate::authenticate::ssl_error::SslMethodError;
use crate::authenticate::tls_channel::{TlsChannel, TlsChannelError};
use crate::crypto::random;
use crate::error::SecurityError;
use crate::method::AuthMethod;
use crate::peer::{IdentityProof, PeerIdentity};
use crate::tls::TlsContextError;
use crate::tls::names::{end_entity_subject, is_for_host, subject};

/// OpenSSL's ways to say that a chain leads to no trusted CA, `X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT` first.
const UNKNOWN_CA_ERRORS: [i32; 5] = [2, 18, 19, 20, 21];

pub(super) async fn serve(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    method: AuthMethod,
) -> Result<MethodOutcome<SslMethodError>, SecurityError> {
    let settings = authenticator.settings;
    outcome(async {
        let mut channel =
            TlsChannel::accept(stream, new_connection(settings.tls.server.context(authenticator.now).await)).await?;
        let identity =
            if method == AuthMethod::Ssl { authenticator.identify_client(channel.ssl()).map(Some) } else { Ok(None) };
        // These bytes were once the session's key. Clients still wait for them.
        let identity = channel.send_turn(identity, &random::<256>()?).await?;
        channel.receive_turn().await?;
        if let Some(identity) = identity {
            return Ok(identity);
        }
        let sent = channel.receive_turn().await?;
        let token = sent.split_first_chunk().filter(|(size, token)| u32::from_be_bytes(**size) as usize == token.len());
        let token = token.and_then(|(_, token)| str::from_utf8(token).ok()).unwrap_or_default();
        let verdict = settings.verify_scitoken(token, authenticator.now).await;
        channel.send_turn(verdict.map_err(SslMethodError::from), &[]).await
    })
    .await
}

pub(super) async fn request(
    authenticator: &Authenticator<'_>,
    stream: &mut Stream,
    server: &ServerToAuthenticate<'_>,
) -> Result<MethodOutcome<SslMethodError>, SecurityError> {
    let untrusted_root = Arc::new(OnceLock::new());
    let mut ssl = new_connection(authenticator.settings.tls.client.context(authenticator.now).await);
    if let Ok(ssl) = &mut ssl {
        // An unknown CA is let pass for now, so that the chain is checked up to it. Known hosts then decide.
        let top = untrusted_root.clone();
        ssl.set_verify_callback(SslVerifyMode::PEER, move |is_good, chain| {
            let current = || chain.current_cert().and_then(|certificate| certificate.to_der().ok());
            is_good
                || UNKNOWN_CA_ERRORS.contains(&chain.error().as_raw())
                    && current().is_some_and(|der| *top.get_or_init(|| der.clone()) == der)
        });
    }
    outcome(async {
        let mut channel = TlsChannel::connect(stream, ssl).await?;
        channel.receive_turn().await?;
        let host = server.address.param("alias").unwrap_or(server.address.host()).to_string();
        let mut verdict = authenticator.identify_server(channel.ssl(), &host);
        if verdict.is_ok() {
            let known = authenticator.settings.tls.known_hosts.clone();
            let check = eyrie_host::spawn_blocking(move || known.check(&host, untrusted_root.get().map(Vec::as_slice)));
            verdict = match check.await {
                Ok(Ok(())) => verdict,
                Ok(Err(why)) => Err(why.into()),
                Err(error) => Err(SslMethodError::Interrupted(error.to_string())),
            };
        }
        channel.send_turn(verdict, &[]).await
    })
    .await
}

impl Authenticator<'_> {
    /// Maps the subject of the client's certificate, which OpenSSL has verified, to a user.
    fn identify_client(&self, ssl: &SslRef) -> MethodOutcome<SslMethodError> {
        let tls = &self.settings.tls;
        let Some(chain) = ssl.peer_certificate().and(ssl.verified_chain()) else {
            if tls.requires_certificate {
                return Err(SslMethodError::NoClientCertificate);
            }
            return Ok(self.mapped_identity("unauthenticated", "unauthenticated@unmapped"));
        };
        let name = end_entity_subject(chain)?;
        let identity = self.mapped_identity(&name, "ssl@unmapped");
        if identity.is_anonymous() {
            let problem = SslMethodError::Unmapped(name);
            if tls.requires_mapping {
                return Err(problem);
            }
            tracing::info!("{problem}, so the client counts as ssl@unmapped");
        }
        Ok(identity)
    }

    /// Checks that the server's certificate is for the host that was dialled, and maps its subject.
    fn identify_server(&self, ssl: &SslRef, host: &str) -> MethodOutcome<SslMethodError> {
        let certificate = ssl.peer_certificate().ok_or(SslMethodError::NoServerCertificate)?;
        let name = subject(&certificate);
        if self.settings.tls.checks_host && !is_for_host(&certificate, host) {
            return Err(SslMethodError::WrongHost { subject: name, host: host.into() });
        }
        Ok(self.mapped_identity(&name, "ssl@unmapped"))
    }

    /// The user that the map file gives for a subject, or else `unmapped`.
    fn mapped_identity(&self, name: &str, unmapped: &str) -> PeerIdentity {
        let user = self.settings.map.user(AuthMethod::Ssl, name, &self.settings.uid_domain);
        PeerIdentity::new(user.unwrap_or_else(|| unmapped.into()), IdentityProof::Method(AuthMethod::Ssl))
    }
}

fn new_connection(context: Result<SslContext, TlsContextError>) -> Result<Ssl, SslMethodError> {
    Ok(Ssl::new(&*context?).map_err(TlsContextError::OpenSsl)?)
}

/// Parts the failures after which another method can follow from those that end the connection.
async fn outcome(
    exchange: impl Future<Output = Result<PeerIdentity, TlsChannelError>>,
) -> Result<MethodOutcome<SslMethodError>, SecurityError> {
    match exchange.await {
        Ok(identity) => Ok(Ok(identity)),
        Err(TlsChannelError::Refused(why)) => Ok(Err(why)),
        Err(TlsChannelError::Wire(error)) => Err(error.into()),
    }
}
