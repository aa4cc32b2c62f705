//! A job's whole life: what each event does in each state.
//!
//! ```text
//!                 Taken              Started               Ended                      Archived
//!  submit --> Idle ----> Starting ------------> Running ---------> Finished --> Leaving ------> history
//!             ^  |                               |  ^
//!             |  v                               v  |
//!          CoolingDown                         Suspended
//! ```
//!
//! | State               | `JobStatus` | Hold             | Release          | Remove              | `Ended`          |
//! |---------------------|-------------|------------------|------------------|---------------------|------------------|
//! | `Idle`              | Idle        | `Held`           |                  | `Finished`          |                  |
//! | `CoolingDown`       | Idle        | `Held`           |                  | `Finished`          |                  |
//! | `Starting`          | Idle        | `Stopping(Held)` |                  | `Stopping(Removed)` | `Idle` or `Held` |
//! | `Running`           | Running     | `Stopping(Held)` |                  | `Stopping(Removed)` | see below        |
//! | `Suspended`         | Suspended   | `Stopping(Held)` |                  | `Stopping(Removed)` | see below        |
//! | `Stopping(Idle)`    | Idle        | `Stopping(Held)` |                  | `Stopping(Removed)` | `Idle`           |
//! | `Stopping(Held)`    | Held        | `Stopping(Held)` | `Stopping(Idle)` | `Stopping(Removed)` | `Held`           |
//! | `Stopping(Removed)` | Removed     |                  |                  |                     | `Finished`       |
//! | `Held`              | Held        | `Held`           | `Idle`           | `Finished`          |                  |
//! | `Finished`          | Completed   |                  |                  | `Leaving`           |                  |
//! | `Finished`          | Removed     |                  |                  |                     |                  |
//! | `Leaving`           | as it was   |                  |                  |                     |                  |
//!
//! An event has no effect where its cell is empty. A user, the policy or the schedd itself may hold, release and
//! remove. To vacate a job only tells its shadow to stop it, and the run then fails with a vacate code.
//!
//! | How a running job's run ends                            | Next state | Events in the user log |
//! |---------------------------------------------------------|------------|------------------------|
//! | It exits                                                | `Finished` | terminated             |
//! | It exits, and `OnExitRemove` is false                   | `Idle`     | evicted (requeued)     |
//! | It exits, and `OnExitHold` is true                      | `Held`     | held                   |
//! | It fails with a vacate code, as when it is preempted    | `Idle`     | evicted                |
//! | It fails with a hold code, as when it is out of memory  | `Held`     | evicted, held          |
//! | It cannot be started as it is                           | `Held`     | held                   |
//! | It is not found again after a restart                   | `Idle`     | reconnection failed    |
//!
//! Two steps need no event. An idle job is `CoolingDown` while it has a time to wait for, and a `Finished` job is
//! `Leaving` as soon as its `LeaveJobInQueue` is not true.

mod context;
#[cfg(test)]
mod tests;

pub(crate) use context::TransitionContext;
use eyrie_classad::{Ad, Value};
use eyrie_job::{HoldCode, JobStatus, RunsOn, StopReason, UserLogEvent, attr, one_line};

use crate::action::{QueueAction, QueueActionOutcome};
use crate::ad_edit::{JobAdEdit, hold_reason, vacate_reason};
use crate::effect::Effect;
use crate::event::{JobEvent, RunEnd};
use crate::job::has_dependents;
use crate::placement::Placement;
use crate::policy::{PolicyVerdict, asks_to_stay};
use crate::state::{AfterStop, DeferredEvents, FinalStatus, JobState, JobStopMode};

/// Who stops a running job in order to hold or remove it.
#[derive(Clone, Copy, PartialEq)]
enum Stopper {
    Schedd,
    /// In HTCondor the shadow evaluates the policy of a job on a worker, and it logs no eviction for that.
    ShadowPolicy,
}

/// Gives false, and changes nothing, if the event has no place in the job's state.
pub(crate) fn apply(cx: &mut TransitionContext, event: JobEvent) -> bool {
    match (&cx.job.state, event) {
        (_, JobEvent::Log(event)) => {
            cx.log(event);
            return true;
        }
        (JobState::Leaving(_), _) => return false,

        (JobState::Idle, JobEvent::Taken) => cx.job.state = JobState::Starting(Box::default()),
        (state, JobEvent::Placed(placement)) if state.run().is_some() => place(cx, placement),
        (JobState::Starting(run), JobEvent::Started(placement, describe)) if run.stop.is_none() => {
            start(cx, placement, describe);
        }
        (JobState::Running(_) | JobState::Suspended(_), JobEvent::Executing { host, scratch }) => {
            cx.edit(|job| job.begin_execution());
            cx.log(UserLogEvent::Execute { host, scratch });
        }
        (JobState::Running(_), JobEvent::Suspended) => {
            cx.job.state = JobState::Suspended(cx.job.state.take_run().unwrap_or_default());
            cx.edit(|job| job.suspend());
        }
        (JobState::Suspended(_), JobEvent::Unsuspended) => {
            cx.job.state = JobState::Running(cx.job.state.take_run().unwrap_or_default());
            cx.edit(|job| job.unsuspend());
        }
        (state, JobEvent::Ended { how, verdict }) if state.run().is_some() => end_run(cx, how, verdict),

        (_, JobEvent::Action { action, reason, subcode })
            if action.outcome(&cx.job.ad) == QueueActionOutcome::Success =>
        {
            act(cx, action, reason, subcode);
        }
        (_, JobEvent::Policy { judged, verdict }) if judged.is(&cx.job.ad) => return obey_policy(cx, verdict),
        (state, JobEvent::Hold(why)) if !state.status().is_final() => {
            hold(cx, why, JobStopMode::Graceful, Stopper::Schedd);
        }
        (_, JobEvent::Remove { reason, mode }) => remove(cx, reason, mode, Stopper::Schedd),
        (state, JobEvent::Vacate(mode)) if state.run().is_some() => tell_shadow(cx, mode),
        (JobState::Held, JobEvent::Spooled { started, finished }) if awaits_spooling(&cx.job.ad) => {
            cx.edit(|job| job.note_spooling(started, finished));
            release(cx, "Data files spooled");
        }

        (_, JobEvent::Edit(edit)) => cx.edit_keeping_status(edit),
        (_, JobEvent::Annotate(edit)) => cx.annotate_keeping_status(edit),
        (_, JobEvent::Edited(changes)) => cx.edit_keeping_status(|job| job.change(changes)),
        (_, JobEvent::ClusterEdited { old_cluster, changes }) => {
            cx.edit_keeping_status(|job| job.inherit(old_cluster, changes));
        }
        (JobState::Finished(_), JobEvent::DependentsRemoved) => cx.edit(|job| job.note_finished()),
        _ => return false,
    }
    settle(cx);
    true
}

/// Takes the steps that need no event.
pub(crate) fn settle(cx: &mut TransitionContext) {
    match cx.job.state {
        JobState::Idle | JobState::CoolingDown { .. } => {
            let until = cx.job.ad.int(attr::JOB_COOL_DOWN_EXPIRATION).unwrap_or(0).max(cx.job.backoff.pause_ends);
            cx.job.state = if until > cx.now { JobState::CoolingDown { until } } else { JobState::Idle };
        }
        JobState::Finished(_) if has_leave_expression(&cx.job.ad) => {
            cx.effects.push(Effect::EvaluateLeaveInQueue(cx.id));
        }
        JobState::Finished(status) if !asks_to_stay(&cx.job.ad, cx.now) => leave(cx, status),
        _ => {}
    }
}

fn place(cx: &mut TransitionContext, placement: Placement) {
    if let Some(run) = cx.job.state.run_mut() {
        run.placement = Some(placement);
        cx.mark_unsaved();
    }
}

fn start(cx: &mut TransitionContext, placement: Placement, describe: &mut dyn FnMut(&mut JobAdEdit)) {
    let mut run = cx.job.state.take_run().unwrap_or_default();
    run.placement = Some(placement);
    let first_match = (cx.job.runs_on == RunsOn::Slot).then(|| *cx.cluster.first_match.get_or_insert(cx.now));
    cx.enter(JobState::Running(run), |job| {
        job.start_run();
        if let Some(first_match) = first_match {
            job.note_match(first_match);
        }
        describe(job);
    });
}

fn end_run(cx: &mut TransitionContext, how: RunEnd, verdict: Option<PolicyVerdict>) {
    log_deferred_events(cx);
    let status = cx.job.status();
    let Some(run) = cx.job.state.take_run() else { return };
    let was_placed = run.placement.is_some();
    let has_exited = status.is_running() && matches!(how, RunEnd::Exited);
    cx.effects.push(Effect::ForgetShadow(cx.id));

    match how {
        RunEnd::Exited if has_exited => exit(cx, verdict),
        RunEnd::Failed(why) if status.is_running() => evict(cx, why),
        RunEnd::Refused(why) if status.is_running() => hold(cx, why, JobStopMode::Graceful, Stopper::Schedd),
        RunEnd::Lost(why) if status.is_running() => cx.enter(JobState::Idle, |job| {
            job.vacate(&StopReason::new(HoldCode::RECONNECT_FAILED, why));
        }),
        RunEnd::NotStarted if status.is_running() => cx.enter(JobState::Idle, |_| {}),
        RunEnd::Failed(why) if why.is_requeue() && status == JobStatus::Idle => {}
        RunEnd::Refused(why) | RunEnd::Failed(why) if status == JobStatus::Idle && !was_placed => {
            hold(cx, why, JobStopMode::Graceful, Stopper::Schedd);
        }
        _ if status == JobStatus::Removed && was_placed => log_abort(cx),
        _ => {}
    }
    if was_placed && !has_exited {
        cx.edit(|job| job.close_run());
    }

    match cx.job.state {
        JobState::Idle if was_placed && run.stop.is_none() => {
            let began = cx.job.ad.int(attr::JOB_CURRENT_START_DATE).unwrap_or(0);
            cx.job.backoff.note_run(cx.now.saturating_sub(began), cx.now);
        }
        JobState::Finished(_) if has_leave_expression(&cx.job.ad) || asks_to_stay(&cx.job.ad, cx.now) => {
            // What follows from the job's end does not wait until the job leaves the queue.
            if has_dependents(&cx.job.ad) {
                cx.effects.push(Effect::RemoveDependents(cx.id));
            } else {
                cx.edit(|job| job.note_finished());
            }
        }
        _ => {}
    }
}

/// The job's program has ended by itself, and the policy decides what that means.
fn exit(cx: &mut TransitionContext, verdict: Option<PolicyVerdict>) {
    match verdict {
        Some(PolicyVerdict::Rerun(reason)) => {
            cx.log(UserLogEvent::Requeued(reason.clone()));
            cx.enter(JobState::Idle, |job| job.requeue(&reason).close_exited_run());
        }
        Some(PolicyVerdict::Hold(why)) => {
            hold(cx, why, JobStopMode::Graceful, Stopper::Schedd);
            cx.edit(|job| job.close_exited_run());
        }
        Some(PolicyVerdict::Remove(reason)) => {
            remove(cx, &reason, JobStopMode::Fast, Stopper::Schedd);
            cx.edit(|job| job.close_exited_run());
        }
        _ => {
            cx.log(UserLogEvent::Terminated);
            cx.enter(JobState::Finished(FinalStatus::Completed), |job| job.complete().close_exited_run());
        }
    }
}

/// The run was cut short, though nobody has held or removed the job. A worker's own holds arrive here, such as
/// `JobOutOfResources` for a job that has used more memory than it requested.
fn evict(cx: &mut TransitionContext, why: StopReason) {
    cx.edit(|job| job.vacate(&why));
    if why.code != HoldCode::FAILED_TO_ACTIVATE_CLAIM {
        // A policy that had the job vacated has left its own reason in the ad.
        let recorded = vacate_reason(&cx.job.ad).filter(|_| why.is_requeue());
        cx.log(UserLogEvent::Evicted(recorded.unwrap_or_else(|| why.clone())));
    }
    match cx.settings.policy.cool_down_after_vacate(&cx.job.ad, cx.now) {
        0 if !why.is_requeue() => hold(cx, why, JobStopMode::Graceful, Stopper::Schedd),
        seconds => cx.enter(JobState::Idle, |job| {
            job.cool_down(seconds);
        }),
    }
}

fn act(cx: &mut TransitionContext, action: QueueAction, reason: &str, subcode: i64) {
    match action {
        QueueAction::Hold => {
            let why = StopReason::new(HoldCode::USER_REQUEST, reason).with_subcode(subcode);
            hold(cx, why, JobStopMode::Graceful, Stopper::Schedd);
        }
        QueueAction::Release => release(cx, reason),
        QueueAction::Remove => remove(cx, reason, removal_mode(cx), Stopper::Schedd),
        QueueAction::Force => {
            tell_shadow(cx, JobStopMode::Fast);
            cx.edit(|job| job.force_removal());
        }
        QueueAction::Vacate => tell_shadow(cx, JobStopMode::Graceful),
        QueueAction::VacateFast => tell_shadow(cx, JobStopMode::Fast),
    }
}

fn obey_policy(cx: &mut TransitionContext, verdict: PolicyVerdict) -> bool {
    let stopper = if cx.job.runs_on == RunsOn::Slot { Stopper::ShadowPolicy } else { Stopper::Schedd };
    let status = cx.job.status();
    // The policy of a job that is still being stopped must wait for that run's time and usage.
    if stopper == Stopper::ShadowPolicy && cx.job.placement().is_some() && !status.is_running() {
        return false;
    }
    match (&cx.job.state, verdict) {
        (_, PolicyVerdict::Hold(why)) if !status.is_final() => hold(cx, why, removal_mode(cx), stopper),
        (_, PolicyVerdict::Release(reason)) if status == JobStatus::Held => release(cx, &reason),
        (_, PolicyVerdict::Remove(reason)) => remove(cx, &reason, removal_mode(cx), stopper),
        (_, PolicyVerdict::Vacate(why)) if status.is_running() => {
            cx.edit(|job| job.vacate(&why));
            tell_shadow(cx, removal_mode(cx));
        }
        (JobState::Finished(status), PolicyVerdict::Leave) => leave(cx, *status),
        _ => return false,
    }
    settle(cx);
    true
}

fn hold(cx: &mut TransitionContext, why: StopReason, mode: JobStopMode, stopper: Stopper) {
    log_deferred_events(cx);
    let is_deferred = interrupt(cx, &why, mode, stopper);
    head_for(cx, AfterStop::Held, |job| job.hold(&why));
    match cx.job.state.run_mut() {
        Some(run) if is_deferred => {
            run.deferred.held = true;
            cx.edit(|job| job.set(attr::EYRIE_RUN_OWES_HELD_EVENT, true));
        }
        _ => cx.log(UserLogEvent::Held(why)),
    }
}

fn release(cx: &mut TransitionContext, reason: &str) {
    let was_spooling = awaits_spooling(&cx.job.ad);
    let reason = one_line(reason);
    log_deferred_events(cx);
    head_for(cx, AfterStop::Idle, |job| job.leave_hold().set(attr::RELEASE_REASON, reason.as_str()));
    // The log has no event for a hold that only waited for spooling, so it gets none for the release.
    if !was_spooling {
        cx.log(UserLogEvent::Released(reason));
    }
}

fn remove(cx: &mut TransitionContext, reason: &str, mode: JobStopMode, stopper: Stopper) {
    match cx.job.status() {
        JobStatus::Removed => {}
        JobStatus::Completed => cx.edit(|job| job.set(attr::LEAVE_JOB_IN_QUEUE, false)),
        _ => {
            let why = StopReason::new(HoldCode::JOB_REMOVED, reason);
            log_deferred_events(cx);
            interrupt(cx, &why, mode, stopper);
            head_for(cx, AfterStop::Removed, |job| job.leave_hold().set(attr::REMOVE_REASON, why.message));
            if cx.job.placement().is_none() {
                log_abort(cx);
            }
        }
    }
}

fn leave(cx: &mut TransitionContext, status: FinalStatus) {
    cx.job.state = JobState::Leaving(status);
    cx.archive_once_saved();
}

/// Enters the next state at once if no shadow has the job, and else by way of `Stopping`.
fn head_for(cx: &mut TransitionContext, next: AfterStop, edit: impl FnOnce(&mut JobAdEdit)) {
    let state = match cx.job.state.take_run() {
        Some(run) => JobState::Stopping(run, next),
        None => next.into(),
    };
    cx.enter(state, edit);
}

/// Stops a job that is about to be held or removed. Gives true if its events must wait for the end of its run.
fn interrupt(cx: &mut TransitionContext, why: &StopReason, mode: JobStopMode, stopper: Stopper) -> bool {
    tell_shadow(cx, mode);
    let (JobState::Running(run) | JobState::Suspended(run)) = &mut cx.job.state else { return false };
    match stopper {
        Stopper::Schedd => {
            run.deferred.evicted = true;
            cx.edit(|job| {
                job.vacate(why);
                job.set(attr::EYRIE_RUN_OWES_EVICTED_EVENT, true);
            });
        }
        Stopper::ShadowPolicy => {
            cx.edit(|job| job.vacate(&StopReason::new(HoldCode::CLAIM_DEACTIVATED, "Claim deactivated")));
        }
    }
    if cx.job.runs_on == RunsOn::Ec2 {
        // An instance may take minutes to end, and sends nothing that the log should have first.
        log_deferred_events(cx);
        return false;
    }
    true
}

fn tell_shadow(cx: &mut TransitionContext, mode: JobStopMode) {
    if let Some(run) = cx.job.state.run_mut()
        && run.stop < Some(mode)
    {
        run.stop = Some(mode);
        cx.effects.push(Effect::Stop(cx.id, mode));
    }
}

/// Logs the events that waited for the end of the run. It is called sooner if the job's status changes again.
fn log_deferred_events(cx: &mut TransitionContext) {
    let Some(run) = cx.job.state.run_mut() else { return };
    let deferred = std::mem::take(&mut run.deferred);
    if deferred == DeferredEvents::default() {
        return;
    }
    if deferred.evicted
        && let Some(why) = vacate_reason(&cx.job.ad)
    {
        cx.log(UserLogEvent::Evicted(why));
    }
    if deferred.held
        && let Some(why) = hold_reason(&cx.job.ad)
    {
        cx.log(UserLogEvent::Held(why));
    }
    cx.edit(|job| {
        job.clear_all(&[attr::EYRIE_RUN_OWES_EVICTED_EVENT, attr::EYRIE_RUN_OWES_HELD_EVENT]);
    });
}

fn log_abort(cx: &mut TransitionContext) {
    let reason = cx.job.ad.string(attr::REMOVE_REASON).unwrap_or_default().into();
    cx.log(UserLogEvent::Aborted(reason));
}

/// How the job is stopped when it is removed, or when its policy has it stopped.
fn removal_mode(cx: &TransitionContext) -> JobStopMode {
    match cx.job.ad.boolean(attr::WANT_GRACEFUL_REMOVAL) {
        Some(true) => JobStopMode::Graceful,
        Some(false) => JobStopMode::Fast,
        None => cx.settings.removal,
    }
}

fn awaits_spooling(job: &Ad) -> bool {
    job.int(attr::HOLD_REASON_CODE) == Some(HoldCode::SPOOLING_INPUT.0)
}

/// Whether `LeaveJobInQueue` takes an evaluation, which may be too slow to do here.
fn has_leave_expression(job: &Ad) -> bool {
    job.attribute(attr::LEAVE_JOB_IN_QUEUE).is_some_and(|leave| Value::literal(leave.text()).is_none())
}
