//! A manager that is killed, or stopped, and must show its pool again with no help from the glideins.

use std::time::{Duration, Instant};

use serde_json::json;

use super::figure::figure;
use super::observer::{PoolObserver, within};
use super::options;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram};
use super::testbed::Testbed;

#[derive(clap::Args)]
pub(super) struct RestartScenario {
    #[arg(long, default_value_t = 100_000, value_parser = options::count())]
    slots: usize,
    /// [default: one for five slots, or as many as the descriptor limit allows]
    #[arg(long, value_parser = options::count())]
    glideins: Option<usize>,
    /// The manager's EYRIE_SNAPSHOT_INTERVAL. It is killed two of these after the last glidein has joined
    #[arg(long, value_name = "SECONDS", default_value_t = 15, value_parser = options::seconds())]
    snapshot_interval: u64,
    /// For each step
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = options::seconds())]
    time_limit: u64,
}

pub(super) async fn run(args: &RestartScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let layout = testbed.layout(args.slots, args.glideins)?;
    let limit = args.time_limit;
    let knobs = format!("CLASSAD_LIFETIME = 86400\nEYRIE_SNAPSHOT_INTERVAL = {}", args.snapshot_interval);
    let mut server = BenchServer::start(testbed, &ManagerProgram::Eyrie, &knobs)?;
    let observer = PoolObserver::new(testbed, &server).await?;
    let glideins = layout.glideins();
    let mut report = BenchReport::new("restart");
    let mut runs = Vec::new();
    report.headings = &["Signal", "Stop s", "Listed again s", "Memory MB", "Reconnected s"];
    testbed.progress.set_length(3);
    testbed.show_step("joining");
    let swarm = testbed.swarm(testbed.plan(layout, &server.collectors))?;
    within(limit, "joining", Some(&swarm), observer.complete(&server, &swarm)).await?;

    for signal in ["SIGKILL", "SIGTERM"] {
        testbed.progress.inc(1);
        testbed.show_step(signal);
        if signal == "SIGKILL" {
            tokio::time::sleep(Duration::from_secs(2 * args.snapshot_interval)).await;
            within(limit, "saving", None, server.quiet()).await?;
        }
        // The glideins have just sent newer ads than the last restart found, so an old file will not do.
        let connected_glideins = swarm.connected_glideins();
        let before = swarm.counts();
        let stopping = Instant::now();
        swarm.set_silent(true);
        match signal {
            "SIGKILL" => server.kill(),
            _ => within(limit, "stopping", None, server.terminate()).await?,
        }
        let stop = stopping.elapsed().as_secs_f64();
        let began = Instant::now();
        server.start_again()?;
        let is_back = async || {
            observer
                .list_slots()
                .await
                .is_ok_and(|listing| connected_glideins.iter().all(|glidein| listing.shows(glidein)))
        };
        let back =
            within(limit, "restoring", None, server.until(is_back)).await.map(|()| began.elapsed().as_secs_f64());
        report.answer(format!("After {signal}, every slot is back"), back.as_ref().err().map(|why| format!("{why:#}")));
        let back = back.ok();
        let memory = server.memory();
        let began = Instant::now();
        report.target(&format!("After {signal}, from start to a full listing"), back, 5.0, "s");

        swarm.set_silent(false);
        let reconnected = async {
            server.until(async || swarm.counts().joins >= before.joins + glideins).await?;
            observer.complete(&server, &swarm).await
        };
        within(limit, "reconnecting", Some(&swarm), reconnected).await?;
        let again = began.elapsed().as_secs_f64();
        let kept = swarm.counts().ccb_ids_kept - before.ccb_ids_kept;
        report.answer(
            format!("After {signal}, CCB ids were kept"),
            (kept < glideins).then(|| format!("{kept} of {glideins}")),
        );
        report.rows.push(
            [signal.into()].into_iter().chain([Some(stop), back, Some(memory), Some(again)].map(figure)).collect(),
        );
        runs.push(
            json!({ "signal": signal, "stop_s": stop, "listed_s": back, "memory_mb": memory, "reconnected_s": again }),
        );
    }
    report.figures = json!({ "slots": args.slots, "glideins": glideins, "snapshot_interval_s": args.snapshot_interval, "runs": runs });
    Ok(report)
}
