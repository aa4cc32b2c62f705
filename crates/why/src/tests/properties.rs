//! Seeded pools, on which the analysis must agree with plain evaluation.

use eyrie_classad::EvalContext;
use fastrand::Rng;

use super::*;
use crate::evaluator::{TimedEvaluator, evenly_spread};
use crate::idle::{JobFinder, RequiredSides};

/// Either ad may have any of these, so some read the attribute that they stand in.
fn clause(rng: &mut Rng) -> String {
    let name = ["A", "B", "MY.A", "TARGET.A", "TARGET.B", "Memory", "RequestMemory"][rng.usize(..7)];
    let number = rng.u32(..4);
    match rng.u32(..20) {
        0 => "Extra".into(),
        1 => "isUndefined(Extra)".into(),
        2 => "(Requirements ?: true)".into(),
        3 => format!("(TARGET.Extra || {name} > {number})"),
        4 => format!(r#"eval("{name}") =!= {number}"#),
        5 => "size(TARGET) % 5 > 0".into(),
        6 => format!("ifThenElse(B > 1, {name}, A) >= {number}"),
        7 => format!("{name} <= {}", number * 400),
        8 => format!("{name} =!= {number}"),
        9 => format!("{name} > {number}"),
        10..13 => format!("TARGET.{} >= {name}", ["A", "Memory"][rng.usize(..2)]),
        13 => format!("TARGET.RequestMemory <= {name}"),
        14 => format!("(TARGET.RequestMemory - ifThenElse({name} > 1, 500, TARGET.A)) <= MY.Memory"),
        15 => format!("(TARGET.RequestMemory - {name} > 700 ? 0 : 9000) <= MY.Memory"),
        _ => format!("({name} ?: 1) >= {}", number / 2),
    }
}

fn conjunction(rng: &mut Rng) -> String {
    (0..rng.usize(1..4)).map(|_| clause(rng)).collect::<Vec<_>>().join(" && ")
}

fn attributes(rng: &mut Rng, policy: &str, amount: &str) -> String {
    let mut text = format!("{policy} = {}; {amount} = {}", conjunction(rng), rng.u32(1..8) * 200);
    for (name, value) in [("A", rng.u32(..4).to_string()), ("B", rng.u32(..4).to_string()), ("Extra", conjunction(rng))]
    {
        if rng.u32(..4) > 0 {
            text += &format!("; {name} = {value}");
        }
    }
    if rng.u32(..4) == 0 {
        text += &format!("; {amount} = ({} ?: 2) * 300.5", ["A", "TARGET.B", amount, "Requirements"][rng.usize(..4)]);
    }
    text
}

fn slots(rng: &mut Rng, count: usize) -> PoolUnderTest {
    (0..count).fold(PoolUnderTest::default(), |pool, _| {
        pool.with(SlotAvailability::Free, &attributes(rng, "START", "Memory"))
    })
}

fn accepts(my: &Ad, target: &Ad) -> bool {
    EvalContext::new(NOW).my(my).target(target).attribute(&Name::new("Requirements")).is_true()
}

fn matching(job: &Ad, pool: &PoolUnderTest) -> usize {
    pool.slots.iter().filter(|(slot, _)| accepts(job, slot) && accepts(slot, job)).count()
}

#[test]
fn the_job_finder_finds_the_job_that_trying_each_in_turn_finds() {
    let mut late = 0;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let count = rng.usize(..200);
        let jobs: Vec<_> = (0..count).map(|_| job(&attributes(rng, "Requirements", "RequestMemory"))).collect();
        slots(rng, 20).view(|view| {
            let evaluator = TimedEvaluator::until(view, 1.0);
            let mut finder = JobFinder::new(&evaluator, jobs.iter().collect()).ok().unwrap();
            for (SlotView { ad: slot, .. }, sides) in
                view.slots.iter().flat_map(|slot| [(slot, RequiredSides::Both), (slot, RequiredSides::Job)])
            {
                let plain = jobs
                    .iter()
                    .position(|job| accepts(job, slot) && (sides == RequiredSides::Job || accepts(slot, job)));
                assert_eq!(finder.first(slot, sides).ok(), Some(plain), "seed {seed}: {slot:?}");
                late += usize::from(plain > Some(10));
            }
        });
    }
    assert!(late > 50, "only {late} matches came after many refusals");
}

#[test]
fn counts_and_suggestions_hold_when_every_pair_is_evaluated() {
    let mut set = 0;
    let mut replaced = 0;
    let mut dropped = 0;
    for seed in 0..1500 {
        let rng = &mut Rng::with_seed(seed);
        let text = attributes(rng, "Requirements", "RequestMemory") + "; SubmitterUserPrio = 500.0";
        let pool = slots(rng, 6).queue(&[&text]);
        let job = job(&text);
        let report = pool.why_first();
        let counts = report.slots.unwrap();
        assert_eq!(counts.matching, matching(&job, &pool), "seed {seed}");
        assert_eq!(counts.accepted_by_job, pool.slots.iter().filter(|(slot, _)| accepts(&job, slot)).count());

        // Cut out of a cycle, a clause means something else.
        let is_cyclic = job.iter().any(|own| own.text().contains("Extra") || own.text().contains("Requirements"));
        for suggestion in report.suggestions.iter().filter(|_| !is_cyclic) {
            let mut changed = job.edit();
            let mut clauses: Vec<_> = report.job_clauses.iter().map(|count| count.clause.as_str()).collect();
            for change in &suggestion.changes {
                match change {
                    SuggestedChange::Set { attribute, value } => {
                        set += 1;
                        changed.set(attribute, *value);
                    }
                    SuggestedChange::Replace { clause, with } => {
                        replaced += 1;
                        *clauses.iter_mut().find(|own| *own == clause).unwrap() = with;
                    }
                    SuggestedChange::Drop { clause } => {
                        dropped += 1;
                        clauses.retain(|own| own != clause);
                    }
                }
            }
            let requirements = clauses.iter().fold("true".to_owned(), |all, clause| format!("{all} && ({clause})"));
            let changed = changed.set_expr("Requirements", &expr(&requirements).unwrap()).build();
            assert_eq!(suggestion.slots, matching(&changed, &pool), "seed {seed}: {}", suggestion.text);
        }
    }
    assert!(set.min(replaced).min(dropped) > 10, "{set}, {replaced}, {dropped}");
}

#[test]
fn no_nearer_request_than_the_suggested_one_matches() {
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let slot = |_| {
            format!(
                "Memory = {}; START = RequestMemory * {} <= Memory + {}",
                rng.u32(1..150),
                rng.u32(1..4),
                rng.u32(3..90)
            )
        };
        let slots: Vec<_> = (0..8).map(slot).collect();
        let pool =
            PoolUnderTest::of(&slots.iter().map(String::as_str).collect::<Vec<_>>()).queue(&["RequestMemory = 150"]);
        let value =
            (1..150).rev().find(|amount| matching(&job(&format!("RequestMemory = {amount}")), &pool) > 0).unwrap();
        assert_eq!(
            pool.why_first().suggestions[0].changes,
            [SuggestedChange::Set { attribute: "RequestMemory".into(), value }],
            "seed {seed}"
        );
    }
}

#[test]
fn a_spread_visits_everything_once() {
    for count in 0..300 {
        let items: Vec<_> = (0..count).collect();
        let mut visited: Vec<_> = evenly_spread(&items).copied().collect();
        visited.sort_unstable();
        assert_eq!(visited, items);
    }
}
