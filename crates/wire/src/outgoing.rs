//! Writing the fields of a message.

use std::ops::Range;

use eyrie_classad::{Ad, Attribute, Secrets, bytes_from_text, may_hold_stray_bytes, text_from_bytes};

use crate::cipher::LegacyCipher;
use crate::message::{NULL_STRING, SECRET_MARK, next_text};
use crate::{Cipher, Command, Protection, WireError};

/// About how many bytes an attribute takes.
const USUAL_LINE: usize = 56;

/// A message being written. Get one from the connection that will send it: encryption changes the encoding.
#[derive(Default)]
pub struct OutgoingMessage {
    bytes: Vec<u8>,
    protection: Option<Protection>,
    strings_have_lengths: bool,
    /// What to encrypt when there is a key but only secrets are encrypted.
    secret_ranges: Vec<Range<usize>>,
    /// The state of Blowfish or 3DES, which runs on from one part of a long message to the next.
    legacy_cipher: Option<LegacyCipher>,
}

impl OutgoingMessage {
    pub fn new(protection: Option<&Protection>) -> Self {
        Self {
            protection: protection.cloned(),
            strings_have_lengths: protection.is_some_and(Protection::encrypts),
            ..Self::default()
        }
    }

    /// The bytes written and not yet sent.
    pub fn pending(&self) -> usize {
        self.bytes.len()
    }

    /// Makes room for so many more bytes at once.
    pub fn reserve(&mut self, bytes: usize) -> &mut Self {
        self.bytes.reserve(bytes);
        self
    }

    pub fn int(&mut self, value: i64) -> &mut Self {
        self.bytes(&value.to_be_bytes())
    }

    pub fn command(&mut self, command: Command) -> &mut Self {
        self.int(command.0)
    }

    /// Keeps 31 bits of the value, as the protocol does.
    pub fn real(&mut self, value: f64) -> &mut Self {
        if !value.is_normal() {
            return self.int(0).int(0);
        }
        let exponent = (value.to_bits() >> 52 & 0x7ff) as i64 - 1022;
        let fraction = f64::from_bits(value.to_bits() & !(0x7ff << 52) | 1022 << 52);
        self.int((fraction * f64::from(i32::MAX)) as i64).int(exponent)
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    /// A length, then the bytes.
    pub fn blob(&mut self, bytes: &[u8]) -> &mut Self {
        self.int(bytes.len() as i64).bytes(bytes)
    }

    /// The string ends at its first NUL, if it has one.
    pub fn string(&mut self, text: &str) -> &mut Self {
        self.text(self.strings_have_lengths, [&bytes_from_text(until_nul(text))])
    }

    /// What stands for "no value" in the answer to a config query.
    pub fn null_string(&mut self) -> &mut Self {
        if self.strings_have_lengths { self.blob(&[NULL_STRING]) } else { self.bytes(&[NULL_STRING]) }
    }

    /// A string that is encrypted whenever the session has a key.
    pub fn secret(&mut self, text: &str) -> &mut Self {
        self.secret_text([&bytes_from_text(until_nul(text))])
    }

    pub fn ad(&mut self, ad: &Ad) -> &mut Self {
        self.attributes(ad.iter(), &Secrets::default())
    }

    /// An ad and its private attributes. Only for a peer that is entitled to them.
    pub fn ad_with_secrets(&mut self, ad: &Ad, secrets: &Secrets) -> &mut Self {
        self.attributes(ad.iter(), secrets)
    }

    /// An ad made of just these attributes.
    pub fn attributes<'a>(&mut self, public: impl IntoIterator<Item = Attribute<'a>>, secrets: &Secrets) -> &mut Self {
        let has_length = self.strings_have_lengths;
        self.bare_attributes(public, secrets).text(has_length, []).text(has_length, [])
    }

    /// As [`OutgoingMessage::attributes`], for the few replies that leave out an ad's two closing strings.
    pub fn bare_attributes<'a>(
        &mut self,
        public: impl IntoIterator<Item = Attribute<'a>>,
        secrets: &Secrets,
    ) -> &mut Self {
        let start = self.bytes.len();
        let mut count = 0_i64;
        let public = public.into_iter();
        self.reserve(public.size_hint().1.unwrap_or(0) * USUAL_LINE);
        self.int(0);
        public.for_each(|attribute| {
            self.text(
                self.strings_have_lengths,
                [attribute.name().line_start().as_bytes(), attribute.text().as_bytes()],
            );
            count += 1;
        });
        self.restore_stray_bytes(start + 8);
        for (name, text) in secrets.expose_all() {
            if self.encrypts_secrets_alone() {
                self.string(SECRET_MARK);
            }
            self.secret_text([name.line_start().as_bytes(), &bytes_from_text(&text)]);
            count += 1;
        }
        self.bytes[start..start + 8].copy_from_slice(&count.to_be_bytes());
        self
    }

    /// A short message without protection, as the packet to write on a socket that no [`crate::Stream`] has yet.
    pub fn into_clear_packet(self) -> Vec<u8> {
        [&[1][..], &(self.bytes.len() as u32).to_be_bytes(), &self.bytes].concat()
    }

    /// Writes the strings from `start` on again if one held bytes that are not UTF-8. That is rare, and one look at the
    /// whole ad costs far less than one at each line.
    fn restore_stray_bytes(&mut self, start: usize) {
        if !may_hold_stray_bytes(&self.bytes[start..]) {
            return;
        }
        let written = self.bytes.split_off(start);
        let mut rest = &written[..];
        while let Ok(line) = next_text(&mut rest, self.strings_have_lengths) {
            self.text(self.strings_have_lengths, [&bytes_from_text(&text_from_bytes(line))]);
        }
    }

    #[inline(always)]
    fn text<const N: usize>(&mut self, has_length: bool, pieces: [&[u8]; N]) -> &mut Self {
        let length = pieces.iter().map(|piece| piece.len()).sum::<usize>() + 1;
        if has_length {
            self.int(length as i64);
        }
        for piece in pieces {
            self.bytes(piece);
        }
        self.bytes.push(0);
        self
    }

    fn secret_text<const N: usize>(&mut self, pieces: [&[u8]; N]) -> &mut Self {
        let start = self.bytes.len();
        self.text(self.protection.is_some(), pieces);
        if self.encrypts_secrets_alone() {
            self.secret_ranges.push(start..self.bytes.len());
        }
        self
    }

    fn encrypts_secrets_alone(&self) -> bool {
        self.protection.is_some() && !self.strings_have_lengths
    }

    /// Hands over what is pending, under the legacy cipher if there is one, and forgets it.
    pub(crate) fn drain<T>(&mut self, take: impl FnOnce(&[u8]) -> Result<T, WireError>) -> Result<T, WireError> {
        if let Some(Protection { key, encrypt, .. }) =
            self.protection.as_ref().filter(|protection| protection.key.cipher() != Cipher::Aes)
        {
            let cipher = match &mut self.legacy_cipher {
                Some(cipher) => cipher,
                unset => unset.insert(LegacyCipher::new(key, true)?),
            };
            for range in self.secret_ranges.drain(..).chain(encrypt.then_some(0..self.bytes.len())) {
                cipher.apply(&mut self.bytes[range])?;
            }
        }
        let taken = take(&self.bytes);
        self.bytes.clear();
        taken
    }

    pub(crate) fn protection(&self) -> Option<&Protection> {
        self.protection.as_ref()
    }
}

fn until_nul(text: &str) -> &str {
    text.split('\0').next().unwrap_or_default()
}
