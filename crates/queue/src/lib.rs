//! The schedd's job queue, as a state machine with no I/O, no clock and no lock.
//!
//! [`JobQueue::apply`] takes a [`QueueEvent`] and the time, and gives the [`Effect`]s that the schedd must carry out.
//! Nothing else changes a job. Start with `life_cycle.rs`, which shows a job's whole life as a table of
//! [`JobState`]s and [`JobEvent`]s.
//!
//! Changes reach the disk in two ways:
//!
//! - What a user asks for is saved first. New jobs pass [`Admission`], other requests are a [`UserChange`], and both
//!   enter the queue as a [`SavedRequest`]. A request that cannot be saved therefore never shows.
//! - What the schedd does by itself shows at once, and is collected by [`JobQueue::begin_save`]. The schedd answers
//!   with [`QueueEvent::Saved`] or [`QueueEvent::NotSaved`], and only a saved job goes to the history.
//!
//! A user's expressions may be slow, so [`JobPolicy`] and [`Admission`] work on ads alone. The schedd runs them while
//! the queue is free for others, and sends in what they have decided.

mod action;
mod ad_edit;
mod admission;
mod admission_error;
mod admission_rules;
mod autocluster;
mod cluster;
mod counts;
mod effect;
mod event;
mod home_pool;
mod index;
mod job;
mod life_cycle;
mod placement;
mod policy;
mod queue;
mod request;
mod rounding;
mod save;
mod settings;
mod state;
#[cfg(test)]
mod testing;
mod users;

pub use action::{QueueAction, QueueActionOutcome};
pub use ad_edit::{
    AttributeChange, JobAdEdit, TransferAmounts, TransferStep, apply_change, attribute_changes, is_executing,
    vacate_reason,
};
pub use admission::{Admission, AdmittedCluster, AdmittedJob, JobSubmitter};
pub use admission_error::{AdmissionError, unsupported};
pub use admission_rules::{AdmissionRules, Editor, SubmitLimit, check_features, ec2_endpoint, is_proof_of_identity};
pub use autocluster::AutoclusterRequest;
pub use cluster::{ALL_JOBS, cluster_range};
pub use counts::{JobCounts, QueueCounts};
pub use effect::{Effect, JobMilestone};
pub use event::{JobEvent, QueueEvent, RunEnd};
pub use home_pool::{HomePoolEvent, HomePoolSurvey, HomePoolVerdict, RequestMark};
pub use job::{QueuedJob, SavedJob, has_dependents};
pub use placement::{ClaimedSlot, Placement};
pub use policy::{JobPolicy, PolicyVerdict, asks_to_stay};
pub use queue::JobQueue;
pub use request::{AdEdit, JobIdRanges, QueueDriver, SavedRequest, UserChange};
pub use rounding::AttrRounding;
pub use save::{JobRow, SaveBatch};
pub use settings::QueueSettings;
pub use state::{AfterStop, FinalStatus, JobRun, JobState, JobStopMode, status_of};
pub use users::{UserRecords, is_user_enabled, new_user_record};
