//! Reading the fields of one received message.

use eyrie_classad::{Ad, AdError, MAX_ATTRIBUTES, Secrets, text_from_bytes};

use crate::cipher::LegacyCipher;
use crate::{Cipher, Command, Protection, WireError};

/// Stands in an ad where the next line is encrypted on its own.
pub(crate) const SECRET_MARK: &str = "ZKM";
pub(crate) const NULL_STRING: u8 = 0o255;

/// A whole message, read from front to back.
pub struct Message {
    bytes: Vec<u8>,
    position: usize,
    /// Strings carry their length exactly when they travel encrypted.
    strings_have_lengths: bool,
    /// Set when there is a key but only secrets are encrypted.
    secret_cipher: Option<LegacyCipher>,
}

impl Message {
    pub(crate) fn new(mut bytes: Vec<u8>, protection: Option<&Protection>) -> Result<Self, WireError> {
        let mut secrets = None;
        if let Some(Protection { key, encrypt, .. }) =
            protection.filter(|protection| protection.key.cipher() != Cipher::Aes)
        {
            let mut cipher = LegacyCipher::new(key, false)?;
            if *encrypt { cipher.apply(&mut bytes)? } else { secrets = Some(cipher) }
        }
        Ok(Self {
            bytes,
            position: 0,
            strings_have_lengths: protection.is_some_and(Protection::encrypts),
            secret_cipher: secrets,
        })
    }

    /// Lets a message that came in the clear reveal the secrets in it.
    pub fn unlock_secrets(&mut self, protection: &Protection) -> Result<(), WireError> {
        if !self.strings_have_lengths && protection.key.cipher() != Cipher::Aes {
            self.secret_cipher = Some(LegacyCipher::new(&protection.key, false)?);
        }
        Ok(())
    }

    /// Whether every field has been read. Optional fields at the end are found this way.
    pub fn is_finished(&self) -> bool {
        self.remaining() == 0
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.position
    }

    pub fn int(&mut self) -> Result<i64, WireError> {
        let bytes = *self.bytes[self.position..].first_chunk().ok_or(WireError::Missing("a number"))?;
        self.position += bytes.len();
        Ok(i64::from_be_bytes(bytes))
    }

    pub fn command(&mut self) -> Result<Command, WireError> {
        self.int().map(Command)
    }

    pub fn real(&mut self) -> Result<f64, WireError> {
        let fraction = self.int()?;
        let exponent = self.int()?.clamp(-2000, 2000) as i32;
        // In two steps, since 2^1024 alone is not a finite number.
        Ok(fraction as f64 / f64::from(i32::MAX) * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2))
    }

    pub fn bytes(&mut self, count: usize) -> Result<&[u8], WireError> {
        Ok(self.take(count)?)
    }

    /// A length, then that many bytes.
    pub fn blob(&mut self) -> Result<&[u8], WireError> {
        let count = self.length()?;
        self.bytes(count)
    }

    pub fn string(&mut self) -> Result<String, WireError> {
        Ok(text_from_bytes(self.text()?).into())
    }

    /// A string that is encrypted whenever the session has a key.
    pub fn secret(&mut self) -> Result<String, WireError> {
        let Some(mut cipher) = self.secret_cipher.take() else { return self.string() };
        cipher.apply(self.take(8)?)?;
        self.position -= 8;
        let count = self.length()?;
        let secret = self.take(count)?;
        cipher.apply(secret)?;
        let secret = text_from_bytes(&secret[..count.saturating_sub(1)]).into();
        self.secret_cipher = Some(cipher);
        Ok(secret)
    }

    /// An ad, without its private attributes.
    pub fn ad(&mut self) -> Result<Ad, WireError> {
        Ok(self.ad_with_secrets()?.0)
    }

    pub fn ad_with_secrets(&mut self) -> Result<(Ad, Secrets), WireError> {
        Ok(Ad::from_lines(&self.ad_lines()?, &[])?)
    }

    /// The `Name = expression` lines of an ad, unchecked. Private ones are among them.
    pub fn ad_lines(&mut self) -> Result<Vec<&[u8]>, WireError> {
        let count = self.length()?;
        if count > MAX_ATTRIBUTES {
            return Err(AdError::TooManyAttributes(count).into());
        }
        if self.secret_cipher.is_some() {
            self.reveal_secret_lines(count)?;
        }
        let mut rest = &self.bytes[self.position..];
        let has_length = self.strings_have_lengths;
        let mut lines = Vec::with_capacity(count.min(rest.len()));
        while lines.len() < count {
            let line = next_text(&mut rest, has_length)?;
            if line != SECRET_MARK.as_bytes() {
                lines.push(line);
            }
        }
        // Two strings that once held the ad's types follow, except in a few replies.
        if !rest.is_empty() {
            next_text(&mut rest, has_length)?;
            next_text(&mut rest, has_length)?;
        }
        self.position = self.bytes.len() - rest.len();
        Ok(lines)
    }

    /// Decrypts the secret lines of an ad in place and blanks their lengths, so that they read like any other line.
    fn reveal_secret_lines(&mut self, count: usize) -> Result<(), WireError> {
        let start = self.position;
        for _ in 0..count {
            if self.text()? == SECRET_MARK.as_bytes() {
                let length = self.position..self.position + 8;
                self.secret()?;
                self.bytes[length].fill(b' ');
            }
        }
        self.position = start;
        Ok(())
    }

    fn length(&mut self) -> Result<usize, WireError> {
        self.int()?.try_into().map_err(|_| WireError::Malformed("a negative length"))
    }

    fn take(&mut self, count: usize) -> Result<&mut [u8], WireError> {
        let taken = self.bytes[self.position..].get_mut(..count).ok_or(WireError::Missing("more bytes"))?;
        self.position += count;
        Ok(taken)
    }

    fn text(&mut self) -> Result<&[u8], WireError> {
        let mut rest = &self.bytes[self.position..];
        let text = next_text(&mut rest, self.strings_have_lengths)?;
        self.position = self.bytes.len() - rest.len();
        Ok(text)
    }
}

/// Takes one string, without its end, off the front of `rest`.
#[inline(always)]
pub(crate) fn next_text<'a>(rest: &mut &'a [u8], has_length: bool) -> Result<&'a [u8], WireError> {
    let split = if has_length {
        rest.split_first_chunk().and_then(|(length, rest)| rest.split_at_checked(u64::from_be_bytes(*length) as usize))
    } else {
        let end = if rest.first() == Some(&NULL_STRING) { Some(0) } else { memchr::memchr(0, rest) };
        end.map(|end| rest.split_at(end + 1))
    };
    let Some(([text @ .., _], after)) = split else { return Err(WireError::Missing("a string")) };
    *rest = after;
    Ok(text)
}
