//! The numbered listings of `condor_userprio`.

use super::*;

#[test]
fn groups_come_first_level_by_level_and_roll_up() {
    let settings = with("GROUP_NAMES = a, a.x, b\nGROUP_QUOTA_a.x = 3\nGROUP_ACCEPT_SURPLUS_a.x = true");
    let mut accountant = holding(0.0);
    accountant.rebuild([("ann@home", slots(1)), ("a.bo@home", slots(2)), ("a.x.cy@home", slots(4))], &settings);
    let state = GroupState { quota: 2.5, subtree_quota: 2.5, requested: 7.0, sort_key: 1.5 };
    accountant.note_groups(&[GroupState::default(), GroupState::default(), state, GroupState::default()], &settings);
    accountant.note_groups(&[GroupState::default()], &settings);
    accountant.note_limits(vec![("db.read".into(), 1.5)]);
    for (form, used) in [(ListingForm::Numbered, [1, 2, 0, 4]), (ListingForm::RolledUp, [7, 6, 0, 4])] {
        let pieces = accountant.numbered(form, &settings);
        let ad = pieces[0].edit().merge(&pieces[1]).build();
        assert_eq!([1, 2, 3, 4].map(|n| ad.string(&format!("Name{n}")).unwrap()), [ROOT_GROUP, "a", "b", "a.x"]);
        assert_eq!([1, 2, 3, 4].map(|n| ad.int(&format!("ResourcesUsed{n}")).unwrap()), used);
        let quotas = ["ConfigQuota4", "EffectiveQuota4", "Requested4", "GroupSortKey4", "ConcurrencyLimit_db_read"];
        assert_eq!(quotas.map(|name| ad.real(name).unwrap()), [3.0, 2.5, 7.0, 1.5, 1.5]);
        assert_eq!(["AccountingGroup4", "SurplusPolicy4"].map(|name| ad.string(name).unwrap()), ["a", "byquota"]);
        assert_eq!(ad.int("NumSubmittors"), Some(7));
    }
}

#[test]
fn a_numbered_listing_that_is_too_long_keeps_the_latest_users() {
    let user = |n: i64| (format!("{n}@home"), Account { last_use: n, ..Account::NEW });
    let accountant = Accountant { by_name: (1..=31_000).map(user).collect(), ..Accountant::default() };
    let pieces = accountant.numbered(ListingForm::RolledUp, &factors());
    let name = |number| pieces.iter().find_map(|piece| piece.string(&format!("Name{number}")));
    assert_eq!(pieces[0].int("NumSubmittors"), Some(30_000));
    assert_eq!([2, 30_000, 30_001].map(name), [Some("31000@home".into()), Some("1002@home".into()), None]);
}
