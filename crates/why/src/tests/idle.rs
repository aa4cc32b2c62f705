//! The cause that each idle slot gets, and what finding it costs.

use super::*;
use crate::SlotAvailability::{Claimed, Free, Matched, Offline};

fn cause(pool: &PoolUnderTest) -> WaitReason {
    let causes: Vec<_> = pool.idle().causes.into_keys().collect();
    assert_eq!(causes.len(), 1, "{causes:?}");
    causes[0]
}

#[test]
fn each_idle_slot_gets_its_cause() {
    for (availability, slot, expected) in [
        (Free, "GLIDEIN_ToRetire = 999", WaitReason::Retiring),
        (Free, "Draining = true", WaitReason::Retiring),
        (Free, r#"Activity = "Retiring""#, WaitReason::Retiring),
        (Free, "GLIDEIN_ToRetire = 1001", WaitReason::NotYetConsidered),
        (Free, "Memory = 0", WaitReason::ShortOfMemory),
        (Free, "Disk = 99", WaitReason::ShortOfDisk),
        (Free, "Disk = 99; Memory = 99", WaitReason::ShortOfMemory),
        (Free, "Cpus = 1", WaitReason::ShortOfCpus),
        (Free, "Cpus = 1; Disk = 99", WaitReason::ShortOfDisk),
        (Free, "START = false; Memory = 0", WaitReason::SlotRequirements),
        (Free, "Bad = true", WaitReason::JobRequirements),
        (Free, "Banned = true", WaitReason::SlotConstraint),
        (Offline, "", WaitReason::Offline),
        (Matched, "", WaitReason::Matched),
        (Claimed, r#"Activity = "Idle""#, WaitReason::ClaimedIdle),
    ] {
        let pool = PoolUnderTest { slot_constraint: expr("Banned =!= true"), ..PoolUnderTest::default() };
        let jobs = ["RequestCpus = 2; Requirements = Bad =!= true", "RequestCpus = 2; Requirements = false"];
        assert_eq!(cause(&pool.with(availability, &format!("Cpus = 2; {slot}")).queue(&jobs)), expected, "{slot}");
    }
}

#[test]
fn a_slot_that_fits_a_job_is_idle_for_the_negotiators_reason() {
    assert_eq!(cause(&PoolUnderTest::of(&[""])), WaitReason::NoIdleJobs);
    let cases: [(SubmitterEdit, _); 8] = [
        (|ann| ann.requests[0].obstacle = Some(MatchObstacle::Quota), WaitReason::Quota),
        (|ann| ann.requests[0].obstacle = Some(MatchObstacle::Limit("matlab".into())), WaitReason::ConcurrencyLimit),
        (|ann| ann.bound = Some(MatchObstacle::Ceiling), WaitReason::Ceiling),
        (|ann| ann.requests[0].count = 0, WaitReason::NoIdleJobs),
        (|ann| ann.requests.clear(), WaitReason::NotOffered),
        (|ann| ann.out_of_time = true, WaitReason::OutOfTime),
        (|ann| ann.contact = ScheddContact::Failed("refused".into()), WaitReason::ScheddUnreachable),
        (|ann| (ann.contact, ann.requests) = (ScheddContact::Excluded, Vec::new()), WaitReason::SubmitterConstraint),
    ];
    for (change, expected) in cases {
        let mut pool = PoolUnderTest::of(&[""]).queue(&[""]);
        change(&mut pool.submitters[0]);
        assert_eq!(cause(&pool), expected);
    }
}

#[test]
fn cores_are_counted_once_and_summed_by_site() {
    let slots = [
        r#"GLIDEIN_Site = "north"; Cpus = 3; PartitionableSlot = true; TotalSlotCpus = 8"#,
        r#"GLIDEIN_Site = "north"; Cpus = 2; Draining = true"#,
        r#"Site = "south"; Cpus = 4"#,
        "Cpus = 1",
        "Cpus = 8; BackfillSlot = true",
        "Cpus = 0",
        r#"Cpus = real("NaN")"#,
    ];
    let pool = PoolUnderTest::of(&slots)
        .with(Claimed, r#"GLIDEIN_Site = "north"; Cpus = 5; DynamicSlot = true; Activity = "Busy""#);
    let sites = |report: IdleReport| {
        report.sites.into_iter().map(|site| format!("{} {}", site.site, site.idle_cores)).collect::<Vec<_>>()
    };
    let report = pool.idle();
    assert_eq!((report.idle_cores, report.total_cores), (10.0, 15.0));
    assert_eq!(report.sites[0].causes, [(WaitReason::Retiring, 2.0), (WaitReason::NoIdleJobs, 3.0)].into());
    assert_eq!(sites(report), ["north 5", "south 4", "(none) 1"]);
    assert_eq!(sites(pool.view(|view| explain_idle(view, expr("Cpus > 2").as_ref()))), ["true 7", "false 3"]);
}

#[test]
fn endless_sites_are_folded_into_one_row() {
    let slots: Vec<_> = (0..2100).map(|n| format!("Site = {n}")).collect();
    let sites = PoolUnderTest::of(&slots.iter().map(String::as_str).collect::<Vec<_>>()).idle().sites;
    assert_eq!((sites.len(), &*sites[2000].site, sites[2000].idle_cores), (2001, "(others)", 100.0));
}

#[test]
fn thousands_of_amounts_cost_a_few_evaluations_when_only_the_slot_compares_them() {
    let limits =
        r#"WithinResourceLimits = (TARGET.RequestDisk - ifThenElse(Kept =?= "a (", 5, 0)) <= MY.Disk; Disk = 10"#;
    let mut pool = PoolUnderTest { ticks: Some(25_000), ..PoolUnderTest::of(&[limits; 100]) };
    let jobs = (0..2000).map(|n| job(&format!("Requirements = true; RequestDisk = {}", 2100 - n)));
    pool.submitters.push(submitter("ann@x", jobs));
    assert_eq!(cause(&pool), WaitReason::ShortOfDisk);
}

#[test]
fn a_slot_costs_its_distinct_refusals_and_not_every_request() {
    let mut pool = PoolUnderTest::of(&["Disk = 10; START = TARGET.Project > 2"; 100]);
    let jobs = (0..2000).map(|n| job(&format!("Project = {}; RequestDisk = {}", n % 4, 100 + n)));
    pool.submitters.push(submitter("ann@x", jobs));
    // Far fewer than the 200,000 pairs.
    pool.ticks = Some(20_000);
    assert_eq!(cause(&pool), WaitReason::ShortOfDisk);

    pool.ticks = Some(13_000);
    let report = pool.idle();
    assert!(report.cut_short && report.causes.contains_key(&WaitReason::NotExamined));
    assert_eq!(report.idle_cores, 100.0);
}
