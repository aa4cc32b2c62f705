//! The stage that turns a job into a command and starts it. `USER_JOB_WRAPPER` is put before the command here.

use std::path::PathBuf;

use eyrie_classad::{path_from_text, text_from_os};
use eyrie_exec::{DiskError, JobProcess, LaunchSpec, ResourceLimits, scratch};
use eyrie_job::{HoldCode, StopReason, attr};
use rustix::io::Errno;
use tokio::sync::broadcast;

use crate::starter::confinement::{confined_launch, kept_working_folder, launch_failure};
use crate::starter::disk_faults::blame_disk_if_faulty;
use crate::starter::environment::cannot_execute;
use crate::starter::job_log::log_start;
use crate::starter::sandbox::JobSandbox;
use crate::starter::shadow_client::PendingReply;

pub(in crate::starter) struct LaunchedProgram {
    pub(super) process: JobProcess,
    /// The faults that the scratch disk has had since just before the program started.
    pub(super) disk_faults: broadcast::Receiver<DiskError>,
    /// The shadow's reply to the news that the program has started.
    pub(super) start_reply: PendingReply,
}

pub(in crate::starter) async fn launch(sandbox: &JobSandbox<'_>) -> Result<LaunchedProgram, StopReason> {
    let disk_faults = sandbox.starter.services.scratch_disk.subscribe();
    let process = match start_process(sandbox).await {
        Ok(process) => process,
        Err(reason) => return Err(blame_disk_if_faulty(sandbox, reason).await),
    };
    log_start(sandbox.job, sandbox.starter.slot_id, process.pid());
    Ok(LaunchedProgram { process, disk_faults, start_reply: sandbox.shadow.begin_execution() })
}

async fn start_process(sandbox: &JobSandbox<'_>) -> Result<JobProcess, StopReason> {
    let starter = sandbox.starter;
    let mut spec = job_command(sandbox)?;
    let wrapper = &starter.program_settings().wrapper;
    if let Some(wrapper) = wrapper {
        let program = std::mem::replace(&mut spec.program, wrapper.clone());
        spec.arguments.insert(0, text_from_os(&program).into());
    }
    if let Some(view) = &mut spec.view {
        view.kept = kept_working_folder(sandbox, view).await?;
    }
    if let Some(reason) = starter.stop_reason() {
        return Err(reason);
    }
    let mut reason = match starter.services.launcher.launch(spec).await {
        Ok(process) => return Ok(process),
        Err(error) => launch_failure(&error),
    };
    // A wrapper that cannot be executed is the worker's fault. But with no errno, or with `E2BIG`, it is the job's own
    // arguments or variables that cannot be passed on.
    let is_jobs_fault = [0, Errno::TOOBIG.raw_os_error().into()].contains(&reason.subcode);
    if wrapper.is_some() && reason.code == HoldCode::FAILED_TO_CREATE_PROCESS && !is_jobs_fault {
        reason.code = HoldCode::STARTER_ERROR;
    }
    Err(reason)
}

/// The job's own command, with its streams and limits.
fn job_command(sandbox: &JobSandbox<'_>) -> Result<LaunchSpec, StopReason> {
    let job = sandbox.job;
    let slot_ad = &sandbox.starter.slot_ad;
    let settings = sandbox.starter.program_settings();
    let mut spec = confined_launch(sandbox)?;
    spec.working_folder = sandbox.working_folder();
    spec.arguments = job.arguments().map_err(cannot_execute)?;
    spec.streams = standard_streams(sandbox);
    spec.keeps_output = job.boolean(attr::ERASE_OUTPUT_AND_ERROR_ON_RESTART) == Some(false)
        || job.boolean(attr::WANT_FT_ON_CHECKPOINT) == Some(true)
        || job.boolean("WantCheckpointSignal") == Some(true);
    spec.niceness = settings.niceness(slot_ad, job);
    let address_space = settings.address_space_bytes(slot_ad, job);
    spec.limits = Some(ResourceLimits { address_space, ..ResourceLimits::of_job(job) });
    spec.exit_file = Some(scratch::exit_file(sandbox.scratch));
    Ok(spec)
}

/// The files for standard input, output and error.
fn standard_streams(sandbox: &JobSandbox<'_>) -> [Option<PathBuf>; 3] {
    let named = |attribute| sandbox.job.string(attribute).filter(|path| !path.is_empty() && path != "/dev/null");
    match &sandbox.transfer {
        Some(transfer) => {
            let [output, error] = transfer.streams().map(|name| name.map(|name| sandbox.scratch.join(name)));
            [named(attr::IN).map(|path| sandbox.transferred_path(&path)), output, error]
        }
        None => [attr::IN, attr::OUT, attr::ERR]
            .map(|attribute| named(attribute).map(|path| sandbox.iwd().join(path_from_text(&path)))),
    }
}
