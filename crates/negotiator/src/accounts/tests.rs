mod files;
mod listings;

use super::*;

const DAY: i64 = 86_400;
const HALF_LIFE: Duration = Duration::from_secs(DAY as u64);

fn factors() -> Accounting {
    with("")
}

fn with(more: &str) -> Accounting {
    let knobs =
        "DEFAULT_PRIO_FACTOR = 1\nNICE_USER_PRIO_FACTOR = 100\nREMOTE_PRIO_FACTOR = 10\nACCOUNTANT_LOCAL_DOMAIN = home";
    crate::settings::tests::settings(&format!("{knobs}\n{more}")).unwrap().accounting
}

fn slots(slots: i64) -> Usage {
    Usage { slots, weight: slots as f64 }
}

fn holding(weight: f64) -> Accounts {
    let mut accounts = Accounts::default();
    accounts.advance(DAY, HALF_LIFE);
    accounts.rebuild([("ann@home", Usage { slots: 2, weight })], &factors());
    accounts
}

fn lease(dial: Dial, value: f64, seconds: i64) -> Edit {
    Edit::Lease { dial, value, seconds }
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
    accounts.rebuild([], &factors());
    let ad = accounts.ad("ann@home", Form::Direct, &factors(), "cm").unwrap();
    assert_eq!(ad.real("WeightedAccumulatedUsage"), Some(8.5 * DAY as f64));
    assert_eq!(ad.int("LastUsageTime"), Some(2 * DAY));
}

#[test]
fn a_clock_that_steps_back_charges_nothing() {
    let mut accounts = holding(8.0);
    accounts.advance(1, HALF_LIFE);
    let account = accounts.by_name["ann@home"];
    assert_eq!((account.priority, account.weight_seconds), (BEST_PRIORITY, 0.0));
}

#[test]
fn an_administrators_factor_beats_the_nice_group_remote_and_default_ones() {
    let mut accounts = Accounts::default();
    let settings = with("GROUP_NAMES = lab\nGROUP_PRIO_FACTOR_lab = 6");
    accounts.edit("lab.bo@away", Edit::Set(Dial::Factor, 4.0), 0).unwrap();
    for (name, priority) in [
        ("ann@home", 0.5),
        ("ann@away", 5.0),
        ("lab.ann@away", 3.0),
        ("nice-user.ann@away", 50.0),
        ("lab.bo@away", 2.0),
    ] {
        assert_eq!(accounts.terms(name, &settings).priority, priority, "{name}");
    }
}

#[test]
fn edits_are_held_to_sane_names_and_values() {
    let mut accounts = Accounts::default();
    for (name, edit, refusal) in [
        ("a b", Edit::Set(Dial::Factor, 2.0), Refused::Name),
        ("ann@home", Edit::Set(Dial::Factor, f64::INFINITY), Refused::Value),
        ("ann@home", Edit::Priority(f64::NAN), Refused::Value),
        ("ann@home", lease(Dial::Floor, 1.0, 0), Refused::Duration),
        ("ann@home", Edit::CancelLease(Dial::Floor), Refused::NotLeased(Dial::Floor)),
    ] {
        assert_eq!(accounts.edit(name, edit, 0), Err(refusal));
    }
    assert_eq!((accounts.by_name.len(), accounts.edits()), (0, 0));
    for edit in Dial::ALL.map(|dial| Edit::Set(dial, -3.0)).into_iter().chain([Edit::Priority(0.0)]) {
        accounts.edit("ann@home", edit, 0).unwrap();
    }
    assert_eq!(accounts.terms("ann@home", &factors()), Terms { priority: BEST_PRIORITY, floor: 0.0, ceiling: None });
}

#[test]
fn a_priority_set_before_the_first_cycle_ages_from_then() {
    let mut accounts = Accounts::default();
    accounts.edit("ann@home", Edit::Priority(8.0), 100 * DAY).unwrap();
    accounts.advance(101 * DAY, HALF_LIFE);
    assert_eq!(accounts.terms("ann@home", &factors()).priority, 4.0);
}

#[test]
fn a_lease_gives_back_what_was_there_before() {
    let mut accounts = Accounts::default();
    let mut edit = |edit| accounts.edit("ann@home", edit, DAY);
    edit(Edit::Set(Dial::Ceiling, 9.0)).unwrap();
    edit(lease(Dial::Ceiling, 0.0, 10)).unwrap();
    edit(lease(Dial::Factor, 8.0, 20)).unwrap();
    edit(lease(Dial::Floor, 2.0, i64::MAX)).unwrap();
    edit(Edit::Set(Dial::Factor, 6.0)).unwrap();
    assert_eq!(edit(lease(Dial::Ceiling, 5.0, 99)), Err(Refused::Leased { seconds: 10 }));
    for (second, priority, ceiling, edits) in [(9, 3.0, 0.0, 5), (10, 3.0, 9.0, 6), (20, 0.5, 9.0, 7)] {
        accounts.advance(DAY + second, HALF_LIFE);
        assert_eq!(accounts.terms("ann@home", &factors()), Terms { priority, floor: 2.0, ceiling: Some(ceiling) });
        assert_eq!(accounts.edits(), edits);
    }
    accounts.edit("ann@home", Edit::CancelLease(Dial::Floor), DAY + 20).unwrap();
    assert_eq!(accounts.terms("ann@home", &factors()).floor, 0.0);
}

#[test]
fn a_group_is_charged_for_its_own_users_and_ranked_by_its_whole_subtree() {
    let mut accounts = holding(0.0);
    let settings = with("GROUP_NAMES = lab, lab.ice");
    accounts.rebuild([("ann@home", slots(1)), ("LAB.bo@home", slots(2)), ("lab.ice.cy@home", slots(9))], &settings);
    accounts.edit("lab.ice.cy@home", Edit::Delete, DAY).unwrap();
    accounts.hold("lab.ice.cy@home", slots(4), &settings);
    accounts.hold("lab", slots(50), &settings);
    accounts.advance(2 * DAY, HALF_LIFE);
    for (group, own, subtree) in [(ROOT_GROUP, 1.0, 1.0), ("lab", 2.0, 6.0), ("lab.ice", 4.0, 4.0)] {
        let account = accounts.by_name[group];
        assert_eq!((account.weight_seconds, account.priority), (own * DAY as f64, 0.25 + subtree / 2.0), "{group}");
    }
}

#[test]
fn an_account_with_nothing_to_remember_goes() {
    let mut accounts = holding(1.0);
    accounts.edit("bo@home", Edit::Set(Dial::Floor, 4.0), DAY).unwrap();
    accounts.edit("cy@home", lease(Dial::Factor, 4.0, 10), DAY).unwrap();
    accounts.hold("idle@home", Usage::default(), &factors());
    let mut after = |day: i64, reset: bool| {
        accounts.advance(day * DAY, HALF_LIFE);
        accounts.rebuild([], &factors());
        reset.then(|| accounts.reset_all_usage(day * DAY));
        accounts.names(&factors()).skip(1).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(after(2, false), "ann@home bo@home");
    assert_eq!(after(9, true), "ann@home bo@home");
    assert_eq!(after(11, false), "bo@home");
}

#[test]
fn when_the_accounts_are_full_the_longest_idle_make_way() {
    let idle = |n: usize| (format!("{n}@home"), Account { weight_seconds: 1.0, last_use: n as i64, ..Account::NEW });
    let mut accounts = Accounts { by_name: (0..MOST_ACCOUNTS).map(idle).collect(), ..Accounts::default() };
    accounts.edit("0@home", Edit::Set(Dial::Factor, 2.0), 9 * DAY).unwrap();
    assert_eq!(accounts.edit("new@home", Edit::Priority(2.0), 9 * DAY), Err(Refused::Full));
    accounts.rebuild([("new@home", slots(1))], &factors());
    let kept = ["0@home", "1@home", "9999@home", "new@home"].map(|name| accounts.by_name.contains_key(name));
    assert_eq!(kept, [true, false, true, true]);
}

#[test]
fn a_map_lets_others_set_the_factors_of_some_users() {
    let map =
        "CLASSAD_USER_MAPDATA_PRIORITY_FACTOR_AUTHORIZATION @=end\n* ann@home lab.,,ice.\n* /^(.*)@boss$/ \\1.\n@end";
    let settings = with(&format!("NEGOTIATOR_CLASSAD_USER_MAP_NAMES = PRIORITY_FACTOR_AUTHORIZATION\n{map}"));
    for (asker, user, may) in [
        ("ann@home", "ice.bo@home", true),
        ("ann@home", "bo@home", false),
        ("joann@home", "ice.bo@home", false),
        ("fire@boss", "fire.bo@home", true),
        ("fire@boss", "ice.bo@home", false),
    ] {
        assert_eq!(settings.may_set_factor(asker, user), may, "{asker} {user}");
    }
    assert!(!with(map).may_set_factor("ann@home", "ice.bo@home"));
}

#[test]
fn half_of_the_room_is_kept_for_real_users_and_administrators() {
    let mut accounts = Accounts::default();
    assert!(accounts.has_room_to_spare_for("new"));
    accounts.by_name.extend((0..MOST_ACCOUNTS / 2).map(|number| (number.to_string(), Account::NEW)));
    assert_eq!(["7", "new"].map(|name| accounts.has_room_to_spare_for(name)), [true, false]);
}
