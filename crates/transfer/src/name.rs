//! Names within a sandbox.

use std::path::{Component, Path, PathBuf};

use crate::limits::{MAX_DEPTH, MAX_NAME};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadName {
    #[error("it is an absolute path")]
    Absolute,
    #[error("it has `..` in it")]
    Upwards,
    #[error("it has more than {MAX_DEPTH} parts or {MAX_NAME} bytes")]
    TooLong,
}

/// The name without `.` and doubled slashes, if it stays within a folder. It is empty for the folder itself.
pub(crate) fn confined(name: &Path) -> Result<PathBuf, BadName> {
    let mut plain = PathBuf::new();
    for (depth, part) in name.components().filter(|part| *part != Component::CurDir).enumerate() {
        match part {
            _ if depth >= MAX_DEPTH => return Err(BadName::TooLong),
            Component::Normal(part) => plain.push(part),
            Component::ParentDir => return Err(BadName::Upwards),
            _ => return Err(BadName::Absolute),
        }
    }
    if plain.as_os_str().len() > MAX_NAME { Err(BadName::TooLong) } else { Ok(plain) }
}

/// What follows the last slash.
pub(crate) fn base(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// The name under which an entry of a job's list arrives. It is empty if only a folder's contents do.
pub(crate) fn on_arrival(entry: &str, preserve_paths: bool) -> Result<PathBuf, BadName> {
    confined(Path::new(if preserve_paths && !entry.starts_with('/') { entry } else { base(entry) }))
}

pub(crate) fn is_url(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, rest)| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter))
            && !rest.is_empty()
    })
}
