//! HTCondor's file transfer protocol, on a stream that is already authenticated.
//!
//! ```text
//! job ad → listing → reader → sender ⇒ receiver → writer ← destination ← job ad
//! ```
//!
//! The `sender` and the `receiver` know the protocol (`framing`, `go_ahead`, `report`) and no files. The `listing`, the
//! `reader` and the `writer` know files and no protocol, and run on the owner's threads with the owner's [`OwnerRights`].
//! The two halves hand each other batches of pieces, so a small sandbox costs one change of thread.
//!
//! [`SubmitSandbox`] puts them together for a schedd, [`ExecuteSandbox`] for a startd, and [`simulated_worker`] for a simulated one.

pub mod command;
mod delegation;
mod destination;
mod directory_access;
mod durable;
mod execute_sandbox;
mod file_name;
mod file_stamp;
mod folders;
mod framing;
mod go_ahead;
mod job_files;
mod limits;
mod listing;
mod open;
mod outcome;
mod owner;
mod partial_files;
mod rate_limit;
mod reader;
mod receiver;
mod remaps;
mod report;
mod sender;
pub mod simulated_worker;
mod spool;
mod stats;
mod submit_sandbox;
#[cfg(test)]
mod tests;
mod transfer_queue;
mod writer;

pub use directory_access::DirectoryAccess;
pub use execute_sandbox::{ExecuteSandbox, FileCatalog, OutputOccasion, OutputSet, TransferUrl};
pub use go_ahead::TransferProgress;
pub use listing::OutsideOutput;
pub use open::open_as_user;
pub use outcome::{TransferFailure, TransferTotals};
pub use owner::OwnerRights;
pub use rate_limit::RateLimitedLink;
pub use spool::{may_use_spool, spooled_attributes};
pub use submit_sandbox::{SubmitSandbox, TransferContext};
pub use transfer_queue::{TransferLoad, TransferQueue};
