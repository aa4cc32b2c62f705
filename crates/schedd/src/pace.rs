//! Spacing out the starts and the stops of jobs.

use std::time::Duration;

use eyrie_host::Instant;
use parking_lot::Mutex;

/// So many at once, and then a pause.
#[derive(Clone, Copy)]
pub(crate) struct Rate {
    pub(crate) count: usize,
    pub(crate) every: Duration,
}

/// When the latest batch goes, and how many are in it.
#[derive(Default)]
pub(crate) struct Pace(Mutex<Option<(Instant, usize)>>);

impl Pace {
    pub(crate) async fn turn(&self, rate: Rate) {
        if !rate.every.is_zero() {
            tokio::time::sleep_until(self.book(rate, Instant::now())).await;
        }
    }

    fn book(&self, Rate { count, every }: Rate, now: Instant) -> Instant {
        let mut batch = self.0.lock();
        let every = every.min(Duration::from_secs(86_400));
        let next = match *batch {
            Some((time, taken)) if now < time + every && taken < count => (time, taken + 1),
            Some((time, _)) if now < time + every => (time + every, 1),
            _ => (now, 1),
        };
        batch.insert(next).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_come_in_batches_and_a_quiet_spell_saves_none_up() {
        let pace = Pace::default();
        let start = Instant::now();
        let rate = Rate { count: 2, every: Duration::from_secs(10) };
        let turns = [0, 0, 0, 1, 1, 100, 100, 100]
            .map(|at| (pace.book(rate, start + Duration::from_secs(at)) - start).as_secs());
        assert_eq!(turns, [0, 0, 10, 10, 20, 100, 100, 110]);
    }
}
