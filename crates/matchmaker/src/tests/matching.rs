//! Requirements, ranks, significant attributes and consumption policies.

use super::{ad, expr};
use crate::{IpProtocols, MatchPolicy, RejectReason, RoundInput, SignificantAttributes, SlotStanding};

/// The slots that one request gets, in order, when it asks for all.
fn picks(policy: MatchPolicy, slots: &[&str], job: &str) -> Vec<usize> {
    let round = slots.iter().fold(RoundInput::under(policy), |round, slot| round.slots(1, slot));
    round.user(500.0, 0.0, &[(slots.len(), job)]).picks(0)
}

#[test]
fn both_requirements_must_be_true() {
    let slots = ["Big = true; Requirements = Project == 1", "Big = false", "", "Big = true; Requirements = Unknown"];
    assert_eq!(picks(MatchPolicy::default(), &slots, "Project = 1; Requirements = Big"), [0]);
    let plan = RoundInput::default().slots(1, slots[0]).user(1.0, 0.0, &[(1, "Project = 2")]).untimed();
    assert_eq!(plan.outcomes[0].rejections, [(0, RejectReason::NoMatch)]);
}

#[test]
fn the_pre_job_rank_counts_first_and_the_post_job_rank_last() {
    let policy = MatchPolicy { pre_job_rank: expr("MY.Pre"), post_job_rank: expr("MY.Post"), ..MatchPolicy::default() };
    let slots = [
        "Speed = 9; Post = 9",
        "Pre = -5; Speed = 1; Post = 1",
        "Pre = -5; Speed = 1; Post = 2",
        "Pre = -5; Speed = 2; Post = 0",
        "Pre = 1; Speed = -1",
        "Pre = 1",
    ];
    assert_eq!(picks(policy, &slots, "Rank = Speed"), [5, 4, 3, 2, 1, 0]);
}

#[test]
fn slots_see_the_submitters_priority_and_growing_usage() {
    let slots = ["Requirements = SubmitterUserPrio == 500 && SubmitterUserResourcesInUse < 2"; 4];
    assert_eq!(
        picks(MatchPolicy { live_usage: true, ..MatchPolicy::default() }, &slots, "SubmitterUserPrio = 1"),
        [0, 1]
    );
    let round = RoundInput::default().slots(4, slots[0]).user(500.0, 0.0, &[(3, ""), (1, "")]);
    assert_eq!(round.counts(), [3]);
}

#[test]
fn negotiator_requirements_replace_a_slots_requirements() {
    let slots = ["NegotiatorRequirements = false", "Requirements = false; NegotiatorRequirements = true"];
    assert_eq!(picks(MatchPolicy::default(), &slots, ""), [1]);
}

#[test]
fn a_clause_that_reads_the_attribute_around_it_refuses_nobody_on_its_own() {
    let slot = "Requirements = Start; Start = isUndefined(Start) && TARGET.Welcome";
    let requests = [(1, "Welcome = false"), (1, "Welcome = true")];
    assert_eq!(RoundInput::default().slots(40, slot).user(1.0, 0.0, &requests).counts(), [1]);
}

#[test]
fn only_live_unclaimed_slots_are_free() {
    for (slot, standing) in [
        (r#"State = "Unclaimed""#, SlotStanding::Free),
        (r#"State = "Unclaimed"; Offline = true"#, SlotStanding::Withheld),
        (r#"State = "Unclaimed"; Absent = true"#, SlotStanding::Absent),
        (r#"State = "Matched""#, SlotStanding::Withheld),
        (r#"State = "Preempting"; RemoteUser = "ann""#, SlotStanding::Used("ann".into())),
        (r#"State = "Claimed"; RemoteUser = "ann"; AccountingGroup = "lab.ann""#, SlotStanding::Used("lab.ann".into())),
    ] {
        assert_eq!(SlotStanding::of(&ad(slot)), standing, "{slot}");
    }
}

#[test]
fn a_slot_without_a_usable_weight_gets_the_pools_or_one() {
    let policy = MatchPolicy { slot_weight: expr("Cpus"), ..MatchPolicy::default() };
    for (slot, weight) in
        [("SlotWeight = Cpus * 2; Cpus = 4", 8.0), ("Cpus = 4", 4.0), ("SlotWeight = -3", 1.0), ("", 1.0)]
    {
        assert_eq!(policy.weight(&ad(slot), 0), weight, "{slot}");
    }
    assert_eq!(MatchPolicy { ignore_weights: true, ..policy }.weight(&ad("Cpus = 4"), 0), 1.0);
}

#[test]
fn significant_attributes_are_those_that_some_slot_must_take_from_the_job() {
    let policy = MatchPolicy { pre_job_rank: expr("Cpus - Urgency + RemoteOwner"), ..MatchPolicy::default() };
    let slots = [
        "Cpus = 1; Site = 1; Start = Site && TARGET.Cpus && MY.Own && CurrentTime",
        "Cpus = 1; Start = Site && TARGET.Cpus && MY.Own && CurrentTime",
        r#"State = "Claimed"; Requirements = Start; Start = Project && Start; Other = Unreached"#,
    ]
    .map(ad);
    let mut significant = SignificantAttributes::new(&policy);
    for slot in &slots {
        match SlotStanding::of(slot) {
            SlotStanding::Free => significant.add_offered(slot),
            _ => significant.add_unavailable(slot),
        }
    }
    let names = significant.into_names();
    assert_eq!(names.iter().map(|name| name.as_str()).collect::<Vec<_>>(), ["Cpus", "Project", "Site", "Urgency"]);
}

#[test]
fn a_random_clause_is_drawn_for_each_slot() {
    for slot in ["Requirements = random(2) == 0", "Requirements = Luck == 0; Luck = random(2)"] {
        let count = RoundInput::default().slots(200, slot).user(1.0, 0.0, &[(200, "")]).counts()[0];
        assert!((1..200).contains(&count), "{slot}: {count}");
    }
}

#[test]
fn schedd_and_startd_must_share_an_ip_version() {
    let addresses = ["<10.0.0.1:1?sock=a>", "<[2001:db8::1]:1>", "<10.0.0.1:1?addrs=10.0.0.1-1+[2001-db8--1]-1&noUDP>"];
    let pool =
        addresses.iter().fold(RoundInput::default(), |pool, slot| pool.slots(1, &format!("MyAddress = {slot:?}")));
    for (schedd, picks) in addresses.into_iter().zip([&[0, 2][..], &[1, 2], &[0, 1, 2]]) {
        let mut round = pool.clone().user(1.0, 0.0, &[(3, "")]);
        round.submitters[0].protocols = IpProtocols::of(schedd);
        assert_eq!(round.picks(0), picks, "{schedd}");
        assert_eq!(round.reasons(0), vec![RejectReason::Network; 3 - picks.len()]);
    }
}

pub(super) const CARVED: &str = r#"PartitionableSlot = true; MachineResources = "Cpus Memory Swap"; SlotWeight = Cpus;
    ConsumptionCpus = TARGET.RequestCpus; ConsumptionMemory = quantize(TARGET.RequestMemory, 512); Claims = 4"#;

#[test]
fn a_consumption_policy_gives_one_slot_to_several_users_at_the_cost_of_what_each_takes() {
    let round = RoundInput::default().slots(1, &format!("{CARVED}; Cpus = 8; Memory = 1536"));
    let job = [(9, "RequestCpus = 2; RequestMemory = 1; Requirements = RequestMemory == 512")];
    let plan = round.user(1.0, 0.0, &job).user(1.0, 0.0, &job).untimed();
    let matches =
        plan.outcomes.iter().map(|outcome| Vec::from_iter(outcome.matches.iter().map(|one| (one.claim, one.cost))));
    assert_eq!(Vec::from_iter(matches), [vec![(0, 2.0), (1, 2.0)], vec![(2, 2.0)]]);
}

#[test]
fn a_carved_slot_is_ranked_by_what_is_left_of_it() {
    let slot = format!("{CARVED}; Cpus = 2; Memory = 9999");
    for (rank, expected) in [("Cpus", [0, 1, 0, 1]), ("-Cpus", [0, 0, 1, 1])] {
        let round =
            RoundInput::default().slots(2, &slot).user(1.0, 0.0, &[(9, &format!("RequestCpus = 1; Rank = {rank}"))]);
        assert_eq!(round.picks(0), expected);
    }
}

#[test]
fn depth_first_expects_a_partitionable_slot_to_be_filled() {
    let round = RoundInput::under(MatchPolicy { depth_first: true, ..MatchPolicy::default() });
    let round = round.slots(9, "PartitionableSlot = true; Cpus = 8; Memory = 400");
    assert_eq!(round.user(1.0, 0.0, &[(5, "RequestCpus = 1; RequestMemory = 100")]).counts(), [2]);
}
