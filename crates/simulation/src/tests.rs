//! The tests that run pools.

use std::ops::Range;
use std::time::Duration;

use tracing::Level;

use crate::runner::{run, run_all};
use crate::scenario::{ClusterPlan, CrashKind, Fault, MachineRole, Scenario, UserAction};

/// A number such as `17` replays that seed with the daemons' logs. A range such as `0..1000` runs each of its seeds.
const SEEDS: &str = "EYRIE_SEEDS";
const USUAL_SEEDS: Range<u64> = 0..36;
/// The level of a replay's logs, if it is not to be `info`.
const LOG_LEVEL: &str = "EYRIE_SEED_LOG";
/// Makes the test of replays write a trace to this file, for the process that started it.
const TRACE_FILE: &str = "EYRIE_TRACE_FILE";

#[test]
fn seeds_keep_every_rule() {
    let number = |text: &str| text.parse::<u64>().unwrap_or_else(|_| panic!("{SEEDS} must be like 17 or 0..1000"));
    let seeds = match std::env::var(SEEDS) {
        Err(_) => USUAL_SEEDS,
        Ok(text) => match text.split_once("..") {
            Some((start, end)) => number(start)..number(end),
            None => return replay(&Scenario::from_seed(number(&text))),
        },
    };
    let scenarios = Vec::from_iter(seeds.clone().map(Scenario::from_seed));
    let reports = run_all(&scenarios, |report| (report.verdict, report.duration, report.record.runs.len()));
    let mut failures = Vec::new();
    let mut total_time = Duration::ZERO;
    let mut total_runs = 0;
    for (seed, (verdict, duration, runs)) in seeds.zip(reports) {
        total_time += duration;
        total_runs += runs;
        if let Err(violation) = verdict {
            failures.push(format!("Seed {seed} fails: {violation}"));
        }
    }
    println!("{} seeds ran {total_runs} programs in {} virtual minutes.", scenarios.len(), total_time.as_secs() / 60);
    assert!(
        failures.is_empty(),
        "{}\nTo replay one with the daemons' logs: {SEEDS}=NUMBER cargo test -p eyrie-simulation seeds -- --nocapture",
        failures.join("\n")
    );
}

/// Runs a scenario with the daemons' logs.
fn replay(scenario: &Scenario) {
    let level = std::env::var(LOG_LEVEL).map_or(Level::INFO, |level| level.parse().expect("it is a level of the log"));
    println!("{:?}", scenario.workers);
    if let Err(violation) = run(scenario, Some(level)).verdict {
        panic!("With the faults {:?}, {violation}", scenario.faults);
    }
}

/// From its submission to its history, a job meets a crash at each write that the schedd or its worker makes.
#[test]
fn one_job_survives_a_crash_at_each_step() {
    let calm = run(&Scenario::one_job(), None);
    calm.verdict.unwrap();
    assert_eq!(calm.record.runs.len(), 1);
    let mut scenarios = Vec::new();
    for (machine, steps) in calm.steps.into_iter().filter(|(machine, _)| *machine != MachineRole::Manager) {
        for step in 0..steps {
            // The job ends while the schedd is down.
            let downtime = Duration::from_secs(5);
            let crash = Fault::Crash { machine, kind: CrashKind::Process, after_steps: Some(step), downtime };
            scenarios.push(Scenario { faults: vec![(Duration::ZERO, crash)], ..Scenario::one_job() });
        }
    }
    println!("The schedd and the worker take {} steps.", scenarios.len());
    for (scenario, verdict) in scenarios.iter().zip(run_all(&scenarios, |report| report.verdict)) {
        if verdict.is_err() {
            replay(scenario);
        }
        verdict.unwrap();
    }
}

/// The second worker comes up only once the job runs on the first, which then hears no more from the schedd.
#[test]
fn a_job_that_is_cut_off_from_its_schedd_stops_there_and_runs_elsewhere() {
    let mut scenario = Scenario::one_job();
    let seconds = Duration::from_secs;
    let job = ClusterPlan { seconds: 200, ..ClusterPlan::SHORT_JOB };
    scenario.actions = vec![(seconds(2), UserAction::Submit(job))];
    scenario.workers.push(scenario.workers[0]);
    let machine = MachineRole::Worker(1);
    let late_start = Fault::Crash { machine, kind: CrashKind::Process, after_steps: None, downtime: seconds(30) };
    let cut = Fault::Partition { machine: MachineRole::Worker(0), from: None, lasts: seconds(270) };
    scenario.faults = vec![(Duration::ZERO, late_start), (seconds(30), cut)];
    scenario.calm = seconds(300);

    let report = run(&scenario, None);
    report.verdict.unwrap();
    let runs = Vec::from_iter(report.record.runs.iter().map(|run| (run.worker, run.is_complete)));
    assert_eq!(runs, [(0, false), (1, true)]);
}

/// The other process has other addresses in memory, and other seeds in the hashers that are not the host's.
#[test]
fn a_seed_replays_exactly_in_this_process_and_in_another() {
    let scenarios = [1, 2, 3].map(Scenario::from_seed);
    let trace = || run_all(&scenarios, |report| report.trace).concat().join("\n");
    if let Ok(file) = std::env::var(TRACE_FILE) {
        return std::fs::write(file, trace()).unwrap();
    }
    let first = trace();
    assert!(first.contains("Job terminated."));
    assert_same_lines(&first, &trace());

    let file = tempfile::NamedTempFile::new().unwrap();
    let mut other = std::process::Command::new(std::env::current_exe().unwrap());
    assert!(other.arg("a_seed_replays_exactly").env(TRACE_FILE, file.path()).output().unwrap().status.success());
    assert_same_lines(&first, &std::fs::read_to_string(file).unwrap());
}

fn assert_same_lines(first: &str, second: &str) {
    for (number, (first, second)) in first.lines().zip(second.lines()).enumerate() {
        assert_eq!(first, second, "the traces part at line {number}");
    }
    assert_eq!(first.len(), second.len());
}
