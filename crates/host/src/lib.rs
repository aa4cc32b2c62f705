//! What a daemon takes from its machine: the clock, randomness, threads, the network and the disk.
//!
//! Daemons reach these only through this crate, so that a test can run a whole pool in virtual time.

mod blocking;
mod clock;
pub mod disk;
pub mod hash;

pub use blocking::spawn_blocking;
pub use clock::{Instant, now, system_time};
