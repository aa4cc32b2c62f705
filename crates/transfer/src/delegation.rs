//! Accepting an X.509 proxy, which `condor_submit -spool` does not copy: it signs a new one for a key of ours.

use eyrie_wire::WireError;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::x509::{X509, X509Req};

use crate::framing::TransferStream;

const KEY_BITS: u32 = 2048;
const MAX_CHAIN: usize = 64;

/// The proxy's file: its certificate, its key, and the certificates that vouch for it.
pub(crate) async fn accept(stream: &mut TransferStream<'_>) -> Result<Vec<u8>, WireError> {
    let (key, request) = eyrie_host::spawn_blocking(request).await.map_err(std::io::Error::other)??;
    stream.put(|message| message.blob(&request))?;
    let mut answer = stream.message().await?;
    let chain =
        certificates(answer.blob()?).ok_or(WireError::Malformed("a proxy that is not a chain of certificates"))?;
    let (proxy, issuers) = chain.split_first().ok_or(WireError::Missing("a proxy"))?;
    if !proxy.public_key()?.public_eq(&key) {
        return Err(WireError::Malformed("a proxy for another key than the one that we offered"));
    }
    let mut file = [proxy.to_pem()?, key.private_key_to_pem_pkcs8()?].concat();
    for issuer in issuers {
        file.extend(issuer.to_pem()?);
    }
    Ok(file)
}

fn request() -> Result<(PKey<Private>, Vec<u8>), ErrorStack> {
    let key = PKey::from_rsa(Rsa::generate(KEY_BITS)?)?;
    let mut request = X509Req::builder()?;
    request.set_version(0)?;
    request.set_pubkey(&key)?;
    request.sign(&key, MessageDigest::sha256())?;
    Ok((key, request.build().to_der()?))
}

/// They come as DER, one straight after another.
fn certificates(mut bytes: &[u8]) -> Option<Vec<X509>> {
    let mut chain = Vec::new();
    while !bytes.is_empty() && chain.len() < MAX_CHAIN {
        let certificate = X509::from_der(bytes).ok()?;
        bytes = bytes.get(certificate.to_der().ok()?.len()..)?;
        chain.push(certificate);
    }
    bytes.is_empty().then_some(chain)
}
