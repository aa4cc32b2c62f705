//! What a daemon takes from its machine: the clock, randomness, threads, the network and the disk.
//!
//! Daemons reach these only through this crate, so that a test can run a whole pool in virtual time. Each function
//! here asks the real machine, unless the calling thread has entered a [`simulated::SimulatedHost`].
//!
//! Two things need no function here. Timers are tokio's, whose clock a simulation pauses. Randomness that is no secret
//! comes from `fastrand`'s free functions, whose generator belongs to the thread and is seeded by a simulation.

mod clock;
pub mod disk;
pub mod dns;
pub mod hash;
mod local;
pub mod net;
pub mod process;
mod secret;
pub mod simulated;
mod threads;

pub use clock::{Instant, local_time, now, system_time};
pub use local::HostLocal;
pub use secret::fill_secret;
pub use simulated::is_simulated;
pub use threads::{DedicatedThread, TaskThreads, spawn_blocking};
