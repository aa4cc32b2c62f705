//! The queue on disk, in SQLite.
//!
//! An ad is `Name = value` lines. A job has only the lines that differ from its cluster's.

mod export;
mod import;
mod live_log;
mod log_writer;
mod reserve;
mod save_count;
mod spool_version;
mod tables;
mod takeover;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::{Ad, Attribute, split_line};
use live_log::LiveLog;
use reserve::Reserve;
pub(crate) use reserve::Room;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};
use save_count::{Counters, SaveCount};
use spool_version::SpoolVersion;
use tables::{DamagedRow, MIGRATIONS, VERSION};
use takeover::StockQueue;
pub(crate) use takeover::{JobQueueLogSettings, import_obstacle};
use tracing::{error, warn};

use crate::job::JobId;
use crate::order::Order;
use crate::post::Letter;
use crate::users::UserRecords;

/// The exclusive lock keeps a second schedd out, and lets the file be read on a full disk.
const PRAGMAS: &str = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                       PRAGMA journal_size_limit = 8388608";
/// The extension of the file by which the administrator agrees to start with what damage has left.
const CONSENT: &str = "accept-loss";

pub(crate) struct QueueDb {
    path: PathBuf,
    connection: Connection,
    counters: Counters,
    save_count: SaveCount,
    reserve: Reserve,
    /// Only on a host that has had a stock schedd.
    stock: Option<StockQueue>,
    /// `None` if `JOB_QUEUE_LOG` is set to nothing.
    spool_version: Option<SpoolVersion>,
    /// Only with `EYRIE_WRITE_JOB_QUEUE_LOG`.
    live_log: Option<LiveLog>,
}

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) next_cluster: u32,
    /// Where the schedd listened when it last started; empty if that is not known.
    pub(crate) address: String,
    pub(crate) clusters: BTreeMap<u32, Ad>,
    pub(crate) jobs: Vec<(JobId, Ad, Option<Arc<str>>)>,
    /// With a job or without.
    pub(crate) claims: Vec<(i64, Arc<str>)>,
    /// Events that may or may not have reached their logs.
    pub(crate) letters: Vec<(i64, Letter)>,
    /// Those whose effects are not among the jobs yet, oldest first.
    pub(crate) orders: Vec<(i64, Order)>,
    pub(crate) users: UserRecords,
}

/// One transaction's worth.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) next_cluster: u32,
    pub(crate) address: Option<String>,
    /// `None` for one that is gone.
    pub(crate) clusters: Vec<(u32, Option<Ad>)>,
    pub(crate) jobs: Vec<(JobId, Option<Row>)>,
    /// For the live log alone: each job's ad just after each change of its `JobStatus`, in order.
    pub(crate) status_changes: Vec<(JobId, Ad)>,
    pub(crate) claims: Vec<(i64, Option<Arc<str>>)>,
    pub(crate) letters: Vec<(i64, Letter)>,
    pub(crate) delivered: Vec<i64>,
    pub(crate) orders: Vec<(i64, Order)>,
    pub(crate) carried_out: Vec<i64>,
    /// All of them, if any has changed.
    pub(crate) users: Option<UserRecords>,
    /// The clusters that were seen in a stock schedd's queue, each with its `QDate`.
    pub(crate) imported: Vec<(u32, i64)>,
    pub(crate) damaged: Vec<DamagedRow>,
}

pub(crate) struct Row {
    pub(crate) ad: Ad,
    pub(crate) cluster: Ad,
    pub(crate) claim: Option<Arc<str>>,
}

#[derive(Debug, thiserror::Error)]
pub enum QueueDbError {
    #[error(
        "the queue in {} has format version {found}, and this Eyrie knows versions up to {VERSION}; run the newer Eyrie \
         that wrote it", .path.display()
    )]
    Newer { path: PathBuf, found: i64 },
    #[error("another schedd is using the queue in {}; stop it, or give this one a SPOOL of its own", .path.display())]
    InUse { path: PathBuf },
    #[error("cannot read the queue in {}: {why}; check that the daemon's user may write to that folder", .path.display())]
    Read { path: PathBuf, why: String },
    #[error(
        "the queue in {0} is damaged: {loss}. Jobs that were acknowledged may be missing, and finished ones may run again. \
         Restore it and its -wal file, or create the file {0}.{CONSENT} to start with what is left", .path.display()
    )]
    Incomplete { path: PathBuf, loss: String },
    #[error(
        "the queue in {0} is damaged: {why}. Restore it and its -wal file, or move both away and create the file \
         {0}.{CONSENT} to start with an empty queue", .path.display()
    )]
    Corrupt { path: PathBuf, why: String },
    #[error("cannot save the queue in {}: {why}; check the disk", .path.display())]
    Write { path: PathBuf, why: String },
    #[error(
        "cannot import stock's queue from {}: {why}; nothing was imported. Put that right. Setting JOB_QUEUE_LOG to \
         nothing starts the schedd without that queue, but any job that Eyrie had handed over to it then runs again", .path.display()
    )]
    Import { path: PathBuf, why: String },
    #[error(
        "a stock schedd has gone on from {}, which was only a copy of Eyrie's queue, so both have the same jobs; nothing \
         was imported. To keep Eyrie's queue, move that file away. To keep HTCondor's, move away the files whose names \
         begin with {}", .stock.display(), .own.display()
    )]
    Diverged { own: PathBuf, stock: PathBuf },
    #[error("cannot write {}, which a stock schedd would start from: {why}; check the disk", .path.display())]
    Export { path: PathBuf, why: io::Error },
}

impl QueueDb {
    /// Creates the file if there is none, and takes over the jobs that `stock_queue` has.
    pub(crate) fn open(
        path: &Path,
        stock_queue: Option<&JobQueueLogSettings>,
    ) -> Result<(Self, Contents), QueueDbError> {
        let consent = path.with_added_extension(CONSENT);
        let put_up_with = |loss: String| {
            if !consent.exists() {
                return Err(QueueDbError::Incomplete { path: path.into(), loss });
            }
            error!("the queue in {} is damaged: {loss}. The schedd starts with what is left", path.display());
            Ok(())
        };
        let (save_count, counted) = SaveCount::open(path);
        let acknowledged = counted.unwrap_or_default();
        // This comes first, since SQLite removes the journal of an empty file.
        let is_empty = fs::metadata(path).map_or_else(|why| why.kind() == io::ErrorKind::NotFound, |it| it.len() == 0);
        let mut journal = path.as_os_str().to_owned();
        journal.push("-wal");
        if is_empty && (acknowledged.saves > 0 || fs::metadata(journal).is_ok_and(|it| it.len() > 0)) {
            put_up_with("the file is missing or empty".into())?;
        }
        let failed = |why| read_failure(path, why);
        let connection = connect(path)?;
        migrate(&connection, path)?;
        let counters = tables::counters(&connection).map_err(failed)?;
        if !is_empty && counters.saves < acknowledged.saves {
            put_up_with(format!("it lacks the last {} of its saves", acknowledged.saves - counters.saves))?;
        } else if counted.is_none() && counters.saves > 0 {
            warn!("the count of saves beside {} is missing or damaged, so lost saves cannot be told", path.display());
        }
        let (mut contents, damaged) = tables::load(&connection).map_err(failed)?;
        if let Some(first) = damaged.first() {
            put_up_with(format!("{} of its rows are not as they were written, first that of {first}", damaged.len()))?;
            damaged.iter().for_each(|row| error!("{row} is lost"));
        }
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false).map_err(failed)?;

        let is_new = counters.saves == 0 && contents.jobs.is_empty();
        let reserve = Reserve::open(path);
        let mut ledger = Self {
            path: path.into(),
            connection,
            counters,
            save_count,
            reserve,
            stock: None,
            spool_version: None,
            live_log: None,
        };
        if !damaged.is_empty() || counters.saves < acknowledged.saves {
            // The ids of lost jobs are not given out again.
            contents.next_cluster = contents.next_cluster.max(acknowledged.next_cluster);
            ledger.counters.saves = counters.saves.max(acknowledged.saves);
            let changes = Changes { next_cluster: contents.next_cluster, damaged, ..Changes::default() };
            ledger.save(&[&changes], Room::AllOfReserve)?;
        }
        // Consent is for one loss. There is usually no such file.
        let _ = fs::remove_file(&consent);
        if let Some(stock_queue) = stock_queue {
            contents = ledger.take_over(stock_queue, contents, is_new)?;
            ledger.spool_version = Some(SpoolVersion::read(path, &contents));
            ledger.live_log = stock_queue.is_live.then(|| LiveLog::new(&stock_queue.path, &contents));
            ledger.replace_stock_queue(contents.next_cluster)?;
            ledger.update_spool_version(&[]);
        }
        ledger.save_count.record(ledger.counters);
        // On a full disk the schedd starts all the same, and fills it before it takes new jobs.
        let _ = ledger.reserve.fill();
        Ok((ledger, contents))
    }

    /// All of them or none. They are durable when it returns.
    pub(crate) fn save(&mut self, all: &[&Changes], room: Room) -> Result<(), QueueDbError> {
        if room == Room::BesideReserve {
            self.reserve.fill().map_err(|why| QueueDbError::Write { path: self.path.clone(), why: why.to_string() })?;
        }
        if all.iter().all(|changes| changes.is_empty()) {
            self.update_live_log(all);
            return Ok(());
        }
        eyrie_host::disk::before_write(&self.path)
            .map_err(|why| QueueDbError::Write { path: self.path.clone(), why: why.to_string() })?;
        if let Some(version) = &mut self.spool_version {
            let closed = version.close_for(all);
            // What the schedd has already done must be saved in any case. Only a user's request can be refused.
            if let Err(why) = closed
                && room == Room::BesideReserve
            {
                return Err(QueueDbError::Write { path: version.path().into(), why: why.to_string() });
            }
        }
        let next_cluster = all.iter().map(|changes| changes.next_cluster).fold(self.counters.next_cluster, u32::max);
        let counters = Counters { saves: self.counters.saves + 1, next_cluster };
        let mut is_retry = false;
        while let Err(why) = tables::write(&mut self.connection, all, counters) {
            // The journal's space can then be used again, which on a full disk may be the only space there is.
            let has_made_room = self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)").is_ok() && !is_retry;
            is_retry = true;
            if !(has_made_room && room.reaches_reserve() || self.reserve.release(room)) {
                return Err(QueueDbError::Write { path: self.path.clone(), why: why.to_string() });
            }
        }
        self.counters = counters;
        self.save_count.record(counters);
        if self.live_log.is_some() {
            self.update_live_log(all);
        } else if let Some(stock) = &mut self.stock {
            stock.keep_up(next_cluster, all.iter().rev().find_map(|changes| changes.users.as_ref()));
        }
        self.update_spool_version(all);
        Ok(())
    }

    /// A failure is logged, and fails no save.
    fn update_live_log(&mut self, saved: &[&Changes]) {
        let Some(log) = &mut self.live_log else { return };
        if !self.reserve.is_whole() && log.is_up_to_date() {
            // The room that the reserve has given back is for the database.
            log.fall_behind(&io::ErrorKind::StorageFull.into());
        }
        log.append(saved);
        if log.needs_rewrite()
            && let Err(why) = self.rewrite_live_log()
            && let Some(log) = &mut self.live_log
        {
            log.fall_behind(&why);
        }
    }

    fn rewrite_live_log(&mut self) -> io::Result<()> {
        let Some((log, version)) = self.live_log.as_mut().zip(self.spool_version.as_mut()) else { return Ok(()) };
        self.reserve.fill()?;
        version.close_for_live_log()?;
        log.rewrite()
    }

    /// A failure is logged, and the next save tries again.
    fn update_spool_version(&mut self, saved: &[&Changes]) {
        if let Some(version) = &mut self.spool_version
            && let Err(why) = version.follow(saved)
        {
            error!("cannot write {}: {why}; check the disk", version.path().display());
        }
    }

    pub(crate) fn has_whole_reserve(&self) -> bool {
        self.reserve.is_whole()
    }

    /// Leaves the jobs where a stock schedd would find them, on a host that has had one.
    pub(crate) fn close(self) -> Result<(), QueueDbError> {
        let Some(stock) = &self.stock else { return Ok(()) };
        let (contents, damaged) = tables::load(&self.connection).map_err(|why| read_failure(&self.path, why))?;
        if let Some(row) = damaged.first() {
            return Err(QueueDbError::Incomplete { path: self.path, loss: format!("{row} is not as it was written") });
        }
        stock.hand_over(&contents, self.counters.saves)?;
        let Some(mut version) = self.spool_version else { return Ok(()) };
        version.open_to_stock().map_err(|why| QueueDbError::Export { path: version.path().into(), why })
    }
}

fn connect(path: &Path) -> Result<Connection, QueueDbError> {
    // It holds claim ids, and SQLite gives its other files the same mode. Closing an old one would drop its locks.
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(why) if why.kind() != io::ErrorKind::AlreadyExists => {
            return Err(QueueDbError::Read { path: path.into(), why: why.to_string() });
        }
        _ => {}
    }
    let failed = |why| read_failure(path, why);
    let connection = Connection::open(path).map_err(failed)?;
    // A damaged journal stays as it is found, for whoever would salvage it.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(failed)?;
    connection.execute_batch(PRAGMAS).map_err(failed)?;
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).map_err(failed)?;
    if verdict != "ok" {
        return Err(QueueDbError::Corrupt { path: path.into(), why: verdict.replace('\n', " ") });
    }
    Ok(connection)
}

/// Brings the file to the present format.
fn migrate(connection: &Connection, path: &Path) -> Result<(), QueueDbError> {
    let failed = |why| read_failure(path, why);
    let found: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    let steps = usize::try_from(found).ok().and_then(|found| MIGRATIONS.get(found..));
    let steps = steps.ok_or_else(|| QueueDbError::Newer { path: path.into(), found })?;
    if !steps.is_empty() {
        let migrated = connection.unchecked_transaction().and_then(|transaction| {
            steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
            if found == 1 {
                tables::drop_unproved_attributes(&transaction)?;
            }
            transaction.pragma_update(None, "user_version", VERSION as i64)?;
            transaction.commit()
        });
        migrated.map_err(|why| QueueDbError::Write { path: path.into(), why: why.to_string() })?;
    }
    Ok(())
}

fn read_failure(path: &Path, why: rusqlite::Error) -> QueueDbError {
    let path = path.into();
    match why.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => QueueDbError::InUse { path },
        None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
            QueueDbError::Corrupt { path, why: why.to_string() }
        }
        Some(_) => QueueDbError::Read { path, why: why.to_string() },
    }
}

impl Changes {
    fn is_empty(&self) -> bool {
        let rows = self.clusters.len() + self.jobs.len() + self.claims.len() + self.letters.len() + self.orders.len();
        let marks = self.delivered.len() + self.carried_out.len() + self.imported.len() + self.damaged.len();
        rows + marks == 0 && self.next_cluster == 0 && self.address.is_none() && self.users.is_none()
    }
}

pub(crate) fn lines<'a>(attributes: impl IntoIterator<Item = Attribute<'a>>) -> String {
    let mut text = String::with_capacity(2048);
    for attribute in attributes {
        text.extend([attribute.name().as_str(), " = "]);
        match attribute.text() {
            value if value.contains('\n') => text += &value.replace('\n', " "),
            value => text += value,
        }
        text.push('\n');
    }
    text
}

pub(crate) fn with_lines(base: Option<&Ad>, text: &str) -> Ad {
    let mut ad = base.map_or_else(Ad::builder, Ad::edit);
    text.split('\n').filter_map(split_line).for_each(|(name, value)| _ = ad.set_text(name, value));
    ad.build()
}
