//! The files by which tools and daemons on the same host find a daemon.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use eyrie_config::{BadKnob, Config};
use eyrie_wire::{Address, PLATFORM, VERSION};
use tracing::warn;

/// The file is removed when this is dropped, so that nobody dials a daemon that is gone.
pub(crate) struct AddressFile(PathBuf);

/// The value of `<SUBSYS>_ADDRESS_FILE`. A daemon with a local name has none unless the knob has that prefix, or it
/// would overwrite the main daemon's.
pub(crate) fn address_file_path(
    config: &Config,
    subsystem: &str,
    local_name: Option<&str>,
) -> Result<Option<PathBuf>, BadKnob> {
    let prefix = local_name.map(|name| format!("{name}.")).unwrap_or_default();
    config.optional(&format!("{prefix}{subsystem}_ADDRESS_FILE"))
}

pub(crate) fn read_address_file(path: &Path) -> Option<Address> {
    Address::parse(fs::read_to_string(path).ok()?.lines().next()?).ok()
}

impl AddressFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub(crate) fn write_address(&self, address: &Address) {
        self.write(&format!("{address}\n{VERSION}\n{PLATFORM}\n"));
    }

    /// Replaces the file in one step, so that no reader sees a part of it.
    pub(crate) fn write(&self, text: &str) {
        if let Err(why) = self.replace(text) {
            warn!("cannot write {}: {why}; programs on this host that read it will not find Eyrie", self.0.display());
        }
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        let draft = self.0.with_added_extension("new");
        // The draft is made anew, so that a link that someone left there is not followed. There is seldom one to remove.
        let _ = fs::remove_file(&draft);
        File::create_new(&draft)?.write_all(text.as_bytes())?;
        fs::rename(draft, &self.0)
    }
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        // The file may never have been written, and whoever dials a stale address only gets an error.
        let _ = fs::remove_file(&self.0);
    }
}
