//! The wall clock, and the monotonic one.

use std::time::{SystemTime, UNIX_EPOCH};

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
pub use tokio::time::Instant;

use crate::simulated;

/// Unix time, in seconds.
pub fn now() -> i64 {
    system_time().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs() as i64)
}

pub fn system_time() -> SystemTime {
    simulated::with(|host| host.system_time()).unwrap_or_else(SystemTime::now)
}

/// The time in the machine's time zone, which is UTC on a simulated host.
pub fn local_time() -> Zoned {
    match simulated::with(|host| host.system_time()) {
        Some(time) => Timestamp::try_from(time).unwrap_or_default().to_zoned(TimeZone::UTC),
        None => Zoned::now(),
    }
}
