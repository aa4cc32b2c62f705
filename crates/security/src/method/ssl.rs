//! SSL and SCITOKENS: TLS proves who the server is; a certificate or a token sent through it, who the client is.

use std::sync::{Arc, OnceLock};

use eyrie_wire::Stream;
use openssl::ssl::{Ssl, SslContext, SslRef, SslVerifyMode};

use super::tunnel::{Failure, Tunnel};
use super::{Attempt, Method, Outcome, Server};
use crate::SecurityError;
use crate::crypto::random;
use crate::peer::{Identity, Proof};
use crate::tls::names::{holder, is_for, subject};

/// OpenSSL's ways to say that a chain leads to no trusted CA, `X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT` first.
const UNVOUCHED: [i32; 5] = [2, 18, 19, 20, 21];

pub(super) async fn serve(
    attempt: &Attempt<'_>,
    stream: &mut Stream,
    method: Method,
) -> Result<Outcome, SecurityError> {
    let settings = attempt.settings;
    outcome(async {
        let mut tunnel = Tunnel::accept(stream, open(settings.tls.server.context(attempt.now).await)).await?;
        let certified = if method == Method::Ssl { attempt.client(tunnel.ssl()).map(Some) } else { Ok(None) };
        // These bytes were once the session's key. Clients still wait for them.
        let certified = tunnel.answer(certified, &random::<256>()?).await?;
        tunnel.listen().await?;
        if let Some(identity) = certified {
            return Ok(identity);
        }
        let sent = tunnel.listen().await?;
        let token = sent.split_first_chunk().filter(|(size, token)| u32::from_be_bytes(**size) as usize == token.len());
        let token = token.and_then(|(_, token)| str::from_utf8(token).ok()).unwrap_or_default();
        tunnel.answer(settings.scitoken_holder(token, attempt.now).await, &[]).await
    })
    .await
}

pub(super) async fn request(
    attempt: &Attempt<'_>,
    stream: &mut Stream,
    server: &Server<'_>,
) -> Result<Outcome, SecurityError> {
    let unvouched = Arc::new(OnceLock::new());
    let mut ssl = open(attempt.settings.tls.client.context(attempt.now).await);
    if let Ok(ssl) = &mut ssl {
        // An unknown CA is let pass for now, so that the chain is checked up to it. Known hosts then decide.
        let top = unvouched.clone();
        ssl.set_verify_callback(SslVerifyMode::PEER, move |is_good, chain| {
            let current = || chain.current_cert().and_then(|certificate| certificate.to_der().ok());
            is_good
                || UNVOUCHED.contains(&chain.error().as_raw())
                    && current().is_some_and(|der| *top.get_or_init(|| der.clone()) == der)
        });
    }
    outcome(async {
        let mut tunnel = Tunnel::connect(stream, ssl).await?;
        tunnel.listen().await?;
        let host = server.address.param("alias").unwrap_or(server.address.host()).to_string();
        let mut verdict = attempt.server(tunnel.ssl(), &host);
        if verdict.is_ok() {
            let known = attempt.settings.tls.known_hosts.clone();
            let check = eyrie_host::spawn_blocking(move || known.check(&host, unvouched.get().map(Vec::as_slice)));
            verdict = check.await.unwrap_or_else(|error| Err(error.to_string())).and(verdict);
        }
        tunnel.answer(verdict, &[]).await
    })
    .await
}

impl Attempt<'_> {
    fn client(&self, ssl: &SslRef) -> Outcome {
        let tls = &self.settings.tls;
        let Some(chain) = ssl.peer_certificate().and(ssl.verified_chain()) else {
            return match tls.requires_certificate {
                true => Err("the client has no certificate, and AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE is set".into()),
                false => Ok(self.certified("unauthenticated", "unauthenticated@unmapped")),
            };
        };
        let name = holder(chain).map_err(|why| format!("the client is refused: {why}"))?;
        let identity = self.certified(&name, "ssl@unmapped");
        if identity.is_anonymous() {
            let problem = format!("no SSL line in CERTIFICATE_MAPFILE matches \"{name}\"");
            if tls.requires_mapping {
                return Err(problem);
            }
            tracing::info!("{problem}, so the client counts as ssl@unmapped");
        }
        Ok(identity)
    }

    fn server(&self, ssl: &SslRef, host: &str) -> Outcome {
        let certificate = ssl.peer_certificate().ok_or("the server has no certificate")?;
        let name = subject(&certificate);
        if self.settings.tls.checks_host && !is_for(&certificate, host) {
            return Err(format!(
                "the server's certificate, \"{name}\", is not for {host:?}; dial it by a name that the certificate has"
            ));
        }
        Ok(self.certified(&name, "ssl@unmapped"))
    }

    fn certified(&self, name: &str, unmapped: &str) -> Identity {
        let user = self.settings.map.user(Method::Ssl, name, &self.settings.uid_domain);
        Identity::new(user.unwrap_or_else(|| unmapped.into()), Proof::Method(Method::Ssl))
    }
}

fn open(context: Result<SslContext, String>) -> Result<Ssl, String> {
    Ssl::new(&*context?).map_err(|error| error.to_string())
}

async fn outcome(exchange: impl Future<Output = Result<Identity, Failure>>) -> Result<Outcome, SecurityError> {
    match exchange.await {
        Ok(identity) => Ok(Ok(identity)),
        Err(Failure::Refused(why)) => Ok(Err(why)),
        Err(Failure::Wire(error)) => Err(error.into()),
    }
}
