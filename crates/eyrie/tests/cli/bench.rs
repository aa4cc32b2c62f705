//! Each scenario of `eyrie bench`, on a small pool. Its answers must be right; its speed is not judged.

use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// The report's figures, and the folder of results.
fn bench(arguments: &str) -> (Value, TempDir) {
    let out = TempDir::new().unwrap();
    let scratch = TempDir::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_eyrie"));
    command.env_clear().env("TMPDIR", scratch.path()).arg("bench").args(arguments.split(' '));
    let done = command.arg("--json").arg("--out").arg(out.path()).output().unwrap();
    let mut report: Value =
        serde_json::from_slice(&done.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&done.stderr)));
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["kind"] == "target" || check["passed"] == true), "{checks:#?}");
    assert_eq!(report["passed"], done.status.success());
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    (report["figures"].take(), out)
}

#[test]
fn a_sweep_negotiates_at_each_size_and_draws_its_charts() {
    let (figures, out) = bench("--no-stock --sizes 60,20");
    let points = figures["points"].as_array().unwrap();
    assert_eq!(Vec::from_iter(points.iter().map(|point| &point["slots"])), [20, 60]);
    assert!(points[1]["matches"].as_u64() > Some(0));
    for chart in ["join", "cpu", "memory", "query", "cycle"] {
        let svg = std::fs::read_to_string(out.path().join(format!("{chart}.svg"))).unwrap();
        assert!(svg.contains("Eyrie") && !svg.contains("NaN"), "{svg}");
    }
}

#[test]
fn a_distant_pool_that_churns_loses_no_ad_and_no_ccb_request() {
    let (figures, _) = bench("soak --slots 60 --seconds 6 --lifetime 10 --update-interval 3 --job-time 10");
    assert!(figures["swarm"]["left"].as_u64() > Some(0) && figures["swarm"]["state_changes"].as_u64() > Some(0));
}

#[test]
fn slots_and_ccb_ids_come_back_after_either_signal() {
    let (figures, _) = bench("restart --slots 40 --snapshot-interval 1 --method idtokens");
    assert_eq!(figures["runs"].as_array().unwrap().len(), 2);
}

#[test]
fn a_crowd_joins_at_its_first_try() {
    let (figures, _) = bench("join --daemons 40 --round-trips 100");
    assert!(figures["runs"][0]["join_s"].as_f64() > Some(1.0), "twelve round trips cannot take less");
}

#[test]
fn daemons_are_spread_over_processes_and_listed_at_the_top() {
    let (figures, _) = bench("daemons --daemons 30 --processes 2 --seconds 1 --round-trip 0");
    assert_eq!([0, 1].map(|part| &figures["swarms"][part]["connected"]), [15, 15]);
}

#[test]
fn a_pool_grows_from_a_dump() {
    let dump = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&dump, "MyType = \"Machine\"\r\nName = \"slot1@a\"\r\nArch = \"X86_64\"\r\n").unwrap();
    let (figures, _) = bench(&format!("ads --slots 200 --baseline 100 --ads {}", dump.path().display()));
    assert_eq!(figures["large"]["slots"], 200);
}

#[test]
fn jobs_are_queued_run_and_recorded_over_either_network() {
    for (flag, network) in [("", "loopback"), (" --in-memory", "memory")] {
        let (figures, _) = bench(&format!("jobs --queued 150 --running 43 --finished 20 --time-limit 60{flag}"));
        assert_eq!(figures["network"], network);
        assert_eq!(["submit", "start", "finish"].map(|phase| &figures[phase]["jobs"]), [150, 43, 20]);
    }
}

#[test]
fn a_real_negotiator_fills_a_rented_pool() {
    assert_eq!(bench("cloud --hosts 12 --slots 3 --time-limit 60").0["jobs"], 36);
}

#[test]
fn a_refresh_is_forwarded_in_a_thirtieth_of_the_bytes() {
    let (figures, _) = bench("forward --slots 200");
    let refresh_bytes = |contestant: usize| figures["contestants"][contestant]["refresh_bytes"].as_f64().unwrap();
    let changes = refresh_bytes(0);
    let whole = refresh_bytes(1);
    assert!(changes * 30.0 < whole, "{figures}");
}
