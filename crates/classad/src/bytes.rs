//! Strings that are not UTF-8.
//!
//! HTCondor's strings are bytes, and users' arguments and file names are sometimes Latin-1. Inside Eyrie each byte that is
//! not part of a UTF-8 character is held as one of the private-use characters U+10FE80 to U+10FEFF. It turns back into
//! that byte wherever the string leaves: on the wire, in a file, or in a call to the OS. Only bytes above 127 are held so,
//! so none can turn into a quote, a slash or a NUL.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

/// A stray byte is held as the character with this number plus its own.
const STAND_IN_BASE: u32 = 0x10_FE00;
/// In UTF-8 every such character starts with this byte, as do only other private-use characters.
const STAND_IN_LEAD: u8 = 0xF4;

/// Bytes from a peer, a file or the OS, as text from which [`bytes_from_text`] gives them back.
pub fn text_from_bytes(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().filter_map(|byte| char::from_u32(STAND_IN_BASE + u32::from(*byte))));
    }
    text.into()
}

/// The bytes that a string stands for.
pub fn bytes_from_text(text: &str) -> Cow<'_, [u8]> {
    if memchr::memchr(STAND_IN_LEAD, text.as_bytes()).is_none() {
        return text.as_bytes().into();
    }
    let mut bytes = Vec::with_capacity(text.len());
    for character in text.chars() {
        match u32::from(character).checked_sub(STAND_IN_BASE) {
            Some(stray @ 0x80..=0xFF) => bytes.push(stray as u8),
            _ => bytes.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
    bytes.into()
}

/// Whether [`bytes_from_text`] might change a string that lies somewhere in `buffer`. One pass serves many strings.
pub fn may_hold_stray_bytes(buffer: &[u8]) -> bool {
    memchr::memchr_iter(STAND_IN_LEAD, buffer).any(|at| buffer.get(at + 1) == Some(&0x8F))
}

/// A file's name, an argument or a variable, as text from which [`os_from_text`] gives it back.
pub fn text_from_os<S: AsRef<OsStr> + ?Sized>(name: &S) -> Cow<'_, str> {
    text_from_bytes(name.as_ref().as_bytes())
}

/// An ad's string as an argument or a variable.
pub fn os_from_text(text: &str) -> OsString {
    OsString::from_vec(bytes_from_text(text).into_owned())
}

/// An ad's string as a file's name.
pub fn path_from_text(text: &str) -> PathBuf {
    os_from_text(text).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latin_1_keeps_its_bytes_and_utf_8_its_characters() {
        assert_eq!(*bytes_from_text(&text_from_bytes(b"caf\xe9")), *b"caf\xe9");
        assert_eq!(text_from_bytes("café".as_bytes()), "café");
        assert_eq!(*bytes_from_text("\u{10FE2F}"), *"\u{10FE2F}".as_bytes(), "it must not become a slash");
    }

    #[test]
    fn any_bytes_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let bytes: Vec<u8> = (0..random.usize(..24)).map(|_| random.u8(..)).collect();
            let text = text_from_bytes(&bytes);
            assert_eq!(*bytes_from_text(&text), *bytes);
            assert!(text.as_bytes() == bytes || may_hold_stray_bytes(text.as_bytes()));
        }
    }
}
