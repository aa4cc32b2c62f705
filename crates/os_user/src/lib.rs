//! Acting for a job's user: what HTCondor calls priv states.
//!
//! A schedd or startd that root started runs as the condor user, and keeps root as its real and saved id. Linux gives each
//! thread ids of its own, so one thread can be a user for a moment while the others go on. In a daemon that root did not
//! start, and in a simulation, all work runs with the daemon's own rights.

mod lookup;
mod owner_threads;
mod user;

pub use lookup::{OsUserCache, UserLookupError};
pub use owner_threads::{exclusively, on_owner_thread};
pub use user::{OsUser, as_root, can_switch_ids};
