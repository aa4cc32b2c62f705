//! Preemption by priority and by rank, and of dynamic slots.

use super::{ad, expr};
use crate::{MatchPolicy, PreemptionPolicy, RejectReason, RoundInput};

fn policy(requirements: &str) -> MatchPolicy {
    let requirements = expr(requirements);
    let rank = expr("-MY.Age");
    MatchPolicy {
        preemption: Some(PreemptionPolicy { requirements, rank, early: false, partitionable: true }),
        ..MatchPolicy::default()
    }
}

#[test]
fn a_better_priority_preempts_up_to_its_share_if_the_policy_allows() {
    let pool = |rule| RoundInput::under(policy(rule)).user(3.0, 0.0, &[]).claimed(4, "").user(1.0, 0.0, &[(4, "")]);
    assert_eq!(pool("RemoteUserPrio > SubmitterUserPrio * 2").counts(), [0, 4]);
    assert_eq!(pool("RemoteUserPrio > SubmitterUserPrio * 4").reasons(1), [RejectReason::PreemptionRefused]);
    let round = RoundInput::under(policy("true")).user(3.0, 0.0, &[(1, "")]).claimed(4, "").user(1.0, 0.0, &[(4, "")]);
    assert_eq!(round.counts(), [0, 3]);
}

#[test]
fn unclaimed_slots_go_first_then_those_that_prefer_the_job_then_by_preemption_rank() {
    let round = RoundInput::under(policy("true")).user(9.0, 0.0, &[]).claimed(1, "Age = 9").claimed(1, "Age = 1");
    let round = round.claimed(1, "Rank = 1").claimed(1, "CurrentRank = 1").slots(1, "");
    assert_eq!(round.user(1.0, 0.0, &[(9, "")]).picks(1), [4, 2, 1, 0]);
}

#[test]
fn a_slots_rank_overrides_shares_and_even_preempts_the_same_user() {
    let round = RoundInput::under(policy("false")).user(1.0, 0.0, &[(1, "Dear = true"), (1, "")]);
    assert_eq!(round.claimed(2, "Rank = TARGET.Dear =?= true").counts(), [1]);
}

#[test]
fn only_slots_that_some_job_could_take_are_offered() {
    let early = PreemptionPolicy { early: true, ..PreemptionPolicy::default() };
    for (policy, slot, expected) in [
        (MatchPolicy::default(), "Rank = TARGET.Dear", false),
        (policy("false"), "Rank = 0.0; CurrentRank = 0.0", false),
        (policy("false"), "Rank = TARGET.Dear", true),
        (policy("true"), "RetirementTimeRemaining = 0", true),
        (policy("true"), "RetirementTimeRemaining = 60", false),
        (MatchPolicy { preemption: Some(early), ..MatchPolicy::default() }, "RetirementTimeRemaining = 60", true),
        (policy("true"), "DynamicSlot = true; PslotRollupInformation = true", false),
    ] {
        assert_eq!(policy.may_preempt(&ad(slot)), expected, "{slot}");
    }
}

#[test]
fn just_enough_dynamic_slots_make_room_and_the_lowest_ranked_go_first() {
    let pool = |rule, cores: usize| {
        let round = RoundInput::under(policy(rule)).user(9.0, 0.0, &[]).slots(1, "Cpus = 1; Rank = 1");
        let round = round.children(&["Cpus = 1; CurrentRank = 1", "Cpus = 4; CurrentRank = 2", "Cpus = 1"]);
        let plan = round.user(1.0, 0.0, &[(1, &format!("Requirements = Cpus >= {cores}"))]).untimed();
        plan.outcomes[1].matches.first().map(|found| found.victims.clone())
    };
    assert_eq!([1, 2, 3, 4].map(|cores| pool("true", cores)), [Some(vec![]), Some(vec![2]), Some(vec![2, 0]), None]);
    assert_eq!([2, 3].map(|cores| pool("false", cores)), [Some(vec![2]), None]);
}
