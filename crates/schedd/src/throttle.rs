//! Spaces out the starts and the stops of jobs, as `JOB_START_DELAY` and `JOB_STOP_DELAY` ask.

use std::time::Duration;

use eyrie_host::Instant;
use parking_lot::Mutex;

const MAX_DELAY: Duration = Duration::from_secs(86_400);

/// `count` jobs go at once, and the next ones `delay` later.
#[derive(Clone, Copy)]
pub(crate) struct ThrottleRate {
    pub(crate) count: usize,
    pub(crate) delay: Duration,
}

#[derive(Default)]
pub(crate) struct Throttle {
    latest: Mutex<Option<ThrottleBatch>>,
}

#[derive(Clone, Copy)]
struct ThrottleBatch {
    goes_at: Instant,
    size: usize,
}

impl Throttle {
    pub(crate) async fn wait_for_turn(&self, rate: ThrottleRate) {
        if !rate.delay.is_zero() {
            tokio::time::sleep_until(self.reserve_turn(rate, Instant::now())).await;
        }
    }

    /// Adds the caller to the latest batch or to a new one, and gives the time at which that batch goes.
    fn reserve_turn(&self, rate: ThrottleRate, now: Instant) -> Instant {
        let delay = rate.delay.min(MAX_DELAY);
        let mut latest = self.latest.lock();
        let batch = match latest.filter(|batch| now < batch.goes_at + delay) {
            Some(batch) if batch.size < rate.count => ThrottleBatch { size: batch.size + 1, ..batch },
            Some(full) => ThrottleBatch { goes_at: full.goes_at + delay, size: 1 },
            None => ThrottleBatch { goes_at: now, size: 1 },
        };
        *latest = Some(batch);
        batch.goes_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_come_in_batches_and_a_quiet_spell_saves_none_up() {
        let throttle = Throttle::default();
        let start = Instant::now();
        let rate = ThrottleRate { count: 2, delay: Duration::from_secs(10) };
        let turn_at = |second| (throttle.reserve_turn(rate, start + Duration::from_secs(second)) - start).as_secs();
        assert_eq!([0, 0, 0, 1, 1, 100, 100, 100].map(turn_at), [0, 0, 10, 10, 20, 100, 100, 110]);
    }
}
