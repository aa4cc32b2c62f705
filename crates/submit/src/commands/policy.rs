//! A job's life in the queue: holds, retries, leases, signals and mail.

use eyrie_classad::{AdBuilder, Expr};
use eyrie_job::{HoldCode, JobStatus, attr};
use nix::sys::signal::Signal;

use super::program::SubmitUniverse;
use crate::draft::JobDraft;
use crate::line::{SubmitLine, integer};
use crate::{SubmitError, SubmitSettings};

const MIN_LEASE_SECONDS: i64 = 20;
const NOTIFICATIONS: [(&str, i64); 5] = [("never", 0), ("always", 1), ("complete", 2), ("error", 3), ("start", 4)];

pub(super) fn defaults(ad: &mut AdBuilder, settings: &SubmitSettings) -> Result<(), SubmitError> {
    if let Some(when) = &settings.notification {
        ad.set(attr::JOB_NOTIFICATION, SubmitLine::of_knob("JOB_DEFAULT_NOTIFICATION", when).choice(&NOTIFICATIONS)?);
    }
    if let Some(lease) = &settings.lease {
        ad.set_expr(attr::JOB_LEASE_DURATION, lease);
    }
    Ok(())
}

pub(super) fn read(draft: &mut JobDraft, universe: SubmitUniverse) -> Result<(), SubmitError> {
    if draft.boolean(&["hold"])? == Some(true) {
        draft
            .ad
            .set(attr::JOB_STATUS, JobStatus::Held)
            .set(attr::HOLD_REASON_CODE, HoldCode::SUBMITTED_ON_HOLD)
            .set(attr::HOLD_REASON, "submitted with hold = true");
    }
    if let Some(line) = draft.find(&["notification", attr::JOB_NOTIFICATION])? {
        draft.ad.set(attr::JOB_NOTIFICATION, line.choice(&NOTIFICATIONS)?);
    }
    if matches!(universe, SubmitUniverse::Scheduler | SubmitUniverse::Grid) {
        draft.ad.remove(attr::JOB_LEASE_DURATION).set(attr::KILL_SIG, "SIGTERM");
    }
    if let Some(line) = draft.find(&["job_lease_duration", attr::JOB_LEASE_DURATION])? {
        draft.ad.set_expr(attr::JOB_LEASE_DURATION, &line.expr()?);
        if line.value.parse().is_ok_and(|seconds| (1..MIN_LEASE_SECONDS).contains(&seconds)) {
            draft.notes.warn(&line.origin, format_args!("job_lease_duration is raised to {MIN_LEASE_SECONDS} seconds"));
            draft.ad.set(attr::JOB_LEASE_DURATION, MIN_LEASE_SECONDS);
        }
    }
    for names in [
        ["kill_sig", attr::KILL_SIG],
        ["remove_kill_sig", attr::REMOVE_KILL_SIG],
        ["hold_kill_sig", attr::HOLD_KILL_SIG],
    ] {
        if let Some(line) = draft.find(&names)? {
            draft.ad.set(names[1], signal(&line)?.as_str());
        }
    }
    if let Some(code) = draft.integer(&["checkpoint_exit_code", attr::SUCCESS_CHECKPOINT_EXIT_CODE])? {
        draft.ad.set(attr::SUCCESS_CHECKPOINT_EXIT_CODE, code).set(attr::WANT_FT_ON_CHECKPOINT, true);
    }
    exits(draft)
}

fn signal(line: &SubmitLine) -> Result<Signal, SubmitError> {
    let signal = line.value.parse::<i32>().map_or_else(|_| line.value.to_ascii_uppercase().parse(), Signal::try_from);
    signal.map_err(|_| line.error("expected a signal, such as SIGTERM or 15"))
}

/// The three commands about retries are all short for clauses of `OnExitRemove`.
fn exits(draft: &mut JobDraft) -> Result<(), SubmitError> {
    let remove = draft.find(&["on_exit_remove", attr::ON_EXIT_REMOVE])?.map(|line| line.expr()).transpose()?;
    let retries = draft.integer(&["max_retries", attr::JOB_MAX_RETRIES])?;
    let success = draft.integer(&["success_exit_code", attr::JOB_SUCCESS_EXIT_CODE])?;
    let until = draft.find(&["retry_until"])?;
    if retries.is_none() && success.is_none() && until.is_none() {
        if let Some(remove) = &remove {
            draft.ad.set_expr(attr::ON_EXIT_REMOVE, remove);
        }
        return Ok(());
    }
    draft.ad.set(attr::JOB_MAX_RETRIES, retries.unwrap_or(draft.settings.max_retries)).set(attr::ON_EXIT_HOLD, false);
    if let Some(code) = success {
        draft.ad.set(attr::JOB_SUCCESS_EXIT_CODE, code);
    }
    let mut reasons = vec!["NumJobCompletions > JobMaxRetries".to_owned()];
    reasons.push(format!("ExitCode =?= {}", if success.is_some() { attr::JOB_SUCCESS_EXIT_CODE } else { "0" }));
    if let Some(line) = until {
        let expr = line.expr()?;
        let mut is_constant = true;
        expr.references(&mut |_, _| is_constant = false);
        let code = integer(&line.value).filter(|_| is_constant);
        reasons.push(code.map_or_else(|| operand(&expr, &["?"]), |code| format!("ExitCode =?= {code}")));
    }
    reasons.extend(remove.map(|remove| operand(&remove, &["?"])));
    let any = Expr::parse(&reasons.join(" || ")).map_err(|why| draft.error(format_args!("on_exit_remove: {why}")))?;
    draft.ad.set_expr(attr::ON_EXIT_REMOVE, &any);
    Ok(())
}

/// The expression's text, in parentheses if it has one of the `looser` operators.
pub(super) fn operand(expr: &Expr, looser: &[&str]) -> String {
    let text = expr.to_string();
    let bare = text.replace("=?=", "");
    if looser.iter().any(|operator| bare.contains(operator)) { format!("({text})") } else { text }
}
