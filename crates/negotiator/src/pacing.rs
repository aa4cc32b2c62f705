//! When the next cycle starts.

use std::ops::Range;
use std::time::Duration;

use eyrie_host::Instant;

pub(crate) struct CyclePacing {
    /// From start to start, when nobody asks.
    pub(crate) interval: Duration,
    /// From start to start, at the least.
    pub(crate) min_interval: Duration,
    /// From end to start, at the least.
    pub(crate) delay: Duration,
}

impl CyclePacing {
    pub(crate) fn next(&self, last: &Range<Instant>, is_wanted: bool) -> Instant {
        let earliest = (last.start + self.min_interval).max(last.end + self.delay);
        if is_wanted { earliest } else { earliest.max(last.start + self.interval) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn asking_skips_the_interval_but_not_the_two_lower_bounds() {
        let start = Instant::now();
        let seconds = Duration::from_secs;
        let pacing = CyclePacing { interval: seconds(60), min_interval: seconds(10), delay: seconds(5) };
        for (took, is_wanted, next) in [(1, false, 60), (1, true, 10), (8, true, 13), (70, false, 75)] {
            assert_eq!(pacing.next(&(start..start + seconds(took)), is_wanted), start + seconds(next));
        }
    }
}
