//! Explains why a job waits and why cores are idle, for `eyrie why`. It does no I/O and reads no clock.
//!
//! The negotiator describes its pool in a `pool_view`. `job` compares one job with every slot, and `idle` compares
//! every idle slot with the waiting requests. Both split `Requirements` into `clauses`, use an `evaluator` that stops
//! at a deadline, and end in a `report`. `slot` works out what a slot would be with no job on it, and `site` where it
//! is.

mod clauses;
mod evaluator;
mod idle;
mod job;
mod job_or_cluster;
mod pool_view;
mod report;
mod site;
mod slot;
#[cfg(test)]
mod tests;

pub use idle::explain_idle;
pub use job::{explain_job, explain_status};
pub use job_or_cluster::{BadJobOrCluster, JobOrCluster};
pub use pool_view::{
    MatchObstacle, MatchViews, PoolView, RequestView, ScheddContact, SlotAvailability, SlotView, SubmitterView,
};
pub use report::{
    ClauseCount, IdleReport, JobReport, RequestMultiplier, SiteIdleReport, SlotCounts, SuggestedChange, Suggestion,
    WaitReason, WhyAnswer, WhyQuestion,
};
pub use site::SiteNaming;
