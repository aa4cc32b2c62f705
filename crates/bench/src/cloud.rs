//! A rented pool, from its first host until every slot runs a job: a real collector, negotiator and schedd.

use std::time::Instant;

use anyhow::ensure;
use eyrie_swarm::{SimulatedWorkers, WorkersPlan};
use eyrie_wire::Command;
use nix::unistd::Pid;
use serde_json::json;

use super::figure::figure;
use super::jobs::access_point::BenchSchedd;
use super::jobs::owner::JobOwner;
use super::jobs::{JOBS_AT_ONCE, difference, follow, miscount, sorted};
use super::meter;
use super::observer::{PoolObserver, SlotListing, within};
use super::options;
use super::report::BenchReport;
use super::server::{BenchServer, ManagerProgram};
use super::testbed::Testbed;

#[derive(clap::Args)]
pub(super) struct CloudScenario {
    #[arg(long, default_value_t = 10_000, value_parser = options::count())]
    hosts: usize,
    /// On each host
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u8).range(1..))]
    slots: u8,
    /// For each of submitting, starting and listing
    #[arg(long, value_name = "SECONDS", default_value_t = 1200, value_parser = options::seconds())]
    time_limit: u64,
}

pub(super) async fn run(args: &CloudScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let hosts = args.hosts;
    let cores_each = usize::from(args.slots);
    let limit = args.time_limit;
    let jobs = hosts * cores_each;
    let at_once = JOBS_AT_ONCE.min(testbed.descriptors / 16);
    ensure!(testbed.options.ads.is_none(), "a real pool's slots may refuse these jobs; leave out --ads");
    let most = testbed.most_connections() - 2 * at_once;
    ensure!(
        hosts <= most,
        "{hosts} hosts need more than {} descriptors; ask for at most {most}, or raise `ulimit -Hn`",
        testbed.descriptors
    );
    testbed.progress.set_length(2 * jobs as u64);
    let manager = BenchServer::start(testbed, &ManagerProgram::Eyrie, "CLASSAD_LIFETIME = 86400")?;
    let observer = PoolObserver::new(testbed, &manager).await?;
    let owner = JobOwner::new(testbed)?;
    let schedd = BenchSchedd::start(testbed, jobs, jobs, Some(&manager.address))?;
    let workers = {
        let _in_runtime = testbed.runtime.enter();
        SimulatedWorkers::start(
            WorkersPlan { catalog: testbed.catalog.clone(), cores: jobs, cores_each, at_once },
            testbed.security("STARTD")?,
        )?
    };
    schedd.reach_in_memory(workers.clone());

    testbed.show_step("submitting");
    let address = schedd.address();
    let began = Instant::now();
    let submitted = within(limit, "submitting", None, owner.submit(&address, jobs, &testbed.progress)).await?;
    let submit_s = began.elapsed().as_secs_f64();
    let began = Instant::now();
    testbed.show_step("starting");
    workers.advertise(&manager.address);
    within(limit, "starting", None, follow(testbed, &workers, jobs, |counts| counts.executed)).await?;
    let start_s = began.elapsed().as_secs_f64();
    let manager_cpu_s = manager.cpu().as_secs_f64();
    let schedd_cpu_s = BenchSchedd::cpu().as_secs_f64();

    testbed.show_step("checking");
    let is_whole = |listing: &SlotListing| listing.slots() >= jobs + hosts;
    within(limit, "getting every slot listed", None, observer.at_rest(&manager, is_whole)).await?;
    let mut report = BenchReport::new("cloud");
    let started = sorted(workers.started());
    report.answer("Each job was started exactly once", difference(&submitted, &started).or(workers.counts().fault));
    let running = owner.queue(&address, "JobStatus == 2 && NumJobStarts == 1").await?;
    report.answer("The schedd lists them all as running", difference(&submitted, &running));
    let claimed = observer.query(Command::QUERY_STARTD_ADS, "State == \"Claimed\"", "Name").await?;
    report.answer("The collector lists a claimed slot for each", miscount(jobs, claimed.len()));

    let manager_peak_mb = manager.peak_memory();
    let schedd_peak_mb = meter::peak_memory(Pid::this());
    report.headings =
        &["Hosts", "Jobs", "Submit s", "Until all run s", "Manager's peak MB", "Schedd's and hosts' peak MB"];
    let row =
        [Some(hosts as f64), Some(jobs as f64), Some(submit_s), Some(start_s), Some(manager_peak_mb), schedd_peak_mb];
    report.rows = vec![row.map(figure).into()];
    let network = "The schedd reached the hosts over an in-memory network; ads, matches and transfers used loopback.";
    report.notes = vec![network.into()];
    report.simulated = Some(json!({
        "hosts": "tasks in the schedd's process, with real sessions and transfers; they run no program, and no EC2 starts them",
        "ads": "the slots' are generated",
        "network": network,
    }));
    report.figures = json!({
        "hosts": hosts, "jobs": jobs, "submit_s": submit_s, "start_s": start_s, "manager_cpu_s": manager_cpu_s,
        "schedd_cpu_s": schedd_cpu_s, "manager_peak_mb": manager_peak_mb, "schedd_peak_mb": schedd_peak_mb,
    });
    Ok(report)
}
