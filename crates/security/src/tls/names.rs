//! The names in a certificate: its subject, and the hosts that it is for.

use std::fmt::Write;
use std::net::IpAddr;

use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::stack::StackRef;
use openssl::x509::{X509, X509Ref};

/// In DER: RFC 3820's `proxyCertInfo`, and its policy for a proxy that inherits nothing.
const PROXY: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x01\x0e";
const INDEPENDENT: &[u8] = b"\x2b\x06\x01\x05\x05\x07\x15\x02";
const EXTENSIONS_TAG: u8 = 0xa3;

/// Why a client's chain of certificates names nobody.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CertificateChainError {
    #[error("its certificate is not in DER")]
    NotDer,
    #[error("its proxy is independent, and so does not stand for its issuer")]
    IndependentProxy,
    #[error("its chain has only proxies")]
    OnlyProxies,
    #[error(transparent)]
    OpenSsl(#[from] ErrorStack),
}

/// The subject of a verified chain's first certificate that is not a proxy.
pub(crate) fn end_entity_subject(chain: &StackRef<X509>) -> Result<String, CertificateChainError> {
    for certificate in chain {
        let der = certificate.to_der()?;
        let extensions = extensions(&der).ok_or(CertificateChainError::NotDer)?;
        let Some((_, proxy)) = extensions.into_iter().find(|(id, _)| *id == PROXY) else {
            return Ok(subject(certificate));
        };
        if proxy.windows(INDEPENDENT.len()).any(|window| window == INDEPENDENT) {
            return Err(CertificateChainError::IndependentProxy);
        }
    }
    Err(CertificateChainError::OnlyProxies)
}

/// The certificate's subject as map files spell it: `/O=Pool/CN=name`.
pub(crate) fn subject(certificate: &X509Ref) -> String {
    let mut line = String::new();
    for entry in certificate.subject_name().entries() {
        let field = entry.object();
        let known = if field.nid() == Nid::UNDEF { None } else { field.nid().short_name().ok() };
        // Writing to a string cannot fail.
        let _ = write!(line, "/{}=", known.map_or_else(|| field.to_string(), String::from));
        for &byte in entry.data().as_slice() {
            // Unescaped, a value could pass for several fields.
            let _ = match byte {
                b'/' | b'+' => write!(line, "\\{}", char::from(byte)),
                b' '..=b'~' => write!(line, "{}", char::from(byte)),
                _ => write!(line, "\\x{byte:02X}"),
            };
        }
    }
    line
}

/// Whether the certificate names the host. As in HTCondor, the common name counts even when there are alternative
/// names.
pub(crate) fn is_for_host(certificate: &X509Ref, host: &str) -> bool {
    let address = host.parse().ok().map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    let is_listed = certificate.subject_alt_names().iter().flatten().any(|name| match &address {
        Some(address) => name.ipaddress() == Some(address),
        None => name.dnsname().is_some_and(|name| covers(&name.to_ascii_lowercase(), &host.to_ascii_lowercase())),
    });
    let common = certificate.subject_name().entries_by_nid(Nid::COMMONNAME).next();
    is_listed || common.is_some_and(|name| name.data().as_slice().eq_ignore_ascii_case(host.as_bytes()))
}

/// Whether a name in a certificate covers the host. A `*` may end the first label.
fn covers(pattern: &str, host: &str) -> bool {
    match (pattern.split_once("*."), host.split_once('.')) {
        (Some((start, domain)), Some((label, rest))) => domain == rest && label.starts_with(start),
        _ => pattern == host,
    }
}

/// Each extension's id and value. The `openssl` crate cannot list them.
fn extensions(certificate: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let first = |bytes| Some(elements(bytes)?.first()?.1);
    let fields = elements(first(first(certificate)?)?)?;
    let Some((_, list)) = fields.into_iter().find(|(tag, _)| *tag == EXTENSIONS_TAG) else { return Some(Vec::new()) };
    let parts = |(_, extension)| elements(extension).and_then(|parts| Some((parts.first()?.1, parts.last()?.1)));
    elements(first(list)?)?.into_iter().map(parts).collect()
}

/// The tags and contents of a run of DER values.
fn elements(mut bytes: &[u8]) -> Option<Vec<(u8, &[u8])>> {
    let mut found = Vec::new();
    while let [tag, size, rest @ ..] = bytes {
        let (length, rest) = match size {
            _ if tag & 0x1f == 0x1f => return None,
            0..=0x7f => (usize::from(*size), rest),
            0x81..=0x83 => {
                let (digits, rest) = rest.split_at_checked(usize::from(size & 0x7f))?;
                (digits.iter().fold(0, |length, digit| length << 8 | usize::from(*digit)), rest)
            }
            _ => return None,
        };
        let (contents, rest) = rest.split_at_checked(length)?;
        found.push((*tag, contents));
        bytes = rest;
    }
    bytes.is_empty().then_some(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_one_label() {
        assert!(covers("*.pool.example", "cm.pool.example") && covers("cm*.pool.example", "cm2.pool.example"));
        assert!(!covers("*.pool.example", "a.cm.pool.example") && !covers("*.pool.example", "pool.example"));
        assert!(!covers("cm*.pool.example", "ap.pool.example") && !covers("cm.*.example", "cm.pool.example"));
    }

    #[test]
    fn a_slash_in_a_value_cannot_pass_for_another_field() {
        use crate::bootstrap::{distinguished_name, new_key, unsigned_certificate};
        let made = unsigned_certificate(
            &distinguished_name(&[("O", "Pool/CN=admin"), ("CN", "é")]).unwrap(),
            &new_key().unwrap(),
            1,
        )
        .unwrap();
        assert_eq!(subject(&made.build()), r"/O=Pool\/CN=admin/CN=\xC3\xA9");
    }
}
