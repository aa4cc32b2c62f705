//! Priorities, usage and edits, and the helpers for the tests of the database and the listings.

mod files;
mod listings;

use eyrie_matchmaker::ROOT_GROUP;

use super::*;

const DAY: i64 = 86_400;
const HALF_LIFE: Duration = Duration::from_secs(DAY as u64);

fn factors() -> AccountantSettings {
    with("")
}

fn with(more: &str) -> AccountantSettings {
    let knobs =
        "DEFAULT_PRIO_FACTOR = 1\nNICE_USER_PRIO_FACTOR = 100\nREMOTE_PRIO_FACTOR = 10\nACCOUNTANT_LOCAL_DOMAIN = home";
    crate::settings::tests::settings(&format!("{knobs}\n{more}")).unwrap().accounting
}

fn slots(slots: i64) -> WeightedUsage {
    WeightedUsage { slots, weight: slots as f64 }
}

fn holding(weight: f64) -> Accountant {
    let mut accountant = Accountant::default();
    accountant.advance(DAY, HALF_LIFE);
    accountant.rebuild([("ann@home", WeightedUsage { slots: 2, weight })], &factors());
    accountant
}

fn lease(setting: AdminSetting, value: f64, seconds: i64) -> AccountEdit {
    AccountEdit::Lease { setting, value, seconds }
}

#[test]
fn priority_moves_half_way_to_usage_in_each_half_life() {
    let mut accountant = holding(8.5);
    accountant.advance(2 * DAY, HALF_LIFE);
    assert_eq!(accountant.terms("ann@home", &factors()).priority, 4.5);
    accountant.rebuild([], &factors());
    for (day, priority) in [(3, 2.25), (40, BEST_PRIORITY)] {
        accountant.advance(day * DAY, HALF_LIFE);
        assert_eq!(accountant.terms("ann@home", &factors()).priority, priority);
    }
    accountant.rebuild([], &factors());
    let ad = accountant.ad("ann@home", ListingForm::Direct, &factors(), "cm").unwrap();
    assert_eq!(ad.real("WeightedAccumulatedUsage"), Some(8.5 * DAY as f64));
    assert_eq!(ad.int("LastUsageTime"), Some(2 * DAY));
}

#[test]
fn a_clock_that_steps_back_charges_nothing() {
    let mut accountant = holding(8.0);
    accountant.advance(1, HALF_LIFE);
    let account = accountant.by_name["ann@home"];
    assert_eq!((account.priority, account.weight_seconds), (BEST_PRIORITY, 0.0));
}

#[test]
fn an_administrators_factor_beats_the_nice_group_remote_and_default_ones() {
    let mut accountant = Accountant::default();
    let settings = with("GROUP_NAMES = lab\nGROUP_PRIO_FACTOR_lab = 6");
    accountant.edit("lab.bo@away", AccountEdit::Set(AdminSetting::Factor, 4.0), 0).unwrap();
    for (name, priority) in [
        ("ann@home", 0.5),
        ("ann@away", 5.0),
        ("lab.ann@away", 3.0),
        ("nice-user.ann@away", 50.0),
        ("lab.bo@away", 2.0),
    ] {
        assert_eq!(accountant.terms(name, &settings).priority, priority, "{name}");
    }
}

#[test]
fn edits_are_held_to_sane_names_and_values() {
    let mut accountant = Accountant::default();
    for (name, edit, refusal) in [
        ("a b", AccountEdit::Set(AdminSetting::Factor, 2.0), AccountRefusal::Name),
        ("ann@home", AccountEdit::Set(AdminSetting::Factor, f64::INFINITY), AccountRefusal::Value),
        ("ann@home", AccountEdit::Priority(f64::NAN), AccountRefusal::Value),
        ("ann@home", lease(AdminSetting::Floor, 1.0, 0), AccountRefusal::Duration),
        ("ann@home", AccountEdit::CancelLease(AdminSetting::Floor), AccountRefusal::NotLeased(AdminSetting::Floor)),
    ] {
        assert_eq!(accountant.edit(name, edit, 0), Err(refusal));
    }
    assert_eq!((accountant.by_name.len(), accountant.edits()), (0, 0));
    for edit in
        AdminSetting::ALL.map(|setting| AccountEdit::Set(setting, -3.0)).into_iter().chain([AccountEdit::Priority(0.0)])
    {
        accountant.edit("ann@home", edit, 0).unwrap();
    }
    assert_eq!(
        accountant.terms("ann@home", &factors()),
        UserTerms { priority: BEST_PRIORITY, floor: 0.0, ceiling: None }
    );
}

#[test]
fn a_priority_set_before_the_first_cycle_ages_from_then() {
    let mut accountant = Accountant::default();
    accountant.edit("ann@home", AccountEdit::Priority(8.0), 100 * DAY).unwrap();
    accountant.advance(101 * DAY, HALF_LIFE);
    assert_eq!(accountant.terms("ann@home", &factors()).priority, 4.0);
}

#[test]
fn a_lease_gives_back_what_was_there_before() {
    let mut accountant = Accountant::default();
    let mut edit = |edit| accountant.edit("ann@home", edit, DAY);
    edit(AccountEdit::Set(AdminSetting::Ceiling, 9.0)).unwrap();
    edit(lease(AdminSetting::Ceiling, 0.0, 10)).unwrap();
    edit(lease(AdminSetting::Factor, 8.0, 20)).unwrap();
    edit(lease(AdminSetting::Floor, 2.0, i64::MAX)).unwrap();
    edit(AccountEdit::Set(AdminSetting::Factor, 6.0)).unwrap();
    assert_eq!(edit(lease(AdminSetting::Ceiling, 5.0, 99)), Err(AccountRefusal::Leased { seconds: 10 }));
    for (second, priority, ceiling, edits) in [(9, 3.0, 0.0, 5), (10, 3.0, 9.0, 6), (20, 0.5, 9.0, 7)] {
        accountant.advance(DAY + second, HALF_LIFE);
        assert_eq!(
            accountant.terms("ann@home", &factors()),
            UserTerms { priority, floor: 2.0, ceiling: Some(ceiling) }
        );
        assert_eq!(accountant.edits(), edits);
    }
    accountant.edit("ann@home", AccountEdit::CancelLease(AdminSetting::Floor), DAY + 20).unwrap();
    assert_eq!(accountant.terms("ann@home", &factors()).floor, 0.0);
}

#[test]
fn a_group_is_charged_for_its_own_users_and_ranked_by_its_whole_subtree() {
    let mut accountant = holding(0.0);
    let settings = with("GROUP_NAMES = lab, lab.ice");
    accountant.rebuild([("ann@home", slots(1)), ("LAB.bo@home", slots(2)), ("lab.ice.cy@home", slots(9))], &settings);
    accountant.edit("lab.ice.cy@home", AccountEdit::Delete, DAY).unwrap();
    accountant.set_usage("lab.ice.cy@home", slots(4), &settings);
    accountant.set_usage("lab", slots(50), &settings);
    accountant.advance(2 * DAY, HALF_LIFE);
    for (group, own, subtree) in [(ROOT_GROUP, 1.0, 1.0), ("lab", 2.0, 6.0), ("lab.ice", 4.0, 4.0)] {
        let account = accountant.by_name[group];
        assert_eq!((account.weight_seconds, account.priority), (own * DAY as f64, 0.25 + subtree / 2.0), "{group}");
    }
}

#[test]
fn an_account_with_nothing_to_remember_goes() {
    let mut accountant = holding(1.0);
    accountant.edit("bo@home", AccountEdit::Set(AdminSetting::Floor, 4.0), DAY).unwrap();
    accountant.edit("cy@home", lease(AdminSetting::Factor, 4.0, 10), DAY).unwrap();
    accountant.set_usage("idle@home", WeightedUsage::default(), &factors());
    let mut after = |day: i64, reset: bool| {
        accountant.advance(day * DAY, HALF_LIFE);
        accountant.rebuild([], &factors());
        if reset {
            accountant.reset_all_usage(day * DAY);
        }
        accountant.names(&factors()).skip(1).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(after(2, false), "ann@home bo@home");
    assert_eq!(after(9, true), "ann@home bo@home");
    assert_eq!(after(11, false), "bo@home");
}

#[test]
fn when_the_accounts_are_full_the_longest_idle_make_way() {
    let idle = |n: usize| (format!("{n}@home"), Account { weight_seconds: 1.0, last_use: n as i64, ..Account::NEW });
    let mut accountant = Accountant { by_name: (0..MAX_ACCOUNTS).map(idle).collect(), ..Accountant::default() };
    accountant.edit("0@home", AccountEdit::Set(AdminSetting::Factor, 2.0), 9 * DAY).unwrap();
    assert_eq!(accountant.edit("new@home", AccountEdit::Priority(2.0), 9 * DAY), Err(AccountRefusal::Full));
    accountant.rebuild([("new@home", slots(1))], &factors());
    let kept = ["0@home", "1@home", "9999@home", "new@home"].map(|name| accountant.by_name.contains_key(name));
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
    let mut accountant = Accountant::default();
    assert!(accountant.has_room_to_spare_for("new"));
    accountant.by_name.extend((0..MAX_ACCOUNTS / 2).map(|number| (number.to_string(), Account::NEW)));
    assert_eq!(["7", "new"].map(|name| accountant.has_room_to_spare_for(name)), [true, false]);
}
