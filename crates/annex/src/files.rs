//! The files of an annex: the secrets that it reads, and the user data that it writes.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use eyrie_config::read_text;

use crate::error::{NoUserDataFolder, UnreadableSecret};

pub(crate) fn read_secret(path: &Path) -> Result<String, UnreadableSecret> {
    let text = File::open(path).and_then(read_text).map_err(|cause| UnreadableSecret { path: path.into(), cause })?;
    Ok(text.trim().into())
}

pub(crate) fn user_data_folder() -> Result<PathBuf, NoUserDataFolder> {
    Ok(eyrie_client::default_state_folder().ok_or(NoUserDataFolder)?.join("annexes"))
}

/// Only its owner can read the file, since the script holds a token.
pub(crate) fn write_user_data(path: &Path, script: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(script.as_bytes())
}
