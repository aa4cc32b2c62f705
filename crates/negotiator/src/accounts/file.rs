//! The accounts on disk, in SQLite.

use std::path::PathBuf;

use rusqlite::{Connection, Row, TransactionBehavior, params};

use super::{Account, Accounting, Accounts, Usage};

/// Step `n` takes a file from format version `n` to `n + 1`. SQLite's `user_version` holds the version.
const MIGRATIONS: [&str; 1] = ["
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
"];
const VERSION: i64 = MIGRATIONS.len() as i64;

pub(crate) struct AccountsFile {
    path: PathBuf,
    connection: Connection,
    /// What the file holds, so that only changes are written.
    saved: Accounts,
}

#[derive(Debug, thiserror::Error)]
pub enum AccountsError {
    #[error(
        "the accounts in {} have format version {found}, and this Eyrie knows versions up to {VERSION}; run the newer \
         Eyrie that wrote them, or move the file away to start with empty accounts", .path.display()
    )]
    Newer { path: PathBuf, found: i64 },
    #[error(
        "cannot read the accounts in {}: {error}; check that the directory exists and that the daemon's user may \
         write to it, or move a damaged file away to start with empty accounts", .path.display()
    )]
    Read { path: PathBuf, error: rusqlite::Error },
    #[error("cannot save the accounts in {}: {error}; check the disk and the file's owner", .path.display())]
    Write { path: PathBuf, error: rusqlite::Error },
}

impl AccountsFile {
    /// Creates the file if there is none.
    pub(crate) fn open(settings: &Accounting) -> Result<(Self, Accounts), AccountsError> {
        let path = &settings.file;
        let unreadable = |error| AccountsError::Read { path: path.to_owned(), error };
        let mut connection = Connection::open(path).map_err(unreadable)?;
        let found = connection.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(unreadable)?;
        if !(0..=VERSION).contains(&found) {
            return Err(AccountsError::Newer { path: path.to_owned(), found });
        }
        migrate(&mut connection, found).map_err(unreadable)?;
        let saved = load(&connection).map_err(unreadable)?;
        Ok((Self { path: path.to_owned(), connection, saved: saved.clone() }, saved))
    }

    /// All or nothing, and durable when it returns.
    pub(crate) fn save(&mut self, accounts: Accounts) -> Result<(), AccountsError> {
        // An idle pool leaves the disk alone: the clock matters only while some account changes.
        if accounts.by_name != self.saved.by_name {
            self.write(&accounts).map_err(|error| AccountsError::Write { path: self.path.clone(), error })?;
            self.saved = accounts;
        }
        Ok(())
    }

    fn write(&mut self, accounts: &Accounts) -> rusqlite::Result<()> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut put = transaction.prepare("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        for (name, account) in accounts.by_name.iter().filter(|(name, new)| self.saved.by_name.get(*name) != Some(new))
        {
            let Account { priority, factor, held, slot_seconds, weight_seconds, first_use, last_use, .. } = account;
            let Usage { slots, weight } = held;
            put.execute(params![
                name,
                priority,
                factor,
                slots,
                weight,
                slot_seconds,
                weight_seconds,
                first_use,
                last_use
            ])?;
        }
        drop(put);
        for name in self.saved.by_name.keys().filter(|name| !accounts.by_name.contains_key(*name)) {
            transaction.execute("DELETE FROM accounts WHERE name = ?", [name])?;
        }
        transaction.execute("UPDATE clock SET updated = ?", [accounts.updated])?;
        transaction.commit()
    }
}

fn migrate(connection: &mut Connection, from: i64) -> rusqlite::Result<()> {
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    MIGRATIONS[from as usize..].iter().try_for_each(|step| transaction.execute_batch(step))?;
    // Written even when it is current, so that a file which cannot be written is found out at the start.
    transaction.pragma_update(None, "user_version", VERSION)?;
    transaction.commit()
}

fn load(connection: &Connection) -> rusqlite::Result<Accounts> {
    let account = |row: &Row| {
        let account = Account {
            priority: row.get("priority")?,
            factor: row.get("factor")?,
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
    let updated = connection.query_row("SELECT updated FROM clock", [], |row| row.get(0))?;
    Ok(Accounts { by_name, updated, ..Accounts::default() })
}
