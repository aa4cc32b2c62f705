//! The starter: one job's run, from its shadow's first word to its last. HTCondor spends a process on this; here it is a task.
//!
//! A run goes through these stages, each of which is a file in `starter/stages`:
//!
//! | Stage | What it does |
//! |---|---|
//! | `check_job` | Refuses a job that this worker is sure to fail |
//! | `choose_user` | Decides whom the job runs as |
//! | `create_sandbox` | Makes the scratch folder and the cgroup |
//! | `transfer_input` | Fetches the input files, and writes `.job.ad` and `.machine.ad` |
//! | `launch` | Turns the job into a command, and starts that |
//! | `monitor` | Passes on the slot's orders and enforces its limits until the program has ended |
//! | `transfer_output` | Sends the output files |
//! | `remove_sandbox` | Removes the scratch folder and the cgroup |
//! | `report_end` | Logs how the run ended, and tells the shadow |
//!
//! A stage that fails gives a [`StopReason`], and the run goes straight to its last two stages. Each stage takes only the
//! sandbox and what the stage before it returned. So a step that prepares a job, as a hook does, fits between two of them;
//! a container runtime changes only the command that `launch` builds; and a restart from a checkpoint is one more call of
//! [`execute`] in the same sandbox.

mod ad_files;
mod confinement;
mod context;
mod disk_faults;
mod environment;
mod job_log;
mod limits;
mod outside_outputs;
mod sandbox;
mod shadow_client;
mod shadow_connection;
mod signals;
mod stages;
mod url_transfer;
mod usage_meter;
mod usage_report;

use std::process::ExitStatus;

pub(crate) use context::{Starter, StarterServices};
use eyrie_classad::Ad;
use eyrie_job::StopReason;
use eyrie_wire::Stream;
use sandbox::JobSandbox;
use shadow_client::ShadowClient;
use shadow_connection::{ConnectionEnd, ShadowConnection};
use stages::{
    ExecutionEnd, check_job, choose_user, create_sandbox, launch, monitor, remove_sandbox, report_end, transfer_input,
    transfer_output,
};
use tokio::sync::mpsc;
use tracing::info;
pub(crate) use usage_report::initial_usage;

use crate::activation::ShadowReconnect;
use crate::eviction::{Eviction, ShutdownMode};

/// Runs the job that the shadow on `stream` has, and then gives the claim back to its slot.
///
/// Here and below, large futures are boxed so that a running job holds the memory of its present stage alone.
pub(crate) async fn run(starter: Starter, stream: Stream, reconnects: mpsc::Receiver<ShadowReconnect>) {
    let mut eviction = None;
    match Box::pin(ShadowConnection::open(&starter, stream, reconnects)).await {
        Ok((connection, shadow, job)) => {
            let (end, ()) = tokio::join!(connection.serve(&starter), run_job(&starter, shadow, &job));
            if end == ConnectionEnd::LeaseExpired {
                eviction = Some(Eviction { mode: ShutdownMode::Fast, reason: context::lease_expired() });
            }
        }
        Err(why) => info!("the job for {} never came: {why}", starter.slot_id),
    }
    starter.services.machine.update(|machine| machine.end_activation(&starter.claim_id, eviction));
}

/// The connection to the shadow ends when this drops `shadow`.
async fn run_job(starter: &Starter, shadow: ShadowClient, job: &Ad) {
    let outcome = match Box::pin(prepare(starter, &shadow, job)).await {
        Ok(sandbox) => {
            let outcome = run_in_sandbox(&sandbox).await;
            remove_sandbox(sandbox).await;
            outcome
        }
        Err(reason) => Err(reason),
    };
    report_end(starter, &shadow, job, outcome).await;
}

async fn prepare<'a>(
    starter: &'a Starter,
    shadow: &'a ShadowClient,
    job: &'a Ad,
) -> Result<JobSandbox<'a>, StopReason> {
    check_job(starter, job)?;
    let user = choose_user(starter, job).await?;
    create_sandbox(starter, shadow, job, user).await
}

/// Returns the program's status if it ended by itself and its outputs have arrived.
async fn run_in_sandbox(sandbox: &JobSandbox<'_>) -> Result<ExitStatus, StopReason> {
    let inputs = Box::pin(transfer_input(sandbox)).await?;
    let end = execute(sandbox).await?;
    Box::pin(transfer_output(sandbox, &inputs, end)).await
}

/// Runs the job's program once.
async fn execute(sandbox: &JobSandbox<'_>) -> Result<ExecutionEnd, StopReason> {
    let program = Box::pin(launch(sandbox)).await?;
    Box::pin(monitor(sandbox, program)).await
}
