//! The log as a whole. It belongs to the process, so each scenario runs in a copy of the test program.

use std::process::Command;

use serde_json::Value;
use tracing::{debug, info, warn};

use super::*;

const SCENARIO: &str = "EYRIE_TEST_LOG";
const JOBS: usize = 5000;

/// Runs the calling test again with `scenario`, and gives its exit status and its log.
fn run_copy(test: &str, scenario: &str) -> (Option<i32>, String) {
    let output = Command::new(std::env::current_exe().unwrap()).arg(test).env(SCENARIO, scenario).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

fn start_on_stderr(format: LogFormat) {
    start().unwrap();
    set_format(format);
    configure(LevelFilter::INFO, LogOutputs { files: Vec::new(), stderr: StderrUse::EveryLine });
}

#[test]
fn no_job_line_is_lost_to_the_rate_limit_an_exit_or_a_panic() {
    if let Ok(scenario) = std::env::var(SCENARIO) {
        start_on_stderr(LogFormat::Text);
        let runtime = eyrie_daemon::daemon_runtime(1).unwrap();
        for number in 0..JOBS {
            info!(job = %number, "the job has started");
        }
        assert!(scenario != "panic", "on purpose");
        return drop(runtime);
    }
    for (scenario, expected_status) in [("exit", 0), ("panic", 4)] {
        let (status, log) = run_copy("no_job_line_is_lost", scenario);
        let numbers =
            log.lines().filter_map(|line| line.split_once(" INFO  the job has started job=")?.1.parse::<usize>().ok());
        assert_eq!(status, Some(expected_status));
        assert!(numbers.eq(0..JOBS), "{scenario}");
        assert_eq!(log.lines().last().unwrap().contains("on purpose"), scenario == "panic");
    }
}

#[test]
fn what_a_peer_says_is_escaped_cut_and_held_to_its_rate() {
    if std::env::var(SCENARIO).is_ok() {
        start_on_stderr(LogFormat::Json);
        debug!("too much detail");
        for _ in 0..100 {
            warn!(log = "SUB", peer = %"<192.0.2.1:9618?sock=a>", user = "a=b", "two\nlines{}", "é".repeat(5000));
        }
        return;
    }
    let (_, log) = run_copy("what_a_peer_says", "flood");
    let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    // The copy may be so slow that the bucket refills a little.
    assert!((20..50).contains(&lines.len()), "{}", lines.len());
    let fields = ["level", "daemon", "peer", "user"].map(|name| lines[0][name].as_str().unwrap());
    assert_eq!(fields, ["warn", "SUB", "<192.0.2.1:9618?sock=a>", "a=b"]);
    assert_eq!(lines[0]["message"], format!("two\\nlines{}", "é".repeat(995)));
}
