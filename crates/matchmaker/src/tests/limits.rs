//! Concurrency limits.

use crate::{ConcurrencyLimits, MatchPolicy, RejectReason, RoundInput, parse_limits};

fn pool() -> RoundInput {
    let named = [("db".to_owned(), 7.0), ("lic.a".to_owned(), 1.0)].into_iter().collect();
    let limits = ConcurrencyLimits { named, sets: [("lic".to_owned(), 2.0)].into_iter().collect(), others: Some(3.0) };
    RoundInput::under(MatchPolicy { limits, ..MatchPolicy::default() })
        .slots(4, r#"Net = "east""#)
        .slots(4, r#"Net = "west""#)
}

#[test]
fn a_limit_is_sized_by_its_name_then_its_set_then_the_default() {
    for (list, count, full) in [("DB:3", 2, "db"), ("lic.a", 1, "lic.a"), ("db, lic.b", 2, "lic.b"), ("x", 3, "x")] {
        let round = pool().user(1.0, 0.0, &[(8, &format!("ConcurrencyLimits = {list:?}"))]);
        assert_eq!(
            (round.counts(), round.reasons(0)),
            (vec![count], vec![RejectReason::ConcurrencyLimit(full.into())])
        );
    }
}

#[test]
fn running_jobs_and_other_users_count_against_a_limit() {
    let job = [(8, r#"ConcurrencyLimits = "db:2""#)];
    let mut round = pool().user(1.0, 0.0, &job).user(2.0, 0.0, &job);
    round.limits.insert("db".into(), 3.0);
    assert_eq!(round.counts(), [2, 0]);
}

#[test]
fn limits_may_depend_on_the_slot() {
    assert_eq!(pool().user(1.0, 0.0, &[(8, "ConcurrencyLimits = TARGET.Net")]).picks(0), [0, 1, 2, 4, 5, 6]);
}

#[test]
fn what_is_not_a_name_is_skipped_and_what_is_not_an_amount_is_one() {
    let parsed: Vec<_> = parse_limits("a:0.5,, 9z b:-1\tc.d:x e.f.g :3 h:nan").collect();
    assert_eq!(parsed, [("a", 0.5), ("b", 1.0), ("c.d", 1.0), ("h", 1.0)]);
}

#[test]
fn a_long_list_cannot_hide_a_limit() {
    let list = (0..300).map(|n| format!("n{n},")).collect::<String>() + "lic.a";
    assert_eq!(pool().user(1.0, 0.0, &[(8, &format!("ConcurrencyLimits = {list:?}"))]).counts(), [0]);
}
