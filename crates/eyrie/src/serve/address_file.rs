//! The file by which tools on the same host find a daemon.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use eyrie_wire::{Address, PLATFORM, VERSION};
use tracing::warn;

/// Removed when dropped, so that nobody dials a daemon that is gone.
pub(super) struct AddressFile(PathBuf);

impl AddressFile {
    pub(super) fn write(path: PathBuf, address: &Address) -> Option<Self> {
        let draft = path.with_added_extension("new");
        // Made anew, so that a link that someone left there is not followed.
        let _ = fs::remove_file(&draft);
        let written =
            fs::File::create_new(&draft).and_then(|mut file| writeln!(file, "{address}\n{VERSION}\n{PLATFORM}"));
        let written = written.and_then(|()| fs::rename(draft, &path));
        written
            .inspect_err(|why| {
                warn!("cannot write {}: {why}; tools on this host will ask the collector", path.display())
            })
            .ok()?;
        Some(Self(path))
    }
}

impl Drop for AddressFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
