//! Session keys, and the three ciphers that use them.

use std::fmt;
use std::sync::OnceLock;

use openssl::cipher::Cipher as Algorithm;
use openssl::cipher_ctx::{CipherCtx, CipherCtxRef};
use openssl::error::ErrorStack;
use openssl::hash::{Hasher, MessageDigest};
use openssl::provider::Provider;

use crate::WireError;

pub(crate) const TAG_LENGTH: usize = 16;
pub(crate) const IV_LENGTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cipher {
    Aes,
    Blowfish,
    TripleDes,
}

/// The key of a security session. It prints only its cipher.
#[derive(Clone)]
pub struct SessionKey {
    cipher: Cipher,
    bytes: [u8; 32],
    length: u8,
}

/// How messages are protected once a key is agreed. AES always encrypts and signs.
#[derive(Clone, Debug)]
pub struct Protection {
    pub key: SessionKey,
    pub encrypt: bool,
    pub sign: bool,
}

impl Cipher {
    pub fn parse(name: &str) -> Option<Self> {
        match name.to_ascii_uppercase().as_str() {
            "AES" => Some(Self::Aes),
            "BLOWFISH" => Some(Self::Blowfish),
            "3DES" | "TRIPLEDES" => Some(Self::TripleDes),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Aes => "AES",
            Self::Blowfish => "BLOWFISH",
            Self::TripleDes => "3DES",
        }
    }

    fn algorithm(self) -> Result<&'static Algorithm, ErrorStack> {
        static FETCHED: [OnceLock<Result<Algorithm, ErrorStack>>; 3] = [const { OnceLock::new() }; 3];
        let fetched = FETCHED[self as usize].get_or_init(|| match self {
            Self::Aes => Algorithm::fetch(None, "AES-256-GCM", None),
            Self::TripleDes => Algorithm::fetch(None, "DES-EDE3-CFB", None),
            Self::Blowfish => {
                // Dropping the provider would unload it.
                std::mem::forget(Provider::try_load(None, "legacy", true)?);
                Algorithm::fetch(None, "BF-CFB", None)
            }
        });
        fetched.as_ref().map_err(ErrorStack::clone)
    }
}

impl SessionKey {
    /// Takes as much of `material` as the cipher's negotiated key has: 32 bytes for AES, else 24.
    pub fn new(cipher: Cipher, material: &[u8]) -> Self {
        let length = material.len().min(if cipher == Cipher::Aes { 32 } else { 24 });
        let mut bytes = [0; 32];
        // 3DES repeats a short key to fill its 24 bytes.
        for (byte, source) in bytes.iter_mut().zip(material[..length].iter().cycle()) {
            *byte = *source;
        }
        Self { cipher, bytes, length: length as u8 }
    }

    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// The same key for a legacy cipher: what an AES session uses over UDP.
    pub fn for_cipher(&self, cipher: Cipher) -> Self {
        Self::new(cipher, self.material())
    }

    /// The secret bytes, for saving a session.
    pub fn expose(&self) -> &[u8] {
        self.material()
    }

    fn material(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }

    /// The integrity check that goes with Blowfish and 3DES.
    pub(crate) fn signature(&self, body: &[u8]) -> Result<[u8; TAG_LENGTH], ErrorStack> {
        let mut hasher = Hasher::new(MessageDigest::md5())?;
        hasher.update(self.material())?;
        hasher.update(body)?;
        let mut signature = [0; TAG_LENGTH];
        signature.copy_from_slice(&hasher.finish()?);
        Ok(signature)
    }

    pub(crate) fn verify(&self, body: &[u8], signature: &[u8]) -> Result<(), WireError> {
        let is_right = signature.len() == TAG_LENGTH && openssl::memcmp::eq(&self.signature(body)?, signature);
        if is_right { Ok(()) } else { Err(WireError::Forged) }
    }
}

impl fmt::Debug for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a key for {}", self.cipher.name())
    }
}

impl Protection {
    pub fn encrypts(&self) -> bool {
        self.encrypt || self.key.cipher == Cipher::Aes
    }

    pub fn signs(&self) -> bool {
        self.sign || self.key.cipher == Cipher::Aes
    }
}

/// Blowfish or 3DES as a stream, which starts anew with each message.
pub(crate) struct LegacyCipher(CipherCtx);

impl LegacyCipher {
    pub(crate) fn new(key: &SessionKey, encrypt: bool) -> Result<Self, ErrorStack> {
        let init = if encrypt { CipherCtxRef::encrypt_init } else { CipherCtxRef::decrypt_init };
        let material = if key.cipher == Cipher::TripleDes { &key.bytes[..24] } else { key.material() };
        let mut context = CipherCtx::new()?;
        init(&mut context, Some(key.cipher.algorithm()?), None, None)?;
        context.set_key_length(material.len())?;
        init(&mut context, None, Some(material), Some(&[0; 8]))?;
        Ok(Self(context))
    }

    pub(crate) fn apply(&mut self, bytes: &mut [u8]) -> Result<(), ErrorStack> {
        self.0.cipher_update_inplace(bytes, bytes.len()).map(drop)
    }
}

/// AES-256-GCM for both directions of one connection.
pub(crate) struct AesGcm(CipherCtx);

impl AesGcm {
    pub(crate) fn new(key: &SessionKey) -> Result<Self, ErrorStack> {
        let mut context = CipherCtx::new()?;
        context.encrypt_init(Some(Cipher::Aes.algorithm()?), None, None)?;
        context.set_iv_length(IV_LENGTH)?;
        context.encrypt_init(None, Some(&key.bytes), None)?;
        Ok(Self(context))
    }

    /// Appends the ciphertext and its tag to `out`.
    pub(crate) fn seal(
        &mut self,
        iv: &[u8; IV_LENGTH],
        associated_data: &[u8],
        text: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), ErrorStack> {
        self.0.encrypt_init(None, None, Some(iv))?;
        self.0.cipher_update(associated_data, None)?;
        self.0.cipher_update_vec(text, out)?;
        self.0.cipher_final(&mut [])?;
        let mut tag = [0; TAG_LENGTH];
        self.0.tag(&mut tag)?;
        out.extend(tag);
        Ok(())
    }

    /// Appends the plain text to `out`.
    pub(crate) fn open(
        &mut self,
        iv: &[u8; IV_LENGTH],
        associated_data: &[u8],
        body: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), WireError> {
        let (text, tag) = body.split_last_chunk::<TAG_LENGTH>().ok_or(WireError::Forged)?;
        self.0.decrypt_init(None, None, Some(iv))?;
        self.0.cipher_update(associated_data, None)?;
        self.0.cipher_update_vec(text, out)?;
        self.0.set_tag(tag)?;
        self.0.cipher_final(&mut []).map(drop).map_err(|_| WireError::Forged)
    }
}
