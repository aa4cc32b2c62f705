//! Looking after the files that a stock schedd would start from, `JOB_QUEUE_LOG` and `spool_version`, so that one that
//! starts after a crash or a stop of Eyrie's neither runs a job twice nor removes a job's files.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use eyrie_queue::UserRecords;
use tracing::{error, warn};

use super::error::QueueDbError;
use super::export;
use super::live_log::LiveLog;
use super::log_writer::sync_folder;
use super::queue_file::QueueFile;
use super::records::{QueueChanges, QueueContents};
use super::spool_version::SpoolVersion;
use super::takeover::{JobQueueLogSettings, StockHistory};

/// A stock schedd that starts after a crash of Eyrie's begins about this far past Eyrie's cluster ids.
const CLUSTER_IDS_AHEAD: u32 = 1000;

pub(super) struct StockQueue {
    /// `JOB_QUEUE_LOG`
    path: PathBuf,
    log: LogWhileRunning,
    spool_version: SpoolVersion,
}

/// What `JOB_QUEUE_LOG` holds while Eyrie runs.
enum LogWhileRunning {
    /// The host has never had the file, and gets none.
    Absent,
    /// The users and a next cluster id, so that a stock schedd keeps the same users out and repeats no id.
    WithoutJobs {
        next_cluster: u32,
        users: UserRecords,
    },
    Live(LiveLog),
}

impl StockQueue {
    /// Leaves no job in `JOB_QUEUE_LOG` that a stock schedd could start, since they are about to run here.
    pub(super) fn start(
        settings: &JobQueueLogSettings,
        history: StockHistory,
        file: &mut QueueFile,
        contents: &QueueContents,
    ) -> Result<Self, QueueDbError> {
        let path = &settings.path;
        let log = match history {
            _ if settings.is_live => LogWhileRunning::Live(LiveLog::new(path, contents)),
            StockHistory::NeverHadLog => LogWhileRunning::Absent,
            StockHistory::HadLog => LogWhileRunning::WithoutJobs { next_cluster: 0, users: contents.users.clone() },
        };
        let mut stock = Self { path: path.clone(), log, spool_version: SpoolVersion::read(file.path(), contents) };
        if let Err(why) = stock.rewrite_log(file) {
            error!("{}", QueueDbError::export(path, why));
            // A removal needs no room.
            match fs::remove_file(path).and_then(|()| sync_folder(path)) {
                Err(why) if why.kind() != ErrorKind::NotFound => return Err(QueueDbError::export(path, why)),
                _ => {}
            }
        }
        stock.update_spool_version(&[]);
        Ok(stock)
    }

    pub(super) fn before_save(&mut self, all: &[&QueueChanges]) -> Result<(), QueueDbError> {
        self.spool_version.before_save(all).map_err(|why| QueueDbError::write(self.spool_version.path(), why))
    }

    /// Failures are logged, and fail no save.
    pub(super) fn after_save(&mut self, saved: &[&QueueChanges], file: &mut QueueFile) {
        match &mut self.log {
            LogWhileRunning::Absent => {}
            LogWhileRunning::WithoutJobs { next_cluster, users } => {
                let new_users = saved.iter().rev().find_map(|changes| changes.users.as_ref());
                if let Some(new_users) = new_users {
                    *users = new_users.clone();
                }
                let is_stale = new_users.is_some() || file.counters().next_cluster > *next_cluster;
                if is_stale && let Err(why) = self.rewrite_log(file) {
                    error!("{}", QueueDbError::export(&self.path, why));
                }
            }
            LogWhileRunning::Live(log) => {
                if log.is_up_to_date() && !file.has_whole_reserve() {
                    // The room that the reserve has given back is for the database.
                    log.fall_behind(&ErrorKind::StorageFull.into());
                }
                log.append(saved);
                self.catch_up_live_log(file);
            }
        }
        self.update_spool_version(saved);
    }

    /// Writes the live log anew if it is due for that.
    pub(super) fn catch_up_live_log(&mut self, file: &mut QueueFile) {
        if matches!(&self.log, LogWhileRunning::Live(log) if log.needs_rewrite())
            && let Err(why) = self.rewrite_log(file)
            && let LogWhileRunning::Live(log) = &mut self.log
        {
            log.fall_behind(&why);
        }
    }

    /// Writes the whole queue for a stock schedd to go on from, and lets one start.
    pub(super) fn hand_over(mut self, file: &QueueFile) -> Result<(), QueueDbError> {
        if matches!(self.log, LogWhileRunning::Absent) {
            return Ok(());
        }
        let contents = file.load()?;
        for number in export::clusters_kept_back(&contents) {
            warn!("cluster {number} has EC2 instances, so a stock schedd would not get it; it waits in Eyrie's queue");
        }
        export::write_with_jobs(&self.path, &contents, file.counters().saves)
            .map_err(|why| QueueDbError::export(&self.path, why))?;
        self.spool_version.open_to_stock().map_err(|why| QueueDbError::export(self.spool_version.path(), why))
    }

    fn rewrite_log(&mut self, file: &mut QueueFile) -> io::Result<()> {
        match &mut self.log {
            LogWhileRunning::Absent => Ok(()),
            LogWhileRunning::WithoutJobs { next_cluster, users } => {
                *next_cluster = file.counters().next_cluster.saturating_add(CLUSTER_IDS_AHEAD);
                export::write_without_jobs(&self.path, *next_cluster, users)
            }
            LogWhileRunning::Live(log) => {
                file.fill_reserve()?;
                self.spool_version.close_for_live_log()?;
                log.rewrite()
            }
        }
    }

    /// After a failure the next save tries again.
    fn update_spool_version(&mut self, saved: &[&QueueChanges]) {
        if let Err(why) = self.spool_version.after_save(saved) {
            error!("cannot write {}: {why}; check the disk", self.spool_version.path().display());
        }
    }
}
