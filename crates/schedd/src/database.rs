//! The queue on disk: an SQLite database in `SPOOL`, and HTCondor's `job_queue.log` beside it.
//!
//! - `queue_file` opens the database, notices damage and saves. Its `tables` hold the `records`.
//! - `takeover` adds a stock schedd's jobs at a start, which `import` reads.
//! - `stock_queue` looks after the files that a stock schedd would start from: `export` hands the jobs back at a stop,
//!   `live_log` keeps a copy for programs that follow the log, and `spool_version` keeps a stock schedd out meanwhile.

mod error;
mod export;
mod import;
mod live_log;
mod log_writer;
mod queue_file;
mod records;
mod reserve;
mod save_count;
mod spool_version;
mod stock_queue;
mod tables;
mod takeover;
#[cfg(test)]
mod tests;

use std::path::Path;

pub use error::QueueDbError;
use queue_file::QueueFile;
pub(crate) use records::{PendingEvents, QueueChanges, QueueContents, RowId, StoredJob};
pub(crate) use reserve::ReserveUse;
use stock_queue::StockQueue;
pub(crate) use takeover::{JobQueueLogSettings, import_obstacle};

/// The database's name in `SPOOL`. `condor_preen` removes what it does not know, and spares names that start like this.
pub(crate) const QUEUE_FILE: &str = "job_queue.log.sqlite";

pub(crate) struct QueueDb {
    file: QueueFile,
    /// `None` if `JOB_QUEUE_LOG` is set to nothing.
    stock: Option<StockQueue>,
}

impl QueueDb {
    /// Creates the database if there is none, and takes over the jobs that a stock schedd has left in `log`.
    pub(crate) fn open(path: &Path, log: Option<&JobQueueLogSettings>) -> Result<(Self, QueueContents), QueueDbError> {
        let (mut file, mut contents) = QueueFile::open(path)?;
        let mut stock = None;
        if let Some(log) = log {
            let history = takeover::take_over(&log.path, &mut file, &mut contents)?;
            stock = Some(StockQueue::start(log, history, &mut file, &contents)?);
        }
        file.finish_opening();
        Ok((Self { file, stock }, contents))
    }

    /// Saves all of the changes or none. They are durable when it returns.
    pub(crate) fn save(&mut self, all: &[&QueueChanges], reserve: ReserveUse) -> Result<(), QueueDbError> {
        if reserve == ReserveUse::MustBeWhole {
            self.file.fill_reserve().map_err(|why| QueueDbError::write(self.file.path(), why))?;
        }
        if all.iter().any(|changes| changes.has_rows()) {
            if let Some(stock) = &mut self.stock {
                let prepared = stock.before_save(all);
                // What the schedd has already done must be saved in any case. Only a user's request can be refused.
                if reserve == ReserveUse::MustBeWhole {
                    prepared?;
                }
            }
            self.file.save(all, reserve)?;
        } else if all.iter().all(|changes| changes.status_changes.is_empty()) {
            if let Some(stock) = &mut self.stock {
                stock.catch_up_live_log(&mut self.file);
            }
            return Ok(());
        }
        if let Some(stock) = &mut self.stock {
            stock.after_save(all, &mut self.file);
        }
        Ok(())
    }

    pub(crate) fn has_whole_reserve(&self) -> bool {
        self.file.has_whole_reserve()
    }

    /// Leaves the jobs where a stock schedd would find them, on a host that has had one.
    pub(crate) fn close(self) -> Result<(), QueueDbError> {
        self.stock.map_or(Ok(()), |stock| stock.hand_over(&self.file))
    }
}
