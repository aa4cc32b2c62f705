//! More connected daemons than one process has descriptors for: several collectors forward to one at the top, and
//! each has a swarm in a process of its own.

use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use eyrie_swarm::{GlideinLayout, Swarm, SwarmCounts, SwarmPlan};
use eyrie_wire::Address;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use super::figure::figure;
use super::observer::{PoolObserver, within};
use super::options::{self, BenchOptions};
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram};
use super::testbed::{self, Testbed};

const MAX_PROCESSES: usize = 200;

#[derive(clap::Args)]
pub(super) struct DaemonsScenario {
    #[arg(long, default_value_t = 100_000, value_parser = options::count())]
    daemons: usize,
    /// The collectors that they connect to [default: as few as the descriptor limit allows]
    #[arg(long, value_parser = options::count())]
    processes: Option<usize>,
    /// How long they are held once all have joined
    #[arg(long, default_value_t = 60, value_parser = options::seconds())]
    seconds: u64,
    #[arg(long, value_name = "MS", default_value_t = 100, value_parser = options::milliseconds())]
    round_trip: u64,
    /// For all to join
    #[arg(long, value_name = "SECONDS", default_value_t = 1200, value_parser = options::seconds())]
    time_limit: u64,
}

#[derive(clap::Args)]
pub(super) struct SwarmProcessArgs {
    folder: PathBuf,
    port: u16,
    first: u32,
    daemons: u32,
    round_trip: u16,
}

/// A swarm's process. It prints its counts for each line that it reads, and exits when its input ends.
struct SwarmProcess {
    process: Child,
    all_counts: Lines<BufReader<ChildStdout>>,
}

pub(super) async fn run(args: &DaemonsScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let daemons = args.daemons;
    let fewest = args.daemons.div_ceil(testbed.most_connections());
    let processes = args.processes.unwrap_or(fewest).min(daemons);
    ensure!(
        (fewest..=MAX_PROCESSES).contains(&processes),
        "{daemons} daemons need at least {fewest} processes, and the most is {MAX_PROCESSES}; change --processes or \
         --daemons, or raise `ulimit -Hn`"
    );
    let top = BenchServer::start(testbed, &ManagerProgram::Eyrie, "")?;
    let observer = PoolObserver::new(testbed, &top).await?;
    let knobs = format!("DAEMON_LIST = MASTER, COLLECTOR\nCONDOR_VIEW_HOST = 127.0.0.1:{}", top.address.port());
    let mut collectors = Vec::new();
    for _ in 0..processes {
        let collector = BenchServer::start(testbed, &ManagerProgram::Eyrie, &knobs)?;
        PoolObserver::new(testbed, &collector).await?;
        collectors.push(collector);
    }
    let cpu = || collectors.iter().chain([&top]).map(BenchServer::cpu).sum::<Duration>().as_secs_f64();
    let began = Instant::now();
    let empty_cpu = cpu();
    let mut workers = Vec::new();
    testbed.progress.set_length(daemons as u64);
    testbed.show_step("joining");
    let joined = async {
        // One swarm after another, since together they would keep each other waiting for the CPU.
        for (part, collector) in collectors.iter().enumerate() {
            let first = daemons * part / processes;
            let end = daemons * (part + 1) / processes;
            let mut worker = SwarmProcess::start(testbed, collector, first..end, args.round_trip)?;
            while let connected = first + worker.counts().await?.connected
                && connected < end
            {
                collector.check()?;
                testbed.progress.set_position(connected as u64);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            workers.push(worker);
        }
        top.until(async || observer.list_slots().await.is_ok_and(|listing| listing.slots() >= daemons)).await
    };
    within(args.time_limit, "joining", None, joined).await?;
    let join = began.elapsed().as_secs_f64();
    let joined_cpu = cpu();

    testbed.show_step("holding");
    tokio::time::sleep(Duration::from_secs(args.seconds)).await;
    let cores = (cpu() - joined_cpu) / args.seconds as f64;
    let mut all_counts = Vec::new();
    for worker in &mut workers {
        all_counts.push(worker.counts().await?);
    }
    let connected: usize = all_counts.iter().map(|counts| counts.connected).sum();
    let listed = observer.list_slots().await?.0.len();
    let open = collectors.iter().map(BenchServer::descriptors).sum::<usize>();
    let below = collectors.iter().map(BenchServer::memory).sum::<f64>();
    let above = top.memory();
    for mut worker in workers {
        worker.process.kill().await?;
    }

    let mut report = BenchReport::new("daemons");
    let shortfall = (connected != daemons || open < daemons).then(|| format!("{connected} are, on {open} descriptors"));
    report.answer(format!("All {daemons} are connected"), shortfall);
    report.answer("The top collector lists them all", (listed != daemons).then(|| format!("it lists {listed}")));
    let dropped: usize = all_counts.iter().map(|counts| counts.lost_connections).sum();
    report.answer("No connection was lost", (dropped > 0).then(|| format!("{dropped} were")));
    report.headings = &["Daemons", "Join s", "Join CPU s", "Cores while held", "Collectors MB", "Top MB"];
    report.rows.push([daemons as f64, join, joined_cpu - empty_cpu, cores, below, above].map(Some).map(figure).into());
    report.notes.push(format!(
        "A process may have {} descriptors, so {processes} Eyrie processes held the connections, and forwarded to one \
         more. Each had a swarm process, whose startds have a session, a connection and one slot each, and no CCB.",
        testbed.descriptors
    ));
    report.figures = json!({
        "daemons": daemons, "collector_processes": processes, "round_trip_ms": args.round_trip, "seconds": args.seconds,
        "join_s": join, "join_cpu_s": joined_cpu - empty_cpu, "cores_while_held": cores, "open_descriptors": open,
        "collectors_memory_mb": below, "top_memory_mb": above, "swarms": all_counts,
    });
    Ok(report)
}

impl SwarmProcess {
    fn start(
        testbed: &Testbed,
        collector: &BenchServer,
        daemons: Range<usize>,
        round_trip: u64,
    ) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let options = testbed.options;
        command.args(["bench", "worker"]).arg(testbed.folder.path()).arg(collector.address.port().to_string());
        command.args([daemons.start.to_string(), daemons.len().to_string(), round_trip.to_string()]);
        command.args(["--method", &options.method, "--seed", &options.seed.to_string()]);
        if let Some(ads) = &options.ads {
            command.arg("--ads").arg(ads);
        }
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).kill_on_drop(true).spawn()?;
        Ok(Self { all_counts: BufReader::new(process.stdout.take().context("no pipe")?).lines(), process })
    }

    async fn counts(&mut self) -> anyhow::Result<SwarmCounts> {
        const GONE: &str = "a swarm process exited; it may have run out of memory";
        self.process.stdin.as_mut().context(GONE)?.write_all(b"\n").await.ok().context(GONE)?;
        Ok(serde_json::from_str(&self.all_counts.next_line().await?.context(GONE)?)?)
    }
}

pub(super) async fn work(
    args: SwarmProcessArgs,
    options: &BenchOptions,
    runtime: &tokio::runtime::Handle,
) -> anyhow::Result<()> {
    let layout = GlideinLayout::new(args.daemons as usize, args.daemons as usize, options.seed);
    let plan = SwarmPlan {
        first: args.first.into(),
        ccb: false,
        round_trip: Duration::from_millis(args.round_trip.into()),
        update_interval: Some(Duration::from_secs(300)),
        ..SwarmPlan::quiet(testbed::catalog(options)?, layout, vec![Address::new("127.0.0.1", args.port)])
    };
    let security = eyrie_security::SecuritySettings::read(&testbed::config(&args.folder, options, "STARTD")?)?;
    let answering = runtime.spawn_blocking(move || {
        let swarm = Swarm::start(plan, security)?;
        for request in io::stdin().lines() {
            request?;
            writeln!(io::stdout(), "{}", json!(swarm.counts()))?;
        }
        Ok(())
    });
    answering.await?
}
