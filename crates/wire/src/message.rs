//! Reading the fields of one received message.

use std::ops::Range;

use eyrie_classad::{Ad, AdError, MAX_ATTRIBUTES, Secrets};

use crate::cipher::Legacy;
use crate::{Cipher, Command, Protection, WireError};

/// Stands in an ad where the next line is encrypted on its own.
pub(crate) const SECRET_MARK: &str = "ZKM";
pub(crate) const NULL_STRING: u8 = 0o255;

/// A whole message, read from front to back.
pub struct Message {
    bytes: Vec<u8>,
    at: usize,
    /// Strings carry their length exactly when they travel encrypted.
    sized: bool,
    /// Set when there is a key but only secrets are encrypted.
    secrets: Option<Legacy>,
}

impl Message {
    pub(crate) fn new(mut bytes: Vec<u8>, protection: Option<&Protection>) -> Result<Self, WireError> {
        let mut secrets = None;
        if let Some(Protection { key, encrypt, .. }) = protection.filter(|p| p.key.cipher() != Cipher::Aes) {
            let mut cipher = Legacy::new(key, false)?;
            if *encrypt { cipher.apply(&mut bytes)? } else { secrets = Some(cipher) }
        }
        Ok(Self { bytes, at: 0, sized: protection.is_some_and(Protection::encrypts), secrets })
    }

    /// Lets a message that came in the clear reveal the secrets in it.
    pub fn unlock_secrets(&mut self, protection: &Protection) -> Result<(), WireError> {
        if !self.sized && protection.key.cipher() != Cipher::Aes {
            self.secrets = Some(Legacy::new(&protection.key, false)?);
        }
        Ok(())
    }

    /// Whether every field has been read. Optional fields at the end are found this way.
    pub fn is_finished(&self) -> bool {
        self.remaining() == 0
    }

    pub fn remaining(&self) -> usize {
        self.bytes.len() - self.at
    }

    pub fn int(&mut self) -> Result<i64, WireError> {
        let bytes = *self.bytes[self.at..].first_chunk().ok_or(WireError::Missing("a number"))?;
        self.at += bytes.len();
        Ok(i64::from_be_bytes(bytes))
    }

    pub fn command(&mut self) -> Result<Command, WireError> {
        self.int().map(Command)
    }

    pub fn real(&mut self) -> Result<f64, WireError> {
        let (fraction, exponent) = (self.int()?, self.int()?.clamp(-2000, 2000) as i32);
        // In two steps, since 2^1024 alone is not a finite number.
        Ok(fraction as f64 / f64::from(i32::MAX) * 2_f64.powi(exponent / 2) * 2_f64.powi(exponent - exponent / 2))
    }

    pub fn bytes(&mut self, count: usize) -> Result<&[u8], WireError> {
        let range = self.take(count)?;
        Ok(&self.bytes[range])
    }

    /// A length, then that many bytes.
    pub fn blob(&mut self) -> Result<&[u8], WireError> {
        let count = self.length()?;
        self.bytes(count)
    }

    pub fn string(&mut self) -> Result<String, WireError> {
        let range = self.text()?;
        Ok(self.owned(range))
    }

    /// A string that is encrypted whenever the session has a key.
    pub fn secret(&mut self) -> Result<String, WireError> {
        let range = self.secret_text()?;
        Ok(self.owned(range))
    }

    /// An ad, without its private attributes.
    pub fn ad(&mut self) -> Result<Ad, WireError> {
        Ok(self.ad_with_secrets()?.0)
    }

    pub fn ad_with_secrets(&mut self) -> Result<(Ad, Secrets), WireError> {
        Ok(Ad::from_lines(&self.ad_lines()?, &[])?)
    }

    /// The `Name = expression` lines of an ad, unchecked. Private ones are among them.
    pub fn ad_lines(&mut self) -> Result<Vec<&str>, WireError> {
        let count = self.length()?;
        if count > MAX_ATTRIBUTES {
            return Err(AdError::TooManyAttributes(count).into());
        }
        let start = self.at;
        let mut lines = Vec::with_capacity(count.min(self.remaining()));
        for _ in 0..count {
            let line = self.text()?;
            lines.push(if self.bytes[line.clone()] == *SECRET_MARK.as_bytes() { self.secret_text()? } else { line });
        }
        let end = self.at;
        // Two strings that once held the ad's types follow, except in a few replies.
        if !self.is_finished() {
            self.text()?;
            self.text()?;
        }
        let text = as_text(&mut self.bytes[start..end]);
        Ok(lines.into_iter().map(|line| text.get(line.start - start..line.end - start).unwrap_or_default()).collect())
    }

    fn length(&mut self) -> Result<usize, WireError> {
        self.int()?.try_into().map_err(|_| WireError::Malformed("a negative length"))
    }

    fn take(&mut self, count: usize) -> Result<Range<usize>, WireError> {
        if count > self.remaining() {
            return Err(WireError::Missing("more bytes"));
        }
        self.at += count;
        Ok(self.at - count..self.at)
    }

    fn text(&mut self) -> Result<Range<usize>, WireError> {
        if self.sized {
            let count = self.length()?;
            return self.sized_text(count);
        }
        let rest = &self.bytes[self.at..];
        let end = if rest.first() == Some(&NULL_STRING) { Some(0) } else { memchr::memchr(0, rest) };
        let range = self.take(end.ok_or(WireError::Missing("a string"))? + 1)?;
        Ok(range.start..range.end - 1)
    }

    fn sized_text(&mut self, count: usize) -> Result<Range<usize>, WireError> {
        // Blanking the length lets a whole ad be checked as text in one pass.
        self.bytes[self.at - 8..self.at].fill(0);
        let range = self.take(count)?;
        Ok(range.start..range.end - count.min(1))
    }

    fn secret_text(&mut self) -> Result<Range<usize>, WireError> {
        let Some(mut cipher) = self.secrets.take() else { return self.text() };
        cipher.apply(self.bytes[self.at..].get_mut(..8).ok_or(WireError::Missing("a secret"))?)?;
        let count = self.length()?;
        let range = self.sized_text(count)?;
        cipher.apply(&mut self.bytes[self.at - count..self.at])?;
        self.secrets = Some(cipher);
        Ok(range)
    }

    fn owned(&mut self, range: Range<usize>) -> String {
        as_text(&mut self.bytes[range]).into()
    }
}

/// HTCondor's strings are bytes. One that is not UTF-8 becomes `?`, in place, so that no line moves.
fn as_text(bytes: &mut [u8]) -> &str {
    let mut from = 0;
    if !bytes.is_ascii() {
        while let Err(error) = std::str::from_utf8(&bytes[from..]) {
            from += error.valid_up_to();
            bytes[from] = b'?';
        }
    }
    std::str::from_utf8(bytes).unwrap_or_default()
}
