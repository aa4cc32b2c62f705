use super::{ad, expr};
use crate::{Policy, Reason, Round, Significant, Standing};

/// The slots that one request gets, in order, when it asks for all.
fn picks(policy: Policy, slots: &[&str], job: &str) -> Vec<usize> {
    let round = slots.iter().fold(Round { policy, ..Round::default() }, |round, slot| round.slots(1, slot));
    let plan = round.user(500.0, 0.0, &[(slots.len(), job)]).untimed();
    plan.awards[0].matches.iter().map(|found| found.slot).collect()
}

#[test]
fn both_requirements_must_be_true() {
    let slots = ["Big = true; Requirements = Project == 1", "Big = false", "", "Big = true; Requirements = Unknown"];
    assert_eq!(picks(Policy::default(), &slots, "Project = 1; Requirements = Big"), [0]);
    let plan = Round::default().slots(1, slots[0]).user(1.0, 0.0, &[(1, "Project = 2")]).untimed();
    assert_eq!(plan.awards[0].rejections, [(0, Reason::NoMatch)]);
}

#[test]
fn the_pre_job_rank_counts_first_and_the_post_job_rank_last() {
    let policy = Policy { pre_job_rank: expr("MY.Pre"), post_job_rank: expr("MY.Post"), ..Policy::default() };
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
    assert_eq!(picks(Policy::default(), &slots, "SubmitterUserPrio = 1"), [0, 1]);
}

#[test]
fn negotiator_requirements_replace_a_slots_requirements() {
    let slots = ["NegotiatorRequirements = false", "Requirements = false; NegotiatorRequirements = true"];
    assert_eq!(picks(Policy::default(), &slots, ""), [1]);
}

#[test]
fn a_clause_that_reads_the_attribute_around_it_refuses_nobody_on_its_own() {
    let slot = "Requirements = Start; Start = isUndefined(Start) && TARGET.Welcome";
    let requests = [(1, "Welcome = false"), (1, "Welcome = true")];
    assert_eq!(Round::default().slots(1, slot).user(1.0, 0.0, &requests).counts(), [1]);
}

#[test]
fn only_live_unclaimed_slots_are_free() {
    for (slot, standing) in [
        (r#"State = "Unclaimed""#, Standing::Free),
        (r#"State = "Unclaimed"; Offline = true"#, Standing::Withheld),
        (r#"State = "Unclaimed"; Absent = true"#, Standing::Absent),
        (r#"State = "Matched""#, Standing::Withheld),
        (r#"State = "Preempting"; RemoteUser = "ann""#, Standing::Used("ann".into())),
        (r#"State = "Claimed"; RemoteUser = "ann"; AccountingGroup = "lab.ann""#, Standing::Used("lab.ann".into())),
    ] {
        assert_eq!(Standing::of(&ad(slot)), standing, "{slot}");
    }
}

#[test]
fn a_slot_without_a_usable_weight_gets_the_pools_or_one() {
    let policy = Policy { slot_weight: expr("Cpus"), ..Policy::default() };
    for (slot, weight) in
        [("SlotWeight = Cpus * 2; Cpus = 4", 8.0), ("Cpus = 4", 4.0), ("SlotWeight = -3", 1.0), ("", 1.0)]
    {
        assert_eq!(policy.weight(&ad(slot), 0), weight, "{slot}");
    }
    assert_eq!(Policy { ignore_weights: true, ..policy }.weight(&ad("Cpus = 4"), 0), 1.0);
}

#[test]
fn significant_attributes_are_those_that_some_slot_must_take_from_the_job() {
    let policy = Policy { pre_job_rank: expr("Cpus - Urgency + RemoteOwner"), ..Policy::default() };
    let slots = [
        "Cpus = 1; Site = 1; Start = Site && TARGET.Cpus && MY.Own && CurrentTime",
        "Cpus = 1; Start = Site && TARGET.Cpus && MY.Own && CurrentTime",
        r#"State = "Claimed"; Requirements = Start; Start = Project && Start; Other = Unreached"#,
    ]
    .map(ad);
    let mut significant = Significant::new(&policy);
    slots.iter().for_each(|slot| significant.add(slot, &Standing::of(slot)));
    let names = significant.into_names();
    assert_eq!(names.iter().map(|name| name.as_str()).collect::<Vec<_>>(), ["Cpus", "Project", "Site", "Urgency"]);
}
