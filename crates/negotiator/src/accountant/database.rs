//! The accountant's database, in SQLite, and the choice at each start between it and HTCondor's file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use eyrie_daemon::CpuActivity;
use rusqlite::{Connection, ErrorCode, Row, Transaction, TransactionBehavior, params};

use super::Accountant;
use super::account::{Account, WeightedUsage};
use super::edit::{AdminSetting, LeasedValue, SettingLease, WORST_PRIORITY};
use super::export::AccountsExport;
use super::import::{self, AccountsImportError, ImportedAccounts};
use super::settings::AccountantSettings;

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
/// The suffix for the accounts that an import has replaced.
const BACKUP: &str = "before-import";

/// Each save is checkpointed into the database itself, since SQLite silently drops a damaged write-ahead log.
const PRAGMAS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                       PRAGMA wal_autocheckpoint = 1; PRAGMA journal_size_limit = 262144";

pub(crate) struct AccountantDb {
    path: PathBuf,
    connection: Connection,
    /// What the file holds, so that only changes are written.
    saved: BTreeMap<String, Account>,
    /// The time up to which the saved accounts are charged.
    saved_clock: i64,
    export: Option<AccountsExport>,
    postponed: Option<PostponedStart>,
}

/// What a start on a full disk has left to the first save that works. Until then HTCondor's file is not written.
#[derive(Clone, Copy)]
struct PostponedStart {
    /// HTCondor's file was newer, and its accounts are only in memory.
    is_import: bool,
    /// The database must be copied before that import replaces its accounts.
    needs_backup: bool,
    /// The suffix under which HTCondor's file must be kept before it is replaced.
    original: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
enum DatabaseContents {
    /// The database is new.
    Empty,
    Accounts,
}

/// Why the accountant cannot read or save its accounts.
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
    Import { path: PathBuf, error: AccountsImportError },
}

impl AccountantDb {
    /// Creates the file if there is none, and takes the accounts in HTCondor's file if those are newer.
    pub(crate) fn open(settings: &AccountantSettings) -> Result<(Self, Accountant), AccountsError> {
        let lacks_space = |error: &rusqlite::Error| {
            matches!(error.sqlite_error_code(), Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure))
        };
        let is_damage = |error: &rusqlite::Error| {
            matches!(error.sqlite_error_code(), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
        };
        Self::open_to_write(settings).or_else(|failure| match &failure {
            AccountsError::Read { path, error } if is_damage(error) && has_current_copy(settings) => {
                let Ok(kept) = set_aside(path) else { return Err(failure) };
                tracing::error!(
                    "the accounts in {} are damaged ({error}), and are now {}; they are taken from their copy in \
                     ACCOUNTANT_DATABASE_FILE, which may lack the last few minutes",
                    path.display(),
                    kept.display()
                );
                Self::open_to_write(settings)
            }
            AccountsError::Read { path, error } if lacks_space(error) => {
                let Ok(Some(opened)) = Self::open_without_writing(settings) else { return Err(failure) };
                tracing::warn!("cannot write to {}: {error}; matching goes on, but check the disk", path.display());
                Ok(opened)
            }
            _ => Err(failure),
        })
    }

    /// Opens the database on a full disk. `None` if it needs a migration, which would have to write.
    pub(super) fn open_without_writing(settings: &AccountantSettings) -> rusqlite::Result<Option<(Self, Accountant)>> {
        let connection = Connection::open(&settings.file)?;
        // Otherwise even reading needs room, for an index that processes share.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        if connection.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0))? != VERSION {
            return Ok(None);
        }
        connection.execute_batch(PRAGMAS)?;
        let (saved, updated) = load(&connection)?;
        let imported = read_htcondor_file(settings, DatabaseContents::Accounts).ok().flatten();
        let original = original_suffix(imported.as_ref());
        let newer = imported.filter(|imported| imported.is_newer_than(updated));
        let needs_backup = newer.as_ref().is_some_and(|newer| newer.clock > Some(updated));
        let postponed = Some(PostponedStart { is_import: newer.is_some(), needs_backup, original });
        let accountant =
            newer.map_or_else(|| Accountant::restore(saved.clone(), updated, settings), |newer| newer.accountant);
        let path = settings.file.clone();
        Ok(Some((Self { path, connection, saved, saved_clock: updated, export: None, postponed }, accountant)))
    }

    fn open_to_write(settings: &AccountantSettings) -> Result<(Self, Accountant), AccountsError> {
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
        let contents = if found == 0 { DatabaseContents::Empty } else { DatabaseContents::Accounts };
        let imported = read_htcondor_file(settings, contents)?;
        let clock = (found != 0).then(|| read_clock(&connection)).transpose().map_err(unreadable)?;
        let newer = imported.as_ref().filter(|imported| clock.is_none_or(|clock| imported.is_newer_than(clock)));
        // An import at the same clock only adds edits made under HTCondor, or repeats the last import.
        if newer.zip(clock).is_some_and(|(newer, clock)| newer.clock > Some(clock)) {
            log_backup(back_up(&connection, &path), &path);
        }
        let (saved, updated) =
            migrate(&mut connection, found, newer.map(|newer| &newer.accountant)).map_err(unreadable)?;
        if let Some((from, newer)) = settings.htcondor_file.as_ref().zip(newer) {
            tracing::info!("imported {} accounts from {}", newer.accountant.by_name.len(), from.display());
        }
        let mut export = start_export(settings, original_suffix(imported.as_ref()));
        if let Some(copy) = &mut export {
            copy.is_stale = !saved.is_empty();
        }
        let accountant = Accountant::restore(saved.clone(), updated, settings);
        Ok((Self { path, connection, saved, saved_clock: updated, export, postponed: None }, accountant))
    }

    /// Writes the accounts that have changed, all or none. They are durable when it returns.
    pub(crate) fn save(&mut self, accountant: Accountant, settings: &AccountantSettings) -> Result<(), AccountsError> {
        // An idle pool leaves the disk alone: the clock matters only while some account changes.
        if accountant.by_name != self.saved || self.postponed.is_some_and(|start| start.is_import) {
            let needs_backup = self.postponed.is_some_and(|start| start.needs_backup);
            let backup = needs_backup.then(|| back_up(&self.connection, &self.path));
            let written = CpuActivity::Accounts.count(|| {
                eyrie_host::disk::before_write(&self.path).map_err(as_disk_full)?;
                let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
                write(&transaction, &self.saved, &accountant)?;
                transaction.commit()
            });
            written.map_err(|error| AccountsError::Write { path: self.path.clone(), error })?;
            self.saved = accountant.by_name;
            self.saved_clock = accountant.updated;
            if let Some(backup) = backup {
                log_backup(backup, &self.path);
            }
            if let Some(start) = self.postponed.take() {
                self.export = start_export(settings, start.original);
            }
            if let Some(copy) = &mut self.export {
                copy.is_stale = true;
            }
        }
        if self.export.as_ref().is_some_and(AccountsExport::is_due) {
            self.export_now(settings);
        }
        Ok(())
    }

    /// Brings HTCondor's file up to the last save, however long that takes.
    pub(crate) fn export_now(&mut self, settings: &AccountantSettings) {
        if let Some(copy) = &mut self.export {
            CpuActivity::Accounts.count(|| copy.renew(&self.saved, self.saved_clock, settings));
        }
    }
}

/// A simulated failure of the disk, as SQLite would report it.
fn as_disk_full(error: io::Error) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_FULL), Some(error.to_string()))
}

fn owned_htcondor_file(settings: &AccountantSettings) -> Option<&PathBuf> {
    if settings.owns_htcondor_file { settings.htcondor_file.as_ref() } else { None }
}

/// The suffix under which HTCondor's file is kept before Eyrie first replaces it, or `None` if Eyrie wrote that file.
/// An unreadable file gets a suffix of its own, so that it does not overwrite a good original.
fn original_suffix(imported: Option<&ImportedAccounts>) -> Option<&'static str> {
    match imported {
        Some(imported) if imported.is_export => None,
        Some(_) => Some("before-eyrie"),
        None => Some("damaged"),
    }
}

/// Begins to keep HTCondor's file up to date, once what it held has been saved under the suffix `original`.
fn start_export(settings: &AccountantSettings, original: Option<&str>) -> Option<AccountsExport> {
    let path = owned_htcondor_file(settings)?;
    if original.is_some_and(|suffix| !keep_original(path, suffix)) {
        return None;
    }
    Some(AccountsExport::new(path.clone()))
}

/// Reads HTCondor's file, if it could matter. Damage to it is an error only if the database has no accounts to go on
/// with.
fn read_htcondor_file(
    settings: &AccountantSettings,
    database: DatabaseContents,
) -> Result<Option<ImportedAccounts>, AccountsError> {
    let has_accounts = database == DatabaseContents::Accounts;
    let Some(path) = &settings.htcondor_file else { return Ok(None) };
    if has_accounts && !settings.owns_htcondor_file {
        return Ok(None);
    }
    match import::read(path, settings) {
        Err(error) if has_accounts => {
            tracing::error!(
                "cannot read {}: {error}; the accounts in {} are used, which are older if another negotiator has run since",
                path.display(),
                settings.file.display()
            );
            Ok(None)
        }
        read => read.map_err(|error| AccountsError::Import { path: path.clone(), error }),
    }
}

/// Whether HTCondor's file is one that Eyrie has kept up, and not what was left of the time before Eyrie.
fn has_current_copy(settings: &AccountantSettings) -> bool {
    let copy = owned_htcondor_file(settings).and_then(|path| import::read(path, settings).ok()?);
    copy.is_some_and(|copy| copy.is_export)
}

/// Copies the database before an import replaces its accounts. The newer file may lack most of them, as when HTCondor's
/// negotiator was started by mistake, or a backup manager began with no replicated file.
///
/// The caller only logs a failure, since a failover must go on.
fn back_up(connection: &Connection, path: &Path) -> io::Result<()> {
    let kept = path.with_added_extension(BACKUP);
    let temporary = kept.with_added_extension("new");
    // SQLite writes only to a new file, and says so if this one is still there.
    let _ = fs::remove_file(&temporary);
    let written = connection.execute("VACUUM INTO ?", [temporary.to_string_lossy()]).map_err(io::Error::other);
    let renamed =
        written.and_then(|_| fs::File::open(&temporary)?.sync_data()).and_then(|()| fs::rename(&temporary, &kept));
    // A part of a copy would only take the room that the import needs. The first error is the one to report.
    if renamed.is_err() {
        let _ = fs::remove_file(&temporary);
    }
    renamed
}

fn log_backup(outcome: io::Result<()>, path: &Path) {
    let kept = path.with_added_extension(BACKUP);
    match outcome {
        Ok(()) => tracing::info!("the accounts from before the import are kept in {}", kept.display()),
        Err(error) => tracing::error!("cannot keep the accounts from before the import in {}: {error}", kept.display()),
    }
}

/// Saves a file that Eyrie did not write from being replaced. False if it cannot, and the file must stay as it is.
fn keep_original(path: &Path, suffix: &str) -> bool {
    let kept = path.with_added_extension(suffix);
    match fs::copy(path, &kept) {
        Err(error) if path.exists() => {
            tracing::error!(
                "cannot copy {} to {}: {error}; so it is not kept up to date, and a failover would find older accounts",
                path.display(),
                kept.display()
            );
            false
        }
        _ => true,
    }
}

/// Renames a database and its write-ahead log, and gives the new name.
fn set_aside(path: &Path) -> io::Result<PathBuf> {
    let kept = path.with_added_extension(format!("damaged-{}", eyrie_host::now()));
    for suffix in ["-wal", "-shm", ""] {
        let mut from = path.to_owned();
        let mut to = kept.clone();
        from.as_mut_os_string().push(suffix);
        to.as_mut_os_string().push(suffix);
        if from.exists() {
            fs::rename(from, to)?;
        }
    }
    Ok(kept)
}

fn read_clock(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_row("SELECT updated FROM clock", [], |row| row.get(0))
}

/// Brings the database to the current version, stores what was `imported`, and returns the accounts and their clock.
///
/// It is one transaction, so after a crash the file still has its old version, and all of this is done again.
fn migrate(
    connection: &mut Connection,
    from: i64,
    imported: Option<&Accountant>,
) -> rusqlite::Result<(BTreeMap<String, Account>, i64)> {
    connection.execute_batch(PRAGMAS)?;
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for step in &MIGRATIONS[from as usize..] {
        transaction.execute_batch(step)?;
    }
    if let Some(accountant) = imported {
        transaction.execute("DELETE FROM accounts", [])?;
        write(&transaction, &BTreeMap::new(), accountant)?;
    }
    // Written even when it is current, so that a file which cannot be written is found out at the start.
    transaction.pragma_update(None, "user_version", VERSION)?;
    // A file that cannot be loaded must stay as it is.
    let loaded = load(&transaction)?;
    transaction.commit()?;
    Ok(loaded)
}

fn write(
    transaction: &Transaction,
    saved: &BTreeMap<String, Account>,
    accountant: &Accountant,
) -> rusqlite::Result<()> {
    let mut put = transaction.prepare(&format!("INSERT OR REPLACE INTO accounts VALUES ({})", ["?"; 17].join(",")))?;
    for (name, account) in accountant.by_name.iter().filter(|(name, new)| saved.get(*name) != Some(new)) {
        let [factor, floor, ceiling] = account.admin_settings;
        let until = |leased: LeasedValue| leased.lease.map(|lease| lease.until);
        let before = |leased: LeasedValue| leased.lease.and_then(|lease| lease.before);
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
    for name in saved.keys().filter(|name| !accountant.by_name.contains_key(*name)) {
        delete.execute([name])?;
    }
    transaction.execute("UPDATE clock SET updated = ?", [accountant.updated])?;
    Ok(())
}

fn load(connection: &Connection) -> rusqlite::Result<(BTreeMap<String, Account>, i64)> {
    let account = |row: &Row| {
        let account = Account {
            priority: row.get("priority")?,
            admin_settings: [
                read_setting(row, AdminSetting::Factor, "factor")?,
                read_setting(row, AdminSetting::Floor, "floor")?,
                read_setting(row, AdminSetting::Ceiling, "ceiling")?,
            ],
            held: WeightedUsage { slots: row.get("slots")?, weight: row.get("weight")? },
            slot_seconds: row.get("slot_seconds")?,
            weight_seconds: row.get("weight_seconds")?,
            first_use: row.get("first_use")?,
            last_use: row.get("last_use")?,
            ..Account::NEW
        };
        Ok((row.get("name")?, account))
    };
    let by_name = connection.prepare("SELECT * FROM accounts")?.query_map([], account)?.collect::<Result<_, _>>()?;
    Ok((by_name, read_clock(connection)?))
}

fn read_setting(row: &Row, setting: AdminSetting, column: &str) -> rusqlite::Result<LeasedValue> {
    let value_of =
        |column: &str| row.get(column).map(|number: Option<f64>| setting.value_of(number?.min(WORST_PRIORITY)).ok()?);
    let until: Option<i64> = row.get(format!("{column}_until").as_str())?;
    let before = value_of(&format!("{column}_before"))?;
    Ok(LeasedValue { value: value_of(column)?, lease: until.map(|until| SettingLease { until, before }) })
}
