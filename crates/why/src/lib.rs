//! Explains why a job waits, why cores are idle, and why a worker is missing. No I/O and no clock.

mod clauses;
mod evaluator;
mod idle;
mod job;
mod pool_view;
mod report;
mod site;
mod slot;
#[cfg(test)]
mod tests;

pub use idle::explain_idle;
pub use job::{explain_job, explain_status};
pub use pool_view::{
    MatchObstacle, MatchViews, PoolView, RequestView, ScheddContact, SlotAvailability, SlotView, SubmitterView,
};
pub use report::{
    ClauseCount, IdleReport, JobOrCluster, JobReport, Reason, RequestMultiplier, SiteIdleReport, SlotCounts,
    SuggestedChange, Suggestion, WhyAnswer, WhyQuestion,
};
pub use site::SiteNaming;
