//! One schedd with a long queue, of which many jobs run at once on simulated workers.

pub(super) mod access_point;
pub(super) mod owner;

use std::time::{Duration, Instant};

use access_point::BenchSchedd;
use anyhow::{bail, ensure};
use eyrie_job::JobId;
use eyrie_swarm::{SimulatedWorkers, WorkerCounts, WorkersPlan};
use nix::unistd::Pid;
use owner::JobOwner;
use serde::Serialize;
use serde_json::json;

use super::figure::figure;
use super::meter;
use super::observer::within;
use super::options;
use super::report::BenchReport;
use super::testbed::Testbed;

/// See [`WorkersPlan::at_once`].
pub(super) const JOBS_AT_ONCE: usize = 512;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub(super) struct JobsScenario {
    /// The jobs to submit
    #[arg(long, default_value_t = 1_000_000, value_parser = options::count())]
    queued: usize,
    /// How many of those run at once
    #[arg(long, default_value_t = 100_000, value_parser = options::count())]
    running: usize,
    /// How many of those then finish [default: a tenth]
    #[arg(long, value_parser = options::count())]
    finished: Option<usize>,
    /// Reach the workers in memory, even if there are descriptors enough
    #[arg(long)]
    in_memory: bool,
    /// For each of submitting, starting and finishing
    #[arg(long, value_name = "SECONDS", default_value_t = 1200, value_parser = options::seconds())]
    time_limit: u64,
}

#[derive(Serialize)]
struct JobsPhase {
    jobs: usize,
    wall_s: f64,
    jobs_per_s: f64,
    /// For each job.
    schedd_cpu_us: f64,
    /// The same, for the workers, the negotiator and the submitter.
    other_cpu_us: f64,
    memory_mb: f64,
}

pub(super) async fn run(args: &JobsScenario, testbed: &Testbed<'_>) -> anyhow::Result<BenchReport> {
    let JobsScenario { queued, running, time_limit, .. } = *args;
    let finished = args.finished.unwrap_or(running.div_ceil(10));
    ensure!(running <= queued, "{running} jobs cannot run when {queued} are queued; give a smaller --running");
    ensure!(finished <= running, "{finished} jobs cannot finish when {running} run; give a smaller --finished");
    ensure!(testbed.options.ads.is_none(), "a real pool's slots may refuse these jobs; leave out --ads");
    testbed.progress.set_length((queued + running + finished) as u64);

    // Both ends of every connection are in this process.
    let at_once = JOBS_AT_ONCE.min(testbed.descriptors / 16);
    let in_memory = args.in_memory || 2 * (running + at_once) > testbed.most_connections();
    let owner = JobOwner::new(testbed)?;
    let schedd = BenchSchedd::start(testbed, queued, running, None)?;
    let workers = {
        let _in_runtime = testbed.runtime.enter();
        SimulatedWorkers::start(
            WorkersPlan { catalog: testbed.catalog.clone(), cores: running, cores_each: 8, at_once },
            testbed.security("STARTD")?,
        )?
    };
    if in_memory {
        schedd.reach_in_memory(workers.clone());
    }
    let mut report = BenchReport::new("jobs");
    let address = &schedd.address();

    testbed.show_step("submitting");
    let submit = within(time_limit, "submitting", None, owner.submit(address, queued, &testbed.progress));
    let (acknowledged, submitting) = measure(queued, submit).await?;
    let listed = owner.queue(address, "true").await?;
    report.answer("Every job that was acknowledged is in the queue", difference(&acknowledged, &listed));
    drop(listed);

    testbed.show_step("starting");
    workers.offer(address.clone(), owner.user(), testbed.security("NEGOTIATOR")?);
    let start = follow(testbed, &workers, running, |counts| counts.executed);
    let ((), starting) = measure(running, within(time_limit, "starting", None, start)).await?;
    let started = sorted(workers.started());
    let listed = owner.queue(address, "JobStatus == 2 && NumJobStarts == 1").await?;
    report.answer("The jobs that it lists as running are those on the workers", difference(&started, &listed));

    testbed.show_step("finishing");
    workers.finish(finished);
    let finish = async {
        follow(testbed, &workers, finished, |counts| counts.exited.min(counts.released)).await?;
        while owner.queue_length(address).await? > queued - finished {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    };
    let ((), finishing) = measure(finished, within(time_limit, "finishing", None, finish)).await?;

    testbed.show_step("checking");
    let recorded = owner.history(address, "JobStatus == 4 && ExitCode == 0").await?;
    let and_recorded = |listed: Vec<JobId>| sorted([listed, recorded.clone()].concat());
    let fault = miscount(finished, recorded.len())
        .or(difference(&started, &and_recorded(owner.queue(address, "JobStatus == 2").await?)))
        .or(difference(&acknowledged, &and_recorded(owner.queue(address, "true").await?)));
    report.answer("The jobs that finished, and no others, went from the queue to the history", fault);
    let mut distinct = sorted(workers.started());
    let counts = workers.counts();
    let starts = distinct.len();
    distinct.dedup();
    let fault = miscount(running, starts).or(miscount(running, distinct.len())).or(counts.fault);
    report.answer("Each job on the workers was started exactly once", fault);
    let fault = miscount(running * owner::INPUT_BYTES, counts.input_bytes as usize)
        .or(miscount(finished, recorded.iter().filter(|job| owner.has_output(**job)).count()));
    report.answer("Every input and output arrived", fault);
    let mut events = owner.events()?.into_iter().zip([&acknowledged, &started, &recorded]);
    let fault = events.find_map(|(logged, expected)| difference(expected, &logged));
    report.answer("The event logs have each submission, start and end once", fault);

    let peak = meter::peak_memory(Pid::this());
    report.target("Peak memory, with the workers'", peak, 3000.0, "MB");
    report.target_at_least("Starts", starting.jobs_per_s, 1000.0, "a second");
    report.headings = &["Phase", "Jobs", "Time s", "Jobs a second", "Schedd CPU µs a job", "Other CPU µs", "Memory MB"];
    report.rows = vec![submitting.row("Submit"), starting.row("Start"), finishing.row("Finish")];
    describe(&mut report, in_memory, testbed.descriptors);
    report.figures = json!({
        "submit": submitting, "start": starting, "finish": finishing, "peak_memory_mb": peak,
        "network": if in_memory { "memory" } else { "loopback" }, "descriptors": testbed.descriptors,
    });
    Ok(report)
}

fn describe(report: &mut BenchReport, in_memory: bool, descriptors: usize) {
    let network = match in_memory {
        true => {
            "The schedd reached the workers over an in-memory network; submits, matches and transfers used loopback."
        }
        false => "Every connection was a socket on loopback.",
    };
    let limit = format!("A process may have {descriptors} descriptors, and on loopback a running job takes two.");
    let memory = "Memory is that of one process, with the schedd, the simulated workers and the submitter in it.";
    report.notes = vec![network.into(), limit, memory.into()];
    report.simulated = Some(json!({
        "workers": "tasks in the schedd's process, with real sessions and transfers; they run no program",
        "negotiator": "it speaks the protocol, and evaluates nothing",
        "ads": "the slots' are generated",
        "network": network,
    }));
}

async fn measure<T>(jobs: usize, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<(T, JobsPhase)> {
    let began = Instant::now();
    let schedd_before = BenchSchedd::cpu();
    let all_before = meter::cpu(Pid::this());
    let outcome = work.await?;
    let wall_s = began.elapsed().as_secs_f64();
    let micros_a_job = |cpu: Duration| cpu.as_secs_f64() * 1e6 / jobs as f64;
    let schedd_cpu_us = micros_a_job(BenchSchedd::cpu().saturating_sub(schedd_before));
    let all = micros_a_job(meter::cpu(Pid::this()).saturating_sub(all_before));
    let jobs_per_s = jobs as f64 / wall_s;
    let other_cpu_us = (all - schedd_cpu_us).max(0.0);
    Ok((
        outcome,
        JobsPhase { jobs, wall_s, jobs_per_s, schedd_cpu_us, other_cpu_us, memory_mb: meter::memory(Pid::this()) },
    ))
}

/// Waits until the workers' `count` reaches `goal`.
pub(super) async fn follow(
    testbed: &Testbed<'_>,
    workers: &SimulatedWorkers,
    goal: usize,
    count: fn(&WorkerCounts) -> usize,
) -> anyhow::Result<()> {
    let before = testbed.progress.position();
    loop {
        let counts = workers.counts();
        testbed.progress.set_position(before + count(&counts) as u64);
        match &counts.fault {
            Some(fault) => bail!("a simulated worker failed, after {} of {goal} jobs: {fault}", count(&counts)),
            None if count(&counts) >= goal => return Ok(()),
            None => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

impl JobsPhase {
    fn row(&self, name: &str) -> Vec<String> {
        let figures =
            [self.jobs as f64, self.wall_s, self.jobs_per_s, self.schedd_cpu_us, self.other_cpu_us, self.memory_mb];
        [name.into()].into_iter().chain(figures.map(Some).map(figure)).collect()
    }
}

pub(super) fn sorted(mut jobs: Vec<JobId>) -> Vec<JobId> {
    jobs.sort_unstable();
    jobs
}

pub(super) fn miscount(expected: usize, found: usize) -> Option<String> {
    (expected != found).then(|| format!("{found} in place of {expected}"))
}

/// Tells how two sorted lists differ, if they do.
pub(super) fn difference(expected: &[JobId], found: &[JobId]) -> Option<String> {
    let odd = || expected.iter().zip(found).find(|(expected, found)| expected != found);
    miscount(expected.len(), found.len()).or_else(|| odd().map(|(due, found)| format!("job {found} in place of {due}")))
}
