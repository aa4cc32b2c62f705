//! Names within a sandbox.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use eyrie_classad::path_from_text;

use crate::limits::{MAX_DEPTH, MAX_NAME};

/// How the name of an output begins while it is still arriving.
pub(crate) const PART_PREFIX: &str = ".eyrie-part.";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadFileName {
    #[error("it is an absolute path")]
    Absolute,
    #[error("it has `..` in it")]
    Upwards,
    #[error("it has more than {MAX_DEPTH} parts or {MAX_NAME} bytes")]
    TooLong,
}

/// The name without `.` and doubled slashes, if it stays within a folder. It is empty for the folder itself.
pub(crate) fn confine(name: &Path) -> Result<PathBuf, BadFileName> {
    let mut plain = PathBuf::new();
    for (depth, part) in name.components().filter(|part| *part != Component::CurDir).enumerate() {
        match part {
            _ if depth >= MAX_DEPTH => return Err(BadFileName::TooLong),
            Component::Normal(part) => plain.push(part),
            Component::ParentDir => return Err(BadFileName::Upwards),
            _ => return Err(BadFileName::Absolute),
        }
    }
    if plain.as_os_str().len() > MAX_NAME { Err(BadFileName::TooLong) } else { Ok(plain) }
}

/// What follows the last slash.
pub(crate) fn base(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The name under which an entry of a job's list arrives. It is empty if only a folder's contents do.
pub(crate) fn name_on_arrival(entry: &str, preserve_paths: bool) -> Result<PathBuf, BadFileName> {
    confine(&path_from_text(if preserve_paths && !entry.starts_with('/') { entry } else { base(entry) }))
}

/// Whether this is the name of an output that is still arriving.
pub(crate) fn is_partial_file(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PART_PREFIX.as_bytes())
}

pub(crate) fn percent_encoded(path: &Path, is_plain: impl Fn(u8) -> bool) -> String {
    let encode = |&byte: &u8| if is_plain(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    path.as_os_str().as_bytes().iter().map(encode).collect()
}

pub(crate) fn percent_decoded(text: &str) -> PathBuf {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        match piece.split_at_checked(2).and_then(|(digits, rest)| Some((u8::from_str_radix(digits, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].into_iter().chain(rest.bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}

pub(crate) fn is_url(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, rest)| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter))
            && !rest.is_empty()
    })
}
