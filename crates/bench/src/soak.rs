//! A distant pool that churns for a long time, and then meets a manager that has forgotten it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_swarm::{ConnectedGlidein, Swarm, SwarmPlan, call_back, dies_abruptly};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::chart::{ChartLine, LineChart};
use super::observer::{PoolObserver, within};
use super::options;
use super::probe::LatencyProbe;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram};
use super::testbed::Testbed;

const QUERY_PERIOD: Duration = Duration::from_millis(100);
const CALL_PERIOD: Duration = Duration::from_millis(100);
/// How long after it has sent its slots a glidein may still be unlisted.
const LISTING_DELAY: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(super) struct SoakScenario {
    #[arg(long, default_value_t = 100_000, value_parser = options::count())]
    slots: usize,
    /// [default: one for five slots, or as many as the descriptor limit allows]
    #[arg(long, value_parser = options::count())]
    glideins: Option<usize>,
    /// How long the pool is held
    #[arg(long, default_value_t = 1200, value_parser = options::seconds())]
    seconds: u64,
    #[arg(long, value_name = "MS", default_value_t = 100, value_parser = options::milliseconds())]
    round_trip: u64,
    /// A glidein's mean life; 600 replaces a tenth of them each minute
    #[arg(long, value_name = "SECONDS", default_value_t = 600, value_parser = options::seconds())]
    lifetime: u64,
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = options::seconds())]
    update_interval: u64,
    /// The mean time between a slot's changes of state
    #[arg(long, value_name = "SECONDS", default_value_t = 1800, value_parser = options::seconds())]
    job_time: u64,
    /// For each time that the whole pool joins
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = options::seconds())]
    time_limit: u64,
}

#[derive(Serialize)]
struct SoakSample {
    seconds: f64,
    memory_mb: f64,
    cpu_s: f64,
    slots_listed: usize,
    glideins_with_lost_ads: usize,
}

/// The glideins that the last audit found listed in full.
type ListedGlideins = Arc<Mutex<Vec<ConnectedGlidein>>>;

pub(super) async fn run(args: &SoakScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let layout = testbed.layout(args.slots, args.glideins)?;
    let limit = args.time_limit;
    let knobs = format!("CLASSAD_LIFETIME = {}", (3 * args.update_interval).max(900));
    let mut server = BenchServer::start(testbed, &ManagerProgram::Eyrie, &knobs)?;
    let observer = PoolObserver::new(testbed, &server).await?;
    testbed.progress.set_length(args.seconds);
    testbed.show_step("joining");
    let began = Instant::now();
    let time = |seconds| Some(Duration::from_secs(seconds));
    let swarm = Arc::new(testbed.swarm(SwarmPlan {
        round_trip: Duration::from_millis(args.round_trip),
        update_interval: time(args.update_interval),
        job_time: time(args.job_time),
        lifetime: time(args.lifetime),
        ..testbed.plan(layout, &server.collectors)
    })?);
    within(limit, "joining", Some(&swarm), observer.complete(&server, &swarm)).await?;
    let join = began.elapsed().as_secs_f64();
    let listed = ListedGlideins::new(swarm.connected_glideins().into());

    swarm.set_churning(true);
    let queries = probe(QUERY_PERIOD, &observer, &swarm, &listed, ProbeRequest::Query);
    let calls = probe(CALL_PERIOD, &observer, &swarm, &listed, ProbeRequest::CallBack);
    let samples = hold(args.seconds, testbed, &server, &observer, &swarm, &listed).await?;
    let queries = queries.finish().await;
    let calls = calls.finish().await;
    swarm.set_churning(false);
    within(limit, "the last audit", Some(&swarm), observer.complete(&server, &swarm)).await?;
    let counts = swarm.counts();
    let (not_invalidated, lingering) = departed(&observer, &swarm).await?;

    testbed.show_step("starting cold");
    server.kill();
    server.clear_spool()?;
    let began = Instant::now();
    server.start_again()?;
    let rejoined = async {
        server.until(async || swarm.counts().joins >= counts.joins + swarm.layout().glideins()).await?;
        observer.complete(&server, &swarm).await
    };
    let rejoined = within(limit, "rejoining", Some(&swarm), rejoined).await.map(|()| began.elapsed().as_secs_f64());

    let mut report = BenchReport::new("soak");
    let lost = samples.iter().map(|sample| sample.glideins_with_lost_ads).max().filter(|lost| *lost > 0);
    let trouble = counts.failed_joins + counts.lost_connections;
    report.answer("No ad was lost", lost.map(|lost| format!("{lost} glideins lacked slots in one audit")));
    report.answer(
        "Invalidated slots are gone",
        (not_invalidated > 0).then(|| format!("{not_invalidated} glideins are still listed")),
    );
    report.answer(
        "No connection failed",
        counts.last_error.as_ref().map(|last| format!("{trouble} did; the last: {last}")),
    );
    report.answer(format!("All {} CCB requests succeeded", calls.answered + calls.failed), calls.fault());
    report.answer(format!("All {} queries were right", queries.answered + queries.failed), queries.fault());
    report.answer("Every glidein rejoined", rejoined.as_ref().err().map(|why| format!("{why:#}")));
    report.target("One machine's ads, 99th percentile", queries.p99_ms, 20.0, "ms");
    report.target("Memory in the last quarter over the second", growth(&samples), 1.1, "times");
    report.target("Rejoining after a cold start", rejoined.as_ref().ok().copied(), 60.0, "s");
    let glideins = swarm.layout().glideins();
    let replaced = counts.left + counts.died;
    let subtitle = format!("{} slots on {glideins} simulated glideins, with {replaced} replacements", args.slots);
    report.notes.push(format!("{subtitle}."));
    let points = samples.iter().map(|sample| (sample.seconds / 60.0, sample.memory_mb)).collect();
    let title = "Memory under churn";
    let lines = vec![ChartLine { name: "Eyrie", points }];
    report.charts.push((
        "soak-memory",
        LineChart { title, subtitle, x_axis: "Minutes", unit: "MB", is_logarithmic: false, lines },
    ));
    report.figures = json!({
        "slots": args.slots, "glideins": glideins, "seconds": args.seconds, "round_trip_ms": args.round_trip,
        "lifetime_s": args.lifetime, "update_interval_s": args.update_interval, "job_time_s": args.job_time,
        "join_s": join, "rejoin_s": rejoined.ok(), "queries": queries, "ccb_requests": calls, "swarm": counts,
        "dead_glideins_still_listed": lingering, "samples": samples,
    });
    Ok(report)
}

#[derive(Clone, Copy)]
enum ProbeRequest {
    /// Times a query for a glidein's ads.
    Query,
    /// Times a request through the broker that the glidein connect back.
    CallBack,
}

/// Each request is about a glidein that is picked at random.
fn probe(
    period: Duration,
    observer: &PoolObserver,
    swarm: &Arc<Swarm>,
    listed: &ListedGlideins,
    kind: ProbeRequest,
) -> LatencyProbe {
    let observer = observer.clone();
    let swarm = swarm.clone();
    let listed = listed.clone();
    LatencyProbe::start(period, move || {
        let observer = observer.clone();
        let swarm = swarm.clone();
        let glidein = fastrand::choice(&*listed.lock()).cloned();
        async move {
            let glidein = glidein.filter(|glidein| swarm.has(glidein))?;
            let request = async {
                let (took, address) = observer.machine(&glidein).await?;
                let began = Instant::now();
                match kind {
                    ProbeRequest::Query => Ok(took),
                    ProbeRequest::CallBack => {
                        call_back(&observer.client, &address).await?;
                        Ok(began.elapsed())
                    }
                }
            };
            // It is no fault if the glidein has left meanwhile.
            let outcome = request.await;
            (outcome.is_ok() || swarm.has(&glidein)).then_some(outcome)
        }
    })
}

/// Audits the whole pool forty times, or each second if that is less often.
async fn hold(
    seconds: u64,
    testbed: &Testbed<'_>,
    server: &BenchServer,
    observer: &PoolObserver,
    swarm: &Swarm,
    listed: &ListedGlideins,
) -> anyhow::Result<Vec<SoakSample>> {
    let began = Instant::now();
    let cpu = server.cpu();
    let audits = seconds.min(40) as u32;
    let mut samples = Vec::new();
    for audit in 0..=audits {
        tokio::time::sleep_until((began + Duration::from_secs(seconds) * audit / audits).into()).await;
        server.check()?;
        let time = began.elapsed();
        let memory_mb = server.memory();
        let connected_glideins = swarm.connected_glideins();
        let known: HashSet<_> = listed.lock().iter().map(|glidein| glidein.machine.clone()).collect();
        let is_due = |glidein: &&ConnectedGlidein| {
            known.contains(&glidein.machine) || glidein.since + LISTING_DELAY < began + time
        };
        let listing = observer.list_slots().await?;
        let (shown, missing): (Vec<_>, Vec<_>) =
            connected_glideins.into_iter().partition(|glidein| listing.shows(glidein));
        *listed.lock() = shown;
        samples.push(SoakSample {
            seconds: time.as_secs_f64(),
            memory_mb,
            cpu_s: server.cpu().saturating_sub(cpu).as_secs_f64(),
            slots_listed: listing.slots(),
            glideins_with_lost_ads: missing.iter().filter(is_due).filter(|glidein| swarm.has(glidein)).count(),
        });
        testbed.progress.set_position(time.as_secs());
        testbed.show_step(format!("{} slots in {memory_mb:.0} MB", listing.slots()));
    }
    Ok(samples)
}

/// How many glideins that have gone are still listed: those that invalidated their slots, and those that died.
async fn departed(observer: &PoolObserver, swarm: &Swarm) -> anyhow::Result<(usize, usize)> {
    let began = Instant::now();
    loop {
        let mut listed = observer.list_slots().await?.0;
        for glidein in swarm.connected_glideins().iter() {
            listed.remove(&*glidein.machine);
        }
        let dead = listed.keys().filter(|machine| dies_abruptly(machine)).count();
        if dead == listed.len() || began.elapsed() > LISTING_DELAY {
            return Ok((listed.len() - dead, dead));
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The first quarter is left out, since memory rises until each slot has had an update.
fn growth(samples: &[SoakSample]) -> Option<f64> {
    let quarter = samples.len() / 4;
    let sum = |part: &[SoakSample]| part.iter().map(|sample| sample.memory_mb).sum::<f64>();
    (quarter > 0).then(|| sum(&samples[samples.len() - quarter..]) / sum(&samples[quarter..2 * quarter]))
}
