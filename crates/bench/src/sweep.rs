//! The same pools, of growing size, at Eyrie and at HTCondor.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use eyrie_swarm::{SimulatedSchedd, Swarm};
use eyrie_wire::{Address, Command};
use serde::Serialize;
use serde_json::json;

use super::chart::{ChartLine, LineChart};
use super::figure::figure;
use super::observer::{PoolObserver, swarm_status};
use super::options;
use super::probe::Latencies;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram, find_stock};
use super::testbed::Testbed;

/// A cycle happens only when it is asked for.
const KNOBS: &str = "\
CLASSAD_LIFETIME = 86400
NEGOTIATOR_INTERVAL = 86400
NEGOTIATOR_MIN_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MAX_TIME_PER_SUBMITTER = 3600
NEGOTIATOR_MAX_TIME_PER_SCHEDD = 3600
NEGOTIATOR_MAX_TIME_PER_PIESPIN = 3600
EYRIE_NEGOTIATE_ON_CHANGE = false";
/// By then the pause after the negotiator's first cycle is over.
const FIRST_CYCLE: Duration = Duration::from_millis(2200);
const QUERIES: usize = 15;

#[derive(clap::Args)]
#[group(id = "sweep")]
pub(super) struct SweepScenario {
    /// The numbers of slots
    #[arg(long, value_delimiter = ',', default_value = "1000,3000,10000", value_parser = options::count())]
    sizes: Vec<usize>,
    /// HTCondor's condor_master [default: the one on PATH, if any]
    #[arg(long, value_name = "FILE")]
    stock: Option<PathBuf>,
    /// Measure Eyrie alone
    #[arg(long, conflicts_with = "stock")]
    no_stock: bool,
    /// The sub-collectors of HTCondor's tree; 0 for no tree
    #[arg(long, default_value_t = 8)]
    children: u8,
    /// For one contestant at one size; if that is not enough, it skips the larger ones
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = options::seconds())]
    time_limit: u64,
}

/// One contestant at one size. What it did not get to is `None`.
#[derive(Default, Serialize)]
struct SweepPoint {
    contestant: &'static str,
    slots: usize,
    glideins: usize,
    outcome: SweepOutcome,
    why: Option<String>,
    join_s: Option<f64>,
    join_cpu_s: Option<f64>,
    refresh_cpu_s: Option<f64>,
    empty_memory_mb: Option<f64>,
    memory_mb: Option<f64>,
    query_ms: Option<f64>,
    listing_ms: Option<f64>,
    cycle_s: Option<f64>,
    cycle_cpu_s: Option<f64>,
    matches: Option<usize>,
    failed_joins: usize,
    lost_connections: usize,
    took_s: f64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum SweepOutcome {
    #[default]
    Skipped,
    Finished,
    OutOfTime,
    Wrong,
}

pub(super) async fn run(args: &SweepScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let mut report = BenchReport::new("sweep");
    let master = args.stock.clone().or_else(find_stock).filter(|_| !args.no_stock);
    let stock = master.map(identify).transpose()?;
    let mut contestants = vec![("Eyrie", ManagerProgram::Eyrie)];
    match &stock {
        Some((master, _)) => {
            let alone = ManagerProgram::Stock { master, children: 0 };
            let tree = ManagerProgram::Stock { master, children: args.children.into() };
            contestants.extend(
                [("HTCondor", alone)].into_iter().chain((args.children > 0).then_some(("HTCondor tree", tree))),
            );
        }
        None if args.no_stock => {}
        None => {
            report.notes.push("condor_master is not on PATH; name it with --stock to compare with HTCondor.".into())
        }
    }
    let sizes = std::collections::BTreeSet::from_iter(&args.sizes);
    testbed.progress.set_length((sizes.len() * contestants.len()) as u64);
    let mut points = Vec::<SweepPoint>::new();
    for &slots in sizes {
        for (contestant, program) in &contestants {
            let mut point = SweepPoint { contestant, slots, ..SweepPoint::default() };
            if points
                .iter()
                .all(|earlier| earlier.contestant != *contestant || earlier.outcome == SweepOutcome::Finished)
            {
                attempt(&mut point, program, args.time_limit, testbed).await?;
            }
            points.push(point);
            testbed.progress.inc(1);
        }
    }
    let names = Vec::from_iter(contestants.iter().map(|(name, _)| *name));
    summarize(&mut report, &points, &names, args.time_limit);
    report.figures = json!({
        "stock": stock.as_ref().map(|(_, version)| version),
        "tree_children": args.children,
        "time_limit_s": args.time_limit,
        "round_trip_ms": 0,
        "points": points,
    });
    Ok(report)
}

/// The program's real path, and its version.
fn identify(master: PathBuf) -> anyhow::Result<(PathBuf, String)> {
    let advice =
        || format!("{} does not run as condor_master; name that with --stock, or give --no-stock", master.display());
    let path = master.canonicalize().with_context(advice)?;
    let output = std::process::Command::new(&path).arg("-version").env("CONDOR_CONFIG", "/dev/null").output();
    let said = String::from_utf8_lossy(&output.with_context(advice)?.stdout).into_owned();
    Ok((path, said.lines().find(|line| line.starts_with("$CondorVersion")).with_context(advice)?.into()))
}

async fn attempt(
    point: &mut SweepPoint,
    program: &ManagerProgram<'_>,
    limit: u64,
    testbed: &Testbed<'_>,
) -> anyhow::Result<()> {
    testbed.show_step(format!("{}, {} slots: starting", point.contestant, point.slots));
    let layout = testbed.layout(point.slots, None)?;
    let server = BenchServer::start(testbed, program, KNOBS)?;
    let observer = PoolObserver::new(testbed, &server).await?;
    let negotiator = tokio::time::timeout(Duration::from_secs(120), negotiator(&server, &observer)).await;
    let negotiator = negotiator.with_context(|| format!("the negotiator of {} did not start", point.contestant))??;
    point.glideins = layout.glideins();
    point.empty_memory_mb = Some(server.memory());

    let began = Instant::now();
    let cpu = server.cpu();
    let swarm = testbed.swarm(testbed.plan(layout, &server.collectors))?;
    let run = SweepRun { testbed, server: &server, observer, swarm, negotiator, began, cpu };
    (point.outcome, point.why) = match tokio::time::timeout(Duration::from_secs(limit), run.measure(point)).await {
        Ok(Ok(())) => (SweepOutcome::Finished, None),
        Ok(Err(why)) => (SweepOutcome::Wrong, Some(format!("{why:#}"))),
        Err(_) => (SweepOutcome::OutOfTime, Some(format!("not done in {limit} s{}", swarm_status(&run.swarm)))),
    };
    let counts = run.swarm.counts();
    point.failed_joins = counts.failed_joins;
    point.lost_connections = counts.lost_connections;
    point.took_s = began.elapsed().as_secs_f64();
    Ok(())
}

async fn negotiator(server: &BenchServer, observer: &PoolObserver) -> anyhow::Result<Address> {
    let mut ads = Vec::new();
    let has_started = async || {
        ads = observer.query(Command::QUERY_NEGOTIATOR_ADS, "true", "MyAddress").await.unwrap_or_default();
        !ads.is_empty()
    };
    server.until(has_started).await?;
    server.quiet().await?;
    Ok(Address::parse(&ads[0].string("MyAddress").unwrap_or_default())?)
}

/// One server with its swarm, while a [`SweepPoint`] is measured.
struct SweepRun<'a> {
    testbed: &'a Testbed<'a>,
    server: &'a BenchServer,
    observer: PoolObserver,
    swarm: Swarm,
    negotiator: Address,
    /// When the glideins set out, and the server's CPU time then.
    began: Instant,
    cpu: Duration,
}

impl SweepRun<'_> {
    async fn measure(&self, point: &mut SweepPoint) -> anyhow::Result<()> {
        let Self { server, observer, swarm, .. } = self;
        let label = format!("{}, {} slots", point.contestant, point.slots);
        self.testbed.show_step(format!("{label}: joining"));
        let joined = observer.arrival(server, swarm).await?;
        let join = joined.time - self.began;
        point.join_s = Some(join.as_secs_f64());
        point.join_cpu_s = Some(joined.cpu.saturating_sub(self.cpu).as_secs_f64());

        self.testbed.show_step(format!("{label}: updating"));
        let cpu = server.cpu();
        // All at once would only fill the kernel's buffers.
        swarm.refresh(join / 3);
        server.until(async || swarm.counts().refreshes >= point.glideins).await?;
        point.refresh_cpu_s = Some(observer.arrival(server, swarm).await?.cpu.saturating_sub(cpu).as_secs_f64());
        point.memory_mb = Some(server.memory());

        self.testbed.show_step(format!("{label}: querying"));
        let connected_glideins = swarm.connected_glideins();
        let mut times = Vec::new();
        for glidein in connected_glideins.iter().step_by(connected_glideins.len() / QUERIES + 1) {
            times.push(Ok(observer.machine(glidein).await?.0));
        }
        point.query_ms = Latencies::of(&times).median_ms;
        let began = Instant::now();
        let listed = observer.list_slots().await?.slots();
        ensure!(listed == point.slots, "it lists {listed} slots");
        point.listing_ms = Some(began.elapsed().as_secs_f64() * 1e3);

        self.testbed.show_step(format!("{label}: negotiating"));
        let schedd = SimulatedSchedd::start("swarm", point.glideins.div_ceil(4), &self.testbed.config("SCHEDD")?)?;
        let cycled = self.cycle(&schedd, point).await;
        schedd.stop().await;
        cycled
    }

    async fn cycle(&self, schedd: &SimulatedSchedd, point: &mut SweepPoint) -> anyhow::Result<()> {
        let Self { server, observer, .. } = self;
        tokio::time::sleep_until((self.began + FIRST_CYCLE).into()).await;
        let submitters = schedd.advertise(&server.address).await?;
        let listed = async || observer.query(Command::QUERY_SUBMITTOR_ADS, "true", "Name").await;
        server.until(async || listed().await.is_ok_and(|ads| ads.len() == submitters)).await?;
        server.quiet().await?;

        let began = Instant::now();
        let cpu = server.cpu();
        schedd.reschedule(&self.negotiator).await?;
        // A negotiator that has run out of slots does not reject what is left.
        let is_over = async || {
            let progress = schedd.progress();
            progress
                .last_verdict
                .is_some_and(|last| progress.unanswered == 0 || last.elapsed() > Duration::from_secs(5))
        };
        server.until(is_over).await?;
        server.quiet().await?;
        let progress = schedd.progress();
        let cpu = server.cpu().saturating_sub(cpu);
        let roomy =
            format!("State == \"Unclaimed\" && Cpus > 0 && Memory >= {}", progress.least_memory.unwrap_or(i64::MAX));
        let faults = schedd.faults(&observer.query(Command::QUERY_STARTD_ADS, &roomy, "").await?);
        ensure!(faults.is_empty(), "the cycle had {} faults; the first: {}", faults.len(), faults[0]);
        point.cycle_s = progress.last_verdict.map(|last| (last - began).as_secs_f64());
        point.cycle_cpu_s = Some(cpu.as_secs_f64());
        point.matches = Some(progress.matches);
        Ok(())
    }
}

/// One figure of a [`SweepPoint`], and the chart that shows it.
struct SweepChart {
    file: &'static str,
    title: &'static str,
    subtitle: &'static str,
    unit: &'static str,
    measure: fn(&SweepPoint) -> Option<f64>,
}

const MEASURES: [SweepChart; 5] = [
    SweepChart {
        file: "join",
        title: "Time to join",
        subtitle: "Every glidein authenticates, registers with CCB and sends its slots",
        unit: "s",
        measure: |point| point.join_s,
    },
    SweepChart {
        file: "cpu",
        title: "CPU for a round of updates",
        subtitle: "Every slot is advertised once more",
        unit: "s",
        measure: |point| point.refresh_cpu_s,
    },
    SweepChart {
        file: "memory",
        title: "Memory",
        subtitle: "Proportional set size of all the manager's processes",
        unit: "MB",
        measure: |point| point.memory_mb,
    },
    SweepChart {
        file: "query",
        title: "Query latency",
        subtitle: "Median time to fetch one machine's ads",
        unit: "ms",
        measure: |point| point.query_ms,
    },
    SweepChart {
        file: "cycle",
        title: "Negotiation cycle",
        subtitle: "From the schedd's request to the last match or rejection",
        unit: "s",
        measure: |point| point.cycle_s,
    },
];

fn summarize(report: &mut BenchReport, points: &[SweepPoint], contestants: &[&'static str], limit: u64) {
    report.headings = &[
        "Contestant",
        "Slots",
        "Glideins",
        "Join s",
        "Update CPU s",
        "Memory MB",
        "Query ms",
        "Cycle s",
        "Matches",
        "",
    ];
    for point in points {
        let counts = [point.slots, point.glideins].map(|count| (count > 0).then_some(count as f64));
        let figures = counts.into_iter().chain(MEASURES.map(|chart| (chart.measure)(point)));
        let figures = figures.chain([point.matches.map(|count| count as f64)]).map(figure);
        let remark = match point.outcome {
            SweepOutcome::Finished => String::new(),
            SweepOutcome::Skipped => "skipped".into(),
            SweepOutcome::OutOfTime => format!("not done in {limit} s"),
            SweepOutcome::Wrong => "wrong".into(),
        };
        report.rows.push([point.contestant.into()].into_iter().chain(figures).chain([remark]).collect());
    }
    let of = |name| points.iter().filter(move |point| point.contestant == name);
    let first = |name, outcome| {
        let point = of(name).find(|point| point.outcome == outcome)?;
        Some(format!("at {} slots, {}", point.slots, point.why.as_ref()?))
    };
    for &name in contestants {
        report.answer(format!("{name} gave only right answers"), first(name, SweepOutcome::Wrong));
    }
    report.answer("Eyrie was never out of time", first("Eyrie", SweepOutcome::OutOfTime));
    for SweepChart { file, title, subtitle, unit, measure } in MEASURES {
        let line = |&name| ChartLine {
            name,
            points: of(name).filter_map(|point| Some((point.slots as f64, measure(point)?))).collect(),
        };
        let subtitle = format!("{subtitle}. Simulated pool; lower is better.");
        let lines = contestants.iter().map(line).collect();
        report.charts.push((
            file,
            LineChart { title, subtitle, x_axis: "Slots in the pool", unit, is_logarithmic: true, lines },
        ));
    }
}
