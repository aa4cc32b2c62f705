//! Why SSL or SCITOKENS failed.

use openssl::x509::X509VerifyResult;

use crate::scitoken::SciTokenError;
use crate::tls::TlsContextError;
use crate::tls::known_hosts::KnownHostError;
use crate::tls::names::CertificateChainError;

/// A failure of which both ends know, so that the next method can follow.
#[derive(Debug, thiserror::Error)]
pub(super) enum SslMethodError {
    #[error(transparent)]
    Context(#[from] TlsContextError),
    #[error("the client lacks its certificate, key, CA or token")]
    ClientNotReady,
    #[error("the server cannot load its certificate")]
    ServerNotReady,
    #[error("the client does not trust this host's certificate, or knows the host by another name")]
    ClientQuit,
    #[error("the server refused our certificate, or wants one; its log says why")]
    ServerQuit,
    #[error("TLS failed: {0}")]
    Handshake(&'static str),
    #[error("the client's certificate is refused: {0}; check it, and the AUTH_SSL_SERVER_CA* knobs")]
    ClientUnverified(X509VerifyResult),
    #[error("the server's certificate is refused: {0}; check it, and the AUTH_SSL_CLIENT_CA* knobs")]
    ServerUnverified(X509VerifyResult),
    #[error("the client has no certificate, and AUTH_SSL_REQUIRE_CLIENT_CERTIFICATE is set")]
    NoClientCertificate,
    #[error("the client is refused: {0}")]
    ClientChain(#[from] CertificateChainError),
    #[error("no SSL line in CERTIFICATE_MAPFILE matches \"{0}\"")]
    Unmapped(String),
    #[error("the server has no certificate")]
    NoServerCertificate,
    #[error("the server's certificate, \"{subject}\", is not for {host:?}; dial it by a name that the certificate has")]
    WrongHost { subject: String, host: String },
    #[error(transparent)]
    KnownHost(#[from] KnownHostError),
    #[error(transparent)]
    SciToken(#[from] SciTokenError),
    /// The thread that was reading the known hosts did not finish.
    #[error("{0}")]
    Interrupted(String),
}
