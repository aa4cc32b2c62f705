//! The tables of the queue's file. SQLite does not notice a changed byte within a value, so each row has a checksum.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use eyrie_classad::split_line;
use rusqlite::{Connection, Result, Transaction, params, params_from_iter};

use super::save_count::Counters;
use super::{Changes, Contents, Row, lines, with_lines};
use crate::admission::is_proof_of_identity;
use crate::job::JobId;
use crate::post::Letter;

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
pub(super) const VERSION: usize = MIGRATIONS.len();

/// A table whose columns are an id, some texts and their checksum. Rows from format 1 have no checksum.
struct Table {
    name: &'static str,
    replace: &'static str,
    delete: &'static str,
}

macro_rules! table {
    ($name:literal, $texts:literal) => {
        &Table {
            name: $name,
            replace: concat!("REPLACE INTO ", $name, " VALUES (?, ", $texts, ", ?)"),
            delete: concat!("DELETE FROM ", $name, " WHERE id = ?"),
        }
    };
}

const CLUSTERS: &Table = table!("clusters", "?");
const JOBS: &Table = table!("jobs", "?, ?");
const CLAIMS: &Table = table!("claims", "?");
const LETTERS: &Table = table!("letters", "?, ?, ?");
const ORDERS: &Table = table!("orders", "?");
const USERS: &Table = table!("users", "?");

pub(crate) struct DamagedRow {
    table: &'static Table,
    id: i64,
}

/// Format 1 has `OsUser` and `AuthToken*` only from a stock queue, where a job's owner may have set them.
pub(super) fn drop_unproved_attributes(file: &Transaction) -> Result<()> {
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

pub(super) fn counters(connection: &Connection) -> Result<Counters> {
    let read = |row: &rusqlite::Row| Ok(Counters { saves: row.get(0)?, next_cluster: row.get(1)? });
    connection.query_row("SELECT saves, next_cluster FROM counter", [], read)
}

/// The clusters that have been seen in a stock schedd's queue, each with its `QDate`.
pub(super) fn imported(connection: &Connection) -> Result<BTreeSet<(u32, i64)>> {
    connection.prepare("SELECT * FROM imported")?.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
}

pub(super) fn write(connection: &mut Connection, all: &[&Changes], counters: Counters) -> Result<()> {
    let to = connection.transaction()?;
    to.prepare_cached("UPDATE counter SET saves = ?, next_cluster = ?")?
        .execute(params![counters.saves, counters.next_cluster])?;
    all.iter().try_for_each(|changes| write_changes(&to, changes))?;
    to.commit()
}

fn write_changes(to: &Transaction, changes: &Changes) -> Result<()> {
    changes.damaged.iter().try_for_each(|row| row.table.remove(to, row.id))?;
    if let Some(address) = &changes.address {
        to.execute("UPDATE counter SET address = ?", [address])?;
    }
    for (number, ad) in &changes.clusters {
        match ad {
            Some(ad) => CLUSTERS.put(to, (*number).into(), &[Some(&lines(ad.iter()))])?,
            None => CLUSTERS.remove(to, (*number).into())?,
        }
    }
    for (id, row) in &changes.jobs {
        let key = i64::from(id.cluster) << 32 | i64::from(id.proc);
        match row {
            Some(Row { ad, cluster, claim }) => {
                JOBS.put(to, key, &[Some(&lines(ad.beyond(cluster))), claim.as_deref()])?
            }
            None => JOBS.remove(to, key)?,
        }
    }
    for (number, claim) in &changes.claims {
        match claim {
            Some(claim) => CLAIMS.put(to, *number, &[Some(claim)])?,
            None => CLAIMS.remove(to, *number)?,
        }
    }
    for (number, Letter { owner, path, text }) in &changes.letters {
        LETTERS.put(to, *number, &[Some(owner), Some(path), Some(text)])?;
    }
    changes.delivered.iter().try_for_each(|number| LETTERS.remove(to, *number))?;
    for (number, order) in &changes.orders {
        let text = serde_json::to_string(order).map_err(|why| rusqlite::Error::ToSqlConversionFailure(why.into()))?;
        ORDERS.put(to, *number, &[Some(&text)])?;
    }
    changes.carried_out.iter().try_for_each(|number| ORDERS.remove(to, *number))?;
    if let Some(users) = &changes.users {
        to.execute("DELETE FROM users", [])?;
        (1..).zip(users.iter()).try_for_each(|(id, record)| USERS.put(to, id, &[Some(&lines(record.iter()))]))?;
    }
    for (cluster, submitted) in &changes.imported {
        to.prepare_cached("REPLACE INTO imported VALUES (?, ?)")?.execute(params![cluster, submitted])?;
    }
    Ok(())
}

/// The rows that are whole, and those that are not. A job counts as damaged if its cluster is.
pub(super) fn load(from: &Connection) -> Result<(Contents, Vec<DamagedRow>)> {
    let read = |row: &rusqlite::Row| Ok((row.get(0)?, row.get(1)?));
    let (next_cluster, address) = from.query_row("SELECT next_cluster, address FROM counter", [], read)?;
    let mut contents = Contents { next_cluster, address, ..Contents::default() };
    let mut damaged = Vec::new();
    CLUSTERS.each(from, &mut damaged, |id, [ad]| {
        let number = u32::try_from(id).ok()?;
        contents.clusters.insert(number, with_lines(None, ad?));
        contents.next_cluster = contents.next_cluster.max(number.saturating_add(1));
        Some(())
    })?;
    JOBS.each(from, &mut damaged, |key, [ad, claim]| {
        let id = job_id(key);
        let ad = with_lines(Some(contents.clusters.get(&id.cluster)?), ad?);
        contents.jobs.push((id, ad, claim.map(Arc::from)));
        Some(())
    })?;
    CLAIMS.each(from, &mut damaged, |id, [claim]| claim.map(|claim| contents.claims.push((id, claim.into()))))?;
    LETTERS.each(from, &mut damaged, |id, [owner, path, text]| {
        contents.letters.push((id, Letter { owner: owner?.into(), path: path?.into(), text: text?.into() }));
        Some(())
    })?;
    ORDERS.each(from, &mut damaged, |id, [text]| {
        contents.orders.push((id, serde_json::from_str(text?).ok()?));
        Some(())
    })?;
    USERS.each(from, &mut damaged, |_, [ad]| ad.map(|ad| contents.users.insert(with_lines(None, ad))))?;
    Ok((contents, damaged))
}

impl Table {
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
    fn each<const TEXTS: usize>(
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
