//! What a tool asks of a pool: the command line, the dashboard, the benchmarks and the simulation all ask through this.
//!
//! A [`PoolClient`] queries the collectors and finds a schedd. A [`ScheddClient`] does to that schedd what `condor_q`,
//! `condor_history`, `condor_submit`, `condor_qedit`, `condor_hold`, `condor_release` and `condor_rm` do.
//!
//! ```no_run
//! use eyrie_client::{JobAction, PoolClient, load_tool_config};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = PoolClient::new(load_tool_config("TOOL")?, None)?;
//! let schedd = pool.find_schedd(None).await?;
//! schedd.act_on_jobs(JobAction::Hold, &["12.0".parse()?], "it needs more memory").await?;
//! # Ok(())
//! # }
//! ```

mod act;
mod config;
mod locate;
mod pool;
mod qmgmt;
mod query;
mod schedd;
mod selection;
mod summary;
mod token_requests;
mod wait;
pub mod why;
mod wording;

pub use act::{ActError, ActionOutcome, ActionTotals, JobAction};
pub use config::{default_state_folder, load_tool_config};
pub use locate::LocateError;
pub use pool::{PoolClient, UnnamedUser};
pub use qmgmt::{EditError, QueueError, SubmitJobsError, SubmitReceipt, SubmitTransaction};
pub use query::{JobList, JobQuery, JobQueryError, JobQueryFailure};
pub use schedd::ScheddClient;
pub use selection::{JobSelection, SelectionTooLarge};
pub use summary::{JobSummary, ReportedState};
pub use token_requests::{TokenRequestError, TokenRequests};
pub use wait::{JobSummaries, WaitError, wait_for_jobs};
pub use wording::count_of_jobs;
