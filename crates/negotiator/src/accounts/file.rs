//! The accounts on disk, in SQLite.

use std::collections::BTreeMap;
use std::path::PathBuf;

use eyrie_daemon::Activity;
use rusqlite::{Connection, ErrorCode, Row, Transaction, TransactionBehavior, params};

use super::dial::{Dial, Lease, Setting};
use super::import::{self, ImportError};
use super::{Account, Accounting, Accounts, Usage, WORST};

/// Step `n` takes a file from format version `n` to `n + 1`. SQLite's `user_version` holds the version.
const MIGRATIONS: [&str; 2] = [
    "
    CREATE TABLE accounts (
        name TEXT PRIMARY KEY,
        priority REAL NOT NULL CHECK (priority > 0),
        factor REAL CHECK (factor > 0),
        slots INTEGER NOT NULL,
        weight REAL NOT NULL,
        slot_seconds REAL NOT NULL,
        weight_seconds REAL NOT NULL,
        first_use INTEGER NOT NULL,
        last_use INTEGER NOT NULL
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE clock (updated INTEGER NOT NULL) STRICT;
    INSERT INTO clock VALUES (0);
    ",
    "
    ALTER TABLE accounts ADD floor REAL;
    ALTER TABLE accounts ADD ceiling REAL;
    ALTER TABLE accounts ADD factor_until INTEGER;
    ALTER TABLE accounts ADD factor_before REAL;
    ALTER TABLE accounts ADD floor_until INTEGER;
    ALTER TABLE accounts ADD floor_before REAL;
    ALTER TABLE accounts ADD ceiling_until INTEGER;
    ALTER TABLE accounts ADD ceiling_before REAL;
    ",
];
const VERSION: i64 = MIGRATIONS.len() as i64;

/// The last two keep the write-ahead log near 256 KiB.
const PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                       PRAGMA wal_autocheckpoint = 64; PRAGMA journal_size_limit = 262144";

pub(crate) struct AccountsFile {
    path: PathBuf,
    connection: Connection,
    /// What the file holds, so that only changes are written.
    saved: BTreeMap<String, Account>,
}

#[derive(Debug, thiserror::Error)]
pub enum AccountsError {
    #[error(
        "the accounts in {} have format version {found}, and this Eyrie knows versions up to {VERSION}; run the newer \
         Eyrie that wrote them, or move the file away to start afresh", .path.display()
    )]
    Newer { path: PathBuf, found: i64 },
    #[error(
        "cannot read the accounts in {}: {error}; check that the directory exists and that the daemon's user may \
         write to it, or move a damaged file away to start afresh", .path.display()
    )]
    Read { path: PathBuf, error: rusqlite::Error },
    #[error("cannot save the accounts in {}: {error}; check the disk and the file's owner", .path.display())]
    Write { path: PathBuf, error: rusqlite::Error },
    #[error(
        "cannot import stock's accounts from {}: {error}; nothing was imported. Mend the file or its owner, or set \
         ACCOUNTANT_DATABASE_FILE to nothing to start with empty accounts", .path.display()
    )]
    Import { path: PathBuf, error: ImportError },
}

impl AccountsFile {
    /// Creates the file if there is none, with the accounts of the stock negotiator if there are any.
    pub(crate) fn open(settings: &Accounting) -> Result<(Self, Accounts), AccountsError> {
        let lacks_space = |error: &rusqlite::Error| {
            matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
        };
        Self::open_to_write(settings).or_else(|failure| match &failure {
            AccountsError::Read { path, error } if lacks_space(error) => {
                let Ok(Some(opened)) = Self::open_without_writing(settings) else { return Err(failure) };
                tracing::warn!("cannot write to {}: {error}; matching goes on, but check the disk", path.display());
                Ok(opened)
            }
            _ => Err(failure),
        })
    }

    /// For a full disk. `None` if the file needs a migration.
    fn open_without_writing(settings: &Accounting) -> rusqlite::Result<Option<(Self, Accounts)>> {
        let connection = Connection::open(&settings.file)?;
        // Otherwise even reading needs room, for an index that processes share.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        if connection.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0))? != VERSION {
            return Ok(None);
        }
        connection.execute_batch(PRAGMAS)?;
        let (saved, updated) = load(&connection)?;
        let accounts = Accounts::restore(saved.clone(), updated, settings);
        Ok(Some((Self { path: settings.file.clone(), connection, saved }, accounts)))
    }

    fn open_to_write(settings: &Accounting) -> Result<(Self, Accounts), AccountsError> {
        let path = settings.file.clone();
        let unreadable = |error| AccountsError::Read { path: path.clone(), error };
        let existed = path.exists();
        let mut connection = Connection::open(&path).map_err(unreadable)?;
        let found = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(unreadable)?;
        if !(0..=VERSION).contains(&found) {
            return Err(AccountsError::Newer { path, found });
        }
        if existed && found == 0 {
            tracing::warn!(
                "{} holds no accounts, so it is made anew; if it once did, restore a backup",
                path.display()
            );
        }
        let stock = settings.stock_file.as_ref().filter(|_| found == 0);
        let read = |from: &PathBuf| {
            import::read(from, settings).map_err(|error| AccountsError::Import { path: from.clone(), error })
        };
        let imported = stock.map(read).transpose()?.flatten();
        let (saved, updated) = migrate(&mut connection, found, imported.as_ref()).map_err(unreadable)?;
        if let Some((from, imported)) = stock.zip(imported) {
            tracing::info!("imported {} accounts from {}", imported.by_name.len(), from.display());
        }
        Ok((Self { path, connection, saved: saved.clone() }, Accounts::restore(saved, updated, settings)))
    }

    /// All or nothing, and durable when it returns.
    pub(crate) fn save(&mut self, accounts: Accounts) -> Result<(), AccountsError> {
        // An idle pool leaves the disk alone: the clock matters only while some account changes.
        if accounts.by_name != self.saved {
            let written = Activity::Accounts.count(|| {
                let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
                write(&transaction, &self.saved, &accounts)?;
                transaction.commit()
            });
            written.map_err(|error| AccountsError::Write { path: self.path.clone(), error })?;
            self.saved = accounts.by_name;
        }
        Ok(())
    }
}

/// One transaction, so that after a crash the file still has its old version and all of this is done again.
fn migrate(
    connection: &mut Connection,
    from: i64,
    imported: Option<&Accounts>,
) -> rusqlite::Result<(BTreeMap<String, Account>, i64)> {
    connection.execute_batch(PRAGMAS)?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    MIGRATIONS[from as usize..].iter().try_for_each(|step| transaction.execute_batch(step))?;
    imported.map_or(Ok(()), |accounts| write(&transaction, &BTreeMap::new(), accounts))?;
    // Written even when it is current, so that a file which cannot be written is found out at the start.
    transaction.pragma_update(None, "user_version", VERSION)?;
    // A file that cannot be loaded must stay as it is.
    let loaded = load(&transaction)?;
    transaction.commit().map(|()| loaded)
}

fn write(transaction: &Transaction, saved: &BTreeMap<String, Account>, accounts: &Accounts) -> rusqlite::Result<()> {
    let mut put = transaction.prepare(&format!("INSERT OR REPLACE INTO accounts VALUES ({})", ["?"; 17].join(",")))?;
    for (name, account) in accounts.by_name.iter().filter(|(name, new)| saved.get(*name) != Some(new)) {
        let [factor, floor, ceiling] = account.dials;
        let until = |setting: Setting| setting.lease.map(|lease| lease.until);
        let before = |setting: Setting| setting.lease.and_then(|lease| lease.before);
        put.execute(params![
            name,
            account.priority,
            factor.value,
            account.held.slots,
            account.held.weight,
            account.slot_seconds,
            account.weight_seconds,
            account.first_use,
            account.last_use,
            floor.value,
            ceiling.value,
            until(factor),
            before(factor),
            until(floor),
            before(floor),
            until(ceiling),
            before(ceiling),
        ])?;
    }
    let mut delete = transaction.prepare("DELETE FROM accounts WHERE name = ?")?;
    for name in saved.keys().filter(|name| !accounts.by_name.contains_key(*name)) {
        delete.execute([name])?;
    }
    transaction.execute("UPDATE clock SET updated = ?", [accounts.updated]).map(drop)
}

fn load(connection: &Connection) -> rusqlite::Result<(BTreeMap<String, Account>, i64)> {
    let account = |row: &Row| {
        let account = Account {
            priority: row.get("priority")?,
            dials: [
                setting(row, Dial::Factor, "factor")?,
                setting(row, Dial::Floor, "floor")?,
                setting(row, Dial::Ceiling, "ceiling")?,
            ],
            held: Usage { slots: row.get("slots")?, weight: row.get("weight")? },
            slot_seconds: row.get("slot_seconds")?,
            weight_seconds: row.get("weight_seconds")?,
            first_use: row.get("first_use")?,
            last_use: row.get("last_use")?,
            ..Account::NEW
        };
        Ok((row.get("name")?, account))
    };
    let by_name = connection.prepare("SELECT * FROM accounts")?.query_map([], account)?.collect::<Result<_, _>>()?;
    Ok((by_name, connection.query_row("SELECT updated FROM clock", [], |row| row.get(0))?))
}

fn setting(row: &Row, dial: Dial, column: &str) -> rusqlite::Result<Setting> {
    let position = |column: &str| row.get(column).map(|number: Option<f64>| dial.position(number?.min(WORST)).ok()?);
    let until: Option<i64> = row.get(format!("{column}_until").as_str())?;
    let before = position(&format!("{column}_before"))?;
    Ok(Setting { value: position(column)?, lease: until.map(|until| Lease { until, before }) })
}
