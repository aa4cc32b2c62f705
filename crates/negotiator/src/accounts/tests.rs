use super::*;

const DAY: i64 = 86_400;
const HALF_LIFE: Duration = Duration::from_secs(DAY as u64);

fn factors() -> Accounting {
    let knobs =
        "DEFAULT_PRIO_FACTOR = 1\nNICE_USER_PRIO_FACTOR = 100\nREMOTE_PRIO_FACTOR = 10\nACCOUNTANT_LOCAL_DOMAIN = home";
    crate::settings::tests::settings(knobs).unwrap().accounting
}

fn open(path: &std::path::Path) -> Result<(AccountsFile, Accounts), AccountsError> {
    let mut settings = factors();
    settings.file = path.into();
    AccountsFile::open(&settings)
}

fn holding(weight: f64) -> Accounts {
    let mut accounts = Accounts::default();
    accounts.advance(DAY, HALF_LIFE);
    accounts.rebuild([("ann@home", Usage { slots: 2, weight })], &factors());
    accounts
}

#[test]
fn priority_moves_half_way_to_usage_in_each_half_life() {
    let mut accounts = holding(8.5);
    accounts.advance(2 * DAY, HALF_LIFE);
    assert_eq!(accounts.terms("ann@home", &factors()).priority, 4.5);
    accounts.rebuild([], &factors());
    for (day, priority) in [(3, 2.25), (40, BEST_PRIORITY)] {
        accounts.advance(day * DAY, HALF_LIFE);
        assert_eq!(accounts.terms("ann@home", &factors()).priority, priority);
    }
    let ad = accounts.ad("ann@home", &factors(), "cm").unwrap();
    assert_eq!(ad.real("WeightedAccumulatedUsage"), Some(8.5 * DAY as f64));
    assert_eq!(ad.int("LastUsageTime"), Some(2 * DAY));
}

#[test]
fn a_clock_that_steps_back_charges_nothing() {
    let mut accounts = holding(8.0);
    accounts.advance(1, HALF_LIFE);
    assert_eq!(
        (accounts.by_name["ann@home"].priority, accounts.by_name["ann@home"].weight_seconds),
        (BEST_PRIORITY, 0.0)
    );
}

#[test]
fn an_administrators_factor_beats_the_nice_remote_and_default_ones() {
    let mut accounts = Accounts::default();
    accounts.edit("bo@away", Edit::Factor(4.0), 0).unwrap();
    for (name, priority) in [("ann@home", 0.5), ("ann@away", 5.0), ("nice-user.ann@away", 50.0), ("bo@away", 2.0)] {
        assert_eq!(accounts.terms(name, &factors()).priority, priority, "{name}");
    }
}

#[test]
fn edits_are_held_to_sane_names_and_values() {
    let mut accounts = Accounts::default();
    assert_eq!(accounts.edit("a b", Edit::Factor(2.0), 0), Err(Refused::Name));
    assert_eq!(accounts.edit("ann@home", Edit::Factor(f64::INFINITY), 0), Err(Refused::Value));
    assert_eq!(accounts.edit("ann@home", Edit::Priority(f64::NAN), 0), Err(Refused::Value));
    accounts.edit("ann@home", Edit::Factor(-3.0), 0).unwrap();
    accounts.edit("ann@home", Edit::Priority(0.0), 0).unwrap();
    assert_eq!(accounts.terms("ann@home", &factors()).priority, BEST_PRIORITY * LEAST_FACTOR);
}

#[test]
fn a_priority_set_before_the_first_cycle_ages_from_then() {
    let mut accounts = Accounts::default();
    accounts.edit("ann@home", Edit::Priority(8.0), 100 * DAY).unwrap();
    accounts.advance(101 * DAY, HALF_LIFE);
    assert_eq!(accounts.terms("ann@home", &factors()).priority, 4.0);
}

#[test]
fn a_user_who_never_ran_anything_is_forgotten_on_leaving() {
    let mut accounts = Accounts::default();
    accounts.edit("bo@home", Edit::Factor(4.0), 0).unwrap();
    accounts.rebuild([("ann@home", Usage::default())], &factors());
    assert_eq!(accounts.names().count(), 3);
    accounts.rebuild([], &factors());
    assert_eq!(accounts.names().collect::<Vec<_>>(), [ROOT_GROUP, "bo@home"]);
}

#[test]
fn what_was_saved_is_there_without_a_clean_close() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("accounts");
    let (mut file, _) = open(&path).unwrap();
    let mut accounts = holding(3.0);
    accounts.edit("gone@home", Edit::Factor(2.0), 0).unwrap();
    file.save(accounts.clone()).unwrap();
    accounts.edit("gone@home", Edit::Delete, 0).unwrap();
    accounts.edit("bo@home", Edit::Factor(7.0), 0).unwrap();
    accounts.advance(2 * DAY, HALF_LIFE);
    file.save(accounts.clone()).unwrap();
    assert_eq!(open(&path).unwrap().1.by_name["ann@home"], accounts.by_name["ann@home"]);
}

#[test]
fn a_newer_or_damaged_file_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (newer, damaged) = (folder.path().join("newer"), folder.path().join("damaged"));
    rusqlite::Connection::open(&newer).unwrap().pragma_update(None, "user_version", 99).unwrap();
    std::fs::write(&damaged, "not a database ".repeat(100)).unwrap();
    for (path, complaint) in [(newer, "format version 99"), (damaged, "cannot read the accounts")] {
        let before = std::fs::read(&path).unwrap();
        let error = open(&path).err().unwrap().to_string();
        assert!(error.contains(complaint) && error.contains(path.to_str().unwrap()), "{error}");
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
