//! The reason, the counts and the suggestions for one job.

use super::*;
use crate::SlotAvailability::{Claimed, Free, Matched, Offline};

const CARVED: &str = "PartitionableSlot = true; TotalSlotCpus = 8; TotalSlotMemory = 8000; TotalSlotDisk = 1000.0";

fn suggestions(slots: &[&str], job: &str) -> Vec<String> {
    PoolUnderTest::of(slots)
        .queue(&[job])
        .why_first()
        .suggestions
        .into_iter()
        .map(|suggestion| suggestion.text)
        .collect()
}

fn counts(clauses: &[ClauseCount]) -> Vec<(&str, &str, usize, usize)> {
    clauses.iter().map(|count| (&*count.within, &*count.clause, count.removes, count.alone)).collect()
}

#[test]
fn the_slots_decide_the_reason_in_the_order_in_which_a_job_meets_them() {
    let mut pool = PoolUnderTest { slot_constraint: expr("Banned =!= true"), ..PoolUnderTest::default() }.queue(&[""]);
    assert_eq!(pool.why_first().reason, WaitReason::NoSlots);
    for (availability, slot, reason) in [
        (Free, "Memory = 1", WaitReason::JobRequirements),
        (Free, "START = false", WaitReason::SlotRequirements),
        (Free, "NegotiatorRequirements = TARGET.SubmitterUserPrio < 500", WaitReason::SlotRequirements),
        (Free, "Banned = true", WaitReason::SlotConstraint),
        (Free, "OnlyIpv6 = true", WaitReason::IpVersion),
        (Offline, "", WaitReason::Offline),
        (Claimed, "", WaitReason::AllBusy),
        (Free, "", WaitReason::NotYetConsidered),
    ] {
        pool = pool.with(availability, slot);
        assert_eq!(pool.why_first().reason, reason, "{slot}");
    }
    let each = SlotCounts { excluded: 1, other_ip_version: 1, offline: 1, busy: 1, free: 1, ..SlotCounts::default() };
    assert_eq!(
        pool.why_first().slots,
        Some(SlotCounts { total: 8, examined: 8, accepted_by_job: 7, matching: 5, ..each })
    );
}

#[test]
fn a_job_that_no_worker_can_run_is_told_which_feature_they_lack() {
    let slot = format!("START = EyrieSupportsJob; EyrieSupportsJob = {}", eyrie_support::slot_requirement());
    let explain = |slots: &[&str], job| PoolUnderTest::of(slots).queue(&[job]).why_first().explanation;
    let job = "JobUniverse = 5; OAuthServicesNeeded = \"box\"; WantDocker = true";
    let explanation = explain(&[&slot], job);
    let expected =
        "It needs OAuth tokens (`use_oauth_services`) and containers (`docker_image`), which Eyrie's workers";
    assert!(explanation.contains(expected), "{explanation}");
    for explanation in
        [explain(&[&slot, ""], job), explain(&["START = false"], job), explain(&[&slot], "JobUniverse = 5")]
    {
        assert!(!explanation.contains("lack"), "{explanation}");
    }
}

#[test]
fn what_the_negotiator_found_decides_once_some_slot_matches() {
    let cases: [(SubmitterEdit, _); 14] = [
        (|ann| ann.contact = ScheddContact::Excluded, WaitReason::SubmitterConstraint),
        (|ann| ann.contact = ScheddContact::Skipped, WaitReason::Skipped),
        (|ann| ann.contact = ScheddContact::Awaited, WaitReason::NotYetConsidered),
        (|ann| ann.contact = ScheddContact::Failed("refused".into()), WaitReason::ScheddUnreachable),
        (|ann| ann.schedd = "another".into(), WaitReason::NotYetConsidered),
        (|ann| ann.requests[0].obstacle = Some(MatchObstacle::Limit("matlab".into())), WaitReason::ConcurrencyLimit),
        (|ann| ann.requests[0].obstacle = Some(MatchObstacle::Quota), WaitReason::Quota),
        (|ann| ann.requests[0].obstacle = Some(MatchObstacle::Share), WaitReason::Priority),
        (|ann| ann.bound = Some(MatchObstacle::Ceiling), WaitReason::Ceiling),
        (|ann| ann.bound = Some(MatchObstacle::Quota), WaitReason::Quota),
        (|ann| (ann.requests[0].count, ann.idle_jobs) = (0, 0), WaitReason::Matched),
        (|ann| ann.requests[0].count = 0, WaitReason::NotOffered),
        (|ann| ann.requests.clear(), WaitReason::NotOffered),
        (|ann| ann.out_of_time = true, WaitReason::OutOfTime),
    ];
    for (change, reason) in cases {
        let mut pool = PoolUnderTest::of(&[""]).queue(&[""]);
        change(&mut pool.submitters[0]);
        let report = pool.why(&job(""));
        assert_eq!(report.reason, reason);
        assert_eq!(report.limit.as_deref(), (reason == WaitReason::ConcurrencyLimit).then_some("matlab"));
    }
    let pool = PoolUnderTest { job_constraint: expr("RequestCpus > 1"), ..PoolUnderTest::of(&[""]) }.queue(&[]);
    assert_eq!(pool.why(&job("")).reason, WaitReason::JobConstraint);
}

#[test]
fn a_full_share_is_the_reason_only_while_somebody_else_waits() {
    let mut pool = PoolUnderTest::default().with(Claimed, "").queue(&[""]);
    pool.submitters[0].bound = Some(MatchObstacle::Share);
    assert_eq!(pool.why_first().reason, WaitReason::AllBusy);
    pool.submitters.push(submitter("bob@x", [job("")]));
    assert_eq!(pool.why_first().reason, WaitReason::Priority);
}

#[test]
fn a_job_that_does_not_wait_for_a_match_says_what_it_does() {
    for (changes, reason, words) in [
        (r#"JobStatus = 2; RemoteHost = "slot1@a""#, WaitReason::Running, "running on slot1@a."),
        (r#"JobStatus = 5; HoldReason = "No file.""#, WaitReason::Held, "held: No file. condor_release"),
        ("JobStatus = 4; ExitCode = 3", WaitReason::Completed, "exit code 3"),
        ("JobStatus = 4; ExitBySignal = true; ExitSignal = 9", WaitReason::Completed, "signal 9"),
        ("JobStatus = 3", WaitReason::Removed, "removed."),
        ("JobUniverse = 12", WaitReason::NotNegotiated, "local universe"),
        ("JobCoolDownExpiration = 1060", WaitReason::CoolingDown, "60 s"),
    ] {
        let report = PoolUnderTest::of(&[""]).why(&job(changes));
        assert_eq!(report.reason, reason);
        assert!(report.explanation.contains(words), "{}", report.explanation);
    }
}

#[test]
fn a_job_is_traced_to_its_group_and_to_the_request_that_stands_for_it() {
    let mut pool = PoolUnderTest::of(&[""]).queue(&[""]);
    let requests = ["ClusterId = 7; AutoClusterId = 1; RequestMemory = 5", "ClusterId = 8; AutoClusterId = 2"];
    pool.submitters.push(submitter("physics.ann@y", requests.map(job)));
    pool.submitters[1].requests[0].obstacle = Some(MatchObstacle::Ceiling);
    pool.submitters[1].requests[1].obstacle = Some(MatchObstacle::Quota);
    for (changes, reason) in [
        ("ClusterId = 7", WaitReason::Ceiling),
        ("AutoClusterId = 1", WaitReason::Ceiling),
        ("RequestMemory = 100", WaitReason::Quota),
        ("RequestMemory = 6", WaitReason::NotOffered),
    ] {
        let report = pool.why(&job(&format!(r#"AccountingGroup = "physics.ann"; {changes}"#)));
        assert_eq!((report.reason, report.submitter.as_deref()), (reason, Some("physics.ann@y")), "{changes}");
    }
}

#[test]
fn without_its_ad_a_job_is_judged_by_its_request_or_by_its_schedd() {
    let mut pool = PoolUnderTest::of(&[""]).queue(&["RequestMemory = 5000", "ProcId = 3"]);
    let ask = |pool: &PoolUnderTest, id: &str| {
        pool.view(|view| explain_job(view, id.parse().unwrap(), &["SUBMIT".into()], None)).reason
    };
    assert_eq!(
        ["1.0", "1.3", "1", "2.0"].map(|id| ask(&pool, id)),
        [
            WaitReason::JobRequirements,
            WaitReason::NotYetConsidered,
            WaitReason::JobRequirements,
            WaitReason::UnknownJob
        ]
    );
    pool.submitters[0].contact = ScheddContact::Failed("refused".into());
    assert_eq!(["1.0", "2.0"].map(|id| ask(&pool, id)), [WaitReason::ScheddUnreachable; 2]);
}

#[test]
fn clauses_are_counted_through_attributes_and_summed_by_their_text() {
    let ban = r#"TARGET.Project =!= "p""#;
    let slots = [
        &format!("START = {ban} && Cpus > 0"),
        &format!("START = Policy && ({ban}); Policy = Disk > 0 && {ban}"),
        &format!("START = {ban}; Memory = 1"),
        "Disk = 1; Requirements = true",
        r#"Requirements = "Broken""#,
    ];
    let report = PoolUnderTest::of(&slots).queue(&[r#"Project = "p""#]).why_first();
    assert_eq!(
        counts(&report.job_clauses),
        [
            ("Requirements", "TARGET.Memory >= RequestMemory", 1, 0),
            ("Requirements", "TARGET.Disk >= RequestDisk", 1, 1)
        ]
    );
    assert_eq!(
        counts(&report.slot_clauses),
        [
            ("START", ban, 3, 2),
            ("Requirements", r#""Broken""#, 1, 1),
            ("WithinResourceLimits", "TARGET.RequestMemory <= MY.Memory", 1, 0)
        ]
    );
    assert_eq!(report.slot_clauses[0].job_values, [("Project".into(), r#""p""#.into())].into());
}

#[test]
fn a_partitionable_slot_is_judged_empty_and_its_children_are_not_counted() {
    let pool = |job| {
        PoolUnderTest::of(&[&format!("{CARVED}; Memory = 3000")])
            .with(Claimed, "DynamicSlot = true; Memory = 5000")
            .queue(&[job])
    };
    let report = pool("RequestMemory = 4000").why_first();
    assert_eq!((report.reason, report.slots.unwrap().total), (WaitReason::AllBusy, 1));
    assert_eq!(report.suggestions[0].text, "request_memory 3000 would match 1 free slot");
    let report = pool("RequestMemory = 9000").why_first();
    assert_eq!(report.reason, WaitReason::JobRequirements);
    assert_eq!(report.suggestions[0].text, "request_memory 8000 would match 1 slot");
}

#[test]
fn an_empty_slot_has_its_devices_back() {
    let slot = r#"PartitionableSlot = true; GPUs = 0; TotalSlotGPUs = 1; AvailableGPUs = {}; AssignedGPUs = "GPU-1a";
        GPUs_GPU_1a = [Capability = 8.6]"#;
    let wants =
        |least| format!("Wish = Capability > {least}; Requirements = countMatches(MY.Wish, TARGET.AvailableGPUs) >= 1");
    assert_eq!(PoolUnderTest::of(&[slot]).queue(&[&wants(8)]).why_first().reason, WaitReason::AllBusy);
    assert_eq!(PoolUnderTest::of(&[slot]).queue(&[&wants(9)]).why_first().reason, WaitReason::JobRequirements);
}

#[test]
fn a_slot_that_refuses_only_because_it_is_taken_is_busy() {
    for (availability, slot) in [
        (Matched, r#"State = "Matched"; Requirements = false"#),
        (Claimed, r#"State = "Claimed"; START = State == "Unclaimed""#),
    ] {
        let pool = PoolUnderTest { slot_constraint: expr(r#"State == "Unclaimed""#), ..PoolUnderTest::default() };
        assert_eq!(pool.with(availability, slot).queue(&[""]).why_first().reason, WaitReason::AllBusy);
    }
}

#[test]
fn the_nearest_request_is_suggested() {
    let slots = ["Memory = 3900", "Memory = 3900", "Memory = 2000", "Memory = 3999; START = false"];
    assert_eq!(suggestions(&slots, "RequestMemory = 4000"), ["request_memory 3900 would match 2 slots"]);
    for (slot, job, expected) in [
        ("", "RequestDisk = DiskUsage * 2; DiskUsage = 600", "request_disk 1000K"),
        ("Requirements = START", "RequestMemory = 4000", "request_memory 1000"),
        ("Cpus = 4", "RequestCpus = 6", "request_cpus 4"),
        ("START = TARGET.RequestMemory * 3 < Memory", "RequestMemory = 900", "request_memory 333"),
        ("Cpus = 16; START = RequestCpus == 8", "", "request_cpus 8"),
        ("GPUs = 2; START = RequestGPUs <= GPUs", "RequestGPUs = 3", "request_gpus 2"),
    ] {
        assert_eq!(suggestions(&[slot], job), [format!("{expected} would match 1 slot")]);
    }
}

#[test]
fn a_nearer_constant_comes_before_dropping_the_clause() {
    let slots = [r#"Memory = 700; OpSys = "A""#, r#"OpSys = "B""#, r#"OpSys = "B""#];
    for (clause, nearer) in [
        ("Memory > 999999", "Memory >= 1000"),
        ("5000 <= TARGET.Memory * 2", "2000 <= TARGET.Memory * 2"),
        (r#"OpSys == "C""#, r#"OpSys == "B""#),
    ] {
        assert_eq!(
            suggestions(&slots, &format!("Requirements = Disk > 0 && ({clause})")),
            [
                format!("{nearer} in place of {clause} would match 2 slots"),
                format!("dropping {clause} would match 3 slots")
            ]
        );
    }
}

#[test]
fn changes_are_combined_only_when_no_single_one_would_match() {
    assert_eq!(
        suggestions(&["", ""], "RequestCpus = 2; RequestMemory = 2000; Requirements = HasMoon"),
        ["request_cpus 1 and request_memory 1000 and dropping HasMoon would match 2 slots"]
    );
    assert!(suggestions(&["START = false"], "RequestMemory = 2000").is_empty());
    assert!(suggestions(&["", "Memory = 50"], "").is_empty());
}

#[test]
fn an_analysis_that_runs_out_of_time_says_so_and_gives_an_even_sample() {
    let slots: Vec<_> = (0..1000).map(|n| if n < 500 { "" } else { "Memory = 1" }).collect();
    let report = PoolUnderTest { ticks: Some(4000), ..PoolUnderTest::of(&slots) }.queue(&[""]).why_first();
    let counts = report.slots.unwrap();
    assert!(report.cut_short && report.notes[0].contains("sample"));
    assert!((50..500).contains(&counts.examined) && counts.free.abs_diff(counts.examined / 2) < 5, "{counts:?}");
    assert_eq!(
        PoolUnderTest { ticks: Some(0), ..PoolUnderTest::of(&[""]) }.queue(&[""]).why_first().reason,
        WaitReason::NotExamined
    );
}

#[test]
fn a_report_holds_no_secret_and_no_endless_text() {
    let slot = format!(r#"ClaimId = "hush"; START = Note == "{}""#, "é".repeat(100_000));
    let report = PoolUnderTest::of(&[&slot]).queue(&[r#"Requirements = TARGET.ClaimId == "x""#]).why_first();
    let printed = format!("{report:?}");
    assert!(printed.contains("Note ==") && !printed.contains("hush") && printed.len() < 5000, "{printed}");
}
