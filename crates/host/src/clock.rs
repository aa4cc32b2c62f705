//! The wall clock, and the monotonic one.

use std::time::{SystemTime, UNIX_EPOCH};

pub use tokio::time::Instant;

/// Unix time, in seconds.
pub fn now() -> i64 {
    system_time().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs() as i64)
}

pub fn system_time() -> SystemTime {
    SystemTime::now()
}
