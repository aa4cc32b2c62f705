//! Fair share among submitters, with floors, ceilings and time limits.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::{MatchPolicy, PieSlice, RejectReason, RoundInput, RoundKind};

fn pool(slots: usize) -> RoundInput {
    RoundInput::default().slots(slots, "")
}

#[test]
fn shares_are_in_inverse_proportion_to_priority() {
    let round = pool(8).user(1500.0, 0.0, &[(8, "")]).user(500.0, 0.0, &[(8, "")]);
    assert_eq!(round.counts(), [2, 6]);
    assert_eq!(
        round.untimed().shares,
        [PieSlice { fraction: 0.25, weight: 2.0 }, PieSlice { fraction: 0.75, weight: 6.0 }]
    );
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
    assert_eq!(round.untimed().outcomes[1].rejections, [(0, RejectReason::Share)]);
}

#[test]
fn shares_are_counted_in_slot_weight() {
    let round = RoundInput::default().slots(1, "SlotWeight = 4").slots(4, "SlotWeight = 1");
    assert_eq!(round.user(1.0, 0.0, &[(9, "")]).user(1.0, 0.0, &[(9, "")]).counts(), [1, 4]);
}

#[test]
fn a_slot_bigger_than_any_share_goes_to_the_best_priority() {
    let round = RoundInput::default().slots(1, "SlotWeight = 64");
    assert_eq!(round.user(2.0, 0.0, &[(1, "")]).user(1.0, 0.0, &[(1, "")]).counts(), [0, 1]);
}

#[test]
fn a_submitter_that_runs_out_of_time_leaves_its_share_to_the_others() {
    let round =
        RoundInput::under(MatchPolicy { time_per_submitter: Some(Duration::from_secs(30)), ..MatchPolicy::default() });
    let round = round.slots(400, "").user(1.0, 0.0, &[(400, "")]).user(2.0, 0.0, &[(20, "")]);
    let readings = AtomicU64::new(0);
    let plan = round.plan(&|| Duration::from_secs(readings.fetch_add(1, Ordering::Relaxed)));
    assert!(plan.outcomes[0].out_of_time && plan.outcomes[0].rejections.is_empty());
    assert!((1..200).contains(&plan.outcomes[0].matches.len()));
    assert!(!plan.outcomes[1].out_of_time);
    assert_eq!(plan.outcomes[1].matches.len(), 20);
}

#[test]
fn each_time_limit_stops_only_those_that_it_covers() {
    let limit = Some(Duration::from_secs(30));
    let cases = [
        (MatchPolicy { time_per_turn: limit, ..MatchPolicy::default() }, [20, 20]),
        (MatchPolicy { time_per_schedd: limit, ..MatchPolicy::default() }, [0, 20]),
        (MatchPolicy { time_per_round: limit, ..MatchPolicy::default() }, [0, 0]),
    ];
    for (policy, expected) in cases {
        let round = RoundInput::under(policy).slots(400, "").user(1.0, 0.0, &[(400, "")]);
        let mut round = round.user(2.0, 0.0, &[(20, "")]).user(3.0, 0.0, &[(20, "")]);
        for (submitter, schedd) in round.submitters.iter_mut().zip([0, 0, 1]) {
            submitter.schedd = schedd;
        }
        let readings = AtomicU64::new(0);
        let plan = round.plan(&|| Duration::from_secs(readings.fetch_add(1, Ordering::Relaxed)));
        assert!(plan.outcomes[0].out_of_time);
        assert_eq!([plan.outcomes[1].matches.len(), plan.outcomes[2].matches.len()], expected);
    }
}

#[test]
fn a_ceiling_stops_a_user_and_frees_the_share() {
    let mut round = pool(8).user(1.0, 1.0, &[(9, "")]).user(1.0, 0.0, &[(9, "")]).slots(1, "Requirements = Mine");
    round.accounts[0].ceiling = Some(3.0);
    assert_eq!((round.counts(), round.untimed().outcomes[0].bound.clone()), (vec![2, 6], Some(RejectReason::Ceiling)));
}

#[test]
fn a_floor_is_served_before_better_priorities() {
    let mut round = pool(8).user(1.0, 0.0, &[(9, "")]).user(1000.0, 0.0, &[(9, "")]);
    round.accounts[1].floor = 3.0;
    assert_eq!(round.counts(), [5, 3]);
}

#[test]
fn slots_that_come_one_at_a_time_are_shared_to_within_one() {
    for priorities in [&[1.0, 3.0][..], &[1.0; 10], &[1.0, 1.01, 1.02, 2.0, 5.0, 1000.0]] {
        let mut held = vec![0.0; priorities.len()];
        for size in 1..=60 {
            let round = RoundInput { kind: RoundKind::BetweenCycles, ..pool(1) };
            let users = priorities.iter().zip(&held);
            let counts =
                users.fold(round, |round, (&priority, &usage)| round.user(priority, usage, &[(9, "")])).counts();
            held[counts.iter().position(|&count| count == 1).unwrap()] += 1.0;
            let partitions: f64 = priorities.iter().map(|priority| 1.0 / priority).sum();
            for (priority, held) in priorities.iter().zip(&held) {
                assert!((held - f64::from(size) / (priority * partitions)).abs() < 1.0, "{priorities:?} at {size}");
            }
        }
    }
}

#[test]
fn a_round_between_cycles_leaves_no_slot_to_rounding() {
    let round = (0..4).fold(pool(7), |round, _| round.user(1.0, 0.0, &[(9, "")]));
    assert_eq!(round.counts(), [1, 1, 1, 1]);
    assert_eq!(RoundInput { kind: RoundKind::BetweenCycles, ..round }.counts(), [2, 2, 2, 1]);
}
