//! The parser of options that take a length of time.

use std::time::Duration;

/// Reads a number of seconds, or a time with a unit.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let with_unit = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    seconds.or_else(with_unit).ok_or("expected a time such as 90, 10m or 2h")
}
