//! A file that only takes up room, and gives it back when the disk is full, so that jobs can still be removed.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The save of one removal takes about 8 KiB of the journal.
const SIZE: u64 = 512 << 10;
/// A simulated disk has no real room to keep, and its schedd is started thousands of times.
const SIMULATED_BYTES: u64 = 64;
/// It is given back in steps, since whatever has filled the disk may take what is free.
const STEP: u64 = 32 << 10;

/// What room a save may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Room {
    /// For new work, which is refused unless the reserve is whole.
    BesideReserve,
    Free,
    /// For edits and releases, and for the effects of orders, which may lead to jobs' files being removed.
    HalfOfReserve,
    /// For orders that stop jobs.
    AllOfReserve,
}

pub(super) struct Reserve {
    path: PathBuf,
    size: u64,
}

impl Room {
    pub(super) fn reaches_reserve(self) -> bool {
        matches!(self, Self::HalfOfReserve | Self::AllOfReserve)
    }
}

impl Reserve {
    pub(super) fn open(queue: &Path) -> Self {
        let path = queue.with_added_extension("reserve");
        Self { size: path.metadata().map_or(0, |found| found.len()), path }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.size >= whole_size()
    }

    pub(super) fn fill(&mut self) -> io::Result<()> {
        if self.is_whole() {
            return Ok(());
        }
        let file = self.file()?;
        // Random bytes take up their room on a file system that compresses, too.
        let mut filler = vec![0; (whole_size() - self.size) as usize];
        fastrand::fill(&mut filler);
        if let Err(why) = file.write_all_at(&filler, self.size).and_then(|()| file.sync_data()) {
            return file.set_len(self.size).and(Err(why));
        }
        self.size = whole_size();
        Ok(())
    }

    /// False if there is no more that such a save may have.
    pub(super) fn release(&mut self, room: Room) -> bool {
        let least = match room {
            Room::BesideReserve | Room::Free => return false,
            Room::HalfOfReserve => whole_size() / 2,
            Room::AllOfReserve => 0,
        };
        let size = self.size.saturating_sub(STEP);
        // Some file systems free the room only when the change is synced.
        let shrink = |file: File| file.set_len(size).map(|()| _ = file.sync_all());
        let is_released = self.size > least && self.file().and_then(shrink).is_ok();
        if is_released {
            self.size = size;
        }
        is_released
    }

    fn file(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)
    }
}

fn whole_size() -> u64 {
    if eyrie_host::is_simulated() { SIMULATED_BYTES } else { SIZE }
}
