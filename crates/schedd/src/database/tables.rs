//! The tables of the queue's file. SQLite does not notice a changed byte within a value, so each row has a checksum.
//!
//! An ad is stored as `Name = value` lines, and a job has only the lines that differ from its cluster's. The table
//! `letters` holds the events that are on their way to user logs, and `orders` holds users' changes.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use eyrie_classad::split_line;
use eyrie_job::JobId;
use eyrie_queue::{JobRow, is_proof_of_identity};
use rusqlite::{Connection, Result, Transaction, params, params_from_iter};

use super::records::{ClusterIdentity, PendingEvents, QueueChanges, QueueContents, StoredJob};
use super::save_count::SaveCounters;
use crate::ad_text::{from_lines, to_lines};

/// Step `n` takes a file from format version `n` to `n + 1`. SQLite's `user_version` holds the version.
pub(super) const MIGRATIONS: [&str; 2] = [
    "CREATE TABLE counter (next_cluster INTEGER NOT NULL) STRICT;
     INSERT INTO counter VALUES (1);
     CREATE TABLE clusters (id INTEGER PRIMARY KEY, ad TEXT NOT NULL) STRICT;
     CREATE TABLE jobs (id INTEGER PRIMARY KEY, ad TEXT NOT NULL, claim TEXT) STRICT;
     CREATE TABLE claims (id INTEGER PRIMARY KEY, claim TEXT NOT NULL) STRICT;
     CREATE TABLE letters (id INTEGER PRIMARY KEY, owner TEXT NOT NULL, path TEXT NOT NULL, text TEXT NOT NULL) STRICT;",
    "ALTER TABLE counter ADD COLUMN saves INTEGER NOT NULL DEFAULT 0;
     ALTER TABLE counter ADD COLUMN address TEXT NOT NULL DEFAULT '';
     ALTER TABLE clusters ADD COLUMN checksum INTEGER;
     ALTER TABLE jobs ADD COLUMN checksum INTEGER;
     ALTER TABLE claims ADD COLUMN checksum INTEGER;
     ALTER TABLE letters ADD COLUMN checksum INTEGER;
     CREATE TABLE orders (id INTEGER PRIMARY KEY, text TEXT NOT NULL, checksum INTEGER) STRICT;
     CREATE TABLE users (id INTEGER PRIMARY KEY, ad TEXT NOT NULL, checksum INTEGER) STRICT;
     CREATE TABLE imported (cluster INTEGER, submitted INTEGER, PRIMARY KEY (cluster, submitted)) STRICT, WITHOUT ROWID;",
];
pub(super) const FORMAT_VERSION: usize = MIGRATIONS.len();

/// A table whose columns are an id, some texts and their checksum. Rows from format 1 have no checksum.
struct ChecksummedTable {
    name: &'static str,
    replace: &'static str,
    delete: &'static str,
}

macro_rules! table {
    ($name:literal, $texts:literal) => {
        &ChecksummedTable {
            name: $name,
            replace: concat!("REPLACE INTO ", $name, " VALUES (?, ", $texts, ", ?)"),
            delete: concat!("DELETE FROM ", $name, " WHERE id = ?"),
        }
    };
}

const CLUSTERS: &ChecksummedTable = table!("clusters", "?");
const JOBS: &ChecksummedTable = table!("jobs", "?, ?");
const CLAIMS: &ChecksummedTable = table!("claims", "?");
const PENDING_EVENTS: &ChecksummedTable = table!("letters", "?, ?, ?");
const USER_CHANGES: &ChecksummedTable = table!("orders", "?");
const USERS: &ChecksummedTable = table!("users", "?");

/// A row that is not as it was written.
pub(super) struct DamagedRow {
    table: &'static ChecksummedTable,
    id: i64,
}

/// Takes a file from an earlier format version to the present one, in one transaction.
pub(super) fn migrate_from(connection: &Connection, version: usize) -> Result<()> {
    let transaction = connection.unchecked_transaction()?;
    for step in &MIGRATIONS[version..] {
        transaction.execute_batch(step)?;
    }
    if version == 1 {
        drop_unproved_attributes(&transaction)?;
    }
    transaction.pragma_update(None, "user_version", FORMAT_VERSION as i64)?;
    transaction.commit()
}

/// Format 1 has `OsUser` and `AuthToken*` only from a stock queue, where a job's owner may have set them.
fn drop_unproved_attributes(file: &Transaction) -> Result<()> {
    let is_unproved = |line: &str| split_line(line).is_some_and(|(name, _)| is_proof_of_identity(name));
    for table in [CLUSTERS.name, JOBS.name] {
        let mut select =
            file.prepare(&format!("SELECT id, ad FROM {table} WHERE ad LIKE '%OsUser%' OR ad LIKE '%AuthToken%'"))?;
        let rows =
            select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<Vec<(i64, String)>>>()?;
        for (id, ad) in rows {
            let kept = String::from_iter(ad.split_inclusive('\n').filter(|line| !is_unproved(line)));
            file.prepare_cached(&format!("UPDATE {table} SET ad = ? WHERE id = ?"))?.execute(params![kept, id])?;
        }
    }
    Ok(())
}

pub(super) fn read_counters(connection: &Connection) -> Result<SaveCounters> {
    let read = |row: &rusqlite::Row| Ok(SaveCounters { saves: row.get(0)?, next_cluster: row.get(1)? });
    connection.query_row("SELECT saves, next_cluster FROM counter", [], read)
}

/// The clusters that have been seen in a stock schedd's queue.
pub(super) fn read_imported(connection: &Connection) -> Result<BTreeSet<ClusterIdentity>> {
    let read = |row: &rusqlite::Row| Ok(ClusterIdentity { number: row.get(0)?, submitted: row.get(1)? });
    connection.prepare("SELECT * FROM imported")?.query_map([], read)?.collect()
}

/// Deletes the damaged rows and makes the changes, in one transaction.
pub(super) fn write(
    connection: &mut Connection,
    all: &[&QueueChanges],
    damaged: &[DamagedRow],
    counters: SaveCounters,
) -> Result<()> {
    let transaction = connection.transaction()?;
    transaction
        .prepare_cached("UPDATE counter SET saves = ?, next_cluster = ?")?
        .execute(params![counters.saves, counters.next_cluster])?;
    for row in damaged {
        row.table.remove(&transaction, row.id)?;
    }
    for changes in all {
        write_changes(&transaction, changes)?;
    }
    transaction.commit()
}

fn write_changes(to: &Transaction, changes: &QueueChanges) -> Result<()> {
    if let Some(address) = &changes.address {
        to.execute("UPDATE counter SET address = ?", [address])?;
    }
    for (number, ad) in &changes.clusters {
        match ad {
            Some(ad) => CLUSTERS.put(to, (*number).into(), &[Some(&to_lines(ad.iter()))])?,
            None => CLUSTERS.remove(to, (*number).into())?,
        }
    }
    for (id, row) in &changes.jobs {
        match row {
            Some(JobRow { ad, cluster, claim }) => {
                JOBS.put(to, job_key(*id), &[Some(&to_lines(ad.differences_from(cluster))), claim.as_deref()])?;
            }
            None => JOBS.remove(to, job_key(*id))?,
        }
    }
    for (row, claim) in &changes.claims {
        match claim {
            Some(claim) => CLAIMS.put(to, *row, &[Some(claim)])?,
            None => CLAIMS.remove(to, *row)?,
        }
    }
    for (row, PendingEvents { owner, path, text }) in &changes.events {
        PENDING_EVENTS.put(to, *row, &[Some(owner), Some(path), Some(text)])?;
    }
    for row in &changes.written_events {
        PENDING_EVENTS.remove(to, *row)?;
    }
    for (row, change) in &changes.user_changes {
        let json = serde_json::to_string(change).map_err(|why| rusqlite::Error::ToSqlConversionFailure(why.into()))?;
        USER_CHANGES.put(to, *row, &[Some(&json)])?;
    }
    for row in &changes.applied_user_changes {
        USER_CHANGES.remove(to, *row)?;
    }
    if let Some(users) = &changes.users {
        to.execute("DELETE FROM users", [])?;
        for (row, record) in (1..).zip(users.iter()) {
            USERS.put(to, row, &[Some(&to_lines(record.iter()))])?;
        }
    }
    for cluster in &changes.imported {
        to.prepare_cached("REPLACE INTO imported VALUES (?, ?)")?
            .execute(params![cluster.number, cluster.submitted])?;
    }
    Ok(())
}

/// The rows that are whole, and those that are not. A job counts as damaged if its cluster is.
pub(super) fn load(from: &Connection) -> Result<(QueueContents, Vec<DamagedRow>)> {
    let read = |row: &rusqlite::Row| Ok((row.get(0)?, row.get(1)?));
    let (next_cluster, address) = from.query_row("SELECT next_cluster, address FROM counter", [], read)?;
    let mut contents = QueueContents { next_cluster, address, ..QueueContents::default() };
    let mut damaged = Vec::new();
    CLUSTERS.read_rows(from, &mut damaged, |id, [ad]| {
        let number = u32::try_from(id).ok()?;
        contents.clusters.insert(number, from_lines(None, ad?));
        contents.next_cluster = contents.next_cluster.max(number.saturating_add(1));
        Some(())
    })?;
    JOBS.read_rows(from, &mut damaged, |key, [ad, claim]| {
        let id = job_id(key);
        let ad = from_lines(Some(contents.clusters.get(&id.cluster)?), ad?);
        contents.jobs.push(StoredJob { id, ad, claim: claim.map(Arc::from) });
        Some(())
    })?;
    CLAIMS.read_rows(from, &mut damaged, |id, [claim]| {
        contents.claims.push((id, claim?.into()));
        Some(())
    })?;
    PENDING_EVENTS.read_rows(from, &mut damaged, |id, [owner, path, text]| {
        contents.events.push((id, PendingEvents { owner: owner?.into(), path: path?.into(), text: text?.into() }));
        Some(())
    })?;
    USER_CHANGES.read_rows(from, &mut damaged, |id, [text]| {
        contents.user_changes.push((id, serde_json::from_str(text?).ok()?));
        Some(())
    })?;
    USERS.read_rows(from, &mut damaged, |_, [ad]| {
        contents.users.insert(from_lines(None, ad?));
        Some(())
    })?;
    Ok((contents, damaged))
}

impl ChecksummedTable {
    fn put(&self, to: &Transaction, id: i64, texts: &[Option<&str>]) -> Result<()> {
        let sum = checksum(id, texts);
        let texts = texts.iter().map(|text| text as &dyn rusqlite::ToSql);
        let values = [&id as &dyn rusqlite::ToSql].into_iter().chain(texts).chain([&sum as &dyn rusqlite::ToSql]);
        to.prepare_cached(self.replace)?.execute(params_from_iter(values)).map(drop)
    }

    fn remove(&self, to: &Transaction, id: i64) -> Result<()> {
        to.prepare_cached(self.delete)?.execute([id]).map(drop)
    }

    /// Gives `take` the rows in order. One whose checksum is wrong, or for which `take` gives `None`, is damaged.
    fn read_rows<const TEXTS: usize>(
        &'static self,
        from: &Connection,
        damaged: &mut Vec<DamagedRow>,
        mut take: impl FnMut(i64, [Option<&str>; TEXTS]) -> Option<()>,
    ) -> Result<()> {
        let mut statement = from.prepare(&format!("SELECT * FROM {} ORDER BY id", self.name))?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            let id = row.get(0)?;
            let mut read = || {
                let mut texts = [None; TEXTS];
                for (column, text) in (1..).zip(&mut texts) {
                    *text = row.get_ref(column).ok()?.as_str_or_null().ok()?;
                }
                let stored: Option<u32> = row.get(TEXTS + 1).ok()?;
                if stored.is_some_and(|stored| stored != checksum(id, &texts)) { None } else { take(id, texts) }
            };
            if read().is_none() {
                damaged.push(DamagedRow { table: self, id });
            }
        }
        Ok(())
    }
}

fn checksum(id: i64, texts: &[Option<&str>]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&id.to_le_bytes());
    for text in texts.iter().flatten() {
        hasher.update(text.as_bytes());
        hasher.update(&[0]);
    }
    hasher.finalize()
}

fn job_key(id: JobId) -> i64 {
    i64::from(id.cluster) << 32 | i64::from(id.proc)
}

fn job_id(key: i64) -> JobId {
    JobId { cluster: (key >> 32) as u32, proc: key as u32 }
}

impl fmt::Display for DamagedRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.table.name {
            "jobs" => write!(f, "job {}", job_id(self.id)),
            "clusters" => write!(f, "cluster {}", self.id),
            table => write!(f, "entry {} of the table `{table}`", self.id),
        }
    }
}
