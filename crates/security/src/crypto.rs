//! Key agreement, key derivation, HMACs and random secrets.

use base64::prelude::{BASE64_STANDARD, Engine};
use openssl::bn::{BigNum, BigNumContext};
use openssl::ec::{EcGroup, EcKey, EcPoint, PointConversionForm};
use openssl::error::ErrorStack;
use openssl::nid::Nid;
use openssl::pkey::Private;

use crate::error::{PolicyMismatch, SecurityError};

/// A function that hashes its first argument and then the pieces of its second.
macro_rules! digest {
    ($hasher:ident) => {
        |first, rest| {
            let mut hasher = openssl::sha::$hasher::new();
            hasher.update(first);
            for piece in rest {
                hasher.update(piece);
            }
            hasher.finish()
        }
    };
}

/// Our half of a P-256 key agreement.
pub(crate) struct KeyExchange(EcKey<Private>);

impl KeyExchange {
    pub(crate) fn new() -> Result<Self, ErrorStack> {
        static CURVE: std::sync::LazyLock<Result<EcGroup, ErrorStack>> =
            std::sync::LazyLock::new(|| EcGroup::from_curve_name(Nid::X9_62_PRIME256V1));
        EcKey::generate(CURVE.as_ref().map_err(ErrorStack::clone)?).map(Self)
    }

    /// Our public key, as the value of `ECDHPublicKey`.
    pub(crate) fn public(&self) -> Result<String, ErrorStack> {
        let mut scratch = BigNumContext::new()?;
        let point = self.0.public_key().to_bytes(self.0.group(), PointConversionForm::UNCOMPRESSED, &mut scratch)?;
        Ok(BASE64_STANDARD.encode(point))
    }

    /// Derives the session's key from the peer's `ECDHPublicKey`.
    pub(crate) fn finish(&self, theirs: &str) -> Result<[u8; 32], SecurityError> {
        let curve = self.0.group();
        let mut scratch = BigNumContext::new()?;
        let bytes = BASE64_STANDARD.decode(theirs.trim()).ok().filter(|bytes| bytes.len() == 65);
        // Decoding checks that the point is on the curve, which for P-256 is all there is to check.
        let point = bytes.and_then(|bytes| EcPoint::from_bytes(curve, &bytes, &mut scratch).ok());
        let point = point.ok_or(PolicyMismatch::BadEcdhKey)?;
        let mut shared = EcPoint::new(curve)?;
        let mut x = BigNum::new()?;
        let mut y = BigNum::new()?;
        shared.mul2(curve, &point, self.0.private_key(), &mut scratch)?;
        shared.affine_coordinates(curve, &mut x, &mut y, &mut scratch)?;
        Ok(session_key(&x.to_vec_padded(32)?))
    }
}

/// Derives a session's key from a shared secret, with HTCondor's salt and label.
pub(crate) fn session_key(secret: &[u8]) -> [u8; 32] {
    hkdf(secret, b"htcondor", b"keygen")
}

/// RFC 5869 with SHA-256, for one block of output.
pub(crate) fn hkdf(secret: &[u8], salt: &[u8], info: &[u8]) -> [u8; 32] {
    hmac_sha256(&hmac_sha256(salt, &[secret]), &[info, &[1]])
}

pub(crate) fn hmac_sha1(key: &[u8], pieces: &[&[u8]]) -> [u8; 20] {
    hmac(digest!(Sha1), 64, key, pieces)
}

pub(crate) fn hmac_sha256(key: &[u8], pieces: &[&[u8]]) -> [u8; 32] {
    hmac(digest!(Sha256), 64, key, pieces)
}

pub(crate) fn hmac_sha384(key: &[u8], pieces: &[&[u8]]) -> [u8; 48] {
    hmac(digest!(Sha384), 128, key, pieces)
}

pub(crate) fn hmac_sha512(key: &[u8], pieces: &[&[u8]]) -> [u8; 64] {
    hmac(digest!(Sha512), 128, key, pieces)
}

/// RFC 2104. OpenSSL's own looks its algorithms up by name at each use, which costs many times the hashing.
fn hmac<const N: usize>(digest: fn(&[u8], &[&[u8]]) -> [u8; N], block: usize, key: &[u8], pieces: &[&[u8]]) -> [u8; N] {
    let mut padded = [0; 128];
    if key.len() > block {
        padded[..N].copy_from_slice(&digest(key, &[]));
    } else {
        padded[..key.len()].copy_from_slice(key);
    }
    let inner = digest(&padded.map(|byte| byte ^ 0x36)[..block], pieces);
    digest(&padded.map(|byte| byte ^ 0x5c)[..block], &[&inner])
}

/// Compares two secrets in a time that does not depend on where they differ.
pub(crate) fn constant_time_eq(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && openssl::memcmp::eq(a, b)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], ErrorStack> {
    let mut bytes = [0; N];
    eyrie_host::fill_secret(&mut bytes, openssl::rand::rand_bytes)?;
    Ok(bytes)
}

/// `N` random bytes, as twice as many hex digits.
pub(crate) fn random_hex<const N: usize>() -> Result<String, ErrorStack> {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    Ok(random::<N>()?.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect())
}

/// The value of `Nonce`, which makes each resumption of a session differ from all others.
pub(crate) fn nonce() -> Result<String, ErrorStack> {
    Ok(BASE64_STANDARD.encode(random::<33>()?))
}

/// A secret that nobody can guess, such as a job's transfer key.
pub fn new_secret() -> Result<String, SecurityError> {
    Ok(random_hex::<24>()?)
}

#[cfg(test)]
mod tests {
    use openssl::hash::MessageDigest;

    use super::*;

    #[test]
    fn each_hmac_agrees_with_openssls_for_keys_of_any_length() {
        for length in 1..300 {
            let key: Vec<_> = (0..length).map(|at| at as u8).collect();
            let theirs = |digest| {
                let key = openssl::pkey::PKey::hmac(&key).unwrap();
                openssl::sign::Signer::new(digest, &key).unwrap().sign_oneshot_to_vec(b"one two").unwrap()
            };
            let pieces: &[&[u8]] = &[b"one ", b"two"];
            assert_eq!(theirs(MessageDigest::sha1()), hmac_sha1(&key, pieces));
            assert_eq!(theirs(MessageDigest::sha256()), hmac_sha256(&key, pieces));
            assert_eq!(theirs(MessageDigest::sha384()), hmac_sha384(&key, pieces));
            assert_eq!(theirs(MessageDigest::sha512()), hmac_sha512(&key, pieces));
        }
    }
}
