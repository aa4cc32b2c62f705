//! `eyrie bench`: managers of its own on loopback, under the load of a simulated pool.
//!
//! Each scenario is a module with its arguments and a `run`. It starts from a `testbed`, starts a `server`, loads that
//! with `eyrie_swarm`, checks it through an `observer`, measures it with the `meter`, and fills in a `report`.

mod ads;
mod chart;
mod cloud;
mod daemons;
mod figure;
mod forward;
mod jobs;
mod join;
mod meter;
mod observer;
mod options;
mod probe;
mod report;
mod restart;
mod server;
mod soak;
mod start;
mod sweep;
mod testbed;

use std::process::ExitCode;

use anyhow::{Context, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use options::BenchOptions;
use report::BenchReport;
use testbed::Testbed;
use tokio::signal::unix::{SignalKind, signal};

/// With no scenario it runs a sweep of pool sizes. It starts its own servers on loopback, in a temporary folder.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct BenchArgs {
    #[command(subcommand)]
    scenario: Option<BenchScenario>,
    #[command(flatten)]
    sweep: sweep::SweepScenario,
    #[command(flatten)]
    options: BenchOptions,
}

#[derive(clap::Subcommand)]
enum BenchScenario {
    /// Hold a churning pool for a long time, then start its manager cold
    Soak(soak::SoakScenario),
    /// Join many daemons at once, from several distances
    Join(join::JoinScenario),
    /// Time the pool's return after kill -9 and after SIGTERM
    Restart(restart::RestartScenario),
    /// Connect more daemons than one process has descriptors for
    Daemons(daemons::DaemonsScenario),
    /// Store a great many slot ads
    Ads(ads::AdsScenario),
    /// Fill a schedd's queue, and run many of its jobs at once on simulated workers
    Jobs(jobs::JobsScenario),
    /// Time real jobs from `eyrie submit` to their start, in an idle `eyrie up`
    Start(start::StartScenario),
    /// Fill a rented pool with jobs, through a real collector, negotiator and schedd
    Cloud(cloud::CloudScenario),
    /// Count the bytes that a collector forwards to its parent
    Forward(forward::ForwardScenario),
    /// One of the swarm's processes in `daemons`
    #[command(hide = true)]
    Worker(daemons::SwarmProcessArgs),
}

pub fn run(BenchArgs { scenario, sweep, options }: BenchArgs) -> anyhow::Result<ExitCode> {
    let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors)?;
    // The swarm has threads of its own, so that its work does not count as a query's latency.
    let swarm = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let report = runtime.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        // Servers and their folder go when the scenario is dropped.
        tokio::select! {
            biased;
            _ = interrupt.recv() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
            _ = hangup.recv() => bail!("hung up"),
            report = run_scenario(scenario, &sweep, &options, swarm.handle(), descriptors as usize) => report,
        }
    });
    runtime.shutdown_background();
    swarm.shutdown_background();
    match report? {
        Some(report) => report.publish(&options),
        None => Ok(ExitCode::SUCCESS),
    }
}

/// A helper process of the `daemons` scenario has no report.
async fn run_scenario(
    scenario: Option<BenchScenario>,
    sweep: &sweep::SweepScenario,
    options: &BenchOptions,
    swarm: &tokio::runtime::Handle,
    descriptors: usize,
) -> anyhow::Result<Option<BenchReport>> {
    let testbed = || {
        let testbed = Testbed::new(options, swarm.clone(), descriptors)?;
        let out = &options.out;
        let writable = std::fs::create_dir_all(out).and_then(|()| tempfile::tempfile_in(out));
        writable.with_context(|| format!("cannot write in {}; give another --out", out.display()))?;
        anyhow::Ok(testbed)
    };
    let report = match scenario {
        None => sweep::run(sweep, &testbed()?).await,
        Some(BenchScenario::Soak(args)) => soak::run(&args, &testbed()?).await,
        Some(BenchScenario::Join(args)) => join::run(&args, &testbed()?).await,
        Some(BenchScenario::Restart(args)) => restart::run(&args, &testbed()?).await,
        Some(BenchScenario::Daemons(args)) => daemons::run(&args, &testbed()?).await,
        Some(BenchScenario::Ads(args)) => ads::run(&args, &testbed()?).await,
        Some(BenchScenario::Jobs(args)) => jobs::run(&args, &testbed()?).await,
        Some(BenchScenario::Start(args)) => start::run(&args, &testbed()?).await,
        Some(BenchScenario::Cloud(args)) => cloud::run(&args, &testbed()?).await,
        Some(BenchScenario::Forward(args)) => forward::run(&args, &testbed()?).await,
        Some(BenchScenario::Worker(args)) => {
            daemons::work(args, options, swarm).await?;
            return Ok(None);
        }
    };
    report.map(Some)
}
