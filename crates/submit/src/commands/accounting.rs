//! Whose share a job counts against, and which limits it holds.

use eyrie_job::attr;

use crate::SubmitError;
use crate::draft::JobDraft;
use crate::line::{SubmitLine, is_identifier, list};

pub(super) fn read(draft: &mut JobDraft) -> Result<(), SubmitError> {
    let mut group = draft.find(&["accounting_group", attr::ACCOUNTING_GROUP])?;
    let user = draft.find(&["accounting_group_user", attr::ACCT_GROUP_USER])?;
    if let Some(line) = group.iter().chain(&user).find(|line| line.value.contains(char::is_whitespace)) {
        return Err(line.error("a submitter's name cannot have a space in it"));
    }
    if draft.boolean(&["nice_user", attr::NICE_USER])? == Some(true) {
        let nice = SubmitLine::of_knob("NICE_USER_ACCOUNTING_GROUP_NAME", &draft.settings.nice_group);
        let chosen = group.get_or_insert(nice);
        if chosen.value != draft.settings.nice_group {
            draft.notes.warn(&chosen.origin, "nice_user does not lower the priority of a job with an accounting_group");
        }
        draft.ad.set(attr::MAX_JOB_RETIREMENT_TIME, 0);
    }
    if group.is_some() || user.is_some() {
        let user = user.as_ref().map_or(&*draft.settings.user, |line| &line.value);
        draft.ad.set(attr::ACCT_GROUP_USER, user).set(attr::ACCOUNTING_GROUP, user);
        if let Some(SubmitLine { value: group, .. }) = group {
            draft.ad.set(attr::ACCOUNTING_GROUP, format!("{group}.{user}")).set(attr::ACCT_GROUP, group);
        }
    }
    limits(draft)
}

fn limits(draft: &mut JobDraft) -> Result<(), SubmitError> {
    match (draft.find(&["concurrency_limits"])?, draft.find(&["concurrency_limits_expr"])?) {
        (Some(line), Some(_)) => {
            return Err(line.error("this cannot go with concurrency_limits_expr; keep one of them"));
        }
        (None, Some(line)) => {
            draft.ad.set_expr(attr::CONCURRENCY_LIMITS, &line.expr()?);
        }
        (Some(line), None) => {
            let lower = line.value.to_ascii_lowercase();
            let mut limits: Vec<_> = list(&lower).collect();
            if !limits.iter().copied().all(is_limit) {
                return Err(line.error("expected names such as `license` or `database.large:2`"));
            }
            limits.sort_unstable();
            draft.ad.set(attr::CONCURRENCY_LIMITS, limits.join(","));
        }
        (None, None) => {}
    }
    Ok(())
}

fn is_limit(text: &str) -> bool {
    let (name, amount) = text.split_once(':').unwrap_or((text, "1"));
    name.splitn(2, '.').all(is_identifier) && amount.parse::<f64>().is_ok()
}
