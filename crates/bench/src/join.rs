//! Many daemons that join at once, from near and far.

use std::time::{Duration, Instant};

use eyrie_swarm::SwarmPlan;
use serde_json::json;

use super::figure::figure;
use super::observer::{PoolObserver, within};
use super::options;
use super::probe::LatencyProbe;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram};
use super::testbed::Testbed;

const QUERY_PERIOD: Duration = Duration::from_millis(25);
/// Two connections, two handshakes and a registration take 12; the rest is for noise.
const ROUND_TRIPS: f64 = 20.0;

#[derive(clap::Args)]
pub(super) struct JoinScenario {
    #[arg(long, default_value_t = 2000, value_parser = options::count())]
    daemons: usize,
    #[arg(long, value_name = "MS", value_delimiter = ',', default_value = "0,100,300", value_parser = options::milliseconds())]
    round_trips: Vec<u64>,
    /// For each round trip
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = options::seconds())]
    time_limit: u64,
}

pub(super) async fn run(args: &JoinScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let mut report = BenchReport::new("join");
    let mut runs = Vec::new();
    let mut nearest = None;
    let layout = testbed.layout(args.daemons, Some(args.daemons))?;
    let limit = args.time_limit;
    let round_trips = std::collections::BTreeSet::from_iter(&args.round_trips);
    report.headings = &["Round trip ms", "Join s", "CPU s", "Query median ms", "Query p99 ms"];
    testbed.progress.set_length(round_trips.len() as u64);
    for &ms in round_trips {
        testbed.show_step(format!("{} daemons at {ms} ms", args.daemons));
        let server = BenchServer::start(testbed, &ManagerProgram::Eyrie, "")?;
        let observer = PoolObserver::new(testbed, &server).await?;
        // The queries ask for a glidein that was there before.
        let resident = testbed.swarm(SwarmPlan {
            first: args.daemons as u64,
            ..testbed.plan(testbed.layout(5, None)?, &server.collectors)
        })?;
        within(limit, "joining", Some(&resident), observer.complete(&server, &resident)).await?;
        let asker = observer.clone();
        let connected_glideins = resident.connected_glideins();
        let queries = LatencyProbe::start(QUERY_PERIOD, move || {
            let asker = asker.clone();
            let glidein = connected_glideins.first().cloned();
            async move { Some(asker.machine(&glidein?).await.map(|(took, _)| took)) }
        });

        let began = Instant::now();
        let cpu = server.cpu();
        let round_trip = Duration::from_millis(ms);
        let swarm = testbed.swarm(SwarmPlan { round_trip, ..testbed.plan(layout.clone(), &server.collectors) })?;
        within(limit, "joining", Some(&swarm), observer.complete(&server, &swarm)).await?;
        let took = began.elapsed().as_secs_f64();
        let cpu = server.cpu().saturating_sub(cpu).as_secs_f64();
        let queries = queries.finish().await;

        report.answer(format!("At {ms} ms, each joined at its first try"), swarm.counts().last_error);
        report.answer(format!("At {ms} ms, queries were right"), queries.fault());
        report.target(&format!("At {ms} ms, a query's 99th percentile"), queries.p99_ms, 100.0, "ms");
        match nearest {
            None => nearest = Some(took),
            Some(nearest) => {
                let most = nearest * 1.25 + ROUND_TRIPS * round_trip.as_secs_f64();
                report.target(&format!("At {ms} ms, joining"), Some(took), most, "s");
            }
        }
        report
            .rows
            .push([Some(ms as f64), Some(took), Some(cpu), queries.median_ms, queries.p99_ms].map(figure).into());
        runs.push(json!({ "round_trip_ms": ms, "join_s": took, "cpu_s": cpu, "queries": queries }));
        testbed.progress.inc(1);
    }
    report.figures = json!({ "daemons": args.daemons, "runs": runs });
    Ok(report)
}
