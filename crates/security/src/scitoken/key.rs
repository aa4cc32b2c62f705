//! One of an issuer's published keys.

use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::ecdsa::EcdsaSig;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Public};
use openssl::rsa::Rsa;
use openssl::sign::Verifier;
use serde_json::Value as Json;

use crate::token_claims::decode_base64url;

pub(super) struct PublishedKey {
    pub(super) id: String,
    key: PKey<Public>,
}

impl PublishedKey {
    /// `None` unless it is a JSON web key for RSA, of 2048 to 8192 bits, or for P-256.
    pub(super) fn parse(jwk: &Json) -> Option<Self> {
        let number = |name: &str, most: i32| {
            BigNum::from_slice(&decode_base64url(jwk[name].as_str()?)?).ok().filter(|number| number.num_bits() <= most)
        };
        let key = match jwk["kty"].as_str()? {
            "RSA" => {
                let modulus = number("n", 8192).filter(|modulus| modulus.num_bits() >= 2048)?;
                Rsa::from_public_components(modulus, number("e", 64)?).and_then(PKey::from_rsa)
            }
            "EC" => {
                let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1);
                let x = number("x", 256);
                let y = number("y", 256);
                EcKey::from_public_key_affine_coordinates(&*curve.ok()?, &*x?, &*y?).and_then(PKey::from_ec_key)
            }
            _ => return None,
        };
        Some(Self { id: jwk["kid"].as_str()?.into(), key: key.ok()? })
    }

    pub(super) fn verifies(&self, algorithm: &str, signed: &[u8], signature: &[u8]) -> bool {
        let check = || -> Result<bool, ErrorStack> {
            let signature = match (algorithm, self.key.id(), signature.len()) {
                ("RS256", Id::RSA, _) => signature.to_vec(),
                ("ES256", Id::EC, 64) => {
                    let (r, s) = signature.split_at(32);
                    EcdsaSig::from_private_components(BigNum::from_slice(r)?, BigNum::from_slice(s)?)?.to_der()?
                }
                _ => return Ok(false),
            };
            Verifier::new(MessageDigest::sha256(), &self.key)?.verify_oneshot(&signature, signed)
        };
        check().unwrap_or(false)
    }
}
