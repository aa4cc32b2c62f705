//! The certificate authorities that one end trusts.

use std::path::PathBuf;

use openssl::error::ErrorStack;
use openssl::x509::X509;
use openssl::x509::store::{X509Store, X509StoreBuilder, X509StoreRef};
use tracing::warn;

use crate::key_reader::{KeyReader, OwnRightsReader, key_reader, read_public};

/// OpenSSL is built into Eyrie, so it does not know where this distribution keeps its bundle.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[derive(Clone, Default, PartialEq)]
pub(crate) struct TrustedCas {
    /// Of these CA files, the last that can be read counts, as in HTCondor.
    pub(crate) files: Vec<PathBuf>,
    pub(crate) folders: Vec<PathBuf>,
    /// Whether the operating system's CAs count too.
    pub(crate) system: bool,
}

impl TrustedCas {
    pub(crate) fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.folders)
    }

    /// Reads all the CAs now, so that no handshake waits for a disk.
    pub(crate) fn store(&self) -> Result<X509Store, ErrorStack> {
        let file = self.files.iter().rev().find_map(|path| read_public(path).ok());
        let mut trusted = file.map(certificates).unwrap_or_default();
        if let Some(path) = self.files.last()
            && trusted.is_empty()
        {
            warn!("no CA can be read from {}; certificates that depend on it are refused", path.display());
        }
        trusted.extend(read_hashed_folders(key_reader(), &self.folders));
        if self.system {
            let bundle = std::env::var_os("SSL_CERT_FILE").map(PathBuf::from);
            let bundle = bundle.or_else(|| BUNDLES.map(PathBuf::from).into_iter().find(|path| path.exists()));
            trusted.extend(
                bundle.and_then(|path| OwnRightsReader.read(&path, false).ok()).into_iter().flat_map(certificates),
            );
            let folders: Vec<_> = std::env::var_os("SSL_CERT_DIR").iter().flat_map(std::env::split_paths).collect();
            trusted.extend(read_hashed_folders(&OwnRightsReader, &folders));
        }
        let mut store = X509StoreBuilder::new()?;
        for certificate in trusted {
            store.add_cert(certificate)?;
        }
        Ok(store.build())
    }
}

/// A digest that changes when a CA comes or goes, and not with their order.
pub(crate) fn digest_of_cas(store: &X509StoreRef) -> [u8; 32] {
    let mut all = Vec::from_iter(store.all_certificates().iter().filter_map(|authority| authority.to_der().ok()));
    all.sort();
    openssl::sha::sha256(&all.concat())
}

/// Only files named as by `openssl rehash` count: a CA is switched off by removing its link.
fn read_hashed_folders(files: &dyn KeyReader, folders: &[PathBuf]) -> Vec<X509> {
    let is_hash = |name: &String| {
        name.split_once('.').is_some_and(|(hash, count)| {
            hash.len() == 8 && u32::from_str_radix(hash, 16).is_ok() && count.parse::<u8>().is_ok()
        })
    };
    let paths =
        folders.iter().flat_map(|folder| files.list(folder).into_iter().filter(is_hash).map(|name| folder.join(name)));
    paths.filter_map(|path| files.read(&path, false).ok()).flat_map(certificates).collect()
}

fn certificates(pem: Vec<u8>) -> Vec<X509> {
    X509::stack_from_pem(&pem).unwrap_or_default()
}
