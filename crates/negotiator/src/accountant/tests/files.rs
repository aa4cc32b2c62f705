//! Saving, migrating, importing and exporting the accounts, also after crashes and damage.

use std::fs;

use rusqlite::Connection;
use tempfile::TempDir;

use super::*;

const HTCONDOR_FILE: &str = "107 1 CreationTimestamp 80000
101 Accountant. * *
103 Accountant. LastUpdateTime 86400
101 Customer.lab * *
103 Customer.lab PriorityFactor 6.000000
103 Customer.lab WeightedAccumulatedUsage 70.000000
101 Customer.never@away * *
103 Customer.never@away PriorityFactor 10.000000
105
101 Customer.lab.ann@home * *
103 Customer.lab.ann@home PriorityFactor 6.000000
103 Customer.lab.ann@home Priority 8.000000
103 Customer.lab.ann@home ResourcesUsed 2
103 Customer.lab.ann@home WeightedResourcesUsed 4.000000
103 Customer.lab.ann@home AccumulatedUsage 30.000000
103 Customer.lab.ann@home WeightedAccumulatedUsage 60.000000
103 Customer.lab.ann@home WeightedUnchargedTime 10.000000
103 Customer.lab.ann@home BeginUsageTime 81000
103 Customer.lab.ann@home LastUsageTime 86000
103 Customer.lab.ann@home Ceiling -1
101 Resource.slot1@node@<10.0.0.1:9618> * *
106
101 Customer.bo@home * *
103 Customer.bo@home PriorityFactorPreLeaseValue 1.000000
103 Customer.bo@home PriorityFactorLeaseExpiration 90000
103 Customer.bo@home PriorityFactor 40.000000
103 Customer.bo@home Floor 2
103 Customer.bo@home CeilingPreLeaseValue 3
103 Customer.bo@home CeilingLeaseExpiration 0
103 Customer.bo@home Ceiling 7
";

fn spool() -> (TempDir, AccountantSettings) {
    let folder = tempfile::tempdir().unwrap();
    let settings = with(&format!("SPOOL = {}\nGROUP_NAMES = lab\nGROUP_PRIO_FACTOR_lab = 6", folder.path().display()));
    (folder, settings)
}

fn put_htcondor_file(settings: &AccountantSettings, text: &str) {
    fs::write(settings.htcondor_file.as_ref().unwrap(), text).unwrap();
}

fn open(settings: &AccountantSettings) -> Accountant {
    AccountantDb::open(settings).unwrap().1
}

fn refusal(settings: &AccountantSettings) -> String {
    AccountantDb::open(settings).err().unwrap().to_string()
}

#[test]
fn what_was_saved_is_there_without_a_clean_close() {
    let (_folder, settings) = spool();
    let (mut file, _) = AccountantDb::open(&settings).unwrap();
    let mut accountant = holding(3.0);
    accountant.set_usage("lab.cy@home", slots(2), &settings);
    accountant.edit("gone@home", AccountEdit::Set(AdminSetting::Factor, 2.0), DAY).unwrap();
    file.save(accountant.clone(), &settings).unwrap();
    accountant.edit("gone@home", AccountEdit::Delete, DAY).unwrap();
    for (value, setting) in (2..).zip(AdminSetting::ALL) {
        accountant.edit("bo@home", AccountEdit::Set(setting, value as f64), DAY).unwrap();
        accountant.edit("bo@home", lease(setting, 10.0 * value as f64, value * DAY), DAY).unwrap();
    }
    accountant.advance(2 * DAY, HALF_LIFE);
    file.save(accountant.clone(), &settings).unwrap();
    assert_eq!(open(&settings), Accountant { edits: 0, ..accountant });
}

#[test]
fn a_file_of_version_1_is_brought_up_to_date_and_an_older_one_of_htcondors_is_not_read() {
    let (_folder, settings) = spool();
    put_htcondor_file(&settings, &HTCONDOR_FILE.replace("LastUpdateTime 86400", "LastUpdateTime 800"));
    let version_1 = "
        PRAGMA journal_mode = WAL;
        CREATE TABLE accounts (
            name TEXT PRIMARY KEY, priority REAL NOT NULL CHECK (priority > 0), factor REAL CHECK (factor > 0),
            slots INTEGER NOT NULL, weight REAL NOT NULL, slot_seconds REAL NOT NULL, weight_seconds REAL NOT NULL,
            first_use INTEGER NOT NULL, last_use INTEGER NOT NULL
        ) STRICT, WITHOUT ROWID;
        CREATE TABLE clock (updated INTEGER NOT NULL) STRICT;
        INSERT INTO clock VALUES (900);
        INSERT INTO accounts VALUES ('ann@home', 2.5, 4, 1, 2, 30, 60, 700, 800);
        PRAGMA user_version = 1;";
    Connection::open(&settings.file).unwrap().execute_batch(version_1).unwrap();

    let (mut file, mut accountant) = AccountantDb::open(&settings).unwrap();
    let ann = accountant.by_name["ann@home"];
    assert_eq!((ann.held, ann.slot_seconds, ann.weight_seconds), (WeightedUsage { slots: 1, weight: 2.0 }, 30.0, 60.0));
    assert_eq!((ann.first_use, ann.last_use, accountant.updated), (700, 800, 900));
    assert_eq!(Vec::from_iter(accountant.by_name.keys()), [ROOT_GROUP, "ann@home"]);
    accountant.edit("ann@home", AccountEdit::Set(AdminSetting::Ceiling, 3.0), 900).unwrap();
    file.save(accountant, &settings).unwrap();
    assert_eq!(
        open(&settings).terms("ann@home", &settings),
        UserTerms { priority: 10.0, floor: 0.0, ceiling: Some(3.0) }
    );
    assert_eq!(file_version(&settings), 2);
}

fn file_version(settings: &AccountantSettings) -> i64 {
    Connection::open(&settings.file).unwrap().pragma_query_value(None, "user_version", |row| row.get(0)).unwrap()
}

#[test]
fn a_newer_or_damaged_file_is_refused_and_left_alone() {
    let (_one, newer) = spool();
    let (_other, damaged) = spool();
    Connection::open(&newer.file).unwrap().pragma_update(None, "user_version", 99).unwrap();
    fs::write(&damaged.file, "not a database ".repeat(100)).unwrap();
    for (settings, complaint) in [(newer, "format version 99"), (damaged, "cannot read the accounts")] {
        let before = fs::read(&settings.file).unwrap();
        let error = refusal(&settings);
        assert!(error.contains(complaint) && error.contains(settings.file.to_str().unwrap()), "{error}");
        assert_eq!(fs::read(&settings.file).unwrap(), before);
    }
}

/// Accounts with every kind of setting, saved on the second day.
fn save_varied_accounts(settings: &AccountantSettings) -> Accountant {
    let (mut file, mut accountant) = AccountantDb::open(settings).unwrap();
    accountant.set_usage("lab.cy@home", slots(2), settings);
    accountant.edit("same@home", AccountEdit::Set(AdminSetting::Factor, settings.factor("same@home")), DAY).unwrap();
    for (value, setting) in (2..).zip(AdminSetting::ALL) {
        accountant.edit("ed@home", AccountEdit::Set(setting, value as f64), DAY).unwrap();
        accountant.edit("ed@home", lease(setting, 10.5 * value as f64, value * DAY), DAY).unwrap();
        accountant.edit("di@home", lease(setting, 7.0, value * DAY), DAY).unwrap();
    }
    accountant.advance(2 * DAY, HALF_LIFE);
    file.save(accountant.clone(), settings).unwrap();
    file.export_now(settings);
    Accountant { edits: 0, ..accountant }
}

#[test]
fn a_backup_manager_takes_the_replicated_file_in_place_of_its_older_accounts() {
    let (_one, primary) = spool();
    let (_other, backup) = spool();
    put_htcondor_file(&backup, HTCONDOR_FILE);
    assert!(open(&backup).by_name.contains_key("lab.ann@home"));
    let accountant = save_varied_accounts(&primary);
    fs::copy(primary.htcondor_file.as_ref().unwrap(), backup.htcondor_file.as_ref().unwrap()).unwrap();
    assert_eq!(open(&backup), accountant);
}

#[test]
fn a_start_on_a_full_disk_takes_the_replicated_file_and_leaves_it_until_it_is_saved() {
    let (_one, primary) = spool();
    let (_other, mut backup) = spool();
    backup.is_replicated = true;
    put_htcondor_file(&backup, HTCONDOR_FILE);
    let older = open(&backup);
    let newer = save_varied_accounts(&primary);
    let replica = backup.htcondor_file.as_ref().unwrap();
    fs::copy(primary.htcondor_file.as_ref().unwrap(), replica).unwrap();
    let replicated = fs::read(replica).unwrap();

    let (mut file, accountant) = AccountantDb::open_without_writing(&backup).unwrap().unwrap();
    assert_eq!(accountant, newer);
    file.export_now(&backup);
    assert_eq!(fs::read(replica).unwrap(), replicated);

    fs::remove_file(replica).unwrap();
    file.save(accountant, &backup).unwrap();
    drop(file);
    assert!(fs::read_to_string(replica).unwrap().contains("ed@home"));
    fs::remove_file(replica).unwrap();
    assert_eq!(open(&backup), newer);
    fs::rename(backup.file.with_added_extension("before-import"), &backup.file).unwrap();
    assert_eq!(open(&backup), older);
}

#[test]
fn what_htcondor_did_between_two_moves_is_kept_and_so_is_its_first_file() {
    let (_folder, settings) = spool();
    let path = settings.htcondor_file.as_ref().unwrap();
    put_htcondor_file(&settings, HTCONDOR_FILE);
    save_varied_accounts(&settings);
    let by_htcondor = "103 Customer.same@home Floor 9\n";
    put_htcondor_file(&settings, &(fs::read_to_string(path).unwrap() + by_htcondor));
    let accountant = open(&settings);
    assert_eq!(accountant.terms("same@home", &settings).floor, 9.0);
    assert!(accountant.by_name.contains_key("lab.cy@home") && accountant.by_name.contains_key("lab.ann@home"));
    assert_eq!(fs::read_to_string(path.with_added_extension("before-eyrie")).unwrap(), HTCONDOR_FILE);
}

#[test]
fn accounts_that_an_import_replaces_can_be_put_back() {
    let (_folder, settings) = spool();
    let accountant = save_varied_accounts(&settings);
    put_htcondor_file(&settings, &format!("101 Accountant. * *\n103 Accountant. LastUpdateTime {}\n", 3 * DAY));
    assert!(!open(&settings).by_name.contains_key("ed@home"));
    // A second start imports the same file, and must not back up what the first one left.
    open(&settings);
    fs::rename(settings.file.with_added_extension("before-import"), &settings.file).unwrap();
    fs::remove_file(settings.htcondor_file.as_ref().unwrap()).unwrap();
    assert_eq!(open(&settings), accountant);
}

#[test]
fn a_damaged_copy_does_not_replace_the_saved_original() {
    let (_folder, settings) = spool();
    let kept =
        |suffix| fs::read_to_string(settings.htcondor_file.as_ref().unwrap().with_added_extension(suffix)).unwrap();
    put_htcondor_file(&settings, HTCONDOR_FILE);
    let accountant = save_varied_accounts(&settings);
    put_htcondor_file(&settings, "nonsense\n");
    assert_eq!(open(&settings), accountant);
    assert_eq!([kept("before-eyrie"), kept("damaged")], [HTCONDOR_FILE, "nonsense\n"]);
}

#[test]
fn a_damaged_file_is_set_aside_and_its_accounts_come_from_their_copy() {
    let (folder, settings) = spool();
    let accountant = save_varied_accounts(&settings);
    fs::write(&settings.file, "x".repeat(5000)).unwrap();
    assert_eq!(open(&settings), accountant);
    let files = fs::read_dir(&folder).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap());
    assert_eq!(files.filter(|bytes| *bytes == [b'x'; 5000]).count(), 1);
}

#[test]
fn damage_to_the_write_ahead_log_after_a_crash_loses_no_edit() {
    let (folder, settings) = spool();
    let (crashed, restarted) = spool();
    let (mut file, mut accountant) = AccountantDb::open(&settings).unwrap();
    for number in 0..5 {
        accountant.edit(&format!("{number}@home"), AccountEdit::Set(AdminSetting::Factor, 2.0), DAY).unwrap();
        file.save(accountant.clone(), &settings).unwrap();
    }
    let mut log = fs::read(folder.path().join("Accounts.sqlite-wal")).unwrap();
    log[100] ^= 1;
    fs::write(crashed.path().join("Accounts.sqlite-wal"), log).unwrap();
    fs::copy(&settings.file, &restarted.file).unwrap();
    assert_eq!(open(&restarted).by_name, accountant.by_name);
}

#[test]
fn a_second_negotiator_leaves_the_first_ones_copy_alone() {
    let (folder, first) = spool();
    let second = with(&format!("SPOOL = {}\nEYRIE_ACCOUNTS_FILE = $(SPOOL)/second", folder.path().display()));
    save_varied_accounts(&second);
    assert_eq!(open(&first), Accountant::default());
}

#[test]
fn absurd_numbers_in_the_file_are_brought_within_bounds() {
    let (_folder, settings) = spool();
    put_htcondor_file(&settings, HTCONDOR_FILE);
    open(&settings);
    fs::remove_file(settings.htcondor_file.as_ref().unwrap()).unwrap();
    let edit = "UPDATE accounts SET priority = 9e999, factor = 9e999, slots = 9223372036854775807, weight = 9e999";
    Connection::open(&settings.file).unwrap().execute_batch(edit).unwrap();
    let mut accountant = open(&settings);
    accountant.set_usage("lab.bo@home", slots(1), &settings);
    accountant.advance(2 * DAY, HALF_LIFE);
    assert!(accountant.terms("lab.ann@home", &settings).priority.is_finite());
}

#[test]
fn htcondors_accounts_are_imported_once_without_its_copies_of_the_configured_factors() {
    let (_folder, settings) = spool();
    put_htcondor_file(&settings, HTCONDOR_FILE);
    let mut accountant = open(&settings);
    assert_eq!(fs::read_to_string(settings.htcondor_file.as_ref().unwrap()).unwrap(), HTCONDOR_FILE);
    assert_eq!(Vec::from_iter(accountant.by_name.keys()), ["bo@home", "lab", "lab.ann@home"]);
    let held = WeightedUsage { slots: 2, weight: 4.0 };
    let slot_seconds = 30.0;
    let weight_seconds = 70.0;
    let first_use = 81_000;
    let last_use = 86_000;
    let ann = Account { priority: 8.0, held, slot_seconds, weight_seconds, first_use, last_use, ..Account::NEW };
    assert_eq!((accountant.by_name["lab.ann@home"], accountant.updated), (ann, DAY));
    assert_eq!(accountant.by_name["lab"], Account { held, held_in_subtree: held, weight_seconds, ..Account::NEW });

    put_htcondor_file(&settings, "nonsense\n");
    assert_eq!(open(&settings), accountant);
    let later = with("DEFAULT_PRIO_FACTOR = 4");
    assert_eq!(accountant.terms("bo@home", &later), UserTerms { priority: 20.0, floor: 2.0, ceiling: Some(7.0) });
    accountant.advance(90_000, HALF_LIFE);
    assert_eq!(accountant.terms("bo@home", &later), UserTerms { priority: 2.0, floor: 2.0, ceiling: Some(7.0) });
}

#[test]
fn a_damaged_file_of_htcondors_imports_nothing_until_it_is_mended() {
    let (_folder, settings) = spool();
    let path = settings.htcondor_file.as_ref().unwrap();
    fs::create_dir(path).unwrap();
    assert!(refusal(&settings).contains("not a plain file"));
    fs::remove_dir(path).unwrap();
    for (text, line) in [
        (HTCONDOR_FILE.replace("Priority 8.0", "Priority 8,0"), 12),
        (HTCONDOR_FILE.replace("Floor 2", "Floor nan"), 27),
        (HTCONDOR_FILE.replace("106", "106\n\0\0\0"), 23),
        (HTCONDOR_FILE.replace('\n', "\r"), 1),
        (format!("{HTCONDOR_FILE}101 1.0 Job Machine\n"), 31),
    ] {
        put_htcondor_file(&settings, &text);
        let error = refusal(&settings);
        assert!(error.contains(path.to_str().unwrap()) && error.contains("Mend the file"), "{error}");
        assert!([':', ' '].iter().any(|end| error.contains(&format!("line {line}{end}"))), "{error}");
        assert_eq!(file_version(&settings), 0);
    }
    put_htcondor_file(
        &settings,
        &format!("\u{feff}{}105\n102 Customer.bo@home\n", HTCONDOR_FILE.replace('\n', "\r\n\r\n")),
    );
    assert_eq!(open(&settings).by_name.len(), 3);
}

#[test]
fn an_import_that_fails_half_way_leaves_nothing_and_is_done_again() {
    let (_folder, settings) = spool();
    put_htcondor_file(&settings, HTCONDOR_FILE);
    let database = Connection::open(&settings.file).unwrap();
    database.execute_batch("CREATE TABLE clock (obstacle)").unwrap();
    assert!(refusal(&settings).contains("already exists"));
    database.execute_batch("DROP TABLE clock").unwrap();
    assert_eq!(open(&settings).by_name.len(), 3);
}

#[test]
fn an_empty_knob_turns_the_import_off() {
    let (folder, settings) = spool();
    put_htcondor_file(&settings, "nonsense\n");
    let settings = with(&format!("SPOOL = {}\nACCOUNTANT_DATABASE_FILE =", folder.path().display()));
    assert_eq!(open(&settings), Accountant::default());
}

#[test]
fn the_file_levels_off_while_users_come_and_go() {
    let (folder, settings) = spool();
    let (mut file, mut accountant) = AccountantDb::open(&settings).unwrap();
    let sizes = [0..40, 40..160].map(|rounds| {
        for round in rounds {
            let names: Vec<_> = (0..200).map(|n| format!("{round}-{n}@home")).collect();
            accountant.advance(DAY + round, HALF_LIFE);
            accountant.rebuild(names.iter().map(|name| (name.as_str(), WeightedUsage::default())), &settings);
            file.save(accountant.clone(), &settings).unwrap();
        }
        fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum::<u64>()
    });
    assert!(sizes[1] < sizes[0] + (64 << 10), "{sizes:?}");
}
