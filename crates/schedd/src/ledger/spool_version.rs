//! Keeping a stock schedd away from `SPOOL` while jobs that only Eyrie knows of have files there.
//!
//! HTCondor removes the spool folder of a job that its schedd does not have. A stock schedd refuses to start if the file
//! `spool_version` asks for a format that it does not know, and `condor_preen` spares jobs' folders while no schedd answers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use eyrie_transfer::may_use_spool;

use super::export::sync_folder;
use super::{Changes, Contents};
use crate::job::JobId;

const OPEN_TO_STOCK: &str = "minimum compatible spool version 1\ncurrent spool version 1\n";
/// HTCondor reads the first two lines, and its error names this file.
const CLOSED_TO_STOCK: &str = "\
minimum compatible spool version 1000
current spool version 1000
Eyrie's queue has jobs with files in this folder, which HTCondor would remove.
To hand those jobs to HTCondor: create an empty JOB_QUEUE_LOG if there is none, then start Eyrie and stop it in good order.
To start HTCondor without them, and lose their files: remove this file.
";

pub(super) struct SpoolVersion {
    path: PathBuf,
    /// The jobs that may have files in `SPOOL`.
    spooled: BTreeSet<JobId>,
    is_closed: bool,
}

impl SpoolVersion {
    /// `queue_file` lies in `SPOOL`. The file is written by the first [`Self::close_for`] or [`Self::follow`].
    pub(super) fn read(queue_file: &Path, contents: &Contents) -> Self {
        let path = queue_file.with_file_name("spool_version");
        let is_closed = fs::read(&path).is_ok_and(|text| text == CLOSED_TO_STOCK.as_bytes());
        let spooled = contents.jobs.iter().filter(|(_, job, _)| may_use_spool(job)).map(|(id, ..)| *id).collect();
        Self { path, spooled, is_closed }
    }

    /// Comes before a save, so that no job has files in `SPOOL` while a stock schedd could start.
    pub(super) fn close_for(&mut self, all: &[&Changes]) -> io::Result<()> {
        let mut rows = all.iter().flat_map(|changes| &changes.jobs).filter_map(|(_, row)| row.as_ref());
        if !self.is_closed && self.spooled.is_empty() && rows.any(|row| may_use_spool(&row.ad)) {
            self.set_closed(true)?;
        }
        Ok(())
    }

    /// Comes after a save.
    pub(super) fn follow(&mut self, all: &[&Changes]) -> io::Result<()> {
        for (id, row) in all.iter().flat_map(|changes| &changes.jobs) {
            if row.as_ref().is_some_and(|row| may_use_spool(&row.ad)) {
                self.spooled.insert(*id);
            } else {
                self.spooled.remove(id);
            }
        }
        self.set_closed(!self.spooled.is_empty())
    }

    /// The stock queue now has the jobs.
    pub(super) fn open_to_stock(&mut self) -> io::Result<()> {
        self.set_closed(false)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    fn set_closed(&mut self, is_closed: bool) -> io::Result<()> {
        if is_closed == self.is_closed {
            return Ok(());
        }
        let draft = self.path.with_added_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(if is_closed { CLOSED_TO_STOCK } else { OPEN_TO_STOCK }.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        sync_folder(&self.path)?;
        self.is_closed = is_closed;
        Ok(())
    }
}
