//! Random pools, with undefined and error values, cycles, and names that fall through to the other ad.

use std::collections::HashSet;
use std::time::Duration;

use fastrand::Rng;

use super::expr;
use crate::finder::Plain;
use crate::pair::Pairs;
use crate::{Reason, Round, shares};

#[test]
fn the_fast_finder_makes_the_same_plan_as_the_plain_one() {
    let (mut matches, mut unmatched, mut limited) = (0, 0, 0);
    for seed in 0..800 {
        let round = round(&mut Rng::with_seed(seed));
        let pairs = Pairs::new(&round);
        let plan = round.untimed();
        assert_eq!(plan, shares::allocate(&round, &pairs, Plain(&pairs), &|| Duration::ZERO), "seed {seed}");

        let mut given = HashSet::new();
        for (award, submitter) in plan.awards.iter().zip(&round.submitters) {
            assert!(award.matches.iter().all(|found| given.insert(found.slot)), "seed {seed}: a slot went twice");
            for (index, request) in submitter.requests.iter().flatten().enumerate() {
                let got = award.matches.iter().filter(|found| found.request == index).count();
                let rejections = award.rejections.iter().filter(|rejection| rejection.0 == index).count();
                assert!(got <= request.count && rejections == usize::from(got < request.count), "seed {seed}");
            }
            unmatched += award.rejections.iter().filter(|rejection| rejection.1 == Reason::NoMatch).count();
            limited += award.rejections.iter().filter(|rejection| rejection.1 == Reason::SubmitterLimit).count();
        }
        matches += given.len();
    }
    assert!(matches > 2000 && unmatched > 2000 && limited > 100, "too tame: {matches}, {unmatched}, {limited}");
}

fn round(rng: &mut Rng) -> Round {
    let mut round = Round { now: 2, ..Round::default() };
    round.policy.pre_job_rank = if rng.bool() { expr(&term(rng, 1)) } else { None };
    round.policy.post_job_rank = if rng.bool() { expr(&term(rng, 1)) } else { None };
    for _ in 0..rng.usize(1..12) {
        let slot = format!("{}; SlotWeight = {}", attributes(rng), pick(rng, &["1", "1", "1", "0", "2", "5"]));
        round = round.slots(rng.usize(1..4), &slot);
    }
    for _ in 0..rng.usize(1..4) {
        let ranks = ["0".to_owned(), term(rng, 1)];
        let jobs: Vec<_> =
            (0..rng.usize(1..7)).map(|n| format!("{}; Rank = {}", attributes(rng), ranks[n % 2])).collect();
        let requests: Vec<_> = jobs.iter().map(|job| (rng.usize(1..6), job.as_str())).collect();
        round = round.user(rng.u8(1..4).into(), rng.u8(0..3).into(), &requests);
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
        _ => {
            let operator = pick(rng, &["+", "-", "*", "<", "==", "=?=", "&&", "||", "?:"]);
            format!("({} {operator} {})", term(rng, depth - 1), term(rng, depth - 1))
        }
    }
}

fn reference(rng: &mut Rng) -> String {
    let rare = ["Start", "Requirements", "SubmitterUserResourcesInUse", "SubmitterUserPrio", "CurrentTime"];
    let names: &[&str] = if rng.u8(..4) == 0 { &rare } else { &["A", "B", "c"] };
    format!("{}{}", pick(rng, &["", "", "MY.", "TARGET.", "TARGET."]), pick(rng, names))
}

fn literal(rng: &mut Rng) -> &'static str {
    pick(rng, &["0", "1", "1", "2", "2", "3", "1.0", "true", "false", "undefined", "error", "\"x\"", "\"X\""])
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}
