//! Random pools, with undefined and error values, cycles, and names that fall through to the other ad.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::matching::CARVED;
use super::{expr, groups};
use crate::finder::{FastFinder, FinderTuning, PlainFinder};
use crate::planner::RoundPlanner;
use crate::search::RoundConstants;
use crate::{MatchPlan, MatchPolicy, PreemptionPolicy, RoundInput, RoundKind};

#[test]
fn the_fast_finder_makes_the_same_plan_as_the_plain_one() {
    let mut seen = BTreeMap::<String, usize>::new();
    for seed in 0..600 {
        let round = round(&mut Rng::with_seed(seed));
        let constants = RoundConstants::new(&round);
        let never = || Duration::ZERO;
        let plan = RoundPlanner::new(&constants, PlainFinder, &never).allocate();
        // Small pools would reach neither the clause cache nor the other cores.
        let chunk = if seed % 8 == 0 { 2 } else { 256 };
        let tuning = FinderTuning { min_slots_for_cache: 0, single_core_slots: chunk, chunk };
        assert_eq!(RoundPlanner::new(&constants, FastFinder::new(tuning), &never).allocate(), plan, "seed {seed}");
        assert!(seed % 8 > 0 || round.untimed() == plan, "seed {seed}");
        check(&round, &plan, seed);

        for outcome in &plan.outcomes {
            let reasons = outcome.rejections.iter().map(|(_, reason)| format!("{reason:?}"));
            let kinds = outcome.matches.iter().map(|found| match &round.slots[found.slot] {
                _ if found.claim > 0 => "carved",
                _ if !found.victims.is_empty() => "evicted",
                slot if slot.holder.is_some() => "preempted",
                _ => "matched",
            });
            for outcome in reasons.chain(kinds.map(String::from)) {
                *seen.entry(outcome).or_default() += 1;
            }
        }
    }
    assert!(seen.len() >= 11 && seen.values().all(|&count| count >= 5) && seen["matched"] > 1000, "too tame: {seen:?}");
}

fn check(round: &RoundInput, plan: &MatchPlan, seed: u64) {
    let mut given = HashSet::new();
    for (outcome, submitter) in plan.outcomes.iter().zip(&round.submitters) {
        let is_new = |found: &crate::PlannedMatch| {
            found.claim < round.slots[found.slot].claims && given.insert((found.slot, found.claim))
        };
        assert!(outcome.matches.iter().all(is_new), "seed {seed}: a claim went twice");
        for (index, request) in submitter.requests.iter().flat_map(|all| all.iter()).enumerate() {
            let got = outcome.matches.iter().filter(|found| found.request == index).count();
            let rejections = outcome.rejections.iter().filter(|rejection| rejection.0 == index).count();
            assert!(got <= request.count && rejections == usize::from(got < request.count), "seed {seed}");
        }
    }
    let limited =
        plan.outcomes.iter().flat_map(|outcome| &outcome.matches).filter(|found| found.limits.as_deref() == Some("x"));
    assert!(limited.count() <= 2, "seed {seed}: a limit was exceeded");
}

fn policy(rng: &mut Rng) -> MatchPolicy {
    let tree = [("a", 0.5, pick(rng, &["", "+", "~"])), ("b", 3.0, pick(rng, &["", "+"]))];
    let mut policy = groups::policy(&tree[..if rng.u8(..3) == 0 { 2 } else { 0 }]);
    let any = |rng: &mut Rng| if rng.bool() { expr(&term(rng, 1)) } else { None };
    policy.pre_job_rank = any(rng);
    policy.post_job_rank = any(rng);
    let preemption = PreemptionPolicy { requirements: any(rng), rank: any(rng), early: false, partitionable: true };
    policy.preemption = rng.bool().then_some(preemption);
    policy.partition_by = expr("Site").filter(|_| rng.bool());
    policy.live_usage = rng.bool();
    policy.limits.others = Some(2.0);
    policy.match_lists = rng.bool();
    policy
}

fn round(rng: &mut Rng) -> RoundInput {
    let kind = if rng.bool() { RoundKind::Cycle } else { RoundKind::BetweenCycles };
    let mut round = RoundInput { now: 2, kind, ..RoundInput::under(policy(rng)) };
    for _ in 0..rng.usize(1..4) {
        let ranks = ["0".to_owned(), term(rng, 1)];
        let limits = ["", "", "", r#"ConcurrencyLimits = "x""#, r#"ConcurrencyLimits = TARGET.Site == 0 ? "x" : "y""#];
        let job =
            |n: usize| format!("{}; Rank = {}; RequestCpus = 1; {}", attributes(rng), ranks[n % 2], pick(rng, &limits));
        let jobs: Vec<_> = (0..6).map(job).collect();
        let requests: Vec<_> = jobs[rng.usize(..6)..].iter().map(|job| (rng.usize(1..6), job.as_str())).collect();
        round = round.member(pick(rng, &["a", "b", ""]), rng.u8(1..4).into(), rng.u8(0..3).into(), &requests);
        let account = round.accounts.last_mut().unwrap();
        account.floor = f64::from(rng.u8(..8) / 7 * 2);
        account.ceiling = (rng.u8(..8) == 0).then_some(3.0);

        for _ in 0..rng.usize(1..6) {
            let weight = pick(rng, &["1", "1", "1", "0", "2", "5"]);
            let slot = format!("{}; SlotWeight = {weight}; Site = {}", attributes(rng), rng.u8(..2));
            round = match (rng.u8(..6), round.policy.preemption.is_some()) {
                (0, _) => round.slots(1, &format!("{slot}; {CARVED}; Cpus = 3; Memory = 1; A = Cpus")),
                (1, true) => round
                    .slots(1, &format!("{slot}; Cpus = 0; Requirements = Cpus > 1; Rank = {}", term(rng, 0)))
                    .children(&["Cpus = 1"; 3]),
                (2 | 3, true) => round.claimed(rng.usize(1..4), &format!("{slot}; Rank = {}", term(rng, 0))),
                _ => round.slots(rng.usize(1..4), &slot),
            };
        }
    }
    for slot in round.slots.iter_mut() {
        slot.is_new = rng.bool();
    }
    for requests in round.submitters.iter_mut().filter_map(|submitter| submitter.requests.as_mut()) {
        for request in Arc::make_mut(requests).iter_mut() {
            request.only_new = rng.u8(..8) == 0;
        }
    }
    if rng.u8(..4) == 0 {
        round.submitters[0].requests = None;
    }
    round
}

fn attributes(rng: &mut Rng) -> String {
    let mut text =
        format!("Requirements = {} && ({}); Start = ", pick(rng, &["Start", "MY.Start", "true"]), clause(rng));
    text += &(0..rng.usize(1..3)).map(|_| clause(rng)).collect::<Vec<_>>().join(" && ");
    // Easy ads make for contention, and so for refusals by share.
    if rng.u8(..4) == 0 {
        text += "; Requirements = true";
    }
    for name in ["A", "B", "C"] {
        if rng.u8(..4) > 0 {
            let depth = usize::from(rng.u8(..6) == 0);
            text += &format!("; {name} = {}", if depth > 0 { term(rng, depth) } else { literal(rng).to_owned() });
        }
    }
    text
}

fn clause(rng: &mut Rng) -> String {
    match rng.u8(..8) {
        0 => term(rng, 2),
        1 => format!("({} || {})", term(rng, 1), term(rng, 1)),
        2 => format!("isUndefined({}) != {}", reference(rng), rng.bool()),
        3 => format!("{} >= {}", reference(rng), term(rng, 0)),
        4 | 5 => format!("{} =!= {}", reference(rng), term(rng, 0)),
        _ => "true".to_owned(),
    }
}

fn term(rng: &mut Rng, depth: usize) -> String {
    match (depth, rng.u8(..8)) {
        (0, 0..3) => literal(rng).to_owned(),
        (0, _) | (_, 0) => reference(rng),
        (_, 1) => format!("ifThenElse({}, {}, {})", reference(rng), term(rng, depth - 1), term(rng, depth - 1)),
        (_, 2) => format!("TARGET[{} ? \"A\" : \"B\"]", term(rng, depth - 1)),
        (_, 3) => format!("(size({}) % 2)", pick(rng, &["MY", "TARGET"])),
        (_, 4) => format!("countMatches({}, {{ [ A = 1 ], [ B = {} ] }})", reference(rng), term(rng, 0)),
        _ => {
            let operator = pick(rng, &["+", "-", "*", "<", "==", "=?=", "&&", "||", "?:"]);
            format!("({} {operator} {})", term(rng, depth - 1), term(rng, depth - 1))
        }
    }
}

fn reference(rng: &mut Rng) -> String {
    let rare = [
        "Start",
        "Requirements",
        "SubmitterUserResourcesInUse",
        "RemoteUserResourcesInUse",
        "SubmitterUserPrio",
        "CurrentTime",
    ];
    let names: &[&str] = if rng.u8(..4) == 0 { &rare } else { &["A", "B", "c"] };
    format!("{}{}", pick(rng, &["", "", "MY.", "TARGET.", "TARGET."]), pick(rng, names))
}

fn literal(rng: &mut Rng) -> &'static str {
    pick(rng, &["0", "1", "1", "2", "2", "3", "1.0", "true", "false", "undefined", "error", "\"x\"", "\"X\""])
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}
