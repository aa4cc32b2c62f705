//! Opening the files that a job names.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags};

/// For a path that the user chose, while acting as that user. It does not wait for the other end of a pipe.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = if flags.contains(OFlags::PATH) { flags } else { flags | OFlags::NONBLOCK | OFlags::NOCTTY };
    Ok(eyrie_transfer::open_as_user(CWD, path, flags, Mode::from_raw_mode(0o664))?.into())
}
