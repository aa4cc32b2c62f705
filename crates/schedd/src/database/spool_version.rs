//! Keeping a stock schedd from starting while jobs that only Eyrie knows of have files in `SPOOL`, or while
//! `job_queue.log` is Eyrie's live copy, from which a stock schedd would start the running jobs again.
//!
//! HTCondor removes the spool folder of a job that its schedd does not have. A stock schedd refuses to start if the file
//! `spool_version` asks for a format that it does not know, and `condor_preen` spares jobs' folders while no schedd answers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use eyrie_job::JobId;
use eyrie_transfer::may_use_spool;

use super::log_writer::sync_folder;
use super::records::{QueueChanges, QueueContents};

const OPEN_TO_STOCK: &str = "minimum compatible spool version 1\ncurrent spool version 1\n";
/// HTCondor reads the first two lines, and its error names this file.
const CLOSED_FOR_FILES: &str = "\
minimum compatible spool version 1000
current spool version 1000
Eyrie's queue has jobs with files in this folder, which HTCondor would remove.
To hand those jobs to HTCondor: create an empty JOB_QUEUE_LOG if there is none, then start Eyrie and stop it in good order.
To start HTCondor without them, and lose their files: remove this file.
";
const CLOSED_FOR_LIVE_LOG: &str = "\
minimum compatible spool version 1000
current spool version 1000
JOB_QUEUE_LOG is only a copy of Eyrie's queue, from which HTCondor would run jobs a second time.
To hand the jobs to HTCondor: start Eyrie and stop it in good order.
To start HTCondor without them, and lose their files in this folder: remove JOB_QUEUE_LOG and this file.
";
const FILE_NAME: &str = "spool_version";

pub(super) struct SpoolVersion {
    path: PathBuf,
    /// The jobs that may have files in `SPOOL`.
    spooled: BTreeSet<JobId>,
    /// One of the three texts above.
    text: &'static str,
    has_live_log: bool,
}

/// Whether a stock schedd may have started since Eyrie last closed `SPOOL`. It writes this file if it finds none.
pub(super) fn may_have_let_stock_start(queue_file: &Path) -> bool {
    fs::read(queue_file.with_file_name(FILE_NAME)).is_ok_and(|text| closing_text(&text).is_none())
}

fn closing_text(found: &[u8]) -> Option<&'static str> {
    [CLOSED_FOR_FILES, CLOSED_FOR_LIVE_LOG].into_iter().find(|text| text.as_bytes() == found)
}

impl SpoolVersion {
    /// `queue_file` lies in `SPOOL`. The file is written by the first [`Self::before_save`] or [`Self::after_save`].
    pub(super) fn read(queue_file: &Path, contents: &QueueContents) -> Self {
        let path = queue_file.with_file_name(FILE_NAME);
        let text = fs::read(&path).ok().and_then(|found| closing_text(&found)).unwrap_or(OPEN_TO_STOCK);
        let spooled = contents.jobs.iter().filter(|job| may_use_spool(&job.ad)).map(|job| job.id).collect();
        Self { path, spooled, text, has_live_log: false }
    }

    /// Comes before the live log is written, and holds until [`Self::open_to_stock`].
    pub(super) fn close_for_live_log(&mut self) -> io::Result<()> {
        self.has_live_log = true;
        self.write(CLOSED_FOR_LIVE_LOG)
    }

    /// Closes `SPOOL` before the first job with files there is saved, so that no crash leaves it open.
    pub(super) fn before_save(&mut self, all: &[&QueueChanges]) -> io::Result<()> {
        let mut rows = all.iter().flat_map(|changes| &changes.jobs).filter_map(|(_, row)| row.as_ref());
        if self.text == OPEN_TO_STOCK && self.spooled.is_empty() && rows.any(|row| may_use_spool(&row.ad)) {
            self.write(CLOSED_FOR_FILES)?;
        }
        Ok(())
    }

    /// Opens `SPOOL` again once the last job with files there is gone.
    pub(super) fn after_save(&mut self, all: &[&QueueChanges]) -> io::Result<()> {
        for (id, row) in all.iter().flat_map(|changes| &changes.jobs) {
            if row.as_ref().is_some_and(|row| may_use_spool(&row.ad)) {
                self.spooled.insert(*id);
            } else {
                self.spooled.remove(id);
            }
        }
        if self.has_live_log {
            return self.write(CLOSED_FOR_LIVE_LOG);
        }
        self.write(if self.spooled.is_empty() { OPEN_TO_STOCK } else { CLOSED_FOR_FILES })
    }

    /// For when `JOB_QUEUE_LOG` has been given all the jobs.
    pub(super) fn open_to_stock(&mut self) -> io::Result<()> {
        self.write(OPEN_TO_STOCK)
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    fn write(&mut self, text: &'static str) -> io::Result<()> {
        if text == self.text {
            return Ok(());
        }
        eyrie_host::disk::before_write(&self.path)?;
        let draft = self.path.with_added_extension("draft");
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, &self.path)?;
        sync_folder(&self.path)?;
        self.text = text;
        Ok(())
    }
}
