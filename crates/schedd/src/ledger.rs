//! The queue on disk, in SQLite.
//!
//! An ad is `Name = value` lines. A job has only the lines that differ from its cluster's.

mod import;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::{Ad, Attribute, split_line};
use rusqlite::{Connection, ErrorCode, Transaction, params};

use crate::job::JobId;
use crate::post::Letter;

/// Step `n` takes a file from format version `n` to `n + 1`. SQLite's `user_version` holds the version.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE counter (next_cluster INTEGER NOT NULL) STRICT;
    INSERT INTO counter VALUES (1);
    CREATE TABLE clusters (id INTEGER PRIMARY KEY, ad TEXT NOT NULL) STRICT;
    CREATE TABLE jobs (id INTEGER PRIMARY KEY, ad TEXT NOT NULL, claim TEXT) STRICT;
    CREATE TABLE claims (id INTEGER PRIMARY KEY, claim TEXT NOT NULL) STRICT;
    CREATE TABLE letters (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, path TEXT NOT NULL, text TEXT NOT NULL) STRICT;
"];
const VERSION: usize = MIGRATIONS.len();

/// The exclusive lock keeps a second schedd out, and lets the file be read on a full disk.
const PRAGMAS: &str = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                       PRAGMA journal_size_limit = 8388608";

pub(crate) struct Ledger {
    path: PathBuf,
    connection: Connection,
    next_cluster: u32,
}

#[derive(Default)]
pub(crate) struct Contents {
    pub(crate) next_cluster: u32,
    pub(crate) clusters: BTreeMap<u32, Ad>,
    pub(crate) jobs: Vec<(JobId, Ad, Option<Arc<str>>)>,
    /// With a job or without.
    pub(crate) claims: Vec<(i64, Arc<str>)>,
    /// Events that may or may not have reached their logs.
    pub(crate) letters: Vec<(i64, Letter)>,
}

/// One transaction's worth.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) next_cluster: u32,
    /// `None` for one that is gone.
    pub(crate) clusters: Vec<(u32, Option<Ad>)>,
    pub(crate) jobs: Vec<(JobId, Option<Row>)>,
    pub(crate) claims: Vec<(i64, Option<Arc<str>>)>,
    pub(crate) letters: Vec<(i64, Letter)>,
    pub(crate) delivered: Vec<i64>,
}

pub(crate) struct Row {
    pub(crate) ad: Ad,
    pub(crate) cluster: Ad,
    pub(crate) claim: Option<Arc<str>>,
}

#[derive(Debug, thiserror::Error)]
pub enum LedgerError {
    #[error(
        "the queue in {} has format version {found}, and this Eyrie knows versions up to {VERSION}; run the newer Eyrie \
         that wrote it", .path.display()
    )]
    Newer { path: PathBuf, found: i64 },
    #[error("another schedd is using the queue in {}; stop it, or give this one a SPOOL of its own", .path.display())]
    InUse { path: PathBuf },
    #[error(
        "cannot read the queue in {}: {why}; check that the daemon's user may write to that folder, or move a damaged \
         file away to start with an empty queue", .path.display()
    )]
    Read { path: PathBuf, why: String },
    #[error("cannot save the queue in {}: {why}; check the disk", .path.display())]
    Write { path: PathBuf, why: rusqlite::Error },
    #[error(
        "cannot import stock's queue from {}: {why}; nothing was imported. Mend the file, or set JOB_QUEUE_LOG to \
         nothing to start with an empty queue", .path.display()
    )]
    Import { path: PathBuf, why: String },
}

impl Ledger {
    /// Creates the file if there is none, with the jobs of `stock_queue` if there are any.
    pub(crate) fn open(path: &Path, stock_queue: Option<&Path>) -> Result<(Self, Contents), LedgerError> {
        let unreadable = |why: String| LedgerError::Read { path: path.into(), why };
        let failed = |why: rusqlite::Error| match why.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy) => LedgerError::InUse { path: path.into() },
            _ => unreadable(why.to_string()),
        };
        // It holds claim ids, and SQLite gives its other files the same mode. Closing an old one would drop its locks.
        match File::options().write(true).create_new(true).mode(0o600).open(path) {
            Err(why) if why.kind() != std::io::ErrorKind::AlreadyExists => return Err(unreadable(why.to_string())),
            _ => {}
        }
        let mut connection = Connection::open(path).map_err(failed)?;
        connection.execute_batch(PRAGMAS).map_err(failed)?;
        let found: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
        let steps = usize::try_from(found).ok().and_then(|found| MIGRATIONS.get(found..));
        let steps = steps.ok_or_else(|| LedgerError::Newer { path: path.into(), found })?;
        // It outlasts a damaged queue that is moved away, whose successor must not run the same old jobs again.
        let mark = path.with_added_extension("imported");
        if !steps.is_empty() {
            let imported =
                stock_queue.filter(|_| found == 0 && !mark.exists()).map(import::read).transpose()?.flatten();
            let migrated = connection.transaction().and_then(|transaction| {
                steps.iter().try_for_each(|step| transaction.execute_batch(step))?;
                imported.iter().try_for_each(|changes| changes.write(&transaction, 0))?;
                transaction.pragma_update(None, "user_version", VERSION as i64)?;
                transaction.commit()
            });
            migrated.map_err(failed)?;
        }
        if stock_queue.is_some_and(Path::exists) && !mark.exists() {
            File::create(&mark).map_err(|why| unreadable(format!("{}: {why}", mark.display())))?;
        }
        let contents = load(&connection).map_err(failed)?;
        Ok((Self { path: path.into(), connection, next_cluster: contents.next_cluster }, contents))
    }

    /// All of them or none. They are durable when it returns.
    pub(crate) fn save(&mut self, all: &[&Changes]) -> Result<(), LedgerError> {
        let saved = self.connection.transaction().and_then(|transaction| {
            let mut next_cluster = self.next_cluster;
            for changes in all {
                changes.write(&transaction, next_cluster)?;
                next_cluster = next_cluster.max(changes.next_cluster);
            }
            transaction.commit().map(|()| next_cluster)
        });
        if saved.is_err() {
            // The log's space can then be used again, which on a full disk is the only space there is.
            let _ = self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)");
        }
        self.next_cluster = saved.map_err(|why| LedgerError::Write { path: self.path.clone(), why })?;
        Ok(())
    }
}

impl Changes {
    pub(crate) fn is_empty(&self) -> bool {
        self.clusters.len() + self.jobs.len() + self.claims.len() + self.letters.len() + self.delivered.len() == 0
    }

    fn write(&self, to: &Transaction, saved_next_cluster: u32) -> rusqlite::Result<()> {
        let run = |sql, values: &[&dyn rusqlite::ToSql]| to.prepare_cached(sql)?.execute(values).map(drop);
        if self.next_cluster > saved_next_cluster {
            run("UPDATE counter SET next_cluster = ?", params![self.next_cluster])?;
        }
        for (number, ad) in &self.clusters {
            match ad {
                Some(ad) => run("REPLACE INTO clusters VALUES (?, ?)", params![number, lines(ad.iter())])?,
                None => run("DELETE FROM clusters WHERE id = ?", params![number])?,
            }
        }
        for (id, row) in &self.jobs {
            let key = i64::from(id.cluster) << 32 | i64::from(id.proc);
            match row {
                Some(Row { ad, cluster, claim }) => run(
                    "REPLACE INTO jobs VALUES (?, ?, ?)",
                    params![key, lines(ad.beyond(cluster)), claim.as_deref()],
                )?,
                None => run("DELETE FROM jobs WHERE id = ?", params![key])?,
            }
        }
        for (number, claim) in &self.claims {
            match claim {
                Some(claim) => run("REPLACE INTO claims VALUES (?, ?)", params![number, &**claim])?,
                None => run("DELETE FROM claims WHERE id = ?", params![number])?,
            }
        }
        for (number, Letter { owner, path, text }) in &self.letters {
            run("REPLACE INTO letters VALUES (?, ?, ?, ?)", params![number, owner, path, text])?;
        }
        self.delivered.iter().try_for_each(|number| run("DELETE FROM letters WHERE id = ?", params![number]))
    }
}

fn load(connection: &Connection) -> rusqlite::Result<Contents> {
    let next_cluster = connection.query_row("SELECT next_cluster FROM counter", [], |row| row.get(0))?;
    let mut contents = Contents { next_cluster, ..Contents::default() };
    let each = |sql, take: &mut dyn FnMut(&rusqlite::Row) -> rusqlite::Result<()>| {
        connection.prepare(sql)?.query_and_then([], take)?.collect::<rusqlite::Result<()>>()
    };
    each("SELECT id, ad FROM clusters", &mut |row| {
        contents.clusters.insert(row.get(0)?, with_lines(None, row.get_ref(1)?.as_str()?));
        Ok(())
    })?;
    each("SELECT id, ad, claim FROM jobs ORDER BY id", &mut |row| {
        let key: i64 = row.get(0)?;
        let id = JobId { cluster: (key >> 32) as u32, proc: key as u32 };
        let cluster = contents.clusters.entry(id.cluster).or_default();
        let claim = row.get::<_, Option<String>>(2)?.map(Arc::from);
        contents.jobs.push((id, with_lines(Some(cluster), row.get_ref(1)?.as_str()?), claim));
        Ok(())
    })?;
    each("SELECT id, claim FROM claims ORDER BY id", &mut |row| {
        contents.claims.push((row.get(0)?, row.get_ref(1)?.as_str()?.into()));
        Ok(())
    })?;
    each("SELECT id, owner, path, text FROM letters ORDER BY id", &mut |row| {
        contents.letters.push((row.get(0)?, Letter { owner: row.get(1)?, path: row.get(2)?, text: row.get(3)? }));
        Ok(())
    })?;
    Ok(contents)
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
