//! Opening the files that a job names.

use std::fs::File;
use std::io;
use std::path::Path;

use eyrie_config::{BadKnob, Config};
use eyrie_transfer::DirectoryAccess;
use rustix::fs::{CWD, Mode, OFlags};

/// Which of the submit host's directories jobs may use.
pub(crate) fn read_directory_access(config: &Config) -> Result<DirectoryAccess, BadKnob> {
    Ok(DirectoryAccess {
        allowed_folders: config.list("LIMIT_DIRECTORY_ACCESS")?.into(),
        remaps_make_folders: config.optional("ALLOW_TRANSFER_REMAP_TO_MKDIR")?.unwrap_or(true),
    })
}

/// For a path that the user chose, while acting as that user. It does not wait for the other end of a pipe.
pub(crate) fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = if flags.contains(OFlags::PATH) { flags } else { flags | OFlags::NONBLOCK | OFlags::NOCTTY };
    Ok(eyrie_transfer::open_as_user(CWD, path, flags, Mode::from_raw_mode(0o664))?.into())
}
