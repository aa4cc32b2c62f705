//! Reading and writing the values in the ads of a security negotiation.

use eyrie_classad::Ad;
use eyrie_wire::{Cipher, Message, Version, WireError};

use crate::method::AuthMethod;

/// Reads an ad of the handshake. Its sender is not authenticated yet, so the ad is bounded, and every attribute that is
/// not a literal is dropped unevaluated.
pub(crate) fn read_security_ad(message: &mut Message) -> Result<Ad, WireError> {
    let lines = message.ad_lines()?;
    if lines.len() > 100 || lines.iter().any(|line| line.len() > 32 << 10) {
        return Err(WireError::Malformed("a security ad of over 100 attributes, or one of over 32 KiB"));
    }
    let (ad, _) = Ad::from_lines(&lines, &[])?;
    if ad.iter().all(|attribute| attribute.expr().is_none()) {
        return Ok(ad);
    }
    let mut plain = ad.edit();
    for attribute in ad.iter().filter(|attribute| attribute.expr().is_some()) {
        plain.remove(attribute.name().as_str());
    }
    Ok(plain.build())
}

pub(crate) fn is_yes(ad: &Ad, name: &str) -> bool {
    ad.string(name).is_some_and(|word| word.starts_with(['Y', 'y']))
}

/// The items of a list in a security ad.
pub(crate) fn list_items(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ', '\t']).filter(|item| !item.is_empty())
}

/// The ciphers that an attribute lists. Inside a claim id the separator is a dot.
pub(crate) fn ciphers_in(ad: &Ad, name: &str) -> Vec<Cipher> {
    list_items(&ad.string(name).unwrap_or_default().replace('.', ",")).filter_map(Cipher::parse).take(8).collect()
}

/// The methods that an attribute lists, without those that Eyrie lacks.
pub(crate) fn methods_in(ad: &Ad, name: &str) -> Vec<AuthMethod> {
    list_items(&ad.string(name).unwrap_or_default()).filter_map(AuthMethod::parse).take(16).collect()
}

pub(crate) fn version_in(ad: &Ad) -> Version {
    ad.string("RemoteVersion").and_then(|text| Version::parse(&text)).unwrap_or_default()
}

pub(crate) fn duration_in(ad: &Ad) -> i64 {
    ad.string("SessionDuration").and_then(|digits| digits.parse().ok()).unwrap_or(0).max(0)
}

pub(crate) fn method_list(methods: &[AuthMethod]) -> String {
    methods.iter().map(|method| method.wire_name()).collect::<Vec<_>>().join(",")
}

pub(crate) fn cipher_list(ciphers: &[Cipher]) -> String {
    ciphers.iter().map(|cipher| cipher.name()).collect::<Vec<_>>().join(",")
}
