//! A very large pool's ads without its connections: what they take to keep, and to update.

use std::time::Instant;

use eyrie_swarm::{GlideinLayout, UpdateFeed};
use serde::Serialize;
use serde_json::json;

use super::figure::figure;
use super::observer::{PoolObserver, within};
use super::options;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram};
use super::testbed::Testbed;

const MAX_ROUNDS: usize = 5;

#[derive(clap::Args)]
pub(super) struct AdsScenario {
    #[arg(long, default_value_t = 1_000_000, value_parser = options::count())]
    slots: usize,
    /// The slots of the pool to compare with
    #[arg(long, default_value_t = 10_000, value_parser = options::count())]
    baseline: usize,
    /// For sending every slot once
    #[arg(long, value_name = "SECONDS", default_value_t = 1200, value_parser = options::seconds())]
    time_limit: u64,
}

#[derive(Serialize)]
struct AdCosts {
    slots: usize,
    insert_cpu_us: f64,
    refresh_cpu_us: f64,
    refreshes_per_s: f64,
    memory_mb: f64,
}

pub(super) async fn run(args: &AdsScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    // The small pool is refreshed several times, to steady its figure.
    let rounds = (args.slots / args.baseline).clamp(1, MAX_ROUNDS);
    testbed.progress.set_length(rounds as u64 + 3);
    let small = measure(args.baseline, rounds, args.time_limit, testbed).await?;
    let large = measure(args.slots, 1, args.time_limit, testbed).await?;

    let mut report = BenchReport::new("ads");
    report.headings = &["Slots", "CPU for a new slot µs", "CPU for an update µs", "Memory MB"];
    let row = |costs: &AdCosts| {
        [costs.slots as f64, costs.insert_cpu_us, costs.refresh_cpu_us, costs.memory_mb].map(Some).map(figure).into()
    };
    report.rows = vec![row(&small), row(&large)];
    report.target("Memory", Some(large.memory_mb), 5000.0, "MB");
    report.target(
        "CPU for an update, over the baseline's",
        Some(large.refresh_cpu_us / small.refresh_cpu_us),
        1.5,
        "times",
    );
    report.figures = json!({ "baseline": small, "large": large });
    Ok(report)
}

async fn measure(slots: usize, refreshes: usize, limit: u64, testbed: &Testbed<'_>) -> anyhow::Result<AdCosts> {
    let server = BenchServer::start(testbed, &ManagerProgram::Eyrie, "CLASSAD_LIFETIME = 86400")?;
    let observer = PoolObserver::new(testbed, &server).await?;
    let layout = GlideinLayout::new(slots, slots.div_ceil(GlideinLayout::SLOTS_PER_GLIDEIN), testbed.options.seed);
    let mut feed =
        UpdateFeed::new(testbed.catalog.clone(), layout, server.address.clone(), testbed.security("STARTD")?)?;
    let mut cpu = Vec::new();
    let mut wall = Vec::new();
    for round in 0..=refreshes {
        testbed.show_step(format!("{slots} slots: {}", if round == 0 { "sending" } else { "updating" }));
        let began = Instant::now();
        let before = server.cpu();
        let arrival = async {
            let sequence = i64::from(feed.round().await?);
            observer.at_rest(&server, |listing| listing.has_round(slots, sequence)).await
        };
        let arrival = within(limit, "getting every slot listed", None, arrival).await?;
        cpu.push(arrival.cpu.saturating_sub(before).as_secs_f64() * 1e6 / slots as f64);
        wall.push((arrival.time - began).as_secs_f64());
        testbed.progress.inc(1);
    }
    let mean = |all: &[f64]| all[1..].iter().sum::<f64>() / refreshes as f64;
    let refresh_cpu_us = mean(&cpu);
    let refreshes_per_s = slots as f64 / mean(&wall);
    Ok(AdCosts { slots, insert_cpu_us: cpu[0], refresh_cpu_us, refreshes_per_s, memory_mb: server.memory() })
}
