//! Which part of a slot's `Requirements` a job fails, for the log.

use eyrie_classad::{Ad, EvalContext, Name};

#[derive(Debug, thiserror::Error)]
pub(crate) enum UnmetRequirement {
    #[error("{0}")]
    ScratchFault(String),
    #[error("{0} is not true")]
    NotTrue(&'static str),
    #[error("it takes none now")]
    SlotClosed,
}

/// Returns the first of the slot's conditions that the job does not meet.
pub(super) fn first_unmet(slot: &Ad, job: &Ad, now: i64) -> Option<UnmetRequirement> {
    let is_true = |name| EvalContext::for_policy(now).my(slot).target(job).attribute(&Name::new(name)).is_true();
    if let Some(fault) = slot.string("EyrieScratchFault")
        && !is_true("EyrieScratchTakesJob")
    {
        return Some(UnmetRequirement::ScratchFault(fault.into_owned()));
    }
    let conditions = ["Start", "EyrieSupportsJob", "WithinResourceLimits"];
    conditions.into_iter().find(|name| !is_true(name)).map(UnmetRequirement::NotTrue)
}
