//! The signals that a job gets from its starter, and those that reach the whole worker from outside.

use std::time::Duration;

use eyrie_exec::{JobProcess, Signal, signal_named};
use eyrie_job::{HoldCode, StopReason, attr};

use super::context::has_hold_code;
use super::sandbox::JobSandbox;
use crate::activation::StarterOrder;

/// HTCondor's default for `MachineMaxVacateTime`, in seconds.
const DEFAULT_VACATE_TIME: i64 = 600;

/// Suspends, continues, vacates or kills the program, whose last order was `previous`.
pub(super) fn pass_on_order(
    sandbox: &JobSandbox<'_>,
    process: &JobProcess,
    previous: &StarterOrder,
    order: &StarterOrder,
) {
    let is_suspended = *order == StarterOrder::Suspend;
    if is_suspended != (*previous == StarterOrder::Suspend) {
        process.signal_all(if is_suspended { Signal::STOP } else { Signal::CONT });
        sandbox.starter.update_usage(|usage| {
            usage.set("JobState", if is_suspended { "Suspended" } else { "Running" });
        });
        drop(sandbox.shadow.report_usage(sandbox.starter.current_usage()));
    }
    match order {
        StarterOrder::Vacate(reason) => process.signal(soft_kill_signal(sandbox, reason)),
        StarterOrder::Kill(_) => process.signal_all(Signal::KILL),
        StarterOrder::Run | StarterOrder::Suspend => {}
    }
}

/// Evicts a job whose supervisor has been signalled, which means that somebody is ending the whole worker.
pub(super) fn evict_for_signal(sandbox: &JobSandbox<'_>, signal: Signal) -> StopReason {
    let message = format!("The worker's processes were sent signal {}", signal.as_raw());
    let reason = StopReason::new(HoldCode::STARTD_SHUTDOWN, message);
    sandbox.starter.order(StarterOrder::Vacate(reason.clone()));
    reason
}

/// Waits up to `time` to hear that the worker is being ended, from the process's supervisor or from the startd.
pub(super) async fn eviction_within(
    sandbox: &JobSandbox<'_>,
    process: &JobProcess,
    time: Duration,
) -> Option<StopReason> {
    tokio::select! {
        biased;
        reason = sandbox.starter.told_to_leave() => match process.outside_signal() {
            Some(signal) => Some(evict_for_signal(sandbox, signal)),
            None => (reason.code == HoldCode::STARTD_SHUTDOWN).then_some(reason),
        },
        signal = process.outside_signal_within(time) => signal.map(|signal| evict_for_signal(sandbox, signal)),
    }
}

/// How long a job that an outside signal evicts has before it is killed.
pub(super) fn vacate_time(sandbox: &JobSandbox<'_>) -> Duration {
    let granted = sandbox.starter.slot_ad.int("MachineMaxVacateTime").unwrap_or(DEFAULT_VACATE_TIME);
    let seconds = sandbox.job.int(attr::JOB_MAX_VACATE_TIME).map_or(granted, |asked| asked.min(granted));
    Duration::from_secs(seconds.clamp(0, 1 << 24) as u64)
}

/// HTCondor's starter uses `HoldKillSig` only for a hold of the worker's own, and `RemoveKillSig` for every other reason.
fn soft_kill_signal(sandbox: &JobSandbox<'_>, reason: &StopReason) -> Signal {
    let job = sandbox.job;
    let named = |attribute| match job.int(attribute) {
        Some(number) => Signal::from_named_raw(number.try_into().ok()?),
        None => signal_named(&job.string(attribute)?),
    };
    let chosen = if has_hold_code(reason) {
        named(attr::HOLD_KILL_SIG)
    } else {
        named(attr::REMOVE_KILL_SIG).or_else(|| named(attr::KILL_SIG))
    };
    chosen.unwrap_or(Signal::TERM)
}
