//! When the next cycle starts.

use std::ops::Range;
use std::time::Duration;

use eyrie_host::Instant;

pub(crate) struct CyclePacing {
    /// `NEGOTIATOR_INTERVAL`: from the start of one cycle to the start of the next, when nobody asks for one.
    pub(crate) interval: Duration,
    /// `NEGOTIATOR_MIN_INTERVAL`: the least time from one start to the next.
    pub(crate) min_interval: Duration,
    /// `NEGOTIATOR_CYCLE_DELAY`: the least time from the end of one cycle to the start of the next.
    pub(crate) delay: Duration,
}

impl CyclePacing {
    /// When the cycle after `last` starts if somebody asks for it.
    pub(crate) fn earliest(&self, last: &Range<Instant>) -> Instant {
        (last.start + self.min_interval).max(last.end + self.delay)
    }

    /// When it starts otherwise.
    pub(crate) fn regular(&self, last: &Range<Instant>) -> Instant {
        self.earliest(last).max(last.start + self.interval)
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
        for (took, earliest, regular) in [(1, 10, 60), (8, 13, 60), (70, 75, 75)] {
            let last = start..start + seconds(took);
            assert_eq!(pacing.earliest(&last), start + seconds(earliest));
            assert_eq!(pacing.regular(&last), start + seconds(regular));
        }
    }
}
