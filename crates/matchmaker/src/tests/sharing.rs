use std::cell::Cell;
use std::time::Duration;

use crate::{Reason, Round};

fn pool(slots: usize) -> Round {
    Round::default().slots(slots, "")
}

#[test]
fn shares_are_in_inverse_proportion_to_priority() {
    let round = pool(8).user(1500.0, 0.0, &[(8, "")]).user(500.0, 0.0, &[(8, "")]);
    assert_eq!(round.counts(), [2, 6]);
    assert_eq!(round.untimed().shares, [0.25, 0.75]);
}

#[test]
fn slots_already_held_count_against_a_share() {
    assert_eq!(pool(6).user(1.0, 4.0, &[(9, "")]).user(1.0, 0.0, &[(9, "")]).counts(), [1, 5]);
}

#[test]
fn a_share_that_one_user_leaves_goes_to_the_others() {
    let round = pool(9).user(1.0, 0.0, &[(1, "")]).user(1.0, 0.0, &[(9, "")]).user(1.0, 0.0, &[(9, "")]);
    assert_eq!(round.counts(), [1, 4, 4]);
    assert_eq!(round.untimed().spins, 2);
}

#[test]
fn a_user_whose_jobs_fit_nowhere_holds_no_share() {
    assert_eq!(pool(4).user(1.0, 0.0, &[(9, "Requirements = false")]).user(9.0, 0.0, &[(9, "")]).counts(), [0, 4]);
}

#[test]
fn a_user_at_two_schedds_has_one_share() {
    let mut round = pool(8).user(1.0, 0.0, &[(3, "")]).user(1.0, 0.0, &[(9, "")]);
    round.submitters.push(round.submitters[0].clone());
    assert_eq!(round.counts(), [3, 4, 1]);
}

#[test]
fn the_share_of_an_awaited_submitter_is_left_untouched() {
    let mut round = pool(8).user(1.0, 0.0, &[]).user(1.0, 0.0, &[(9, "")]);
    round.submitters[0].requests = None;
    assert_eq!(round.counts(), [0, 4]);
    assert_eq!(round.untimed().awards[1].rejections, [(0, Reason::SubmitterLimit)]);
}

#[test]
fn shares_are_counted_in_slot_weight() {
    let round = Round::default().slots(1, "SlotWeight = 4").slots(4, "SlotWeight = 1");
    assert_eq!(round.user(1.0, 0.0, &[(9, "")]).user(1.0, 0.0, &[(9, "")]).counts(), [1, 4]);
}

#[test]
fn a_slot_bigger_than_any_share_goes_to_the_best_priority() {
    let round = Round::default().slots(1, "SlotWeight = 64");
    assert_eq!(round.user(2.0, 0.0, &[(1, "")]).user(1.0, 0.0, &[(1, "")]).counts(), [0, 1]);
}

#[test]
fn a_submitter_that_runs_out_of_time_leaves_its_share_to_the_others() {
    let mut round = pool(400).user(1.0, 0.0, &[(400, "")]).user(2.0, 0.0, &[(20, "")]);
    round.policy.time_per_submitter = Some(Duration::from_secs(30));
    let readings = Cell::new(0);
    let plan = round.plan(&|| Duration::from_secs(readings.replace(readings.get() + 1)));
    assert!(plan.awards[0].out_of_time && plan.awards[0].rejections.is_empty());
    assert!((1..200).contains(&plan.awards[0].matches.len()));
    assert!(!plan.awards[1].out_of_time);
    assert_eq!(plan.awards[1].matches.len(), 20);
}
