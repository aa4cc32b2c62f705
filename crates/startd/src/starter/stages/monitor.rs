//! The stage in which the program runs: it gets its slot's orders, is measured, and is killed if it goes over a limit.

use std::convert::Infallible;
use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::process::ExitStatus;
use std::time::Duration;

use eyrie_classad::{path_from_text, text_from_bytes};
use eyrie_exec::{JobProcess, ProcessUsage, ProgramExit, Signal, job_files};
use eyrie_host::{Instant, now};
use eyrie_job::{HoldCode, StopReason, attr};
use tokio::time::{sleep, sleep_until};

use super::launch::LaunchedProgram;
use crate::activation::StarterOrder;
use crate::eviction::ShutdownMode;
use crate::starter::ad_files::write_update_ad;
use crate::starter::context::has_hold_code;
use crate::starter::environment::WRAPPER_ERROR_FILE;
use crate::starter::sandbox::JobSandbox;
use crate::starter::shadow_client::PendingReply;
use crate::starter::usage_meter::UsageMeter;
use crate::starter::usage_report::describe_exit;
use crate::starter::{disk_faults, limits, signals};

/// The first measurement comes early, so that a short job has a size too.
const FIRST_MEASUREMENT_DELAY: Duration = Duration::from_secs(1);
const MAX_WRAPPER_ERROR_BYTES: u64 = 2000;

/// How one execution of the job's program ended.
pub(in crate::starter) struct ExecutionEnd {
    pub(super) status: ExitStatus,
    /// Why the program was made to end, if it did not end by itself.
    pub(super) interruption: Option<StopReason>,
    /// The shadow's reply to the news that the program had started. Outputs are sent only after it.
    pub(super) start_reply: PendingReply,
}

/// Watches the program to its end. This fails if the disk may have lost what the program wrote, so that no output is sent.
pub(in crate::starter) async fn monitor(
    sandbox: &JobSandbox<'_>,
    program: LaunchedProgram,
) -> Result<ExecutionEnd, StopReason> {
    let LaunchedProgram { process, disk_faults: mut reported_faults, start_reply } = program;
    let mut watching = pin!(watch_process(sandbox, process, start_reply));
    let mut disk_fault = None;
    let end = tokio::select! {
        biased;
        end = &mut watching => end,
        fault = disk_faults::wait_for_fault(sandbox, &mut reported_faults) => {
            // A job on a shared file system may never use its scratch folder, which shows only at its end.
            if sandbox.transfers_files() {
                sandbox.starter.order(StarterOrder::Kill(disk_faults::workers_fault(&fault)));
            }
            disk_fault = Some(fault);
            watching.await
        }
        never = keep_files_updated(sandbox) => match never {},
    };
    sandbox.shadow.notify_execution_exit();
    if disk_fault.is_none() {
        let (checked, ()) =
            tokio::join!(disk_faults::check_at_exit(sandbox, reported_faults), note_stream_times(sandbox));
        disk_fault = checked.err();
    }

    let Some(fault) = disk_fault else { return Ok(end) };
    if let Some(hold) = &end.interruption
        && has_hold_code(hold)
    {
        return Err(hold.clone());
    }
    if !disk_faults::can_have_changed_results(sandbox, end.status).await {
        return Ok(end);
    }
    let reason = disk_faults::blame_for_fault(sandbox, &fault);
    sandbox.starter.order(StarterOrder::Kill(reason.clone()));
    Err(reason)
}

async fn watch_process(sandbox: &JobSandbox<'_>, mut process: JobProcess, start_reply: PendingReply) -> ExecutionEnd {
    let started_at = now();
    sandbox.starter.update_usage(|usage| {
        usage.set("JobState", "Running").set("JobPid", i64::from(process.pid())).set(attr::JOB_START_DATE, started_at);
        if sandbox.cgroup.is_some() {
            usage.set("CgroupEnforced", true);
        }
    });
    let mut meter = UsageMeter::new();
    let stopped = run_to_exit(sandbox, &process, &mut meter).await;
    let exit = process.wait().await;

    let final_overrun = Box::pin(limits::check_at_exit(sandbox, &exit, &mut meter)).await;
    let mut interruption = stopped.overrun.or(final_overrun).or(stopped.last_order.stop_reason().cloned());
    if interruption.is_none() {
        interruption = Box::pin(wait_for_late_eviction(sandbox, &process, &exit, &meter.peak)).await;
    }
    if interruption.is_none() && sandbox.starter.program_settings().wrapper.is_some() {
        interruption = Box::pin(read_wrapper_error(sandbox)).await;
    }
    if exit.status.core_dumped() {
        Box::pin(rename_core_file(sandbox, process.pid(), started_at)).await;
    }
    sandbox
        .starter
        .update_usage(|usage| describe_exit(exit.status, usage.set("JobDuration", exit.duration.as_secs_f64())));
    ExecutionEnd { status: exit.status, interruption, start_reply }
}

/// What the starter did to a program while it ran.
struct Interventions {
    /// The limit for which the program was killed.
    overrun: Option<StopReason>,
    /// The last order that was passed on to the program.
    last_order: StarterOrder,
}

async fn run_to_exit(sandbox: &JobSandbox<'_>, process: &JobProcess, meter: &mut UsageMeter) -> Interventions {
    let mut done = Interventions { overrun: None, last_order: StarterOrder::Run };
    let mut orders = sandbox.starter.orders.subscribe();
    orders.mark_changed();
    let mut measure_at = Instant::now() + FIRST_MEASUREMENT_DELAY;
    // The slot's policy kills only a job that the slot has told to leave, so an outside signal needs a deadline here.
    let mut kill_at = None;
    while !process.has_exited() {
        let was_signalled = process.outside_signal().is_some();
        tokio::select! {
            biased;
            () = process.exited(), if was_signalled => {}
            () = process.exited_or_signalled(), if !was_signalled => {
                if let Some(signal) = process.outside_signal() {
                    signals::evict_for_signal(sandbox, signal);
                    kill_at = Some(Instant::now() + signals::vacate_time(sandbox));
                }
            }
            Ok(()) = orders.changed() => {
                let order = orders.borrow_and_update().clone();
                signals::pass_on_order(sandbox, process, &done.last_order, &order);
                done.last_order = order;
            }
            () = sleep_until(kill_at.unwrap_or(measure_at)), if kill_at.is_some() => {
                process.signal_all(Signal::KILL);
                kill_at = None;
            }
            () = sleep_until(measure_at), if done.overrun.is_none() => {
                done.overrun = Box::pin(limits::check_running(sandbox, process, meter)).await;
                if done.overrun.is_some() {
                    process.signal_all(Signal::KILL);
                }
                measure_at = Instant::now() + sandbox.starter.settings.polling_interval;
            }
        }
    }
    done
}

/// Every `POLLING_INTERVAL`, notes when the job last wrote to its streams, and renews its `.update.ad`.
async fn keep_files_updated(sandbox: &JobSandbox<'_>) -> Infallible {
    loop {
        sleep(sandbox.starter.settings.polling_interval).await;
        note_stream_times(sandbox).await;
        write_update_ad(sandbox).await;
    }
}

/// Policies tell a job that hangs by its `StdoutMtime` and `StderrMtime`.
async fn note_stream_times(sandbox: &JobSandbox<'_>) {
    let Some(transfer) = &sandbox.transfer else { return };
    let [output, mut error] = transfer.streams().map(|name| Some(sandbox.scratch.join(path_from_text(&name?))));
    if output.is_none() && error.is_none() {
        return;
    }
    // Joined streams have one file, which counts as the output.
    if error == output {
        error = None;
    }
    let read = move || Ok([output, error].map(|path| Some(fs::symlink_metadata(path?).ok()?.mtime())));
    let times = sandbox.as_job_user(read).await.unwrap_or_default();
    sandbox.starter.update_usage(|usage| {
        for (name, time) in ["StdoutMtime", "StderrMtime"].into_iter().zip(times) {
            if let Some(time) = time {
                usage.set(name, time);
            }
        }
    });
}

/// A program that has ended with no order may turn out to have been signalled along with the whole worker.
async fn wait_for_late_eviction(
    sandbox: &JobSandbox<'_>,
    process: &JobProcess,
    exit: &ProgramExit,
    measured: &ProcessUsage,
) -> Option<StopReason> {
    let window = sandbox.starter.program_settings().eviction_window;
    let shutdown_mode = sandbox.starter.services.machine.lock().shutdown.as_ref().map(|shutdown| shutdown.mode);
    let wait = if shutdown_mode > Some(ShutdownMode::Peaceful) { window } else { exit.eviction_wait(window, measured) };
    signals::eviction_within(sandbox, process, wait).await
}

/// What a `USER_JOB_WRAPPER` that found the worker unfit has written.
async fn read_wrapper_error(sandbox: &JobSandbox<'_>) -> Option<StopReason> {
    let path = sandbox.scratch.join(WRAPPER_ERROR_FILE);
    let read = move || {
        let mut bytes = Vec::new();
        job_files::open(&path)?.take(MAX_WRAPPER_ERROR_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    let bytes = sandbox.as_job_user(read).await.ok()?;
    let error = text_from_bytes(&bytes).trim().replace('\n', "|");
    Some(StopReason::new(HoldCode::STARTER_ERROR, format!("The job wrapper failed to execute the job: {error}")))
}

/// HTCondor calls a core file `core.CLUSTER.PROC`, so that it replaces no other job's.
async fn rename_core_file(sandbox: &JobSandbox<'_>, pid: i32, started_at: i64) {
    let folder = sandbox.working_folder();
    let number = |name| sandbox.job.int(name).unwrap_or(0);
    let name = format!("core.{}.{}", number(attr::CLUSTER_ID), number(attr::PROC_ID));
    let rename = move || match job_files::find_core_file(&folder, pid, started_at) {
        Some(core) => fs::rename(core, folder.join(name)),
        // The kernel's `core_pattern` has put it elsewhere.
        None => Ok(()),
    };
    // A core file that cannot be renamed is still there under the kernel's name.
    let _ = sandbox.as_job_user(rename).await;
}
