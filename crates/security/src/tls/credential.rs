//! This host's own certificate, with its chain and its private key.

use std::path::{Path, PathBuf};

use openssl::asn1::Asn1Time;
use openssl::error::ErrorStack;
use openssl::pkey::{PKey, Private};
use openssl::stack::Stack;
use openssl::x509::store::X509Store;
use openssl::x509::{X509, X509StoreContext};

use crate::key_reader::{KeyReadError, key_reader};

pub(crate) struct TlsCredential {
    pub(super) certificate: X509,
    chain: Vec<X509>,
    pub(super) key: PKey<Private>,
}

/// Why a certificate file and its key file cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum TlsCredentialError {
    #[error(transparent)]
    Read(#[from] KeyReadError),
    #[error("{}: it holds no PEM certificate", .0.display())]
    NoCertificate(PathBuf),
    #[error("{}: it holds no PEM key, or one with a passphrase", .0.display())]
    NoKey(PathBuf),
    #[error("{}: it is the key of another certificate", .0.display())]
    WrongKey(PathBuf),
    #[error("{}: it has expired", .0.display())]
    Expired(PathBuf),
}

impl TlsCredential {
    /// Reads a certificate and its key, and checks that they belong together and have not expired.
    pub(crate) fn load(certificate_file: &Path, key_file: &Path, now: i64) -> Result<Self, TlsCredentialError> {
        let mut chain =
            X509::stack_from_pem(&key_reader().read(certificate_file, false)?).unwrap_or_default().into_iter();
        let certificate = chain.next().ok_or_else(|| TlsCredentialError::NoCertificate(certificate_file.into()))?;
        // Without a passphrase, OpenSSL would ask the terminal for one.
        let key = PKey::private_key_from_pem_passphrase(&key_reader().read(key_file, false)?, b"")
            .map_err(|_| TlsCredentialError::NoKey(key_file.into()))?;
        if !certificate.public_key().is_ok_and(|public| public.public_eq(&key)) {
            return Err(TlsCredentialError::WrongKey(key_file.into()));
        }
        if Asn1Time::from_unix(now).is_ok_and(|now| certificate.not_after() < now) {
            return Err(TlsCredentialError::Expired(certificate_file.into()));
        }
        Ok(Self { certificate, chain: chain.collect(), key })
    }

    /// The file's chain, or else the one that the trusted CAs give. OpenSSL would look for that at each handshake.
    pub(super) fn into_chain(self, store: &X509Store) -> Result<Vec<X509>, ErrorStack> {
        if !self.chain.is_empty() {
            return Ok(self.chain);
        }
        X509StoreContext::new()?.init(store, &self.certificate, &*Stack::new()?, |search| {
            search.verify_cert()?;
            Ok(search.chain().into_iter().flatten().skip(1).map(ToOwned::to_owned).collect())
        })
    }
}
