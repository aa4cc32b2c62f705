//! The SQLite file: opening it, noticing that it has lost something, and saving to it on a disk that may be full.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rusqlite::config::DbConfig;
use tracing::{error, warn};

use super::error::{CONSENT_EXTENSION, QueueDbError, QueueLoss};
use super::records::{ClusterIdentity, QueueChanges, QueueContents};
use super::reserve::{DiskReserve, ReserveUse};
use super::save_count::{SaveCountFile, SaveCounters};
use super::tables::{self, DamagedRow, FORMAT_VERSION, MIGRATIONS};

/// The exclusive lock keeps a second schedd out, and lets the file be read on a full disk.
const PRAGMAS: &str = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                       PRAGMA journal_size_limit = 8388608";

pub(super) struct QueueFile {
    path: PathBuf,
    connection: Connection,
    counters: SaveCounters,
    save_count: SaveCountFile,
    reserve: DiskReserve,
    /// Whether it had never been saved to when it was opened.
    is_new: bool,
}

impl QueueFile {
    /// Refuses a file that has lost anything that was acknowledged, unless the administrator has consented.
    pub(super) fn open(path: &Path) -> Result<(Self, QueueContents), QueueDbError> {
        let unreadable = |why| QueueDbError::read(path, why);
        let (save_count, counted) = SaveCountFile::open(path);
        let acknowledged = counted.unwrap_or_default();
        // This comes first, since SQLite removes the journal of an empty file.
        let is_empty = is_missing_or_empty(path);
        if is_empty && (acknowledged.saves > 0 || has_journal(path)) {
            require_consent(path, QueueLoss::Everything)?;
        }
        let connection = connect(path)?;
        migrate(&connection, path)?;
        let counters = tables::read_counters(&connection).map_err(unreadable)?;
        let lost_saves = acknowledged.saves - counters.saves;
        if !is_empty && lost_saves > 0 {
            require_consent(path, QueueLoss::Saves(lost_saves))?;
        } else if counted.is_none() && counters.saves > 0 {
            warn!("the count of saves beside {} is missing or damaged, so lost saves cannot be told", path.display());
        }
        let (mut contents, damaged) = tables::load(&connection).map_err(unreadable)?;
        if let Some(loss) = lost_rows(&damaged) {
            require_consent(path, loss)?;
            for row in &damaged {
                error!("{row} is lost");
            }
        }
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map_err(unreadable)?;

        let is_new = counters.saves == 0 && contents.jobs.is_empty();
        let reserve = DiskReserve::open(path);
        let mut file = Self { path: path.into(), connection, counters, save_count, reserve, is_new };
        if !damaged.is_empty() || lost_saves > 0 {
            // The ids of lost jobs are not given out again.
            contents.next_cluster = contents.next_cluster.max(acknowledged.next_cluster);
            file.counters.saves = counters.saves.max(acknowledged.saves);
            let changes = QueueChanges { next_cluster: contents.next_cluster, ..QueueChanges::default() };
            file.save_without_rows(&[&changes], &damaged, ReserveUse::All)?;
        }
        // Consent is for one loss. There is usually no such file.
        let _ = fs::remove_file(path.with_added_extension(CONSENT_EXTENSION));
        Ok((file, contents))
    }

    /// Makes the files beside the database. It comes after an import, which may need their room.
    pub(super) fn finish_opening(&mut self) {
        self.save_count.record(self.counters);
        // On a full disk the schedd starts all the same, and fills the reserve before it takes new jobs.
        let _ = self.reserve.fill();
    }

    /// Saves all of the changes in one transaction, which is durable when it returns.
    pub(super) fn save(&mut self, all: &[&QueueChanges], reserve: ReserveUse) -> Result<(), QueueDbError> {
        self.save_without_rows(all, &[], reserve)
    }

    /// Reads the queue again. Rows that were damaged at the start are gone by now, so any other is an error.
    pub(super) fn load(&self) -> Result<QueueContents, QueueDbError> {
        let (contents, damaged) = tables::load(&self.connection).map_err(|why| QueueDbError::read(&self.path, why))?;
        match lost_rows(&damaged) {
            Some(loss) => Err(QueueDbError::Incomplete { path: self.path.clone(), loss }),
            None => Ok(contents),
        }
    }

    pub(super) fn imported_clusters(&self) -> Result<BTreeSet<ClusterIdentity>, QueueDbError> {
        tables::read_imported(&self.connection).map_err(|why| QueueDbError::read(&self.path, why))
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn counters(&self) -> SaveCounters {
        self.counters
    }

    pub(super) fn is_new(&self) -> bool {
        self.is_new
    }

    pub(super) fn has_whole_reserve(&self) -> bool {
        self.reserve.is_whole()
    }

    pub(super) fn fill_reserve(&mut self) -> io::Result<()> {
        self.reserve.fill()
    }

    #[cfg(test)]
    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    /// As [`Self::save`], and deletes the damaged rows in the same transaction.
    fn save_without_rows(
        &mut self,
        all: &[&QueueChanges],
        damaged: &[DamagedRow],
        reserve: ReserveUse,
    ) -> Result<(), QueueDbError> {
        eyrie_host::disk::before_write(&self.path).map_err(|why| QueueDbError::write(&self.path, why))?;
        let next_cluster = all.iter().map(|changes| changes.next_cluster).fold(self.counters.next_cluster, u32::max);
        let counters = SaveCounters { saves: self.counters.saves + 1, next_cluster };
        let mut is_first_try = true;
        while let Err(why) = tables::write(&mut self.connection, all, damaged, counters) {
            // The journal's space can then be used again, which on a full disk may be the only space there is.
            let is_checkpointed = self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)").is_ok();
            let may_reuse_journal = is_checkpointed && is_first_try && reserve.may_draw_on_reserve();
            if !may_reuse_journal && !self.reserve.release(reserve) {
                return Err(QueueDbError::write(&self.path, why));
            }
            is_first_try = false;
        }
        self.counters = counters;
        self.save_count.record(counters);
        Ok(())
    }
}

fn require_consent(path: &Path, loss: QueueLoss) -> Result<(), QueueDbError> {
    if !path.with_added_extension(CONSENT_EXTENSION).exists() {
        return Err(QueueDbError::Incomplete { path: path.into(), loss });
    }
    error!("the queue in {} is damaged: {loss}. The schedd starts with what is left", path.display());
    Ok(())
}

fn lost_rows(damaged: &[DamagedRow]) -> Option<QueueLoss> {
    Some(QueueLoss::Rows { count: damaged.len(), first: damaged.first()?.to_string() })
}

fn is_missing_or_empty(path: &Path) -> bool {
    match fs::metadata(path) {
        Ok(found) => found.len() == 0,
        Err(why) => why.kind() == ErrorKind::NotFound,
    }
}

fn has_journal(path: &Path) -> bool {
    let mut journal = path.as_os_str().to_owned();
    journal.push("-wal");
    fs::metadata(journal).is_ok_and(|found| found.len() > 0)
}

fn connect(path: &Path) -> Result<Connection, QueueDbError> {
    // The file holds claim ids, and SQLite gives its other files the same mode. An existing file is not opened here,
    // since closing it would drop the locks that this process has on it.
    if let Err(why) = File::options().write(true).create_new(true).mode(0o600).open(path)
        && why.kind() != ErrorKind::AlreadyExists
    {
        return Err(QueueDbError::Read { path: path.into(), why: why.into() });
    }
    let unreadable = |why| QueueDbError::read(path, why);
    let connection = Connection::open(path).map_err(unreadable)?;
    // A damaged journal stays as it is found, for whoever would salvage it.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(unreadable)?;
    connection.execute_batch(PRAGMAS).map_err(unreadable)?;
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).map_err(unreadable)?;
    if verdict != "ok" {
        return Err(QueueDbError::Corrupt { path: path.into(), why: verdict.replace('\n', " ").into() });
    }
    Ok(connection)
}

/// Brings the file to the present format.
fn migrate(connection: &Connection, path: &Path) -> Result<(), QueueDbError> {
    let found: i64 = connection
        .pragma_query_value(None, "user_version", |row| row.get(0))
        .map_err(|why| QueueDbError::read(path, why))?;
    match usize::try_from(found) {
        Ok(FORMAT_VERSION) => Ok(()),
        Ok(version) if version < MIGRATIONS.len() => {
            tables::migrate_from(connection, version).map_err(|why| QueueDbError::write(path, why))
        }
        _ => Err(QueueDbError::Newer { path: path.into(), found, known: FORMAT_VERSION }),
    }
}
