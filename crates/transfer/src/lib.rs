//! HTCondor's file transfer protocol, on a stream that is already authenticated.
//!
//! ```text
//! job ad → listing → reader → sender ⇒ receiver → writer ← destination ← job ad
//! ```
//!
//! The sender and the receiver know the protocol and no files. The rest knows files and no protocol, and runs on
//! the owner's [threads](on_owner_thread) with the owner's [`OwnerRights`]. They hand each other batches of pieces, so a small sandbox costs one
//! change of thread. [`SubmitSandbox`] puts them together for a schedd, [`ExecuteSandbox`] for a startd, and [`worker`] for a
//! simulated one.

pub mod command;
mod delegation;
mod destination;
mod durable;
mod folders;
mod go_ahead;
mod job;
mod limits;
mod line;
mod link;
mod listing;
mod name;
mod open;
mod outcome;
mod policy;
mod queue;
mod reader;
mod receiver;
mod remaps;
mod replace;
mod report;
mod rights;
mod sandbox;
mod scratch;
mod sender;
mod spool;
mod stamp;
mod stats;
#[cfg(test)]
mod tests;
pub mod worker;
mod writer;

pub use go_ahead::TransferProgress;
pub use link::RateLimitedLink;
pub use listing::OutsideOutput;
pub use open::open_as_user;
pub use outcome::{TransferFailure, TransferTotals};
pub use policy::DirectoryAccess;
pub use queue::{TransferLoad, TransferQueue};
pub use rights::OwnerRights;
pub use sandbox::{SubmitSandbox, TransferContext};
pub use scratch::{ExecuteSandbox, FileCatalog, OutputOccasion, OutputSet, TransferUrl};
pub use spool::{may_use_spool, spooled_attributes};
