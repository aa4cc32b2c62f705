//! HTCondor's file transfer protocol, on a stream that is already authenticated.
//!
//! ```text
//! job ad → listing → reader → sender ⇒ receiver → writer ← destination ← job ad
//! ```
//!
//! The sender and the receiver know the protocol and no files. The rest knows files and no protocol, and runs on
//! the owner's [threads](on_owner_thread) with the owner's [`Rights`]. They hand each other batches of pieces, so a small sandbox costs one
//! change of thread. [`Sandbox`] puts them together for a schedd, [`Scratch`] for a startd, and [`worker`] for a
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

pub use go_ahead::Progress;
pub use link::Link;
pub use listing::Borrowed;
pub use open::open_as_user;
pub use outcome::{Failure, Moved};
pub use policy::Policy;
pub use queue::{Load, Queue};
pub use rights::Rights;
pub use sandbox::{Sandbox, Terms};
pub use scratch::{Catalog, Occasion, Outputs, Scratch, Url};
pub use spool::{may_use_spool, spooled_attributes};
