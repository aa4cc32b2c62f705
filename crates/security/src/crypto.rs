//! Key agreement and derivation.

use base64::prelude::{BASE64_STANDARD, Engine};
use openssl::bn::{BigNum, BigNumContext};
use openssl::ec::{EcGroup, EcKey, EcPoint, PointConversionForm};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::md::Md;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Private};
use openssl::pkey_ctx::PkeyCtx;
use openssl::sign::Signer;

use crate::SecurityError;

/// Our half of a P-256 key agreement.
pub(crate) struct KeyExchange(EcKey<Private>);

impl KeyExchange {
    pub(crate) fn new() -> Result<Self, ErrorStack> {
        static CURVE: std::sync::LazyLock<Result<EcGroup, ErrorStack>> =
            std::sync::LazyLock::new(|| EcGroup::from_curve_name(Nid::X9_62_PRIME256V1));
        EcKey::generate(CURVE.as_ref().map_err(ErrorStack::clone)?).map(Self)
    }

    pub(crate) fn public(&self) -> Result<String, ErrorStack> {
        let mut scratch = BigNumContext::new()?;
        let point = self.0.public_key().to_bytes(self.0.group(), PointConversionForm::UNCOMPRESSED, &mut scratch)?;
        Ok(BASE64_STANDARD.encode(point))
    }

    pub(crate) fn finish(&self, theirs: &str) -> Result<[u8; 32], SecurityError> {
        let (curve, mut scratch) = (self.0.group(), BigNumContext::new()?);
        let bytes = BASE64_STANDARD.decode(theirs.trim()).ok().filter(|bytes| bytes.len() == 65);
        // Decoding checks that the point is on the curve, which for P-256 is all there is to check.
        let point = bytes.and_then(|bytes| EcPoint::from_bytes(curve, &bytes, &mut scratch).ok());
        let point = point.ok_or_else(|| SecurityError::Policy("the peer's ECDH key is not a P-256 point".into()))?;
        let (mut shared, mut x, mut y) = (EcPoint::new(curve)?, BigNum::new()?, BigNum::new()?);
        shared.mul2(curve, &point, self.0.private_key(), &mut scratch)?;
        shared.affine_coordinates(curve, &mut x, &mut y, &mut scratch)?;
        Ok(session_key(&x.to_vec_padded(32)?)?)
    }
}

pub(crate) fn session_key(secret: &[u8]) -> Result<[u8; 32], ErrorStack> {
    hkdf(secret, b"htcondor", b"keygen")
}

pub(crate) fn hkdf(secret: &[u8], salt: &[u8], info: &[u8]) -> Result<[u8; 32], ErrorStack> {
    let (mut context, mut key) = (PkeyCtx::new_id(Id::HKDF)?, [0; 32]);
    context.derive_init()?;
    context.set_hkdf_md(Md::sha256())?;
    context.set_hkdf_key(secret)?;
    context.set_hkdf_salt(salt)?;
    context.add_hkdf_info(info)?;
    context.derive(Some(&mut key))?;
    Ok(key)
}

pub(crate) fn hmac(digest: MessageDigest, key: &[u8], pieces: &[&[u8]]) -> Result<Vec<u8>, ErrorStack> {
    let key = PKey::hmac(key)?;
    let mut signer = Signer::new(digest, &key)?;
    pieces.iter().try_for_each(|piece| signer.update(piece))?;
    signer.sign_to_vec()
}

/// Takes the same time wherever they differ.
pub(crate) fn same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && openssl::memcmp::eq(a, b)
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], ErrorStack> {
    let mut bytes = [0; N];
    openssl::rand::rand_bytes(&mut bytes)?;
    Ok(bytes)
}

pub(crate) fn random_hex<const N: usize>() -> Result<String, ErrorStack> {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    Ok(random::<N>()?.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect())
}

pub(crate) fn nonce() -> Result<String, ErrorStack> {
    Ok(BASE64_STANDARD.encode(random::<33>()?))
}
