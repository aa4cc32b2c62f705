//! A distant pool that churns for a long time, and then meets a manager that has forgotten it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use eyrie_swarm::{ConnectedGlidein, Swarm, SwarmPlan, call_back, dies_abruptly};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;

use super::chart::{Chart, Line};
use super::observer::{Observer, within};
use super::options;
use super::probe::Probe;
use super::report::Report;
use super::server::{Program, Server};
use super::stage::Stage;

const QUERY_PERIOD: Duration = Duration::from_millis(100);
const CALL_PERIOD: Duration = Duration::from_millis(100);
/// How long after it has sent its slots a glidein may still be unlisted.
const GRACE: Duration = Duration::from_secs(30);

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
struct Sample {
    seconds: f64,
    memory_mb: f64,
    cpu_s: f64,
    slots_listed: usize,
    glideins_with_lost_ads: usize,
}

/// The glideins that the last audit found listed in full.
type Listed = Arc<Mutex<Vec<ConnectedGlidein>>>;

pub(super) async fn run(args: &SoakScenario, stage: &Stage<'_>) -> anyhow::Result<Report> {
    let layout = stage.layout(args.slots, args.glideins)?;
    let limit = args.time_limit;
    let knobs = format!("CLASSAD_LIFETIME = {}", (3 * args.update_interval).max(900));
    let mut server = Server::start(stage, &Program::Eyrie, &knobs)?;
    let observer = Observer::new(stage, &server).await?;
    stage.progress.set_length(args.seconds);
    stage.say("joining");
    let began = Instant::now();
    let time = |seconds| Some(Duration::from_secs(seconds));
    let swarm = Arc::new(stage.swarm(SwarmPlan {
        round_trip: Duration::from_millis(args.round_trip),
        update_interval: time(args.update_interval),
        job_time: time(args.job_time),
        lifetime: time(args.lifetime),
        ..stage.plan(layout, &server.collectors)
    })?);
    within(limit, "joining", Some(&swarm), observer.complete(&server, &swarm)).await?;
    let join = began.elapsed().as_secs_f64();
    let listed = Listed::new(swarm.roster().into());

    swarm.set_churning(true);
    let queries = probe(QUERY_PERIOD, &observer, &swarm, &listed, ProbeRequest::Query);
    let calls = probe(CALL_PERIOD, &observer, &swarm, &listed, ProbeRequest::CallBack);
    let samples = hold(args.seconds, stage, &server, &observer, &swarm, &listed).await?;
    let queries = queries.finish().await;
    let calls = calls.finish().await;
    swarm.set_churning(false);
    within(limit, "the last audit", Some(&swarm), observer.complete(&server, &swarm)).await?;
    let tally = swarm.tally();
    let (ghosts, lingering) = departed(&observer, &swarm).await?;

    stage.say("starting cold");
    server.kill();
    server.forget()?;
    let began = Instant::now();
    server.start_again()?;
    let rejoined = async {
        server.until(async || swarm.tally().joins >= tally.joins + swarm.layout().glideins()).await?;
        observer.complete(&server, &swarm).await
    };
    let rejoined = within(limit, "rejoining", Some(&swarm), rejoined).await.map(|()| began.elapsed().as_secs_f64());

    let mut report = Report::new("soak");
    let lost = samples.iter().map(|sample| sample.glideins_with_lost_ads).max().filter(|lost| *lost > 0);
    let trouble = tally.failed_joins + tally.lost_connections;
    report.answer("No ad was lost", lost.map(|lost| format!("{lost} glideins lacked slots in one audit")));
    report.answer("Invalidated slots are gone", (ghosts > 0).then(|| format!("{ghosts} glideins are still listed")));
    report.answer(
        "No connection failed",
        tally.last_error.as_ref().map(|last| format!("{trouble} did; the last: {last}")),
    );
    report.answer(format!("All {} CCB requests succeeded", calls.answered + calls.failed), calls.fault());
    report.answer(format!("All {} queries were right", queries.answered + queries.failed), queries.fault());
    report.answer("Every glidein rejoined", rejoined.as_ref().err().map(|why| format!("{why:#}")));
    report.target("One machine's ads, 99th percentile", queries.p99_ms, 20.0, "ms");
    report.target("Memory in the last quarter over the second", growth(&samples), 1.1, "times");
    report.target("Rejoining after a cold start", rejoined.as_ref().ok().copied(), 60.0, "s");
    let glideins = swarm.layout().glideins();
    let replaced = tally.left + tally.died;
    let subtitle = format!("{} slots on {glideins} simulated glideins, with {replaced} replacements", args.slots);
    report.notes.push(format!("{subtitle}."));
    let points = samples.iter().map(|sample| (sample.seconds / 60.0, sample.memory_mb)).collect();
    let title = "Memory under churn";
    let lines = vec![Line { name: "Eyrie", points }];
    report
        .charts
        .push(("soak-memory", Chart { title, subtitle, across: "Minutes", unit: "MB", is_logarithmic: false, lines }));
    report.figures = json!({
        "slots": args.slots, "glideins": glideins, "seconds": args.seconds, "round_trip_ms": args.round_trip,
        "lifetime_s": args.lifetime, "update_interval_s": args.update_interval, "job_time_s": args.job_time,
        "join_s": join, "rejoin_s": rejoined.ok(), "queries": queries, "ccb_requests": calls, "swarm": tally,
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
fn probe(period: Duration, observer: &Observer, swarm: &Arc<Swarm>, listed: &Listed, kind: ProbeRequest) -> Probe {
    let observer = observer.clone();
    let swarm = swarm.clone();
    let listed = listed.clone();
    Probe::start(period, move || {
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
    stage: &Stage<'_>,
    server: &Server,
    observer: &Observer,
    swarm: &Swarm,
    listed: &Listed,
) -> anyhow::Result<Vec<Sample>> {
    let began = Instant::now();
    let cpu = server.cpu();
    let audits = seconds.min(40) as u32;
    let mut samples = Vec::new();
    for audit in 0..=audits {
        tokio::time::sleep_until((began + Duration::from_secs(seconds) * audit / audits).into()).await;
        server.check()?;
        let time = began.elapsed();
        let memory_mb = server.memory();
        let roster = swarm.roster();
        let known: HashSet<_> = listed.lock().iter().map(|glidein| glidein.machine.clone()).collect();
        let is_due =
            |glidein: &&ConnectedGlidein| known.contains(&glidein.machine) || glidein.since + GRACE < began + time;
        let survey = observer.survey().await?;
        let (shown, missing): (Vec<_>, Vec<_>) = roster.into_iter().partition(|glidein| survey.shows(glidein));
        *listed.lock() = shown;
        samples.push(Sample {
            seconds: time.as_secs_f64(),
            memory_mb,
            cpu_s: server.cpu().saturating_sub(cpu).as_secs_f64(),
            slots_listed: survey.slots(),
            glideins_with_lost_ads: missing.iter().filter(is_due).filter(|glidein| swarm.has(glidein)).count(),
        });
        stage.progress.set_position(time.as_secs());
        stage.say(format!("{} slots in {memory_mb:.0} MB", survey.slots()));
    }
    Ok(samples)
}

/// How many glideins that have gone are still listed: those that invalidated their slots, and those that died.
async fn departed(observer: &Observer, swarm: &Swarm) -> anyhow::Result<(usize, usize)> {
    let began = Instant::now();
    loop {
        let mut listed = observer.survey().await?.0;
        for glidein in swarm.roster().iter() {
            listed.remove(&*glidein.machine);
        }
        let dead = listed.keys().filter(|machine| dies_abruptly(machine)).count();
        if dead == listed.len() || began.elapsed() > GRACE {
            return Ok((listed.len() - dead, dead));
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// The first quarter is left out, since memory rises until each slot has had an update.
fn growth(samples: &[Sample]) -> Option<f64> {
    let quarter = samples.len() / 4;
    let sum = |part: &[Sample]| part.iter().map(|sample| sample.memory_mb).sum::<f64>();
    (quarter > 0).then(|| sum(&samples[samples.len() - quarter..]) / sum(&samples[quarter..2 * quarter]))
}
