//! A file that only takes up room, and gives it back when the disk is full, so that jobs can still be removed.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The save of one removal takes about 8 KiB of the journal.
const RESERVE_BYTES: u64 = 512 << 10;
/// A simulated disk has no real room to keep, and its schedd is started thousands of times.
const SIMULATED_BYTES: u64 = 64;
/// The reserve is given back in steps, since whatever has filled the disk may take what is free.
const STEP_BYTES: u64 = 32 << 10;

/// How much of the reserve a save may use if the disk is full.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReserveUse {
    /// For new jobs, which are refused unless the reserve is whole.
    MustBeWhole,
    None,
    /// For edits and releases, and for the effects of users' changes, which may lead to jobs' files being removed.
    Half,
    /// For users' changes that stop jobs.
    All,
}

pub(super) struct DiskReserve {
    path: PathBuf,
    size: u64,
}

impl ReserveUse {
    pub(super) fn may_draw_on_reserve(self) -> bool {
        matches!(self, Self::Half | Self::All)
    }
}

impl DiskReserve {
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

    /// Gives back one step. False if there is no more that such a save may have.
    pub(super) fn release(&mut self, allowed: ReserveUse) -> bool {
        let least = match allowed {
            ReserveUse::MustBeWhole | ReserveUse::None => return false,
            ReserveUse::Half => whole_size() / 2,
            ReserveUse::All => 0,
        };
        if self.size <= least {
            return false;
        }
        let size = self.size.saturating_sub(STEP_BYTES);
        let Ok(file) = self.file() else { return false };
        if file.set_len(size).is_err() {
            return false;
        }
        // Some file systems free the room only when the change is synced. If that fails, so does the next save.
        let _ = file.sync_all();
        self.size = size;
        true
    }

    fn file(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(&self.path)
    }
}

fn whole_size() -> u64 {
    if eyrie_host::is_simulated() { SIMULATED_BYTES } else { RESERVE_BYTES }
}
