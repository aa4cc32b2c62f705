//! How long a job takes from `eyrie submit` to its first instruction, in an idle pool. Nothing is simulated.

use std::process::Stdio;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::figure::figure;
use super::observer::within;
use super::options;
use super::probe::Latencies;
use super::report::BenchReport;
use super::testbed::Testbed;

/// At least this long before each job, for the pool to be idle again.
const PAUSE: Duration = Duration::from_secs(1);
const TIME_LIMIT: u64 = 120;

#[derive(clap::Args)]
pub(super) struct StartScenario {
    #[arg(long, default_value_t = 30, value_parser = options::count())]
    jobs: usize,
}

pub(super) async fn run(args: &StartScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let folder = testbed.folder.path().join("pool");
    let program = std::env::current_exe()?;
    let eyrie = || {
        let mut command = Command::new(&program);
        command
            .env("CONDOR_CONFIG", folder.join("condor_config"))
            .current_dir(testbed.folder.path())
            .kill_on_drop(true);
        command
    };
    let mut pool = eyrie()
        .args(["up", "--port", "0", "--dir"])
        .arg(&folder)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut greeting = BufReader::new(pool.stdout.take().context("`eyrie up` has no output")?).lines();
    let ready = async { greeting.next_line().await?.context("`eyrie up` did not start; run it to see why") };
    within(TIME_LIMIT, "starting the pool", None, ready).await?;

    let mut report = BenchReport::new("start");
    let mut outcomes = Vec::new();
    testbed.progress.set_length(args.jobs as u64);
    for _ in 0..args.jobs {
        // At random, so as to keep step with no timer.
        tokio::time::sleep(PAUSE.mul_f64(1.0 + 2.0 * fastrand::f64())).await;
        let job = async {
            let submitted = SystemTime::now();
            let done = eyrie().args(["submit", "--wait", "--", "date", "+%s%N"]).output().await?;
            ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
            let started = UNIX_EPOCH + Duration::from_nanos(String::from_utf8_lossy(&done.stdout).trim().parse()?);
            Ok(started.duration_since(submitted)?)
        };
        outcomes.push(within(TIME_LIMIT, "running a job", None, job).await);
        testbed.progress.inc(1);
    }
    if let Some(pid) = pool.id() {
        kill(Pid::from_raw(pid as i32), Signal::SIGINT)?;
    }
    pool.wait().await?;

    let times = Latencies::of(&outcomes);
    report.answer("Every job ran, and its output came back", times.fault());
    report.target("The median from submit to start", times.median_ms, 300.0, "ms");
    report.headings = &["Jobs", "Median ms", "Worst ms"];
    report.rows = vec![[Some(args.jobs as f64), times.median_ms, times.worst_ms].map(figure).into()];
    report.notes =
        vec!["The time runs from before `eyrie submit` is started to the job's own reading of the clock.".into()];
    report.figures = json!({ "start": times });
    report.simulated = Some(json!({}));
    Ok(report)
}
