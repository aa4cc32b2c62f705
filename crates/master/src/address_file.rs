//! The files by which tools and daemons on the same host find a daemon.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use eyrie_wire::{Address, PLATFORM, VERSION};
use tracing::warn;

/// Removed when dropped, so that nobody dials a daemon that is gone.
pub(super) struct AddressFile(PathBuf);

impl AddressFile {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub(super) fn write_address(&self, address: &Address) {
        self.write(&format!("{address}\n{VERSION}\n{PLATFORM}\n"));
    }

    pub(super) fn write(&self, text: &str) {
        let draft = self.0.with_added_extension("new");
        // Made anew, so that a link that someone left there is not followed.
        let _ = fs::remove_file(&draft);
        let written = fs::File::create_new(&draft).and_then(|mut file| file.write_all(text.as_bytes()));
        if let Err(why) = written.and_then(|()| fs::rename(draft, &self.0)) {
            warn!("cannot write {}: {why}; programs on this host that read it will not find Eyrie", self.0.display());
        }
    }
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
