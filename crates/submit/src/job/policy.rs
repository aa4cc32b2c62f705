//! A job's life in the queue: holds, retries, leases, signals and mail.

use eyrie_classad::{AdBuilder, Expr};
use nix::sys::signal::Signal;

use super::program::Universe;
use crate::draft::Draft;
use crate::line::{Line, integer};
use crate::{Settings, SubmitError};

const HELD: i64 = 5;
const SUBMITTED_ON_HOLD: i64 = 15;
const SHORTEST_LEASE: i64 = 20;
const NOTIFICATIONS: [(&str, i64); 5] = [("never", 0), ("always", 1), ("complete", 2), ("error", 3), ("start", 4)];

pub(super) fn defaults(ad: &mut AdBuilder, settings: &Settings) -> Result<(), SubmitError> {
    if let Some(when) = &settings.notification {
        ad.set("JobNotification", Line::of_knob("JOB_DEFAULT_NOTIFICATION", when).choice(&NOTIFICATIONS)?);
    }
    settings.lease.iter().for_each(|lease| _ = ad.set_expr("JobLeaseDuration", lease));
    Ok(())
}

pub(super) fn read(draft: &mut Draft, universe: Universe) -> Result<(), SubmitError> {
    if draft.boolean(&["hold"])? == Some(true) {
        draft
            .ad
            .set("JobStatus", HELD)
            .set("HoldReasonCode", SUBMITTED_ON_HOLD)
            .set("HoldReason", "submitted with hold = true");
    }
    if let Some(line) = draft.find(&["notification", "JobNotification"])? {
        draft.ad.set("JobNotification", line.choice(&NOTIFICATIONS)?);
    }
    if matches!(universe, Universe::Scheduler | Universe::Grid) {
        draft.ad.remove("JobLeaseDuration").set("KillSig", "SIGTERM");
    }
    if let Some(line) = draft.find(&["job_lease_duration", "JobLeaseDuration"])? {
        draft.ad.set_expr("JobLeaseDuration", &line.expr()?);
        if line.value.parse().is_ok_and(|seconds| (1..SHORTEST_LEASE).contains(&seconds)) {
            draft.notes.warn(&line.origin, format_args!("job_lease_duration is raised to {SHORTEST_LEASE} seconds"));
            draft.ad.set("JobLeaseDuration", SHORTEST_LEASE);
        }
    }
    for names in [["kill_sig", "KillSig"], ["remove_kill_sig", "RemoveKillSig"], ["hold_kill_sig", "HoldKillSig"]] {
        if let Some(line) = draft.find(&names)? {
            draft.ad.set(names[1], signal(&line)?.as_str());
        }
    }
    if let Some(code) = draft.integer(&["checkpoint_exit_code", "SuccessCheckpointExitCode"])? {
        draft.ad.set("SuccessCheckpointExitCode", code).set("WantFTOnCheckpoint", true);
    }
    exits(draft)
}

fn signal(line: &Line) -> Result<Signal, SubmitError> {
    let signal = line.value.parse::<i32>().map_or_else(|_| line.value.to_ascii_uppercase().parse(), Signal::try_from);
    signal.map_err(|_| line.fault("expected a signal, such as SIGTERM or 15"))
}

/// The three commands about retries are all short for clauses of `OnExitRemove`.
fn exits(draft: &mut Draft) -> Result<(), SubmitError> {
    let remove = draft.find(&["on_exit_remove", "OnExitRemove"])?.map(|line| line.expr()).transpose()?;
    let retries = draft.integer(&["max_retries", "JobMaxRetries"])?;
    let success = draft.integer(&["success_exit_code", "JobSuccessExitCode"])?;
    let until = draft.find(&["retry_until"])?;
    if retries.is_none() && success.is_none() && until.is_none() {
        remove.iter().for_each(|remove| _ = draft.ad.set_expr("OnExitRemove", remove));
        return Ok(());
    }
    draft.ad.set("JobMaxRetries", retries.unwrap_or(draft.settings.max_retries)).set("OnExitHold", false);
    success.iter().for_each(|&code| _ = draft.ad.set("JobSuccessExitCode", code));
    let mut reasons = vec!["NumJobCompletions > JobMaxRetries".to_owned()];
    reasons.push(format!("ExitCode =?= {}", if success.is_some() { "JobSuccessExitCode" } else { "0" }));
    if let Some(line) = until {
        let expr = line.expr()?;
        let mut is_constant = true;
        expr.references(&mut |_, _| is_constant = false);
        let code = integer(&line.value).filter(|_| is_constant);
        reasons.push(code.map_or_else(|| operand(&expr, &["?"]), |code| format!("ExitCode =?= {code}")));
    }
    reasons.extend(remove.map(|remove| operand(&remove, &["?"])));
    let any = Expr::parse(&reasons.join(" || ")).map_err(|why| draft.fault(format_args!("on_exit_remove: {why}")))?;
    draft.ad.set_expr("OnExitRemove", &any);
    Ok(())
}

/// In parentheses if it has one of the `looser` operators.
pub(super) fn operand(expr: &Expr, looser: &[&str]) -> String {
    let text = expr.to_string();
    let bare = text.replace("=?=", "");
    if looser.iter().any(|operator| bare.contains(operator)) { format!("({text})") } else { text }
}
